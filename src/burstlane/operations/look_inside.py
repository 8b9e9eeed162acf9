"""This module says which attempt `exec` and `forward` mean, and who may use them on it.

Whoever is inside an attempt can do all that its commands can. So they are let in only if they could
have submitted the same work themselves.
"""

from collections.abc import Collection, Sequence

from burstlane.model.config.config import Config
from burstlane.model.config.slurm import SlurmPool
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.events import Submission
from burstlane.model.keys import task_index
from burstlane.model.roles import Caller, ForbiddenError
from burstlane.model.wire.inside import Conditions
from burstlane.policy.eligibility.permissions import closed_to
from burstlane.policy.eligibility.residency import tiers_of, with_those_inside
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.state.records import Attempt, Workload

# A person's own sign-in has this before their name. Several people may share a token.
_PERSON = "user:"


class NotRunningYetError(BurstlaneError):
    """There is no attempt to look inside now, but there may be one later."""


def running_attempt(
    workload: Workload, attempts: Sequence[Attempt], task: int | None, rank: int
) -> Attempt:
    """Return the task's running attempt. Of a service or worker, the default is the oldest."""
    job, name = workload.job, workload.job.name
    if job.adopted:
        raise InputError(
            f"{name} went straight to its cluster, so burstlane runs nothing beside it. Use "
            "`srun --overlap --jobid` or `kubectl exec`."
        )
    if workload.ended_at is not None:
        raise InputError(
            f"{name} has ended. `burstlane logs` and `burstlane outputs` show its work."
        )
    tasks = workload.scaling.tasks_made if workload.scaling else job.spec.task_count
    if task is None and tasks > 1 and not workload.scaling:
        raise InputError(f"{name} has tasks 0 to {tasks - 1}. Choose one with --task.")
    if task is not None and task >= max(tasks, 1):
        raise InputError(f"{name} has tasks 0 to {max(tasks - 1, 0)}. Choose one of those.")
    if rank >= job.spec.nodes:
        raise InputError(f"{name} has nodes 0 to {job.spec.nodes - 1}. Choose one of those.")
    for attempt in attempts:
        if attempt.phase == "running" and task in (None, task_index(attempt.task)):
            return attempt
    which = name if task is None else f"Task {task} of {name}"
    raise NotRunningYetError(f"{which} is not running yet. `burstlane why {name}` says why.")


def check_access(
    config: Config,
    job: Submission,
    pool: str,
    caller: Caller,
    unix_user: str | None,
    team_secrets: Collection[str],
) -> Conditions:
    """Raise ForbiddenError unless the caller may be inside the job's attempts in this pool.

    Return what the answer takes for granted about the attempt. `team_secrets` names those that the
    job's team has had, unchanged, since before the job was submitted.
    """
    caller.require(job.team, "member")
    if pool not in config.pools:
        raise ForbiddenError(f"Its pool {pool} has left the config.")
    tiers = tiers_of(config, scheduling_class_of(job))
    if closed := [tier for tier in tiers if tier not in config.exec_tiers]:
        raise ForbiddenError(
            f"Tier {closed[0]} binds {job.name}, and `exec` and `forward` would take its data to "
            "your machine. An operator can allow that by listing the tier in `exec_tiers`."
        )
    read = with_those_inside(config, (*(job.spec.datasets or ()), *job.inherited_datasets))
    if not caller.is_admin and (dataset := closed_to(config, job.team, read)):
        raise ForbiddenError(f"{job.name} reads {dataset}, which is no longer open to {job.team}.")
    runner = config.pools[config.engine_pool(pool)]
    conditions = Conditions(
        isolated=config.runs_on_server(pool) and not caller.is_admin, unix_user=None
    )
    if conditions["isolated"] and not runner.isolates_attempts:
        raise ForbiddenError(
            f"{job.name} runs as the server's own user, so only an admin of the installation may "
            "look inside it. An operator can set `isolation` on the local pool."
        )
    given_to_all = config.secrets_with((), pool)
    for secret in () if caller.is_admin else job.spec.secrets:
        if job.trusted and secret not in team_secrets and secret not in given_to_all:
            raise ForbiddenError(
                f"{job.name} may hold the server's own secret {secret}, so only an admin of the "
                "installation may look inside it."
            )
    if isinstance(runner, SlurmPool):
        conditions["unix_user"] = owner = runner.slurm.runs_as(job.user)
        submitted_it = caller.actor == job.actor and caller.actor.startswith(_PERSON)
        # Anybody who gives no proof has their work run as the pool's `user`.
        if not submitted_it and owner not in (runner.slurm.runs_as(unix_user), runner.slurm.user):
            raise ForbiddenError(
                f"{job.name} runs as the Unix user {owner}, and only they may look inside it. Run "
                "this as that user on one of the cluster's hosts, or signed in as its submitter."
            )
    return conditions
