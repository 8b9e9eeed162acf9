"""What is checked before a workload is accepted, and the dry run."""

from burstlane.economics.interruptions import interruption_odds
from burstlane.model.errors import InputError
from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet
from burstlane.model.money import charge, to_micros
from burstlane.model.reasons import Decision, Option
from burstlane.model.units import format_duration
from burstlane.policy.eligibility.pools import Eligibility, OfferFit, eligibility_for
from burstlane.policy.eligibility.scheduling_class import SchedulingClass, scheduling_class_of
from burstlane.policy.money.estimates import ASSUMED_DURATION_S, RemainingWork, work_left
from burstlane.policy.scheduler.candidates import Request, may_use_spot
from burstlane.policy.scheduler.deadlines import rounds
from burstlane.policy.scheduler.explain import explain
from burstlane.policy.scheduler.selection import select
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.records import Task, Workload


class NeverRunsError(InputError):
    """No pool could ever run the workload."""


def admit(fleet: Fleet, job: Submission, blocked_s: float = 0) -> tuple[str, ...]:
    """Returns warnings, or raises with the reason for each pool.

    `blocked_s` is the least that the stages before it will take.
    """
    if not fleet.config.enforces(job.team):
        raise NeverRunsError(
            f"Team {job.team!r} is only observed, so burstlane starts nothing for it. "
            "Submit to the cluster itself, or set the team's `mode: enforce` in the config."
        )
    demand = scheduling_class_of(job)
    route = eligibility_for(fleet, demand)
    work = RemainingWork(
        job.spec.duration or ASSUMED_DURATION_S, job.spec.duration is not None, 0, 0
    )
    usable = [it for it in route.fits if it.offer.market != "spot" or may_use_spot(demand, work)]
    unseen = [it.pool for it in route.refusals if it.reason == "no-capacity"]
    if not route.homes and not usable and not unseen and not job.spec.baseline:
        raise NeverRunsError(_refusal(job, demand, route))
    warnings = [f"Pool {pool} has not answered yet, so the job may not fit it." for pool in unseen]
    exposed = demand.kind == "job" and (demand.nodes > 1 or not demand.checkpoints)
    if demand.market == "spot" and usable and exposed:
        rate = max(fleet.config.pools[fit.offer.pool].interruption_rate for fit in usable)
        odds = interruption_odds(rate * demand.nodes, work.seconds)
        loss = "restarts the whole gang" if demand.checkpoints else "loses all its work so far"
        warnings.append(
            f"On spot it has a {odds:.0%} chance of a reclaim in {format_duration(work.seconds)}, "
            f"and each reclaim {loss}."
        )
    warnings += _deadline_warnings(fleet, job, route, usable, blocked_s)
    return tuple(warnings)


def _deadline_warnings(
    fleet: Fleet, job: Submission, route: Eligibility, usable: list[OfferFit], blocked_s: float
) -> list[str]:
    """What can be told without the state. The rest comes with the first decision."""
    deadline_s, work_s = job.spec.deadline, job.spec.duration
    if deadline_s is None:
        return []
    if work_s is None:
        return ["Its deadline is planned for only once a run has been timed. Give a `duration`."]
    if not route.homes and not usable:  # It waits for a pool that has not answered yet.
        return []
    boot_s = 0 if route.homes else min(fit.offer.boot_s for fit in usable)
    turns = rounds(fleet.config, scheduling_class_of(job), route, job.spec.task_count, at_home=True)
    needs_s = blocked_s + boot_s + turns * work_s
    if needs_s > deadline_s:
        needs, has = format_duration(needs_s), format_duration(deadline_s)
        return [f"It can't meet its deadline: it needs {needs} and has {has}. Allow more time."]
    steady = [fit.offer.price // fit.per_node for fit in usable if fit.offer.market != "spot"]
    unless = " unless home has room" if route.homes else ""
    if not steady:
        tiered = any(option.reason == "residency" for option in route.refusals)
        cause = "its tier rules out other pools" if tiered else "no on-demand offer is open to it"
        return [f"Its deadline is not assured{unless}: {cause}."] if usable or tiered else []
    team = fleet.config.teams.get(job.team)
    cost = charge(min(steady), work_s) * job.spec.nodes * job.spec.task_count
    if team and team.budget is not None and cost > to_micros(team.budget):
        return [f"Its deadline is not assured{unless}: on-demand would break the team's budget."]
    return []


def dry_run(
    state: ClusterState, job: Submission, now: float, queued_in: str | None = None
) -> Decision:
    """What would be decided for the job's first task if it were at the head of the queue.

    With `queued_in`, it has waited in that pool's own queue since it was submitted.
    """
    ready_at = job.submitted_at if queued_in else now
    workload, task = Workload(job, 0, ready_at=ready_at), Task(f"{job.id}.0", job.id, 0)
    demand, count = scheduling_class_of(job), job.spec.task_count
    spec = job.spec
    if spec.kind == "service" and spec.least_replicas and not spec.baseline:
        demand = demand._replace(baseline=bool(state.route(demand).homes))
    work = work_left(state, workload, task)
    ask = Request(
        workload, task, demand, state.route(demand), work, count, count, passed_over_by=queued_in
    )
    draft = Snapshot(state, now)
    return explain(draft, ask, select(draft, ask, thorough=True), acted_on=True)


def _refusal(job: Submission, demand: SchedulingClass, route: Eligibility) -> str:
    unprotected = "it has no checkpoint; set `checkpoint`, or `market: spot` to take the risk"
    options = route.refusals + [
        Option(fit.offer.pool, "spot", "refused", "not-spot-safe", unprotected)
        for fit in route.fits
    ]
    lines = dict.fromkeys(f"  {it.pool}: {it.reason}: {it.detail}" for it in options)
    hint = ""
    by_default = set(route.tiers) - {demand.tier, *demand.inherited_tiers}
    if demand.datasets is None and by_default and any(it.reason == "residency" for it in options):
        hint = (
            "\nIt has no `datasets` key, so the default tier applies. If it reads none, say `[]`."
        )
    return "\n".join([f"{job.name} can never run, so it was not accepted.", *lines]) + hint
