"""This module finds and opens Blob Storage containers.

The SDK is imported only when it is needed.
"""

import os
from typing import Any

from burstlane.clouds.buckets import pool_that_asks
from burstlane.model.config.config import Config
from burstlane.model.config.pools import Pool
from burstlane.model.config.stores import PoolStore
from burstlane.model.providers.azure import AzurePool

# With one of these set, the operator has said what the container is to be opened with.
_KEY_VARIABLES = (
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_ACCESS_KEY",
    "AZURE_STORAGE_MASTER_KEY",
)


def locate(config: Config, store: PoolStore) -> list[str]:
    """Return the account's region, and the second one in which a geo-redundant account has data."""
    name, pool = pool_that_asks(config, store, AzurePool)
    from burstlane.clouds.azure.api import AzureApi

    api = AzureApi(name, pool)
    path = api.id_of("Microsoft.Storage/storageAccounts", store.account or "")
    found = api.send("GET", f"{path}?api-version=2023-05-01")
    second = found.get("properties", {}).get("secondaryLocation")
    return [found["location"], *([second] if second else [])]


def options(pool: Pool, store: PoolStore, region: str) -> dict[str, Any]:
    """Return the options of the container's `BucketStore`, with the login of a pool on Azure."""
    found: dict[str, Any] = {"account_name": store.account}
    if store.endpoint:
        found["endpoint"] = store.endpoint
    has_key = any(map(os.environ.get, _KEY_VARIABLES))
    if store.is_own_server or has_key or not isinstance(pool, AzurePool):
        return found
    from burstlane.clouds.azure.bucket_login import AzureLogin

    return found | {"credential_provider": AzureLogin().token}
