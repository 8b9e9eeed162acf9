"""This module defines the pool type for `engine: slurm`, and its `slurm` section."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from burstlane.model.config.bridge import Host, Network
from burstlane.model.config.pools import ClusterPool
from burstlane.model.config.slurm_nodes import RentedNodeSettings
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
    """How Slurm accounts for one team's work."""

    account: Name | None = None
    """The team's Slurm account. With `accounts: true` it is by default the team's own name."""
    qos: Name | None = None
    """The team's QoS, in place of the pool's."""
    other_accounts: Several[Name] = Field(default=(), max_length=1000)
    """More accounts whose jobs are the team's. Child accounts go with their parents."""
    users: Several[Name] = Field(default=(), max_length=10_000)
    """Users who are in the team without being in one of its accounts. Their jobs are the team's
    unless the job's account is another team's."""


class BurstRule(Section):
    """Ordinary `sbatch` jobs that match every key of a rule may use rented nodes."""

    teams: Several[Name] = Field(default=(), max_length=10_000)
    """The job belongs to one of these teams."""
    partitions: Several[Name] = Field(default=(), max_length=100)
    """The job was submitted to these partitions and to no other."""
    qos: Several[Name] = Field(default=(), max_length=100)
    """The job has one of these QoS."""
    tier: Name
    """The tier that binds these jobs, which is required. burstlane can't see what they read."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.teams or self.partitions or self.qos):
            raise KeyProblem((), "say whose jobs may burst, with `teams`, `partitions` or `qos`.")
        return self

    def matches(self, team: str, partitions: Iterable[str], qos: str) -> bool:
        return (
            (not self.teams or team in self.teams)
            and (not self.partitions or set(partitions) <= set(self.partitions))
            and (not self.qos or qos.lower() in map(str.lower, self.qos))
        )


class SlurmSettings(Section):
    """How a pool with `engine: slurm` uses its cluster."""

    partitions: Several[Name] = Field(default=(), max_length=100)
    """The partitions that hold the pool's nodes. By default it is the cluster's default one. A
    node may be in only one pool."""
    burst_partition: Name = "burstlane"
    """The partition that holds the rented nodes. Its node set is the feature of the same name."""
    burst: tuple[BurstRule, ...] = Field(default=(), max_length=1000)
    """These rules opt ordinary `sbatch` jobs in to bursting. The first that matches a job applies.
    Each cloud pool that joins the cluster then has to state its `mounts`."""
    burst_features: Several[Name] = Field(default=(), max_length=100)
    """Features that every rented node is given, beside those that name its GPU. A job whose
    `--constraint` needs any other feature stays at home."""
    accounts: bool = False
    """Whether each team's work is charged to the Slurm account of the same name. Otherwise it goes
    to the user's default account."""
    qos: Name | None = None
    """The QoS with which work is submitted. By default Slurm chooses it."""
    teams: dict[Name, SlurmTeam] = Field(default_factory=dict, max_length=10_000)
    """The teams whose account or QoS differs from the pool's."""
    gpu_types: dict[Name, Name] = Field(default_factory=dict, max_length=100)
    """The GPU model for a GRES type or a node feature that names none, like `ampere: A100`."""
    user: Annotated[Name, AfterValidator(_not_root)] | None = None
    """The user who runs the work of root, and of unknown submitters. Without it such work is
    refused."""
    identity: Annotated[Literal["munge", "trust"], choice("munge", "trust")] = "munge"
    """How the server knows who submits: by a MUNGE credential, or on the client's word."""
    munge_socket: AbsolutePath | None = None
    """The path of MUNGE's socket, if it is not the usual one."""
    container: Annotated[Literal["apptainer", "pyxis"], choice("apptainer", "pyxis")] = "apptainer"
    """What runs a workload's `image`."""
    python: AbsolutePath | None = None
    """The path of a Python that has burstlane, on every node. By default it is the server's own."""
    scratch: AbsolutePath | None = None
    """A folder on each node's own disk, in which every user may write. By default /var/tmp."""
    time_limit: PositiveDuration | None = None
    """The time limit for work with no `timeout`. By default the partition's default applies."""
    conf: AbsolutePath | None = None
    """The path of the cluster's slurm.conf. By default it is $SLURM_CONF, or where Slurm's
    commands look."""
    controller: Host | None = None
    """The `host` or `host:port` at which rented nodes find the controller, and which the bridge
    lets them reach. By default it is the cluster's `SlurmctldHost`, as the server finds it."""
    munge_key: AbsolutePath | None = None
    """The path of the cluster's MUNGE key, for rented nodes whose image lacks it. They get it when
    they enrol."""
    rented: RentedNodeSettings = RentedNodeSettings()
    """The release, packages and config with which a rented machine joins the cluster."""
    isolated_networks: Several[Network] = Field(default=(), max_length=100)
    """The networks of all the nodes. On these, `burstlane slurm-prolog` keeps users apart."""
    poll: Duration = 0.5
    """The least time between two surveys of the cluster. Raise it on a very large cluster."""
    timeout: PositiveDuration = 20
    """How long one of Slurm's commands may take."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.burst_partition in self.partitions:
            problem = f"{self.burst_partition!r} is the `burst_partition`. Remove it here."
            raise KeyProblem(("partitions",), problem)
        return self

    def runs_as(self, submitter: str | None) -> str | None:
        """Return the Unix user who runs this submitter's work, or None if nobody may."""
        return self.user if submitter in (None, "root") else submitter

    def account_of(self, team: str) -> str | None:
        """Return the Slurm account to which the team's work is charged, if there is one."""
        own = self.teams.get(team)
        return (own and own.account) or (team.lower() if self.accounts else None)

    def qos_of(self, team: str) -> str | None:
        """Return the QoS with which the team's work is submitted, if there is one."""
        own = self.teams.get(team)
        return (own and own.qos) or self.qos

    def team_listing(self, user: str) -> str | None:
        """Return the first team that lists the user among its `users`, if any."""
        return next((team for team, own in self.teams.items() if user in own.users), None)

    def team_of(self, account: str, teams: Iterable[str]) -> str:
        """Return the first team that is charged to `account`, or else the team of that name."""
        wanted = account.lower()  # Slurm keeps accounts in lower case.
        for team, settings in self.teams.items():
            if wanted in map(str.lower, (settings.account or "", *settings.other_accounts)):
                return team
        return next((team for team in teams if team.lower() == wanted), account)


class SlurmPool(ClusterPool):
    """A Slurm cluster."""

    runs_as_submitter = True

    slurm: SlurmSettings = SlurmSettings()
    """How the pool uses its Slurm cluster."""


def share_a_cluster(one: object, other: object) -> bool:
    """Return whether two pools are parts of one Slurm cluster, with one burst partition."""
    if not isinstance(one, SlurmPool) or not isinstance(other, SlurmPool):
        return False
    ours, theirs = one.slurm, other.slurm
    return (ours.conf, ours.burst_partition) == (theirs.conf, theirs.burst_partition)
