"""This module puts EC2 behind the cloud Protocol."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from burstlane.clouds import tags
from burstlane.clouds.aws import instances, launches
from burstlane.clouds.aws.access import Access, AwsError
from burstlane.clouds.aws.checks import Checks
from burstlane.clouds.aws.names import can_boot
from burstlane.clouds.aws.node_access import NO_INSTANCE, AwsNodeAccess
from burstlane.clouds.aws.region import Item, Region, filters
from burstlane.clouds.catalog.book import PriceBook
from burstlane.clouds.catalog.offers import is_allowed
from burstlane.clouds.catalog.quotes import usd_rate
from burstlane.clouds.catalog.stock import Stock, Zones
from burstlane.clouds.cloud import (
    ANY_INSTALLATION,
    CloudError,
    CredentialsError,
    Finding,
    Launch,
    LaunchRefusedError,
    Leftover,
    Machine,
    NotSentError,
    ThrottledError,
)
from burstlane.clouds.gangs import launch_gang_at_once
from burstlane.clouds.prepaid import Reservations
from burstlane.model.config.config import Config
from burstlane.model.fleet import Offer
from burstlane.model.providers.aws import AwsPool
from burstlane.model.wire.nodes import BootSpec

# For this long after its launch, AWS may say that an instance does not exist.
_LATE_S = 300
_PAGE = {"PageSize": 500}


class AwsCloud(AwsNodeAccess):
    """This rents one pool's machines from EC2. `Cloud` describes its methods."""

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        super().__init__(
            Access(config.pool_as(pool, AwsPool)), pool, config.pool_as(pool, AwsPool), installation
        )
        self._config, self._home, self._installation = config, home, installation
        self.poll_s = self._pool.poll_interval
        self._region = Region(self._pool, self._access)
        self._reservations = Reservations(pool, config, home, self._region.reservations)
        self._unlisted: dict[str, float] = {}  # when each was launched, until a listing shows it
        self._ended_at: dict[str, float] = {}
        usual_zones = [f"{self._pool.region}{letter}" for letter in "abc"]
        # Its zones follow from its subnets, which may change at any time, so none are kept.
        self._stock = Stock(
            pool,
            config,
            home,
            self._zones_by_type,
            usual_zones,
            keep_s=0,
            access=self._access.client,
        )

    def offers(self) -> Sequence[Offer]:
        offers = [*self._reservations.offers(), *self._stock.offers()]
        return [offer for offer in offers if can_boot(self._pool, offer.type)]

    def launch(self, launch: Launch) -> Sequence[Machine]:
        offer = launch.offer
        try:
            existing = self._list([boot["node"] for boot in launch.boots])
        except (ThrottledError, CredentialsError):
            raise
        except CloudError as error:
            raise NotSentError(str(error)) from None

        def create(boot: BootSpec) -> Machine:
            node_tags = tags.cloud_tags(launch, boot, self._pool.tags)
            try:
                request = self._request(offer, node_tags, boot.get("script", ""))
                if len(launch.boots) > 1 and self._pool.aws.placement_group:
                    request["Placement"] = {"GroupName": self._pool.aws.placement_group}
                if reservation := self._reservations.of(offer):
                    request = launches.on_reservation(request, reservation.record)
                instance = self._access.call("ec2", "run_instances", **request)["Instances"][0]
            except AwsError as error:
                raise launches.refusal_of(error, offer, self._access.region) or error from None
            except CredentialsError as error:
                # The listing has just worked, so the rest of the gang can be undone.
                raise LaunchRefusedError("credentials", str(error)) from None
            self._unlisted[instance["InstanceId"]] = time.monotonic()
            return instances.machine_from(instance, node_tags, time.time())

        return launch_gang_at_once(launch, existing, create, self.terminate)

    def machines(self) -> Sequence[Machine]:
        found = self._list()
        self._ended_at = {
            machine.id: machine.ended_at for machine in found if machine.ended_at is not None
        }
        return found

    def renew(self, machine: str, lease_end: float) -> None:
        tag = {"Key": tags.LEASE_END, "Value": tags.lease_value(lease_end)}
        self._change(machine, "create_tags", Resources=[machine], Tags=[tag])

    def terminate(self, machine: str) -> None:
        # One at a time: one bad id would fail a whole batch.
        self._change(machine, "terminate_instances", InstanceIds=[machine])

    def leftovers(self) -> Sequence[Leftover]:
        def unattached(method: str, path: str) -> list[tuple[Item, dict[str, str]]]:
            wanted = filters({**self._ours(), "status": "available"})
            found = self._access.listing(
                "ec2", method, path, Filters=wanted, PaginationConfig=_PAGE
            )
            tagged = (
                (item, instances.tags_of(item.get("Tags", item.get("TagSet")))) for item in found
            )
            return [(item, its_tags) for item, its_tags in tagged if self._is_ours(its_tags)]

        disks = unattached("describe_volumes", "Volumes")
        interfaces = unattached("describe_network_interfaces", "NetworkInterfaces")
        return [
            *(Leftover(disk["VolumeId"], "disk", its_tags[tags.NODE]) for disk, its_tags in disks),
            *(
                Leftover(interface["NetworkInterfaceId"], "interface", its_tags[tags.NODE])
                for interface, its_tags in interfaces
            ),
        ]

    def remove(self, leftover: Leftover) -> None:
        try:
            if leftover.kind == "disk":
                self._access.call("ec2", "delete_volume", VolumeId=leftover.id)
            else:
                self._access.call("ec2", "delete_network_interface", NetworkInterfaceId=leftover.id)
        except AwsError as error:
            if not error.code.endswith(".NotFound"):
                raise

    def check(self) -> Sequence[Finding]:
        def trial(offer: Offer) -> Item:
            ours = {tags.INSTALLATION: self._installation, tags.POOL: self._name}
            ours |= {tags.NODE: "check", tags.LEASE_END: "0"}
            return self._request(offer, self._pool.tags | ours, "")

        return Checks(self._pool, self._access, self._region, self._reservations).run(
            self.offers, trial
        )

    def _zones_by_type(self) -> Zones:
        """Return the zones that sell each of the pool's types, among those that have a subnet."""
        subnets = self._region.subnets()
        known = PriceBook(self._config.prices, self._home).types(self._pool.cloud)
        allowed = [name for name in known if is_allowed(name, self._pool.types)]
        zones = defaultdict(list)
        for name, zone in sorted(self._region.sold(allowed)):
            if zone in subnets:
                zones[name].append(zone)
        return zones

    def _request(self, offer: Offer, node_tags: dict[str, str], script: str) -> Item:
        subnet = self._region.subnets().get(offer.zone)
        if subnet is None:
            raise LaunchRefusedError("no-capacity", f"the pool has no subnet in {offer.zone}")
        image, rate = self._region.image(gpus=bool(offer.shape.gpus)), usd_rate(self._config)
        return launches.request_for(self._pool, offer, node_tags, script, subnet, image, rate)

    def _list(self, nodes: Collection[str] = ()) -> list[Machine]:
        """Return our machines, or only those of these nodes if they are few enough to filter by."""
        wanted = self._ours()
        if 0 < len(nodes) <= 100:
            wanted[f"tag:{tags.NODE}"] = nodes
        listed = self._access.listing(
            *("ec2", "describe_instances", "Reservations[].Instances[]"),
            Filters=filters(wanted),
            PaginationConfig=_PAGE,
        )
        found, now = [], time.time()
        for instance in listed:
            name, its_tags = instance["InstanceId"], instances.tags_of(instance.get("Tags"))
            if self._is_ours(its_tags):
                self._unlisted.pop(name, None)
                found.append(
                    instances.machine_from(instance, its_tags, self._ended_at.get(name, now))
                )
        return found

    def _change(self, machine: str, method: str, **parameters: object) -> None:
        try:
            self._access.call("ec2", method, **parameters)
        except AwsError as error:
            if error.code != NO_INSTANCE:
                raise
            if time.monotonic() < self._unlisted.get(machine, -_LATE_S) + _LATE_S:
                raise CloudError(f"AWS does not show the new instance {machine} yet.") from None

    def _ours(self) -> dict[str, str | Collection[str]]:
        wanted: dict[str, str | Collection[str]] = {f"tag:{tags.POOL}": self._name}
        if self._installation != ANY_INSTALLATION:
            wanted[f"tag:{tags.INSTALLATION}"] = self._installation
        return wanted

    def _is_ours(self, found: dict[str, str]) -> bool:
        return tags.is_ours(found, self._name, self._installation)
