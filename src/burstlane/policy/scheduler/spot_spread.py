"""A service on spot: spread over zones, and never without on-demand or owned cover."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from burstlane.model.fleet import Offer
from burstlane.model.plan import Rent, Start
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.replicas import family_of, replicas_of, staying

if TYPE_CHECKING:
    from burstlane.policy.scheduler.candidates import Candidate, Request

# Spot replicas for each on-demand one. Home's count as one, however many there are.
_SPOT_PER_COVER = 2
# Reclaims come in waves, so replacements go to on-demand for this long.
_WAVE_S = 600


def spread(draft: Snapshot, ask: "Request", candidates: list["Candidate"]) -> None:
    """Rules out the spot candidates that would put too many eggs in one basket."""
    scaling, open_ones = ask.workload.scaling, [it for it in candidates if it.obstacle is None]
    spots = [(it, _zone(it.fit.offer)) for it in open_ones if it.market == "spot" and it.fit]
    if scaling is None or not spots:
        return
    places = list(_places(draft, ask))
    zones = Counter(_zone(it) for it in places if it and it.market == "spot")
    cover = sum(bool(it and it.market == "on-demand") for it in places) + (None in places)
    shaken = scaling.reclaimed_at is not None and draft.now - scaling.reclaimed_at < _WAVE_S
    going = (it for it in replicas_of(draft.state, ask.workload) if it.task.retired_at is None)
    shaken = shaken or any(it.leaving and it.market == "spot" for it in going)
    exposed = shaken or zones.total() >= _SPOT_PER_COVER * cover
    fewest = min(zones[zone] for _, zone in spots)
    for it, zone in spots:
        if exposed and len(spots) < len(open_ones):
            it.obstacle = "needs-cover"
        elif zones[zone] > fewest:
            it.obstacle = "crowded-zone"


def _zone(offer: Offer) -> tuple[str, str]:
    return offer.pool, offer.zone


def _places(draft: Snapshot, ask: "Request") -> Iterator[Offer | None]:
    """Of the service's replicas, and those that this plan adds. None is home."""
    state, actions = draft.state, draft.plan.actions
    offers = {node: it.offer for it in actions if isinstance(it, Rent) for node in it.nodes}
    starts = {it.task: it for it in actions if isinstance(it, Start)}
    for task, attempt in staying(state, *family_of(state, ask.workload)):
        if task.id != ask.task.id and (placed := attempt or starts.get(task.id)):
            name = placed.slots[0].node
            if placed.market == "owned":
                yield None
            elif name in offers or name in state.nodes:
                yield offers.get(name) or state.nodes[name].offer
