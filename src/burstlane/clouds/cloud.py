"""This module says what burstlane needs from a cloud.

Every call may block, fail, or be made twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool
from burstlane.model.errors import BurstlaneError
from burstlane.model.events import NodeEnd, RefusalCause
from burstlane.model.fleet import Market, Offer, Shape
from burstlane.model.providers.provider import EgressPrices, Provider, SelfDeletion
from burstlane.model.wire.nodes import BootSpec
from burstlane.model.yaml.documents import Section

# A plug-in imports all that it needs from here, because the model's modules may move.
__all__ = [
    "ANY_INSTALLATION",
    "BootSpec",
    "Cloud",
    "CloudError",
    "CloudPool",
    "Config",
    "CredentialsError",
    "EgressPrices",
    "Finding",
    "Launch",
    "LaunchRefusedError",
    "Leftover",
    "Machine",
    "Market",
    "NodeEnd",
    "NotSentError",
    "Offer",
    "Provider",
    "RefusalCause",
    "Section",
    "SelfDeletion",
    "Shape",
    "ThrottledError",
]

# In place of an installation's id, to list the machines of all of them. Only `recover` does.
ANY_INSTALLATION = "*"


@dataclass(frozen=True)
class Launch:
    """A gang of nodes. Their names are the idempotency key.

    A real cloud is sent each boot's `script`, as data. The rest of a boot holds secrets.
    """

    offer: Offer
    boots: tuple[BootSpec, ...]
    tags: dict[str, str]


@dataclass(frozen=True)
class Machine:
    """A machine as the cloud sees it. It bills from `started_at` to `ended_at`."""

    id: str
    node: str
    tags: dict[str, str]
    price: int
    started_at: float
    ended_at: float | None = None
    end_reason: NodeEnd | None = None
    # What its tag tells the reaper. None on a cloud that has no reaper.
    lease_end: float | None = None
    # Powered off but not deleted, so that it or its disk is still billed. The sweep deletes it.
    stopped: bool = False
    # Each price so far and since when, from a cloud that keeps such a record for each machine.
    prices: tuple[tuple[float, int], ...] = ()
    # Why it can take no more work, from a cloud that knows this before the machine ends.
    leaving: NodeEnd | None = None
    # It came when its launch no longer needed it. Only its cloud can end it, and it is booked then.
    came_late: bool = False


@dataclass(frozen=True)
class Leftover:
    """Something with our tags that is attached to no machine."""

    id: str
    kind: Literal["disk", "interface", "address"]
    node: str


@dataclass(frozen=True)
class Finding:
    """The result of one read-only check. Anything but `ok` names its fix."""

    check: str  # credentials, network, image, quota, reaper...
    level: Literal["ok", "warning", "failure"]
    detail: str
    fix: str = ""
    seconds: float = field(default=0, compare=False)  # how long the check took


class CloudError(BurstlaneError):
    """A call that failed, in our words. It is worth making again."""


class ThrottledError(CloudError):
    """The cloud wants fewer calls. The same one is sent again after a pause."""


class CredentialsError(CloudError):
    """There are no credentials, they have expired, or they do not permit the call."""


class NotSentError(CloudError):
    """The cloud was out of reach before this try at a launch had asked it for anything."""


class LaunchRefusedError(BurstlaneError):
    """The launch failed, and none of the gang is left running.

    Any other error leaves the outcome unknown. `undone` holds the members that were made and then
    deleted again, which are still charged. One with no `ended_at` is charged until it is listed as
    ended.
    """

    def __init__(self, cause: RefusalCause, message: str, undone: Sequence[Machine] = ()) -> None:
        super().__init__(message)
        self.cause: RefusalCause = cause
        self.undone = tuple(undone)


class Cloud(Protocol):
    """A cloud rents out the machines of one burst pool.

    The class is registered under the entry point group `burstlane.clouds`. Its optional attribute
    `pool_type` is a subclass of `CloudPool`, which holds its descriptor and its settings. Making
    one calls nothing, so that a cloud that is away can't stop the server from starting.
    """

    # The least time between two listings.
    poll_s: float

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None: ...

    def offers(self) -> Sequence[Offer]:
        """Return the offers that have a price. This works even if the cloud can't be reached."""

    def launch(self, launch: Launch) -> Sequence[Machine]:
        """Launch the whole gang in one zone, or none of it. A repeat returns the same machines."""

    def machines(self) -> Sequence[Machine]:
        """Return all machines with this installation's and pool's tags. Raise rather than list too
        few.

        A new machine may show late. One that has ended may be listed as such, or simply vanish.
        """

    def renew(self, machine: str, lease_end: float) -> None:
        """Move the lease tag that the reaper reads. Succeeds if the machine is gone."""

    def terminate(self, machine: str) -> None:
        """Delete the machine with its disks and addresses. This succeeds if it is already gone."""

    def leftovers(self) -> Sequence[Leftover]:
        """Return this installation's and pool's parts that are attached to no machine."""

    def remove(self, leftover: Leftover) -> None:
        """Delete a leftover. This succeeds if it is already gone."""

    def check(self) -> Sequence[Finding]:
        """Check the credentials, quotas, reaper and the like. This changes nothing, and never
        raises.
        """
