"""The end of a job's wait for the checkpoints that it starts from."""

from collections.abc import Callable
from typing import Any

from burstlane.model.workload.continuation import CheckpointsCopied, CheckpointsUnavailable
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.transitions.workloads import abandon, make_ready, warn


def _checkpoints_copied(state: ClusterState, event: CheckpointsCopied) -> None:
    workload = state.awaiting_checkpoints.pop(event.workload, None)
    if workload is None:
        return
    workload.awaits_checkpoints = False
    workload.checkpoint_size = event.checkpoint_size
    workload.checkpoint_stall_s = event.checkpoint_stall_s
    state.journal.workloads[event.workload] = workload
    for copied in event.tasks:
        if task := state.tasks.get(f"{event.workload}.{copied.index}"):
            # After a restore, later attempts of its own may have been found already.
            task.attempts = max(task.attempts, copied.attempts)
            task.saved_s, task.last_pool = copied.saved_s, copied.last_pool
            state.journal.tasks[task.id] = task
    if event.warning:
        warn(state, workload, event.warning, event.at)
    if not workload.blocked:
        make_ready(state, workload, event.at)


def _checkpoints_unavailable(state: ClusterState, event: CheckpointsUnavailable) -> None:
    if workload := state.awaiting_checkpoints.get(event.workload):
        abandon(state, workload, "failed", event.problem, event.at)


HANDLERS: dict[type, Callable[[Any, Any], None]] = {
    CheckpointsCopied: _checkpoints_copied,
    CheckpointsUnavailable: _checkpoints_unavailable,
}
