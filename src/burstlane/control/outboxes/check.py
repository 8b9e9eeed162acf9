"""`doctor` checks with this that a node could fill an outbox, and the server empty it."""

import os

from burstlane.control.outboxes.permits import sign_permit
from burstlane.model.errors import BurstlaneError
from burstlane.storage.backends.bucket import BucketStore
from burstlane.storage.outbox.permits import OutboxClosedError, upload


def try_outbox(bucket: BucketStore, key: str) -> bool:
    """Replace the object `key` by way of an outbox. Return whether its permit could end early.

    That is so if it was signed with temporary AWS credentials, with which a signature dies.
    """
    folder, data = f"{key}-outbox", os.urandom(32)
    permit = sign_permit(bucket, folder, 60)
    try:
        upload(permit, 0, [data])
        bucket.copy(f"{folder}/0", key)
    except OutboxClosedError as error:
        raise BurstlaneError(
            f"It refuses what nodes store with the server away: {error}."
        ) from None
    finally:
        bucket.delete(f"{folder}/0")
    if bucket.get(key) != data:
        raise BurstlaneError("A copy inside it has other bytes than the original.")
    return permit["form"] is not None and "x-amz-security-token" in permit["form"]["fields"]
