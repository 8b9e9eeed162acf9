"""Keeping batch work from starving services on shared storage and network links."""

from collections.abc import Iterable, Iterator

from burstlane.model.config.config import Config
from burstlane.model.plan import Enqueue, Staging, Start
from burstlane.model.units import format_size
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.records import Attempt


def refusal(
    draft: Snapshot, task: str, demand: SchedulingClass, pool: str, stagings: tuple[Staging, ...]
) -> str | None:
    """Why this batch work may not start in the pool now."""
    if demand.kind == "service" or not (demand.io or stagings):
        return None
    for name, link in draft.config.links.items():
        if not (needs := batch_rate(draft.config, name, demand, pool, stagings)):
            continue
        if (hold := draft.state.link_holds.get(name)) and hold[0] > draft.now:
            draft.wake(hold[0])
            return f"held back: a service on link {name} misses its SLO"
        used = sum(_loads(draft, name, task))
        if used + needs > link.for_batch * (1 + 1e-9):
            return (
                f"needs {format_size(needs)}/s of link {name}; batch work has "
                f"{format_size(used)}/s of the {format_size(link.for_batch)}/s not kept for serving"
            )
    return None


def batch_rate(
    config: Config, name: str, demand: SchedulingClass, pool: str, stagings: Iterable[Staging]
) -> float:
    """Datasets are copied before the command starts, so the two loads never add up."""
    pools = config.pools_on(name)
    declared = dict(demand.io).get(name, 0) if pool in pools else 0
    copies = [
        it.size / it.seconds
        for it in stagings
        if it.size and it.seconds and (pool in pools or it.source in pools)
    ]
    # A copy that could go faster than the batch share takes all of it.
    return max(declared, min(max(copies, default=0), config.links[name].for_batch))


def _loads(draft: Snapshot, name: str, but: str) -> Iterator[float]:
    """Of each task that runs, or may start at any moment, or that this plan starts."""
    state, loads = draft.state, dict[str, float]()
    planned = [it for it in draft.plan.actions if isinstance(it, Start | Enqueue)]
    requests = [it.request for it in state.tickets.values()]
    placed: list[Attempt | Start | Enqueue] = [*state.attempts.values(), *requests, *planned]
    for it in placed:
        demand = state.demands.get(it.task.partition(".")[0])
        if it.task == but or not demand or demand.kind == "service":
            continue
        copying = () if isinstance(it, Attempt) and it.running_at is not None else it.stagings
        if demand.io or copying:
            rate = batch_rate(draft.config, name, demand, it.pool, copying)
            loads[it.task] = max(rate, loads.get(it.task, 0))
    return iter(loads.values())
