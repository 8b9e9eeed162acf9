"""This module looks up and cancels Slurm jobs for the API, beside the engine and on any server."""

import re
from collections.abc import Collection

from burstlane.engines.slurm.accounts import read_accounts
from burstlane.engines.slurm.commands import SILENCE, SlurmCommands
from burstlane.engines.slurm.jobs import OPT_OUT, SlurmJob, list_jobs
from burstlane.engines.slurm.needs import what_it_waits_for
from burstlane.engines.slurm.nodes import list_nodes
from burstlane.model.config.slurm import SlurmSettings


class JobLookup:
    """This asks one cluster about its jobs. It remembers nothing, and any thread may use it."""

    def __init__(self, settings: SlurmSettings) -> None:
        self._settings, self._commands = settings, SlurmCommands(settings)

    def with_id(self, name: str) -> list[SlurmJob]:
        """Return the job or the task with this id, or every task of the array that has it."""
        found = list_jobs(self._commands, f"--jobs={name}")
        return [job for job in found if name in (job.id, job.array)]

    def of_user(self, user: str) -> list[SlurmJob]:
        return [job for job in list_jobs(self._commands, f"--user={user}") if job.user == user]

    def team_of(self, job: SlurmJob, teams: Collection[str]) -> str | None:
        by_account = read_accounts(self._commands).team_of(job.account, self._settings, teams)
        return by_account or self._settings.team_listing(job.user)

    def cancel(self, name: str) -> None:
        over = ("Invalid job id", "already completing", SILENCE)
        self._commands.run("scancel", name, unless=over)

    def rented_addresses(self) -> set[str]:
        """Return the addresses at which the cluster knows its rented nodes."""
        nodes = list_nodes(self._commands).values()
        return {node.address for node in nodes if self._settings.burst_partition in node.features}


def describe(job: SlurmJob) -> str:
    """Return what burstlane is doing with a job, from Slurm's own record of it."""
    if job.ended:
        return f"It has ended as {job.state}."
    if not job.waiting:
        return f"It runs on {job.node_list}." if job.node_list else "It is finishing."
    if words := what_it_waits_for(job):
        return f"Nothing is rented for it, because {words}."
    if OPT_OUT in (job.keys or ()):
        return "It waits at home, because its comment opts out of bursting."
    reason = re.sub(r"^None$", "none yet", job.reason)
    return job.admin.note or (
        f"It waits at home (Slurm's reason: {reason}). burstlane has not taken it on: it is new, "
        "it is behind many like it, or no rule in `slurm.burst` opts it in."
    )
