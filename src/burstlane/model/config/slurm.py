"""The `slurm` section of an owned pool."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from burstlane.model.config.bridge import Host, Network
from burstlane.model.errors import InputError
from burstlane.model.yaml.documents import KeyProblem, Section
from burstlane.model.yaml.fields import (
    AbsolutePath,
    Duration,
    Name,
    PositiveDuration,
    Several,
    choice,
)


def _not_root(user: str) -> str:
    if user == "root":
        raise InputError("attempts never run as root. Name an ordinary user.")
    return user


class SlurmTeam(Section):
    account: Name | None = None
    """By default the team's own name, if the pool sets `accounts: true`."""
    qos: Name | None = None


class SlurmSettings(Section):
    """How a pool with `engine: slurm` uses its cluster."""

    partitions: Several[Name] = Field(default=(), max_length=100)
    """The pool's nodes. By default those of the cluster's default partition."""
    burst_partition: Name = "burstlane"
    """Holds the rented nodes. Its node set is the feature of the same name."""
    accounts: bool = False
    """Whether each team's work is charged to the Slurm account of the same name."""
    qos: Name | None = None
    teams: dict[Name, SlurmTeam] = Field(default_factory=dict, max_length=10_000)
    """Teams whose account or QoS differs."""
    gpu_types: dict[Name, Name] = Field(default_factory=dict, max_length=100)
    """The GPU model for a GRES type or a node feature that names none: `ampere: A100`."""
    user: Annotated[Name, AfterValidator(_not_root)] | None = None
    """Runs the work of root, and of submitters who are not known. Without it that is refused."""
    identity: Annotated[Literal["munge", "trust"], choice("munge", "trust")] = "munge"
    """How the server knows who submits: by a MUNGE credential, or on the client's word."""
    munge_socket: AbsolutePath | None = None
    """Where it is not MUNGE's usual one."""
    container: Annotated[Literal["apptainer", "pyxis"], choice("apptainer", "pyxis")] = "apptainer"
    """What runs a workload's `image`."""
    python: AbsolutePath | None = None
    """A Python on every node that has burstlane. By default the server's own."""
    scratch: AbsolutePath | None = None
    """A folder on each node's own disk, in which every user may write. By default /var/tmp."""
    time_limit: PositiveDuration | None = None
    """Asked of Slurm for work with no `timeout`. By default, the partition's own default."""
    conf: AbsolutePath | None = None
    """The cluster's slurm.conf, where Slurm's commands don't find it themselves."""
    controller: Host | None = None
    """The `host` or `host:port` from which rented nodes fetch slurm.conf, unless they have it."""
    munge_key: AbsolutePath | None = None
    """The cluster's key, for rented nodes whose image lacks it. They get it when they enrol."""
    isolated_networks: Several[Network] = Field(default=(), max_length=100)
    """The networks of all the nodes. On these, `burstlane slurm-prolog` keeps users apart."""
    poll: Duration = 0.5
    """The least time between two looks at the cluster."""
    timeout: PositiveDuration = 20
    """How long one of Slurm's commands may take."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.burst_partition in self.partitions:
            problem = f"{self.burst_partition!r} is the `burst_partition`. Remove it here."
            raise KeyProblem(("partitions",), problem)
        return self

    def runs_as(self, submitter: str | None) -> str | None:
        return self.user if submitter in (None, "root") else submitter

    def account_of(self, team: str) -> str | None:
        own = self.teams.get(team)
        return (own and own.account) or (team.lower() if self.accounts else None)

    def qos_of(self, team: str) -> str | None:
        own = self.teams.get(team)
        return (own and own.qos) or self.qos

    def team_of(self, account: str, teams: Iterable[str]) -> str:
        """The first team that is charged to `account`; otherwise the team of that name."""
        wanted = account.lower()  # Slurm keeps accounts in lower case.
        mapped = (team for team, it in self.teams.items() if (it.account or "").lower() == wanted)
        return next(mapped, None) or next((it for it in teams if it.lower() == wanted), account)
