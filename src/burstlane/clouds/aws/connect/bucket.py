"""This module creates a pool's bucket: private, in the pool's region, and keeping no deleted
object.
"""

import json
from collections.abc import Iterator

from burstlane.clouds.aws.access import AwsError
from burstlane.clouds.aws.connect.account import AwsAccount, tag_list
from burstlane.clouds.aws.region import Item
from burstlane.clouds.cloud import CloudError
from burstlane.clouds.connector import Keys, resource_name
from burstlane.model.providers.aws import AwsPool

_NEW = ("NoSuchBucket:", "OperationAborted")
_PRIVATE = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")
# A node that is reclaimed in mid-upload leaves parts, which are billed until they are aborted.
_UNFINISHED_UPLOADS = {
    "ID": "unfinished-uploads",
    "Status": "Enabled",
    "Filter": {"Prefix": ""},
    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1},
}


class AwsBucket:
    """This is the S3 bucket that `connect` creates for a pool."""

    cost = "about 0.025 USD a month for each GB that it holds"
    holds_data = True

    def __init__(self, account: AwsAccount, pool: AwsPool) -> None:
        self._account, self._name = account, resource_name(pool)
        self.url = f"s3://{self._name}"
        self.description = f"a private bucket, {self.url}, for checkpoints, logs and outputs"

    @property
    def rights(self) -> dict[str, list[str]]:
        on_bucket = "CreateBucket PutBucketPublicAccessBlock PutBucketPolicy PutBucketTagging"
        on_bucket += " PutLifecycleConfiguration ListBucket"
        arn = self._account.arn("s3", self._name)
        return {
            arn: [f"s3:{action}" for action in on_bucket.split()],
            f"{arn}/*": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"],
        }

    def exists(self) -> bool:
        try:
            return self._account.find("s3", "head_bucket", Bucket=self._name) is not None
        except AwsError as error:
            if error.status != 403:
                raise
            problem = f"{self.url} exists, and is closed to {self._account.caller}"
            raise CloudError(f"{problem}. Sign in to the account that was connected.") from None

    def create(self) -> Keys:
        account = self._account
        if not self.exists():
            # S3 refuses to be told the one region that is its default.
            place = {"CreateBucketConfiguration": {"LocationConstraint": account.region}}
            where = {} if account.region == "us-east-1" else place
            self._call("create_bucket", wait_out=("OperationAborted",), **where)
        private = dict.fromkeys(_PRIVATE, True)
        self._set("put_public_access_block", PublicAccessBlockConfiguration=private)
        self._set("put_bucket_tagging", Tagging={"TagSet": tag_list(account.tags)})
        if not self._has("get_bucket_lifecycle_configuration", "NoSuchLifecycleConfiguration"):
            rules = {"Rules": [_UNFINISHED_UPLOADS]}
            self._set("put_bucket_lifecycle_configuration", LifecycleConfiguration=rules)
        endpoint = account.access.client("s3").meta.endpoint_url
        if endpoint.startswith("https:") and not self._has(
            "get_bucket_policy", "NoSuchBucketPolicy"
        ):
            self._set("put_bucket_policy", Policy=json.dumps(self._only_over_tls()))
        is_usual = endpoint.endswith((".amazonaws.com", ".amazonaws.eu"))
        return {"store": {"url": self.url} | ({} if is_usual else {"endpoint": endpoint})}

    def remove(self) -> None:
        if not self.exists():
            return
        for objects in self._pages_of_objects():
            failed = self._call("delete_objects", Delete={"Objects": objects}).get("Errors")
            if failed:
                problem = f"{self.url}/{failed[0]['Key']} can't be deleted ({failed[0]['Code']})"
                raise CloudError(f"{problem}. Empty the bucket in the console, and try again.")
        self._account.find("s3", "delete_bucket", Bucket=self._name)

    def _pages_of_objects(self) -> Iterator[list[Item]]:
        """Yield the first page until it is empty. Somebody may have turned versioning on."""
        while True:
            page = self._call("list_object_versions")
            versions = [*page.get("Versions", ()), *page.get("DeleteMarkers", ())]
            if not versions:
                return
            yield [{"Key": found["Key"], "VersionId": found["VersionId"]} for found in versions]

    def _only_over_tls(self) -> Item:
        arn = self._account.arn("s3", self._name)
        denial = {
            "Sid": "OnlyOverTls",
            "Effect": "Deny",
            "Principal": "*",
            "Action": "s3:*",
            "Resource": [arn, f"{arn}/*"],
            "Condition": {"Bool": {"aws:SecureTransport": "false"}},
        }
        return {"Version": "2012-10-17", "Statement": [denial]}

    def _has(self, method: str, absent: str) -> bool:
        """Return whether a setting is there already, in which case its owner may have added
        to it.
        """
        try:
            self._set(method)
        except AwsError as error:
            if error.code != absent:
                raise
            return False
        return True

    def _set(self, method: str, **parameters: object) -> None:
        self._call(method, wait_out=_NEW, **parameters)

    def _call(self, method: str, wait_out: tuple[str, ...] = (), **parameters: object) -> Item:
        return self._account.call("s3", method, wait_out=wait_out, Bucket=self._name, **parameters)
