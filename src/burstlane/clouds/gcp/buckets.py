"""This module finds and opens Cloud Storage buckets. The SDK is imported only when it is needed."""

import os
from typing import Any

from burstlane.clouds.buckets import pool_that_asks
from burstlane.model.config.config import Config
from burstlane.model.config.pools import Pool
from burstlane.model.config.stores import PoolStore
from burstlane.model.providers.gcp import GcpPool

# With one of these set, the operator has said what the bucket is to be opened with.
_KEY_VARIABLES = ("GOOGLE_SERVICE_ACCOUNT", "SERVICE_ACCOUNT")


def locate(config: Config, store: PoolStore) -> list[str]:
    """Return the bucket's location, or both regions of a dual-region bucket."""
    _, pool = pool_that_asks(config, store, GcpPool)
    from burstlane.clouds.gcp.api import GcpApi

    found = GcpApi(pool).read("storage", f"storage/v1/b/{store.bucket}")
    return found.get("customPlacementConfig", {}).get("dataLocations") or [found["location"]]


def options(pool: Pool, store: PoolStore, region: str) -> dict[str, Any]:
    """Return the options of the bucket's `BucketStore`, with Google's login where it applies."""
    found: dict[str, Any] = {"base_url": store.endpoint} if store.endpoint else {}
    if store.is_own_server or not (isinstance(pool, GcpPool) or store.signer):
        return found
    from burstlane.clouds.gcp.bucket_login import GoogleLogin

    key = next((value for name, value in os.environ.items() if _holds_a_key(name)), None)
    login = GoogleLogin(store.bucket, store.endpoint, store.signer, key)
    return found | {"signer": login} | ({} if key else {"credential_provider": login.token})


def _holds_a_key(variable: str) -> bool:
    return variable.removesuffix("_KEY").removesuffix("_PATH") in _KEY_VARIABLES
