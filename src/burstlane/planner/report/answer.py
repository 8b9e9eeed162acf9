"""Puts a plan into sentences, for the terminal, the page and the JSON alike."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from burstlane.model.units import HOUR
from burstlane.planner import wording
from burstlane.planner.assumptions import Profile
from burstlane.planner.capacity_plan import CapacityPlan
from burstlane.planner.checks import Assessment
from burstlane.planner.options import OptionResult
from burstlane.planner.wording import count

_SHORT_HISTORY_S = 14 * 24 * HOUR
_SMALL_REGRET = 0.05
_WAIT_SLACK = 1.5
_LONG_SILENCE = 0.25  # This is a share of the history.
_RIVALS = {"today": "Today's fleet", "config": "Your config"}


@dataclass(frozen=True)
class DutyCycle:
    """The shares of a fleet's hours that are allocated and used.

    The fleet is today's if that is known, or else one as large as the peak.
    """

    gpus: int
    allocated: float
    used: float | None  # This is `allocated` times the measured utilisation.


def first_answer(floor: OptionResult, fleet: OptionResult, currency: str) -> str:
    """Return what is known before any search, from one floor and one fleet that rents nothing."""

    def figures(result: OptionResult) -> str:
        return f"{wording.money(result.cost, currency)} a month ({_p95(result)})"

    return (
        f"First answer: owning {count(floor.option.owned, 'GPU')} and renting the rest costs "
        f"{figures(floor)}. Owning {fleet.option.owned:,} and renting nothing costs "
        f"{figures(fleet)}. The search may improve on both."
    )


def headline(plan: CapacityPlan) -> str:
    owned = plan.recommended.option.owned
    if plan.recommended.option.name == "today":
        return f"Don't burst. Keep today's {count(owned, 'GPU')}."
    if not plan.should_burst:
        return f"Don't burst. Own or reserve {count(owned, 'GPU')}."
    market = "on spot" if plan.on_spot else "on demand"
    if not owned:
        return f"Burst. Own no GPUs, and rent them {market}."
    return f"Burst. Own or reserve {count(owned, 'GPU')}, and rent the peaks {market}."


def reasons(plan: CapacityPlan) -> Iterator[str]:
    """Yield why the plan is recommended, and how it compares with the obvious alternatives."""
    home, bursting = plan.at_home, plan.bursting
    if plan.should_burst:
        yield (
            f"That costs {_monthly(plan, bursting)}, and {_p95(bursting)}. The smallest fleet "
            f"that rents nothing and waits as little has {count(home.option.owned, 'GPU')}, at "
            f"{_monthly(plan, home)}. Bursting saves {plan.saving:.0%}."
        )
        if by_mean := plan.at_home_by_mean:
            saving = 1 - bursting.cost / by_mean.cost
            verb = "saves" if saving >= 0 else "costs an extra"
            yield (
                f"Judged by the mean wait, {count(by_mean.option.owned, 'GPU')} would do, though "
                f"{_p95(by_mean, as_tail=True)}. Against those, bursting {verb} {abs(saving):.0%}."
            )
        if plan.prices_delay and plan.fixed_waits:
            yield _what_waiting_buys(plan)
    else:
        yield f"That costs {_monthly(plan, home)}, and {_p95(home)}. {_why_not(plan)}"
    for name, subject in _RIVALS.items():
        if (other := plan.result(name)) and other is not plan.recommended:
            yield _compared(plan, subject, other)
    spot = plan.result("floor-spot")
    if spot and spot.option.what_if and _is_workable(plan, spot) and _may_burst(plan):
        gain = 1 - spot.cost / plan.recommended.cost
        if gain >= (0.01 if plan.should_burst else plan.search.given.min_saving):
            yield (
                f"If jobs can checkpoint, spot with a floor of {spot.option.owned:,} would cost "
                f"{_monthly(plan, spot)}: {gain:.0%} less than this plan."
            )
    rented = plan.result("all-on-demand")
    enough = plan.recommended.cost * (1 - plan.search.given.min_saving)
    if rented and _is_workable(plan, rented) and rented.cost <= enough:
        yield (
            f"Renting even the steady work on demand would cost {_monthly(plan, rented)}. "
            "Owning is expensive at these prices: check that figure, or ask for a reservation's."
        )
    kept = [assessment.name for assessment in plan.search.assessments if assessment.objections]
    if kept and plan.should_burst:
        yield f"The work of {wording.listed(kept)} stays on the owned GPUs."


def _what_waiting_buys(plan: CapacityPlan) -> str:
    """Return the lane's recommended settings, beside what simpler rules cost on the same floor."""
    given, outcome, at_once = plan.search.given, plan.bursting.outcome, plan.fixed_waits[0]
    price = wording.price(plan.delay_cost, given.currency) if plan.delay_cost else "what you stated"
    said = (
        f"Set delay_cost to {price} and max_wait to {wording.time(given.profile.max_wait)}: "
        f"{_mean_wait(plan.bursting)}, which adds {wording.share(outcome.delay)} to the time that "
        f"jobs take. On the same GPUs, bursting at once costs {_monthly(plan, at_once)}."
    )
    if fixed := plan.matching_fixed_wait:
        said += f" {fixed.option.label} costs {_monthly(plan, fixed)}, and {_mean_wait(fixed)}."
    return said


def who_bears_the_delay(plan: CapacityPlan) -> str:
    """Return a sentence on the size of job that waits longest under the plan."""
    sizes = plan.recommended.outcome.waits_by_size
    worst = max(sizes, key=lambda size: size.wait_mean_s, default=None)
    if worst is None or worst.wait_mean_s < 1:
        return "Next to no job waits."
    share_of_jobs = worst.jobs / sum(size.jobs for size in sizes)
    return (
        f"Jobs of {wording.gpu_range(worst.least_gpus, worst.most_gpus)} wait longest: "
        f"{wording.time(worst.wait_mean_s)} on average. They are {wording.share(share_of_jobs)} of "
        f"the jobs, and bear {wording.share(worst.share_of_waiting)} of the waiting."
    )


def floors(plan: CapacityPlan) -> str:
    """Return a paragraph that sets the 70% rule's floor against the cheapest one."""
    search = plan.search
    break_even = search.rates(spot=plan.on_spot).break_even
    rule = f"The 70% rule gives a floor of {count(search.curve.level_held(0.7), 'GPU')}."
    market = "spot" if plan.on_spot else "on-demand"
    if break_even >= 1:
        arithmetic = f"owning a GPU never beats {market}"
    else:
        arithmetic = (
            f"owning beats {market} for a GPU that is busy over {break_even:.0%} of the time"
        )
    floor = plan.bursting.option.owned
    bound = ", given what can't burst" if 0 < floor <= search.least_floor else ""
    return f"{rule} At these prices {arithmetic}. The cheapest floor found is {floor:,}{bound}."


def duty_cycle(plan: CapacityPlan) -> DutyCycle:
    history, demand = plan.history, plan.history.demand
    gpus = plan.search.given.fleet or int(np.ceil(demand.peak))
    allocated, utilisation = demand.mean / gpus, None
    if history.jobs is not None and (measured := ~np.isnan(history.jobs.utilisation)).any():
        weights = (history.jobs.gpus * history.jobs.duration)[measured]
        utilisation = float(np.average(history.jobs.utilisation[measured], weights=weights))
    elif history.series is not None and (used := history.series.used) is not None:
        # Samples may cover only a part of the history, so they are compared with that part.
        held = demand.between(used.start, used.end).hours
        utilisation = used.hours / held if held else None
    return DutyCycle(gpus, allocated, None if utilisation is None else allocated * utilisation)


def duty_cycle_in_words(plan: CapacityPlan) -> str:
    duty = duty_cycle(plan)
    fleet = "Today's fleet" if plan.search.given.fleet else "A fleet as large as the peak"
    used = "" if duty.used is None else f", and really computing {duty.used:.0%} of the time"
    return (
        f"{fleet}, {count(duty.gpus, 'GPU')}, is allocated {duty.allocated:.0%} of the time{used}."
    )


def confidence(plan: CapacityPlan) -> Iterator[str]:
    """Yield sentences on how well the floor did on unseen data and under other assumptions."""
    score, least = plan.hold_out, plan.search.given.min_saving
    if score.best_cost:
        yield (
            f"Chosen on the first two thirds of the history, the floor is {score.floor:,}. On the "
            f"last third it costs {score.regret:.1%} more than the best floor in hindsight, "
            f"{score.best_floor:,}."
        )
    else:
        yield "The last third of the history has no demand, so the floor could not be tested on it."
    varied = [case.score for case in plan.sensitivities if case.spot == plan.on_spot]
    savings = sorted(score.saving for score in varied)
    yield (
        f"With demand and prices varied, what bursting saves runs from {wording.share(savings[0])} "
        f"to {wording.share(savings[-1])}. It reaches the {least:.0%} that makes it worthwhile in "
        f"{sum(saving >= least for saving in savings)} of {len(savings)} cases."
    )


def group_verdict(plan: CapacityPlan, assessment: Assessment) -> tuple[bool, str]:
    """Return whether a group should burst, and the reason in brief."""
    if assessment.objections:
        return False, "; ".join(check.detail for check in assessment.objections[:2])
    if not plan.should_burst:
        return False, "it could burst, but the fleet as a whole gains too little"
    by_result = {check.result: check for check in reversed(assessment.checks)}
    if "caution" in by_result:
        return True, by_result["caution"].detail
    unknown = [check.name for check in assessment.checks if check.result == "unknown"]
    return True, f"if confirmed: {', '.join(unknown)}" if unknown else "it passes all five checks"


def questions(plan: CapacityPlan) -> Iterator[tuple[str, str]]:
    """Yield what the history can't show and nobody has said, each with its flag."""
    given, groups = plan.search.given, plan.search.work.groups
    if given.fleet is None:
        yield "How many GPUs do you own today? That option is left out until then.", "--fleet"
    if not given.known["owned_price"].stated:
        yield (
            "What does an owned GPU-hour cost you? A reservation's price stands in.",
            "--owned-price",
        )
    if plan.should_burst and plan.bursting.option.delay_cost and plan.bursting.option.owned:
        meanwhile = f"It is set so that waiting adds at most {given.max_delay:.0%} to jobs' time."
        if not given.known["max_delay"].stated:
            yield f"What is an hour of one job's delay worth to you? {meanwhile}", "--delay-cost"
    bursting = [group for at, group in enumerate(groups) if at not in plan.search.confined]
    for key, question, meanwhile in (
        ("tier", "May the data{} leave the premises?", "The costs assume so."),
        ("latency", "Can the work{} wait for a node to start?", "The costs assume so."),
        ("checkpoint", "Can the jobs{} checkpoint?", "Spot is not recommended until they can."),
        ("data_size", "How large is the data{}?", "No time to copy it is counted."),
        ("output_size", "How much does a job{} bring home?", "No egress is counted."),
    ):
        silent = [group.name for group in bursting if _unstated(group.profile, key)]
        if silent:
            whose = "" if len(silent) == len(groups) else f" of {wording.listed(silent)}"
            yield f"{question.format(whose)} {meanwhile}", "--" + key.replace("_", "-")


def caveats(plan: CapacityPlan) -> Iterator[str]:
    """Yield a warning for each thing about this history or plan that could mislead."""
    work, history = plan.search.work, plan.history
    if work.demand.span_s < _SHORT_HISTORY_S:
        yield (
            f"The history covers only {wording.time(work.demand.span_s)}. Two weeks or more "
            "are needed to see a weekly cycle: don't commit money on this plan."
        )
    elif plan.hold_out.regret > _SMALL_REGRET and plan.should_burst:
        yield (
            f"Demand shifted during this history: the best floor was {plan.hold_out.floor:,} at "
            f"first and {plan.hold_out.best_floor:,} in the last third. Commit to it in steps."
        )
    silence_s = work.demand.widths[work.demand.levels == 0].max(initial=0)
    if silence_s >= max(_LONG_SILENCE * work.demand.span_s, 24 * HOUR):
        yield (
            f"No GPU is held for one stretch of {wording.time(float(silence_s))}, "
            f"{silence_s / work.demand.span_s:.0%} of the history, which counts against owning. "
            "If that is a gap in the export or a stray row, correct it and plan again."
        )
    waited_s, delay = plan.recommended.outcome.wait_p95_s, plan.recommended.outcome.delay
    if plan.bursting.option.delay_cost and delay > plan.search.given.max_delay:
        cause = "boots, caps and work that stays home" if plan.should_burst else "queues"
        yield (
            f"On this plan, {cause} add {wording.share(delay)} to the time that jobs take, "
            f"which is more than the {plan.search.given.max_delay:.0%} of --max-delay."
        )
    if waited_s > plan.search.longest_wait_s * _WAIT_SLACK + 1:
        yield (
            f"On this plan 1 job in 20 waits {wording.time(waited_s)} or more, which is longer "
            "than was asked for: some work can't burst, or meets the cap, and so queues."
        )
    if history.has_starts and work.demand.peak != history.demand.peak:
        yield (
            f"The plan places each job at its submission, which makes the peak "
            f"{work.demand.peak:,.0f} GPUs. At their starts it is {history.demand.peak:,.0f}."
        )
    if (extra := work.demand.hours / history.demand.hours - 1) >= 0.005:
        yield f"Rounding up to whole GPUs, the same on each node, adds {extra:.0%} to the work."
    if (spare := (plan.search.given.fleet or 0) - plan.recommended.option.owned) > 0:
        yield (
            f"This plan owns {count(spare, 'GPU')} fewer than today. That money comes back only as "
            "they are sold or retired, or their reservation ends. Until then, use them first."
        )
    if work.sliced:
        yield (
            "Sampled demand was replayed as one job for each spell at each level, "
            "so its waits are those for capacity, not those of real jobs."
        )
    if history.jobs is not None and len(models := sorted(set(history.jobs.gpu_model) - {""})) > 1:
        yield f"{wording.listed(models)} GPUs are all priced as {plan.search.given.gpu}."
    for result in plan.results:
        if jobs := result.outcome.unfinished_jobs:
            yield (
                f"{result.option.label}: {count(jobs, 'job')} could never run, for want of a "
                "large enough pool, cap, quota or budget. Its costs are not comparable."
            )


def _may_burst(plan: CapacityPlan) -> bool:
    return not (plan.search.steady or plan.nobody_should_burst)


def _is_workable(plan: CapacityPlan, result: OptionResult) -> bool:
    """Return whether an option does rent, runs every job, and waits little more than the plan."""
    outcome = result.outcome
    allowed_s = max(plan.search.longest_wait_s, plan.recommended.outcome.wait_p95_s) * _WAIT_SLACK
    return bool(outcome.rent) and not outcome.unfinished_jobs and outcome.wait_p95_s <= allowed_s


def _unstated(profile: Profile, key: str) -> bool:
    return getattr(profile, key) is None and not (key == "data_size" and profile.cloud_copy)


def _why_not(plan: CapacityPlan) -> str:
    """Return the main reason why bursting is not recommended."""
    search, fleet = plan.search, plan.at_home.option.owned
    if plan.search.steady:
        busy = search.curve.duty_cycle(fleet)
        return f"Demand is steady: they would be {busy:.0%} busy, with no peak to rent for."
    if plan.nobody_should_burst:
        # What is not allowed to leave comes first: no price would change it.
        groups = sorted(search.assessments, key=lambda assessment: not assessment.confined)[:3]
        whys = [
            (f"{assessment.name}: " if len(groups) > 1 else "") + assessment.objections[0].detail
            for assessment in groups
        ]
        return f"None of the work should leave ({'; '.join(whys)})."
    if jobs := plan.bursting.outcome.unfinished_jobs:
        return f"With bursting, {count(jobs, 'job')} would be too large for the cap on renting."
    must_copy = any(
        group.profile.data_size and not group.profile.cloud_copy for group in search.work.groups
    )
    if not plan.bursting.outcome.rent:
        if search.given.max_gpus is not None and search.given.max_gpus < search.work.gpus.max():
            return "Nothing would burst: the cap on renting is too low for the jobs at the peaks."
        if must_copy:
            return "Nothing would burst: copying the data takes longer than waiting beside it."
        return "Nothing would burst: at these prices, each GPU that the work needs is worth owning."
    cost = _monthly(plan, plan.bursting)
    if plan.saving < 0.005:
        copying = ", with the time for copying the data" if must_copy else ""
        return f"Bursting would save nothing: at best it costs {cost}{copying}."
    return (
        f"Bursting would cost {cost}. That saves {plan.saving:.1%}, short of the "
        f"{search.given.min_saving:.0%} that makes a second place to run work worth the trouble."
    )


def _compared(plan: CapacityPlan, subject: str, other: OptionResult) -> str:
    if jobs := other.outcome.unfinished_jobs:
        waits = f"and could never run {count(jobs, 'job')}"
    elif other.outcome.wait_p95_s >= 1:
        waits = f"and {_p95(other, as_tail=True)}"
    else:
        waits = "with next to no waiting"
    owned = count(other.option.owned, "GPU")
    return f"{subject}, with {owned} owned, costs {_monthly(plan, other)}, {waits}."


def _p95(result: OptionResult, *, as_tail: bool = False) -> str:
    wait_s = result.outcome.wait_p95_s
    if wait_s < 1:
        return "95% of jobs start at once"
    if as_tail:
        return f"1 job in 20 waits {wording.time(wait_s)} or more"
    return f"95% of jobs wait at most {wording.time(wait_s)}"


def _mean_wait(result: OptionResult) -> str:
    return f"the mean wait is {wording.time(result.outcome.wait_mean_s)}"


def _monthly(plan: CapacityPlan, result: OptionResult) -> str:
    return f"{wording.money(result.cost, plan.search.given.currency)} a month"
