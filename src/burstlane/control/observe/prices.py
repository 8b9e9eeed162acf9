"""This module asks each cloud for its offers again, so a long-running server has today's prices."""

from collections.abc import Sequence
from functools import partial

from burstlane.control.adapters import Adapters, offers_of
from burstlane.control.calls import Call, Calls
from burstlane.control.clock import Clock
from burstlane.model.events import Event, NodeDraining, NodePriced, OffersChanged
from burstlane.policy.state.pool_use import is_untouched, is_wanted
from burstlane.policy.state.view import StateView


class Repricer:
    """The repricer follows each cloud's offers, and the prices of the spot nodes rented there."""

    def __init__(self, calls: Calls, clock: Clock) -> None:
        self._calls, self._clock = calls, clock
        self._due: dict[str, float] = {}

    def observe(self, state: StateView, adapters: Adapters) -> None:
        """Ask each cloud whose prices are due, unless nothing would use them."""
        now = self._clock.monotonic()
        for name in adapters.clouds:
            if (every_s := state.fleet.config.burst_pool(name).reprice_every_s) is None:
                continue
            if now >= self._due.setdefault(name, now + every_s) and _may_be_used(state, name):
                self._due[name] = now + every_s
                # This has its own queue, since a price API is slow and launches must not wait.
                look = partial(self._look, state, adapters, name)
                self._calls.once(("offers", name), "(prices)", look, retry=False, remember=False)

    def _look(self, state: StateView, adapters: Adapters, pool: str) -> Call:
        """Return the call that fetches a pool's offers, and reprices its spot nodes by them."""
        config, before = state.fleet.config, state.fleet.offers.get(pool, ())
        provider = config.burst_pool(pool).provider
        # The sandbox lists each machine's own prices. Elsewhere the offer's price is the best word.
        floating = [
            (node.id, node.offer, node.meter.prices, node.meter.priced_until)
            for node in state.nodes.values()
            if node.offer.pool == pool and node.offer.ceiling and node.meter
            if provider.is_real
        ]

        def look() -> Sequence[Event]:
            offers, now = offers_of(config, pool, adapters.clouds[pool]), self._clock.now()
            prices = {offer.key: offer.price for offer in offers}
            news: list[Event] = [] if offers == before else [OffersChanged(now, pool, offers)]
            for name, offer, history, known_until in floating:
                price = prices.get(offer.key, last := history[-1][1])
                too_expensive = price > offer.ceiling
                if provider.caps_spot_price:
                    price = min(price, offer.ceiling)
                # Nobody saw when it changed, so the higher of the two prices holds for the gap.
                since = known_until if price > last else now
                earlier = tuple(point for point in history if point[0] < since)
                change = history if price == last else (*earlier, (since, price))
                news.append(NodePriced(now, name, change))
                if too_expensive:  # Its lease no longer covers it.
                    news.append(NodeDraining(now, name, "reclaimed"))
            return news

        return look


def _may_be_used(state: StateView, pool: str) -> bool:
    """Return whether the pool's prices matter now.

    They always do if it has no offers: it is then refused all work, so none would ever wait for it.
    """
    has_offers = bool(state.fleet.offers.get(pool))
    return not (has_offers and is_untouched(state, pool)) or is_wanted(state, pool)
