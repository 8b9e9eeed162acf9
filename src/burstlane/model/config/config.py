"""`burstlane.yaml`, the operator's file."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from burstlane.model.calendar import known_time_zone
from burstlane.model.config.books import Alerts, BooksSettings
from burstlane.model.config.bridge import Bridge
from burstlane.model.config.links import Link
from burstlane.model.config.oidc import Oidc
from burstlane.model.config.pools import Pool
from burstlane.model.config.prices import PriceSettings
from burstlane.model.config.request_limits import RequestLimits
from burstlane.model.config.retention import Retention
from burstlane.model.config.teams import FairShare, Mode, Team, check_kept_part
from burstlane.model.errors import InputError, near_miss
from burstlane.model.roles import EVERY_TEAM
from burstlane.model.tiers import BUILT_IN, BY_COUNTRY, ON_PREM, OPEN, Tier
from burstlane.model.workload.spec import Kind, Latency, Stage, WorkType, variable_suffix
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


def _currency(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z]{3}", value):
        raise InputError(f"{value[:20]!r} is not a currency code. Use one like USD, GBP or EUR.")
    return value.upper()


def _url(value: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@?#]{1,300}(/[^\s?#]{0,300})?", value):
        raise InputError(f"{value[:80]!r} is not a URL. Write one like http://head-node:8750.")
    return value.rstrip("/")


class Match(Section):
    """Every key that is given has to match; a list matches any of its values."""

    team: Several[Name] | None = None
    kind: Several[Kind] | None = None
    type: Several[WorkType] | None = None
    stage: Several[Stage] | None = None
    latency: Several[Latency] | None = None
    tier: Several[Name] | None = None
    min_dataset_size: Size | None = None
    max_dataset_size: Size | None = None


class Lane(Section):
    """Which workloads may use which pools, and how long they wait at home first."""

    name: Name
    match: Match = Match()
    pools: Several[Name]
    max_wait: Duration = 0
    max_transfer: Size | None = None
    """The most data that may be moved for one workload."""


class Dataset(Section):
    tier: Name
    size: Size = 0
    copies: dict[Name, Text] = Field(default_factory=dict)
    """The path in each pool that holds it, or a URL, which the job is given as it is."""
    view: Name | None = None
    """Another dataset: a minimised form of this one, with a looser tier."""
    teams: Several[Name] | None = None
    """The only teams that may read it, or what is made from it. By default all may."""
    keep_copies: Duration = Field(default=7 * 24 * 3600, json_schema_extra={"default": "7d"})
    """How long a copy that burstlane made is kept after work last started on it."""
    in_place: bool = False
    """It is never copied. Other pools read it where it lies, through their `mounts`."""
    contains: Several[Name] = ()
    """Datasets whose data is part of this one. Those inside its folder are found without this."""

    @model_validator(mode="after")
    def _urls_are_read_in_place(self) -> Self:
        if self.copies and all(map(is_url, self.copies.values())):
            self.__dict__["in_place"] = True
        return self


def is_url(copy: str) -> bool:
    """Return whether a dataset's copy is in a bucket or the like, where the job reads it itself."""
    return "://" in copy


class ServerSettings(Section):
    """Where the server keeps code, logs, checkpoints and outputs."""

    country: Country | None = None
    on_prem: bool = False
    store: Text | None = None
    """A folder that every node sees at this path, or a bucket's URL. Clusters need one."""
    store_env: dict[Variable, Text] = Field(default_factory=dict, max_length=100)
    """Variables with which every attempt reaches a bucket, such as its endpoint."""
    store_secrets: Several[Variable] = Field(default=(), max_length=100)
    """Secrets with which it does, where nodes have no cloud credentials of their own."""
    store_access: Literal["signed", "shared"] | None = None
    """To a bucket. By default `signed`, unless `store_env` or `store_secrets` is given."""
    url: Annotated[str, AfterValidator(_url)] | None = None
    """Where nodes reach the server. By default, the address that it listens on."""


class Config(Section):
    """A burstlane installation."""

    currency: Annotated[str, AfterValidator(_currency)] = "USD"
    usd_rate: float | None = Field(default=None, gt=0)
    """Units of `currency` for one US dollar, for the clouds' prices."""
    time_zone: Annotated[str, AfterValidator(known_time_zone)] = "UTC"
    """In which the months of budgets and statements begin, such as Europe/London."""
    budget: Money | None = None
    """Burst spend per calendar month, for all teams together."""
    kept_for_services: Money | None = None
    """The part of that budget that jobs and workers may not touch."""
    fair_share: FairShare = FairShare()
    min_cpus_per_gpu: float = Field(default=4, ge=0)
    mode: Mode = "enforce"
    """`observe` only meters the clusters, and records what burstlane would have done."""
    server: ServerSettings | None = None
    limits: RequestLimits = RequestLimits()
    retention: Retention = Retention()
    oidc: Oidc | None = None
    bridge: Bridge = Bridge()
    prices: PriceSettings = PriceSettings()
    pools: dict[Name, Pool] = Field(
        default_factory=lambda: {"home": Pool(engine="local", on_prem=True)},
        min_length=1,
        max_length=1000,
    )
    lanes: tuple[Lane, ...] = Field(default=(), max_length=1000)
    """First match wins. With no lanes every pool may be used; with no match, owned pools only."""
    tiers: dict[Name, Tier] = Field(default_factory=dict)
    datasets: dict[Name, Dataset] = Field(default_factory=dict)
    teams: dict[Name, Team] = Field(default_factory=dict)
    links: dict[Name, Link] = Field(default_factory=dict, max_length=100)
    gateway_url: Annotated[str, AfterValidator(_url)] | None = None
    """Where callers reach the gateways that you run. Without it, the server starts one."""

    @property
    def first_owned_pool(self) -> str:
        return next(name for name, pool in self.pools.items() if pool.owned)

    def pools_on(self, link: str) -> Collection[str]:
        named = self.links[link].pools
        return [name for name, it in self.pools.items() if it.owned] if named is None else named

    alerts: Alerts = Alerts()
    books: BooksSettings = BooksSettings()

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
        own = self.teams[team].mode if team in self.teams else None
        return (own or self.mode) == "enforce"

    def signs_for(self, pool: str) -> bool:
        """Whether attempts there reach the store only through URLs that the server signs."""
        server = self.server
        if self.pools[pool].direct:  # Such a node holds no key, and sees no folder at home.
            return True
        if self.pools[pool].store or not (server and server.store and "://" in server.store):
            return self.pools[pool].store is not None
        has_keys = server.store_env or server.store_secrets
        return server.store_access == "signed" or not (server.store_access or has_keys)

    def secrets_with(self, own: Iterable[str], pool: str | None = None) -> list[str]:
        """All that an attempt is given, if its workload asks for `own`."""
        server = None if pool in self.pools and self.signs_for(pool) else self.server
        return list(dict.fromkeys([*own, *(server.store_secrets if server else ())]))

    def home_of(self, pool: str) -> str:
        """Return the owned pool that work in `pool` comes from, and its data goes back to."""
        if self.pools[pool].owned:
            return pool
        return self.pools[pool].joins or next(name for name, it in self.pools.items() if it.owned)

    def engine_pool(self, pool: str) -> str:
        """Return the pool whose engine runs work in `pool`. A direct pool has its own engine."""
        settings = self.pools[pool]
        if settings.joins or settings.boot_command:
            return self.home_of(pool)
        if settings.cloud == "sandbox":
            # Its nodes are this machine, so a local pool's `isolation` has to hold there too.
            return next((name for name, it in self.pools.items() if it.engine == "local"), pool)
        return pool

    def runs_on_cluster(self, pool: str) -> bool:
        """Whether Slurm or Kubernetes runs the work in `pool`."""
        return self.pools[self.engine_pool(pool)].shared

    def runs_on_server(self, pool: str) -> bool:
        """Whether work in `pool` runs on the server's own machine."""
        return not self.pools[pool].direct and not self.runs_on_cluster(pool)

    def tiers_broken(self, tiers: Iterable[str], pool: str) -> list[str]:
        """Those of `tiers` that the pool lies outside."""
        place = self.pools[pool]
        return [tier for tier in tiers if not self.inside(tier, place.country, place.on_prem, pool)]

    def inside(self, tier: str, country: str | None, on_prem: bool, pool: str | None) -> bool:
        if tier in (OPEN, ON_PREM):
            return tier == OPEN or on_prem
        listed = BY_COUNTRY.get(tier) or self.tiers.get(tier)
        return listed is not None and (country in listed.countries or pool in listed.pools)

    def warnings(self) -> Iterator[str]:
        """What is valid, but probably not meant."""
        if any(pool.shared for pool in self.pools.values()):
            for name in (name for name, pool in self.pools.items() if pool.engine == "local"):
                yield (
                    f"Pool {name!r} runs work as the server's own user, who controls the clusters. "
                    "Unless it has `isolation`, only admins may use it."
                )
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
    def _check(self) -> Self:
        self._check_pools()
        check_kept_part(self.kept_for_services, self.budget)
        for name, tier in self.tiers.items():
            if name in BUILT_IN:
                raise KeyProblem(("tiers", name), "this tier is built in. Choose another name.")
            require_known(("tiers", name, "pools"), "pool", tier.pools, self.pools)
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
        for name, channel in self.alerts.channels.items():
            at_teams = ("alerts", "channels", name, "teams")
            require_known(at_teams, "team", channel.teams, self.team_names)
        burst = [name for name, pool in self.pools.items() if not pool.owned]
        reserved = self.books.reserved_gpu_hour
        require_known(("books", "reserved_gpu_hour"), "burst pool", reserved, burst)
        return self

    def _check_pools(self) -> None:
        owned = [name for name, pool in self.pools.items() if pool.owned]
        if not owned:
            raise KeyProblem(("pools",), "add an owned pool, such as `home: {engine: local}`.")
        for name, pool in self.pools.items():
            require_known(("pools", name, "egress_to"), "pool", pool.egress_to, self.pools)
            if pool.owned:
                continue
            if pool.boot_command and pool.joins is None and len(owned) > 1:
                raise KeyProblem(("pools", name, "joins"), f"say which of {owned} it joins.")
            require_known(("pools", name, "joins"), "owned pool", pool.joins, owned)
            if pool.joins and not self.runs_on_cluster(name) and pool.cloud != "sandbox":
                problem = "only `sandbox` can join a local pool. Remove this key, for direct nodes."
                raise KeyProblem(("pools", name, "joins"), problem)
            pool.check_cloud(("pools", name))
            if self.runs_on_cluster(name) and pool.cloud == "sandbox":
                if pool.boot_command is None:
                    problem = "to join a cluster, a sandbox needs this and `kill_command`."
                    raise KeyProblem(("pools", name, "boot_command"), problem)
            elif pool.boot_command is not None:
                problem = "this key is only for a sandbox that joins a cluster. Remove it."
                raise KeyProblem(("pools", name, "boot_command"), problem)
            if pool.ssh.via == "bridge" and not self.bridge.endpoint:
                problem = "this needs a `bridge.endpoint`. Over a VPN of your own, write `private`."
                raise KeyProblem(("pools", name, "ssh", "via"), problem)

    def _check_datasets(self) -> None:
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
    for name in [names] if isinstance(names, str) else names or ():
        if name not in known:
            raise KeyProblem(path, f"there is no {noun} {name!r}. {near_miss(name, known)}")


def parse_config(content: bytes | str, filename: str) -> Config:
    return config_from(only_tree(content, filename))


def config_from(tree: Tree) -> Config:
    currency = tree.data.get("currency") if isinstance(tree.data, dict) else None
    return validate(Config, tree, str(currency or "USD").upper())
