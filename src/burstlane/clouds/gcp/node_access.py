"""This module implements how the server gets at Compute Engine's instances: addresses, port 22
and the serial log.
"""

from collections.abc import Sequence
from typing import Any

from burstlane.clouds.access import Addresses
from burstlane.clouds.cloud import CloudError
from burstlane.clouds.gcp.api import GcpApi
from burstlane.clouds.gcp.errors import GcpRejectedError
from burstlane.clouds.gcp.instances import subnet_of
from burstlane.clouds.resource_names import ssh_rule_name
from burstlane.clouds.ssh_rules import SSH_PORT, networks_of
from burstlane.model.providers.gcp import GcpPool

_LOG_BYTES = 64 * 1024
# Lower numbers win, and a rule that names none has 1000.
_ALLOW_PRIORITY, _DENY_PRIORITY = 100, 101
_SSH = [{"I_p_protocol": "tcp", "ports": [str(SSH_PORT)]}]


class GcpNodeAccess:
    """The pool's rules apply to a network tag that only this installation's nodes of it carry."""

    def __init__(self, api: GcpApi, name: str, pool: GcpPool, installation: str) -> None:
        self._api, self._name, self._pool = api, name, pool
        self._tag = ssh_rule_name(installation, name)

    def addresses(self, machine: str) -> Addresses | None:
        zone, _, name = machine.partition("/")
        instance = self._api.find("Instances", "get", zone=zone, instance=name)
        if instance is None or instance.status not in ("STAGING", "RUNNING"):
            return None
        interface = instance.network_interfaces[0]
        public = next((access.nat_i_p for access in interface.access_configs), None)
        return Addresses(public or None, interface.network_i_p) if interface.network_i_p else None

    def admit(self, sources: Sequence[str]) -> None:
        networks = networks_of(sources)
        network = subnet_of(self._api, self._name, self._pool).network
        common = {"network": network, "direction": "INGRESS", "target_tags": [self._tag]}
        # With neither ranges nor tags as its source, Google would take a rule to mean everybody.
        allow = {"allowed": _SSH, "source_ranges": networks, "source_tags": [self._tag]}
        self._keep(common | allow | {"name": self._tag, "priority": _ALLOW_PRIORITY})
        # A project's default network opens port 22 of all its machines to the internet.
        deny = {"denied": _SSH, "source_ranges": ["0.0.0.0/0"]}
        self._keep(common | deny | {"name": f"{self._tag}-others", "priority": _DENY_PRIORITY})

    def console(self, machine: str) -> str:
        zone, _, name = machine.partition("/")
        request = {"zone": zone, "instance": name, "port": 1, "start": -_LOG_BYTES}
        try:
            return str(self._api.call("Instances", "get_serial_port_output", **request).contents)
        except GcpRejectedError as error:
            if error.status == 404 or error.reason == "resourcenotready":  # It is gone, or stopped.
                return ""
            raise

    def _keep(self, rule: dict[str, Any]) -> None:
        """Make the rule so, in the network's own project, which a shared network does not share."""
        project = self._api.project_of(rule["network"])
        found = self._api.find("Firewalls", "get", project=project, firewall=rule["name"])
        if found is None:
            method, which = "insert_unary", {}
        elif found.network != rule["network"]:
            raise CloudError(
                f"The firewall rule {rule['name']} belongs to another network than the pool's. "
                f"Delete it: `gcloud compute firewall-rules delete {rule['name']}`."
            )
        elif found.disabled or sorted(found.source_ranges) != rule["source_ranges"]:
            method, which = "update_unary", {"firewall": rule["name"]}
        else:
            return
        operation = self._api.call(
            "Firewalls", method, project=project, firewall_resource=rule, **which
        )
        operation = self._api.call(
            "GlobalOperations", "wait", project=project, operation=operation.name
        )
        for error in operation.error.errors:
            raise GcpRejectedError(operation.http_error_status_code, error.code, error.message)
        if operation.status.name != "DONE":
            raise CloudError(f"Google Cloud is still changing the firewall rule {rule['name']}.")
