"""This module defines and checks `burstlane.yaml`, the operator's config file."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from burstlane.model.calendar import known_time_zone
from burstlane.model.config.books import Alerts, BooksSettings
from burstlane.model.config.bridge import Bridge
from burstlane.model.config.links import Link
from burstlane.model.config.oidc import Oidc
from burstlane.model.config.pool_types import AnyPool, clouds_in
from burstlane.model.config.pools import BasePool, BurstPool, LocalPool, OwnedPool, Pool, Reserve
from burstlane.model.config.prices import PriceSettings
from burstlane.model.config.request_limits import RequestLimits
from burstlane.model.config.retention import Retention
from burstlane.model.config.slurm import SlurmPool, share_a_cluster
from burstlane.model.config.stores import PoolStore
from burstlane.model.config.teams import FairShare, Mode, Team, check_kept_part
from burstlane.model.errors import InputError, near_miss
from burstlane.model.providers.built_in import BUILT_IN_CLOUDS, CloudTypes
from burstlane.model.roles import EVERY_TEAM
from burstlane.model.tiers import BUILT_IN, BY_COUNTRY, ON_PREM, OPEN, Tier
from burstlane.model.workload.spec import DataUrl, Kind, Latency, Stage, WorkType, variable_suffix
from burstlane.model.yaml.documents import KeyProblem, Section, only_tree, validate
from burstlane.model.yaml.fields import (
    Country,
    Duration,
    Money,
    Name,
    Several,
    Size,
    Text,
    Variable,
)
from burstlane.model.yaml.tree import KeyPath, Tree

DEFAULT_TEAM = "default"

_PoolType = TypeVar("_PoolType", bound=BasePool)


def _currency(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z]{3}", value):
        raise InputError(f"{value[:20]!r} is not a currency code. Use one like USD, GBP or EUR.")
    return value.upper()


def _url(value: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@?#]{1,300}(/[^\s?#]{0,300})?", value):
        raise InputError(f"{value[:80]!r} is not a URL. Write one like http://head-node:8750.")
    return value.rstrip("/")


class Match(Section):
    """A workload matches when every key given here fits it. A list fits any of its values."""

    team: Several[Name] | None = None
    """The workload belongs to one of these teams."""
    kind: Several[Kind] | None = None
    """The workload's `kind` is one of these."""
    type: Several[WorkType] | None = None
    """The workload's `type` is one of these."""
    stage: Several[Stage] | None = None
    """The workload's `stage` is one of these."""
    latency: Several[Latency] | None = None
    """The workload's `latency` is one of these."""
    tier: Several[Name] | None = None
    """One of these tiers binds the workload's data."""
    min_dataset_size: Size | None = None
    """The workload's datasets add up to at least this size."""
    max_dataset_size: Size | None = None
    """The workload's datasets add up to at most this size."""


class Lane(Section):
    """A lane says which pools the workloads that it matches may use, and when they may burst."""

    name: Name
    """The lane goes by this name in `why` and in the audit log."""
    match: Match = Match()
    """The lane takes the workloads that fit these conditions. By default it takes all."""
    pools: Several[Name]
    """Workloads in this lane may run only in these pools."""
    max_wait: Duration = 0
    """A workload waits this long for an owned pool before nodes are rented for it. With
    `delay_cost` this is only the limit that no job's wait passes, and the default is `24h`.
    """
    delay_cost: Money | None = None
    """One job's hour of delay is worth this much money. With it, a job waits for an owned pool only
    while that should save more rent than the delay costs, and jobs that checkpoint may be paused in
    place of renting. The lane's services and workers do not wait.
    """
    max_transfer: Size | None = None
    """At most this much data may be moved for one workload. By default there is no limit."""

    @model_validator(mode="before")
    @classmethod
    def _priced_waits_end_after_a_day(cls, data: Any) -> Any:
        is_priced = isinstance(data, dict) and data.get("delay_cost") is not None
        if is_priced and data.get("max_wait") is None:
            return data | {"max_wait": "24h"}
        return data


class Dataset(Section):
    """A dataset is data that workloads read. Its tier limits where they may run."""

    tier: Name
    """The data, and all work that reads it, has to stay inside this tier."""
    size: Size = 0
    """The time and cost of a copy are estimated from this size, and lanes can match on it."""
    copies: dict[Name, Text] = Field(default_factory=dict)
    """This gives the dataset's path in each pool that holds it. Any other pool gets a copy once,
    and reuses it until it expires. A URL such as `s3://corpus/2026` is never copied: the job reads
    it with its own credentials. With no copies, the dataset is taken to be at home, and the job
    finds it by itself.
    """
    url: DataUrl | None = None
    """The dataset lives in this bucket or on this hub, such as `s3://corpus/2026`. In a pool that
    has none of its `copies`, each node fetches it with the team's secrets and caches it.
    """
    view: Name | None = None
    """This names another dataset that is a minimised form of this one, with a looser tier. A
    workload with `accept_views` gets the view wherever this dataset has no copy.
    """
    teams: Several[Name] | None = None
    """Only these teams may read the dataset, or what is made from it. By default all may."""
    keep_copies: Duration = Field(default=7 * 24 * 3600, json_schema_extra={"default": "7d"})
    """A copy that burstlane made is kept for this long after work last started on it."""
    in_place: bool = False
    """If true, the dataset is never copied. Other pools read it where it lies, through their
    `mounts`.
    """
    contains: Several[Name] = ()
    """The data of these datasets is part of this one, so their tiers and `teams` also bind work
    that reads this one. Datasets inside its folder are found without this key.
    """

    @model_validator(mode="after")
    def _urls_are_read_in_place(self) -> Self:
        if self.url and self.in_place and not self.copies:
            raise KeyProblem(("in_place",), "nodes fetch a dataset that has a `url`. Remove this.")
        if self.copies and all(map(is_url, self.copies.values())):
            self.__dict__["in_place"] = True
        return self


def is_url(copy: str) -> bool:
    """Return whether a dataset's copy is in a bucket or the like, where the job reads it itself."""
    return "://" in copy


class ServerSettings(Section):
    """This section says where the server is, and where it keeps code, logs, checkpoints and
    outputs.
    """

    country: Country | None = None
    """The server and its store are in this country, given as an ISO 3166 code. Work whose tier
    excludes that place is refused. By default the server is where the local pools are.
    """
    on_prem: bool = False
    """If true, the server and its store count as inside the tier `on-prem`."""
    store: Text | None = None
    """Code, logs, checkpoints and outputs are kept here. It is a folder that the server and every
    node see at this path, or an `s3://`, `gs://` or `az://` URL. Clusters need a store, and it
    can't change while work is live.
    """
    store_env: dict[Variable, Text] = Field(default_factory=dict, max_length=100)
    """Every attempt gets these variables in order to reach the bucket, for example its endpoint.
    The server itself uses its own environment.
    """
    store_secrets: Several[Variable] = Field(default=(), max_length=100)
    """Every attempt gets these secrets in order to reach the bucket, for example its access keys.
    They are for nodes that have no cloud credentials of their own.
    """
    store_access: Literal["signed", "shared"] | None = None
    """With `signed`, attempts reach the bucket through URLs that the server signs. With `shared`,
    they use credentials. The default is `signed`, unless `store_env` or `store_secrets` is given.
    """
    url: Annotated[str, AfterValidator(_url)] | None = None
    """Nodes reach the server at this URL. By default it is the address that the server
    listens on.
    """


def _this_machine_alone() -> dict[str, Pool]:
    return {"home": LocalPool(engine="local", on_prem=True)}


class Config(Section):
    """This file describes a burstlane installation. Relative paths start at the file's folder."""

    currency: Annotated[str, AfterValidator(_currency)] = "USD"
    """All amounts are in this currency, such as USD or GBP. It can't change once money
    is booked.
    """
    usd_rate: float | None = Field(default=None, gt=0)
    """One US dollar buys this many units of `currency`. The clouds' prices are converted
    with it.
    """
    time_zone: Annotated[str, AfterValidator(known_time_zone)] = "UTC"
    """The months of budgets and statements begin in this IANA time zone, such as Europe/London. If
    you change it, what is already booked keeps its month.
    """
    budget: Money | None = None
    """All teams together may spend this much on rented capacity in a calendar month. By default
    there is no limit, and `0` forbids bursting.
    """
    kept_for_services: Money | None = None
    """This part of `budget` is kept for services, so jobs and workers may not spend it."""
    fair_share: FairShare = FairShare()
    """This sets how teams take turns in the queue. `false` turns fair share off."""
    min_cpus_per_gpu: float = Field(default=4, ge=0)
    """A cloud's offer with fewer CPUs for each GPU than this is never chosen. A burst pool may set
    its own value.
    """
    mode: Mode = "enforce"
    """With `enforce`, burstlane places work. With `observe`, it only meters the clusters and
    records what it would have done. A team may set its own mode.
    """
    server: ServerSettings | None = None
    """This says where the server is, and where it stores files."""
    limits: RequestLimits = RequestLimits()
    """These limit how much of the server one caller may take."""
    retention: Retention = Retention()
    """This says when the files and records of ended workloads are deleted."""
    oidc: Oidc | None = None
    """This lets people sign in through an OpenID Connect provider."""
    bridge: Bridge = Bridge()
    """This says how rented nodes reach the network at home, and what they may reach there."""
    prices: PriceSettings = PriceSettings()
    """This says where the clouds' prices come from."""
    pools: dict[Name, AnyPool] = Field(
        default_factory=_this_machine_alone,
        min_length=1,
        max_length=1000,
    )
    """These are the places where work can run, by name. An owned pool has an `engine`, and a burst
    pool has a `cloud`. By default there is one pool, `home`, with this machine's CPUs and GPUs.
    """
    lanes: tuple[Lane, ...] = Field(default=(), max_length=1000)
    """A workload takes the first of these lanes that matches it. With no lanes, every pool may be
    used. If there are lanes and none matches, only owned pools may.
    """
    tiers: dict[Name, Tier] = Field(default_factory=dict)
    """These are your own tiers, by name. Four are built in: `on-prem` is the pools with `on_prem:
    true`, `uk-only` and `uk-or-eu` go by a pool's `country`, and `open` is anywhere.
    """
    exec_tiers: Several[Name] = ()
    """`exec` and `forward` may be used on work that these tiers bind. They carry data to the user's
    own machine, wherever that is, so by default only work in the tier `open` allows them.
    """
    datasets: dict[Name, Dataset] = Field(default_factory=dict)
    """These are the datasets that workloads may read, by name."""
    buckets: tuple[PoolStore, ...] = Field(default=(), max_length=1000)
    """This says how to reach those buckets of `inputs`, `outputs` and datasets that are on Azure or
    on a server of your own, and where such a server is. It gives no access.
    """
    hub: Annotated[str, AfterValidator(_url)] = "https://huggingface.co"
    """The server and the nodes fetch `hf://` URLs from this hub, or from this mirror of it."""
    teams: dict[Name, Team] = Field(default_factory=dict)
    """These are the teams, by name. With none there is one team, `default`, with no limits."""
    links: dict[Name, Link] = Field(default_factory=dict, max_length=100)
    """These are the file systems and network links that batch work shares with services,
    by name.
    """
    gateway_url: Annotated[str, AfterValidator(_url)] | None = None
    """Callers reach the gateways that you run at this URL. Without it, the server starts a gateway
    itself.
    """

    @property
    def first_owned_pool(self) -> str:
        return next(name for name, pool in self.pools.items() if pool.owned)

    def owned_pool(self, name: str) -> OwnedPool:
        """Return a pool that the caller knows to be an owned one."""
        pool = self.pools[name]
        assert pool.owned, name
        return pool

    def burst_pool(self, name: str) -> BurstPool:
        """Return a pool that the caller knows to be a burst pool, such as that of an offer."""
        pool = self.pools[name]
        assert not pool.owned, name
        return pool

    def pool_as(self, name: str, pool_type: type[_PoolType]) -> _PoolType:
        """Return a pool that the caller knows to be of this class, such as an adapter's own."""
        pool = self.pools[name]
        assert isinstance(pool, pool_type), name
        return pool

    def pools_of(self, pool_type: type[_PoolType]) -> dict[str, _PoolType]:
        """Return the pools of this class, by name."""
        return {name: pool for name, pool in self.pools.items() if isinstance(pool, pool_type)}

    def pools_on(self, link: str) -> Collection[str]:
        """Return the pools whose work goes through the link."""
        named = self.links[link].pools
        return [name for name, pool in self.pools.items() if pool.owned] if named is None else named

    alerts: Alerts = Alerts()
    """This says where alerts are delivered."""
    books: BooksSettings = BooksSettings()
    """This says how the cost of owned GPUs is shared, and when idle GPUs are reported."""

    @property
    def team_names(self) -> Collection[str]:
        return self.teams or (DEFAULT_TEAM,)

    @property
    def tier_names(self) -> Collection[str]:
        return (*BUILT_IN, *self.tiers)

    @property
    def enforces_any(self) -> bool:
        return any(map(self.enforces, self.team_names))

    def enforces(self, team: str | None) -> bool:
        """Return whether burstlane places this team's work, or else only observes it."""
        own = self.teams[team].mode if team in self.teams else None
        return (own or self.mode) == "enforce"

    def signs_for(self, pool: str) -> bool:
        """Return whether attempts in the pool reach the store only through signed URLs."""
        server = self.server
        if self.pools[pool].linked:  # Such a node holds no key, and sees no folder at home.
            return True
        if self.pools[pool].store or not (server and server.store and "://" in server.store):
            return self.pools[pool].store is not None
        has_keys = server.store_env or server.store_secrets
        return server.store_access == "signed" or not (server.store_access or has_keys)

    def secrets_with(self, own: Iterable[str], pool: str | None = None) -> list[str]:
        """Return the names of an attempt's secrets: its workload's `own`, and those of the
        store.
        """
        server = None if pool in self.pools and self.signs_for(pool) else self.server
        return list(dict.fromkeys([*own, *(server.store_secrets if server else ())]))

    def home_of(self, pool: str) -> str:
        """Return the owned pool that work in `pool` comes from, and its data goes back to."""
        settings = self.pools[pool]
        return pool if settings.owned else settings.joins or self.first_owned_pool

    def engine_pool(self, pool: str) -> str:
        """Return the pool whose engine runs work in `pool`. A direct pool has its own engine."""
        settings = self.pools[pool]
        if settings.owned:
            return pool
        if settings.joins_home:
            return self.home_of(pool)
        if settings.rents_processes:
            # Its nodes are this machine, so a local pool's `isolation` has to hold there too.
            return next((name for name, other in self.pools.items() if other.is_local), pool)
        return pool

    def reserve_in(self, pool: str) -> Reserve:
        """Return what each node of the pool keeps back, as the pool that runs its work says."""
        runner = self.pools[self.engine_pool(pool)]
        return runner.reserve if runner.owned else Reserve()

    def min_cpus_per_gpu_in(self, pool: str) -> float:
        """Return the fewest cores that a node of the pool should have for each GPU."""
        settings = self.pools[pool]
        own = None if settings.owned else settings.min_cpus_per_gpu
        return self.min_cpus_per_gpu if own is None else own

    def runs_on_cluster(self, pool: str) -> bool:
        """Return whether Slurm or Kubernetes runs the work in `pool`."""
        runner = self.pools[self.engine_pool(pool)]
        return runner.shared or runner.runs_in_pods

    def runs_on_server(self, pool: str) -> bool:
        """Return whether work in `pool` runs on the server's own machine."""
        return not self.pools[pool].direct and not self.runs_on_cluster(pool)

    def tiers_broken(self, tiers: Iterable[str], pool: str) -> list[str]:
        """Return those of `tiers` that the pool lies outside."""
        place = self.pools[pool]
        return [tier for tier in tiers if not self.inside(tier, place.country, place.on_prem, pool)]

    def inside(self, tier: str, country: str | None, on_prem: bool, pool: str | None) -> bool:
        """Return whether a place is inside the tier. No place is inside an unknown tier."""
        if tier in (OPEN, ON_PREM):
            return tier == OPEN or on_prem
        listed = BY_COUNTRY.get(tier) or self.tiers.get(tier)
        return listed is not None and (country in listed.countries or pool in listed.pools)

    def warnings(self) -> Iterator[str]:
        """Yield a warning for each setting that is valid, but probably not meant."""
        if any(pool.shared for pool in self.pools.values()):
            for name in self.pools_of(LocalPool):
                yield (
                    f"Pool {name!r} runs work as the server's own user, who controls the clusters. "
                    "Unless it has `isolation`, only admins may use it."
                )
        for name, settings in self.pools.items():
            yield from (f"Pool {name!r} {warning}" for warning in settings.warnings())
        for name, dataset in self.datasets.items():
            for inner in dataset.contains:
                if (tier := self.datasets[inner].tier) not in (dataset.tier, OPEN):
                    yield (
                        f"Dataset {inner!r} lies inside {name!r}, so tier {tier} binds all work "
                        f"that reads {name!r}. To free that work, move one of them."
                    )
            for pool in dataset.copies:
                if self.tiers_broken([dataset.tier], pool):
                    yield (
                        f"Dataset {name!r} has a copy in pool {pool!r}, outside its tier "
                        f"{dataset.tier}. Nothing will read it there: check the pool's `country` "
                        "and `on_prem`."
                    )

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        """Check that every name by which one section refers to another exists."""
        self._check_pools()
        clouds = [name for name, kind in clouds_in(info).items() if kind.provider.is_real]
        require_known(("prices", "disks"), "cloud", self.prices.disks, clouds)
        require_known(("prices", "endpoints"), "cloud", self.prices.endpoints, clouds)
        check_kept_part(self.kept_for_services, self.budget)
        for name, tier in self.tiers.items():
            if name in BUILT_IN:
                raise KeyProblem(("tiers", name), "this tier is built in. Choose another name.")
            require_known(("tiers", name, "pools"), "pool", tier.pools, self.pools)
        require_known(("exec_tiers",), "tier", self.exec_tiers, self.tier_names)
        for index, lane in enumerate(self.lanes):
            at = ("lanes", index)
            if any(other.name == lane.name for other in self.lanes[:index]):
                raise KeyProblem((*at, "name"), f"two lanes are named {lane.name!r}. Rename one.")
            require_known((*at, "pools"), "pool", lane.pools, self.pools)
            require_known((*at, "match", "team"), "team", lane.match.team, self.team_names)
            require_known((*at, "match", "tier"), "tier", lane.match.tier, self.tier_names)
        for name, team in self.teams.items():
            require_known(
                ("teams", name, "default_tier"), "tier", team.default_tier, self.tier_names
            )
        for group, roles in self.oidc.groups.items() if self.oidc else ():
            teams = roles.keys() - {EVERY_TEAM}
            require_known(("oidc", "groups", group), "team", teams, self.team_names)
        for name, link in self.links.items():
            require_known(("links", name, "pools"), "pool", link.pools, self.pools)
        self._check_datasets()
        for index, bucket in enumerate(self.buckets):
            if bucket.signer:
                problem = "these buckets are opened only with teams' secrets. Remove this key."
                raise KeyProblem(("buckets", index, "signer"), problem)
        self._check_burst_rules()
        for name, channel in self.alerts.channels.items():
            at_teams = ("alerts", "channels", name, "teams")
            require_known(at_teams, "team", channel.teams, self.team_names)
        burst = [name for name, pool in self.pools.items() if not pool.owned]
        reserved = self.books.reserved_gpu_hour
        require_known(("books", "reserved_gpu_hour"), "burst pool", reserved, burst)
        return self

    def _check_pools(self) -> None:
        """Check that there is an owned pool, and that each burst pool can join what it names."""
        owned = [name for name, pool in self.pools.items() if pool.owned]
        if not owned:
            raise KeyProblem(("pools",), "add an owned pool, such as `home: {engine: local}`.")
        for name, pool in self.pools.items():
            require_known(("pools", name, "egress_to"), "pool", pool.egress_to, self.pools)
            if pool.owned:
                continue
            require_known(("pools", name, "joins"), "owned pool", pool.joins, owned)
            on_cluster, has_bridge = self.runs_on_cluster(name), bool(self.bridge.endpoint)
            try:
                pool.check_home(owned, on_cluster=on_cluster, has_bridge=has_bridge)
            except KeyProblem as problem:
                raise KeyProblem(("pools", name, *problem.path), str(problem)) from None

    def _check_burst_rules(self) -> None:
        """Check the rules that opt `sbatch` jobs in, and that rented nodes' mounts are stated."""
        for name, pool in self.pools_of(SlurmPool).items():
            for index, rule in enumerate(pool.slurm.burst):
                at = ("pools", name, "slurm", "burst", index)
                require_known((*at, "tier"), "tier", rule.tier, self.tier_names)
                require_known((*at, "teams"), "team", rule.teams, self.team_names)
            for other, rented in self.pools.items() if pool.slurm.burst else ():
                joins_it = share_a_cluster(pool, self.pools[self.engine_pool(other)])
                if joins_it and not rented.owned and rented.mounts is None:
                    problem = (
                        f"ordinary jobs of pool {name!r} may burst here, so list the folders that "
                        "its nodes see, such as `mounts: [/home]`."
                    )
                    raise KeyProblem(("pools", other, "mounts"), problem)

    def _check_datasets(self) -> None:
        """Check the names that datasets refer to, and that no two would share a variable."""
        variables: dict[str, str] = {}
        for name, dataset in self.datasets.items():
            at = ("datasets", name)
            require_known((*at, "tier"), "tier", dataset.tier, self.tier_names)
            require_known((*at, "copies"), "pool", dataset.copies, self.pools)
            require_known((*at, "teams"), "team", dataset.teams, self.team_names)
            require_known((*at, "contains"), "dataset", dataset.contains, self.datasets)
            require_known(
                (*at, "view"), "other dataset", dataset.view, self.datasets.keys() - {name}
            )
            if (twin := variables.setdefault(variable_suffix(name), name)) != name:
                raise KeyProblem(at, f"this and {twin!r} would share one variable. Rename one.")


def require_known(
    path: KeyPath, noun: str, names: str | Iterable[str] | None, known: Collection[str]
) -> None:
    """Raise a `KeyProblem` at `path` for the first of `names` that is not `known`."""
    for name in [names] if isinstance(names, str) else names or ():
        if name not in known:
            raise KeyProblem(path, f"there is no {noun} {name!r}. {near_miss(name, known)}")


def parse_config(content: bytes | str, filename: str) -> Config:
    """Validate a config's text, knowing only the built-in providers."""
    return config_from(only_tree(content, filename))


def config_from(tree: Tree, clouds: CloudTypes = BUILT_IN_CLOUDS) -> Config:
    """Validate a parsed config file. Its amounts have to be in its own currency.

    `clouds` holds the pool types of plug-ins, which the model does not load by itself.
    """
    currency = tree.data.get("currency") if isinstance(tree.data, dict) else None
    return validate(Config, tree, str(currency or "USD").upper(), clouds=clouds)
