"""Nimbus behind burstlane's cloud Protocol."""

from burstlane.clouds import tags
from burstlane.clouds.catalog.offers import priced_offers
from burstlane.clouds.checks import run_checks
from burstlane.clouds.cloud import (
    CredentialsError,
    LaunchRefusedError,
    Leftover,
    Offer,
    Shape,
    ThrottledError,
)
from burstlane.clouds.gangs import launch_gang_at_once
from nimbus_cloud.descriptor import NimbusPool
from nimbus_cloud.sdk import ACCOUNTS, NimbusError


class NimbusCloud:
    """One pool of Nimbus machines."""

    pool_type = NimbusPool
    poll_s = 0

    def __init__(self, pool, config, home, installation):
        self._name, self._config, self._home, self._installation = pool, config, home, installation
        self._pool = config.pool_as(pool, NimbusPool)

    def offers(self):
        zones = self._pool.zones or [f"{self._pool.region}-{number}" for number in (1, 2)]
        return priced_offers(self._name, self._config, self._home, zones=zones)

    def launch(self, launch):
        def create(boot):
            node_tags = tags.cloud_tags(launch, boot, self._pool.tags)
            made = self._call("create", boot["node"], node_tags, boot["script"])
            return tags.machine_of(boot["node"], made["tags"], made["since"])

        return launch_gang_at_once(launch, self.machines(), create, self.terminate)

    def machines(self):
        listed = self._ours("machines").items()
        return [tags.machine_of(name, found["tags"], found["since"]) for name, found in listed]

    def renew(self, machine, lease_end):
        self._call("tag", machine, {tags.LEASE_END: tags.lease_value(lease_end)})

    def terminate(self, machine):
        self._call("delete", "machines", machine)

    def leftovers(self):
        disks = self._ours("disks").items()
        return [Leftover(name, "disk", disk["tags"][tags.NODE]) for name, disk in disks]

    def remove(self, leftover):
        self._call("delete", "disks", leftover.id)

    def check(self):
        def credentials():
            return f"They reach an account with {len(self.machines())} of our machines."

        return list(run_checks({"credentials": (credentials, "Sign in to Nimbus.")}))

    def _ours(self, kind):
        return {
            name: found
            for name, found in self._call("list", kind).items()
            if tags.is_ours(found["tags"], self._name, self._installation)
        }

    def _call(self, *request):
        try:
            return ACCOUNTS[self._pool.nimbus.account].call(*request)
        except NimbusError as error:
            raise {
                "throttled": ThrottledError("Nimbus wants fewer calls."),
                "denied": CredentialsError("Nimbus refuses the key."),
                "sold-out": LaunchRefusedError("no-capacity", "the type is sold out"),
                "quota": LaunchRefusedError("quota", "the account's quota is used up"),
            }[str(error)] from None


class BareCloud:
    """A cloud with no descriptor, of which only its offers are tested."""

    def __init__(self, pool, config, home, installation):
        self._name = pool

    def offers(self):
        shape = Shape(1, "A100", 40 * 2**30, 12_000, 85 * 2**30, 10**12)
        return [Offer(self._name, "storm.1", "a", "on-demand", 100_000, shape, 60)]
