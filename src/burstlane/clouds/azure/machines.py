"""This module says what a virtual machine and its parts are to be, and what Azure's record of
one means.
"""

import base64
import hashlib
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from burstlane.clouds.azure.api import AzureApi, Resource
from burstlane.clouds.azure.reservations import GROUPS
from burstlane.clouds.cloud import Launch, LaunchRefusedError, Machine
from burstlane.clouds.resource_names import pool_slug
from burstlane.clouds.tags import cloud_tags, machine_of
from burstlane.model.providers.azure import AzurePool
from burstlane.model.wire.nodes import BootSpec

GPU_IMAGE = "microsoft-dsvm:ubuntu-hpc:2404:latest"
# The others have NVIDIA's open driver, which does not know the V100.
V100_IMAGE = "microsoft-dsvm:ubuntu-hpc:2204-v100:latest"
AMD_GPU_IMAGE = "microsoft-dsvm:ubuntu-hpc:2204-rocm:latest"
CPU_IMAGE = "Canonical:ubuntu-24_04-lts:server:latest"
_DIES_WITH_IT = {"deleteOption": "Delete"}
_DOWN = {"PowerState/stopped", "PowerState/deallocating", "PowerState/deallocated"}
_USER = "burstlane"
# Azure insists on a way to log in. This public key is a hash, so nobody has its private half.
_NOBODYS_KEY = b"\0\0\0\x0bssh-ed25519\0\0\0\x20"
_NOBODYS_KEY += hashlib.sha256(b"burstlane has no login 0").digest()


class Blueprint:
    """One node's resources. Each is named after the machine, so that a retry finds it."""

    def __init__(
        self, api: AzureApi, pool: AzurePool, launch: Launch, boot: BootSpec, name: str
    ) -> None:
        self._api, self._pool, self._launch, self._boot = api, pool, launch, boot
        self.name, self.offer = name, launch.offer
        tags = {key: value[:256] for key, value in cloud_tags(launch, boot, pool.tags).items()}
        self._common: dict[str, Any] = {"location": pool.region, "tags": tags}
        # A region that has no zones is its own only zone.
        self._zones = {} if self.offer.zone == pool.region else {"zones": [self.offer.zone]}

    def address(self) -> dict[str, Any]:
        properties = {"publicIPAllocationMethod": "Static"}
        return self._common | self._zones | {"sku": {"name": "Standard"}, "properties": properties}

    def interface(self, *, accelerated: bool) -> dict[str, Any]:
        subnet = subnet_id(self._api, self.offer.pool, self._pool)
        address: dict[str, Any] = {"subnet": {"id": subnet}, "privateIPAllocationMethod": "Dynamic"}
        if self._pool.public_address:
            public = self._api.id_of("Microsoft.Network/publicIPAddresses", self.name)
            address["publicIPAddress"] = {"id": public, "properties": _DIES_WITH_IT}
        addresses = [{"name": "primary", "properties": address}]
        properties = {"ipConfigurations": addresses, "enableAcceleratedNetworking": accelerated}
        return self._common | {"properties": properties}

    def machine(self, max_usd: float) -> dict[str, Any]:
        """Return the body of the request that creates the machine."""
        pool, id_of = self._pool, self._api.id_of
        interface = id_of("Microsoft.Network/networkInterfaces", self.name)
        image = image_reference(self._api, image_for(pool, self.offer.shape.gpu_model))
        properties: dict[str, Any] = {
            "hardwareProfile": {"vmSize": self.offer.type},
            "storageProfile": {"imageReference": image, "osDisk": self._disk()},
            "osProfile": self._system(),
            # With no storage account named, Azure keeps the serial log itself, at no charge.
            "diagnosticsProfile": {"bootDiagnostics": {"enabled": True}},
            "networkProfile": {
                "networkInterfaces": [{"id": interface, "properties": _DIES_WITH_IT}]
            },
        }
        if self.offer.market == "spot":
            # By default an evicted machine is only deallocated, and keeps its disk and quota.
            properties |= {"priority": "Spot", "evictionPolicy": "Delete"}
            properties["billingProfile"] = {"maxPrice": max_usd}
        if self.offer.prepaid:
            group = id_of(GROUPS, self.offer.prepaid.name)
            properties["capacityReservation"] = {"capacityReservationGroup": {"id": group}}
        elif pool.azure.placement_group and len(self._launch.boots) > 1:
            group = id_of("Microsoft.Compute/proximityPlacementGroups", pool.azure.placement_group)
            properties["proximityPlacementGroup"] = {"id": group}
        if pool.azure.encryption_at_host:
            properties["securityProfile"] = {"encryptionAtHost": True}
        body = self._common | self._zones | {"properties": properties}
        if pool.identity:
            identity = id_of("Microsoft.ManagedIdentity/userAssignedIdentities", pool.identity)
            body["identity"] = {"type": "UserAssigned", "userAssignedIdentities": {identity: {}}}
        return body

    def _disk(self) -> dict[str, Any]:
        """Return the settings of the boot disk, which takes the machine's tags as it is made."""
        disks = self._pool.disks_for(self.offer.type, self.offer.shape.gpus)
        managed: dict[str, Any] = {"storageAccountType": disks.type}
        if key := self._pool.disk_key:  # Without one, Azure encrypts with its own.
            key_set = self._api.id_of("Microsoft.Compute/diskEncryptionSets", key)
            managed["diskEncryptionSet"] = {"id": key_set}
        size = {"diskSizeGB": disks.gib, "managedDisk": managed, "caching": "ReadWrite"}
        return {"name": self.name, "createOption": "FromImage", **size, **_DIES_WITH_IT}

    def _system(self) -> dict[str, Any]:
        key = self._pool.azure.ssh_key or f"ssh-ed25519 {base64.b64encode(_NOBODYS_KEY).decode()}"
        keys = [{"path": f"/home/{_USER}/.ssh/authorized_keys", "keyData": key}]
        login = {"disablePasswordAuthentication": True, "ssh": {"publicKeys": keys}}
        return {
            "computerName": self.name,
            "adminUsername": _USER,
            "customData": base64.b64encode(self._boot["script"].encode()).decode(),
            "linuxConfiguration": login,
        }


def subnet_id(api: AzureApi, name: str, pool: AzurePool) -> str:
    """Return the subnet's id. With neither `network` nor `subnets`, it is the one the Terraform
    makes.
    """
    subnet = pool.subnets[0] if pool.subnets else "nodes"
    if subnet.startswith("/"):
        return subnet
    network = pool.network or f"burstlane-{pool_slug(name)}"
    return f"{api.id_of('Microsoft.Network/virtualNetworks', network)}/subnets/{subnet}"


def image_for(pool: AzurePool, gpu_model: str | None) -> str:
    if gpu_model is None:
        return pool.cpu_image or pool.image or CPU_IMAGE
    if gpu_model.startswith("MI"):
        return pool.image or AMD_GPU_IMAGE
    return pool.image or (V100_IMAGE if gpu_model == "V100" else GPU_IMAGE)


def image_reference(api: AzureApi, image: str) -> dict[str, str]:
    if image.lower().startswith("/communitygalleries/"):
        return {"communityGalleryImageId": image}
    if image.lower().startswith("/sharedgalleries/"):
        return {"sharedGalleryImageId": image}
    if ":" not in image:
        return {"id": api.id_of("Microsoft.Compute/images", image)}
    if image.count(":") != 3:
        problem = f"{image!r} is not an image. Write publisher:offer:sku:version, or its id"
        raise LaunchRefusedError("error", problem)
    return dict(zip(("publisher", "offer", "sku", "version"), image.split(":"), strict=True))


def statuses(machine: Resource) -> Mapping[str, str]:
    """Return each code of the machine's instance view, with its message."""
    listed = machine["properties"].get("instanceView", {}).get("statuses", ())
    return {status["code"]: status.get("message", "") for status in listed if "code" in status}


def is_down(machine: Resource) -> bool:
    """Return whether the machine is powered off.

    One shut down from inside is still billed in full.
    """
    return not _DOWN.isdisjoint(statuses(machine))


def describe(machine: Resource, *, down: bool) -> Machine:
    properties, tags = machine["properties"], machine["tags"]
    started_at = datetime.fromisoformat(properties["timeCreated"]).timestamp()
    state = properties.get("provisioningState")
    if state == "Deleting":
        return machine_of(machine["name"], tags, started_at, time.time())
    stopped = state == "Failed" or (down and state != "Creating")
    return machine_of(machine["name"], tags, started_at, stopped=stopped)
