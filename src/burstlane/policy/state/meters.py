"""What a rented node or an attempt at home has cost up to any moment, and who occupied it."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field

from burstlane.model.money import charge

# From when, and the price per hour.
Prices = tuple[tuple[float, int], ...]


@dataclass(slots=True)
class Span:
    """An attempt's stay."""

    attempt: str
    workload: str
    type: str
    gpus: int
    millicpus: int
    start: float
    end: float | None = None
    # From then on its work was not saved, and has to be done again.
    lost_from: float | None = None


@dataclass(slots=True)
class Meter:
    """Costs are differences of a running total, so they add up however the time is cut."""

    team: str
    pool: str
    market: str
    gpus: int
    millicpus: int
    prices: Prices
    # The rest is a rented node's.
    node: str | None = None
    instance: str | None = None
    zone: str | None = None
    disk: int = 0
    disk_price: int = 0
    on_demand_price: int = 0
    ready_at: float | None = None
    # No change of price before then is unknown.
    priced_until: float = 0
    spans: list[Span] = field(default_factory=list)

    @property
    def began(self) -> float:
        return self.prices[0][0]

    def price_at(self, moment: float) -> int:
        return self.prices[max(bisect_right(self.prices, (moment, math.inf)) - 1, 0)][1]

    def cost_until(self, moment: float) -> int:
        total, (since, price) = 0, self.prices[0]
        for change, following in self.prices[1:]:
            if change >= moment:
                break
            total += charge(price, change - since)
            since, price = change, following
        return total + charge(price, moment - since)

    def cost(self, start: float, end: float) -> int:
        return self.cost_until(end) - self.cost_until(start)

    def cost_at(self, price: int, start: float, end: float) -> int:
        """At a price that never changes."""
        return charge(price, end - self.began) - charge(price, start - self.began)

    def share(self, span: Span, amount: int) -> int:
        """By GPUs, which are what the node was rented for; by CPUs where it has none."""
        if self.gpus:
            return amount * span.gpus // self.gpus
        return amount * span.millicpus // max(self.millicpus, 1)

    def cost_of(self, span: Span, start: float, end: float) -> int:
        return self.share(span, self.cost_until(end)) - self.share(span, self.cost_until(start))

    def span_of(self, attempt: str) -> Span | None:
        return next((it for it in reversed(self.spans) if it.attempt == attempt), None)
