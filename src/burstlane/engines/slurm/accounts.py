"""This module reads the cluster's accounts, who belongs to them, and the limits on running jobs."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from burstlane.engines.slurm.commands import SlurmCommands
from burstlane.engines.slurm.nodes import job_defaults_in
from burstlane.formats.sbatch.slurm_syntax import parse_memory
from burstlane.model.config.slurm import SlurmSettings

# Limits are by resource, as Slurm names them: `cpu`, `gres/gpu`, `gres/gpu:a100`, and also `jobs`.
Amounts = Mapping[str, int]
_ROOT = "root"


class Association(NamedTuple):
    """An association names an account, or a user in it, perhaps for one partition."""

    account: str
    user: str = ""
    partition: str = ""


class QosLimits(NamedTuple):
    """These are the limits of one QoS: on all its jobs, on each user's and on each account's."""

    together: Amounts
    per_user: Amounts
    per_account: Amounts


@dataclass(frozen=True)
class Accounts:
    """This is what the cluster's database says. A cluster without one has nothing here."""

    parents: dict[str, str] = field(default_factory=dict)
    # These limit each association together with all those below it.
    group_limits: dict[Association, Amounts] = field(default_factory=dict)
    max_jobs: dict[Association, int] = field(default_factory=dict)
    qos_limits: dict[str, QosLimits] = field(default_factory=dict)
    enforces_limits: bool = False
    # Without this, Slurm lets anybody name any account.
    checks_members: bool = False
    # Whether `sacct` knows how many GPUs each job had.
    counts_gpus: bool = False
    # These are the defaults for CPUs and memory in any partition that lacks its own.
    job_defaults: str = ""

    def lineage(self, account: str) -> list[str]:
        """Return the account, its parent, and so on up to the root."""
        found = [account.lower()]
        while (parent := self.parents.get(found[-1])) and parent not in found:
            found.append(parent)
        return found

    def team_of(self, account: str, settings: SlurmSettings, teams: Collection[str]) -> str | None:
        """Return the team of the account or, failing that, of the nearest account above it."""
        found = (settings.team_of(name, teams) for name in self.lineage(account))
        return next((team for team in found if team in teams or team in settings.teams), None)

    def users_of(self, team: str, settings: SlurmSettings, teams: Collection[str]) -> set[str]:
        """Return the users of the team's accounts, and those whom the config lists for it."""
        users = set(settings.teams[team].users) if team in settings.teams else set()
        for account, members in self.members.items():
            if self.team_of(account, settings, teams) == team:
                users |= members
        return users

    @cached_property
    def members(self) -> dict[str, set[str]]:
        """Return the users of each account that has any of its own."""
        found: dict[str, set[str]] = {}
        for association in self.group_limits:
            if association.user:
                found.setdefault(association.account, set()).add(association.user)
        return found

    def top_accounts(self) -> list[str]:
        """Return the accounts right below the root that have users, in them or further down."""
        lineages = (self.lineage(account) for account in self.members if account != _ROOT)
        return sorted({[name for name in lineage if name != _ROOT][-1] for lineage in lineages})


def read_accounts(commands: SlurmCommands) -> Accounts:
    """Read the associations and the QoS limits. Raises SlurmError if slurmdbd does not answer."""
    shown = commands.run("scontrol", "show", "config")
    config = dict(re.findall(r"^(\w+) *= (.*)$", shown, re.MULTILINE))
    job_defaults = job_defaults_in(config)
    if "slurmdbd" not in config.get("AccountingStorageType", ""):
        return Accounts(job_defaults=job_defaults)

    def rows(what: str, columns: str, *filters: str) -> Iterator[list[str]]:
        words = ("--noheader", "--parsable2", "show", what, *filters, f"format={columns}")
        lines = (line.split("|") for line in commands.run("sacctmgr", *words).splitlines())
        return (cells for cells in lines if len(cells) == columns.count(",") + 1)

    enforced = config.get("AccountingStorageEnforce", "")
    accounts = Accounts(
        enforces_limits=bool(re.search("limits|safe", enforced)),
        checks_members="associations" in enforced,
        counts_gpus="gres/gpu" in config.get("AccountingStorageTRES", "").split(","),
        job_defaults=job_defaults,
    )
    columns = "Account,User,Partition,ParentName,MaxJobs,GrpJobs,GrpTRES"
    for account, user, partition, parent, max_jobs, *group in rows(
        "associations", columns, f"cluster={config.get('ClusterName', '')}"
    ):
        association = Association(account, user, partition)
        accounts.group_limits[association] = amounts(*group)
        if parent and not user:
            accounts.parents[account] = parent
        if max_jobs.isdecimal():
            accounts.max_jobs[association] = int(max_jobs)
    columns = "Name,GrpJobs,GrpTRES,MaxJobsPU,MaxTRESPU,MaxJobsPA,MaxTRESPA"
    for name, *cells in rows("qos", columns):
        accounts.qos_limits[name] = QosLimits(*map(amounts, cells[::2], cells[1::2]))
    return accounts


def amounts(jobs: str, resources: str) -> dict[str, int]:
    """Read a number of jobs, and a list such as `cpu=4,mem=8G,gres/gpu=2`."""
    found = {"jobs": int(jobs)} if jobs.isdecimal() else {}
    for name, value in re.findall(r"([^=,]+)=(\d{1,15}(?:\.\d+)?[KMGTP]?)(?=,|$)", resources):
        if name == "mem":
            found[name] = parse_memory(value)
        else:
            found[name] = int(float(value.rstrip("KMGTP")) * 1024 ** ("KMGTP".find(value[-1]) + 1))
    return found
