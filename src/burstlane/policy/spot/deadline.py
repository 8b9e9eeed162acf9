"""Where a job with a deadline should be now: on spot, on on-demand or waiting.

Times are market seconds. Prices are for the whole gang and an hour, in any one currency.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from burstlane.model.fleet import Market
from burstlane.model.units import HOUR, format_duration
from burstlane.policy.spot import fitted
from burstlane.policy.spot.belief import Belief
from burstlane.policy.spot.moves import IDLE, ON_DEMAND, DeadlineJob, Zone, may_wait, next_place
from burstlane.policy.spot.table import table_for

# Rounding must not turn "exactly in time" into "late".
_ROUNDING_S = 1e-6


@dataclass(frozen=True, slots=True)
class SpotOption:
    name: str
    market: Market
    price: float = 0.0
    egress: float = 0.0  # of moving the checkpoint and the data there
    region: str = ""
    belief: Belief = field(default_factory=Belief)
    refused: bool = False  # a launch was, just now


@dataclass(frozen=True, slots=True)
class Situation:
    now: float
    work_s: float  # left to do, with any margin for error
    time_left_s: float
    changeover_s: float  # from asking for a node to making progress on it
    poll_s: float  # until the next decision, at the latest
    at_risk_s: float = 0.0  # the most work that one interruption can undo
    unsaved_s: float = 0.0  # what one would undo now
    running: str | None = None
    movable: bool = True  # not while it starts
    time_scale: float = 1.0  # only to word times as they are on the user's clock

    @property
    def spare_s(self) -> float:
        """How long it could idle and still finish on on-demand."""
        return self.time_left_s - self.work_s - self.changeover_s


@dataclass(frozen=True, slots=True)
class Choice:
    place: SpotOption | None  # None to wait
    reason: str


def choose(situation: Situation, places: Sequence[SpotOption]) -> Choice:
    """A spot launch may be refused. Then ask again, with that place marked `refused`."""
    here = next((place for place in places if place.name == situation.running), None)
    if here and (not situation.movable or situation.spare_s < 0):
        return Choice(here, "It stays where it is.")
    spare = format_duration(situation.spare_s / situation.time_scale)
    paid_s = situation.work_s + situation.changeover_s
    rented = [place for place in places if place is here or not place.refused]
    on_demand = min(
        (place for place in rented if place.market == "on-demand"),
        key=lambda place: (place is not here, _cost(place, paid_s)),
        default=None,
    )
    if on_demand is None:
        spot = [place for place in rented if place.market == "spot"]
        best = here or min(spot, key=lambda place: _cost(place, paid_s), default=None)
        return Choice(best, "On-demand is not open to it, so nothing can assure its deadline.")
    spot = [it for it in places if it.market == "spot" and it.price < on_demand.price]
    if here and here.market == "spot":
        if situation.spare_s < situation.unsaved_s:
            return Choice(on_demand, f"With {spare} to spare, it can't afford an interruption.")
        if here.price >= on_demand.price:
            # The table has no say where spot has become the dearer market.
            leave = _cost(on_demand, paid_s) < here.price * situation.work_s / HOUR
            return Choice(on_demand if leave else here, "Spot now costs as much as on-demand.")
    if not spot:
        return Choice(on_demand, "No spot offer open to it is cheaper than on-demand.")

    job = _job(situation, here, spot, on_demand)
    wanted = _next_place(job, spot, on_demand)
    place = None if wanted == IDLE else on_demand if wanted == ON_DEMAND else spot[wanted]
    work = format_duration(situation.work_s / situation.time_scale)
    return Choice(place, _reason(job, wanted, spot, spare, work))


def _job(
    situation: Situation, here: SpotOption | None, spot: list[SpotOption], on_demand: SpotOption
) -> DeadlineJob:
    return DeadlineJob(
        now=situation.now,
        place=IDLE if here is None else ON_DEMAND if here is on_demand else spot.index(here),
        work_h=situation.work_s / HOUR,
        spare_h=(situation.spare_s + _ROUNDING_S) / HOUR,
        changeover_h=situation.changeover_s / HOUR,
        at_risk_h=situation.at_risk_s / HOUR,
        poll_h=situation.poll_s / HOUR,
        on_demand_price=on_demand.price,
    )


def _next_place(job: DeadlineJob, spot: list[SpotOption], on_demand: SpotOption) -> int:
    regions = [place.region for place in spot]
    zones = [Zone(it.price, it.egress, regions.index(it.region), it.refused) for it in spot]
    lowest = min(place.price for place in spot)
    table = table_for(job.changeover_h + job.at_risk_h / 2, lowest, on_demand.price)
    weights = fitted.ONE_ZONE if len(spot) == 1 else fitted.SEVERAL_ZONES
    return next_place(job, zones, [place.belief for place in spot], table, weights)


def _reason(job: DeadlineJob, wanted: int, spot: list[SpotOption], spare: str, work: str) -> str:
    standing = f"With {spare} to spare and {work} of work left"
    if wanted == IDLE:
        return f"{standing}, waiting for spot should cost less than on-demand."
    if wanted == ON_DEMAND:
        if not may_wait(job):
            return "It has no time to spare, so only on-demand can meet its deadline."
        return f"{standing}, it keeps that time for restarts and for spot that lasts."
    if wanted == job.place:
        return "No other zone saves enough to pay for a restart."
    if job.place == IDLE:
        return f"{standing}, it can lose a spot node and still finish on on-demand."
    price_now = job.on_demand_price if job.place == ON_DEMAND else spot[job.place].price
    cheaper = 1 - spot[wanted].price / price_now
    return f"{standing}, spot at {cheaper:.0%} less repays the restart and the egress."


def _cost(place: SpotOption, paid_s: float) -> float:
    return place.price * paid_s / HOUR + place.egress
