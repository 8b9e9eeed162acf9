"""This module steers a job that its owner submitted held. It keeps its id, owner and script.

What we changed is noted in its admin comment, which the owner can't edit. So any server, or
`release-held` with no database at all, can put the job back as it was.
"""

from collections.abc import Sequence

from burstlane.engines.slurm.commands import SlurmCommands
from burstlane.engines.slurm.jobs import Mark, SlurmJob, change_job


def aim(
    commands: SlurmCommands, job: SlurmJob, mark: Mark, partition: str, nodes: Sequence[str]
) -> None:
    """Hold the job, and send it to `nodes` in `partition` or, with none, where it asked to run."""
    origin = job.origin
    if not job.held:
        hold(commands, job)
    # The note comes first: a crash must not leave the job moved, with no record of where from.
    _update(commands, job, AdminComment=str(mark._replace(origin=origin)))
    if nodes:
        _move(commands, job, partition, ",".join(nodes))
    else:
        _move_home(commands, job)


def hold(commands: SlurmCommands, job: SlurmJob) -> None:
    """Hold the job in a way that its owner can lift, so that nobody is stuck if burstlane is."""
    change_job(commands, "uhold", job.id)


def release(commands: SlurmCommands, job: SlurmJob) -> None:
    change_job(commands, "release", job.id)


def put_back(commands: SlurmCommands, job: SlurmJob, *, forget: bool) -> None:
    """Hold the job where its owner submitted it. With `forget`, remove our mark too."""
    if not job.held:
        hold(commands, job)
    _move_home(commands, job)
    if forget and job.mark:
        _update(commands, job, AdminComment="")


def is_back(job: SlurmJob) -> bool:
    """Return whether the job is held where its owner submitted it."""
    return job.held and (job.partition, job.required_nodes) == job.origin[1:]


def _move_home(commands: SlurmCommands, job: SlurmJob) -> None:
    _move(commands, job, job.origin.partitions, job.origin.required_nodes)


def _move(commands: SlurmCommands, job: SlurmJob, partition: str, nodes: str) -> None:
    # Slurm checks each change against the other as it was, so the list of nodes is emptied first.
    if job.required_nodes and job.required_nodes != nodes:
        _update(commands, job, ReqNodeList="")
    if job.partition != partition:
        _update(commands, job, Partition=partition)
    if nodes and job.required_nodes != nodes:
        _update(commands, job, ReqNodeList=nodes)


def _update(commands: SlurmCommands, job: SlurmJob, **changes: str) -> None:
    words = [f"{name}={value}" for name, value in changes.items()]
    change_job(commands, "update", f"JobId={job.id}", *words)
