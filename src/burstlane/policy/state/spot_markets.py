"""The part of the state that holds what has been learnt about each pool's spot market."""

from copy import deepcopy

from burstlane.model.config.config import Config
from burstlane.policy.spot.market import SpotMarket
from burstlane.policy.state.facts import Facts


class SpotMarkets:
    """Keeps a working copy of each stored market, and caches the interruption rates."""

    def __init__(self, history: Facts[SpotMarket] | None) -> None:
        """Start from the stored markets. With no `history`, as in a replay, nothing is saved."""
        self._history = history
        self._markets: dict[str, SpotMarket] = {}

    def reindex(self, config: Config) -> None:
        self._config = config
        self._rates: dict[str, tuple[float, dict[str, float]]] = {}

    def market(self, pool: str) -> SpotMarket:
        """Return the pool's market. Whoever teaches it something has to call `save`."""
        if (market := self._markets.get(pool)) is None:
            stored = self._history.get(pool) if self._history else None
            market = self._markets[pool] = deepcopy(stored) if stored else SpotMarket()
        if (settings := self._config.pools.get(pool)) and not settings.owned:
            market.play_at(settings.playback_speed)
        return market

    def interruption_rates(self, pool: str) -> tuple[float, dict[str, float]]:
        """Return the interruptions per node-hour in the whole pool, and in each known zone."""
        if (rates := self._rates.get(pool)) is None:
            market = self.market(pool)
            latest = max((zone.counted_at for zone in market.zones.values()), default=0.0)
            assumed = self._config.burst_pool(pool).interruption_rate
            rates = self._rates[pool] = market.interruption_rates(latest, assumed)
        return rates

    def save(self, pool: str) -> None:
        self._rates.pop(pool, None)
        if self._history:
            self._history.set(pool, deepcopy(self._markets[pool]))
