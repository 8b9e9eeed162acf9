"""Learns from the installation's own nodes: the spot markets, boot times and the GPUs in use."""

from dataclasses import asdict

from burstlane.model.fleet import Offer
from burstlane.model.money import to_micros
from burstlane.policy.spot.drift import Basis, drift, has_drifted
from burstlane.policy.state import topics
from burstlane.policy.state.records import Node
from burstlane.policy.state.state import State
from burstlane.policy.state.view import StateView

# Where home names no cost, a reserved GPU is taken to cost this share of the on-demand price.
_RESERVED_SHARE = 0.41


def zone_of(offer: Offer) -> str:
    """Return the name under which a spot market knows this instance type in this zone."""
    return f"{offer.type}/{offer.zone}"


def interruption_rate(state: StateView, offer: Offer) -> float:
    """Return the interruptions per node-hour: the pool's assumed rate, corrected by experience."""
    in_pool, by_zone = state.spot.interruption_rates(offer.pool)
    # It is rounded, so that estimates which depend on it can be cached.
    return float(f"{by_zone.get(zone_of(offer), in_pool):.3g}")


def boot_time(state: StateView, offer: Offer) -> float:
    """Return the seconds that a node takes to boot: as configured, or as measured if longer."""
    return max(offer.boot_s, state.facts[topics.BOOT_TIMES].get(offer.pool) or 0)


def granted(state: State, node: Node, at: float) -> None:
    """Learn that the cloud has launched this node."""
    if (offer := node.offer).market == "spot":
        state.spot.market(offer.pool).granted(zone_of(offer), at, offer.shape.gpus)
        state.nodes.edit(node).watched = True
        _market_changed(state, offer, at)


def sold_out(state: State, offer: Offer, at: float) -> None:
    """Learn that the cloud had no capacity for this offer."""
    if offer.market == "spot":
        state.spot.market(offer.pool).refused(zone_of(offer), at)
        _market_changed(state, offer, at)


def still_held(state: State, node: Node, at: float) -> None:
    """Count the hours for which a spot node has not been reclaimed, as they are evidence too."""
    if node.watched:
        state.spot.market(node.offer.pool).count_hours(zone_of(node.offer), at)
        _market_changed(state, node.offer, at)


def ended(state: State, node: Node, at: float, *, reclaimed: bool) -> None:
    """Learn how a spot node ended. Call this at its notice or its end: only the first counts."""
    if node.watched:
        market = state.spot.market(node.offer.pool)
        (market.reclaimed if reclaimed else market.released)(zone_of(node.offer), at)
        state.nodes.edit(node).watched = False
        _market_changed(state, node.offer, at)


def booted(state: State, node: Node, at: float) -> None:
    """Learn the pool's boot time. A slow boot is believed at once, and a quick one gradually."""
    boot_times, pool, took_s = state.facts[topics.BOOT_TIMES], node.offer.pool, at - node.rented_at
    boot_times.set(pool, max(took_s, 0.8 * (boot_times.get(pool) or 0) + 0.2 * took_s))


def count_gpus_in_use(state: State, at: float) -> None:
    """If the number of GPUs in use has changed, record for how long the last number held."""
    in_use, time_at_gpus = state.facts[topics.GPUS_IN_USE], state.facts[topics.TIME_AT_GPUS]
    gpus = state.attempts.gpus_by_team.total()
    before, since = in_use.get("now") or (0, at)
    if gpus != before:
        time_at_gpus.set(str(before), (time_at_gpus.get(str(before)) or 0) + at - since)
        in_use.set("now", (gpus, at))


def _market_changed(state: State, offer: Offer, at: float) -> None:
    state.spot.save(offer.pool)
    if state.audited:
        _watch_for_drift(state, offer, at)


def _watch_for_drift(state: State, offer: Offer, at: float) -> None:
    """Raise one alert when the interruption rate drifts, and clear it when the rates agree."""
    pool, alerts = state.fleet.config.pools.get(offer.pool), state.facts[topics.SPOT_ALERTS]
    seen, key = state.spot.market(offer.pool).recent(at), f"spot-drift/{offer.pool}"
    already = bool(alerts.get(offer.pool))
    if pool is None or pool.owned or not has_drifted(seen, pool.interruption_rate, already=already):
        alerts.forget(offer.pool)
        state.log.clear_alert(key)
        return
    found = drift(offer.pool, seen, pool.interruption_rate, _basis(state, offer, at))
    alerts.set(offer.pool, found.message)
    state.log.alert(key, at, "spot-drift", found.message, pool=offer.pool, details=asdict(found))


def _basis(state: StateView, spot: Offer, at: float) -> Basis:
    """Return the prices and the history of use from which the cost of a drift is worked out."""
    config, gpus = state.fleet.config, max(spot.shape.gpus, 1)
    offers = state.fleet.offers.get(spot.pool, ())
    prices = (offer.price for offer in offers if offer.type == spot.type)
    reserved = to_micros(config.owned_pool(config.home_of(spot.pool)).gpu_hour_cost)
    stored = state.facts[topics.TIME_AT_GPUS].values
    time_at_gpus = {int(level): seconds for level, seconds in stored.items()}
    level, since = state.facts[topics.GPUS_IN_USE].get("now") or (0, at)
    time_at_gpus[level] = time_at_gpus.get(level, 0) + max(at - since, 0)
    return Basis(
        reserved or _RESERVED_SHARE * max(prices, default=spot.price) / gpus,
        max(spot.price, 1) / gpus,
        time_at_gpus,
    )
