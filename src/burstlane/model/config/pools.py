"""The `pools` section of the config."""

import re
from decimal import Decimal
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from burstlane.model.config.cloud_keys import (
    Address,
    AwsSettings,
    Reference,
    RentedMarket,
    TagKey,
    TagValue,
    TypePattern,
)
from burstlane.model.config.kubernetes import KubernetesSettings
from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.config.ssh import SshSettings, Via
from burstlane.model.config.stores import PoolStore
from burstlane.model.errors import InputError
from burstlane.model.gpus import NO_GPUS
from burstlane.model.providers.azure import AzureSettings
from burstlane.model.providers.gcp import GcpSettings
from burstlane.model.providers.regions import REGIONS, country_of, require_country
from burstlane.model.yaml.documents import KeyProblem, Section, ShortSection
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
from burstlane.model.yaml.tree import KeyPath

MIN_LEASE_S = 2

_OWNED_KEYS = {"on_prem", "gpus", "gpu_memory", "devices", "cpus", "memory", "disk", "nodes"}
_OWNED_KEYS |= {"gpu_hour_cost", "cpu_hour_cost", "reserve", "max_queued", "start_within"}
_OWNED_KEYS |= {"slurm", "kubernetes", "isolation"}
# What a cluster tells us itself.
_LOCAL_KEYS = {"gpus", "devices", "cpus", "memory", "nodes"}
_SHARED_KEYS = {"engine", "cloud", "country", "bandwidth", "ingress_per_gb", "egress_per_gb"}
_SHARED_KEYS |= {"mounts", "cache", "egress_to", "store"}
_SANDBOX_KEYS = {"offers", "quota", "reclaim_rate", "seed", "spot_trace", "time_scale"}
_REAL_CLOUD_KEYS = {"types", "markets", "network", "subnets", "image", "cpu_image", "identity"}
_REAL_CLOUD_KEYS |= {"disk_size", "disk_key", "public_address", "reservations", "tags"}
_REAL_CLOUD_KEYS |= {
    "endpoint",
    "metadata_url",
    "poll_interval",
    "ssh",
    "node_setup",
    "disk_throughput",
    "connected",
}
# Where the defaults that suit a rehearsal would misjudge a real cloud.
_REAL_DEFAULTS = {"boot_time": 180, "cool_off": 180, "join_timeout": 900}
_NOTICE_S = {"aws": 120}


class OfferSpec(Section):
    """An instance type that the sandbox rents out. Prices are per hour, in `currency`."""

    type: Name
    gpus: GpuSet = NO_GPUS
    gpu_memory: Size | None = None
    cpus: Cpus
    memory: Size = 64 * 10**9
    disk: Size = 10**12
    on_demand: Money | None = None
    spot: Money | None = None
    capacity: int | None = Field(default=None, ge=0)
    """How many a zone has on each market. No limit by default."""
    spot_capacity: int | None = Field(default=None, ge=0)
    """The same, for spot alone."""
    spot_prices: tuple[tuple[Duration, Money], ...] = Field(default=(), max_length=1000)
    """Later spot prices, each after a time from the pool's first start: `[[1h, 1.20]]`."""
    spot_ceiling: Money | None = None
    """A node is reclaimed when the price passes this. By default, the highest that is listed."""
    disk_price: Money = Decimal(0)
    """For its disk, on top of the machine's."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.on_demand is None and self.spot is None:
            raise KeyProblem((), "an offer needs a price. Add `on_demand`, `spot` or both.")
        if self.spot is None and (self.spot_prices or self.spot_ceiling is not None):
            raise KeyProblem(("spot",), "later spot prices need a first one. Add it.")
        if any(one[0] >= later[0] for one, later in pairwise(self.spot_prices)):
            raise KeyProblem(("spot_prices",), "the times have to rise. Sort them.")
        return self


class TraceSpec(ShortSection):
    """Recorded spot availability for the sandbox to play. A bare path will do."""

    bare_keys = ("path",)

    path: Text
    start: Duration = 0
    """How far into the trace to begin."""


class Reserve(Section):
    """What each node keeps back for monitoring. It holds for the rented nodes that join, too."""

    cpus: float = Field(default=0, ge=0, le=100_000)
    memory: Size = 0


class Pool(Section):
    """An engine's standing nodes (`engine`), or nodes rented in one region (`cloud`)."""

    engine: Name | None = None
    cloud: Name | None = None
    country: Country | None = None
    bandwidth: Speed = Field(default=125e6, json_schema_extra={"default": "1Gbit/s"})
    """For datasets that move into or out of this pool."""
    ingress_per_gb: Money = Decimal(0)
    egress_per_gb: Money = Decimal(0)
    """On a real cloud it is by default the list price for the destination."""
    egress_to: dict[Name, Money] = Field(default_factory=dict, max_length=1000)
    """The price of a GB sent to these pools, such as over an interconnect."""
    mounts: Several[AbsolutePath] | None = None
    """The folders that its nodes see. A local pool with no such key sees all of this machine's."""
    cache: AbsolutePath | None = None
    """A folder on each node, for environments, `setup` and copies of datasets."""
    store: PoolStore | None = None
    """A bucket near its nodes. By default they use the server's store."""

    on_prem: bool = False
    gpus: GpuSet | None = None
    """For each node. Detected with nvidia-smi when absent."""
    gpu_memory: Size | None = None
    devices: Several[int] | None = None
    """Which of this machine's GPUs the pool may use, by index."""
    cpus: Cpus | None = None
    memory: Size | None = None
    disk: Size | None = None
    nodes: int = Field(default=1, ge=1, le=10_000)
    """Treats this machine as several nodes, to rehearse gangs."""
    isolation: Annotated[Literal["none", "bubblewrap"], choice("none", "bubblewrap")] = "none"
    """Local engine: `bubblewrap` gives each attempt files, processes and a network of its own."""
    gpu_hour_cost: Money = Decimal(0)
    cpu_hour_cost: Money = Decimal(0)
    """For work that uses no GPU."""
    reserve: Reserve = Reserve()
    max_queued: int = Field(default=100, ge=1, le=10_000)
    """How many tasks may wait in the engine's own queue at once."""
    start_within: PositiveDuration = 60
    """How long the engine gets to start work that it seems to have room for."""
    slurm: SlurmSettings = SlurmSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()

    joins: Name | None = None
    """The Slurm or Kubernetes pool that these nodes join. Without it they are direct nodes."""
    ssh: SshSettings = SshSettings()
    """How the server reaches direct nodes."""
    connected: Annotated[str, Field(pattern=r"^[a-z][a-z0-9]{7}$")] | None = None
    """`connect` writes this mark, and puts it in the names of what it creates for the pool."""
    node_setup: Text | None = None
    """A shell script that each direct node runs as root before it takes work."""
    region: Name | None = None
    zones: Several[Name] = ()
    max_gpus: int | None = Field(default=None, ge=0, le=1_000_000)
    """Hard cap, required. Booting nodes count."""
    max_cpu_nodes: int = Field(default=10, ge=0, le=100_000)
    """Hard cap on nodes without GPUs."""
    min_cpus_per_gpu: float | None = Field(default=None, ge=0)
    idle_timeout: Duration = 300
    lease: PositiveDuration = 3600
    join_timeout: PositiveDuration = 600
    """How long after its boot time a node may take to join. On a real cloud it is 15m."""
    cool_off: PositiveDuration = 60
    """How long a sold-out offer is set aside."""
    interruption_rate: float = Field(default=0.06, ge=0, le=100_000)
    """Assumed spot interruptions per node-hour."""
    notice: Duration = 30
    """From a reclaim notice to the node's end."""

    types: Several[TypePattern] = Field(default=(), max_length=1000)
    """The instance types that may be rented, such as `g5.*`. By default, all that have a price."""
    markets: Several[RentedMarket] = Field(default=("spot", "on-demand"), min_length=1)
    network: Reference | None = None
    """The VPC or virtual network."""
    subnets: Several[Reference] = Field(default=(), max_length=100)
    """One for the region or, on AWS, one for each zone."""
    image: Reference | None = None
    """By default, the cloud's own Ubuntu image with NVIDIA's driver."""
    cpu_image: Reference | None = None
    """For nodes without GPUs. By default `image`, or else plain Ubuntu."""
    identity: Reference | None = None
    """What a node acts as: an instance profile, a service account or a managed identity."""
    disk_size: Size = Field(
        default=200 * 10**9, ge=10**10, le=64 * 10**12, json_schema_extra={"default": "200GB"}
    )
    disk_throughput: Speed | None = Field(default=None, ge=125e6, le=1000 * 2**20)
    """For AWS's disks and Google's Hyperdisk. By default 500MiB/s with GPUs, else the least."""
    disk_key: Reference | None = None
    """The operator's key for the nodes' disks. By default, the cloud's own."""
    public_address: bool = False
    """True by default for direct nodes, unless `ssh` names another way to them."""
    reservations: dict[Name, Several[Reference]] = Field(default_factory=dict, max_length=100)
    """Reservations by instance type. They are used before spot and on-demand, at no charge."""
    tags: dict[TagKey, TagValue] = Field(default_factory=dict, max_length=30)
    """Put on everything that is rented, beside burstlane's own."""
    endpoint: Address | None = None
    """The cloud's API, if not at its usual address."""
    metadata_url: Address | None = None
    """Where a node asks for its reclaim notice, if not at the cloud's usual address."""
    poll_interval: Duration = Field(default=5, le=10)
    """The least time between two listings of the cloud's machines."""
    aws: AwsSettings = AwsSettings()
    gcp: GcpSettings = GcpSettings()
    azure: AzureSettings = AzureSettings()

    boot_time: Duration = 2
    """On a real cloud it is 3m until boots have been timed."""
    boot_command: Text | None = None
    """Sandbox: makes the machine $BURSTLANE_NODE, which runs the file $BURSTLANE_JOIN_SCRIPT."""
    kill_command: Text | None = None
    """Sandbox: destroys the machine $BURSTLANE_NODE. It has to succeed if there is none."""
    offers: tuple[OfferSpec, ...] = Field(default=(), max_length=1000)
    quota: int | None = Field(default=None, ge=0)
    """Sandbox: how many nodes the account may have on each market."""
    reclaim_rate: float = Field(default=0, ge=0, le=100_000)
    """Sandbox: real reclaims per spot node-hour, drawn from `seed`."""
    seed: int = 0
    spot_trace: TraceSpec | None = None
    time_scale: float = Field(default=1, gt=0, le=1_000_000)
    """Sandbox: seconds of the trace played in each real second."""

    @model_validator(mode="before")
    @classmethod
    def _from_region(cls, data: Any) -> Any:
        if not isinstance(data, dict) or (cloud := str(data.get("cloud"))) not in REGIONS:
            return data
        country = country_of(cloud, str(data.get("region")))
        given = {key: it for key, it in data.items() if key != "country" or it is not None}
        defaults = {**_REAL_DEFAULTS, "notice": _NOTICE_S.get(cloud, 30), "country": country}
        if data.get("joins") is None:
            defaults["public_address"] = _needs_public_address(data.get("ssh"))
        return defaults | given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.engine is None) == (self.cloud is None):
            raise KeyProblem((), "give either `engine` (an owned pool) or `cloud` (a burst pool).")
        for key in sorted(self.model_fields_set - _SHARED_KEYS):
            if (key in _OWNED_KEYS) != self.owned:
                other = (
                    "a burst pool, with `cloud`" if self.owned else "an owned one, with `engine`"
                )
                raise KeyProblem((key,), f"this key is only for {other}. Remove it.")
        for key in sorted(self.model_fields_set & {"slurm", "kubernetes"} - {self.engine}):
            raise KeyProblem((key,), f"this key is only for `engine: {key}`. Remove it.")
        if self.shared and self.isolation != "none":
            raise KeyProblem(("isolation",), "this key is only for `engine: local`. Remove it.")
        for key in sorted(self.model_fields_set & _LOCAL_KEYS) if self.shared else ():
            raise KeyProblem((key,), f"{self.engine} reports its nodes itself. Remove this key.")
        if self.owned:
            return self
        if (self.boot_command is None) != (self.kill_command is None):
            raise KeyProblem((), "`boot_command` and `kill_command` go together. Give both.")
        if self.max_gpus is None:
            raise KeyProblem(("max_gpus",), "a burst pool needs this hard cap. Add it.")
        if self.lease < MIN_LEASE_S:
            raise KeyProblem(("lease",), f"a lease is at least {MIN_LEASE_S}s.")
        if self.cloud == "sandbox" and not self.offers:
            raise KeyProblem(("offers",), "a sandbox pool needs at least one offer. Add it.")
        types = [offer.type for offer in self.offers]
        for index, name in enumerate(types):
            if name in types[:index]:
                raise KeyProblem(("offers", index, "type"), f"{name!r} is listed twice. Rename it.")
        return self

    def check_cloud(self, at: KeyPath) -> None:
        """The config calls this once it knows that the cloud may join its pool at all."""
        cloud, given = self.cloud or "", self.model_fields_set
        for key in sorted(given & REGIONS.keys() - {cloud}):
            raise KeyProblem((*at, key), f"this key is only for `cloud: {key}`. Remove it.")
        for key in sorted(given & _REAL_CLOUD_KEYS) if cloud == "sandbox" else ():
            raise KeyProblem((*at, key), "this key is only for a real cloud. Remove it.")
        for key in sorted(given & {"ssh", "node_setup"}) if self.joins else ():
            raise KeyProblem((*at, key), "this key is only for a pool with no `joins`.")
        if self.direct and self.ssh.via == "public" and not self.public_address:
            problem = "`ssh.via: public` needs a public address. Remove one of the two."
            raise KeyProblem((*at, "public_address"), problem)
        if cloud == "azure" and self.disk_throughput:
            problem = "an Azure disk's speed follows from `disk_size` and `azure.disk_type`."
            raise KeyProblem((*at, "disk_throughput"), f"{problem} Remove this key.")
        if cloud not in REGIONS:
            return
        for key in sorted(given & _SANDBOX_KEYS):
            raise KeyProblem((*at, key), "this key is only for `cloud: sandbox`. Remove it.")
        if self.region is None:
            raise KeyProblem((*at, "region"), f"a pool on {cloud} needs this key. Add it.")
        try:
            country = require_country(cloud, self.region)
        except InputError as error:
            raise KeyProblem((*at, "region"), str(error)) from None
        if self.country != country:
            problem = f"{self.region} is in {country}, not {self.country}. Remove this key."
            raise KeyProblem((*at, "country"), problem)
        for zone in self.zones:
            # Local Zones are left out: eu-central-1-waw-1a is in Poland, not Germany.
            region = re.escape(self.region)
            pattern = {"aws": f"{region}[a-z]", "gcp": f"{region}-[a-z]"}.get(cloud, "[1-9]")
            if not re.fullmatch(pattern, zone):
                like = {"aws": f"{self.region}a", "gcp": f"{self.region}-a"}.get(cloud, "1")
                problem = f"{zone!r} is not a zone of {self.region}. Write one like {like}."
                raise KeyProblem((*at, "zones"), problem)

    @property
    def owned(self) -> bool:
        return self.engine is not None

    @property
    def direct(self) -> bool:
        """Whether its nodes are real machines that join no cluster, and are reached by SSH."""
        return self.cloud not in (None, "sandbox") and self.joins is None

    @property
    def ssh_via(self) -> Via:
        """Which of a direct node's addresses the server connects to."""
        return self.ssh.via or ("public" if self.public_address else "private")

    @property
    def shared(self) -> bool:
        """Whether it is a cluster with a queue of its own, whose engine picks the nodes."""
        return self.engine not in (None, "local")

    def sees(self, path: str) -> bool:
        if self.mounts is None:
            return self.engine == "local"
        return any(PurePosixPath(path).is_relative_to(mount) for mount in self.mounts)


def _needs_public_address(ssh: object) -> bool:
    """Judge a direct pool's `ssh` section as it was written, before it has been validated."""
    given = ssh if isinstance(ssh, dict) else {}
    return given.get("via") == "public" or not (given.get("via") or given.get("proxy_command"))
