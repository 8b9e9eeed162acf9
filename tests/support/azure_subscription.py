"""This is the Azure stand-in as `connect` meets it: a new subscription, with no provider
registered.

It keeps these documented rules: a PUT replaces, a new resource takes a while, a new principal shows
late, nothing that is in use can be deleted, and deleting a group deletes all in it.
"""

import base64
import json
import re
import time
from contextlib import contextmanager
from unittest import mock

from tests.support import azure
from tests.support.azure import SUBSCRIPTION
from tests.support.cloud_stub import Refusal, route

CALLER = "11111111-1111-1111-1111-111111111111"
_CLAIMS = base64.urlsafe_b64encode(json.dumps({"oid": CALLER}).encode()).decode().rstrip("=")
_SUBSCRIPTION = f"/subscriptions/{SUBSCRIPTION}"
_GROUP = rf"{_SUBSCRIPTION}/resourceGroups/[\w-]+"
_KINDS = "networkSecurityGroups|virtualNetworks|storageAccounts|workflows|role[AD]\\w+"
_RESOURCE = rf"({_GROUP}(?:(?:/.+)?/(?:{_KINDS}|containers|securityRules|vaults)/[\w-]+)?)"
_VERSIONS = {"Authorization": "2022-04-01", "Storage": "2023-05-01", "Logic": "2019-05-01"}


class AzureSubscription(azure.Azure):
    """This subscription starts empty, and keeps what `connect` creates in it."""

    def reset(self):
        super().reset()
        self.made, self.providers = {}, {}
        self.role = {"actions": ["*"], "notActions": []}
        self._new_principals = set()

    def register_providers(self):
        names = ("Compute", "Network", "Storage", "Logic", "Authorization")
        self.providers = {f"Microsoft.{name}": "Registered" for name in names}

    def created(self):
        return sorted(path.split("/")[-2] for path in self.made)

    def one(self, kind):
        (found,) = (made for path, made in self.made.items() if path.split("/")[-2] == kind)
        return found

    def admit(self, call):
        if call.path == "/token":
            return
        if call.headers["Authorization"] != f"Bearer header.{_CLAIMS}.signature":
            raise Refusal(401, "InvalidAuthenticationToken")
        group = re.match(rf"({_GROUP})/", call.path)
        if group and group[1] not in self.made:
            raise Refusal(404, "ResourceGroupNotFound")
        if inside := re.fullmatch(r".*/providers/Microsoft\.(\w+)/(?!register).+", call.path):
            version = call.query["api-version"]
            assert _VERSIONS.get(inside[1], version) == version
            is_open = self.providers.get(f"Microsoft.{inside[1]}") == "Registered"
            if call.method == "PUT" and inside[1] != "Authorization" and not is_open:
                raise Refusal(409, "MissingSubscriptionRegistration")

    @route("POST", "/token")
    def _token(self, call):
        token = f"header.{_CLAIMS}.signature"
        return {"access_token": token, "expires_on": int(time.time()) + 86400, "resource": "arm"}

    @route("GET", rf"{_SUBSCRIPTION}/providers/(Microsoft\.\w+)")
    def _provider(self, call, name):
        state = self.providers.get(name, "NotRegistered")
        if state == "Registering":
            self.providers[name] = "Registered"
        return {"registrationState": state}

    @route("POST", rf"{_SUBSCRIPTION}/providers/(Microsoft\.\w+)/register")
    def _register(self, call, name):
        self.providers[name] = "Registering"

    @route("GET", ".*/providers/Microsoft.Authorization/permissions")
    def _permissions(self, call):
        return {"value": [self.role]}

    @route("PUT", _RESOURCE)
    def _write(self, call, path):
        made = call.body | {"id": path, "name": path.rpartition("/")[2]}
        properties = made.setdefault("properties", {})
        if "/roleAssignments/" in path:
            if properties["principalId"] in self._new_principals:
                self._new_principals.clear()
                raise Refusal(400, "PrincipalNotFound")
            properties["scope"] = path.rpartition("/providers/")[0]
        elif "location" in made:
            properties["provisioningState"] = "Creating"
        if "identity" in made:
            made["identity"]["principalId"] = "the-reaper"
            self._new_principals.add("the-reaper")
        self.made[path] = made
        return made

    @route("GET", _RESOURCE)
    def _read(self, call, path):
        if path not in self.made:
            raise Refusal(404, "ResourceNotFound")
        answer = json.loads(json.dumps(self.made[path]))
        self.made[path]["properties"]["provisioningState"] = "Succeeded"
        if "/networkSecurityGroups/" in path:
            answer["properties"]["securityRules"] = self._inside(path)
        return answer

    @route("DELETE", _RESOURCE)
    def _remove(self, call, path):
        others = json.dumps([made for key, made in self.made.items() if not key.startswith(path)])
        if f'/{"/".join(path.split("/")[-2:])}"' in others and "/providers/" in path:
            raise Refusal(400, "InUse")
        self.made = {key: made for key, made in self.made.items() if not key.startswith(path)}

    @route("GET", rf"({_GROUP}/providers/Microsoft.Network/virtualNetworks/.+)/subnets/nodes")
    def _subnet(self, call, network):
        return self._read(call, network)["properties"]["subnets"][0]

    @route("GET", "(.+/roleAssignments)")
    def _assignments(self, call, path):
        return self._page(call, self._inside(path))

    @route("GET", f"({_GROUP})/resources")
    def _resources(self, call, group):
        return self._page(call, [made for made in self._inside(group) if "location" in made])

    @route("GET", rf"{_GROUP}/providers/({'|'.join(azure._KINDS)})")
    def _list(self, call, kind):
        return {"value": list(self.resources[kind].values())}

    def _inside(self, path):
        return [made for key, made in self.made.items() if key.startswith(f"{path}/")]


@contextmanager
def harness(folder):
    with mock.patch.object(azure, "Azure", AzureSubscription), azure.harness(folder) as account:
        yield account
