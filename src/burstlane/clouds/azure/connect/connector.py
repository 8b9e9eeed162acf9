"""This module puts Azure behind the Connector Protocol."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from burstlane.clouds.azure.api import Resource
from burstlane.clouds.azure.cloud import AzureCloud
from burstlane.clouds.azure.connect import parts
from burstlane.clouds.azure.connect.subscription import ASK_FOR_RIGHTS, Subscription
from burstlane.clouds.azure.quota import check_quota
from burstlane.clouds.cloud import CloudError, CredentialsError, Finding
from burstlane.clouds.connector import CloudResource, Login, resource_name
from burstlane.model.config.config import Config
from burstlane.model.providers.azure import AzurePool

_TO_RENT = (
    *("Microsoft.Compute/virtualMachines/write", "Microsoft.Compute/virtualMachines/delete"),
    *("Microsoft.Network/networkInterfaces/write", "Microsoft.Network/publicIPAddresses/write"),
)


class AzureConnector:
    """This sets up a direct pool on Azure. `Connector` describes its methods."""

    variable_prefixes: tuple[str, ...] = ("AZURE_",)

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        self._name, self._pool = pool, config.pool_as(pool, AzurePool)
        self._cloud = AzureCloud(pool, config, home, installation)
        subscription = self._subscription = Subscription(pool, self._pool)
        self._providers, self._group = (
            parts.Providers(subscription),
            parts.ResourceGroup(subscription),
        )
        storage, store = parts.Storage(subscription, self._pool), self._pool.store
        has_network = self._pool.network or self._pool.subnets
        self._parts: list[parts.AzurePart] = [
            self._providers,
            self._group,
            parts.SshRule(self._cloud) if has_network else parts.AzureNetwork(subscription, pool),
            *([storage] if not store or store.account == storage.account else []),
            parts.AzureReaper(subscription, pool),
        ]

    def sign_in(self) -> Login:
        claims, settings = self._subscription.caller, self._pool.azure
        who = claims.get("upn") or claims.get("unique_name") or claims["oid"]
        subscription = settings.subscription or _default_subscription()
        group = settings.resource_group or resource_name(self._pool)
        keys = {"azure": {"subscription": subscription, "resource_group": group}}
        return Login(f"{who}, in the subscription {subscription}", keys)

    def parts(self) -> Sequence[CloudResource]:
        return self._parts

    def check(self, missing: Sequence[CloudResource]) -> Sequence[Finding]:
        findings = list(self._check_rights(missing))
        if self._providers.is_registered("Microsoft.Compute"):  # It has no quotas before that.
            quota = check_quota(self._subscription.api, self._pool, self._cloud.offers())
            findings.append(Finding("quota", "ok", quota) if isinstance(quota, str) else quota)
        return findings

    def machines(self) -> Sequence[str]:
        return [machine.id for machine in self._cloud.machines()] if self._group.exists() else []

    def _check_rights(self, missing: Sequence[CloudResource]) -> Iterator[Finding]:
        """Yield findings on whether the caller's roles allow creating the missing parts."""
        subscription = self._subscription
        scope = subscription.id if self._group in missing else subscription.group_id
        try:
            roles = list(
                subscription.each(f"{scope}/providers/Microsoft.Authorization/permissions")
            )
        except CloudError:
            roles = []
        if not roles:
            detail = "Azure does not say which rights the credentials have."
            yield Finding("rights", "warning", detail, "If one is missing, a later step names it.")
            return
        wanted = {right for part in self._parts if part in missing for right in part.rights}
        lacking = [
            action
            for action in sorted(wanted | {*_TO_RENT})
            if not any(_permits(role, action) for role in roles)
        ]
        if lacking:
            yield Finding(
                "rights", "failure", f"The login lacks {', '.join(lacking)}.", ASK_FOR_RIGHTS
            )


def _permits(role: Resource, action: str) -> bool:
    def lists(key: str) -> bool:
        return any(fnmatch(action.lower(), pattern.lower()) for pattern in role.get(key, ()))

    return lists("actions") and not lists("notActions")


def _default_subscription() -> str:
    """Return the subscription that the environment names, or that `az` would use."""
    if named := os.environ.get("AZURE_SUBSCRIPTION_ID"):
        return named
    folder = Path(os.environ.get("AZURE_CONFIG_DIR") or "~/.azure").expanduser()
    with suppress(OSError, ValueError, LookupError):
        profile = json.loads((folder / "azureProfile.json").read_text(encoding="utf-8-sig"))
        return str([one["id"] for one in profile["subscriptions"] if one["isDefault"]][0])  # noqa: RUF015
    raise CredentialsError(
        "No Azure subscription is chosen. Run `az account set --subscription ID`, "
        "or add --set azure.subscription=ID."
    )
