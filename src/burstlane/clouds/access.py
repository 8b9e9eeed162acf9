"""This module says what a cloud has to offer, beyond `Cloud`, for a pool of direct nodes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable


class Addresses(NamedTuple):
    """A machine's IPv4 addresses: on the internet if it has one there, and in its own network."""

    public: str | None
    private: str


@runtime_checkable
class NodeAccess(Protocol):
    """How the server gets at a pool's machines. `machine` is a `Machine.id`.

    These are called from other threads than the pool's other calls, and may raise CloudError.
    """

    def addresses(self, machine: str) -> Addresses | None:
        """Return None if the machine has no address yet, or is gone."""

    def admit(self, sources: Sequence[str]) -> None:
        """Make port 22 of the pool's machines admit exactly these IPv4 networks.

        It replaces what this installation admitted for this pool before, and nothing else.
        """

    def console(self, machine: str) -> str:
        """Return the end of the machine's serial log, or nothing if the cloud has none."""
