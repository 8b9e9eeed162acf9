"""This module puts Azure behind the cloud Protocol.

A machine's id is its name in the pool's resource group.
"""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from burstlane.clouds.azure.api import AzureApi, Resource
from burstlane.clouds.azure.checks import findings
from burstlane.clouds.azure.creation import Creation, delete_machine
from burstlane.clouds.azure.errors import AzureForbiddenError, AzureRejectedError
from burstlane.clouds.azure.machines import Blueprint, describe, is_down
from burstlane.clouds.azure.node_access import AzureNodeAccess
from burstlane.clouds.azure.reservations import active_reservations
from burstlane.clouds.azure.sizes import Size, sizes_in
from burstlane.clouds.catalog.book import PriceBook
from burstlane.clouds.catalog.quotes import usd_rate
from burstlane.clouds.catalog.stock import Stock, Zones
from burstlane.clouds.cloud import Finding, Launch, LaunchRefusedError, Leftover, Machine
from burstlane.clouds.gangs import launch_gang
from burstlane.clouds.prepaid import Reservations
from burstlane.clouds.resource_names import PREFIX, machine_name
from burstlane.clouds.tags import LEASE_END, NODE, is_ours, lease_value
from burstlane.model.config.config import Config
from burstlane.model.fleet import Offer
from burstlane.model.money import MICROS
from burstlane.model.providers.azure import AzurePool
from burstlane.model.wire.nodes import BootSpec

# Power states come only with a list of the whole subscription, so they are asked for less often.
_LISTINGS_A_POWER_LOOK = 6
_NO_MAX_PRICE = -1


class AzureCloud(AzureNodeAccess):
    """This rents one pool's virtual machines from Azure. `Cloud` describes its methods."""

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        super().__init__(
            AzureApi(pool, config.pool_as(pool, AzurePool)),
            pool,
            config.pool_as(pool, AzurePool),
            installation,
        )
        self._installation = installation
        self.poll_s = self._pool.poll_interval
        self._stock = Stock(pool, config, home, self._zones_by_type, ("1", "2", "3"))
        fetch = partial(active_reservations, self._api, self._pool)
        self._reservations = Reservations(pool, config, home, fetch)
        self._config, self._home = config, home
        self._negotiated_spot: set[str] = set()
        self._sizes: dict[str, Size] = {}
        self._creations: dict[str, Creation] = {}
        self._down: set[str] = set()
        self._power_seen_at = -math.inf

    def offers(self) -> Sequence[Offer]:
        agreed = PriceBook(self._config.prices, self._home).negotiated()
        here = ("azure", self._pool.region, "spot")
        self._negotiated_spot = {
            quote.type for quote in agreed if (quote.cloud, quote.region, quote.market) == here
        }
        offers = [*self._reservations.offers(), *self._stock.offers()]
        return [offer for offer in offers if self._is_usable(offer)]

    def launch(self, launch: Launch) -> Sequence[Machine]:
        def advance(boot: BootSpec, may_create: bool) -> Machine | None:
            if boot["node"] not in self._creations:
                self._creations[boot["node"]] = self._creation(launch, boot)
            return self._creations[boot["node"]].advance(may_create)

        try:
            made = launch_gang(launch, advance, self.terminate)
        except LaunchRefusedError:
            self._forget(launch)
            raise
        self._forget(launch)
        return made

    def machines(self) -> Sequence[Machine]:
        machines = self._api.compute.virtual_machines
        ours = list(self._ours(machines.list))
        if ours and time.monotonic() >= self._power_seen_at + _LISTINGS_A_POWER_LOOK * self.poll_s:
            self._down = {
                machine["id"].lower() for machine in self._states(ours) if is_down(machine)
            }
            self._power_seen_at = time.monotonic()
        return [describe(machine, down=machine["id"].lower() in self._down) for machine in ours]

    def renew(self, machine: str, lease_end: float) -> None:
        """Merge the new lease tag in. An update of the machine itself would replace all of its
        tags.
        """
        scope = self._api.id_of("Microsoft.Compute/virtualMachines", machine)
        path = f"{scope}/providers/Microsoft.Resources/tags/default?api-version=2021-04-01"
        change = {"operation": "Merge", "properties": {"tags": {LEASE_END: lease_value(lease_end)}}}
        try:
            self._api.send("PATCH", path, change)
        except AzureRejectedError as error:
            if error.status != 404:
                raise

    def terminate(self, machine: str) -> None:
        if machine.startswith(PREFIX):
            delete_machine(self._api, machine)

    def leftovers(self) -> Sequence[Leftover]:
        """Return the stray disks, interfaces and addresses. An address shows once its interface is
        gone.
        """
        compute, network = self._api.compute, self._api.network
        listings: tuple[tuple[Any, Any, str], ...] = (
            ("disk", compute.disks.list_by_resource_group, "managedBy"),
            ("interface", network.network_interfaces.list, "virtualMachine"),
            ("address", network.public_ip_addresses.list, "ipConfiguration"),
        )
        return [
            Leftover(resource["name"], kind, resource["tags"][NODE])
            for kind, listing, holder in listings
            for resource in self._ours(listing)
            if not (resource.get(holder) or resource["properties"].get(holder))
            and resource["properties"].get("provisioningState") != "Deleting"
        ]

    def remove(self, leftover: Leftover) -> None:
        if leftover.kind == "disk":
            operations = self._api.compute.disks
        elif leftover.kind == "interface":
            operations = self._api.network.network_interfaces
        else:
            operations = self._api.network.public_ip_addresses
        self._api.begin(operations.begin_delete, leftover.id)

    def check(self) -> Sequence[Finding]:
        return list(findings(self._api, self._name, self._pool, self.offers, self._reservations))

    def _states(self, ours: Sequence[Resource]) -> list[Resource]:
        """Return machines with their power states, one by one if the whole list is forbidden."""
        machines = self._api.compute.virtual_machines
        try:
            states: list[Resource | None] = [*self._api.each(machines.list_all, status_only="true")]
        except AzureForbiddenError:
            states = [
                self._api.find(machines.get, one["name"], expand="instanceView") for one in ours
            ]
        return [machine for machine in states if machine and "properties" in machine]

    def _creation(self, launch: Launch, boot: BootSpec) -> Creation:
        name = machine_name(self._installation, boot["node"])
        plan = Blueprint(self._api, self._pool, launch, boot, name)
        size = self._sizes.get(launch.offer.type)
        is_fast = size is not None and size.has_fast_network
        return Creation(self._api, self._pool, plan, self._max_usd(launch.offer), is_fast)

    def _max_usd(self, offer: Offer) -> float:
        """Return the highest spot price to accept, which is the one that the lease was drawn at.

        Azure compares it with its list price, so a negotiated price gets no limit.
        """
        if offer.type in self._negotiated_spot:
            return _NO_MAX_PRICE
        usd = max(offer.price, offer.ceiling) / usd_rate(self._config) / MICROS
        return math.ceil(usd * 10**5) / 10**5

    def _forget(self, launch: Launch) -> None:
        for boot in launch.boots:
            self._creations.pop(boot["node"], None)

    def _ours(self, listing: Any) -> Iterator[Resource]:
        for resource in self._api.each(listing, self._api.group):
            if is_ours(resource.get("tags") or {}, self._name, self._installation):
                yield resource

    def _zones_by_type(self) -> Zones:
        self._sizes = sizes_in(self._api, self._pool.region or "")
        return {name: size.zones for name, size in self._sizes.items()}

    def _is_usable(self, offer: Offer) -> bool:
        size = self._sizes.get(offer.type)
        if offer.market == "spot" and size and not size.has_spot:
            return False
        # The NV sizes need NVIDIA's GRID driver, which the default image lacks.
        return bool(self._pool.image) or not offer.type.startswith("Standard_NV")
