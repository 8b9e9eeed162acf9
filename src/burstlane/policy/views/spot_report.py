"""Reports what has been learnt of each spot market, as users see it."""

from burstlane.model.api.workloads import SpotView, SpotZoneView
from burstlane.policy.spot.belief import forecast_zone
from burstlane.policy.spot.market import Exposure, SpotMarket
from burstlane.policy.state import topics
from burstlane.policy.state.view import StateView


def spot_report(state: StateView, now: float) -> list[SpotView]:
    """Return the interruptions seen in each pool that offers spot, in all and by zone."""
    report = []
    for pool, offers in state.fleet.offers.items():
        if not any(offer.market == "spot" for offer in offers):
            continue
        market, assumed = (
            state.spot.market(pool),
            state.fleet.config.burst_pool(pool).interruption_rate,
        )
        rates = market.interruption_rates(now, assumed)[1]
        total = Exposure.sum(market.as_of(zone, now).total for zone in market.zones)
        report.append(
            SpotView(
                pool=pool,
                gpu_hours=total.gpu_hours,
                interruptions=round(total.interruptions),
                per_1000_gpu_hours=total.per_1000_gpu_hours,
                assumed_rate=assumed,
                alert=state.facts[topics.SPOT_ALERTS].get(pool),
                zones=[_zone(market, zone, rate, now) for zone, rate in rates.items()],
            )
        )
    return report


def _zone(market: SpotMarket, name: str, rate: float, now: float) -> SpotZoneView:
    """Return one zone's row of the report. `rate` is the interruption rate expected there."""
    record = market.as_of(name, now)
    instance_type, _, zone = name.rpartition("/")
    return SpotZoneView(
        type=instance_type,
        zone=zone,
        launches=record.launches,
        refusals=record.refusals,
        gpu_hours=record.total.gpu_hours,
        interruptions=round(record.total.interruptions),
        per_1000_gpu_hours=record.total.per_1000_gpu_hours,
        expected_rate=rate,
        availability=forecast_zone(record.belief, now * market.time_scale, True).share_days,
    )
