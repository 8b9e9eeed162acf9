"""Spreads a service's spot replicas over zones, and keeps on-demand or owned replicas as cover."""

from collections import Counter
from collections.abc import Iterator

from burstlane.model.fleet import Offer
from burstlane.model.plan import Rent, Start
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.replicas import family_of, replicas_of, staying

# Each on-demand replica covers this many spot ones. All those at home count as one.
_SPOT_PER_COVER = 2
# Reclaims come in waves, so replacements go to on-demand for this long.
_WAVE_S = 600


def spread_over_zones(snapshot: Snapshot, request: Request, candidates: list[Candidate]) -> None:
    """Refuse the spot candidates that would leave the service too exposed to one reclaim wave."""
    possible = [candidate for candidate in candidates if candidate.obstacle is None]
    on_spot = [
        (candidate, _zone(candidate.fit.offer))
        for candidate in possible
        if candidate.market == "spot" and candidate.fit
    ]
    if request.workload.scaling is None or not on_spot:
        return
    offers = list(_offers_in_use(snapshot, request))
    by_zone = Counter(_zone(offer) for offer in offers if offer and offer.market == "spot")
    cover = sum(bool(offer and offer.market == "on-demand") for offer in offers) + (None in offers)
    is_exposed = _is_in_a_wave(snapshot, request) or by_zone.total() >= _SPOT_PER_COVER * cover
    could_add_cover = len(on_spot) < len(possible)
    fewest = min(by_zone[zone] for _, zone in on_spot)
    for candidate, zone in on_spot:
        if is_exposed and could_add_cover:
            candidate.obstacle = obstacles.NEEDS_COVER
        elif by_zone[zone] > fewest:
            candidate.obstacle = obstacles.CROWDED_ZONE


def _is_in_a_wave(snapshot: Snapshot, request: Request) -> bool:
    """Return whether one of the service's spot replicas is being reclaimed, or lately was."""
    scaling = request.workload.scaling
    reclaimed_at = scaling.reclaimed_at if scaling else None
    if reclaimed_at is not None and snapshot.now - reclaimed_at < _WAVE_S:
        return True
    return any(
        replica.task.retired_at is None and replica.leaving and replica.market == "spot"
        for replica in replicas_of(snapshot.state, request.workload)
    )


def _zone(offer: Offer) -> tuple[str, str]:
    return offer.pool, offer.zone


def _offers_in_use(snapshot: Snapshot, request: Request) -> Iterator[Offer | None]:
    """Yield the offer that each other replica runs on, or None for one at home.

    The replicas that this plan starts are included.
    """
    state, actions = snapshot.state, snapshot.plan.actions
    new_nodes = {
        node: action.offer
        for action in actions
        if isinstance(action, Rent)
        for node in action.nodes
    }
    starts = {action.task: action for action in actions if isinstance(action, Start)}
    for task, attempt in staying(state, *family_of(state, request.workload)):
        if task.id != request.task.id and (placed := attempt or starts.get(task.id)):
            node = placed.slots[0].node
            if placed.market == "owned":
                yield None
            elif node in new_nodes or node in state.nodes:
                yield new_nodes.get(node) or state.nodes[node].offer
