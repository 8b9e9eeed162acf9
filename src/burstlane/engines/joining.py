"""An engine may be able to tell, before anything is rented, that a machine could not join it."""

from typing import Protocol, runtime_checkable

from burstlane.model.api.doctor import CheckView
from burstlane.model.errors import InputError
from burstlane.model.fleet import Offer


@runtime_checkable
class JoinChecker(Protocol):
    """An engine may have these methods too. They change nothing, and any thread may call them."""

    def check_join(self, offer: Offer) -> list[CheckView]:
        """Return what is known about whether a machine of this offer would join and run work."""

    def examine(self) -> list[CheckView]:
        """Return `doctor`'s findings about the cluster itself, such as the server's rights."""


def require_joinable(engine: object, offer: Offer) -> None:
    """Raise InputError if a machine of this offer would be paid for and never run work."""
    if isinstance(engine, JoinChecker):
        for found in engine.check_join(offer):
            if found["level"] == "failure":
                raise InputError(f"{found['detail']} {found['fix']}")
