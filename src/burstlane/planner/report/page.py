"""A plan as one web page that needs nothing else: no script, font or image is fetched."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from burstlane import __version__
from burstlane.model.units import HOUR
from burstlane.planner import wording
from burstlane.planner.capacity_plan import CapacityPlan, OptionResult
from burstlane.planner.checks import CHECKS, Assessment
from burstlane.planner.report import answer, charts, tables

MARKER = '<meta name="generator" content="burstlane plan">'

_GROUPS_SHOWN = 8
_RESULT_WORDS = {"pass": "Pass", "caution": "Take care", "fail": "Fail", "unknown": "To confirm"}


class _Html(str):
    """Markup. Any other string is text, and is escaped where it is put in the page."""


def as_page(plan: CapacityPlan) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    sections = (_answer, _options, _demand, _costs, _groups, _confidence, _assumptions, _sources)
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f"{MARKER}\n"
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"{_tag('title', f'GPU capacity plan: {answer.headline(plan)}')}\n"
        f"<style>\n{style}</style>\n</head>\n<body>\n"
        + "\n".join(section(plan) for section in sections)
        + "\n</body>\n</html>\n"
    )


def _answer(plan: CapacityPlan) -> _Html:
    chosen, currency = plan.recommended, plan.search.given.currency
    figures = [
        (wording.money(chosen.cost, currency), "a month, all in"),
        _gain(plan),
        (wording.price(chosen.unit_cost, currency), "for a GPU-hour of work"),
        (wording.wait(chosen.outcome.wait_p95_s).capitalize(), "wait at most, for 95% of jobs"),
    ]
    given, open_questions = plan.search.given, len(list(answer.questions(plan)))
    basis = (
        f"This is an estimate, for {given.gpu} GPUs at "
        f"{wording.price(given.owned_price, currency)} an hour owned, "
        f"{wording.price(given.on_demand_price, currency)} on demand and "
        f"{wording.price(given.spot_price, currency)} on spot. "
    )
    link = f"{wording.count(open_questions, 'open question')} could change it."
    return _tag(
        "header",
        _tag("p", f"GPU capacity plan · {_period(plan)}", class_="eyebrow"),
        _tag("h1", answer.headline(plan)),
        _paragraphs(answer.reasons(plan), "lead"),
        _tag("dl", *(_tag("div", _tag("dd", it), _tag("dt", what)) for it, what in figures)),
        _tag(
            "p", basis, _tag("a", link, href="#assumed") if open_questions else "", class_="aside"
        ),
        _paragraphs([*plan.history.warnings, *answer.caveats(plan)], "caveat"),
    )


def _gain(plan: CapacityPlan) -> tuple[str, str]:
    """Against today's fleet where that is known, since that is the budget which exists."""
    chosen, today = plan.recommended, plan.result("today")
    yearly = ((today or plan.at_home).cost - chosen.cost) * 12
    if not yearly:
        return f"{plan.search.curve.duty_cycle(chosen.option.owned):.0%}", "of their time is filled"
    against = "today's fleet" if today else "not bursting"
    amount = wording.money(abs(yearly), plan.search.given.currency)
    return amount, f"a year {'less' if yearly > 0 else 'more'} than {against}"


def _options(plan: CapacityPlan) -> _Html:
    table, highest = tables.options(plan), max(result.cost for result in plan.results)
    rows = []
    for result, (label, owned, cost, *rest) in zip(plan.results, table.rows, strict=True):
        is_chosen = result is plan.recommended
        remark = "recommended" if is_chosen else tables.WHAT_IF if result.option.what_if else ""
        name = _join(label, _tag("small", remark) if remark else "")
        cells = [name, owned, _join(cost, _bar(result, highest)), *rest]
        rows.append(_row(cells, "chosen" if is_chosen else ""))
    return _section(
        "The options, side by side",
        "Each row replays the whole history through the policy that burstlane runs in production. "
        "Spot is spare cloud capacity: cheaper, but it can be taken back mid-job. "
        "The floor is the GPUs that are owned or reserved. Half of all jobs start within the p50 "
        "wait, and 95% within the p95.",
        _table(table.header, rows, "figures options"),
        _legend(
            ("owned", "Owned or reserved"),
            ("rented", "Rented"),
            ("", "Interruptions, lost work (GPU-hours) and egress are a month's."),
        ),
    )


def _bar(result: OptionResult, highest: float) -> _Html:
    parts = (("owned", result.owned_cost), ("rented", result.burst_cost))
    spans = (_tag("i", class_=kind, style=f"width:{cost / highest:.1%}") for kind, cost in parts)
    return _tag("span", *spans, class_="bar")


def _demand(plan: CapacityPlan) -> _Html:
    curve, floor = plan.search.curve, plan.recommended.option.owned
    above = ("rented", "Rented") if plan.should_burst else ("queued", "Waits for a free GPU")
    return _section(
        "What the work needs",
        f"Demand averages {curve.mean:,.{0 if curve.mean >= 10 else 1}f} GPUs and peaks at "
        f"{curve.peak:,}. {answer.duty_cycle_in_words(plan)}",
        _figure(
            "GPUs needed over time",
            charts.demand_over_time(plan),
            _legend(("owned", "On owned GPUs"), above, ("spikes", "Brief spikes")),
        ),
        _figure(
            "The same demand, sorted from busiest to quietest",
            charts.duration_curve(plan),
            _tag(
                "p",
                f"Demand is above {wording.count(floor, 'GPU')} for {curve.time_above(floor):.0%} "
                f"of the time, and {curve.above(floor) / curve.mean:.0%} of the work lies there.",
            ),
        ),
    )


def _costs(plan: CapacityPlan) -> _Html:
    trade = tables.wait_trade(plan)
    waiting = "Lower and further left is better."
    if trade:
        currency = plan.search.given.currency
        steps = [f"{wording.money(it.cost, currency)} after {wording.time(s)}" for s, it in trade]
        waiting += f" On the line, work waits ever longer to burst: {wording.listed(steps)}."
    return _section(
        "How many to own, and what waiting is worth",
        answer.floors(plan),
        _tag(
            "div",
            _figure(
                "Monthly cost against GPUs owned",
                charts.cost_against_floor(plan),
                _tag(
                    "p",
                    "The rest is rented. These lines are the demand curve's ideal. The table above "
                    "is dearer: nodes start up and idle, and a job may stay on a rented node "
                    "after an owned one is free.",
                ),
            ),
            _figure(
                "Monthly cost against waiting", charts.cost_against_wait(plan), _tag("p", waiting)
            ),
            class_="pair",
        ),
    )


def _groups(plan: CapacityPlan) -> _Html:
    by = plan.search.given.by
    header = [by.capitalize(), *(name.capitalize() for name in CHECKS)]
    rows = [_group_row(plan, assessment) for assessment in plan.search.assessments]
    rest = rows[_GROUPS_SHOWN:]
    more = _tag("summary", f"{len(rest):,} more, each with less work")
    return _section(
        "Who should burst",
        f"Five checks for each {by}. One that fails keeps its work at home.",
        _table(header, rows[:_GROUPS_SHOWN], "checks"),
        _tag("details", more, _table(header, rest, "checks")) if rest else _Html(),
    )


def _group_row(plan: CapacityPlan, assessment: Assessment) -> _Html:
    should_burst, _ = answer.group_verdict(plan, assessment)
    share = assessment.gpu_hours / plan.search.work.demand.hours
    name = _join(
        assessment.name,
        _tag("small", f"{wording.share(share)} of the work"),
        _tag(
            "em", "Burst" if should_burst else "Stay home", class_="burst" if should_burst else ""
        ),
    )
    checks = [
        _join(_tag("b", _RESULT_WORDS[it.result], class_=it.result), _tag("small", it.detail))
        for it in assessment.checks
    ]
    return _row([name, *checks])


def _confidence(plan: CapacityPlan) -> _Html:
    table = tables.sensitivities(plan)
    return _section(
        "How sure this is",
        " ".join(answer.confidence(plan)),
        _table(table.header, map(_row, table.rows), "figures"),
        _tag(
            "p",
            "Each row keeps the planned floor and changes one thing. “Over the best” is what that "
            "floor then costs above the one that would have been chosen knowing the change. "
            "The changes are worked out on the demand curve, and applied to the replayed cost.",
            class_="aside",
        ),
    )


def _assumptions(plan: CapacityPlan) -> _Html:
    table = tables.assumptions(plan)
    asked = [_tag("li", text, " ", _tag("code", flag)) for text, flag in answer.questions(plan)]
    rows = [_row([*cells, _tag("code", flag)]) for *cells, flag in table.rows]
    return _section(
        "What was assumed",
        "A history shows when GPUs were needed. It shows neither prices nor what the work allows.",
        _join(_tag("h3", "Open questions"), _tag("ul", *asked)) if asked else _Html(),
        _table(table.header, rows, "assumed"),
        id="assumed",
    )


def _sources(plan: CapacityPlan) -> _Html:
    history = plan.history
    read = [f"{it.path}: {it.format}, {wording.count(it.rows, 'row')}." for it in history.sources]
    return _tag(
        "footer",
        _tag("h3", "What was read"),
        _paragraphs([*read, *history.notes]),
        _tag("p", f"Made by burstlane {__version__}. A month is 730 hours. Prices are before tax."),
    )


def _period(plan: CapacityPlan) -> str:
    history, span_s = plan.history, plan.search.work.demand.span_s
    days = span_s / (24 * HOUR)
    length = wording.count(days, "day") if days >= 2 else wording.time(span_s)
    jobs = f"{wording.count(len(history.jobs), 'job')}, " if history.jobs else ""
    return f"from {jobs}{wording.count(history.demand.hours, 'GPU-hour')} and {length} of history"


def _section(title: str, introduction: str, *content: _Html, **attributes: str) -> _Html:
    return _tag("section", _tag("h2", title), _tag("p", introduction), *content, **attributes)


def _figure(title: str, svg: str, caption: _Html) -> _Html:
    chart = _tag("div", _Html(svg), class_="scrolls")
    return _tag("figure", _tag("h3", title), chart, _tag("figcaption", caption))


def _legend(*entries: tuple[str, str]) -> _Html:
    keys = (_tag("span", _tag("i", class_=kind) if kind else "", text) for kind, text in entries)
    return _tag("p", *keys, class_="legend")


def _table(header: Sequence[str], rows: Iterable[_Html], kind: str) -> _Html:
    head = _tag("thead", _tag("tr", *(_tag("th", name, scope="col") for name in header)))
    return _tag("div", _tag("table", head, _tag("tbody", *rows), class_=kind), class_="scrolls")


def _row(cells: Sequence[str], kind: str = "") -> _Html:
    name, *rest = cells
    return _tag("tr", _tag("th", name, scope="row"), *(_tag("td", it) for it in rest), class_=kind)


def _paragraphs(texts: Iterable[str], kind: str = "") -> _Html:
    return _join(*(_tag("p", text, class_=kind) for text in texts))


def _tag(name: str, *content: str, **attributes: str) -> _Html:
    given = "".join(f' {key.rstrip("_")}="{escape(it)}"' for key, it in attributes.items() if it)
    return _Html(f"<{name}{given}>{_join(*content)}</{name}>")


def _join(*parts: str) -> _Html:
    return _Html("".join(part if isinstance(part, _Html) else escape(part) for part in parts))
