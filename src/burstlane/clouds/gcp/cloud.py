"""This module puts Google Compute Engine behind the cloud Protocol.

A machine's id is `zone/name`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from burstlane.clouds.catalog.stock import Stock, Zones
from burstlane.clouds.cloud import Finding, Launch, LaunchRefusedError, Leftover, Machine
from burstlane.clouds.gangs import launch_gang
from burstlane.clouds.gcp.api import GcpApi
from burstlane.clouds.gcp.checks import findings
from burstlane.clouds.gcp.errors import GcpForbiddenError
from burstlane.clouds.gcp.inserter import Inserter
from burstlane.clouds.gcp.instances import describe
from burstlane.clouds.gcp.labels import label, tags_of
from burstlane.clouds.gcp.machine_types import T4, with_t4s
from burstlane.clouds.gcp.node_access import GcpNodeAccess
from burstlane.clouds.gcp.reservations import active_reservations
from burstlane.clouds.prepaid import Reservation, Reservations
from burstlane.clouds.tags import LEASE_END, NODE, POOL, is_ours, lease_value
from burstlane.model.config.config import Config
from burstlane.model.fleet import Offer
from burstlane.model.providers.gcp import GcpPool

# They have a list price on demand, and can't be had so.
_SPOT_ONLY = ("a3-highgpu-1g", "a3-highgpu-2g", "a3-highgpu-4g", "a3-ultragpu-8g", "a4-highgpu-8g")
_MARKS = "name,zone,labels,description"


class GcpCloud(GcpNodeAccess):
    """This rents one pool's machines from Compute Engine. `Cloud` describes its methods."""

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        super().__init__(
            GcpApi(config.pool_as(pool, GcpPool)), pool, config.pool_as(pool, GcpPool), installation
        )
        self._installation = installation
        self.poll_s = self._pool.poll_interval
        self._reservations = Reservations(pool, config, home, self._active_reservations)
        self._inserter = Inserter(
            self._api, self._pool, installation, self._describe, self._reservations
        )
        usual_zones = [f"{self._pool.region}-{letter}" for letter in "bc"]
        self._stock = Stock(pool, config, home, self._zones_by_type, usual_zones)
        self._deleted: set[str] = set()

    def offers(self) -> Sequence[Offer]:
        offers = self._stock.offers()
        sold = [offer for offer in offers if offer.market == "spot" or offer.type not in _SPOT_ONLY]
        return [*self._reservations.offers(), *sold]

    def launch(self, launch: Launch) -> Sequence[Machine]:
        try:
            made = launch_gang(launch, partial(self._inserter.advance, launch), self.terminate)
        except LaunchRefusedError:
            self._inserter.forget(launch)
            raise
        self._inserter.forget(launch)
        return made

    def machines(self) -> Sequence[Machine]:
        fields = f"{_MARKS},status,creationTimestamp,lastStopTimestamp"
        instances = list(self._ours("Instances", fields))
        self._deleted &= {instance.name for instance in instances}
        return [self._describe(instance) for instance in instances]

    def renew(self, machine: str, lease_end: float) -> None:
        zone, _, name = machine.partition("/")
        if found := self._api.find("Instances", "get", zone=zone, instance=name):
            labels = dict(found.labels) | {LEASE_END: lease_value(lease_end)}
            # The fingerprint makes it fail rather than undo somebody else's change.
            change = {"labels": labels, "label_fingerprint": found.label_fingerprint}
            request = {"instances_set_labels_request_resource": change}
            self._api.find("Instances", "set_labels_unary", zone=zone, instance=name, **request)

    def terminate(self, machine: str) -> None:
        zone, _, name = machine.partition("/")
        if name:
            self._api.find("Instances", "delete_unary", zone=zone, instance=name)
            self._deleted.add(name)

    def leftovers(self) -> Sequence[Leftover]:
        """Return the stray disks.

        Interfaces and ephemeral addresses can't outlive their instance.
        """
        return [
            Leftover(f"{disk.zone.rpartition('/')[2]}/{disk.name}", "disk", tags_of(disk)[NODE])
            for disk in self._ours("Disks", f"{_MARKS},users,status")
            if not disk.users and disk.status != "DELETING"
        ]

    def remove(self, leftover: Leftover) -> None:
        zone, _, name = leftover.id.partition("/")
        self._api.find("Disks", "delete_unary", zone=zone, disk=name)

    def check(self) -> Sequence[Finding]:
        return list(findings(self._api, self._name, self._pool, self.offers, self._reservations))

    def _describe(self, instance: Any) -> Machine:
        return describe(instance, is_deleted=instance.name in self._deleted)

    def _ours(self, client: str, fields: str) -> Iterator[Any]:
        """Yield our resources zone by zone. An aggregated list asks other regions, and may omit a
        zone.
        """
        in_pool = f'labels.{POOL} = "{label(self._name)}"'
        for zone in self._region_zones:
            for resource in self._api.each(client, fields, zone=zone, filter=in_pool):
                if is_ours(tags_of(resource), self._name, self._installation):
                    yield resource

    @cached_property
    def _region_zones(self) -> list[str]:
        """Return all of the region's zones, since one may have left `zones` while it had nodes."""
        region = self._api.call("Regions", "get", region=self._pool.region)
        return sorted(url.rpartition("/")[2] for url in region.zones)

    def _zones_by_type(self) -> Zones:
        zones = defaultdict(list)
        for zone in self._region_zones:
            has_t4s = self._sells_t4s(zone)
            for machine_type in self._api.each("MachineTypes", "name", zone=zone):
                for name in (machine_type.name, *(with_t4s(machine_type.name) if has_t4s else ())):
                    zones[name].append(zone)
        return zones

    def _sells_t4s(self, zone: str) -> bool:
        try:
            return bool(self._api.find("AcceleratorTypes", "get", zone=zone, accelerator_type=T4))
        except GcpForbiddenError:  # A role that may not ask can still rent all the other types.
            return False

    def _active_reservations(self) -> Iterator[Reservation]:
        return active_reservations(self._api, self._pool, self._region_zones)
