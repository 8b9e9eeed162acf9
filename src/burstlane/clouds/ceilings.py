"""This module sets the most that a spot node may come to cost. Its lease is drawn at that price."""

from collections.abc import Sequence
from dataclasses import replace

from burstlane.model.fleet import Offer

# Lower, and ordinary drift would take nodes away. Higher, and leases would tie up more budget.
_HEADROOM = 1.5


def with_ceilings(offers: Sequence[Offer]) -> list[Offer]:
    """Return the offers with a ceiling on each spot price, which is at most the on-demand price."""
    steady = {(offer.type, offer.zone): offer.price for offer in offers if offer.is_list_on_demand}

    def ceiling(offer: Offer) -> int:
        most = round(offer.price * _HEADROOM)
        return max(min(most, steady.get((offer.type, offer.zone), most)), offer.price)

    return [
        replace(offer, ceiling=ceiling(offer))
        if offer.market == "spot" and not offer.ceiling
        else offer
        for offer in offers
    ]
