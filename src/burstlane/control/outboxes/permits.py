"""This module lets a member upload to its outbox, for about as long as its node could live."""

import time
from typing import Any

from burstlane.control.stores.grants import StoreGrant
from burstlane.db import queries
from burstlane.db.database import Database
from burstlane.model.units import HOUR
from burstlane.storage.backends.bucket import BucketStore
from burstlane.storage.outbox import outbox_key
from burstlane.storage.outbox.permits import Permit, pack_urls

# A form costs one signature whatever it permits. Without one, each slot has a URL of its own.
FORM_SLOTS, URL_SLOTS = 65_536, 8_192
# An owned machine has no lease, and loses nothing by waiting for a server after this.
_OWNED_LIFE_S = HOUR
_MAX_LIFE_S = 6 * 24 * HOUR  # The clouds sign for a week at most.
# A signature dies with the credentials that made it, which may last only an hour.
_RENEW_AFTER_S = 300


def permit_for(
    database: Database, grant: StoreGrant, attempt: str, rank: int, held: tuple[float, float] | None
) -> dict[str, Any]:
    """Return the answer to a member that asks for a permit, with a new one if it needs that.

    `held` is the lease's end and the time at which the member was last given a permit.
    """
    bucket, now = grant.bucket, time.time()
    answer = {"has_bucket": bucket is not None, "permit": None}
    if bucket is None or grant.no_writing:
        return answer
    lease_end = _lease_end(database, attempt, rank)
    if held and held[0] == lease_end and now < held[1] + _RENEW_AFTER_S:
        return answer
    # The node may hear of its lease's next renewal just before the server goes, and the member not.
    life_s = min(2 * (lease_end - now), _MAX_LIFE_S) if lease_end else _OWNED_LIFE_S
    if life_s < 1:
        return answer
    permit = sign_permit(bucket, outbox_key(attempt, rank), life_s)
    return answer | {"permit": permit, "held": (lease_end, now)}


def sign_permit(bucket: BucketStore, folder: str, life_s: float) -> Permit:
    """Return a permit to upload to the folder: a form if the bucket has them, else URLs."""
    until = time.time() + life_s
    if form := bucket.sign_form(folder, life_s):
        return Permit(until=until, slots=FORM_SLOTS, form=form, urls=None)
    signed = bucket.sign_all("PUT", [f"{folder}/{slot}" for slot in range(URL_SLOTS)], life_s)
    return Permit(until=until, slots=URL_SLOTS, form=None, urls=pack_urls(*signed))


def _lease_end(database: Database, attempt: str, rank: int) -> float:
    """Return when the lease of the member's node ends, or 0 if it is on no rented node."""
    with database.reading() as connection:
        known = queries.find_attempt(connection, attempt)
        if known is None or known.market == "owned":
            return 0
        node = queries.find_node(connection, known.slots[min(rank, len(known.slots) - 1)].node)
    return node.lease_end if node else 0
