"""This module defines the descriptor of a cloud provider: everything that the rest of the code
asks about it.

A descriptor is plain data, so that the scheduler can read it. It names code that does I/O by a
reference, `module:attribute`, which is imported only when it is needed. No SDK is therefore loaded
until its cloud is called.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from burstlane.model.errors import InputError, near_miss


class EgressPrices(NamedTuple):
    """The list prices, in US dollars, of sending a GB out of a region."""

    same_cloud: Decimal
    """The price to another region of the same cloud."""
    elsewhere: Decimal


# A provider that states no prices is assumed to charge as much as any built-in one does.
ASSUMED_EGRESS = EgressPrices(Decimal("0.12"), Decimal("0.12"))


@dataclass(frozen=True)
class SelfDeletion:
    """How a machine deletes itself, on a cloud where powering off does not end the bill."""

    script: str
    """POSIX shell, in ASCII, that succeeds once the cloud has accepted the deletion.

    It travels in the machine's boot script, and runs as root. It may use the variables `NODE`,
    `METADATA`, `API` and `IDENTITY` (URL-encoded), and the functions `metadata` and `delete` of
    `bridge/node.sh`. Each call that it makes needs a time limit.
    """
    api_url: str = ""
    """The value of `API`, unless the pool has an `endpoint`."""
    tries: int = 4
    """How many times the script is run before the machine gives up and powers off."""
    needs_identity: bool = True
    """Whether the script is skipped in a pool that gives its machines no `identity`."""


@dataclass(frozen=True)
class BucketKind:
    """A provider's own object store. The scheme is one that `burstlane.storage` can open."""

    scheme: str
    locate: str
    """A reference to a `burstlane.clouds.buckets.Locate`, which asks where a bucket is."""
    options: str
    """A reference to a `burstlane.clouds.buckets.Options`, which opens it and signs for it."""
    endpoint_variables: tuple[str, ...]
    """The environment variables that send the server's own bucket to another address."""
    account_variable: str | None = None
    """The environment variable that names the account of the server's own bucket."""


@dataclass(frozen=True, kw_only=True)
class Provider:
    """The facts about one cloud provider. A default is always the cautious answer."""

    name: str
    """The value of `cloud` in the config, which is also the name of the entry point."""
    is_real: bool = True
    """Whether it charges money. This is the one definition of "a real cloud"."""
    libraries: tuple[str, ...] = ()
    """The distributions whose versions a bug report shows."""

    # Where it is.
    regions: Mapping[str, str] = field(default_factory=dict)
    """The ISO code of each region's country. If it is empty, no pool has a country."""
    zone_pattern: str = ".+"
    """A regular expression for the zones of `{region}` that are certain to be in its country."""
    zone_example: str = ""
    """A zone of `{region}`, for error messages."""

    # What it charges.
    egress: EgressPrices | None = None
    """Without these, and with no price in the config, `ASSUMED_EGRESS` is used."""
    price_tables: str | None = None
    """The package whose folder `tables` holds CSV files of instance types and list prices."""
    price_feeds: Mapping[str, str] = field(default_factory=dict)
    """References to `burstlane.clouds.catalog.feeds.Feed`s, by the name of each one's cache."""
    disk_usd_per_gib: Mapping[str, str] = field(default_factory=dict)
    """The list price of a GiB for a month, by the type of disk."""
    least_billed_s: float = 0
    """A machine is billed for at least this long, unless the cloud reclaims it."""
    caps_spot_price: bool = False
    """Whether a launch names a highest spot price, above which the cloud never charges."""
    bill_name: str = ""
    """Its name as the publisher in a FOCUS statement. By default this is `name`."""
    bill_words: tuple[str, ...] = ()
    """Lower-case words that identify it as the provider in a bill. By default, `name` does."""

    # What its machines do.
    notice_s: int = 30
    """The usual time from a reclaim notice to the machine's end."""
    metadata_url: str = "http://169.254.169.254"
    """The metadata service, as a machine reaches it."""
    notice_reader: str | None = None
    """A reference to a `NoticeReader` inside burstlane. No other package is on a node."""
    notice_script: str | None = None
    """POSIX shell that a node runs every second, with the variable `METADATA`, to get its notice.

    It prints nothing while there is no notice, and otherwise the number of seconds left. Any other
    output counts as a notice of the usual length. It fails if it can't find out.
    """
    power_off_ends_bill: bool = False
    """Whether a machine that powers itself off is deleted, with its disks."""
    self_deletion: SelfDeletion | None = None
    hides_identity: bool = False
    """Whether only root may use the metadata service on a node that joins a cluster.

    That is needed where an identity that may delete its own machine may delete the others too.
    """
    private_services: tuple[tuple[str, int], ...] = ()
    """The addresses and TCP ports of other services that hand out a machine's secrets."""
    gang_variables: Mapping[str, object] = field(default_factory=dict)
    """The environment variables that a workload of several nodes needs on this cloud."""

    # How it is set up and called.
    bucket: BucketKind | None = None
    connector: str | None = None
    """A reference to the `Connector` class with which `burstlane connect` sets a pool up."""
    terraform: str | None = None
    """A reference to a function that takes the config, and returns Terraform files by name."""
    endpoint_variable_prefix: str | None = None
    """How the environment variables begin that send its SDK to another address."""
    reserved_tag_prefixes: tuple[str, ...] = ()
    """The cloud keeps the tags whose keys begin so for itself."""
    sweeps_unused_pools: bool = True
    """Whether a pool is swept even though burstlane has no record of ever renting there."""
    public_keys: tuple[str, ...] = ()
    """The keys of its settings section whose values a bug report shows, like `acme.disk_type`."""
    private_keys: tuple[str, ...] = ()
    """The keys whose values a bug report also removes from every message."""

    def require_country(self, region: str) -> str:
        """Return the region's country. Raise InputError if the region is not known."""
        if country := self.regions.get(region):
            return country
        raise InputError(
            f"{region[:60]!r} is not a known region of {self.name}, so its country is unknown. "
            f"{near_miss(region, self.regions)}"
        )

    def has_zone(self, region: str, zone: str) -> bool:
        """Return whether `zone` is spelt like one of the region's own zones."""
        pattern = self.zone_pattern.replace("{region}", re.escape(region))
        return re.fullmatch(pattern, zone) is not None

    @property
    def zones_name_their_region(self) -> bool:
        """Return whether a zone's name alone tells which region it is in."""
        return "{region}" in self.zone_pattern


def regions_from(table: str) -> dict[str, str]:
    """Return the country of each region in a table like `GB london; US east west`."""
    groups = (group.split() for group in table.split(";"))
    return {region: country for country, *regions in groups for region in regions}
