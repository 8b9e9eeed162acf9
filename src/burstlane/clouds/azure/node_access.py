"""This module implements how the server gets at Azure's machines: their addresses, port 22 and
the serial log.
"""

from collections.abc import Sequence

from burstlane.clouds.access import Addresses
from burstlane.clouds.azure.api import NETWORK_VERSION, AzureApi, Resource
from burstlane.clouds.azure.errors import AzureRejectedError
from burstlane.clouds.azure.machines import subnet_id
from burstlane.clouds.cloud import CloudError
from burstlane.clouds.resource_names import ssh_rule_name
from burstlane.clouds.ssh_rules import SSH_PORT, networks_of
from burstlane.model.providers.azure import AzurePool

_LOG_BYTES = 64 * 1024
# No two rules of a group may share one. The exported Terraform uses 100 and 4000.
_PRIORITIES = range(200, 4000)


class AzureNodeAccess:
    """The pool's rule lies in the security group of its subnet, which denies the rest itself."""

    def __init__(self, api: AzureApi, name: str, pool: AzurePool, installation: str) -> None:
        self._api, self._name, self._pool = api, name, pool
        self._rule_name = ssh_rule_name(installation, name)

    def addresses(self, machine: str) -> Addresses | None:
        network = self._api.network
        interface = self._api.find(network.network_interfaces.get, machine)
        if interface is None or not interface["properties"].get("virtualMachine"):
            return None
        primary = interface["properties"]["ipConfigurations"][0]["properties"]
        public = None
        if primary.get("publicIPAddress"):
            address = self._api.find(network.public_ip_addresses.get, machine)
            public = address["properties"].get("ipAddress") if address else None
        private = primary.get("privateIPAddress")
        return Addresses(public, private) if private else None

    def admit(self, sources: Sequence[str]) -> None:
        networks, group = networks_of(sources), self._group()
        rules = {rule["name"]: rule["properties"] for rule in group["properties"]["securityRules"]}
        ours = rules.pop(self._rule_name, {})
        if _sources_of(ours) == networks:
            return
        path = f"{group['id']}/securityRules/{self._rule_name}?api-version={NETWORK_VERSION}"
        if not networks:  # A rule can't be without a source.
            self._api.change("DELETE", path)
            return
        taken = {rule["priority"] for rule in rules.values()}
        rule = {
            "priority": ours.get("priority") or next(n for n in _PRIORITIES if n not in taken),
            "direction": "Inbound",
            "access": "Allow",
            "protocol": "Tcp",
            "sourceAddressPrefixes": networks,
            "sourcePortRange": "*",
            "destinationAddressPrefix": "*",
            "destinationPortRange": str(SSH_PORT),
        }
        self._api.change("PUT", path, {"properties": rule})

    def console(self, machine: str) -> str:
        retrieve = self._api.compute.virtual_machines.retrieve_boot_diagnostics_data
        try:
            links = self._api.find(retrieve, machine, sas_uri_expiration_time_in_minutes=5)
            if not links or not (url := links.get("serialConsoleLogBlobUri")):
                return ""
            log = self._api.download(url)
        except AzureRejectedError as error:
            if error.status in (404, 409):  # It has written nothing, or has no boot diagnostics.
                return ""
            raise
        # The log is a page blob, which is padded with zeros.
        return log.rstrip(b"\0")[-_LOG_BYTES:].decode(errors="replace")

    def _group(self) -> Resource:
        version = f"?api-version={NETWORK_VERSION}"
        subnet = self._api.send("GET", subnet_id(self._api, self._name, self._pool) + version)
        if not (group := subnet["properties"].get("networkSecurityGroup")):
            raise CloudError(
                f"The subnet {subnet['name']} has no network security group in which to open "
                "port 22. Attach one, or run `burstlane connect azure`."
            )
        return self._api.send("GET", group["id"] + version)


def _sources_of(rule: Resource) -> list[str]:
    """Return a rule's networks. Azure may give a list of one back under the singular key."""
    single = rule.get("sourceAddressPrefix")
    return sorted([single] if single else rule.get("sourceAddressPrefixes", ()))
