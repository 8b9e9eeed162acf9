"""This module checks an Azure pool without spending anything."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal

from burstlane.clouds.azure.api import NETWORK_VERSION, AzureApi
from burstlane.clouds.azure.machines import image_for, image_reference, subnet_id
from burstlane.clouds.azure.quota import check_quota
from burstlane.clouds.azure.reaper import HOW_TO_ADD, WHY_NEEDED, why_no_reaper
from burstlane.clouds.checks import (
    EXPORT,
    NO_IDENTITY,
    no_reaper,
    prices_check,
    reservations_check,
    run_checks,
)
from burstlane.clouds.cloud import CloudError, Finding
from burstlane.clouds.prepaid import Reservations
from burstlane.model.fleet import Offer
from burstlane.model.providers.azure import AzurePool

Offers = Callable[[], Sequence[Offer]]


def findings(
    api: AzureApi, name: str, pool: AzurePool, offers: Offers, reservations: Reservations
) -> Iterator[Finding]:
    """Run the read-only checks of an Azure pool."""
    export = f"For the resource group and the role, {EXPORT}."
    return run_checks(
        {
            "credentials": (partial(_credentials, api), export),
            "network": (partial(_network, api, name, pool), f"Correct `subnets`, or {EXPORT}."),
            "image": (partial(_images, api, pool), "Correct `image` and `cpu_image`."),
            "identity": (partial(_identity, api, pool), f"Correct `identity`, or {EXPORT}."),
            "quota": (lambda: check_quota(api, pool, offers()), export),
            "reservations": reservations_check(reservations),
            "reaper": (partial(_reaper, api, name, pool), ""),
            "prices": prices_check(pool, offers),
        }
    )


def _credentials(api: AzureApi) -> str:
    next(api.each(api.compute.virtual_machines.list, api.group), None)
    return f"They reach the resource group {api.group}."


def _network(api: AzureApi, name: str, pool: AzurePool) -> str | Finding:
    subnet = api.send("GET", f"{subnet_id(api, name, pool)}?api-version={NETWORK_VERSION}")
    if subnet["properties"].get("networkSecurityGroup"):
        return f"The subnet {subnet['name']} exists, with a security group."
    detail = f"The subnet {subnet['name']} has no network security group."
    level: Literal["failure", "warning"] = "failure" if pool.direct else "warning"
    return Finding("network", level, detail, f"Attach one, or {EXPORT}.")


def _images(api: AzureApi, pool: AzurePool) -> str:
    """Check that the images for nodes with and without GPUs exist in the region."""
    images = list(dict.fromkeys(image_for(pool, model) for model in ("A100", None)))
    for image in images:
        reference = image_reference(api, image)
        if "id" in reference:
            version = "2024-03-03" if "/galleries/" in reference["id"].lower() else "2024-07-01"
            api.send("GET", f"{reference['id']}?api-version={version}")
        elif "sku" in reference:
            place = f"/subscriptions/{api.subscription}/providers/Microsoft.Compute/locations"
            publisher, offer, sku = (reference[key] for key in ("publisher", "offer", "sku"))
            path = f"{place}/{pool.region}/publishers/{publisher}/artifacttypes/vmimage"
            path += f"/offers/{offer}/skus/{sku}/versions?api-version=2024-07-01"
            versions = [found["name"] for found in api.send("GET", path)["value"]]
            if not versions or reference["version"] not in ("latest", *versions):
                raise CloudError(f"There is no image {image} in {pool.region}.")
    return f"Nodes boot from {' and '.join(images)}."


def _identity(api: AzureApi, pool: AzurePool) -> str | Finding:
    if not pool.identity:
        return NO_IDENTITY
    identity = api.id_of("Microsoft.ManagedIdentity/userAssignedIdentities", pool.identity)
    return f"Nodes act as {api.send('GET', f'{identity}?api-version=2023-01-31')['name']}."


def _reaper(api: AzureApi, name: str, pool: AzurePool) -> str | Finding:
    if not (why := why_no_reaper(api, name)):
        return "The reaper deletes nodes that outlive their lease."
    if pool.identity:
        return no_reaper(why)
    return Finding("reaper", "failure", f"{why} {WHY_NEEDED}", HOW_TO_ADD)
