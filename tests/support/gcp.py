"""This is Compute Engine on loopback, keeping the rules that Google documents.

Those are request ids, operations that end in an error, paging, late visibility, the limits on names
and labels, defaults that leave things behind, and the shapes of errors.
"""

import hashlib
import json
import re
import uuid
from contextlib import contextmanager
from copy import deepcopy
from datetime import UTC, datetime
from ipaddress import ip_address, ip_network

from tests.support.cloud_stub import PAGE, Account, Refusal, now, route, serving, set_only
from tests.support.parts import missing

PROJECT, REGION = "lab-project", "europe-west2"
ZONES = [f"{REGION}-{letter}" for letter in "abc"]
_PROJECT = f"/compute/v1/projects/{PROJECT}"
_ZONE = rf"{_PROJECT}/zones/([\w-]+)"
_BY_NAME = "specificReservationRequired"
_RESERVED = "g2-standard-4"
_NAME = r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?"
_FIREWALLS = f"{_PROJECT}/global/firewalls"
NETWORK = f"https://www.googleapis.com{_PROJECT}/global/networks/burstlane-london"
# Every project's default network comes with this.
_DEFAULT_SSH = {"name": "default-allow-ssh", "network": NETWORK, "priority": 65534}
_DEFAULT_SSH |= {"allowed": [{"IPProtocol": "tcp", "ports": ["22"]}], "sourceRanges": ["0.0.0.0/0"]}
_ALWAYS_TO_INSERT = "instances.setMetadata instances.setLabels instances.setTags disks.create"


def log_in(folder, url):
    """Log in through the SDK's own chain, with credentials whose token service is at `url`."""
    login = {"type": "external_account_authorized_user", "token_url": f"{url}/token"}
    login |= {"audience": "tests", "refresh_token": "r", "client_id": "c", "client_secret": "s"}
    (folder / "google.json").write_text(json.dumps(login))
    variables = {"GOOGLE_APPLICATION_CREDENTIALS": str(folder / "google.json")}
    set_only(("GOOGLE_", "GCLOUD_", "CLOUDSDK_", "GCE_"), variables | {"NO_GCE_CHECK": "true"})


class Gcp(Account):
    """This is one Google Cloud project, whose calls a test can read and whose faults it can set."""

    PRICES = (
        "cloud,region,instance_type,on_demand_usd_h,spot_usd_h\n"
        "gcp,europe-west2,g2-standard-4,0.80,0.40\n"
        "gcp,europe-west2,a3-highgpu-1g,11,6\n"
        "gcp,europe-west2,n2-standard-4,0.25,0.05\n"
    )

    def reset(self):
        super().reset()
        self.instances, self.disks, self.operations = {}, {}, {}
        self.forgets_requests = False
        self.firewalls = {"default-allow-ssh": dict(_DEFAULT_SSH)}
        self.consoles = {}  # each node's serial log
        self.reaper = {"state": "ENABLED"}
        self.quotas = {"NVIDIA_L4_GPUS": 8, "PREEMPTIBLE_NVIDIA_L4_GPUS": 4, "CPUS": 100}
        self.sold = {zone: ["g2-standard-4", "n2-standard-4", "a3-highgpu-1g"] for zone in ZONES}
        self.sold[ZONES[2]] = ["n2-standard-4"]
        self.sells_t4s = {ZONES[1]}
        self._work = {}  # what each open operation has yet to do

    def pool_keys(self):
        return {"cloud": "gcp", "region": REGION, "gcp": {"project": PROJECT}}

    def cloud(self, installation="ours", **keys):
        from burstlane.clouds.gcp.cloud import GcpCloud

        return GcpCloud(self.pool, self.config(**keys), self.folder, installation)

    def instance(self, node):
        return next(instance for instance in self.instances.values() if _node(instance) == node)

    def billing(self):
        found = [("machine", _node(instance)) for instance in self.instances.values()]
        return sorted(found + [("disk", _node(disk)) for disk in self.disks.values()])

    def user_data(self, node):
        items = self.instance(node)["metadata"]["items"]
        return next(item["value"] for item in items if item["key"] == "startup-script")

    def reaches_ssh(self, node, source):
        """The matching rule with the lowest priority decides, and with none the answer is no."""
        tags = set(self.instance(node)["tags"]["items"])
        matching = [
            rule
            for rule in self.firewalls.values()
            if tags & set(rule.get("targetTags", tags))
            and any(
                ip_address(source) in ip_network(network)
                for network in rule.get("sourceRanges")
                or ([] if "sourceTags" in rule else ["0.0.0.0/0"])
            )
        ]
        return "allowed" in min(matching, key=lambda rule: rule.get("priority", 1000), default={})

    def reserve(self, name, nodes, *, used=0, ends_at=None, by_name=True):
        """Return the pool's `reservations`. One with an end is of calendar mode."""
        counts = {"count": nodes, "inUseCount": used}
        held = {"status": "READY", "specificReservationRequired": by_name}
        held["specificReservation"] = counts | {"instanceProperties": {"machineType": _RESERVED}}
        if ends_at:
            end = datetime.fromtimestamp(ends_at, UTC).isoformat()
            policy = {"placement": f"projects/{PROJECT}/regions/{REGION}/resourcePolicies/block"}
            held |= {"deploymentType": "DENSE", "deleteAtTime": end, "resourcePolicies": policy}
        self.reservations[name] = held
        return {_RESERVED: [name]}

    def is_prepaid(self, node):
        return "resourceStatus" in self.instance(node)

    def settle(self):
        with self._lock:
            for name in list(self._work):
                self._finish(name)

    def reclaim(self, node):
        instance = self.instance(node)
        instance["status"] = "TERMINATED"
        if instance["scheduling"].get("instanceTerminationAction") == "DELETE":
            self._destroy(instance)

    def power_off(self, node):
        self.instance(node).update(status="TERMINATED", lastStopTimestamp=now())

    def strand(self, node):
        self.instance(node)["disks"][0]["autoDelete"] = False
        self._destroy(self.instance(node))

    def admit(self, call):
        if call.path == "/token":
            return
        if self._denied or call.headers["Authorization"] != "Bearer good":
            raise Refusal(401, "authError", "Request had invalid authentication credentials.")
        if self._throttled:
            raise Refusal(403, "rateLimitExceeded", "Quota exceeded for quota metric 'Queries'")

    def error_body(self, refusal):
        errors = [{"domain": "global", "reason": refusal.code, "message": refusal.message}]
        return {"error": {"code": refusal.status, "message": refusal.message, "errors": errors}}

    @route("POST", "/token")
    def _token(self, call):
        return {"access_token": "good", "expires_in": 3600}

    @route("POST", f"{_ZONE}/instances", "compute.instances.create")
    def _insert(self, call, zone):
        body, request = call.body, call.query.get("requestId")
        call.permissions |= _to_insert(body)
        if request is not None and not uuid.UUID(request).int:
            raise Refusal(400, "invalid", "Invalid value for field 'requestId'")
        for operation in () if self.forgets_requests else self.operations.values():
            if request and operation.get("clientOperationId") == request:
                return operation
        self._check(zone, body)
        if body["name"] in self.instances:
            raise Refusal(409, "alreadyExists", f"The resource '{body['name']}' already exists")
        if len(self.instances) >= self._quota:
            return self._begin(request, _failure(403, "QUOTA_EXCEEDED", "Quota 'GPUS' exceeded."))
        where = {"zone": f"{self.url}{_PROJECT}/zones/{zone}", "creationTimestamp": now()}
        instance = self.instances[body["name"]] = (
            deepcopy(body) | where | {"status": "PROVISIONING"}
        )
        instance["labelFingerprint"] = _fingerprint(body["labels"])
        wanted = body["disks"][0]["initializeParams"]
        marks = {key: wanted[key] for key in ("labels", "description") if key in wanted}
        disk = {"name": wanted["diskName"], "users": [body["name"]], "status": "READY"}
        self.disks[disk["name"]] = disk | where | marks
        has_room = self._has_room(instance)

        def provision():
            if has_room:
                instance["status"] = "RUNNING"
                interface, number = instance["networkInterfaces"][0], len(self.operations) % 250 + 2
                interface["networkIP"] = f"10.160.0.{number}"
                for access in interface.get("accessConfigs", ()):
                    access["natIP"] = f"198.51.100.{number}"
                return None
            self._destroy(instance)  # It has shown for a moment.
            return _failure(503, "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS", "Not enough.")()

        return self._begin(request, provision)

    @route("GET", f"{_ZONE}/instances/([\\w-]+)", "compute.instances.get")
    def _get(self, call, zone, name):
        found = self._existing(self.instances, zone, name)
        if self._is_hidden(found):
            raise Refusal(404, "notFound", f"The resource '{name}' was not found")
        return found

    @route("DELETE", f"{_ZONE}/instances/([\\w-]+)", "compute.instances.delete")
    def _delete(self, call, zone, name):
        instance = self._existing(self.instances, zone, name)
        if instance["status"] == "PROVISIONING":
            raise Refusal(400, "resourceNotReady", f"The resource '{name}' is not ready")
        instance["status"] = "STOPPING"
        return self._begin(None, lambda: self._destroy(instance))

    @route("POST", f"{_ZONE}/instances/([\\w-]+)/setLabels", "compute.instances.setLabels")
    def _set_labels(self, call, zone, name):
        instance, labels = self._existing(self.instances, zone, name), call.body["labels"]
        if call.body.get("labelFingerprint") != instance["labelFingerprint"]:
            raise Refusal(412, "conditionNotMet", "Labels fingerprint either invalid or changed")
        _check_labels(labels)
        instance |= {"labels": labels, "labelFingerprint": _fingerprint(labels)}
        return self._begin(None, lambda: None)

    @route(
        "GET", f"{_ZONE}/instances/([\\w-]+)/serialPort", "compute.instances.getSerialPortOutput"
    )
    def _serial_port(self, call, zone, name):
        instance = self._existing(self.instances, zone, name)
        if instance["status"] != "RUNNING":
            raise Refusal(400, "resourceNotReady", f"The resource '{name}' is not ready")
        return {"contents": self.consoles.get(_node(instance), "")[int(call.query["start"]) :]}

    @route("GET", f"{_FIREWALLS}/([\\w-]+)", "compute.firewalls.get")
    def _firewall(self, call, name):
        if name not in self.firewalls:
            raise Refusal(404, "notFound", f"The resource '{name}' was not found")
        return self.firewalls[name]

    @route("POST", _FIREWALLS, "compute.firewalls.create", "compute.networks.updatePolicy")
    def _insert_firewall(self, call):
        rule = call.body
        if not re.fullmatch(_NAME, rule["name"]) or ("allowed" in rule) == ("denied" in rule):
            raise Refusal(400, "invalid", "Invalid value for field 'resource'")
        if rule["name"] in self.firewalls:
            raise Refusal(409, "alreadyExists", f"The resource '{rule['name']}' already exists")
        return self._begin(None, lambda: self.firewalls.update({rule["name"]: rule}))

    @route(
        "PUT",
        f"{_FIREWALLS}/([\\w-]+)",
        "compute.firewalls.update",
        "compute.networks.updatePolicy",
    )
    def _update_firewall(self, call, name):
        self._firewall(call, name)
        return self._begin(None, lambda: self.firewalls.update({name: call.body}))

    @route("DELETE", f"{_FIREWALLS}/([\\w-]+)", "compute.firewalls.delete")
    def _delete_firewall(self, call, name):
        self._firewall(call, name)
        return self._begin(None, lambda: self.firewalls.pop(name) and None)

    @route("POST", f"{_PROJECT}/global/operations/([\\w-]+)/wait", "compute.globalOperations.get")
    def _wait(self, call, name):
        return self._operation(call, None, name)

    @route("DELETE", f"{_ZONE}/disks/([\\w-]+)", "compute.disks.delete")
    def _delete_disk(self, call, zone, name):
        if self._existing(self.disks, zone, name)["users"]:
            raise Refusal(400, "resourceInUseByAnotherResource")
        return self._begin(None, lambda: self.disks.pop(name, None) and None)

    @route("GET", f"{_ZONE}/(instances|disks)")
    def _list(self, call, zone, kind):
        call.permissions.add(f"compute.{kind}.list")
        found = [
            resource for resource in getattr(self, kind).values() if resource["zone"].endswith(zone)
        ]
        return _page(call, [resource for resource in found if not self._is_hidden(resource)])

    @route("GET", f"{_ZONE}/machineTypes", "compute.machineTypes.list")
    def _machine_types(self, call, zone):
        return _page(call, [{"name": name} for name in self.sold[zone]])

    @route("GET", f"{_ZONE}/acceleratorTypes/nvidia-tesla-t4", "compute.acceleratorTypes.get")
    def _accelerator_type(self, call, zone):
        if zone not in self.sells_t4s:
            raise Refusal(404, "notFound")
        return {"name": "nvidia-tesla-t4"}

    @route("GET", f"{_ZONE}/reservations/([\\w-]+)", "compute.reservations.get")
    def _reservation(self, call, zone, name):
        if zone != ZONES[1] or name not in self.reservations:
            raise Refusal(404, "notFound")
        return self.reservations[name]

    @route("GET", f"{_ZONE}/operations", "compute.zoneOperations.list")
    def _operations(self, call, zone):
        return _page(call, list(self.operations.values()))

    @route("GET", f"{_ZONE}/operations/([\\w-]+)", "compute.zoneOperations.get")
    def _operation(self, call, zone, name):
        if name not in self.operations:
            raise Refusal(404, "notFound")
        if not self.late and name in self._work:
            self._finish(name)
        return self.operations[name]

    @route("GET", f"{_PROJECT}/regions/{REGION}", "compute.regions.get")
    def _region(self, call):
        quotas = [{"metric": name, "limit": limit} for name, limit in self.quotas.items()]
        return {"zones": [f"{self.url}{_PROJECT}/zones/{zone}" for zone in ZONES], "quotas": quotas}

    @route("GET", _PROJECT, "compute.projects.get")
    def _project(self, call):
        return {"quotas": [{"metric": "GPUS_ALL_REGIONS", "limit": 64}]}

    @route("GET", f"{_PROJECT}/regions/{REGION}/subnetworks/([\\w-]+)", "compute.subnetworks.get")
    def _subnet(self, call, name):
        if name != "burstlane-london":
            raise Refusal(404, "notFound", f"The resource '{name}' was not found")
        return {"name": name, "network": NETWORK, "privateIpGoogleAccess": True}

    @route("GET", "/compute/v1/projects/([\\w-]+)/global/images/(family/)?([\\w-]+)")
    def _image(self, call, project, family, name):
        if project == PROJECT:
            call.permissions.add(f"compute.images.{'getFromFamily' if family else 'get'}")
        return {"name": f"{name}-v1"}

    @route("GET", f"/v1/projects/{PROJECT}/locations/{REGION}/jobs/(.+)", "cloudscheduler.jobs.get")
    def _scheduled_job(self, call, name):
        if not self.reaper or name != "burstlane-reaper-london":
            raise Refusal(404, "notFound")
        return self.reaper

    def _check(self, zone, body):
        kind, scheduling = body["machineType"].rpartition("/")[2], body.get("scheduling", {})
        is_spot = scheduling.get("provisioningModel") == "SPOT"
        must_stop = is_spot or not kind.startswith("n2")
        interface = body["networkInterfaces"][0]
        problems = {
            f"Machine type with name '{kind}' does not exist in zone": kind not in self.sold[zone],
            "name": not re.fullmatch(_NAME, body["name"]),
            "tags": not all(re.fullmatch(_NAME, tag) for tag in body["tags"]["items"]),
            "description": len(body.get("description", "")) > 2048,
            "onHostMaintenance": must_stop and scheduling.get("onHostMaintenance") != "TERMINATE",
            "automaticRestart": is_spot and scheduling.get("automaticRestart", True),
            "instanceTerminationAction": (scheduling["provisioningModel"] == "STANDARD")
            == ("instanceTerminationAction" in scheduling),
            "No available resources in specified reservations": not self._fits_reservation(body),
            "guestAccelerators": "guestAccelerators" in body and zone not in self.sells_t4s,
            "reservationAffinity": is_spot and "reservationAffinity" in body,
            "nicType": kind.startswith("a3") and interface.get("nicType") != "GVNIC",
            "The referenced subnetwork cannot be found": "typo" in interface.get("subnetwork", ""),
        }
        for problem in (text for text, is_so in problems.items() if is_so):
            raise Refusal(400, "invalid", f"Invalid value for field: {problem}")
        _check_labels(body["labels"])
        _check_labels(body["disks"][0]["initializeParams"].get("labels", {}))

    def _has_room(self, instance):
        """A matching open reservation is used unasked, and if it is full the open market is."""
        names = instance.get("reservationAffinity", {}).get("values")
        is_spot = instance["scheduling"]["provisioningModel"] == "SPOT"
        open_ones = (
            key for key, reservation in self.reservations.items() if not reservation[_BY_NAME]
        )
        for name in names or (() if is_spot else open_ones):
            counts = self.reservations[name]["specificReservation"]
            if counts["inUseCount"] < counts["count"]:
                counts["inUseCount"] += 1
                consumed = {"reservationConsumptionInfo": {"consumedReservation": name}}
                instance["resourceStatus"] = consumed
                return True
        return not names and self.take_stock()

    def _fits_reservation(self, body):
        model = body["scheduling"]["provisioningModel"]
        for name in body.get("reservationAffinity", {}).get("values", ()):
            held = self.reservations[name]
            policies = list(held.get("resourcePolicies", {}).values())
            return (
                held[_BY_NAME]
                and (model == "RESERVATION_BOUND") == ("deploymentType" in held)
                and body.get("resourcePolicies", []) == policies
                and len(body["disks"]) == 1  # No local SSD was reserved.
            )
        return model != "RESERVATION_BOUND"

    def _begin(self, request, work):
        name = f"operation-{len(self.operations)}"
        self.operations[name] = {"name": name, "status": "RUNNING", "insertTime": now()}
        self.operations[name] |= {"clientOperationId": request} if request else {}
        self._work[name] = work
        return self.operations[name]

    def _finish(self, name):
        self.operations[name] |= {"status": "DONE"} | (self._work.pop(name)() or {})

    def _destroy(self, instance):
        self.instances.pop(instance["name"], None)
        for disk in [disk for disk in self.disks.values() if instance["name"] in disk["users"]]:
            disk["users"] = []
            if instance["disks"][0].get("autoDelete"):
                del self.disks[disk["name"]]

    def _is_hidden(self, resource):
        return self.late and resource["status"] == "PROVISIONING"

    def _existing(self, resources, zone, name):
        if name not in resources or not resources[name]["zone"].endswith(zone):
            raise Refusal(404, "notFound", f"The resource '{name}' was not found")
        return resources[name]


def _node(resource):
    return resource.get("labels", {}).get("burstlane-node", "")


def _failure(status, code, message):
    error = {"errors": [{"code": code, "message": message}]}
    return lambda: {"httpErrorStatusCode": status, "error": error}


def _fingerprint(labels):
    return hashlib.md5(json.dumps(labels, sort_keys=True).encode()).hexdigest()[:12]


def _check_labels(labels):
    pairs = (f"{key}={value}" for key, value in labels.items())
    if len(labels) > 64 or not all(
        re.fullmatch(r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}", pair) for pair in pairs
    ):
        raise Refusal(400, "invalid", "Invalid value for field 'resource.labels'")


def _to_insert(body):
    """Return the permissions that the API's reference lists for each field of an instance."""
    interface, disk = body["networkInterfaces"][0], body["disks"][0]["initializeParams"]
    depending = {
        "disks.setLabels": "labels" in disk,
        "images.useReadOnly": disk["sourceImage"].startswith("global/"),
        "subnetworks.use": "subnetwork" in interface,
        "subnetworks.useExternalIp": "accessConfigs" in interface,
        "instances.setServiceAccount": "serviceAccounts" in body,
        "resourcePolicies.use": "resourcePolicies" in body,
    }
    names = [*_ALWAYS_TO_INSERT.split(), *(name for name, is_so in depending.items() if is_so)]
    return {f"compute.{name}" for name in names}


def _page(call, items):
    if wanted := call.query.get("filter"):
        path, value = re.fullmatch(r'([\w.-]+) = "([^"]*)"', wanted).groups()
        first, _, key = path.partition(".")
        items = [
            item
            for item in items
            if (item.get(first, {}).get(key) if key else item.get(first)) == value
        ]
    if mask := call.headers["x-goog-fieldmask"]:
        fields = re.fullmatch(r"nextPageToken,items\((.*)\)", mask)[1].split(",")
        items = [{key: item[key] for key in fields if key in item} for item in items]
    start = int(call.query.get("pageToken") or 0)
    more = {"nextPageToken": str(start + PAGE)} if start + PAGE < len(items) else {}
    return ({"items": items[start : start + PAGE]} if items else {}) | more


@contextmanager
def harness(folder):
    try:
        import google.cloud.compute_v1  # noqa: F401
    except ImportError:
        missing("google-cloud-compute")
    with serving(Gcp(folder)) as gcp:
        log_in(folder, gcp.url)
        yield gcp
