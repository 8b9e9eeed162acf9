"""This module puts AWS behind the Connector Protocol."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from burstlane.clouds.aws.access import AwsForbiddenError
from burstlane.clouds.aws.cloud import AwsCloud
from burstlane.clouds.aws.connect.account import AwsAccount
from burstlane.clouds.aws.connect.bucket import AwsBucket
from burstlane.clouds.aws.connect.network import AwsNetwork, SecurityGroup
from burstlane.clouds.aws.connect.reaper import AwsReaper
from burstlane.clouds.aws.connect.rights import check_rights
from burstlane.clouds.cloud import Finding
from burstlane.clouds.connector import CloudResource, Keys, Login
from burstlane.model.config.config import Config
from burstlane.model.providers.aws import AwsPool


class SpotRole:
    """AWS's own role for spot requests, which an account lacks until it has made one."""

    description = "AWS's service-linked role for spot instances, which stays after `disconnect`"
    cost = "free"
    holds_data = False
    rights: dict[str, list[str]] = {}  # noqa: RUF012 - it is granted only under a condition

    def __init__(self, account: AwsAccount) -> None:
        self._account = account

    def exists(self) -> bool:
        with suppress(AwsForbiddenError):
            return bool(self._account.find("iam", "get_role", RoleName="AWSServiceRoleForEC2Spot"))
        return True  # It can't be seen. If it is missing, the dry run of a launch says so.

    def create(self) -> Keys:
        if not self.exists():
            service = {"AWSServiceName": "spot.amazonaws.com"}
            self._account.ensure(
                "iam", "create_service_linked_role", done="InvalidInput", **service
            )
        return {}

    def remove(self) -> None:
        """Leave it, since every spot request in the account uses it."""


class AwsConnector:
    """This sets up a direct pool on AWS. `Connector` describes its methods."""

    variable_prefixes: tuple[str, ...] = ("AWS_",)

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        self._installation = installation
        self._name, self._pool, self._config, self._home = (
            pool,
            config.pool_as(pool, AwsPool),
            config,
            home,
        )
        self._account = AwsAccount(self._pool)
        self._network = AwsNetwork(self._account, self._pool)
        self._group = SecurityGroup(self._account, self._pool, self._network)
        self._bucket = AwsBucket(self._account, self._pool)

    def sign_in(self) -> Login:
        keys: dict[str, Any] = {}
        profile = os.environ.get("AWS_PROFILE")
        # Keys in the environment win over AWS_PROFILE, but would lose to a profile in the config.
        if profile and not (self._pool.aws.profile or os.environ.get("AWS_ACCESS_KEY_ID")):
            keys["aws"] = {"profile": profile}
        endpoint = os.environ.get("AWS_ENDPOINT_URL")
        if endpoint and not (self._pool.endpoint or os.environ.get("AWS_ENDPOINT_URL_S3")):
            keys["endpoint"] = endpoint
        return Login(self._account.caller, keys)

    def parts(self) -> Sequence[CloudResource]:
        return self._parts

    def check(self, missing: Sequence[CloudResource]) -> Sequence[Finding]:
        rights = check_rights(
            self._account, [part.rights for part in self._parts if part in missing]
        )
        # The quota for machines without GPUs would hide that there is none for those with them.
        only_gpus = {self._name: self._pool.model_copy(update={"max_cpu_nodes": 0})}
        config = self._config.model_copy(update={"pools": self._config.pools | only_gpus})
        findings = AwsCloud(self._name, config, self._home, self._installation).check()
        return [*rights, *(found for found in findings if found.check in ("offers", "quota"))]

    def machines(self) -> Sequence[str]:
        if (group := self._group.id()) is None:
            return []
        live = ("pending", "running", "stopping", "stopped")
        wanted = {"instance.group_id": group, "instance_state_name": live}
        return [found["InstanceId"] for found in self._account.describe("instances", **wanted)]

    @cached_property
    def _parts(self) -> list[AwsNetwork | SecurityGroup | AwsBucket | SpotRole | AwsReaper]:
        store = self._pool.store
        return [
            # It takes the rarest rights, so it is created first and removed last.
            AwsReaper(self._account),
            *([self._network] if self._network.is_needed() else []),
            self._group,
            *([self._bucket] if not store or store.url == self._bucket.url else []),
            *([SpotRole(self._account)] if "spot" in self._pool.markets else []),
        ]
