"""This module steers a job that its owner submitted with `sbatch`. It keeps its id and script.

What we changed is noted in its admin comment, which the owner can't edit. So any server, or
`release-held` with no database at all, can put the job back as it was.
"""

from collections.abc import Sequence
from typing import Any

from burstlane.engines.slurm.commands import SlurmCommands
from burstlane.engines.slurm.jobs import Mark, SlurmJob, change_job, find_job, update_waiting_job

# Marked jobs, which are held while we decide where they go.


def aim(
    commands: SlurmCommands, job: SlurmJob, mark: Mark, partition: str, nodes: Sequence[str]
) -> None:
    """Hold the job, and send it to `nodes` in `partition` or, with none, where it asked to run."""
    # The note comes first: a crash must not leave the job moved, with no record of where from.
    _comment(commands, job, mark=mark._replace(origin=job.origin), released=False, plain=False)
    if not job.held:
        change_job(commands, "uhold", job.id)
    if nodes:
        # With a range such as `--nodes=1-4`, Slurm would add nodes that were rented for others.
        most = commands.squeue(["MaxNodes"], f"--jobs={job.id}")
        if any(cell.strip().isdecimal() and int(cell) > len(nodes) for cell in most):
            update_waiting_job(commands, job, NumNodes=f"{len(nodes)}-{len(nodes)}")
        _move(commands, job, partition, ",".join(nodes))
    else:
        _move_home(commands, job)


def hold(commands: SlurmCommands, job: SlurmJob) -> None:
    """Hold the job in a way that its owner can lift, so that nobody is stuck if burstlane is.

    A job that is held already keeps the hold that it has, which may not be ours.
    """
    if not job.held:
        claim_next_hold(commands, job)
        change_job(commands, "uhold", job.id)


def claim_next_hold(commands: SlurmCommands, job: SlurmJob) -> None:
    """Note that the hold that the job is about to get is ours."""
    if job.admin.released:
        _comment(commands, job, released=False)


def release(commands: SlurmCommands, job: SlurmJob) -> None:
    """Lift our hold. Any later hold on a job that we have marked is then known not to be ours."""
    change_job(commands, "release", job.id)
    if job.admin.mark:
        _comment(commands, job, released=True)


def put_back(commands: SlurmCommands, job: SlurmJob, *, forget: bool) -> None:
    """Hold the job where its owner submitted it. With `forget`, remove our mark too."""
    is_theirs = job.held and not job.held_for_us
    hold(commands, job)
    _move_home(commands, job)
    if job.mark and not is_theirs and (forget or job.held) and _still_waits(commands, job):
        _comment(commands, job, mark=None if forget else job.admin.mark, released=False)


def hand_back(commands: SlurmCommands, job: SlurmJob) -> None:
    """Make a marked job an ordinary one in the partitions that it was submitted to."""
    _move_home(commands, job)
    if job.held_for_us:
        change_job(commands, "release", job.id)
    _comment(commands, job, mark=None, released=False, plain=True)


def is_back(job: SlurmJob) -> bool:
    """Return whether the job is held where its owner submitted it."""
    return job.held and (job.partition, job.required_nodes) == job.origin[1:]


# Plain jobs, which are never held.


def widen(
    commands: SlurmCommands, job: SlurmJob, mark: Mark, partition: str, nodes: Sequence[str]
) -> None:
    """Let the job start in `partition` as well as at home. It keeps its age and its place."""
    own = [name for name in job.partitions if name != partition]
    mark = mark._replace(origin=job.origin._replace(partitions=",".join(own)))
    _comment(commands, job, mark=mark, plain=True, nodes=tuple(nodes))
    # A job with no limit of its own would get that of the burst partition, and outlast its lease.
    limit = {"TimeLimit": job.time_limit} if job.time_limit_s else {}
    update_waiting_job(commands, job, Partition=",".join([*own, partition]), **limit)


def narrow(commands: SlurmCommands, job: SlurmJob, partition: str, *, forget: bool) -> None:
    """Take `partition` from a waiting job again. With `forget`, remove our mark too."""
    if partition in job.partitions:
        own = ",".join(name for name in job.partitions if name != partition)
        update_waiting_job(commands, job, Partition=own or job.origin.partitions)
    if job.launch_failed:
        change_job(commands, "release", job.id)
    if forget and _still_waits(commands, job):
        _comment(commands, job, mark=None, nodes=())


def _still_waits(commands: SlurmCommands, job: SlurmJob) -> bool:
    """Return whether Slurm has not started the job while it was being taken back.

    One that has started needs its mark, or it would be taken for an intruder on its rented node.
    """
    now = find_job(commands, job.id)
    return now is not None and now.waiting


def _move_home(commands: SlurmCommands, job: SlurmJob) -> None:
    _move(commands, job, job.origin.partitions, job.origin.required_nodes)


def _move(commands: SlurmCommands, job: SlurmJob, partition: str, nodes: str) -> None:
    # Slurm checks each change against the other as it was, so the list of nodes is emptied first.
    if job.required_nodes and job.required_nodes != nodes:
        update_waiting_job(commands, job, ReqNodeList="")
    if job.partition != partition:
        update_waiting_job(commands, job, Partition=partition)
    if nodes and job.required_nodes != nodes:
        update_waiting_job(commands, job, ReqNodeList=nodes)


def _comment(commands: SlurmCommands, job: SlurmJob, **changes: Any) -> None:
    update_waiting_job(commands, job, AdminComment=str(job.admin._replace(**changes)))
