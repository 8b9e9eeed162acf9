"""This module puts Google Cloud behind the Connector Protocol."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from burstlane.clouds.cloud import CloudError, Finding
from burstlane.clouds.connector import CloudResource, Keys, Login
from burstlane.clouds.gcp.cloud import GcpCloud
from burstlane.clouds.gcp.connect.bucket import GcpBucket
from burstlane.clouds.gcp.connect.network import GcpNetwork
from burstlane.clouds.gcp.connect.project import ASK_FOR_RIGHTS, Project
from burstlane.clouds.gcp.connect.reaper import GcpReaper
from burstlane.clouds.gcp.errors import GcpRejectedError
from burstlane.model.config.config import Config
from burstlane.model.providers.gcp import GcpPool

_APIS = """compute storage iam iamcredentials cloudresourcemanager workflows workflowexecutions
    cloudscheduler cloudbilling"""
_TO_RENT = """instances.create instances.delete instances.list instances.setLabels
    instances.setMetadata instances.setTags instances.getSerialPortOutput disks.create"""


class Apis:
    """These are the APIs that have to be enabled in the project."""

    description = "the APIs that these need, which stay turned on after `disconnect`"
    cost = "free"
    holds_data = False
    rights = ("serviceusage.services.enable",)

    def __init__(self, project: Project) -> None:
        self._project = project

    def is_on(self, api: str) -> bool:
        path = f"v1/projects/{self._project.id}/services/{api}.googleapis.com"
        return bool(self._project.call("GET", "serviceusage", path)["state"] == "ENABLED")

    def exists(self) -> bool:
        return all(map(self.is_on, _APIS.split()))

    def create(self) -> Keys:
        project = self._project
        if off := [f"{api}.googleapis.com" for api in _APIS.split() if not self.is_on(api)]:
            path = f"v1/projects/{project.id}/services:batchEnable"
            try:
                project.create("serviceusage", path, {"serviceIds": off})
            except GcpRejectedError as error:
                if "billing" not in error.said.lower():
                    raise
                link = f"gcloud billing projects link {project.id} --billing-account=ID"
                raise CloudError(f"The project has no billing account. Run `{link}`.") from None
            project.apis_are_new = True
        return {}

    def remove(self) -> None:
        """Leave them, since anything else in the project may have come to use them."""


class GcpConnector:
    """This sets up a direct pool on Google Cloud. `Connector` describes its methods."""

    variable_prefixes: tuple[str, ...] = ("GOOGLE_", "CLOUDSDK_")

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        self._pool, self._cloud = (
            config.pool_as(pool, GcpPool),
            GcpCloud(pool, config, home, installation),
        )
        self._project = Project(self._pool)
        self._apis, bucket = Apis(self._project), GcpBucket(self._project, self._pool)
        store = self._pool.store
        self._parts: list[Apis | GcpNetwork | GcpBucket | GcpReaper] = [
            self._apis,
            GcpNetwork(self._project, pool, self._pool, installation),
            *([bucket] if not store or store.url == bucket.url else []),
            GcpReaper(self._project, pool),
        ]

    def sign_in(self) -> Login:
        who, project = self._project.caller.partition(":")[2], self._project.id
        return Login(f"{who}, in the project {project}", {"gcp": {"project": project}})

    def parts(self) -> Sequence[CloudResource]:
        return self._parts

    def check(self, missing: Sequence[CloudResource]) -> Sequence[Finding]:
        findings = list(self._check_rights(missing))
        if self._apis.is_on("compute"):  # A project has no quotas before that.
            findings += [found for found in self._cloud.check() if found.check == "quota"]
        return findings

    def machines(self) -> Sequence[str]:
        if not self._apis.is_on("compute"):
            return []
        return [machine.id for machine in self._cloud.machines()]

    def _check_rights(self, missing: Sequence[CloudResource]) -> Iterator[Finding]:
        """Yield findings on whether the caller may create the missing parts, and rent machines."""
        wanted = {right for part in self._parts if part in missing for right in part.rights}
        wanted |= {f"compute.{right}" for right in _TO_RENT.split()}
        path = f"v1/projects/{self._project.id}:testIamPermissions"
        try:
            answer = self._project.call(
                "POST", "cloudresourcemanager", path, {"permissions": sorted(wanted)}
            )
        except CloudError:
            detail = "Google Cloud does not say which rights the credentials have."
            yield Finding("rights", "warning", detail, "If one is missing, a later step names it.")
            return
        lacking = sorted(wanted - set(answer.get("permissions", ())))
        # The right to rent may be granted only for burstlane's machines, which this can't see.
        to_create = [right for right in lacking if right.partition(".")[2] not in _TO_RENT.split()]
        if lacking:
            detail = f"{self._project.caller} lacks {', '.join(lacking)}."
            yield Finding("rights", "failure" if to_create else "warning", detail, ASK_FOR_RIGHTS)
