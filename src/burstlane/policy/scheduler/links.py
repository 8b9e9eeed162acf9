"""Keeps batch work from starving services on shared storage and network links."""

from collections.abc import Iterable

from burstlane.model.config.config import Config
from burstlane.model.plan import Enqueue, Staging, Start
from burstlane.model.units import format_size
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state import topics
from burstlane.policy.state.records import Attempt


def link_refusal(snapshot: Snapshot, request: Request, candidate: Candidate) -> str | None:
    """Return why a link keeps this batch work from starting there now, in words, or None."""
    scheduling_class, stagings = request.scheduling_class, candidate.transfer.stagings
    if scheduling_class.traits.serves or not (scheduling_class.io or stagings):
        return None
    for name, link in snapshot.config.links.items():
        needs = batch_rate(snapshot.config, name, scheduling_class, candidate.pool, stagings)
        if not needs:
            continue
        if (hold := snapshot.state.facts[topics.LINK_HOLDS].get(name)) and hold[0] > snapshot.now:
            snapshot.wake(hold[0])
            return f"held back: a service on link {name} misses its SLO"
        used = _batch_load(snapshot, name, except_task=request.task.id)
        if used + needs > link.for_batch * (1 + 1e-9):
            return (
                f"needs {format_size(needs)}/s of link {name}; batch work has "
                f"{format_size(used)}/s of the {format_size(link.for_batch)}/s not kept for serving"
            )
    return None


def uses_a_link(config: Config, request: Request, candidate: Candidate) -> bool:
    place = request.scheduling_class, candidate.pool, candidate.transfer.stagings
    return any(batch_rate(config, link, *place) for link in config.links)


def batch_rate(
    config: Config,
    link: str,
    scheduling_class: SchedulingClass,
    pool: str,
    stagings: Iterable[Staging],
) -> float:
    """Return the bytes a second that a task in `pool` puts on the link.

    That is the greater of its declared I/O and its fastest dataset copy. Datasets are copied
    before the command starts, so the two loads never add up.
    """
    pools = config.pools_on(link)
    declared = dict(scheduling_class.io).get(link, 0) if pool in pools else 0
    copy_rates = [
        staging.size / staging.seconds
        for staging in stagings
        if staging.size and staging.seconds and (pool in pools or staging.source in pools)
    ]
    # A copy that could go faster than the batch share takes all of it.
    return max(declared, min(max(copy_rates, default=0), config.links[link].for_batch))


def _batch_load(snapshot: Snapshot, link: str, *, except_task: str) -> float:
    """Return the link's load from batch tasks that run, hold a ticket, or start in this plan."""
    state, by_task = snapshot.state, dict[str, float]()
    placements: list[Attempt | Start | Enqueue] = [
        *state.attempts.values(),
        *(ticket.request for ticket in state.tickets.values()),
        *(action for action in snapshot.plan.actions if isinstance(action, Start | Enqueue)),
    ]
    for placed in placements:
        scheduling_class = state.workloads.scheduling_classes.get(placed.task.partition(".")[0])
        if placed.task == except_task or not scheduling_class or scheduling_class.traits.serves:
            continue
        has_its_data = isinstance(placed, Attempt) and placed.running_at is not None
        copying = () if has_its_data else placed.stagings
        if scheduling_class.io or copying:
            rate = batch_rate(snapshot.config, link, scheduling_class, placed.pool, copying)
            by_task[placed.task] = max(rate, by_task.get(placed.task, 0))
    return sum(by_task.values())
