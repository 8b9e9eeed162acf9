"""This module creates the reaper's workflow, its schedule, and an account that may delete only
nodes.
"""

import base64
import json
import secrets
from importlib.resources import files

from burstlane.clouds.connector import Keys
from burstlane.clouds.gcp.connect.project import Project, Resource
from burstlane.clouds.gcp.reaper_rights import REAPER_ROLES, only_our_machines
from burstlane.clouds.resource_names import reaper_name

# Workflows are billed by the step, so each minute would cost about 9 USD a month. A healthy
# node powers itself off at its lease's end, and then only its disk is billed.
_SCHEDULE = "*/5 * * * *"


class GcpReaper:
    """This is the scheduled workflow that deletes nodes whose lease has ended."""

    cost = "about 2 USD a month"
    holds_data = False
    rights = (
        *("iam.serviceAccounts.create", "iam.serviceAccounts.actAs", "iam.roles.create"),
        *("resourcemanager.projects.setIamPolicy", "workflows.workflows.create"),
        "cloudscheduler.jobs.create",
    )

    def __init__(self, project: Project, pool_name: str) -> None:
        self._project, self._name = project, reaper_name(pool_name, project.mark)
        self.description = (
            f"a workflow, {self._name}, with its schedule and service account: "
            "every five minutes it deletes hung nodes"
        )

    def exists(self) -> bool:
        """Return whether it is whole. The schedule is the last thing that is created."""
        return self._project.find("cloudscheduler", f"v1/{self._named('jobs')}") is not None

    def create(self) -> Keys:
        if self.exists():
            return {}
        project, account = self._project, self._project.service_account("reaper")
        project.create_service_account(account)
        project.grant("cloudresourcemanager", f"v1/projects/{project.id}", self._bindings(account))
        # A new project has no service agent for Workflows until one is asked for.
        services = f"v1beta1/projects/{project.id}/services"
        project.create(
            "serviceusage", f"{services}/workflows.googleapis.com:generateServiceIdentity", {}
        )
        source = files("burstlane.clouds.gcp").joinpath("files/reaper.yaml").read_text()
        workflow = {"sourceContents": source, "serviceAccount": account}
        place = f"v1/projects/{project.id}/locations/{project.region}"
        project.create("workflows", f"{place}/workflows?workflowId={self._name}", workflow)
        project.create("cloudscheduler", f"{place}/jobs", self._job(account))
        return {}

    def remove(self) -> None:
        project, account = self._project, self._project.service_account("reaper")
        project.delete("cloudscheduler", f"v1/{self._named('jobs')}")
        project.delete("workflows", f"v1/{self._named('workflows')}")
        if not project.has_service_account(account):  # It is made first, and removed last.
            return

        def without_it(bindings: list[Resource]) -> list[Resource]:
            edited = (
                one | {"members": [m for m in one["members"] if m != f"serviceAccount:{account}"]}
                for one in bindings
            )
            return [one for one in edited if one["members"]]

        project.edit_policy("cloudresourcemanager", f"v1/projects/{project.id}", without_it)
        for role in self._roles():
            project.delete("iam", f"v1/{role}")
        project.delete("iam", project.service_account_path(account))

    def _bindings(self, account: str) -> list[Resource]:
        project, members = self._project, [f"serviceAccount:{account}"]
        condition = {
            "title": f"burstlane's machines in {project.region}",
            "expression": only_our_machines(project.id, project.region),
        }
        return [
            {"role": self._role("delete"), "members": members, "condition": condition},
            {"role": self._role("list"), "members": members},
            {"role": "roles/workflows.invoker", "members": members},
        ]

    def _role(self, purpose: str) -> str:
        project, stem = self._project, f"burstlane_{self._project.mark}_{purpose}_"
        if made := next((role for role in self._roles() if stem in role), None):
            return made
        # Google does not let a deleted role's id be used again for weeks.
        role_id = stem + secrets.token_hex(2)
        role = {
            "title": f"burstlane reaper: {purpose}",
            "includedPermissions": REAPER_ROLES[purpose],
        }
        project.create("iam", f"v1/projects/{project.id}/roles", {"roleId": role_id, "role": role})
        return f"projects/{project.id}/roles/{role_id}"

    def _roles(self) -> list[str]:
        roles = self._project.each("iam", f"v1/projects/{self._project.id}/roles", "roles")
        return [
            role["name"] for role in roles if f"/burstlane_{self._project.mark}_" in role["name"]
        ]

    def _job(self, account: str) -> Resource:
        """Return the scheduler job that runs the workflow over the region's zones."""
        project = self._project
        region = project.call(
            "GET", "compute", f"compute/v1/projects/{project.id}/regions/{project.region}"
        )
        zones = [url.rpartition("/")[2] for url in region["zones"]]
        execution = {"argument": json.dumps({"project": project.id, "zones": zones})}
        target = {
            "uri": f"https://workflowexecutions.googleapis.com/v1/{self._named('workflows')}/executions",
            "httpMethod": "POST",
            "headers": {"Content-Type": "application/json"},
            "body": base64.b64encode(json.dumps(execution).encode()).decode(),
            "oauthToken": {"serviceAccountEmail": account},
        }
        return {"name": self._named("jobs"), "schedule": _SCHEDULE, "httpTarget": target}

    def _named(self, collection: str) -> str:
        project = self._project
        return f"projects/{project.id}/locations/{project.region}/{collection}/{self._name}"
