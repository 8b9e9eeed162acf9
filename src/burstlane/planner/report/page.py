"""Gives a plan as one web page that needs nothing else: no script, font or image is fetched."""

from burstlane import __version__
from burstlane.model.units import HOUR
from burstlane.planner import wording
from burstlane.planner.capacity_plan import CapacityPlan
from burstlane.planner.checks import CHECKS
from burstlane.planner.report import answer, charts, tables

# `plan --report` overwrites an existing file only if it holds this.
MARKER = '<meta name="generator" content="burstlane plan">'


def as_page(plan: CapacityPlan) -> str:
    """Fill in `page.html`. Whatever a user wrote, such as a team's name, is escaped."""
    import jinja2  # Only a plan with `--report` pays for this import.

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals.update(answer=answer, charts=charts, tables=tables, wording=wording)
    given = plan.search.given
    return templates.get_template("page.html").render(
        plan=plan,
        given=given,
        period=_period(plan),
        key_figures=_key_figures(plan),
        questions=list(answer.questions(plan)),
        caveats=[*plan.history.warnings, *answer.caveats(plan)],
        highest_cost=max(result.cost for result in plan.results),
        check_columns=[name.capitalize() for name in (given.by, *CHECKS)],
        marker=MARKER,
        version=__version__,
    )


def _key_figures(plan: CapacityPlan) -> list[tuple[str, str]]:
    """Return the four figures under the headline, each with its meaning."""
    chosen, currency = plan.recommended, plan.search.given.currency
    return [
        (wording.money(chosen.cost, currency), "a month, all in"),
        _gain(plan),
        (wording.price(chosen.unit_cost, currency), "for a GPU-hour of work"),
        (wording.wait(chosen.outcome.wait_p95_s).capitalize(), "wait at most, for 95% of jobs"),
    ]


def _gain(plan: CapacityPlan) -> tuple[str, str]:
    """Return the yearly saving with its meaning, or the duty cycle if nothing is saved.

    The saving is against today's fleet where that is known, since that is the budget which exists.
    """
    chosen, today = plan.recommended, plan.result("today")
    yearly = ((today or plan.at_home).cost - chosen.cost) * 12
    if not yearly:
        return f"{plan.search.curve.duty_cycle(chosen.option.owned):.0%}", "of their time is filled"
    against = "today's fleet" if today else "not bursting"
    amount = wording.money(abs(yearly), plan.search.given.currency)
    return amount, f"a year {'less' if yearly > 0 else 'more'} than {against}"


def _period(plan: CapacityPlan) -> str:
    """Return a phrase for how much history the plan rests on."""
    history, span_s = plan.history, plan.search.work.demand.span_s
    days = span_s / (24 * HOUR)
    length = wording.count(days, "day") if days >= 2 else wording.time(span_s)
    jobs = f"{wording.count(len(history.jobs), 'job')}, " if history.jobs else ""
    return f"from {jobs}{wording.count(history.demand.hours, 'GPU-hour')} and {length} of history"
