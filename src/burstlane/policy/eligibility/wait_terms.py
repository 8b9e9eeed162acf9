"""Works out what waiting and renting cost a scheduling class whose lane has a `delay_cost`."""

from dataclasses import dataclass

from burstlane.model.money import to_micros
from burstlane.policy.eligibility import delay_constants
from burstlane.policy.eligibility.pools import Eligibility
from burstlane.policy.eligibility.scheduling_class import SchedulingClass

# Waiting work keeps a task that checkpoints out of home for far less long, as it can be paused.
_RESUMABLE_BACKLOG_SHARE = 0.025


@dataclass(frozen=True, slots=True)
class WaitTerms:
    """The prices that one class's waits are weighed with. Money is in millionths."""

    delay_cost: int
    """What an hour of one task's delay is worth."""
    max_wait: float
    """The lane's limit, which no task's delay passes."""
    rent: float
    """What an hour of one task costs on its cheapest offer, or 0 if it can't be rented for."""
    saving: float
    """What each hour of a task's work should save if the task waits for home."""
    backlog_weight: float
    """For how many seconds of delay each second counts that the waiting work would fill home."""
    moves_data: bool
    """Whether bursting may cost a transfer too."""
    gpus: int
    """The size of one task. Work without GPUs counts as one."""
    at_once: int
    """How many such tasks home could run at the same time, if it were empty."""
    competes_for: tuple[str, bool]
    """Its first home, and whether it needs GPUs. Tasks that share this wait for each other."""
    resumable: bool
    """Whether it can come home after it has burst."""
    boot_s: float
    """How long the slowest of its offers takes to boot."""
    time_scale: float
    """How much faster than real time a sandbox among its offers plays."""
    has_reservation: bool
    """Whether one of its offers is paid for already."""
    size_class: str
    """Tasks that share this gain alike from a pause: their home, size and way to resume."""


def wait_terms(scheduling_class: SchedulingClass, eligibility: Eligibility) -> WaitTerms | None:
    """Return the class's terms, or None if its lane puts no price on waiting or it has no home."""
    delay_cost, homes = eligibility.lane.delay_cost, eligibility.homes
    if delay_cost is None or not homes:
        return None
    suits_spot = scheduling_class.checkpoints or scheduling_class.market == "spot"
    suits_spot = suits_spot and not scheduling_class.off_spot
    for_hire = [fit for fit in eligibility.fits if not fit.offer.prepaid]
    usable = [fit for fit in for_hire if suits_spot or fit.offer.market != "spot"] or for_hire
    prices = ((fit.offer.price + fit.offer.disk_price) / fit.per_node for fit in usable)
    rent, resumable = min(prices, default=0) * scheduling_class.nodes, scheduling_class.resumable
    gpus = max(homes[0].resources.gpus * scheduling_class.nodes, 1)
    half_at, backlog_weight = delay_constants.HALF_SAVING_GPUS, delay_constants.BACKLOG_WEIGHT
    if resumable:
        half_at = delay_constants.RESUMABLE_HALF_SAVING_GPUS
        backlog_weight *= _RESUMABLE_BACKLOG_SHARE
    return WaitTerms(
        delay_cost=max(to_micros(delay_cost), 1),
        max_wait=eligibility.lane.max_wait,
        rent=rent,
        saving=rent * gpus / (gpus + half_at),
        backlog_weight=backlog_weight,
        moves_data=bool(scheduling_class.datasets or scheduling_class.output_size),
        gpus=gpus,
        at_once=max(sum(home.at_once for home in homes), 1),
        competes_for=(homes[0].group, homes[0].resources.gpus > 0),
        resumable=resumable,
        boot_s=max((fit.offer.boot_s for fit in usable), default=0),
        time_scale=eligibility.time_scale,
        has_reservation=len(for_hire) < len(eligibility.fits),
        size_class=f"{homes[0].group}/{gpus}/{resumable}",
    )
