"""Checks a workload before it is accepted, and says where it would go without starting it."""

import math

from burstlane.economics.interruptions import interruption_odds
from burstlane.model.errors import InputError
from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet
from burstlane.model.money import charge, to_micros
from burstlane.model.reasons import Decision, Option
from burstlane.model.units import format_duration
from burstlane.policy.eligibility.pools import Eligibility, OfferFit, eligibility_for
from burstlane.policy.eligibility.scheduling_class import SchedulingClass, scheduling_class_of
from burstlane.policy.money.estimates import RemainingWork, work_left
from burstlane.policy.scheduler.deadlines import rounds
from burstlane.policy.scheduler.explain import explain
from burstlane.policy.scheduler.request import Request, may_use_spot
from burstlane.policy.scheduler.selection import select
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.durations import ASSUMED_DURATION_S
from burstlane.policy.state.records import Task, Workload
from burstlane.policy.state.view import StateView


class NeverRunsError(InputError):
    """No pool could ever run the workload."""


def admit(fleet: Fleet, job: Submission, blocked_s: float = 0) -> tuple[str, ...]:
    """Return warnings about the workload, or raise NeverRunsError with the reason for each pool.

    `blocked_s` is the least time that the stages before it will take.
    """
    if not fleet.config.enforces(job.team):
        raise NeverRunsError(
            f"Team {job.team!r} is only observed, so burstlane starts nothing for it. "
            "Submit to the cluster itself, or set the team's `mode: enforce` in the config."
        )
    spec, scheduling_class = job.spec, scheduling_class_of(job)
    eligibility = eligibility_for(fleet, scheduling_class)
    work = RemainingWork(spec.duration or ASSUMED_DURATION_S, spec.duration is not None, 0, 0)
    spot_is_safe = may_use_spot(scheduling_class, work)
    usable = [fit for fit in eligibility.fits if fit.offer.market != "spot" or spot_is_safe]
    silent = [option.pool for option in eligibility.refusals if option.reason == "no-capacity"]
    if not eligibility.homes and not usable and not silent and not spec.baseline:
        raise NeverRunsError(_why_it_never_runs(job, scheduling_class, eligibility))
    return (
        *(f"Pool {pool} has not answered yet, so the job may not fit it." for pool in silent),
        *_spot_warnings(fleet, scheduling_class, usable, work.seconds),
        *_deadline_warnings(fleet, job, eligibility, usable, blocked_s),
    )


def dry_run(
    state: StateView, job: Submission, now: float, queued_in: str | None = None
) -> Decision:
    """Return what would be decided for the job's first task if it were at the head of the queue.

    With `queued_in`, it has waited in that pool's own queue since it was submitted.
    """
    snapshot, request = Snapshot(state, now), first_request(state, job, now, queued_in)
    return explain(snapshot, request, select(snapshot, request, thorough=True), acted_on=True)


def first_request(
    state: StateView, job: Submission, now: float, queued_in: str | None = None
) -> Request:
    """Return the request that the first task of a job would make, were the job accepted."""
    ready_at = job.submitted_at if queued_in else now
    workload, task = Workload(job, 0, ready_at=ready_at), Task(f"{job.id}.0", job.id, 0)
    spec, scheduling_class = job.spec, scheduling_class_of(job)
    if scheduling_class.traits.serves and spec.least_replicas and not spec.baseline:
        # A service's first replica belongs to its baseline, if any home could run it.
        has_home = bool(state.rules.eligibility(scheduling_class).homes)
        scheduling_class = scheduling_class._replace(baseline=has_home)
    at_once = min(spec.task_count, spec.max_parallel or spec.task_count)
    return Request(
        workload,
        task,
        scheduling_class,
        state.rules.eligibility(scheduling_class),
        work_left(state, workload, task),
        backlog=at_once,
        bursting=at_once,
        passed_over_by=queued_in,
    )


def _spot_warnings(
    fleet: Fleet, scheduling_class: SchedulingClass, usable: list[OfferFit], work_s: float
) -> list[str]:
    """Warn a job that insists on spot, if it is a gang or has no checkpoint."""
    nodes, checkpoints = scheduling_class.nodes, scheduling_class.checkpoints
    is_exposed = scheduling_class.traits.runs_to_completion and (nodes > 1 or not checkpoints)
    if scheduling_class.market != "spot" or not usable or not is_exposed:
        return []
    rate = max(fleet.config.burst_pool(fit.offer.pool).interruption_rate for fit in usable)
    odds = interruption_odds(rate * nodes, work_s)
    loss = "restarts the whole gang" if checkpoints else "loses all its work so far"
    return [
        f"On spot it has a {odds:.0%} chance of a reclaim in {format_duration(work_s)}, "
        f"and each reclaim {loss}."
    ]


def _deadline_warnings(
    fleet: Fleet,
    job: Submission,
    eligibility: Eligibility,
    usable: list[OfferFit],
    blocked_s: float,
) -> list[str]:
    """Warn of what can be told without the state. The rest comes with the first decision."""
    spec, homes = job.spec, eligibility.homes
    if spec.deadline is None:
        return []
    if spec.duration is None:
        return ["Its deadline is planned for only once a run has been timed. Give a `duration`."]
    if not homes and not usable:  # It waits for a pool that has not answered yet.
        return []

    # 1. There has to be time for it, even with every pool to itself.
    boot_s = 0 if homes else min(fit.offer.boot_s for fit in usable)
    count = rounds(
        fleet.config, scheduling_class_of(job), eligibility, spec.task_count, at_home=True
    )
    count = max(count, math.ceil(spec.task_count / (spec.max_parallel or math.inf)))
    needs_s = blocked_s + boot_s + count * spec.duration
    if needs_s > spec.deadline:
        needs, has = format_duration(needs_s), format_duration(spec.deadline)
        return [f"It can't meet its deadline: it needs {needs} and has {has}. Allow more time."]

    # 2. Only on-demand assures a deadline, so that has to be open to it and within the budget.
    prices = [fit.offer.price // fit.per_node for fit in usable if fit.offer.market != "spot"]
    not_assured = "Its deadline is not assured" + (" unless home has capacity" if homes else "")
    if not prices:
        if eligibility.is_limited_by_tier:
            return [f"{not_assured}: its tier rules out other pools."]
        return [f"{not_assured}: no on-demand offer is open to it."] if usable else []
    team = fleet.config.teams.get(job.team)
    cost = charge(min(prices), spec.duration) * spec.nodes * spec.task_count
    if team and team.budget is not None and cost > to_micros(team.budget):
        return [f"{not_assured}: on-demand would break the team's budget."]
    return []


def _why_it_never_runs(
    job: Submission, scheduling_class: SchedulingClass, eligibility: Eligibility
) -> str:
    """Return the error message, which has a line for each pool's refusal."""
    no_checkpoint = "it has no checkpoint; set `checkpoint`, or `market: spot` to take the risk"
    options = eligibility.refusals + [
        Option(fit.offer.pool, "spot", "refused", "not-spot-safe", no_checkpoint)
        for fit in eligibility.fits
    ]
    lines = [f"{job.name} can never run, so it was not accepted."]
    lines += dict.fromkeys(
        f"  {option.pool}: {option.reason}: {option.detail}" for option in options
    )
    named_tiers = {scheduling_class.tier, *scheduling_class.inherited_tiers}
    has_default_tier = scheduling_class.datasets is None and set(eligibility.tiers) - named_tiers
    if has_default_tier and eligibility.is_limited_by_tier:
        lines.append(
            "It has no `datasets` key, so the default tier applies. If it reads none, say `[]`."
        )
    return "\n".join(lines)
