"""These routes show and cancel Slurm's own jobs, by Slurm's ids.

A cluster's user may call them for their own jobs with a MUNGE credential in place of a token.
"""

import time
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Path

from burstlane.db import native_jobs
from burstlane.engines.slurm.jobs import SlurmJob
from burstlane.engines.slurm.lookup import JobLookup, describe
from burstlane.model.api.cluster_jobs import SLURM_ID, ClusterJobView, MungeView
from burstlane.model.config.config import Config
from burstlane.model.config.slurm import SlurmPool
from burstlane.model.errors import NotFoundError
from burstlane.model.events import CancelRequested
from burstlane.model.limits import MAX_PAGE
from burstlane.model.reasons import Decision
from burstlane.model.roles import Caller
from burstlane.policy.state.records import Workload
from burstlane.server.auth.munge import munge_socket
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.routes.views import decision_view
from burstlane.server.rules import ANYONE, MemberOrClusterUser, ViewerOrClusterUser

router = APIRouter()

SlurmId = Annotated[str, Path(pattern=SLURM_ID)]


class _Found(NamedTuple):
    """This is what Slurm and the records have under one id. Either list may be empty."""

    lookup: JobLookup | None
    jobs: list[SlurmJob]
    workloads: list[Workload]
    team: str | None


@router.get("/sign-in/munge", dependencies=[ANYONE])
def how_to_prove(installation: CurrentInstallation) -> MungeView:
    """Say which MUNGE socket a cluster's user makes their credential with."""
    return MungeView(socket=munge_socket(installation.fleet.config))


@router.get("/cluster-jobs")
def own_cluster_jobs(
    installation: CurrentInstallation, caller: ViewerOrClusterUser
) -> list[ClusterJobView]:
    """List the unfinished jobs of the user whom MUNGE vouches for. A token's holder has none."""
    config, user = installation.fleet.config, caller.unix_user
    if user is None:
        return []
    by_id = defaultdict(list)
    for job in (job for lookup in _lookups(config) for job in lookup.of_user(user)):
        if not job.ended:
            by_id[job.array or job.id].append(job)
    workloads = defaultdict(list)
    with installation.reading() as connection:
        for workload in native_jobs.workloads_of_user(connection, user):
            for name in native_jobs.ids_of(workload) & by_id.keys():
                workloads[name].append(workload)
    shown = sorted(by_id, key=lambda name: (len(name), name))[:MAX_PAGE]
    return [_view(config, name, by_id[name], workloads[name]) for name in shown]


@router.get("/cluster-jobs/{job}")
def get_cluster_job(
    installation: CurrentInstallation, caller: ViewerOrClusterUser, job: SlurmId
) -> ClusterJobView:
    """Return a Slurm job, a task of an array or a whole array, and why it waits."""
    found = _find(installation, caller, job)
    return _view(installation.fleet.config, job, found.jobs, found.workloads)


@router.post("/cluster-jobs/{job}/cancel")
def cancel_cluster_job(
    installation: CurrentInstallation, caller: MemberOrClusterUser, job: SlurmId
) -> ClusterJobView:
    """Cancel a Slurm job, a task of an array or a whole array."""
    found = _find(installation, caller, job)
    live = [workload for workload in found.workloads if workload.ended_at is None]
    if caller.unix_user is None:
        # A team's members may end what burstlane runs for the team, and not all else of theirs.
        caller.require(found.team if live else None, "member" if live else "admin")
    whole = [workload for workload in live if "_" not in job or workload.job.spec.task_count == 1]
    if found.lookup:
        found.lookup.cancel(job)
    if whole:
        now = time.time()
        installation.loop.inbox.append(
            [CancelRequested(now, workload.job.id, caller.actor) for workload in whole]
        )
    return get_cluster_job(installation, caller, job)


def _lookups(config: Config) -> list[JobLookup]:
    """Return a lookup for each cluster, however many pools share it."""
    by_cluster = {pool.slurm.conf: pool.slurm for pool in config.pools_of(SlurmPool).values()}
    return [JobLookup(settings) for settings in by_cluster.values()]


def _find(installation: Installation, caller: Caller, name: str) -> _Found:
    """Find a job that the caller may see. To them, other people's do not exist."""
    config = installation.fleet.config
    with installation.reading() as connection:
        workloads = native_jobs.workloads_of_job(connection, name)

    def is_seen(user: str | None, team: str | None) -> bool:
        if caller.unix_user:
            return user == caller.unix_user
        return caller.teams is None or team in caller.teams

    for lookup in _lookups(config):
        if jobs := lookup.with_id(name):
            # Slurm may use an id again, and another cluster may have the same one.
            own = [workload for workload in workloads if workload.job.user == jobs[0].user]
            team = own[0].job.team if own else None
            if not own and caller.teams:
                team = lookup.team_of(jobs[0], config.team_names)
            if is_seen(jobs[0].user, team):
                return _Found(lookup, jobs, own, team)
    if seen := [one for one in workloads if is_seen(one.job.user, one.job.team)]:
        return _Found(None, [], seen, seen[0].job.team)
    raise NotFoundError(f"You have no Slurm job {name}. `squeue --me` lists yours.")


def _view(
    config: Config, name: str, jobs: list[SlurmJob], workloads: list[Workload]
) -> ClusterJobView:
    """Describe a job as Slurm has it, with its workload's last decision if there is one."""
    workload = min(workloads, key=lambda one: one.ended_at is not None, default=None)
    job = min(jobs, key=lambda one: (not one.waiting, one.ended), default=None)
    decision = (workload and workload.decision) or Decision(time.time(), "", ())
    is_decided = workload is not None and workload.ended_at is None and bool(decision.summary)
    if job and job.waiting and not (is_decided and not job.array):
        decision = replace(decision, summary=describe(job))
    elif job and not job.waiting:
        burst = f" {decision.summary}" if job.admin.mark and not job.runs_where_it_queued else ""
        decision = replace(decision, summary=describe(job) + burst)
    elif workload and not job:
        decision = replace(
            decision, summary=f"It {workload.state}. {workload.message or ''}".strip()
        )
    title = job.name if job else workloads[0].job.name
    return ClusterJobView(
        id=name,
        name=title,
        user=job.user if job else workloads[0].job.user or "",
        states=dict(Counter(one.state for one in jobs)),
        workload=workload.job.id if workload else None,
        decision=decision_view(
            title, decision, workload.warnings if workload else (), config.currency
        ),
    )
