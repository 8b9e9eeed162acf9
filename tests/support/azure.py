"""This is Azure Resource Manager on loopback, keeping the rules that Microsoft documents.

Those are puts that update, long operations, machines that stay after failing, parts that stay
unless told otherwise, reserved interfaces, paging, late visibility and the shapes of errors.
"""

import base64
import re
import ssl
import time
from contextlib import contextmanager
from ipaddress import ip_address, ip_network
from urllib.parse import urlencode

import trustme
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from tests.support.cloud_stub import PAGE, Account, Refusal, now, route, serving, set_only
from tests.support.parts import missing

SUBSCRIPTION, GROUP, REGION = "00000000-0000-0000-0000-000000000001", "burstlane-london", "uksouth"
_SUBSCRIPTION = f"/subscriptions/{SUBSCRIPTION}/providers"
_GROUP = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers"
_VM, _DISK = "Microsoft.Compute/virtualMachines", "Microsoft.Compute/disks"
_NIC, _IP = "Microsoft.Network/networkInterfaces", "Microsoft.Network/publicIPAddresses"
_KINDS = {_VM: "machine", _DISK: "disk", _NIC: "interface", _IP: "address"}
_ANY = f"{_GROUP}/({'|'.join(_KINDS)})"
_SUBNETS = "Microsoft.Network/virtualNetworks/subnets"
_FIREWALLS = "Microsoft.Network/networkSecurityGroups"
_FIREWALL = f"{_GROUP}/{_FIREWALLS}/{GROUP}"
_RESERVATIONS = "Microsoft.Compute/capacityReservationGroups"
_IDENTITIES = "Microsoft.ManagedIdentity/userAssignedIdentities"
_LOCATION = f"{_SUBSCRIPTION}/Microsoft.Compute/locations/{REGION}"


class Azure(Account):
    """This is one Azure resource group, whose calls a test can read and whose faults it can set."""

    PRICES = (
        "cloud,region,instance_type,on_demand_usd_h,spot_usd_h\n"
        "azure,uksouth,Standard_NC4as_T4_v3,0.60,0.20\n"
        "azure,uksouth,Standard_NV36ads_A10_v5,4,1\n"
        "azure,uksouth,Standard_D4s_v5,0.22,0.04\n"
    )

    def reset(self):
        super().reset()
        self.resources = {kind: {} for kind in _KINDS}
        self.operations, self._work, self._power = {}, {}, {}
        self.reserves_interfaces = False  # after a refused machine, until `settle`
        self._reserved = set()
        self.reaper = {"properties": {"state": "Enabled"}}
        self.zones = ["1", "2", "3"]
        self.rules = {}  # of the subnet's security group, by name
        self.consoles = {}  # each node's serial log
        self.cores = {"cores": 100, "lowPriorityCores": 16, "T4Family": 24}

    def pool_keys(self):
        keys = {"cloud": "azure", "region": REGION}
        return keys | {"azure": {"subscription": SUBSCRIPTION}}

    def cloud(self, installation="ours", **keys):
        from burstlane.clouds.azure.cloud import AzureCloud

        return AzureCloud(self.pool, self.config(**keys), self.folder, installation)

    def part(self, node, kind="machine"):
        (found,) = (self.resources[key] for key, name in _KINDS.items() if name == kind)
        return next(resource for resource in found.values() if _node(resource) == node)

    def billing(self):
        everything = (
            (kind, resource) for kind in _KINDS for resource in self.resources[kind].values()
        )
        return sorted((_KINDS[kind], _node(resource)) for kind, resource in everything)

    def user_data(self, node):
        return base64.b64decode(self.part(node)["properties"]["osProfile"]["customData"]).decode()

    def reaches_ssh(self, node, source):
        """The matching rule with the lowest priority decides, and with none the answer is no."""
        matching = [
            rule
            for rule in self.rules.values()
            if rule["destinationPortRange"] == "22"
            and any(ip_address(source) in ip_network(net) for net in rule["sourceAddressPrefixes"])
        ]
        return min(matching, key=lambda rule: rule["priority"], default={}).get("access") == "Allow"

    def reserve(self, name, nodes, *, used=0, ends_at=None):
        """Return the pool's `reservations`. One with an end is a block."""
        properties = {"provisioningState": "Succeeded"}
        properties["virtualMachinesAssociated"] = [{"id": f"/theirs/{n}"} for n in range(used)]
        if ends_at:
            properties["scheduleProfile"] = {"end": time.strftime("%F", time.gmtime(ends_at))}
        sku = {"name": "Standard_NC4as_T4_v3", "capacity": nodes}
        self.reservations[name] = {"sku": sku, "zones": ["2"], "properties": properties}
        return {sku["name"]: [name]}

    def is_prepaid(self, node):
        return any(
            {"id": self.part(node)["id"]}
            in held["properties"]["virtualMachinesAssociated"][: held["sku"]["capacity"]]
            for held in self.reservations.values()
        )

    def settle(self):
        with self._lock:
            self._reserved.clear()
            for name in list(self._work):
                self._finish(name)

    def reclaim(self, node):
        machine = self.part(node)
        self._power[machine["name"]] = ["PowerState/deallocated"]
        if machine["properties"].get("evictionPolicy") == "Delete":
            self._destroy(_VM, machine["name"])

    def power_off(self, node):
        self._power[self.part(node)["name"]] = ["PowerState/stopped"]

    def strand(self, node):
        properties = self.part(node)["properties"]
        properties["storageProfile"]["osDisk"]["deleteOption"] = "Detach"
        properties["networkProfile"]["networkInterfaces"][0]["properties"] = {}
        self._destroy(_VM, self.part(node)["name"])

    def admit(self, call):
        if call.path == "/token" or call.path.startswith("/serial/"):
            return
        if self._denied or call.headers["Authorization"] != "Bearer good":
            raise Refusal(401, "InvalidAuthenticationToken", "The access token is invalid.")
        if self._throttled:
            call.reply_headers["Retry-After"] = 17
            raise Refusal(429, "OperationNotAllowed", "Too many requests have been received.")
        if "api-version" not in call.query:
            raise Refusal(400, "MissingApiVersionParameter")
        if "/resourceGroups/" in call.path and f"/{GROUP}/" not in call.path:
            raise Refusal(404, "ResourceGroupNotFound", "The resource group could not be found.")

    @route("POST", "/token")
    def _token(self, call):
        return {"access_token": "good", "expires_on": int(time.time()) + 86400, "resource": "arm"}

    @route("PUT", f"{_ANY}/([\\w-]+)")
    def _put(self, call, kind, name):
        call.permissions.add(f"{kind}/write")
        body, before = call.body, self.resources[kind].get(name)
        if len(body["tags"]) > 50 or any(len(value) > 256 for value in body["tags"].values()):
            raise Refusal(400, "InvalidTag")
        if body["location"] != REGION or not set(body.get("zones", ())) <= set(self.zones):
            raise Refusal(400, "LocationNotSupportAvailabilityZones")
        if before and call.headers["If-None-Match"] == "*":
            raise Refusal(412, "PreconditionFailed")
        if before and before["properties"]["provisioningState"] == "Deleting":
            raise Refusal(409, "AnotherOperationInProgress")
        if before:  # An update, whatever was meant.
            before["tags"] = body["tags"]
            return before
        resource = body | {"id": f"{_GROUP}/{kind}/{name}", "name": name}
        work = {_VM: self._new_machine, _NIC: self._new_interface, _IP: self._new_address}[kind]
        finish = work(call, resource)
        resource["properties"] |= {"provisioningState": "Creating", "timeCreated": now()}
        self.resources[kind][name], call.status = resource, 201

        def provision():
            error = finish()
            resource["properties"]["provisioningState"] = "Failed" if error else "Succeeded"
            return error

        self._begin(call, provision, slow=kind == _VM)
        return resource

    def _new_address(self, call, address):
        address["properties"]["ipAddress"] = f"198.51.100.{len(self.operations) % 250 + 2}"
        return lambda: None

    def _new_interface(self, call, interface):
        address = interface["properties"]["ipConfigurations"][0]["properties"]
        address["privateIPAddress"] = f"10.192.0.{len(self.operations) % 250 + 4}"
        call.permissions.add(f"{_SUBNETS}/join/action")
        if not address["subnet"]["id"].endswith(f"/{GROUP}/subnets/nodes"):
            raise Refusal(400, "InvalidResourceReference", "The subnet was not found.")
        if public := address.get("publicIPAddress"):
            call.permissions.add(f"{_IP}/join/action")
            self._named(_IP, public)["properties"]["ipConfiguration"] = {"id": interface["id"]}
        return lambda: None

    def _new_machine(self, call, machine):
        name, properties = machine["name"], machine["properties"]
        call.permissions |= _to_create(machine)
        interface = self._named(_NIC, properties["networkProfile"]["networkInterfaces"][0])
        system, is_spot = properties["osProfile"], properties.get("priority") == "Spot"
        load_ssh_public_key(
            system["linuxConfiguration"]["ssh"]["publicKeys"][0]["keyData"].encode()
        )
        if len(name) > 64 or len(system["customData"]) > 87380:
            raise Refusal(400, "InvalidParameter")
        if ("evictionPolicy" if not is_spot else "capacityReservation") in properties:
            raise Refusal(400, "InvalidParameter")
        if len(self.resources[_VM]) >= self._quota:
            self._reserved |= {interface["name"]} if self.reserves_interfaces else set()
            cores = "LowPriorityCores" if is_spot else "T4Family Cores"
            said = f"Operation could not be completed as it results in exceeding {cores} quota."
            raise Refusal(409, "OperationNotAllowed", said)
        interface["properties"]["virtualMachine"] = {"id": machine["id"]}
        disk = {"name": properties["storageProfile"]["osDisk"]["name"], "managedBy": machine["id"]}
        state = {"properties": {"provisioningState": "Succeeded"}, "tags": dict(machine["tags"])}
        self.resources[_DISK][disk["name"]] = disk | state
        is_reserved = False
        if reserved := properties.get("capacityReservation"):
            # One beyond the reserved number is made like any other, and billed.
            held = self.reservations[reserved["capacityReservationGroup"]["id"].rpartition("/")[2]]
            users = held["properties"]["virtualMachinesAssociated"]
            users.append({"id": machine["id"]})
            is_reserved = len(users) <= held["sku"]["capacity"]
        has_room = is_reserved or self.take_stock()

        def allocate():
            code = "ZonalAllocationFailed"
            self._power[name] = [
                "PowerState/running" if has_room else f"ProvisioningState/failed/{code}"
            ]
            return None if has_room else {"code": code, "message": "Allocation failed."}

        return allocate

    @route("GET", f"{_ANY}/([\\w-]+)")
    def _get(self, call, kind, name):
        call.permissions.add(f"{kind}/read")
        found = self.resources[kind].get(name)
        if not found or self._is_hidden(found):
            raise Refusal(404, "ResourceNotFound")
        view = self._view(name) if call.query.get("$expand") == "instanceView" else {}
        return found | {"properties": found["properties"] | view}

    @route("GET", _ANY)
    def _list(self, call, kind):
        call.permissions.add(f"{kind}/read")
        return self._page(
            call,
            [
                resource
                for resource in self.resources[kind].values()
                if not self._is_hidden(resource)
            ],
        )

    @route("GET", f"{_SUBSCRIPTION}/{_VM}", f"{_VM}/read")
    def _list_states(self, call):
        assert call.query["statusOnly"] == "true"
        machines = self.resources[_VM].items()  # Azure shouts the group's name here.
        views = (
            (machine["id"].replace(GROUP, GROUP.upper()), self._view(name))
            for name, machine in machines
        )
        return self._page(call, [{"id": key, "properties": view} for key, view in views])

    @route("DELETE", f"{_ANY}/([\\w-]+)")
    def _delete(self, call, kind, name):
        call.permissions.add(f"{kind}/delete")
        found, call.status = self.resources[kind].get(name), 204
        if not found:
            return
        if kind == _NIC and name in self._reserved:
            raise Refusal(400, "NicReservedForAnotherVm")
        if found.get("managedBy") or {"virtualMachine", "ipConfiguration"} & set(
            found["properties"]
        ):
            raise Refusal(400, {_NIC: "NicInUse", _IP: "PublicIPAddressInUse"}.get(kind, "InUse"))
        found["properties"]["provisioningState"], call.status = "Deleting", 202
        self._begin(call, lambda: self._destroy(kind, name), slow=kind == _VM)

    @route("PATCH", f"{_GROUP}/{_VM}/([\\w-]+)/providers/Microsoft.Resources/tags/default")
    def _tag(self, call, name):
        call.permissions.add("Microsoft.Resources/tags/write")
        if name not in self.resources[_VM]:
            raise Refusal(404, "ResourceNotFound")
        machine = self.resources[_VM][name]
        kept = machine["tags"] if call.body["operation"] == "Merge" else {}
        machine["tags"] = kept | call.body["properties"]["tags"]
        return {"properties": {"tags": machine["tags"]}}

    @route("GET", f"{_LOCATION}/operations/(\\d+)")
    def _operation(self, call, name):
        if name not in self.operations:
            raise Refusal(404, "NotFound")
        if name in self._work and not (self.late and self._work[name][1]):
            self._finish(name)
        return self.operations[name]

    @route("GET", f"{_SUBSCRIPTION}/Microsoft.Compute/skus", "Microsoft.Compute/skus/read")
    def _skus(self, call):
        assert call.query["$filter"] == f"location eq '{REGION}'"
        closed = [{"type": "Zone", "restrictionInfo": {"zones": ["3"]}}]
        sku = {"resourceType": "virtualMachines", "locationInfo": [{"zones": self.zones}]}
        sku["capabilities"] = [{"name": "AcceleratedNetworkingEnabled", "value": "True"}]
        return self._page(
            call,
            [
                {"resourceType": "disks", "name": "Premium_LRS"},
                sku
                | {"name": "Standard_NC4as_T4_v3", "family": "T4Family", "restrictions": closed},
                sku | {"name": "Standard_NV36ads_A10_v5", "family": "A10Family"},
                sku | {"name": "Standard_D4s_v5", "family": "DFamily"},
            ],
        )

    @route("GET", f"{_LOCATION}/usages", "Microsoft.Compute/locations/usages/read")
    def _usages(self, call):
        return self._page(
            call, [{"name": {"value": k}, "limit": limit} for k, limit in self.cores.items()]
        )

    @route("GET", f"{_LOCATION}/publishers/.*/versions")
    def _image_versions(self, call):
        path = "locations/publishers/artifacttypes/offers/skus/versions"
        call.permissions.add(f"Microsoft.Compute/{path}/read")
        return [] if "typo" in call.path else [{"name": "1.0.0"}]

    @route("GET", f"{_GROUP}/Microsoft.Network/virtualNetworks/{GROUP}/subnets/(.+)")
    def _subnet(self, call, name):
        call.permissions.add(f"{_SUBNETS}/read")
        if name != "nodes":
            raise Refusal(404, "NotFound", f"The subnet {name} was not found.")
        return {"name": name, "properties": {"networkSecurityGroup": {"id": _FIREWALL}}}

    @route("GET", f"{_GROUP}/{_RESERVATIONS}/([\\w-]+)/capacityReservations")
    def _reservations(self, call, group):
        call.permissions.add(f"{_RESERVATIONS}/capacityReservations/read")
        if group not in self.reservations:
            raise Refusal(404, "ResourceNotFound")
        return {"value": [self.reservations[group]]}

    @route("GET", _FIREWALL, f"{_FIREWALLS}/read")
    def _firewall(self, call):
        rules = [{"name": name, "properties": rule} for name, rule in self.rules.items()]
        return {"id": _FIREWALL, "properties": {"securityRules": rules}}

    @route("PUT", f"{_FIREWALL}/securityRules/([\\w-]+)", f"{_FIREWALLS}/securityRules/write")
    def _put_rule(self, call, name):
        rule = call.body["properties"]
        if rule["priority"] in (one["priority"] for key, one in self.rules.items() if key != name):
            raise Refusal(400, "SecurityRuleConflict")
        if not rule["sourceAddressPrefixes"]:
            raise Refusal(400, "SecurityRuleParametersMissing")
        self._begin(call, lambda: self.rules.update({name: rule}), slow=False)
        return call.body

    @route("DELETE", f"{_FIREWALL}/securityRules/([\\w-]+)", f"{_FIREWALLS}/securityRules/delete")
    def _delete_rule(self, call, name):
        call.status = 202
        self._begin(call, lambda: self.rules.pop(name, None) and None, slow=False)

    @route("POST", f"{_GROUP}/{_VM}/([\\w-]+)/retrieveBootDiagnosticsData")
    def _boot_diagnostics(self, call, name):
        call.permissions.add(f"{_VM}/retrieveBootDiagnosticsData/action")
        if not (machine := self.resources[_VM].get(name)):
            raise Refusal(404, "ResourceNotFound")
        if "diagnosticsProfile" not in machine["properties"]:
            raise Refusal(409, "OperationNotAllowed", "Boot diagnostics is not enabled.")
        return {"serialConsoleLogBlobUri": f"{self.url}/serial/{_node(machine)}?sig=signed"}

    @route("GET", "/serial/(.+)")
    def _serial_log(self, call, node):
        assert "Authorization" not in call.headers
        call.reply_headers["Content-Type"] = "text/plain"
        return self.consoles.get(node, "") + "\0" * 512

    @route("GET", f"{_GROUP}/{_IDENTITIES}/(.+)", f"{_IDENTITIES}/read")
    def _identity(self, call, name):
        return {"name": name}

    @route("GET", f"{_GROUP}/Microsoft.Logic/workflows/(.+)", "Microsoft.Logic/workflows/read")
    def _logic_app(self, call, name):
        if not self.reaper or not name.startswith("burstlane-reaper-"):
            raise Refusal(404, "ResourceNotFound")
        return self.reaper

    def _begin(self, call, work, *, slow):
        name = str(len(self.operations))
        self.operations[name], self._work[name] = {"status": "InProgress"}, (work, slow)
        link = f"{self.url}{_LOCATION}/operations/{name}?api-version=2024-07-01"
        call.reply_headers["Azure-AsyncOperation"] = link

    def _finish(self, name):
        error = self._work.pop(name)[0]()
        self.operations[name] = (
            {"status": "Failed", "error": error} if error else {"status": "Succeeded"}
        )

    def _destroy(self, kind, name):
        """Only a machine's deletion heeds `deleteOption`."""
        gone = self.resources[kind].pop(name, None)
        if gone and kind == _NIC:
            for address in self.resources[_IP].values():
                if address["properties"].get("ipConfiguration") == {"id": gone["id"]}:
                    del address["properties"]["ipConfiguration"]
        if not gone or kind != _VM:
            return
        disk = gone["properties"]["storageProfile"]["osDisk"]
        del self.resources[_DISK][disk["name"]]["managedBy"]
        if disk.get("deleteOption") == "Delete":
            del self.resources[_DISK][disk["name"]]
        link = gone["properties"]["networkProfile"]["networkInterfaces"][0]
        interface = self._named(_NIC, link)
        del interface["properties"]["virtualMachine"]
        public = interface["properties"]["ipConfigurations"][0]["properties"].get("publicIPAddress")
        if _dies_with_it(link):
            self._destroy(_NIC, interface["name"])
            if public and _dies_with_it(public):
                self._destroy(_IP, public["id"].rpartition("/")[2])

    def _named(self, kind, link):
        found = self.resources[kind].get(link["id"].rpartition("/")[2])
        if not found or found["id"] != link["id"]:
            raise Refusal(400, "InvalidResourceReference")
        return found

    def _view(self, name):
        return {
            "instanceView": {"statuses": [{"code": code} for code in self._power.get(name, ())]}
        }

    def _is_hidden(self, resource):
        return self.late and resource["properties"]["provisioningState"] == "Creating"

    def _page(self, call, items):
        start = int(call.query.get("skip", 0))
        query = urlencode(call.query | {"skip": start + PAGE})
        more = {"nextLink": f"{self.url}{call.path}?{query}"} if start + PAGE < len(items) else {}
        return {"value": items[start : start + PAGE]} | more


def _node(resource):
    return resource.get("tags", {}).get("burstlane-node", "")


def _dies_with_it(link):
    return link.get("properties", {}).get("deleteOption") == "Delete"


def _to_create(machine):
    """Return what Azure asks for on each resource that a machine names."""
    properties, storage = machine["properties"], machine["properties"]["storageProfile"]
    depending = {
        f"{_IDENTITIES}/assign/action": "identity" in machine,
        "Microsoft.Compute/diskEncryptionSets/read": "diskEncryptionSet" in str(storage),
        "Microsoft.Compute/images/read": re.search("Compute/images/", str(storage)),
        "Microsoft.Compute/capacityReservationGroups/deploy/action": (
            "capacityReservation" in properties
        ),
        "Microsoft.Compute/proximityPlacementGroups/write": "proximityPlacementGroup" in properties,
    }
    return {f"{_NIC}/join/action", *(name for name, is_so in depending.items() if is_so)}


@contextmanager
def harness(folder):
    try:
        import azure.mgmt.compute  # noqa: F401
    except ImportError:
        missing("the Azure SDK")
    account = Azure(folder)
    # The SDK sends a token only over TLS.
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    with serving(account, tls):
        login = {"AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential"}
        login["MSI_ENDPOINT"] = f"{account.url}/token"
        login["REQUESTS_CA_BUNDLE"] = str(folder / "ca.pem")
        set_only(("AZURE_", "MSI_", "IDENTITY_", "IMDS_"), login)
        yield account
