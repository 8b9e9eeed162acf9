"""Estimates how much time a task loses when it is stopped and started again."""

from burstlane.policy.state.durations import ASSUMED_DURATION_S, assumed_reload_s
from burstlane.policy.state.records import Task, Workload
from burstlane.policy.state.view import StateView


def restart_time(state: StateView, workload: Workload, task: Task, time_scale: float) -> float:
    """Return the seconds that a stop and a new start cost the task, as far as they are measured.

    In a sandbox that plays time faster, the part that is assumed shrinks too.
    """
    reload_s = task.restart_s
    if reload_s is None:
        reload_s = assumed_reload_s(state.duration(workload) or ASSUMED_DURATION_S) / time_scale
    return (workload.checkpoint_stall_s or 0) + reload_s
