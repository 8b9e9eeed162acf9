"""These are the forms of `ps`, `why` and `cancel` that take Slurm's own ids."""

import re
from collections.abc import Sequence

from burstlane.cli.output import plain, print_json, print_table
from burstlane.client._cluster_jobs import ClusterJobs
from burstlane.model.api.cluster_jobs import SLURM_ID, ClusterJobView
from burstlane.model.errors import NotFoundError


def slurm_job(name: str) -> ClusterJobView | None:
    """Return the Slurm job with this id, or None if the name may be a workload's instead."""
    if not re.fullmatch(SLURM_ID, name):
        return None
    jobs = ClusterJobs()
    try:
        return jobs.get(name)
    except NotFoundError:
        if jobs.uses_munge:  # Without a token there is nothing else that it could be.
            raise
        return None


def print_jobs(jobs: Sequence[ClusterJobView], *, as_json: bool) -> None:
    """Print the table of `ps` for Slurm's jobs."""
    if as_json:
        return print_json(jobs)
    if not jobs:
        return print("You have no Slurm jobs that wait or run.")
    return print_table(
        ("JOB", "NAME", "STATE", "NOTE"),
        ((job["id"], job["name"], _states(job), job["decision"]["summary"]) for job in jobs),
    )


def cancel_jobs(jobs: Sequence[ClusterJobView], *, as_json: bool, quiet: bool) -> None:
    """Cancel Slurm's jobs and, unless `quiet`, say how each then stands."""
    client = ClusterJobs()
    cancelled = [client.cancel(job["id"]) for job in jobs]
    if quiet:
        return None
    if as_json:
        return print_json({**cancelled[-1], "ids": [job["id"] for job in cancelled]})
    lines = (f"Job {job['id']} ({job['name']}): {_states(job)}." for job in cancelled)
    return print("\n".join(map(plain, lines)))


def _states(job: ClusterJobView) -> str:
    states = job["states"]
    if sum(states.values()) <= 1:
        return "".join(states).lower() or "ended"
    return ", ".join(f"{count:,} {state.lower()}" for state, count in states.items())
