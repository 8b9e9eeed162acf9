"""Works out whether pausing some jobs at home, to let one other task run there, pays.

A task that is not at home costs money each hour: its rent, or its delay if that is less and it may
still wait. A pause pays if it lowers the sum of those costs by more than the restarts cost.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from burstlane.model.plan import Slot
from burstlane.model.units import HOUR
from burstlane.policy.eligibility import delay_constants
from burstlane.policy.eligibility.capacity import NodeCapacity
from burstlane.policy.eligibility.pools import OwnedFit
from burstlane.policy.eligibility.scheduling_class import Resources
from burstlane.policy.eligibility.wait_terms import WaitTerms
from burstlane.policy.money.restarts import restart_time
from burstlane.policy.scheduler.patience import longest_wait_s, transfer_cost
from burstlane.policy.scheduler.snapshot import Snapshot, Victim
from burstlane.policy.state.records import Attempt

# A job is asked for a save, and is left alone if that has not committed in this time.
SAVE_WITHIN_S = 300
# With less patience left than this, a task is ever more likely to be rented for after all.
_AMPLE_PATIENCE_S = 6 * HOUR
# A job runs for this many restarts' time before it is paused, so that it always gets on.
_LEAST_RUN_IN_RESTARTS = 3


class NodeOption(NamedTuple):
    """The cheapest way to fit one member of a task on one owned node."""

    cost: float
    node: str
    victims: tuple[Victim, ...]


def cost_per_second_away(terms: WaitTerms, left_s: float, since: float, now: float) -> float:
    """Return what it costs that a task is not at home, whether it then waits or is rented for.

    It has `left_s` seconds of work to go, and counts as delayed from `since`.
    """
    patience_s = since + longest_wait_s(terms, left_s) - now
    if patience_s <= 0 or terms.rent <= terms.delay_cost:
        return terms.rent / HOUR
    share_waited = min(patience_s / min(_AMPLE_PATIENCE_S, terms.max_wait / 4 or 1), 1)
    return (terms.rent - share_waited * (terms.rent - terms.delay_cost)) / HOUR


def cost_of_standing_still(terms: WaitTerms, seconds: float) -> float:
    """Return what a boot or a restart costs: the task is delayed, and its GPUs do nothing."""
    return (terms.delay_cost + terms.rent) * seconds / HOUR


def horizon_s(time_scale: float) -> float:
    return delay_constants.PAUSE_HORIZON_H * HOUR / time_scale


def victims_by_node(snapshot: Snapshot) -> dict[str, list[tuple[Victim, Slot]]]:
    """Return the jobs that may be paused now, on each owned node."""
    by_node: dict[str, list[tuple[Victim, Slot]]] = defaultdict(list)
    for victim in _victims(snapshot):
        for slot in victim.attempt.slots:
            by_node[slot.node].append((victim, slot))
    return by_node


def _victims(snapshot: Snapshot) -> Iterator[Victim]:
    state, now = snapshot.state, snapshot.now
    for attempt, terms in state.pauses.pausable.values():
        if attempt.phase != "running" or attempt.stop_reason or attempt.exits:
            continue
        workload, task = state.workloads[attempt.workload], state.tasks[attempt.task]
        job, running_at = workload.job, attempt.running_at or 0
        if task.saves_nothing or attempt.save_asked_at is not None:
            continue  # It has yet to show that it saves when it has to.
        if job.spec.deadline is not None:
            continue  # Other work may use up the cap or the budget that it would then need.
        if workload.checkpoint_stall_s is None and not _saves_soon(snapshot, attempt):
            continue
        restart_s = restart_time(state, workload, task, terms.time_scale)
        if now - running_at < _LEAST_RUN_IN_RESTARTS * restart_s:
            continue
        since = state.delayed_since(task) + now - running_at
        # It has to be able to start again, on a rented node if need be, within its lane's limit.
        if now - since + terms.boot_s + 2 * restart_s > terms.max_wait:
            continue
        left_s, once = state.likely_left(attempt, now), cost_of_standing_still(terms, restart_s)
        if terms.moves_data:
            kind = state.workloads.scheduling_classes[attempt.workload]
            once += transfer_cost(snapshot, kind, state.rules.eligibility(kind))
        per_s = cost_per_second_away(terms, left_s, since, now)
        yield Victim(attempt, job.team, job.spec.priority, terms.gpus, per_s, once, left_s)


def _saves_soon(snapshot: Snapshot, attempt: Attempt) -> bool:
    """Return whether a job that can't be asked to save might do so in time by itself."""
    interval_s = snapshot.state.tasks[attempt.task].longest_unsaved_s
    return (attempt.checkpointed_at or 0) + interval_s <= snapshot.now + SAVE_WITHIN_S


def cheapest_options(
    snapshot: Snapshot,
    home: OwnedFit,
    nodes: int,
    occupants: dict[str, list[tuple[Victim, Slot]]],
    for_s: float,
) -> list[NodeOption]:
    """Return the `nodes` cheapest nodes to clear for `for_s` seconds, or none if too few can be."""
    free_by_node, needs = snapshot.home_capacity(home).free, home.resources
    free_gpus = sum(len(free.devices) for free in free_by_node.values())
    # A smaller job that is paused may well start again at once, on GPUs that are free elsewhere.
    share_kept_out = 1 - min(free_gpus / max(needs.gpus * nodes, 1), 1)
    options = []
    for node, free in free_by_node.items():
        on_node = occupants.get(node, ())
        if node in snapshot.claims or not (on_node or free.holds(needs)):
            continue
        lacking_gpus, ranked = max(needs.gpus - len(free.devices), 1), []
        for victim, slot in on_node:
            cost = victim.per_s * min(for_s, victim.left_s)
            if victim.gpus < needs.gpus:
                cost *= share_kept_out
            cost = (cost + victim.once) / min(nodes, len(victim.attempt.slots))
            per_gpu = cost / min(len(slot.devices), lacking_gpus) if slot.devices else math.inf
            ranked.append((per_gpu if needs.gpus else cost, victim.attempt.id, cost, victim, slot))
        if option := _take_until_it_fits(node, free, needs, ranked):
            options.append(option)
    options.sort(key=lambda option: option[:2])
    return options[:nodes] if len(options) >= nodes else []


def _take_until_it_fits(
    node: str,
    free: NodeCapacity,
    needs: Resources,
    ranked: list[tuple[float, str, float, Victim, Slot]],
) -> NodeOption | None:
    gpus, millicpus, memory, disk = len(free.devices), free.millicpus, free.memory, free.disk
    total, victims = 0.0, list[Victim]()
    ranked.sort(reverse=True)
    while gpus < needs[0] or millicpus < needs[1] or memory < needs[2] or disk < needs[3]:
        if not ranked:
            return None
        _, _, cost, victim, slot = ranked.pop()
        total += cost
        victims.append(victim)
        gpus, millicpus = gpus + len(slot.devices), millicpus + slot.millicpus
        memory, disk = memory + slot.memory, disk + slot.disk
    return NodeOption(total, node, tuple(victims))
