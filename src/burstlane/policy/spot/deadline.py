"""Decides whether a job with a deadline should now be on spot, on on-demand, or waiting.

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
    """One offer that the job could run on, whether spot or on-demand."""

    name: str
    market: Market
    price: float = 0.0
    egress: float = 0.0
    """What it costs to move the checkpoint and the data there."""
    region: str = ""
    belief: Belief = field(default_factory=Belief)
    refused: bool = False
    """Whether it can't be had just now, as when a launch there was refused."""


@dataclass(frozen=True, slots=True)
class Situation:
    """How much work and time the job has left, and where it runs now."""

    now: float
    work_s: float
    """The work that is left to do, with any margin for error."""
    time_left_s: float
    changeover_s: float
    """How long it takes from asking for a node to making progress on it."""
    poll_s: float
    """The longest time until the next decision."""
    at_risk_s: float = 0.0
    """The most work that one interruption can undo."""
    unsaved_s: float = 0.0
    """The work that an interruption would undo now."""
    running: str | None = None
    """The name of the option that it runs on."""
    movable: bool = True
    """Whether it may be moved. It may not while it starts."""
    time_scale: float = 1.0
    """This is used only to word times as they are on the user's clock."""

    @property
    def spare_s(self) -> float:
        """Return how long it could idle and still finish on on-demand."""
        return self.time_left_s - self.work_s - self.changeover_s


@dataclass(frozen=True, slots=True)
class Choice:
    """Where the job should be, with the reason as a sentence for `why`."""

    place: SpotOption | None
    """The option to run on, or None to wait."""
    reason: str


def choose(situation: Situation, places: Sequence[SpotOption]) -> Choice:
    """Return where the job should be now.

    The plain cases are settled here, and the rest by the fitted policy in `moves`. A spot launch
    may be refused. Then ask again, with that place marked `refused`.
    """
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
    spot = [place for place in places if place.market == "spot" and place.price < on_demand.price]
    if here and here.market == "spot":
        if situation.spare_s < situation.unsaved_s:
            return Choice(on_demand, f"With {spare} to spare, it can't afford an interruption.")
        if here.price >= on_demand.price:
            # The table has no say where spot has become the more expensive market.
            leave = _cost(on_demand, paid_s) < here.price * situation.work_s / HOUR
            return Choice(on_demand if leave else here, "Spot now costs as much as on-demand.")
    if not spot:
        return Choice(on_demand, "No spot offer open to it is cheaper than on-demand.")

    job = _deadline_job(situation, here, spot, on_demand)
    wanted = _next_place(job, spot, on_demand)
    place = None if wanted == IDLE else on_demand if wanted == ON_DEMAND else spot[wanted]
    work = format_duration(situation.work_s / situation.time_scale)
    return Choice(place, _reason(job, wanted, spot, spare, work))


def _deadline_job(
    situation: Situation, here: SpotOption | None, spot: list[SpotOption], on_demand: SpotOption
) -> DeadlineJob:
    """Describe the job to `moves`, which counts in hours and names a zone by its index."""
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
    zones = [
        Zone(place.price, place.egress, regions.index(place.region), place.refused)
        for place in spot
    ]
    lowest = min(place.price for place in spot)
    table = table_for(job.changeover_h + job.at_risk_h / 2, lowest, on_demand.price)
    weights = fitted.ONE_ZONE if len(spot) == 1 else fitted.SEVERAL_ZONES
    return next_place(job, zones, [place.belief for place in spot], table, weights)


def _reason(job: DeadlineJob, wanted: int, spot: list[SpotOption], spare: str, work: str) -> str:
    """Return the sentence that explains the move from the job's place to the `wanted` one."""
    position = f"With {spare} to spare and {work} of work left"
    if wanted == IDLE:
        return f"{position}, waiting for spot should cost less than on-demand."
    if wanted == ON_DEMAND:
        if not may_wait(job):
            return "It has no time to spare, so only on-demand can meet its deadline."
        return f"{position}, it keeps that time for restarts and for spot that lasts."
    if wanted == job.place:
        return "No other zone saves enough to pay for a restart."
    if job.place == IDLE:
        return f"{position}, it can lose a spot node and still finish on on-demand."
    price_now = job.on_demand_price if job.place == ON_DEMAND else spot[job.place].price
    cheaper = 1 - spot[wanted].price / price_now
    return f"{position}, spot at {cheaper:.0%} less repays the restart and the egress."


def _cost(place: SpotOption, paid_s: float) -> float:
    return place.price * paid_s / HOUR + place.egress
