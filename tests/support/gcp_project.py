"""This is the Google Cloud stand-in as `connect` meets it: a new project, whose APIs are off.

It keeps these documented rules: a new service account shows late, a policy is set only with its
etag and at version 3, a deleted role's id can't be used again, a new bucket has soft delete, and
nothing that is in use can be deleted.
"""

import re
from contextlib import contextmanager
from copy import deepcopy
from unittest import mock

from tests.support import gcp
from tests.support.cloud_stub import Refusal, route
from tests.support.gcp import PROJECT, REGION

USER = "person@example.com"
OWNERS = {"role": "roles/owner", "members": [f"user:{USER}"], "condition": {"expression": "true"}}
_COMPUTE, _PROJECT = f"/compute/v1/projects/{PROJECT}", f"/v1/projects/{PROJECT}"
_COLLECTIONS = {
    "network": f"{_COMPUTE}/global/networks",
    "subnet": f"{_COMPUTE}/regions/{REGION}/subnetworks",
    "bucket": "/storage/v1/b",
    "account": f"{_PROJECT}/serviceAccounts",
    "role": f"{_PROJECT}/roles",
    "workflow": f"{_PROJECT}/locations/{REGION}/workflows",
    "job": f"{_PROJECT}/locations/{REGION}/jobs",
}
_ANY = f"({'|'.join(_COLLECTIONS.values())})"
_APIS = {
    "/compute/": "compute",
    "/serviceAccounts": "iam",
    "/roles": "iam",
    "/workflows/": "workflows",
    "/jobs": "cloudscheduler",
}


class GcpProject(gcp.Gcp):
    """This project starts empty, and keeps what `connect` creates in it."""

    def reset(self):
        super().reset()
        self.made = {kind: {} for kind in _COLLECTIONS}
        self.apis, self.has_billing, self.lacks = {"storage"}, True, set()
        self.policies = {_PROJECT: {"etag": "0", "bindings": [OWNERS]}}
        self.objects, self.all_regions_quota = set(), 64
        self._used_role_ids, self._unknown_to_iam = set(), set()

    def turn_on_apis(self):
        self.apis |= set(_APIS.values())

    def created(self):
        found = self.made | {"rule": self.firewalls.keys() - {"default-allow-ssh"}}
        found["binding"] = [
            binding for binding in self.policies[_PROJECT]["bindings"] if binding != OWNERS
        ]
        return {kind: len(things) for kind, things in found.items() if things}

    def admit(self, call):
        super().admit(call)
        for api in (api for part, api in _APIS.items() if part in call.path):
            if api not in self.apis:
                said = f"{api} API has not been used in project 1 before or it is disabled."
                raise Refusal(403, "accessNotConfigured", said)

    @route("POST", "/tokeninfo")
    def _token_info(self, call):
        return {"email": USER}

    @route("GET", rf"{_PROJECT}/services/(\w+)\.googleapis\.com")
    def _service(self, call, api):
        return {"state": "ENABLED" if api in self.apis else "DISABLED"}

    @route("POST", f"{_PROJECT}/services:batchEnable")
    def _enable(self, call):
        if not self.has_billing:
            raise Refusal(400, "failedPrecondition", "Billing account for project is not found.")
        self._enabling = {name.partition(".")[0] for name in call.body["serviceIds"]}
        return {"name": "operations/enable"}

    @route("GET", "/v1/operations/enable")
    def _enabled(self, call):
        self.apis |= self._enabling
        return {"name": "operations/enable", "done": True}

    @route("POST", f"/v1beta1/projects/{PROJECT}/services/.+:generateServiceIdentity")
    def _service_agent(self, call):
        self.apis.add("workflows-agent")
        return {"name": "operations/finished.DONE_OPERATION", "done": True}

    @route("POST", f"{_PROJECT}:testIamPermissions")
    def _test_permissions(self, call):
        return {"permissions": sorted(set(call.body["permissions"]) - self.lacks)}

    @route("POST", "(.+):getIamPolicy")
    def _get_policy(self, call, path):
        asked = call.body["options"] if call.body else call.query
        assert {int(version) for version in asked.values()} == {3}
        return deepcopy(self.policies.setdefault(path, {"etag": "0"}))

    @route("POST", "(.+):setIamPolicy")
    def _set_policy(self, call, path):
        policy = call.body.get("policy", call.body)
        if policy.get("etag") != self.policies[path]["etag"]:
            raise Refusal(409, "aborted", "There were concurrent policy changes.")
        assert policy["version"] == 3
        for member in (member for one in policy["bindings"] for member in one["members"]):
            if (address := member.partition(":")[2]) in self._unknown_to_iam:
                self._unknown_to_iam.remove(address)
                raise Refusal(400, "invalid", f"Service account {address} does not exist.")
        self.policies[path] = policy | {"etag": policy["etag"] + "0"}
        return policy

    @route("GET", r"(/storage/v1/b/[\w-]+)/iam")
    def _get_bucket_policy(self, call, path):
        return self._get_policy(call, path)

    @route("PUT", r"(/storage/v1/b/[\w-]+)/iam")
    def _set_bucket_policy(self, call, path):
        return self._set_policy(call, path)

    @route("GET", r"/storage/v1/b/([\w-]+)/o")
    def _objects(self, call, bucket):
        self._read(call, _COLLECTIONS["bucket"], bucket)
        return gcp._page(call, [{"name": name, "generation": "1"} for name in sorted(self.objects)])

    @route("DELETE", r"/storage/v1/b/[\w-]+/o/(.+)")
    def _delete_object(self, call, name):
        self.objects.remove(name)

    @route("POST", _ANY)
    def _create(self, call, collection):
        kind, body = _kind(collection), call.body
        name = call.query.get("workflowId") or body.get("roleId") or body.get("name", "")
        name = name.rpartition("/")[2] or f"{body['accountId']}@{PROJECT}.iam.gserviceaccount.com"
        if name in self.made[kind]:
            raise Refusal(409, "alreadyExists")
        if kind == "account":
            assert re.fullmatch(r"[a-z][a-z0-9-]{4,28}[a-z0-9]", body["accountId"])
            self._unknown_to_iam.add(name)
        if kind == "role":
            assert name not in self._used_role_ids and re.fullmatch(r"[\w.]{3,64}", name)
            self._used_role_ids.add(name)
            body = body["role"] | {"name": f"projects/{PROJECT}/roles/{name}"}
        if kind == "workflow":
            assert "workflows-agent" in self.apis and body["serviceAccount"] in self.made["account"]
        defaults = {"bucket": {"softDeletePolicy": {"retentionDurationSeconds": "604800"}}}
        defaults["job"] = {"state": "ENABLED"}
        made = {name: defaults.get(kind, {}) | body}
        if kind in ("network", "subnet"):
            return self._begin(None, lambda: self.made[kind].update(made))
        self.made[kind] |= made
        return made[name]

    @route("GET", rf"{_ANY}/([\w.@-]+)")
    def _read(self, call, collection, name):
        if name not in self.made[_kind(collection)]:
            raise Refusal(404, "notFound")
        return self.made[_kind(collection)][name]

    @route("DELETE", rf"{_ANY}/([\w.@-]+)")
    def _remove(self, call, collection, name):
        kind, users = _kind(collection), [*self.firewalls.values(), *self.made["subnet"].values()]
        in_use = kind == "network" and any(user["network"].endswith(name) for user in users)
        if in_use or (kind == "bucket" and self.objects):
            raise Refusal(400, "resourceInUseByAnotherResource")
        del self.made[kind][name]
        return {}

    @route("GET", _COLLECTIONS["role"])
    def _roles(self, call):
        return {"roles": list(self.made["role"].values())}

    @route("GET", f"{_COMPUTE}/global/firewalls")
    def _rules(self, call):
        return gcp._page(call, list(self.firewalls.values()))

    @route("GET", rf"{_COMPUTE}/global/operations/([\w-]+)")
    def _global_operation(self, call, name):
        return self._operation(call, None, name)

    @route("GET", _COMPUTE)
    def _project(self, call):
        return {"quotas": [{"metric": "GPUS_ALL_REGIONS", "limit": self.all_regions_quota}]}

    _subnet = _scheduled_job = None  # A new project has neither.

    def _begin(self, request, work):
        operation = super()._begin(request, work)
        link = f"https://www.googleapis.com{_COMPUTE}/global/operations/{operation['name']}"
        return operation | {"kind": "compute#operation", "selfLink": link}


def _kind(collection):
    return next(kind for kind, path in _COLLECTIONS.items() if path == collection)


@contextmanager
def harness(folder):
    with mock.patch.object(gcp, "Gcp", GcpProject), gcp.harness(folder) as project:
        yield project
