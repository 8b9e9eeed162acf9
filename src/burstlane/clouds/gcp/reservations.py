"""This module reads Compute Engine's reservations, and what an instance has to be to use one."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from burstlane.clouds.gcp.api import GcpApi
from burstlane.clouds.gcp.machine_types import machine_type_of
from burstlane.clouds.prepaid import Reservation
from burstlane.model.providers.gcp import GcpPool


def active_reservations(api: GcpApi, pool: GcpPool, zones: Iterable[str]) -> Iterator[Reservation]:
    """Yield the pool's active reservations.

    A reservation's name is unique only in its zone, and a shared one names its project.
    """
    zones = [zone for zone in zones if zone in (pool.zones or (zone,))]
    for kind, names in pool.reservations.items():
        for name, zone in ((name, zone) for name in names for zone in zones):
            found = _get(api, name, zone)
            if found is None or found.status != "READY":
                continue
            held = found.specific_reservation
            if held.instance_properties.machine_type == machine_type_of(kind).name:
                end = found.delete_at_time
                ends_at = datetime.fromisoformat(end).timestamp() if end else None
                yield Reservation(name, kind, zone, held.count, ends_at, found)


def is_open(reservation: Reservation) -> bool:
    """Return whether any matching instance takes the reservation up, so that it can't be named.

    When such a reservation is full, Google makes the instance all the same, at the on-demand price.
    """
    return not reservation.record.specific_reservation_required


def has_room(api: GcpApi, reservation: Reservation) -> bool:
    found = _get(api, reservation.name, reservation.zone)
    held = found.specific_reservation if found else None
    return held is not None and bool(held.in_use_count < held.count)


def on_reservation(body: dict[str, Any], reservation: Reservation) -> dict[str, Any]:
    """Return the instance as the reservation demands it: with its model and its placement."""
    record = reservation.record
    affinity: dict[str, Any] = {"consume_reservation_type": "ANY_RESERVATION"}
    if not is_open(reservation):
        affinity = {
            "consume_reservation_type": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [reservation.name],
        }
    policies = sorted(record.resource_policies.values())
    body = body | {"reservation_affinity": affinity}
    if record.deployment_type == "DENSE":  # Those of calendar mode are dense too.
        bound = {"provisioning_model": "RESERVATION_BOUND", "instance_termination_action": "DELETE"}
        body["scheduling"] = body["scheduling"] | bound
        policies = policies or body.get("resource_policies", [])
    if platform := record.specific_reservation.instance_properties.min_cpu_platform:
        body["min_cpu_platform"] = platform
    # An ordinary reservation refuses an instance that has any policy but its own.
    return body | {"resource_policies": policies}


def _get(api: GcpApi, name: str, zone: str) -> Any:
    where = {"project": api.project_of(name), "zone": zone}
    return api.find("Reservations", "get", **where, reservation=name.rpartition("/")[2])
