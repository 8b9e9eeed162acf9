"""This module looks up what a pool launches with in its region: subnets, images and
reservations.
"""

import re
import time
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from burstlane.clouds.aws.access import Access, AwsError
from burstlane.clouds.aws.names import image_for
from burstlane.clouds.cloud import LaunchRefusedError
from burstlane.clouds.prepaid import Reservation
from burstlane.model.providers.aws import AwsPool

_KEEP_S = 600
_MAX_FILTER_VALUES = 190  # AWS allows 200 in a call.
# This long before a Capacity Block ends, AWS begins to delete its machines.
_BLOCK_CLEARING_S = 1800

Item = dict[str, Any]


def where(**values: str | Collection[str]) -> list[Item]:
    return filters({name.replace("_", "-"): value for name, value in values.items()})


def filters(values: dict[str, str | Collection[str]]) -> list[Item]:
    return [
        {"Name": name, "Values": [value] if isinstance(value, str) else list(value)}
        for name, value in values.items()
    ]


class Region:
    """This looks up what a pool launches with in its region, and remembers it for a while.

    A setting that names nothing raises LaunchRefusedError, with the key to correct.
    """

    def __init__(self, pool: AwsPool, access: Access) -> None:
        self._pool, self._access = pool, access
        self._kept: dict[str, tuple[float, Item]] = {}

    def subnets(self) -> dict[str, Item]:
        """Return the pool's subnet in each zone. Of several, it is the one with the most free
        addresses.
        """
        if (kept := self._recent("subnets")) is not None:
            return kept
        pool, region = self._pool, self._access.region
        if pool.subnets:
            wanted = where(subnet_id=pool.subnets)
        else:
            wanted = where(vpc_id=pool.network) if pool.network else where(default_for_az="true")
        found = self._access.listing("ec2", "describe_subnets", "Subnets", Filters=wanted)
        for name in sorted({*pool.subnets} - {subnet["SubnetId"] for subnet in found}):
            raise _wrong(f"There is no subnet {name} in {region}. Correct `subnets`.")
        by_zone = {}
        for subnet in sorted(found, key=lambda subnet: subnet["AvailableIpAddressCount"]):
            name, zone = subnet["SubnetId"], subnet["AvailabilityZone"]
            if pool.network not in (None, subnet["VpcId"]):
                raise _wrong(f"Subnet {name} is not in {pool.network}. Correct `network`.")
            # A Local Zone or an Outpost may lie in another country than its region.
            if subnet.get("OutpostArn") or not re.fullmatch(f"{region}[a-z]", zone):
                if pool.subnets:
                    problem = f"Subnet {name} is outside {region} proper, so its country is unknown"
                    raise _wrong(f"{problem}. Take it out of `subnets`.")
            elif zone in (pool.zones or (zone,)):
                by_zone[zone] = subnet
        if not by_zone:
            raise _wrong(f"The pool has no subnet in {region}. Set `subnets`, and check `zones`.")
        return self._keep("subnets", dict(sorted(by_zone.items())))

    def sold(self, types: Collection[str]) -> set[tuple[str, str]]:
        """Return each pair of one of these types and a zone that sells it at all."""
        found, left = set(), iter(sorted(types))
        while some := list(islice(left, _MAX_FILTER_VALUES)):
            offerings = self._access.listing(
                *("ec2", "describe_instance_type_offerings", "InstanceTypeOfferings"),
                LocationType="availability-zone",
                Filters=where(instance_type=some),
            )
            found |= {(offering["InstanceType"], offering["Location"]) for offering in offerings}
        return found

    def image(self, *, gpus: bool) -> Item:
        """Return the description of the image for nodes with or without GPUs."""
        name = image_id = image_for(self._pool, gpus=gpus)
        if (kept := self._recent(name)) is not None:
            return kept
        key = "cpu_image" if self._pool.cpu_image and not gpus else "image"
        missing = _wrong(f"There is no image {name} in {self._access.region}. Set `{key}` to one.")
        try:
            if name.startswith("/"):
                image_id = self._access.call("ssm", "get_parameter", Name=name)["Parameter"][
                    "Value"
                ]
            images = self._access.call("ec2", "describe_images", ImageIds=[image_id])["Images"]
        except AwsError as error:
            if error.status < 500:
                raise missing from None
            raise
        if not images or images[0]["State"] != "available":
            raise missing
        return self._keep(name, images[0])

    def reservations(self) -> Iterator[Reservation]:
        """Yield the active ones among those that the pool lists, where it has a subnet."""
        # Not asked for by id: one that has expired would fail the whole call.
        for held in self._access.listing(
            *("ec2", "describe_capacity_reservations", "CapacityReservations"),
            Filters=where(state="active"),
        ):
            name, kind = held["CapacityReservationId"], held["InstanceType"]
            zone = held["AvailabilityZone"]
            if name in self._pool.reservations.get(kind, ()) and zone in self.subnets():
                yield Reservation(name, kind, zone, held["TotalInstanceCount"], _end_of(held), held)

    def _recent(self, key: str) -> Item | None:
        at, kept = self._kept.get(key, (None, None))
        return kept if at is not None and time.monotonic() < at + _KEEP_S else None

    def _keep(self, key: str, value: Item) -> Item:
        self._kept[key] = time.monotonic(), value
        return value


def is_capacity_block(reservation: Item) -> bool:
    return reservation.get("ReservationType") == "capacity-block"


def _end_of(reservation: Item) -> float | None:
    """Return when a reservation stops being usable.

    After an ordinary reservation's end its machines run on, at a price that nothing reserved.
    """
    if (end := reservation.get("EndDate")) is None:
        return None
    return float(end.timestamp() - _BLOCK_CLEARING_S * is_capacity_block(reservation))


def _wrong(message: str) -> LaunchRefusedError:
    return LaunchRefusedError("error", message)
