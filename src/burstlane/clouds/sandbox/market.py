"""This module decides what the sandbox offers, what is sold out, and when spot is taken back.

It does no I/O, so the live sandbox, the planner's replay and simulations all share it.
"""

import random
from collections.abc import Mapping
from dataclasses import dataclass

from burstlane.clouds.cloud import LaunchRefusedError
from burstlane.clouds.sandbox.trace import SpotTrace
from burstlane.model.errors import InputError, near_miss
from burstlane.model.fleet import Market, Offer, Shape
from burstlane.model.money import to_micros
from burstlane.model.providers.sandbox import SandboxPool
from burstlane.model.units import HOUR


@dataclass(frozen=True)
class SandboxMarket:
    """This decides one sandbox pool's offers, refusals and reclaims."""

    name: str
    pool: SandboxPool
    trace: SpotTrace | None = None
    # The moment at which the trace begins to play.
    epoch: float = 0

    def offers(self, now: float | None = None) -> tuple[Offer, ...]:
        """Return an offer for each type, market and zone, at the prices that hold at `now`."""
        offers = []
        for spec in self.pool.offers:
            shape = Shape.of(spec.gpus, spec.gpu_memory, spec.cpus, spec.memory, spec.disk)
            markets: tuple[Market, ...] = ("spot", "on-demand")
            for market, listed in zip(markets, (spec.spot, spec.on_demand), strict=True):
                if listed is None:
                    continue
                price, ceiling = to_micros(listed), 0
                if market == "spot" and spec.spot_prices:
                    highest = max(listed, *(later for _, later in spec.spot_prices))
                    ceiling = to_micros(spec.spot_ceiling or highest)
                    price = self._spot_prices(spec.type, self.epoch if now is None else now)[0][1]
                terms = (
                    market,
                    price,
                    shape,
                    self.pool.boot_time,
                    ceiling,
                    to_micros(spec.disk_price),
                )
                offers += [Offer(self.name, spec.type, zone, *terms) for zone in self.zones()]
        return tuple(offers)

    def prices(self, offer: Offer, now: float) -> list[tuple[float, int]]:
        """Return what a machine launched now will pay and from when, or nothing if that never
        changes.
        """
        later = self._spot_prices(offer.type, now) if offer.ceiling else []
        return [(since, min(price, offer.ceiling)) for since, price in later]

    def _spot_prices(self, kind: str, now: float) -> list[tuple[float, int]]:
        spec = next((listed for listed in self.pool.offers if listed.type == kind), None)
        if spec is None or spec.spot is None:
            return []
        changes = [(self.epoch + after, to_micros(price)) for after, price in spec.spot_prices]
        so_far = [to_micros(spec.spot), *(price for at, price in changes if at <= now)]
        return [(now, so_far[-1]), *(change for change in changes if change[0] > now)]

    def _over_ceiling_at(self, offer: Offer, now: float) -> float | None:
        later = self._spot_prices(offer.type, now) if offer.ceiling else []
        return next((since for since, price in later if price > offer.ceiling), None)

    def zones(self) -> tuple[str, ...]:
        """Return the pool's zones.

        With a trace, they are by default those of one of its regions.
        """
        if self.trace is None:
            return self.pool.zones or ("a",)
        trace = self.trace
        for zone in self.pool.zones:
            if zone not in trace.zones:
                problem = f"the trace {trace.name} has no zone {zone!r}"
                raise InputError(f"Pool {self.name!r}: {problem}. {near_miss(zone, trace.zones)}")
        regions = [trace.region(zone) for zone in trace.zones]
        region = self.pool.region if self.pool.region in regions else regions[0]
        return self.pool.zones or tuple(
            zone for zone in trace.zones if trace.region(zone) == region
        )

    def check_launch(
        self, offer: Offer, count: int, running: Mapping[str, int], now: float
    ) -> None:
        """Raise LaunchRefusedError if the launch can't be made. `running` counts machines by offer
        key.
        """
        quota, market = self.pool.quota, f"{self.name}/{offer.market}/"
        if quota is not None:
            used = sum(number for key, number in running.items() if key.startswith(market))
            if used + count > quota:
                message = f"the account's quota is {quota} {offer.market} nodes; ask for more"
                raise LaunchRefusedError("quota", message)
        listed = next((spec for spec in self.pool.offers if spec.type == offer.type), None)
        if listed is None:
            raise LaunchRefusedError("no-capacity", f"{offer.type} is not sold any more")
        if self._over_ceiling_at(offer, now) == now:
            raise LaunchRefusedError("no-capacity", f"{offer.type} costs more than its ceiling")
        stock = listed.capacity
        if offer.market == "spot" and listed.spot_capacity is not None:
            stock = listed.spot_capacity
        if (
            offer.market == "spot"
            and self.trace
            and not self.trace.is_up(offer.zone, self._played(now))
        ):
            stock = 0
        if stock is not None and running.get(offer.key, 0) + count > stock:
            raise LaunchRefusedError(
                "no-capacity", f"{offer.type} is sold out in zone {offer.zone}"
            )

    def reclaim_time(self, offer: Offer, node: str, now: float) -> float | None:
        """Return when a machine launched now gets its notice, or None if it never does."""
        if offer.market != "spot":
            return None
        lifetimes = [] if (over := self._over_ceiling_at(offer, now)) is None else [over - now]
        if self.pool.reclaim_rate:
            # Without the installation's suffix, so that a seed repeats in a new one.
            draw = random.Random(f"{self.pool.seed}/{node.rpartition('-')[0]}")
            lifetimes.append(draw.expovariate(self.pool.reclaim_rate) * HOUR)
        if self.trace and (down := self.trace.next_down(offer.zone, self._played(now))) is not None:
            lifetimes.append((down - self._played(now)) / self.pool.time_scale)
        return now + min(lifetimes) if lifetimes else None

    def _played(self, now: float) -> float:
        start = self.pool.spot_trace.start if self.pool.spot_trace else 0
        return start + (now - self.epoch) * self.pool.time_scale
