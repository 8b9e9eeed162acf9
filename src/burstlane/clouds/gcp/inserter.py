"""This module makes one instance exactly once.

An insert's request id follows from the node's name, so a repeat gets the first one's operation.
Should Google have forgotten the id, the instance's name is taken.
"""

import time
import uuid
from collections.abc import Callable
from datetime import datetime
from typing import Any

from burstlane.clouds.cloud import Launch, LaunchRefusedError, Machine
from burstlane.clouds.gangs import NeverRequestedError, before_any_request
from burstlane.clouds.gcp.api import GcpApi
from burstlane.clouds.gcp.errors import GcpForbiddenError, GcpRejectedError, refusal
from burstlane.clouds.gcp.instances import COMING, instance_body
from burstlane.clouds.gcp.reservations import has_room, is_open
from burstlane.clouds.prepaid import Reservations
from burstlane.clouds.resource_names import machine_name
from burstlane.clouds.tags import cloud_tags, machine_of
from burstlane.model.providers.gcp import GcpPool
from burstlane.model.wire.nodes import BootSpec


class Inserter:
    """This requests instances, and follows each request until Google has decided it."""

    def __init__(
        self,
        api: GcpApi,
        pool: GcpPool,
        installation: str,
        describe: Callable[[Any], Machine],
        reservations: Reservations,
    ) -> None:
        self._api, self._pool, self._installation = api, pool, installation
        self._describe, self._reservations = describe, reservations
        # Only to save calls. By node: its insert's operation, or why that was refused.
        self._tries: dict[str, Any] = {}

    def forget(self, launch: Launch) -> None:
        for boot in launch.boots:
            self._tries.pop(boot["node"], None)

    def advance(self, launch: Launch, boot: BootSpec, may_create: bool) -> Machine | None:
        """Take one member of a gang a step further, as `gangs.Advance` describes."""
        offer, node = launch.offer, boot["node"]
        if node not in self._tries:
            with before_any_request():
                found = self._instance(offer.zone, machine_name(self._installation, node))
            if found:
                return None if found.status in COMING else self._accept(launch, found)
        if not isinstance(known := self._tries.get(node), GcpRejectedError):
            known = self._tries[node] = self._look(launch, boot, known, may_create)
        if known is None:
            raise NeverRequestedError
        if not isinstance(known, GcpRejectedError):
            return self._outcome(launch, boot, known)
        if known.status == 409:  # The name is taken: an earlier try is under way after all.
            del self._tries[node]
            return None
        raise refusal(known, offer)

    def _accept(self, launch: Launch, instance: Any) -> Machine:
        """Return the instance's machine, unless it missed its reservation.

        An instance that missed an open reservation would be billed in full, and booked at 0.
        """
        machine = self._describe(instance)
        was_open = instance.reservation_affinity.consume_reservation_type == "ANY_RESERVATION"
        consumed = instance.resource_status.reservation_consumption_info.consumed_reservation
        if launch.offer.prepaid and was_open and not consumed:
            self._api.find(
                "Instances", "delete_unary", zone=launch.offer.zone, instance=instance.name
            )
            raise _full(launch.offer.prepaid.name)
        return machine

    def _look(self, launch: Launch, boot: BootSpec, last: Any, may_create: bool) -> Any:
        """Return the insert's operation as it stands, or why it failed, or None if there
        was none.
        """
        zone, name = launch.offer.zone, machine_name(self._installation, boot["node"])
        request_id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{zone}/{name}/"))
        if last is not None:
            operation = self._api.call("ZoneOperations", "get", zone=zone, operation=last.name)
        elif may_create:
            reservation = self._reservations.of(launch.offer)
            if reservation and is_open(reservation) and not has_room(self._api, reservation):
                raise _full(reservation.name)
            body = instance_body(name, self._pool, launch, boot, reservation)
            request = {"zone": zone, "instance_resource": body, "request_id": request_id}
            try:
                operation = self._api.call("Instances", "insert_unary", **request)
            except GcpRejectedError as error:
                return error
            except GcpForbiddenError as error:
                raise LaunchRefusedError("credentials", str(error)) from None
        else:
            ours = f'clientOperationId = "{request_id}"'
            fields = "name,status,error,httpErrorStatusCode,insertTime,endTime"
            operation = next(self._api.each("ZoneOperations", fields, zone=zone, filter=ours), None)
        # DONE says only that it is over.
        for detail in operation.error.errors if operation is not None else ():
            return GcpRejectedError(operation.http_error_status_code, detail.code, detail.message)
        return operation

    def _outcome(self, launch: Launch, boot: BootSpec, operation: Any) -> Machine | None:
        if operation.status.name != "DONE":
            return None
        zone, name = launch.offer.zone, machine_name(self._installation, boot["node"])
        if found := self._instance(zone, name):
            return self._accept(launch, found)
        started_at = datetime.fromisoformat(operation.insert_time).timestamp()
        tags = cloud_tags(launch, boot, {})
        return machine_of(f"{zone}/{name}", tags, started_at, time.time(), "lost")

    def _instance(self, zone: str, name: str) -> Any:
        try:
            return self._api.find("Instances", "get", zone=zone, instance=name)
        except GcpRejectedError:
            return None  # No such zone, which the insert will say too.


def _full(reservation: str) -> LaunchRefusedError:
    return LaunchRefusedError("no-capacity", f"the reservation {reservation} is full")
