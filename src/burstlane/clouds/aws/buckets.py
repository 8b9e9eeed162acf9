"""This module finds and opens S3 buckets. The SDK is imported only for a pool that is on AWS."""

from typing import Any

from burstlane.clouds.buckets import pools_that_can_ask
from burstlane.model.config.config import Config
from burstlane.model.config.pools import Pool
from burstlane.model.config.stores import PoolStore
from burstlane.model.errors import BurstlaneError
from burstlane.model.providers.aws import AwsPool
from burstlane.system import http

_TIMEOUT_S = 5


def locate(config: Config, store: PoolStore) -> list[str]:
    """Return the bucket's region, which S3 names even as it refuses an unsigned request."""
    pools = pools_that_can_ask(config, store, AwsPool)
    endpoint = store.endpoint or _endpoint_in(pools[0][1].region if pools else "us-east-1")
    reply = http.send("HEAD", f"{endpoint.rstrip('/')}/{store.bucket}", timeout_s=_TIMEOUT_S)
    if reply.status == 404:
        raise BurstlaneError("there is no such bucket")
    if not (region := reply.headers.get("x-amz-bucket-region")):
        raise BurstlaneError("its server names no region; give the store a `country`")
    return [region]


def options(pool: Pool, store: PoolStore, region: str) -> dict[str, Any]:
    """Return the options of the bucket's `BucketStore`, with the login of a pool on AWS."""
    found: dict[str, Any] = {"endpoint": store.endpoint} if store.endpoint else {}
    if region or isinstance(pool, AwsPool):
        found["region"] = region or pool.region
        # This overrides any endpoint that the environment names for the server's own bucket.
        found.setdefault("endpoint", _endpoint_in(found["region"]))
    if store.is_own_server or not isinstance(pool, AwsPool):
        return found
    from burstlane.clouds.aws.bucket_login import AwsLogin

    login = AwsLogin(pool, store.signer, f"{found['endpoint']}/{store.bucket}", found["region"])
    return found | {"credential_provider": login.credentials, "signer": login}


def _endpoint_in(region: str | None) -> str:
    return f"https://s3.{region}.amazonaws.com"
