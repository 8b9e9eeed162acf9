"""This module reads Azure's capacity reservations.

A pool names their groups, which hold one for each zone.
"""

from collections.abc import Iterator
from datetime import UTC, datetime

from burstlane.clouds.azure.api import AzureApi
from burstlane.clouds.azure.errors import AzureRejectedError
from burstlane.clouds.cloud import LaunchRefusedError
from burstlane.clouds.prepaid import Reservation
from burstlane.model.fleet import Offer
from burstlane.model.providers.azure import AzurePool

GROUPS = "Microsoft.Compute/capacityReservationGroups"
_QUERY = "api-version=2025-04-01&$expand=virtualMachines/$ref"


def active_reservations(api: AzureApi, pool: AzurePool) -> Iterator[Reservation]:
    """Yield the active reservations in the groups that the pool lists."""
    for kind, groups in pool.reservations.items():
        for group in groups:
            path = f"{api.id_of(GROUPS, group)}/capacityReservations?{_QUERY}"
            try:
                listed = api.send("GET", path)["value"]
            except AzureRejectedError as error:
                if error.status != 404:
                    raise
                continue
            for held in listed:
                # A machine on a reservation that has no zone must name none either.
                (zone,) = held.get("zones") or [pool.region]
                properties = held["properties"]
                schedule = properties.get("scheduleProfile") or {}
                starts_at, ends_at = (_moment(schedule.get(key)) for key in ("start", "end"))
                if (
                    held["sku"]["name"].lower() == kind.lower()
                    and properties.get("provisioningState") == "Succeeded"
                    and zone in (pool.zones or (zone,))
                    and (starts_at or 0) <= datetime.now(UTC).timestamp()
                ):
                    yield Reservation(group, kind, zone, held["sku"]["capacity"], ends_at, held)


def require_capacity(api: AzureApi, pool: AzurePool, offer: Offer, machine: str) -> None:
    """Refuse a launch into a full reservation, which Azure would make at the on-demand price."""
    if offer.prepaid is None:
        return
    for held in active_reservations(api, pool):
        if (held.name, held.type, held.zone) == (offer.prepaid.name, offer.type, offer.zone):
            users = held.record["properties"].get("virtualMachinesAssociated", ())
            others = [user for user in users if not user["id"].lower().endswith(f"/{machine}")]
            if len(others) < held.nodes:
                return
    raise LaunchRefusedError("no-capacity", f"the reservation {offer.prepaid.name} is full or over")


def _moment(date: str | None) -> float | None:
    """Return the first moment of a date's day, since a block's schedule has only dates."""
    return datetime.fromisoformat(date[:10]).replace(tzinfo=UTC).timestamp() if date else None
