"""This module finds out which Unix user submitted a workload.

Slurm runs the workload as that user, so their own word may not be enough.
"""

from typing import Any

from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.keys import submission_digest
from burstlane.server.auth.munge import NotVouchedForError, munge_socket, vouched_user

# unmunge's exit code for a credential that it has seen before. Each is good for one submission,
# which has an idempotency key, so that is only a retry.
_REPLAYED = 17


def submitter(config: Config, body: dict[str, Any]) -> str | None:
    """Return the submitter's Unix user: as MUNGE proves it, or as given if no proof is needed."""
    socket = munge_socket(config)
    if socket is None:
        return body["user"] and str(body["user"])
    if body["credential"] is None:
        return None
    accepted = (0, _REPLAYED) if body["idempotency_key"] else (0,)
    try:
        return vouched_user(socket, body["credential"], submission_digest(body), accepted)
    except NotVouchedForError as error:
        raise InputError(
            f"MUNGE did not accept your credential: {error}. Submit from a host of the cluster."
        ) from None
