"""The sandbox's market: what is on offer, what is sold out, and when spot is taken back.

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
    name: str
    pool: SandboxPool
    trace: SpotTrace | None = None
    # The moment at which the trace begins to play.
    epoch: float = 0

    def offers(self, now: float | None = None) -> tuple[Offer, ...]:
        offers = []
        for it in self.pool.offers:
            shape = Shape.of(it.gpus, it.gpu_memory, it.cpus, it.memory, it.disk)
            markets: tuple[Market, ...] = ("spot", "on-demand")
            for market, listed in zip(markets, (it.spot, it.on_demand), strict=True):
                if listed is None:
                    continue
                price, ceiling = to_micros(listed), 0
                if market == "spot" and it.spot_prices:
                    highest = max(listed, *(later for _, later in it.spot_prices))
                    ceiling = to_micros(it.spot_ceiling or highest)
                    price = self._spot_prices(it.type, self.epoch if now is None else now)[0][1]
                terms = (
                    market,
                    price,
                    shape,
                    self.pool.boot_time,
                    ceiling,
                    to_micros(it.disk_price),
                )
                offers += [Offer(self.name, it.type, zone, *terms) for zone in self.zones()]
        return tuple(offers)

    def prices(self, offer: Offer, now: float) -> list[tuple[float, int]]:
        """What a machine launched now will pay, and from when. Empty if that never changes."""
        later = self._spot_prices(offer.type, now) if offer.ceiling else []
        return [(since, min(price, offer.ceiling)) for since, price in later]

    def _spot_prices(self, kind: str, now: float) -> list[tuple[float, int]]:
        spec = next((it for it in self.pool.offers if it.type == kind), None)
        if spec is None or spec.spot is None:
            return []
        changes = [(self.epoch + after, to_micros(price)) for after, price in spec.spot_prices]
        so_far = [to_micros(spec.spot), *(price for at, price in changes if at <= now)]
        return [(now, so_far[-1]), *(it for it in changes if it[0] > now)]

    def _too_dear_at(self, offer: Offer, now: float) -> float | None:
        later = self._spot_prices(offer.type, now) if offer.ceiling else []
        return next((since for since, price in later if price > offer.ceiling), None)

    def zones(self) -> tuple[str, ...]:
        if self.trace is None:
            return self.pool.zones or ("a",)
        trace = self.trace
        for zone in self.pool.zones:
            if zone not in trace.zones:
                problem = f"the trace {trace.name} has no zone {zone!r}"
                raise InputError(f"Pool {self.name!r}: {problem}. {near_miss(zone, trace.zones)}")
        regions = [trace.region(zone) for zone in trace.zones]
        region = self.pool.region if self.pool.region in regions else regions[0]
        return self.pool.zones or tuple(it for it in trace.zones if trace.region(it) == region)

    def check_launch(
        self, offer: Offer, count: int, running: Mapping[str, int], now: float
    ) -> None:
        """Raises LaunchRefusedError. `running` counts the pool's machines by offer key."""
        quota, market = self.pool.quota, f"{self.name}/{offer.market}/"
        if quota is not None:
            used = sum(number for key, number in running.items() if key.startswith(market))
            if used + count > quota:
                message = f"the account's quota is {quota} {offer.market} nodes; ask for more"
                raise LaunchRefusedError("quota", message)
        listed = next((it for it in self.pool.offers if it.type == offer.type), None)
        if listed is None:
            raise LaunchRefusedError("no-capacity", f"{offer.type} is not sold any more")
        if self._too_dear_at(offer, now) == now:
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
        """When a machine launched now gets its notice, if ever."""
        if offer.market != "spot":
            return None
        lifetimes = [] if (dear := self._too_dear_at(offer, now)) is None else [dear - now]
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
