"""Ends a job's wait for the checkpoints that it starts from."""

from collections.abc import Callable
from typing import Any

from burstlane.model.workload.continuation import CheckpointsCopied, CheckpointsUnavailable
from burstlane.policy.state.state import State
from burstlane.policy.transitions.workloads import abandon, make_ready, warn


def _checkpoints_copied(state: State, event: CheckpointsCopied) -> None:
    """Give the job and its tasks the progress that the checkpoints hold, and queue the tasks."""
    workload = state.workloads.awaiting_checkpoints.get(event.workload)
    if workload is None:
        return
    state.workloads.stop_awaiting_checkpoints(workload)
    editor = state.workloads.edit(workload)
    editor.checkpoint_size = event.checkpoint_size
    editor.checkpoint_stall_s = event.checkpoint_stall_s
    for copied in event.tasks:
        if task := state.tasks.get(f"{event.workload}.{copied.index}"):
            progress = state.tasks.edit(task)
            # After a restore, later attempts of its own may have been found already.
            progress.attempts = max(task.attempts, copied.attempts)
            progress.saved_s, progress.last_pool = copied.saved_s, copied.last_pool
    if event.warning:
        warn(state, workload, event.warning, event.at)
    if not workload.blocked:
        make_ready(state, workload, event.at)


def _checkpoints_unavailable(state: State, event: CheckpointsUnavailable) -> None:
    if workload := state.workloads.awaiting_checkpoints.get(event.workload):
        abandon(state, workload, "failed", event.problem, event.at)


HANDLERS: dict[type, Callable[[State, Any], None]] = {
    CheckpointsCopied: _checkpoints_copied,
    CheckpointsUnavailable: _checkpoints_unavailable,
}
