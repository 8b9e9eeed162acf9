"""This module creates a pool's network and its rule for gangs.

The server opens port 22 to its own address later.
"""

from burstlane.clouds.connector import Keys, resource_name
from burstlane.clouds.gcp.connect.project import Project
from burstlane.clouds.gcp.instances import subnet_of
from burstlane.clouds.resource_names import ssh_rule_name
from burstlane.model.providers.gcp import GcpPool

_RANGE = "10.213.0.0/20"
_NODE_TAG = "burstlane"


class GcpNetwork:
    """This is the pool's network and its firewall rule. To the operator's own, only the rule is
    added.
    """

    cost = "free"
    holds_data = False

    def __init__(self, project: Project, name: str, pool: GcpPool, installation: str) -> None:
        self._project, self._pool_name, self._pool = project, name, pool
        self._name, self._ssh_rule = resource_name(pool), ssh_rule_name(installation, name)
        self._is_ours = pool.network == self._name or not (pool.network or pool.subnets)
        made = "a network with a firewall rule" if self._is_ours else "a firewall rule"
        self.description = f"{made}, {self._name}: SSH from your server's address alone"
        self.rights = ["compute.firewalls.create"] if self._is_ours else []
        self.rights += ["compute.networks.create", "compute.subnetworks.create"] * self._is_ours

    def exists(self) -> bool:
        return self._project.find("compute", f"{self._firewalls()}/{self._name}") is not None

    def create(self) -> Keys:
        project, name = self._project, self._name
        if self._is_ours:
            networks, subnets = self._collections()
            project.create("compute", networks, {"name": name, "autoCreateSubnetworks": False})
            subnet = {"name": name, "network": self._network(), "ipCidrRange": _RANGE}
            project.create("compute", subnets, subnet | {"privateIpGoogleAccess": True})
        rule = {"name": name, "network": self._network(), "allowed": [{"IPProtocol": "all"}]}
        between_nodes = {"sourceTags": [_NODE_TAG], "targetTags": [_NODE_TAG]}
        project.create("compute", self._firewalls(), rule | between_nodes)
        return {"network": name, "subnets": [name]} if self._is_ours else {}

    def remove(self) -> None:
        project, firewalls = self._project, self._firewalls()
        for rule in list(project.each("compute", firewalls)):
            on_our_network = rule["network"].endswith(f"/networks/{self._name}")
            if on_our_network or rule["name"].startswith((self._name, self._ssh_rule)):
                project.delete("compute", f"{firewalls}/{rule['name']}")
        for collection in reversed(self._collections()) if self._is_ours else ():
            project.delete("compute", f"{collection}/{self._name}")

    def _network(self) -> str:
        if self._is_ours:
            return f"projects/{self._project.id}/global/networks/{self._name}"
        return str(subnet_of(self._project.api, self._pool_name, self._pool).network)

    def _firewalls(self) -> str:
        """Return the path of the firewall rules.

        Those of a shared network lie in its own project.
        """
        named = self._pool.subnets[0] if self._pool.subnets else self._pool.network or ""
        return f"compute/v1/projects/{self._project.api.project_of(named)}/global/firewalls"

    def _collections(self) -> tuple[str, str]:
        base = f"compute/v1/projects/{self._project.id}"
        return f"{base}/global/networks", f"{base}/regions/{self._project.region}/subnetworks"
