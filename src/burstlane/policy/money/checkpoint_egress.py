"""Works out the checkpoint egress reserve, which is the money kept to bring a checkpoint home.

Work often saves for the first time when it is told to stop, and by then the budget has been leased.
So a reserve is estimated before the checkpoint exists.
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
    """Return the size of the workload's checkpoint.

    Until it has saved once, that is taken to be all its GPUs' memory, or else its main memory.
    """
    if workload.checkpoint_size is not None:
        return workload.checkpoint_size
    return (gpus * shape.gpu_memory if shape else 0) or memory


def egress_cost_home(state: StateView, pool: str, size: int) -> int:
    """Return what it costs to send this many bytes home from the pool."""
    return cost_of_sending_home(state.fleet.config, size, pool)


def reserve_still_needed(state: StateView, task: str, cost: int) -> int:
    """Return the part of this cost that is not already held for the task's last checkpoint."""
    return max(cost - (state.facts[topics.CHECKPOINT_EGRESS_RESERVES].get(task) or 0), 0)


def expected_reserves(state: StateView) -> Iterator[tuple[Payer, int]]:
    """Yield the payer and the reserve of each rented job that has yet to save.

    Only a job that could be moved home, or that saves there, needs one.
    """
    cost_home = cache(partial(egress_cost_home, state))
    saving_at_home = {
        name: attempt
        for name, attempt in state.attempts.with_transfers.items()
        if sends_home(state.fleet.config, attempt.pool)
        if (scheduling_class := state.workloads.scheduling_classes[attempt.workload]).checkpoints
        and not state.rules.eligibility(scheduling_class).homes
    }
    groups = (
        [*state.attempts.repatriation_candidates.values(), saving_at_home]
        if saving_at_home
        else state.attempts.repatriation_candidates.values()
    )
    pools_with_egress_fees = (
        {pool for pool in state.fleet.offers if cost_home(pool, 10**12)} if groups else ()
    )
    for attempts in groups if pools_with_egress_fees else ():
        for attempt in attempts.values():
            workload, saved = state.workloads[attempt.workload], attempt.checkpointed_at is not None
            if saved or attempt.pool not in pools_with_egress_fees or workload.scaling:
                continue
            node = state.nodes.get(attempt.slots[0].node)
            memory = sum(slot.memory for slot in attempt.slots)
            size = expected_size(workload, node.offer.shape if node else None, attempt.gpus, memory)
            yield (
                payer_of(workload.job),
                reserve_still_needed(state, attempt.task, cost_home(attempt.pool, size)),
            )
