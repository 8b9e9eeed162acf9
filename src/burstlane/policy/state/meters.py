"""Works out what a rented node or an attempt at home has cost up to any moment, and who used it."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field

from burstlane.model.money import charge

# Each pair is a time and the price per hour from then on.
Prices = tuple[tuple[float, int], ...]


@dataclass(slots=True)
class Span:
    """The time for which one attempt held part of a meter's resources."""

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
    """The running cost of a rented node, or of an attempt on owned nodes.

    Every cost is a difference of one running total, so costs add up however the time is cut.
    """

    team: str
    pool: str
    market: str
    gpus: int
    millicpus: int
    prices: Prices
    # Only a rented node's meter uses the fields below.
    node: str | None = None
    instance: str | None = None
    zone: str | None = None
    disk: int = 0
    disk_price: int = 0
    on_demand_price: int = 0
    ready_at: float | None = None
    # Every change of price before this time is known.
    priced_until: float = 0
    spans: list[Span] = field(default_factory=list)

    @property
    def began(self) -> float:
        return self.prices[0][0]

    def price_at(self, moment: float) -> int:
        return self.prices[max(bisect_right(self.prices, (moment, math.inf)) - 1, 0)][1]

    def cost_until(self, moment: float) -> int:
        """Return the running total from the meter's start to this moment."""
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
        """Return the cost of this time at a price that never changes."""
        return charge(price, end - self.began) - charge(price, start - self.began)

    def share(self, span: Span, amount: int) -> int:
        """Return the span's part of an amount.

        It goes by GPUs, which are what the node was rented for, or by CPUs where there are none.
        """
        if self.gpus:
            return amount * span.gpus // self.gpus
        return amount * span.millicpus // max(self.millicpus, 1)

    def cost_of(self, span: Span, start: float, end: float) -> int:
        """Return the span's part of what this time cost."""
        return self.share(span, self.cost_until(end)) - self.share(span, self.cost_until(start))

    def span_of(self, attempt: str) -> Span | None:
        """Return the attempt's latest span, if it has one."""
        return next((span for span in reversed(self.spans) if span.attempt == attempt), None)
