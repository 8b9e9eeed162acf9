"""What the installation learns from its own nodes: the spot markets, boot times and GPUs in use."""

from dataclasses import asdict

from burstlane.model.fleet import Offer
from burstlane.model.money import to_micros
from burstlane.policy.spot.drift import Basis, drift, has_drifted
from burstlane.policy.spot.market import SpotMarket
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.records import Node

# What a reserved GPU is taken to cost, as a share of on-demand, where home names no cost.
_RESERVED_SHARE = 0.41


def zone_of(offer: Offer) -> str:
    return f"{offer.type}/{offer.zone}"


def market_of(state: ClusterState, pool: str) -> SpotMarket:
    if (market := state.spot_markets.get(pool)) is None:
        stored = state.spot_history.get(pool)
        market = state.spot_markets[pool] = SpotMarket.restore(stored) if stored else SpotMarket()
    if settings := state.fleet.config.pools.get(pool):
        market.play_at(settings.time_scale)
    return market


def interruption_rate(state: ClusterState, offer: Offer) -> float:
    """Per node-hour: the pool's assumed rate, corrected by what has been seen."""
    if (rates := state.spot_rates.get(offer.pool)) is None:
        market = market_of(state, offer.pool)
        latest = max((record.counted_at for record in market.zones.values()), default=0.0)
        assumed = state.fleet.config.pools[offer.pool].interruption_rate
        rates = state.spot_rates[offer.pool] = market.interruption_rates(latest, assumed)
    # Rounded, so that estimates which depend on it can be cached.
    return float(f"{rates[1].get(zone_of(offer), rates[0]):.3g}")


def boot_time(state: ClusterState, offer: Offer) -> float:
    return max(offer.boot_s, state.boot_times.get(offer.pool) or 0)


def granted(state: ClusterState, node: Node, at: float) -> None:
    if (offer := node.offer).market == "spot":
        market_of(state, offer.pool).granted(zone_of(offer), at, offer.shape.gpus)
        node.watched = True
        _changed(state, offer, at)


def sold_out(state: ClusterState, offer: Offer, at: float) -> None:
    if offer.market == "spot":
        market_of(state, offer.pool).refused(zone_of(offer), at)
        _changed(state, offer, at)


def still_held(state: ClusterState, node: Node, at: float) -> None:
    """Quiet hours are evidence too."""
    if node.watched:
        market_of(state, node.offer.pool).count_hours(zone_of(node.offer), at)
        _changed(state, node.offer, at)


def ended(state: ClusterState, node: Node, at: float, *, reclaimed: bool) -> None:
    """Call at the notice or at the node's end; only the first call counts."""
    if node.watched:
        market = market_of(state, node.offer.pool)
        (market.reclaimed if reclaimed else market.released)(zone_of(node.offer), at)
        node.watched = False
        _changed(state, node.offer, at)


def booted(state: ClusterState, node: Node, at: float) -> None:
    """A slow boot is believed at once, and a quick one little by little."""
    pool, took = node.offer.pool, at - node.rented_at
    state.boot_times.set(pool, max(took, 0.8 * (state.boot_times.get(pool) or 0) + 0.2 * took))


def count_gpus_in_use(state: ClusterState, at: float) -> None:
    gpus = sum(state.team_gpus.values())
    before, since = state.gpus_in_use.get("now") or (0, at)
    if gpus != before:
        state.time_at_gpus.set(str(before), (state.time_at_gpus.get(str(before)) or 0) + at - since)
        state.gpus_in_use.set("now", (gpus, at))


def _changed(state: ClusterState, offer: Offer, at: float) -> None:
    state.spot_rates.pop(offer.pool, None)
    if state.audited:
        state.spot_history.set(offer.pool, asdict(state.spot_markets[offer.pool]))
        _watch_for_drift(state, offer, at)


def _watch_for_drift(state: ClusterState, offer: Offer, at: float) -> None:
    """One audit row when the rate drifts. The alert then stands until the rates agree again."""
    pool = state.fleet.config.pools.get(offer.pool)
    seen, standing = state.spot_markets[offer.pool].recent(at), state.spot_alerts.get(offer.pool)
    if pool is None or not has_drifted(seen, pool.interruption_rate, already=bool(standing)):
        state.spot_alerts.forget(offer.pool)
        state.clear_alert(f"spot-drift/{offer.pool}")
        return
    found = drift(offer.pool, seen, pool.interruption_rate, _basis(state, offer, at))
    state.spot_alerts.set(offer.pool, found.message)
    key = f"spot-drift/{offer.pool}"
    state.alert(key, at, "spot-drift", found.message, pool=offer.pool, details=asdict(found))


def _basis(state: ClusterState, spot: Offer, at: float) -> Basis:
    config, gpus = state.fleet.config, max(spot.shape.gpus, 1)
    alike = (it.price for it in state.fleet.offers.get(spot.pool, ()) if it.type == spot.type)
    reserved = to_micros(config.pools[config.home_of(spot.pool)].gpu_hour_cost)
    time_at_gpus = {int(level): time for level, time in state.time_at_gpus.values.items()}
    level, since = state.gpus_in_use.get("now") or (0, at)
    time_at_gpus[level] = time_at_gpus.get(level, 0) + max(at - since, 0)
    return Basis(
        reserved or _RESERVED_SHARE * max(alike, default=spot.price) / gpus,
        max(spot.price, 1) / gpus,
        time_at_gpus,
    )
