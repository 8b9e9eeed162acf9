"""Announces the end of a job, as its `notify` asks."""

from burstlane.model.money import decimal_string, format_money
from burstlane.model.workload.routine import Notify
from burstlane.policy.eligibility.residency import tiers_of
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.state.records import Workload
from burstlane.policy.state.state import State


def announce_end(state: State, workload: Workload, at: float) -> None:
    """Tell the job's channels how it ended. Call it once the job has its final state."""
    job, ending, config = workload.job, workload.state, state.fleet.config
    spec = job.spec
    if not state.audited or ending not in spec.notify.on or spec.kind != "job":
        return
    # A cluster tells its own users, and one failure in a pipeline makes one message.
    if job.adopted or job.probe or (workload.blocked_on and spec.notify == Notify()):
        return
    message = f"{job.name} ({job.id}) {ending}"
    # The cause may quote a script or name a file, and a channel is inside no tier.
    if workload.message and not tiers_of(config, scheduling_class_of(job)):
        message += f": {workload.message.rstrip('.')}"
    message += "."
    if spec.task_count > 1:
        message += f" {workload.ended_tasks.get('succeeded', 0)} of its {spec.task_count} tasks"
        message += " succeeded."
    cost = decimal_string(workload.cost)
    message += f" It cost {format_money(cost, config.currency)}. See `burstlane logs {job.id}`."
    details = {
        "name": job.name,
        "state": ending,
        "exit_code": workload.exit_code,
        "cost": cost,
        "submitted_by": job.actor,
        "channel": spec.notify.channel,
    }
    about = {"team": job.team, "workload": job.id, "details": details}
    state.log.announce(f"job/{job.id}", at, "job", message, **about)
