"""What has been found out about buckets, copies of datasets and the paths that data takes."""

from dataclasses import dataclass
from typing import Literal

from burstlane.model.fleet import Market
from burstlane.model.stores import Place


@dataclass(frozen=True)
class StoresLocated:
    at: float
    places: dict[str, Place]  # by each store's key


@dataclass(frozen=True)
class PathChecked:
    """`doctor` has tested something on which data in these pools depends."""

    at: float
    check: str
    pools: tuple[str, ...]
    failure: str | None
    actor: str


@dataclass(frozen=True)
class CopyDeleted:
    at: float
    pool: str
    dataset: str
    why: str


SentPart = Literal["checkpoint", "outputs", "logs"]


@dataclass(frozen=True)
class BytesSentHome:
    """A rented node has sent these to the server's own store. Its attempt may have ended since."""

    at: float
    attempt: str
    team: str
    type: str
    pool: str
    market: Market
    part: SentPart
    size: int


DataEvent = StoresLocated | PathChecked | CopyDeleted | BytesSentHome
