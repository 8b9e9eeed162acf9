"""What it may cost to bring a checkpoint home, before the checkpoint exists.

Work often saves for the first time when it is told to stop, and by then the budget has been leased.
"""

from collections.abc import Iterator
from functools import cache, partial

from burstlane.model.fleet import Shape
from burstlane.policy.eligibility.data_paths import sends_home
from burstlane.policy.eligibility.payers import Payer, payer_of
from burstlane.policy.money.estimates import cost_of_sending_home
from burstlane.policy.state import topics
from burstlane.policy.state.records import Workload
from burstlane.policy.state.view import StateView


def expected_size(workload: Workload, shape: Shape | None, gpus: int, memory: int) -> int:
    """Until it has saved once: all the memory of its GPUs, or without those its main memory."""
    if workload.checkpoint_size is not None:
        return workload.checkpoint_size
    return (gpus * shape.gpu_memory if shape else 0) or memory


def egress_cost_home(state: StateView, pool: str, size: int) -> int:
    return cost_of_sending_home(state.fleet.config, size, pool)


def reserve_still_needed(state: StateView, task: str, fare: int) -> int:
    """Some may be held already, for the task's last checkpoint."""
    return max(fare - (state.facts[topics.CHECKPOINT_EGRESS_RESERVES].get(task) or 0), 0)


def expected_reserves(state: StateView) -> Iterator[tuple[Payer, int]]:
    """Of the jobs on rented nodes that could be sent home, or that save there."""
    fare = cache(partial(egress_cost_home, state))
    saving_at_home = {
        name: attempt
        for name, attempt in state.attempts.with_transfers.items()
        if sends_home(state.fleet.config, attempt.pool)
        if (demand := state.workloads.scheduling_classes[attempt.workload]).checkpoints
        and not state.rules.eligibility(demand).homes
    }
    groups = (
        [*state.attempts.repatriation_candidates.values(), saving_at_home]
        if saving_at_home
        else state.attempts.repatriation_candidates.values()
    )
    dear = {pool for pool in state.fleet.offers if fare(pool, 10**12)} if groups else ()
    for attempts in groups if dear else ():
        for attempt in attempts.values():
            workload, saved = state.workloads[attempt.workload], attempt.checkpointed_at is not None
            if saved or attempt.pool not in dear or workload.scaling:
                continue
            node = state.nodes.get(attempt.slots[0].node)
            memory = sum(slot.memory for slot in attempt.slots)
            size = expected_size(workload, node.offer.shape if node else None, attempt.gpus, memory)
            yield (
                payer_of(workload.job),
                reserve_still_needed(state, attempt.task, fare(attempt.pool, size)),
            )
