"""Opening a pool's bucket, and signing for it, with the login that rents the pool's machines.

Left to itself, obstore knows only some kinds of login, and can sign with fewer still.
"""

import os
from collections.abc import Mapping
from typing import Any

from burstlane.model.config.pools import Pool
from burstlane.model.config.stores import PoolStore

# With one of these set, the operator has said what the bucket is to be opened with.
_GOOGLE_KEYS = ("GOOGLE_SERVICE_ACCOUNT", "SERVICE_ACCOUNT")
_AZURE_KEYS = ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_MASTER_KEY")


def login_for(pool: Pool, store: PoolStore, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return what to add to a `BucketStore`'s `options`. Nothing is called until it is used."""
    scheme, _, bucket = store.url.split("/")[:3]
    if store.country or store.on_prem:
        return {}  # It is a server of the operator's own, where a cloud's login means nothing.
    if scheme == "s3:" and pool.cloud == "aws":
        from burstlane.clouds.aws.bucket_login import AwsLogin

        aws = AwsLogin(pool, store.signer, f"{options['endpoint']}/{bucket}", options["region"])
        return {"credential_provider": aws.credentials, "signer": aws}
    if scheme == "gs:" and (pool.cloud == "gcp" or store.signer):
        from burstlane.clouds.gcp.bucket_login import GoogleLogin

        key = next((value for name, value in os.environ.items() if _is_google_key(name)), None)
        google = GoogleLogin(bucket, store.endpoint, store.signer, key)
        return {"signer": google} | ({} if key else {"credential_provider": google.token})
    if scheme == "az:" and pool.cloud == "azure" and not any(map(os.environ.get, _AZURE_KEYS)):
        from burstlane.clouds.azure.bucket_login import AzureLogin

        return {"credential_provider": AzureLogin().token}
    return {}


def _is_google_key(variable: str) -> bool:
    return variable.removesuffix("_KEY").removesuffix("_PATH") in _GOOGLE_KEYS
