"""This module holds the calls that `connect` makes to an AWS account, repeated while AWS
catches up.
"""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from burstlane.clouds.aws.access import Access, AwsError, AwsForbiddenError
from burstlane.clouds.aws.region import Item, filters
from burstlane.clouds.cloud import CloudError
from burstlane.clouds.connector import CONNECTED_TAG, patiently, with_fix
from burstlane.model.providers.aws import AwsPool

ASK_FOR_RIGHTS = (
    "Ask the account's administrator for the rights that docs/tasks/clouds/aws.md lists."
)

_MISSING = ("NotFound", "NotFoundException", "NoSuchEntity", "NoSuchBucket", "404")


def is_missing(error: CloudError) -> bool:
    return isinstance(error, AwsError) and error.code.endswith(_MISSING)


def tag_list(tags: Mapping[str, str]) -> list[Item]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


class AwsAccount:
    """This makes the calls with which `connect` creates and finds things in an AWS account."""

    def __init__(self, pool: AwsPool) -> None:
        self.access, self.region = Access(pool), pool.region or ""
        self.tags = {**pool.tags, CONNECTED_TAG: pool.connected or ""}

    @cached_property
    def caller(self) -> str:
        """Return the ARN of whoever the credentials belong to."""
        return str(self.call("sts", "get_caller_identity")["Arn"])

    def arn(self, service: str, resource: str) -> str:
        _, partition, _, _, account, _ = self.caller.split(":", 5)
        region = "" if service in ("iam", "s3") else self.region
        return f"arn:{partition}:{service}:{region}:{'' if service == 's3' else account}:{resource}"

    def call(
        self, service: str, method: str, *, wait_out: Collection[str] = (), **parameters: Any
    ) -> Item:
        """Make a call, and repeat it while its error holds one of the words in `wait_out`."""

        def is_temporary(error: CloudError) -> bool:
            return isinstance(error, AwsError) and any(word in str(error) for word in wait_out)

        try:
            return patiently(lambda: self.access.call(service, method, **parameters), is_temporary)
        except AwsForbiddenError as error:
            raise AwsForbiddenError(with_fix(error, ASK_FOR_RIGHTS)) from None

    def find(self, service: str, method: str, **parameters: Any) -> Item | None:
        """Make a call, and return None if the thing that it names does not exist."""
        try:
            return self.call(service, method, **parameters)
        except AwsError as error:
            if not is_missing(error):
                raise
            return None

    def ensure(self, service: str, method: str, *, done: str, **parameters: Any) -> None:
        """Make a call whose error has the code `done` if an earlier run has made it."""
        try:
            self.call(service, method, **parameters)
        except AwsError as error:
            if error.code != done:
                raise

    def describe(self, kind: str, **wanted: str | Collection[str]) -> list[Item]:
        """List EC2's resources of a kind, such as `security_groups`, that match the filters."""
        named = {_filter_name(name): value for name, value in wanted.items()}
        path = kind.title().replace("_", "")
        path = "Reservations[].Instances[]" if kind == "instances" else path
        method = f"describe_{kind}"
        return patiently(lambda: self.access.listing("ec2", method, path, Filters=filters(named)))

    def tagged(self, kind: str, name: str) -> list[Item]:
        """Return the `TagSpecifications` with which an EC2 resource is created."""
        return [{"ResourceType": kind, "Tags": tag_list(self.tags | {"Name": name})}]


def _filter_name(name: str) -> str:
    return f"tag:{CONNECTED_TAG}" if name == "mark" else name.replace("_", "-")
