"""This module creates a pool's bucket, and the service account in whose name the server signs
its nodes' URLs.
"""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from burstlane.clouds.connector import CONNECTED_TAG, Keys, resource_name
from burstlane.clouds.gcp.connect.project import Project, Resource
from burstlane.clouds.gcp.labels import labels_of
from burstlane.model.providers.gcp import GcpPool

_DELETIONS_AT_ONCE = 16
_OBJECT_ADMIN = "roles/storage.objectAdmin"


class GcpBucket:
    """This is the bucket that `connect` creates for a pool, with the account that signs for it."""

    cost = "about 0.025 USD a month for each GB that it holds"
    holds_data = True
    rights = (
        *("storage.buckets.create", "iam.serviceAccounts.create"),
        "iam.serviceAccounts.setIamPolicy",
    )

    def __init__(self, project: Project, pool: GcpPool) -> None:
        self._project, self._pool, self._name = project, pool, resource_name(pool)
        self._path, self.url = f"storage/v1/b/{self._name}", f"gs://{self._name}"
        self.description = (
            f"a private bucket, {self.url}, for checkpoints, logs and outputs, "
            "with a service account that signs for it and has no key"
        )

    def exists(self) -> bool:
        return self._project.find("storage", self._path) is not None

    def create(self) -> Keys:
        project, signer = self._project, self._project.service_account("signer")
        if not self.exists():
            project.create("storage", f"storage/v1/b?project={project.id}", self._settings())
        # A person's login can't sign a URL, but may ask a service account to.
        project.create_service_account(signer)
        may_sign = {"role": "roles/iam.serviceAccountTokenCreator", "members": [project.caller]}
        project.grant("iam", project.service_account_path(signer), [may_sign])
        on_bucket = [
            {"role": _OBJECT_ADMIN, "members": [f"serviceAccount:{signer}"]},
            {"role": _OBJECT_ADMIN, "members": [project.caller]},
            {"role": "roles/storage.legacyBucketReader", "members": [project.caller]},
        ]
        project.grant("storage", self._path, on_bucket)
        endpoint = {"endpoint": self._pool.endpoint} if self._pool.endpoint else {}
        return {"store": {"url": self.url, "signer": signer} | endpoint}

    def remove(self) -> None:
        project = self._project
        # Somebody may have turned versioning on.
        objects = project.each("storage", f"{self._path}/o?versions=true")
        with ThreadPoolExecutor(_DELETIONS_AT_ONCE) as threads:
            list(threads.map(self._delete_object, list(objects)))
        project.delete("storage", self._path)
        project.delete("iam", project.service_account_path(project.service_account("signer")))

    def _delete_object(self, found: Resource) -> None:
        path = f"{self._path}/o/{quote(found['name'], safe='')}?generation={found['generation']}"
        self._project.call("DELETE", "storage", path)

    def _settings(self) -> Resource:
        """Return the body of the request that creates the bucket."""
        unfinished = {"action": {"type": "AbortIncompleteMultipartUpload"}, "condition": {"age": 1}}
        return {
            "name": self._name,
            "location": self._project.region,
            "labels": labels_of({**self._pool.tags, CONNECTED_TAG: self._project.mark}),
            "iamConfiguration": {
                "uniformBucketLevelAccess": {"enabled": True},
                "publicAccessPrevention": "enforced",
            },
            # By default each deleted checkpoint would be kept, and billed, for a week.
            "softDeletePolicy": {"retentionDurationSeconds": "0"},
            "lifecycle": {"rule": [unfinished]},
        }
