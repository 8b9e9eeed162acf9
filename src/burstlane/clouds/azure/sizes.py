"""This module finds which sizes a subscription may have in a region, and where."""

from dataclasses import dataclass

from burstlane.clouds.azure.api import AzureApi, Resource


@dataclass(frozen=True)
class Size:
    """This says where a machine size is sold, and what it can do."""

    zones: tuple[str, ...]  # the region's own name, if it has none
    family: str  # the name of its quota
    has_fast_network: bool
    has_spot: bool


def sizes_in(api: AzureApi, region: str) -> dict[str, Size]:
    skus = api.each(api.compute.resource_skus.list, filter=f"location eq '{region}'")
    return {
        sku["name"]: _size(sku, region) for sku in skus if sku["resourceType"] == "virtualMachines"
    }


def _size(sku: Resource, region: str) -> Size:
    zones = {zone for place in sku.get("locationInfo", ()) for zone in place.get("zones", ())} or {
        region
    }
    for restriction in sku.get("restrictions", ()):
        closed = restriction.get("restrictionInfo", {}).get("zones", ())
        zones -= set(zones if restriction["type"] == "Location" else closed)
    can = {capability["name"]: capability["value"] for capability in sku.get("capabilities", ())}
    fast, spot = can.get("AcceleratedNetworkingEnabled"), can.get("LowPriorityCapable")
    return Size(tuple(sorted(zones)), sku.get("family", ""), fast == "True", spot != "False")
