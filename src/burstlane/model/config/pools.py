"""This module defines the kinds of pool in the config's `pools` section.

Each class holds only the keys that it takes.

    OwnedPool (`engine`)                  BurstPool (`cloud`)
        LocalPool                             SandboxPool, in providers/sandbox.py
        ClusterPool                           PricedPool
            SlurmPool, in slurm.py                ManagedPool, in providers/managed.py
            KubernetesPool, in kubernetes.py      CloudPool
                                                      one class for each provider, in providers/

Other code asks a pool for a trait, such as `shared` or `is_real_cloud`, and never compares the
name of its engine or cloud. `pool_types.py` chooses the class for what the operator wrote.
"""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from burstlane.model.config.cloud_keys import (
    Address,
    Reference,
    RentedMarket,
    TagKey,
    TagValue,
    TypePattern,
    reserved_tag_problem,
)
from burstlane.model.config.dcgm import DcgmSource
from burstlane.model.config.nfs import MountPoint, NfsExport
from burstlane.model.config.ssh import SshSettings, Via
from burstlane.model.config.stores import PoolStore
from burstlane.model.errors import InputError
from burstlane.model.providers.disks import Disks
from burstlane.model.providers.provider import ASSUMED_EGRESS, Provider
from burstlane.model.yaml.documents import KeyProblem, Section
from burstlane.model.yaml.fields import (
    AbsolutePath,
    Country,
    Cpus,
    Duration,
    GpuSet,
    Money,
    Name,
    PositiveDuration,
    Several,
    Size,
    Speed,
    Text,
    choice,
)

MIN_LEASE_S = 2
REPRICE_EVERY_S = 300
DEFAULT_START_WITHIN_S, DEFAULT_JOIN_TIMEOUT_S = 60, 600
# The defaults of a burst pool suit a rehearsal, and would misjudge a real cloud.
_REAL_DEFAULTS = {"boot_time": 180, "cool_off": 180, "join_timeout": 900}


class Reserve(Section):
    """What each node keeps back for monitoring. It holds for the rented nodes that join, too."""

    cpus: float = Field(default=0, ge=0, le=100_000)
    """The cores that no workload is given."""
    memory: Size = 0
    """The memory that no workload is given."""


class BasePool(Section):
    """The keys and traits that every pool has."""

    # Most configs use two or three kinds of pool, so the others' validators are never built.
    model_config = ConfigDict(defer_build=True)

    is_local: ClassVar[bool] = False
    """Whether its engine runs work on the server's own machine."""
    shared: ClassVar[bool] = False
    """Whether it is a cluster with a queue of its own, whose engine picks the nodes."""
    runs_in_pods: ClassVar[bool] = False
    """Whether its engine runs all work in an image, with a network and mounts of its own."""
    has_autoscaler: ClassVar[bool] = False
    """Whether a cluster's autoscaler brings and removes its nodes, in its own time."""
    runs_as_submitter: ClassVar[bool] = False
    """Whether its engine runs work as the Unix user who submitted it."""

    country: Country | None = None
    """The country that its nodes are in, which tiers are checked against. On a real cloud it
    follows from `region`."""
    bandwidth: Speed = Field(default=125e6, json_schema_extra={"default": "1Gbit/s"})
    """The speed at which datasets move into or out of this pool."""
    ingress_per_gb: Money = Decimal(0)
    """The price of a GB that is sent into this pool."""
    egress_per_gb: Money = Decimal(0)
    """The price of a GB that is sent out of this pool. On a real cloud it is by default the list
    price for the destination."""
    egress_to: dict[Name, Money] = Field(default_factory=dict, max_length=1000)
    """The price of a GB that is sent to each of these pools, such as over an interconnect."""
    mounts: Several[AbsolutePath] | None = None
    """The folders that its nodes see. A local pool without this key sees all of the machine's."""
    cache: AbsolutePath | None = None
    """A folder on each node that keeps environments, `setup` results and copies of datasets."""
    store: PoolStore | None = None
    """A bucket near its nodes. By default they use the server's store."""

    @property
    def is_real_cloud(self) -> bool:
        """Return whether its nodes are rented for money."""
        return False

    @property
    def direct(self) -> bool:
        """Return whether its nodes are real machines, in no cluster, that are reached by SSH."""
        return False

    @property
    def linked(self) -> bool:
        """Return whether its nodes reach nothing at home but the server, by a link that we open."""
        return self.direct

    @property
    def rents_processes(self) -> bool:
        """Return whether its rented nodes are only processes on the server's own machine."""
        return False

    @property
    def isolates_attempts(self) -> bool:
        """Return whether each local attempt gets its own files, processes and network."""
        return False

    @property
    def location(self) -> tuple[str | None, ...]:
        """Return the settings that say where its rented nodes are. A change loses them."""
        return ()

    def sees(self, path: str) -> bool:
        """Return whether work in this pool can reach the path."""
        if self.mounts is None:
            return self.is_local
        return any(PurePosixPath(path).is_relative_to(mount) for mount in self.mounts)

    def warnings(self) -> Iterator[str]:
        """Yield what is valid but risky, as sentences that follow the words "Pool NAME"."""
        yield from ()


class OwnedPool(BasePool):
    """Nodes that the operator already has, on which an engine runs work."""

    owned: ClassVar[Literal[True]] = True
    cloud: ClassVar[None] = None
    region: ClassVar[None] = None

    engine: Name
    """What runs the work: `local`, `slurm`, `kubernetes`, or an installed plug-in."""
    on_prem: bool = False
    """Whether the nodes are on your own premises, as the tier `on-prem` requires."""
    gpu_memory: Size | None = None
    """The memory of each GPU. By default it is detected, or is that of the GPU model."""
    disk: Size | None = None
    """The disk space that work may use on each node, where the engine does not report it."""
    isolation: Annotated[Literal["none", "bubblewrap"], choice("none", "bubblewrap")] = "none"
    """With `bubblewrap`, the local engine gives each attempt its own files, processes and network.
    Members may then use the pool, and not only admins."""
    gpu_hour_cost: Money = Decimal(0)
    """What an hour of one GPU costs you, for statements and for comparisons with the cloud."""
    cpu_hour_cost: Money = Decimal(0)
    """What an hour of one core costs you, for work that uses no GPU."""
    reserve: Reserve = Reserve()
    """The cores and memory that each node keeps back. Other people's work is counted against them
    first."""
    max_queued: int = Field(default=100, ge=1, le=10_000)
    """How many tasks may wait in the engine's own queue at once."""
    start_within: PositiveDuration = DEFAULT_START_WITHIN_S
    """How long the engine gets to start work for which it seems to have capacity, and how long a
    rented node may be not ready."""

    @property
    def isolates_attempts(self) -> bool:
        return self.isolation != "none"


class LocalPool(OwnedPool):
    """The server's own machine."""

    is_local = True

    gpus: GpuSet | None = None
    """The GPUs of each node. By default they are detected with nvidia-smi, within the server's
    `CUDA_VISIBLE_DEVICES`."""
    devices: Several[int] | None = None
    """Which of this machine's GPUs the pool may use, by index. By default it gets the lowest that
    no other pool has. One that a reload moves to another pool is free there once its job has
    ended."""
    cpus: Cpus | None = None
    """The cores of each node. By default they are the machine's."""
    memory: Size | None = None
    """The memory of each node. By default it is the machine's."""
    nodes: int = Field(default=1, ge=1, le=10_000)
    """How many nodes this machine is treated as, to rehearse gangs."""


class ClusterPool(OwnedPool):
    """A cluster that reports its nodes itself. A plug-in's engine gets a pool of this class."""

    shared = True

    dcgm: DcgmSource | None = None
    """Where to read how busy the cluster's native jobs keep their GPUs."""

    @model_validator(mode="after")
    def _check_isolation(self) -> Self:
        if self.isolation != "none":
            raise KeyProblem(("isolation",), "this key is only for `engine: local`. Remove it.")
        return self


def _required_cap(value: object) -> object:
    if value is None:
        raise InputError("a burst pool needs this hard cap. Add it.")
    return value


class BurstPool(BasePool):
    """Nodes that are rented in one region. A subclass names the provider that rents them out."""

    provider: ClassVar[Provider]
    owned: ClassVar[Literal[False]] = False
    engine: ClassVar[None] = None
    on_prem: ClassVar[bool] = False

    cloud: Name
    """Who rents the nodes out: `aws`, `gcp`, `azure`, `kubernetes` for a managed cluster's
    autoscaler, `sandbox`, or an installed plug-in."""
    joins: Name | None = None
    """The Slurm or Kubernetes pool that these nodes join. Without it they are direct nodes."""
    region: Name | None = None
    """The cloud's name for the region, which gives the pool's `country`. A real cloud requires it,
    and refuses one that is unknown."""
    zones: Several[Name] = ()
    """The zones in which nodes may be rented, like `eu-west-2a`, `europe-west2-a`, or on Azure
    `1`. By default a real cloud uses all of the region's, and the sandbox has one. A gang stays in
    one zone."""
    max_gpus: Annotated[int, Field(ge=0, le=1_000_000), BeforeValidator(_required_cap)] = Field(
        default=None, validate_default=True
    )
    """The hard cap on rented GPUs, which is required. A node counts from its request until the
    cloud has ended it. Over a lowered cap, no task starts in the pool, nodes go back as they
    empty, and replicas that no longer fit are stopped."""
    max_cpu_nodes: int = Field(default=10, ge=0, le=100_000)
    """The hard cap on rented nodes that have no GPUs."""
    min_cpus_per_gpu: float | None = Field(default=None, ge=0)
    """The fewest cores for each GPU that an instance type may have, in place of the config's."""
    idle_timeout: Duration = 300
    """How long a node with no work is kept before it is released."""
    lease: PositiveDuration = 3600
    """How much of a node's time is reserved from the budget at once. A node whose lease is not
    renewed ends by itself."""
    boot_time: Duration = 2
    """How long a node takes to boot. On a real cloud it is 3m until boots have been timed."""
    join_timeout: PositiveDuration = DEFAULT_JOIN_TIMEOUT_S
    """How long after its boot time a node may take to join. On a real cloud it is 15m. If three
    nodes in a row never join, the pool rents no more until `burstlane up`."""
    cool_off: PositiveDuration = 60
    """How long a sold-out offer counts as unavailable. On a real cloud it is 3m."""
    interruption_rate: float = Field(default=0.06, ge=0, le=100_000)
    """How many spot interruptions are assumed for each hour of a node."""
    notice: Duration = 30
    """The time from a reclaim notice to the node's end. By default it is the cloud's usual one."""

    @model_validator(mode="after")
    def _check_lease(self) -> Self:
        if self.lease < MIN_LEASE_S:
            raise KeyProblem(("lease",), f"a lease is at least {MIN_LEASE_S}s.")
        return self

    def check_home(self, owned: Sequence[str], *, on_cluster: bool, has_bridge: bool) -> None:
        """Raise KeyProblem if the pool does not fit the rest of the config.

        `owned` names the owned pools, and `on_cluster` says whether a cluster runs its work.
        """

    @property
    def is_real_cloud(self) -> bool:
        return self.provider.is_real

    @property
    def vendor(self) -> str:
        """Return the name of the cloud that prices its machines, and bills for them."""
        return self.cloud

    @property
    def joins_home(self) -> bool:
        """Return whether its nodes join an owned pool, whose engine then runs their work."""
        return self.joins is not None

    @property
    def location(self) -> tuple[str | None, ...]:
        return self.cloud, self.region

    @property
    def playback_speed(self) -> float:
        """Return how many seconds pass on its spot market in each real second."""
        return 1

    @property
    def reprice_every_s(self) -> float | None:
        """Return how often its offers are requested again, or None if they never change."""
        return REPRICE_EVERY_S


class PricedPool(BurstPool):
    """Machines of a real cloud's instance types, whoever launches them."""

    types: Several[TypePattern] = Field(default=(), max_length=1000)
    """The instance types that may be rented, with `*` and `?`, such as `g5.*`. By default all with
    a price may. A pattern that matches no known type is refused."""
    markets: Several[RentedMarket] = Field(default=("spot", "on-demand"), min_length=1)
    """The markets on which nodes may be rented."""
    disk_size: Size = Field(
        default=200 * 10**9, ge=10**10, le=64 * 10**12, json_schema_extra={"default": "200GB"}
    )
    """The size of each node's boot disk. burstlane encrypts one that it makes, and deletes it with
    the node. In a managed cluster, state the size that the autoscaler gives nodes."""

    @staticmethod
    def defaults_on(provider: Provider, region: object) -> dict[str, object]:
        """Return the defaults of the keys that depend on the provider and the region."""
        country = provider.regions.get(str(region))
        return {**_REAL_DEFAULTS, "notice": provider.notice_s, "country": country}

    def check_country(self) -> None:
        """Raise KeyProblem unless the provider knows the region to be in the pool's country."""
        if not self.provider.regions:
            return
        try:
            country = self.provider.require_country(self.region or "")
        except InputError as error:
            raise KeyProblem(("region",), str(error)) from None
        if self.country != country:
            problem = f"{self.region} is in {country}, not {self.country}. Remove this key."
            raise KeyProblem(("country",), problem)

    @property
    def disk_gib(self) -> int:
        """Return the size of a node's boot disk in GiB, rounded up."""
        return math.ceil(self.disk_size / 2**30)

    def disks_for(self, instance_type: str, gpus: int) -> Disks:
        """Return the disks that a node of this type, with this many GPUs, is launched with."""
        return Disks("", self.disk_gib, self.disk_gib)


class CloudPool(PricedPool):
    """Virtual machines on a real cloud, which boot from burstlane's script.

    Each provider has a subclass, which sets `provider` and may add a settings section. A cloud
    that describes nothing gets this class itself.
    """

    provider = Provider(name="")

    ssh: SshSettings = SshSettings()
    """How the server reaches direct nodes."""
    connected: Annotated[str, Field(pattern=r"^[a-z][a-z0-9]{7}$")] | None = None
    """The mark that `connect` writes here, and puts in the names of what it creates."""
    node_setup: Text | None = None
    """A shell script that each direct node runs as root before it takes work."""
    nfs: dict[MountPoint, NfsExport] = Field(default_factory=dict, max_length=100)
    """The NFS exports that each joined node mounts, like `/home: nfs1:/export/home`. Mount options
    may follow after a space. Each is added to `mounts`, and to what nodes may reach at home."""
    network: Reference | None = None
    """The VPC or virtual network that the nodes are in."""
    subnets: Several[Reference] = Field(default=(), max_length=100)
    """The nodes' subnets: one for the region or, on AWS, one for each zone."""
    image: Reference | None = None
    """The x86-64 image that nodes boot. By default it is the cloud's own Ubuntu with NVIDIA's
    driver."""
    cpu_image: Reference | None = None
    """The image for nodes without GPUs. By default it is `image`, or else plain Ubuntu."""
    identity: Reference | None = None
    """What a node acts as: an instance profile, a service account or a managed identity. It needs
    none. On AWS, a Slurm job on the node can use it too."""
    disk_throughput: Speed | None = Field(default=None, ge=125e6, le=1000 * 2**20)
    """The speed of AWS's gp3 disks and Google's Hyperdisk, from 125MB/s to 1000MiB/s, which is
    added to the price. By default it is 500MiB/s with GPUs, and the lowest without."""
    disk_key: Reference | None = None
    """Your own key for encrypting the nodes' disks. By default the cloud's key is used."""
    public_address: bool = False
    """Whether nodes get a public address. Direct nodes do by default, unless `ssh` names another
    way to them."""
    reservations: dict[Name, Several[Reference]] = Field(default_factory=dict, max_length=100)
    """The ids of reservations, by instance type. They are used before spot and on-demand, at no
    charge."""
    tags: dict[TagKey, TagValue] = Field(default_factory=dict, max_length=30)
    """Up to 30 tags that are put on everything that is rented, beside burstlane's own."""
    endpoint: Address | None = None
    """The URL of the cloud's API, if it is not at its usual address."""
    metadata_url: Address | None = None
    """Where a node asks for its reclaim notice, if not at the cloud's usual address."""
    poll_interval: Duration = Field(default=5, le=10)
    """The least time between two listings of the cloud's machines. It may be up to 10s."""

    @model_validator(mode="before")
    @classmethod
    def _add_defaults(cls, data: Any) -> Any:
        """Fill in the keys whose defaults depend on the provider, the region or other keys."""
        if not isinstance(data, dict):
            return data
        defaults = cls.defaults_on(cls.provider, data.get("region"))
        if data.get("joins") is None:
            defaults["public_address"] = _needs_public_address(data.get("ssh"))
        filled = defaults | data
        if isinstance(exports := data.get("nfs"), dict) and exports:
            filled["mounts"] = _with_mount_points(data.get("mounts"), exports)
        if not cls.provider.regions:
            # Residency fails closed: with nothing to check it against, a stated country is void.
            del filled["country"]
        return filled

    @model_validator(mode="after")
    def _check_access(self) -> Self:
        for key in sorted(self.model_fields_set & {"ssh", "node_setup"}) if self.joins else ():
            raise KeyProblem((key,), "this key is only for a pool with no `joins`.")
        if self.nfs and not self.joins:
            raise KeyProblem(("nfs",), "a direct node mounts nothing of home's. Add `joins`.")
        if self.direct and self.ssh.via == "public" and not self.public_address:
            problem = "`ssh.via: public` needs a public address. Remove one of the two."
            raise KeyProblem(("public_address",), problem)
        for key in self.tags:
            if key.lower().startswith(self.provider.reserved_tag_prefixes):
                raise KeyProblem(("tags", key), reserved_tag_problem(key))
        return self

    @model_validator(mode="after")
    def _check_region(self) -> Self:
        provider = self.provider
        if not provider.regions:
            return self
        if self.region is None:
            raise KeyProblem(("region",), f"a pool on {self.cloud} needs this key. Add it.")
        self.check_country()
        for zone in self.zones:
            if not provider.has_zone(self.region, zone):
                example = provider.zone_example.replace("{region}", self.region)
                fix = f"Write one like {example}." if example else "Correct it."
                raise KeyProblem(("zones",), f"{zone!r} is not a zone of {self.region}. {fix}")
        return self

    def check_home(self, owned: Sequence[str], *, on_cluster: bool, has_bridge: bool) -> None:
        if self.joins and not on_cluster:
            problem = "only `sandbox` can join a local pool. Remove this key, for direct nodes."
            raise KeyProblem(("joins",), problem)
        if self.ssh.via == "bridge" and not has_bridge:
            problem = "this needs a `bridge.endpoint`. Over a VPN of your own, write `private`."
            raise KeyProblem(("ssh", "via"), problem)

    def warnings(self) -> Iterator[str]:
        provider, cloud = self.provider, f"is on {self.cloud}, whose package does not say"
        if not provider.regions:
            yield (
                f"{cloud} where its regions are. The pool is in no country, whatever its `country` "
                "says, so a tier allows it only by naming it in `pools`."
            )
        if not provider.egress and "egress_per_gb" not in self.model_fields_set:
            yield (
                f"{cloud} what egress costs, so {ASSUMED_EGRESS.elsewhere} US dollars a GB is "
                "assumed. Set the pool's `egress_per_gb`."
            )
        if "spot" in self.markets and not (provider.notice_reader or provider.notice_script):
            yield (
                f"{cloud} how a reclaim is announced. A spot node may be taken with no time to "
                "checkpoint."
            )
        if not (provider.power_off_ends_bill or provider.self_deletion):
            yield (
                f"{cloud} how a machine ends its own bill. While the server is down, a node whose "
                "lease has ended powers off, and may still be charged for."
            )

    @property
    def direct(self) -> bool:
        return self.joins is None

    @property
    def ssh_via(self) -> Via:
        """Which of a direct node's addresses the server connects to."""
        return self.ssh.via or ("public" if self.public_address else "private")

    @property
    def spot_shutdown_s(self) -> int | None:
        """Return how long a spot machine has left when its power button is pressed as a reclaim
        notice.

        It is None on a cloud that does not press the button.
        """
        return None

    def stock_ubuntu(self, gpu_model: str | None) -> str | None:
        """Return the Ubuntu release of a node with these GPUs, or None if the image is your own."""
        return None if self.image or (self.cpu_image and gpu_model is None) else "24.04"


# Testing `pool.owned` tells the type checker which of the two a pool is.
Pool = OwnedPool | BurstPool


def _needs_public_address(ssh: object) -> bool:
    """Judge a direct pool's `ssh` section as it was written, before it has been validated."""
    given = ssh if isinstance(ssh, dict) else {}
    return given.get("via") == "public" or not (given.get("via") or given.get("proxy_command"))


def _with_mount_points(mounts: object, exports: dict[object, object]) -> list[object]:
    """Add the places of `nfs` to `mounts`, both as they were written."""
    listed = list(mounts) if isinstance(mounts, list | tuple) else [mounts] if mounts else []
    return listed + [at for at in exports if str(at).startswith("/") and at not in listed]
