"""This module creates the things that a direct pool needs on Azure."""

import uuid

from burstlane.clouds.azure.connect.subscription import Subscription
from burstlane.clouds.azure.node_access import AzureNodeAccess
from burstlane.clouds.azure.reaper_steps import REAPER_ACTIONS, reaper_steps
from burstlane.clouds.cloud import CloudError
from burstlane.clouds.connector import Keys, wait_until
from burstlane.clouds.resource_names import pool_slug, reaper_name
from burstlane.model.providers.azure import AzurePool

_PROVIDERS = ("Microsoft.Compute", "Microsoft.Network", "Microsoft.Storage", "Microsoft.Logic")
_RANGE = "10.213.0.0/20"
_CONTAINER = "burstlane"
# Storage Blob Data Contributor. Even an Owner can't read a blob, or sign for one, without it.
_BLOB_ROLE = "ba92f5b4-2d11-453d-a403-e96b0029c9fe"
_ASSIGN = "Microsoft.Authorization/roleAssignments/write"
_WORKFLOW_SCHEMA = (
    "https://schema.management.azure.com/providers/Microsoft.Logic/schemas/2016-06-01/"
    "workflowdefinition.json#"
)


class Providers:
    """These are the resource providers that have to be registered in the subscription."""

    description = "the resource providers' registrations, which stay after `disconnect`"
    cost = "free"
    holds_data = False
    rights: tuple[str, ...] = ("Microsoft.Logic/register/action",)

    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription

    def is_registered(self, provider: str) -> bool:
        found = self._subscription.call("GET", f"{self._subscription.id}/providers/{provider}")
        return bool(found["registrationState"] == "Registered")

    def exists(self) -> bool:
        return all(map(self.is_registered, _PROVIDERS))

    def create(self) -> Keys:
        for provider in _PROVIDERS:
            if not self.is_registered(provider):
                self._subscription.call(
                    "POST", f"{self._subscription.id}/providers/{provider}/register"
                )
        wait_until(self.exists, "the resource providers")
        return {}

    def remove(self) -> None:
        """Leave them, since anything else in the subscription may have come to use them."""


class ResourceGroup:
    """This is the resource group that holds everything of one pool."""

    cost = "free"
    holds_data = True  # The storage account lies in it.
    rights: tuple[str, ...] = ("Microsoft.Resources/subscriptions/resourceGroups/write",)

    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self.description = (
            f"a resource group, {subscription.api.group}, for the nodes and all below"
        )

    def exists(self) -> bool:
        return self._subscription.find(self._subscription.group_id) is not None

    def create(self) -> Keys:
        self._subscription.ensure(self._subscription.group_id, self._subscription.placed)
        return {}

    def remove(self) -> None:
        """Delete the group. That deletes all in it, so one that holds anything else is refused."""
        subscription, group = self._subscription, self._subscription.group_id
        if not subscription.is_ours(group):
            return
        # The listing lags behind deletions, so ours may still be in it.
        others = [
            found["name"]
            for found in subscription.each(f"{group}/resources")
            if not any(tag.startswith("burstlane-") for tag in found.get("tags") or ())
        ]
        if others:
            raise CloudError(
                f"The resource group {subscription.api.group} also holds {', '.join(others[:10])}, "
                "which `connect` did not make. Move or delete them."
            )
        subscription.delete(group)


class AzureNetwork:
    """This is the pool's network. Azure's own rules let nodes reach each other, and shut out the
    internet.
    """

    cost = "free"
    holds_data = False

    def __init__(self, subscription: Subscription, name: str) -> None:
        self._subscription, self._name = subscription, f"burstlane-{pool_slug(name)}"
        self._kinds = "Microsoft.Network/networkSecurityGroups", "Microsoft.Network/virtualNetworks"
        self.rights: tuple[str, ...] = tuple(f"{kind}/write" for kind in self._kinds)
        self.description = (
            f"a network with a security group, {self._name}: SSH from your server's address alone"
        )

    def exists(self) -> bool:
        return self._subscription.find(self._ids()[1]) is not None

    def create(self) -> Keys:
        subscription, (group, network) = self._subscription, self._ids()
        subscription.ensure(group, subscription.placed)
        subnet = {"addressPrefix": _RANGE, "networkSecurityGroup": {"id": group}}
        properties = {
            "addressSpace": {"addressPrefixes": [_RANGE]},
            "subnets": [{"name": "nodes", "properties": subnet}],
        }
        subscription.ensure(network, subscription.placed | {"properties": properties})
        return {}

    def remove(self) -> None:
        for path in filter(self._subscription.is_ours, reversed(self._ids())):
            self._subscription.delete(path)

    def _ids(self) -> list[str]:
        return [self._subscription.api.id_of(kind, self._name) for kind in self._kinds]


class SshRule:
    """The rule that the server keeps in a network that is not ours. It makes that by itself."""

    description = "a rule for SSH in your network's security group"
    cost = "free"
    holds_data = False
    rights: tuple[str, ...] = ()

    def __init__(self, access: AzureNodeAccess) -> None:
        self._access = access

    def exists(self) -> bool:
        return True

    def create(self) -> Keys:
        return {}

    def remove(self) -> None:
        self._access.admit([])


class Storage:
    """This is the pool's storage account, with its container."""

    cost = "about 0.02 USD a month for each GB that it holds"
    holds_data = True
    rights: tuple[str, ...] = ("Microsoft.Storage/storageAccounts/write", _ASSIGN)

    def __init__(self, subscription: Subscription, pool: AzurePool) -> None:
        self._subscription, self.account = subscription, f"burstlane{pool.connected}"
        self.description = (
            f"a private storage account, {self.account}, for checkpoints, logs and outputs"
        )

    def exists(self) -> bool:
        return self._subscription.find(self._id()) is not None

    def create(self) -> Keys:
        subscription = self._subscription
        settings = {
            "kind": "StorageV2",
            "sku": {"name": "Standard_LRS"},  # Geo-redundancy would copy data to another region.
            "properties": {
                "allowBlobPublicAccess": False,
                "allowSharedKeyAccess": False,
                "minimumTlsVersion": "TLS1_2",
                "supportsHttpsTrafficOnly": True,
            },
        }
        # Only the portal turns soft delete on, so an account that is made here keeps nothing.
        subscription.ensure(self._id(), subscription.placed | settings)
        container = f"{self._id()}/blobServices/default/containers/{_CONTAINER}"
        subscription.ensure(container, {"properties": {"publicAccess": "None"}})
        subscription.assign(_BLOB_ROLE, subscription.caller["oid"], self._id())
        return {"store": {"url": f"az://{_CONTAINER}", "account": self.account}}

    def remove(self) -> None:
        if self.exists():
            self._subscription.revoke(_BLOB_ROLE, self._id())
            self._subscription.delete(self._id())

    def _id(self) -> str:
        return self._subscription.api.id_of("Microsoft.Storage/storageAccounts", self.account)


class AzureReaper:
    """This is the Logic App that deletes nodes whose lease has ended."""

    cost = "about 4.50 USD a month"
    holds_data = False
    rights: tuple[str, ...] = (
        *("Microsoft.Logic/workflows/write", "Microsoft.Authorization/roleDefinitions/write"),
        _ASSIGN,
    )

    def __init__(self, subscription: Subscription, name: str) -> None:
        self._subscription, self._name = subscription, reaper_name(name)
        self._role = str(uuid.uuid5(uuid.NAMESPACE_URL, f"burstlane/reaper/{subscription.mark}"))
        self.description = (
            f"a logic app, {self._name}, with its role: each minute it deletes the nodes "
            "whose lease is over"
        )

    def exists(self) -> bool:
        return self._subscription.find(self._id()) is not None

    def create(self) -> Keys:
        subscription, group = self._subscription, self._subscription.group_id
        each_minute = {"type": "Recurrence", "recurrence": {"frequency": "Minute", "interval": 1}}
        definition = {
            "$schema": _WORKFLOW_SCHEMA,
            "contentVersion": "1.0.0.0",
            "triggers": {"every-minute": each_minute},
            "actions": reaper_steps(group),
        }
        app = {
            "identity": {"type": "SystemAssigned"},
            "properties": {"state": "Enabled", "definition": definition},
        }
        made = subscription.ensure(self._id(), subscription.placed | app)
        principal = made["identity"]["principalId"]
        if made["properties"].get("state") != "Enabled":
            subscription.call("POST", f"{self._id()}/enable")
        role = {
            "roleName": f"burstlane reaper {subscription.mark}",
            "type": "CustomRole",
            "permissions": [{"actions": REAPER_ACTIONS}],
            "assignableScopes": [group],
        }
        subscription.ensure(self._role_path(), {"properties": role})
        subscription.assign(self._role, principal, group, principalType="ServicePrincipal")
        return {}

    def remove(self) -> None:
        subscription = self._subscription
        subscription.revoke(self._role, subscription.group_id)
        subscription.delete(self._role_path())
        if subscription.is_ours(self._id()):
            subscription.delete(self._id())

    def _id(self) -> str:
        return self._subscription.api.id_of("Microsoft.Logic/workflows", self._name)

    def _role_path(self) -> str:
        return self._subscription.api.id_of("Microsoft.Authorization/roleDefinitions", self._role)


AzurePart = Providers | ResourceGroup | AzureNetwork | SshRule | Storage | AzureReaper
