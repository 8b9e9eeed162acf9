"""Selects one task's place: home if it is free, else a wait for home, else the cheapest burst."""

import math
from dataclasses import dataclass
from typing import Literal

from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.candidates import burst_candidates, home_candidates
from burstlane.policy.scheduler.deadlines import (
    at_risk_s,
    choose_for_deadline,
    deadline_warning,
    poll_s,
    timing,
)
from burstlane.policy.scheduler.openings import soonest_opening
from burstlane.policy.scheduler.patience import Weighing, is_hopeless, weigh_request
from burstlane.policy.scheduler.request import Candidate, Request, may_use_spot
from burstlane.policy.scheduler.snapshot import Snapshot

# Spare time is also what makes spot usable, so only this share of it is spent waiting for home.
_SPARE_SHARE_FOR_HOME = 0.5
# A task that reaches one of these does not wait even for nodes that are being cleared for it.
_LIMITS = ("waited", "deadline")

BurstTrigger = Literal[
    "no-home",  # No owned pool can run it.
    "waited",  # Its lane's `max_wait` is over.
    "home-busy",  # By the estimates, home will not open before that wait is over.
    "not-worth-it",  # The delay would cost more than waiting for home would save.
    "paid-for",  # A reservation has nodes free, so waiting would save nothing.
    "deadline",  # Its deadline does not let it wait for home.
    "move",  # It is running, and is being moved.
]


@dataclass(slots=True)
class Selection:
    """The candidates for one task, and the one that was chosen, if any."""

    candidates: list[Candidate]
    choice: Candidate | None = None
    trigger: BurstTrigger | None = None
    """Why it may burst now. This is None while it waits for home."""
    waits_until: float = 0
    """When it stops waiting for home."""
    reason: str | None = None
    """The sentence in which the deadline policy, or a move, explains its choice."""
    warning: str | None = None
    """Why its deadline is in doubt."""
    preempting: bool = False
    """Whether other work is being stopped to free capacity for it."""
    weighing: Weighing | None = None
    """Both sides of its wait, if its lane has a `delay_cost`."""


def select(snapshot: Snapshot, request: Request, *, thorough: bool) -> Selection:
    """Choose where the task should start now, if anywhere, and warn if its deadline is in doubt.

    With `thorough`, the candidates that can't be chosen are priced too, for an explanation.
    """
    selection = _select(snapshot, request, thorough)
    if request.has_deadline:
        selection.warning = deadline_warning(
            snapshot, request, selection.candidates, selection.choice
        )
        if selection.warning:
            snapshot.warn(request.workload, selection.warning)
    return selection


def _select(snapshot: Snapshot, request: Request, thorough: bool) -> Selection:
    """Apply the three rules of selection in turn."""
    # 1. Take a free home. Owned GPUs are paid for, so among homes only moving the data counts.
    selection = Selection(home_candidates(snapshot, request))
    free_homes = [home for home in selection.candidates if home.obstacle is None]
    if free_homes:
        selection.choice = min(free_homes, key=lambda home: (home.cost, home.transfer.in_s))
        if thorough:
            selection.candidates += burst_candidates(snapshot, request)
        return selection

    # 2. Wait for home for as long as the lane and the deadline allow.
    deadline_limit = _latest_wait_for_deadline(snapshot, request)
    if weighing := weigh_request(snapshot, request):
        selection.weighing, selection.waits_until = weighing, min(weighing.latest, deadline_limit)
        selection.trigger = _priced_trigger(snapshot, request, weighing, deadline_limit)
        snapshot.wake(weighing.until)
    else:
        lane_limit = (request.workload.ready_at or 0) + request.eligibility.lane.max_wait
        selection.waits_until = min(lane_limit, deadline_limit)
        selection.trigger = _burst_trigger(snapshot, request, lane_limit, deadline_limit)
    snapshot.wake(selection.waits_until)
    snapshot.wake(deadline_limit)

    # 3. Once something triggers a burst, take the offer with the least expected cost.
    if not (thorough or request.has_deadline) and awaits_cleared_nodes(
        snapshot, request, selection
    ):
        return selection
    may_be_paid_for = weighing and any(fit.offer.prepaid for fit in request.eligibility.fits)
    if selection.trigger or thorough or may_be_paid_for:
        bursts = burst_candidates(snapshot, request)
        selection.candidates += bursts
        if selection.trigger:
            if weighing:
                bursts = _without_oversized_idle_nodes(snapshot, request, bursts)
            selection.choice, selection.reason = _choose_burst(snapshot, request, bursts)
        elif may_be_paid_for:
            selection.choice = _cheapest([burst for burst in bursts if burst.is_prepaid])
            selection.trigger = "paid-for" if selection.choice else None
    return selection


def awaits_cleared_nodes(snapshot: Snapshot, request: Request, selection: Selection) -> bool:
    """Return whether owned nodes are being cleared for the task, and it may wait for them."""
    if request.task.id not in snapshot.being_cleared or selection.trigger in _LIMITS:
        return False
    return not (selection.choice and selection.choice.home)


def _priced_trigger(
    snapshot: Snapshot, request: Request, weighing: Weighing, deadline_limit: float
) -> BurstTrigger | None:
    """Return why a task whose lane has a `delay_cost` may burst now."""
    if snapshot.now >= weighing.limit:
        return "waited"
    if snapshot.now >= deadline_limit:
        return "deadline"
    if snapshot.now >= weighing.until:
        return "not-worth-it"
    queue, task = snapshot.state.queue, request.task.id
    is_new = task in queue.newcomers or task not in queue
    if is_new and is_hopeless(snapshot, request, weighing.latest):
        return "home-busy"
    if deadline_limit < weighing.latest:
        return _burst_trigger(snapshot, request, weighing.latest, deadline_limit)
    return None


def _burst_trigger(
    snapshot: Snapshot, request: Request, lane_limit: float, deadline_limit: float
) -> BurstTrigger | None:
    """Return why the task may burst now. The limits are the times until which it may wait."""
    eligibility = request.eligibility
    if not eligibility.homes:
        return "no-home"
    if snapshot.now >= lane_limit:
        return "waited"
    if snapshot.now >= deadline_limit:
        return "deadline"
    if not eligibility.fits:
        return None
    until = min(lane_limit, deadline_limit)
    if soonest_opening(snapshot, eligibility.homes, request.nodes, until) == math.inf:
        return "home-busy" if lane_limit <= deadline_limit else "deadline"
    return None


def _latest_wait_for_deadline(snapshot: Snapshot, request: Request) -> float:
    """Return the time until which the task's deadline lets it wait for home."""
    fits = request.eligibility.fits
    if not fits or not request.has_deadline:
        return math.inf
    latest = snapshot.now + timing(snapshot, request).spare_s
    has_spot_offer = any(fit.offer.market == "spot" for fit in fits)
    if has_spot_offer and may_use_spot(request.scheduling_class, request.work):
        ready_at = request.workload.ready_at or 0
        return min(latest, ready_at + _SPARE_SHARE_FOR_HOME * (latest - ready_at))
    return latest


def _choose_burst(
    snapshot: Snapshot, request: Request, bursts: list[Candidate]
) -> tuple[Candidate | None, str | None]:
    """Return the burst candidate to take, if any, and the deadline policy's reason if it chose."""
    if request.has_deadline and bursts:
        _refuse_spot_if_time_is_short(snapshot, request, bursts)
        # With no idea how long it takes, there is no spare time to gamble with.
        if request.work.known:
            choice, reason = choose_for_deadline(snapshot, request, bursts)
            if choice is None and any(burst.obstacle is None for burst in bursts):
                snapshot.wake(snapshot.now + poll_s(request))
            return choice, reason
    return _cheapest(bursts), None


def _without_oversized_idle_nodes(
    snapshot: Snapshot, request: Request, bursts: list[Candidate]
) -> list[Candidate]:
    """Leave out idle nodes that the task would keep at a higher cost than that of a new one."""
    idle = snapshot.state.nodes.idle
    if not idle:
        return bursts
    new = (burst.cost for burst in bursts if not burst.slots and not burst.obstacle)
    cheapest_new = min(new, default=math.inf)

    def is_oversized(burst: Candidate) -> bool:
        if not burst.fit or not burst.slots or burst.slots[0].node not in idle:
            return False
        per_node = burst.fit.per_node
        return (
            per_node > request.bursting and burst.cost * per_node > cheapest_new * request.bursting
        )

    return [burst for burst in bursts if not is_oversized(burst)]


def _cheapest(bursts: list[Candidate]) -> Candidate | None:
    return min(
        (burst for burst in bursts if burst.obstacle is None),
        key=lambda burst: (not burst.is_at_hand, burst.cost, burst.expected_end),
        default=None,
    )


def _refuse_spot_if_time_is_short(
    snapshot: Snapshot, request: Request, bursts: list[Candidate]
) -> None:
    """Refuse spot if one reclaim would miss the deadline, and on-demand is there to be had."""
    times = timing(snapshot, request)
    if times.spare_s >= times.changeover_s + at_risk_s(snapshot, request):
        return
    if any(burst.market == "on-demand" and burst.obstacle is None for burst in bursts):
        for burst in bursts:
            if burst.market == "spot" and burst.obstacle is None:
                burst.obstacle = obstacles.DEADLINE
