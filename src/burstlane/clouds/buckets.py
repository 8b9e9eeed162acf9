"""Asking a cloud where a bucket really is. Its name and the config prove nothing."""

import re
from urllib.parse import urlsplit

from burstlane.model.config.config import Config
from burstlane.model.config.pools import Pool
from burstlane.model.config.stores import BucketLocation, PoolStore
from burstlane.model.errors import BurstlaneError
from burstlane.model.providers.regions import country_of
from burstlane.system import http

CLOUD_OF = {"s3": "aws", "gs": "gcp", "az": "azure"}
_TIMEOUT_S = 5


def locate(config: Config, store: PoolStore) -> BucketLocation:
    """Never raises: a bucket that can't be found is in no country."""
    if store.country or store.on_prem:
        return BucketLocation("", store.country, store.on_prem)
    url = urlsplit(store.url)
    cloud = CLOUD_OF[url.scheme]
    # Those that use the store come first, as theirs is the account that holds it.
    pools = sorted(config.pools.items(), key=lambda it: it[1].store != store)
    name, pool = next((it for it in pools if it[1].cloud == cloud), ("", None))
    try:
        if cloud == "aws":
            regions = [_of_s3(url.netloc, store.endpoint, pool)]
        elif pool is None:
            raise BurstlaneError(f"it takes a pool on {cloud} to ask")
        elif cloud == "gcp":
            regions = _of_gcs(url.netloc, pool)
        else:
            regions = _of_azure(store.account or "", name, pool)
    except (BurstlaneError, *http.REQUEST_ERRORS, LookupError, ImportError) as error:
        return BucketLocation(problem=str(error)[:300] or type(error).__name__)
    regions = [re.sub(r"[^a-z0-9-]", "", it.lower())[:60] for it in regions]
    countries = {country_of(cloud, it) for it in regions}
    return BucketLocation("+".join(regions), countries.pop() if len(countries) == 1 else None)


def _of_s3(bucket: str, endpoint: str | None, pool: Pool | None) -> str:
    """S3 names the region even as it refuses or redirects an unsigned request."""
    endpoint = endpoint or f"https://s3.{pool.region if pool else 'us-east-1'}.amazonaws.com"
    reply = http.send("HEAD", f"{endpoint.rstrip('/')}/{bucket}", timeout_s=_TIMEOUT_S)
    if reply.status == 404:
        raise BurstlaneError("there is no such bucket")
    if not (region := reply.headers.get("x-amz-bucket-region")):
        raise BurstlaneError("its server names no region; give the store a `country`")
    return region


def _of_gcs(bucket: str, pool: Pool) -> list[str]:
    from burstlane.clouds.gcp.api import GcpApi

    found = GcpApi(pool).read("storage", f"storage/v1/b/{bucket}")
    return found.get("customPlacementConfig", {}).get("dataLocations") or [found["location"]]


def _of_azure(account: str, name: str, pool: Pool) -> list[str]:
    """A geo-redundant account keeps everything in a second region too."""
    from burstlane.clouds.azure.api import AzureApi

    api = AzureApi(name, pool)
    path = api.id_of("Microsoft.Storage/storageAccounts", account)
    found = api.send("GET", f"{path}?api-version=2023-05-01")
    second = found.get("properties", {}).get("secondaryLocation")
    return [found["location"], *([second] if second else [])]
