"""The fleet is what there is to run on: the config, the owned nodes and the clouds' offers."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from burstlane.model.config.config import Config
from burstlane.model.config.stores import BucketLocation
from burstlane.model.gpus import Gpus

Market = Literal["owned", "spot", "on-demand"]


@dataclass(frozen=True, slots=True)
class Shape:
    """A shape lists a node's resources. Sizes are in bytes."""

    gpus: int
    gpu_model: str | None
    gpu_memory: int
    millicpus: int
    memory: int
    disk: int

    @classmethod
    def of(cls, gpus: Gpus, gpu_memory: int | None, cpus: float, memory: int, disk: int) -> "Shape":
        millicpus = round(cpus * 1000)
        return cls(gpus.number, gpus.model, gpu_memory or gpus.memory, millicpus, memory, disk)

    def __str__(self) -> str:
        gpus = f"{Gpus(self.gpus, self.gpu_model)} GPUs, " if self.gpus else ""
        return f"{gpus}{self.millicpus / 1000:g} CPUs, {self.memory / 1e9:.0f} GB"


@dataclass(frozen=True, slots=True)
class Held:
    """Work that burstlane did not start or release holds these resources on a node."""

    gpus: int = 0
    millicpus: int = 0
    memory: int = 0


@dataclass(frozen=True, slots=True)
class OwnedNode:
    """This describes a node of an owned pool.

    On a shared pool the devices only count the GPUs, and a disk of 0 is one of unknown size.
    """

    id: str
    shape: Shape
    devices: tuple[int, ...]
    others: Held = Held()
    # False while it is down, drained or cordoned.
    up: bool = True


@dataclass(frozen=True)
class Prepaid:
    """This is the reservation behind an offer. It is paid for already, so the offer's
    price is 0.
    """

    name: str
    nodes: int
    # When the cloud begins to take its machines back, if it has an end.
    ends_at: float | None = None


@dataclass(frozen=True)
class Offer:
    """An offer is an instance type in a zone on a market. Its price is in millionths per hour."""

    pool: str
    type: str
    zone: str
    market: Market
    price: int
    shape: Shape
    boot_s: float
    # The cloud takes a spot node back if its price rises above this. With 0, the price is fixed.
    ceiling: int = 0
    # Its disks and its public address cost this much on top of `price`.
    disk_price: int = 0
    prepaid: Prepaid | None = None

    @cached_property
    def most_per_hour(self) -> int:
        """Return the most that a node can cost per hour. Leases are reserved at this price."""
        return max(self.price, self.ceiling) + self.disk_price

    @cached_property
    def key(self) -> str:
        key = f"{self.pool}/{self.market}/{self.type}/{self.zone}"
        return f"{key}/{self.prepaid.name}" if self.prepaid else key

    @property
    def is_list_on_demand(self) -> bool:
        """Return whether this is the ordinary on-demand price, with which others are compared."""
        return self.market == "on-demand" and self.prepaid is None


@dataclass(frozen=True)
class Fleet:
    """A fleet is the config together with what engines and clouds have reported, by pool."""

    config: Config
    owned: dict[str, tuple[OwnedNode, ...]] = field(default_factory=dict)
    offers: dict[str, tuple[Offer, ...]] = field(default_factory=dict)
    # This ends each rented node's name, so that two installations never share one.
    installation: str = "0"
    # This has the error of each shared pool whose engine does not answer.
    away: dict[str, str] = field(default_factory=dict)
    # `places` says where each bucket really is, and `failed` has `doctor`'s failures by pool/check.
    places: dict[str, BucketLocation] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
