"""This module checks a Google Cloud pool without spending anything."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from burstlane.clouds.checks import (
    EXPORT,
    NO_IDENTITY,
    no_reaper,
    prices_check,
    reservations_check,
    run_checks,
)
from burstlane.clouds.cloud import CloudError, Finding
from burstlane.clouds.gcp.api import GcpApi
from burstlane.clouds.gcp.instances import image_for, subnet_of
from burstlane.clouds.gcp.quota import check_quota
from burstlane.clouds.prepaid import Reservations
from burstlane.clouds.resource_names import reaper_name
from burstlane.model.fleet import Offer
from burstlane.model.providers.gcp import GcpPool


def findings(
    api: GcpApi,
    name: str,
    pool: GcpPool,
    offers: Callable[[], Sequence[Offer]],
    reservations: Reservations,
) -> Iterator[Finding]:
    """Run the read-only checks of a Google Cloud pool."""
    return run_checks(
        {
            "credentials": (partial(_credentials, api, pool), f"For the role, {EXPORT}."),
            "network": (partial(_network, api, name, pool), f"Correct `subnets`, or {EXPORT}."),
            "image": (partial(_images, api, pool), "Correct `image` and `cpu_image`."),
            "identity": (partial(_identity, pool), ""),
            "quota": (
                lambda: check_quota(api, pool, offers()),
                f"For the role that may read them, {EXPORT}.",
            ),
            "reservations": reservations_check(reservations),
            "reaper": (partial(_reaper, api, name, pool), ""),
            "prices": prices_check(pool, offers),
        }
    )


def _credentials(api: GcpApi, pool: GcpPool) -> str:
    api.call("Regions", "get", region=pool.region)
    return f"They reach {pool.region} in the project {api.project}."


def _network(api: GcpApi, name: str, pool: GcpPool) -> str | Finding:
    subnet = subnet_of(api, name, pool)
    short = subnet.name
    if subnet.private_ip_google_access or pool.public_address:
        return f"The subnet {short} exists."
    detail = f"The subnet {short} has no Private Google Access: a node may not reach its bucket."
    return Finding("network", "warning", detail, "Turn it on for the subnet.")


def _images(api: GcpApi, pool: GcpPool) -> str:
    found = []
    for path in dict.fromkeys(image_for(pool, has_gpus) for has_gpus in (True, False)):
        method, key = ("get_from_family", "family") if "/family/" in path else ("get", "image")
        request = {"project": api.project_of(path), key: path.rpartition("/")[2]}
        found.append(api.call("Images", method, **request).name)
    return f"Nodes boot from {' and '.join(found)}."


def _identity(pool: GcpPool) -> str:
    return f"Nodes act as {pool.identity}." if pool.identity else NO_IDENTITY


def _reaper(api: GcpApi, name: str, pool: GcpPool) -> str | Finding:
    job = reaper_name(name, pool.connected)
    try:
        path = f"v1/projects/{api.project}/locations/{pool.region}/jobs/{job}"
        found = api.read("cloudscheduler", path)
    except CloudError:
        return no_reaper(f"The scheduled job {job} can't be found.")
    if found.get("state") != "ENABLED" or found.get("status", {}).get("code", 0) > 0:
        return no_reaper(f"The scheduled job {job} is paused, or its last run failed.")
    return f"The scheduled job {job} deletes nodes that outlive their lease."
