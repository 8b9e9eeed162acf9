"""This module holds the calls that `connect` makes to an Azure subscription, repeated while
Azure catches up.
"""

import base64
import json
import uuid
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from burstlane.clouds.azure.api import NETWORK_VERSION, AzureApi, Resource
from burstlane.clouds.azure.errors import AzureForbiddenError, AzureRejectedError
from burstlane.clouds.cloud import CloudError, CredentialsError
from burstlane.clouds.connector import CONNECTED_TAG, patiently, wait_until, with_fix
from burstlane.model.providers.azure import AzurePool

ASK_FOR_RIGHTS = (
    "Ask for the Owner role on the subscription, "
    "or for those that docs/tasks/clouds/azure.md lists."
)

_VERSIONS = {
    "Microsoft.Authorization": "2022-04-01",
    "Microsoft.Network": NETWORK_VERSION,
    "Microsoft.Storage": "2023-05-01",
    "Microsoft.Logic": "2019-05-01",
}
_RESOURCES_VERSION = "2021-04-01"
# Azure says these until it has learnt of something new, or has let go of something old.
_NOT_YET = (
    *("PrincipalNotFound", "RoleDefinitionDoesNotExist", "MissingSubscriptionRegistration"),
    *("AnotherOperationInProgress", "RetryableError", "ReferencedResourceNotProvisioned"),
    *("InUseSubnetCannotBeDeleted", "InUseNetworkSecurityGroupCannotBeDeleted"),
    *("RoleDefinitionHasAssignments", "StorageAccountOperationInProgress"),
)


class Subscription:
    """This makes the calls with which `connect` creates and finds things in a subscription."""

    def __init__(self, name: str, pool: AzurePool) -> None:
        self.api, self.region, self.mark = AzureApi(name, pool), pool.region, pool.connected or ""
        self.placed = {"location": pool.region, "tags": {**pool.tags, CONNECTED_TAG: self.mark}}

    @property
    def id(self) -> str:
        return f"/subscriptions/{self.api.subscription}"

    @property
    def group_id(self) -> str:
        return f"{self.id}/resourceGroups/{self.api.group}"

    @cached_property
    def caller(self) -> dict[str, Any]:
        """Return the claims of the credentials' token, of which `oid` is the caller's object id."""
        try:
            claims = dict(
                json.loads(base64.urlsafe_b64decode(self.api.token().split(".")[1] + "=="))
            )
        except (IndexError, ValueError):
            claims = {}
        if "oid" not in claims:
            raise CredentialsError("The Azure token does not say whose it is. Run `az login`.")
        return claims

    def call(self, method: str, path: str, body: object = None) -> Resource:
        provider = path.rpartition("/providers/")[2]
        # What is asked of a provider itself, such as its registration, is not in its own API.
        is_inside = provider.partition("/")[2] not in ("", "register")
        version = _VERSIONS.get(provider.partition("/")[0]) if is_inside else None
        url = path if "?" in path else f"{path}?api-version={version or _RESOURCES_VERSION}"
        try:
            return patiently(lambda: self.api.send(method, url, body), _is_temporary)
        except AzureForbiddenError as error:
            raise AzureForbiddenError(with_fix(error, ASK_FOR_RIGHTS)) from None

    def find(self, path: str) -> Resource | None:
        try:
            return self.call("GET", path)
        except AzureRejectedError as error:
            if error.status != 404:
                raise
            return None

    def each(self, path: str) -> Iterator[Resource]:
        page = self.find(path) or {}
        yield from page.get("value", ())
        while (link := urlsplit(page.get("nextLink") or "")).path:
            page = self.call("GET", f"{link.path}?{link.query}")
            yield from page.get("value", ())

    def ensure(self, path: str, body: Resource) -> Resource:
        """Create a resource unless it is there: a second PUT would undo what has been added."""
        found = self.find(path)
        if found is None or _state_of(found) == "Failed":
            self.call("PUT", path, body)

        def is_ready() -> bool:
            nonlocal found
            found = self.find(path)
            if found and _state_of(found) in ("Failed", "Canceled"):
                raise CloudError(f"Azure failed to create {path}. See the group's activity log.")
            return found is not None and _state_of(found) == "Succeeded"

        wait_until(is_ready, path)
        assert found is not None
        return found

    def is_ours(self, path: str) -> bool:
        tags = (self.find(path) or {}).get("tags") or {}
        return bool(tags.get(CONNECTED_TAG) == self.mark)

    def delete(self, path: str) -> None:
        if self.find(path) is not None:
            self.call("DELETE", path)
            wait_until(lambda: self.find(path) is None, path)

    def role_id(self, role: str) -> str:
        return f"{self.id}/providers/Microsoft.Authorization/roleDefinitions/{role}"

    def assign(self, role: str, principal: str, scope: str, **properties: str) -> None:
        assigned = {"roleDefinitionId": self.role_id(role), "principalId": principal} | properties
        name = uuid.uuid5(uuid.NAMESPACE_URL, f"{scope}/{role}/{principal}")
        try:
            self.call("PUT", f"{_assignments(scope)}/{name}", {"properties": assigned})
        except AzureRejectedError as error:
            if error.code != "RoleAssignmentExists":
                raise

    def revoke(self, role: str, scope: str) -> None:
        """Remove the assignments of a role at just this scope, which would outlive their holder."""
        for assignment in list(self.each(_assignments(scope))):
            terms = assignment["properties"]
            if terms["roleDefinitionId"].endswith(role) and terms["scope"].lower() == scope.lower():
                self.call("DELETE", assignment["id"])


def _assignments(scope: str) -> str:
    return f"{scope}/providers/Microsoft.Authorization/roleAssignments"


def _state_of(resource: Resource) -> str:
    return str(resource.get("properties", {}).get("provisioningState", "Succeeded"))


def _is_temporary(error: CloudError) -> bool:
    return any(f" {code}:" in str(error) for code in _NOT_YET)
