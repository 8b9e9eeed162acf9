"""This module describes the sandbox, a simulated cloud for rehearsals: its descriptor, and its
pool type.
"""

from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Self

from pydantic import Field, model_validator

from burstlane.model.config.pools import BurstPool
from burstlane.model.providers.listed_offers import ListedOffer, check_types_differ
from burstlane.model.providers.provider import Provider
from burstlane.model.yaml.documents import KeyProblem, ShortSection
from burstlane.model.yaml.fields import Duration, Money, Text

SANDBOX = Provider(name="sandbox", is_real=False)


class OfferSpec(ListedOffer):
    """An instance type that is on sale. Prices are for an hour, in `currency`.

    A managed cluster takes the keys up to `spot`, and the sandbox takes all.
    """

    capacity: int | None = Field(default=None, ge=0)
    """How many machines a zone has on each market. By default there is no limit."""
    spot_capacity: int | None = Field(default=None, ge=0)
    """How many machines a zone has on the spot market, if that differs from `capacity`."""
    spot_prices: tuple[tuple[Duration, Money], ...] = Field(default=(), max_length=1000)
    """Later spot prices, each with its time from the pool's first start, like `[[1h, 1.20]]`."""
    spot_ceiling: Money | None = None
    """A node is reclaimed when the spot price passes this. By default it is the highest listed."""
    disk_price: Money = Decimal(0)
    """The price of a machine's disk, which is added to that of the machine."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.spot is None and (self.spot_prices or self.spot_ceiling is not None):
            raise KeyProblem(("spot",), "later spot prices need a first one. Add it.")
        if any(earlier[0] >= later[0] for earlier, later in pairwise(self.spot_prices)):
            raise KeyProblem(("spot_prices",), "the times have to rise. Sort them.")
        return self


class TraceSpec(ShortSection):
    """A recording of spot availability for the sandbox to play. A bare path will do."""

    bare_keys = ("path",)

    path: Text
    """A folder with `availability.csv`, whose columns are `zone,start_s,end_s,available`."""
    start: Duration = 0
    """How far into the trace to begin."""


class SandboxPool(BurstPool):
    """A pool of simulated machines: processes on the server, unless they join a cluster."""

    provider = SANDBOX

    offers: tuple[OfferSpec, ...] = Field(default=(), max_length=1000)
    """The instance types that are on sale. At least one is required."""
    quota: int | None = Field(default=None, ge=0)
    """How many nodes the account may have on each market. By default there is no limit."""
    reclaim_rate: float = Field(default=0, ge=0, le=100_000)
    """How many reclaims really happen for each hour of a spot node, drawn from `seed`."""
    seed: int = 0
    """The seed of the random reclaims."""
    spot_trace: TraceSpec | None = None
    """A recording that decides when each zone has spot machines."""
    time_scale: float = Field(default=1, gt=0, le=1_000_000)
    """How many seconds of the trace are played in each real second."""
    boot_command: Text | None = None
    """A command that makes the machine $BURSTLANE_NODE, for a sandbox that joins a cluster, and
    runs the file $BURSTLANE_JOIN_SCRIPT on it as root. It may return at once or stay in the
    foreground. A non-zero exit ends the node."""
    kill_command: Text | None = None
    """A command that destroys the machine $BURSTLANE_NODE within 2 minutes, and succeeds if there
    is none. Until it succeeds, the node stays on the bill."""

    @model_validator(mode="after")
    def _check_offers(self) -> Self:
        if (self.boot_command is None) != (self.kill_command is None):
            raise KeyProblem((), "`boot_command` and `kill_command` go together. Give both.")
        if not self.offers:
            raise KeyProblem(("offers",), "a sandbox pool needs at least one offer. Add it.")
        check_types_differ(self.offers)
        return self

    def check_home(self, owned: Sequence[str], *, on_cluster: bool, has_bridge: bool) -> None:
        if self.boot_command and self.joins is None and len(owned) > 1:
            raise KeyProblem(("joins",), f"say which of {list(owned)} it joins.")
        if on_cluster and self.boot_command is None:
            problem = "to join a cluster, a sandbox needs this and `kill_command`."
            raise KeyProblem(("boot_command",), problem)
        if not on_cluster and self.boot_command is not None:
            problem = "this key is only for a sandbox that joins a cluster. Remove it."
            raise KeyProblem(("boot_command",), problem)

    @property
    def rents_processes(self) -> bool:
        return not self.boot_command

    @property
    def joins_home(self) -> bool:
        return bool(self.joins or self.boot_command)

    @property
    def playback_speed(self) -> float:
        return self.time_scale

    @property
    def reprice_every_s(self) -> float | None:
        return 1 if any(offer.spot_prices for offer in self.offers) else None
