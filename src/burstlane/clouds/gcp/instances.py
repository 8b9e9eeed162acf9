"""This module says what an instance is to be, and what the cloud's record of one means."""

import time
from datetime import datetime
from typing import Any

from burstlane.clouds.cloud import Launch, Machine
from burstlane.clouds.gcp.api import GcpApi
from burstlane.clouds.gcp.labels import description_of, labels_of, tags_of
from burstlane.clouds.gcp.machine_types import T4, machine_type_of
from burstlane.clouds.gcp.reservations import on_reservation
from burstlane.clouds.prepaid import Reservation
from burstlane.clouds.resource_names import pool_slug, ssh_rule_name
from burstlane.clouds.tags import INSTALLATION, cloud_tags, machine_of
from burstlane.model.fleet import Offer
from burstlane.model.providers.disks import Disks
from burstlane.model.providers.gcp import LONG_NOTICE_S, NEEDS_HYPERDISK, GcpPool
from burstlane.model.wire.nodes import BootSpec

GPU_IMAGE = (
    "projects/ubuntu-os-accelerator-images/global/images/family/"
    "ubuntu-accelerator-2404-amd64-with-nvidia-580"
)
CPU_IMAGE = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64"
COMING = ("PENDING", "PROVISIONING", "STAGING")
# TERMINATED is Google's word for stopped: the disk is still there, and billed.
_DOWN = ("STOPPING", "STOPPED", "TERMINATED", "SUSPENDING", "SUSPENDED", "DEPROVISIONING")
_NEEDS_GVNIC = ("a3", "c3", *NEEDS_HYPERDISK)


def instance_body(
    name: str, pool: GcpPool, launch: Launch, boot: BootSpec, reservation: Reservation | None
) -> dict[str, Any]:
    """Return the body of the request that inserts one node's instance."""
    offer, tags = launch.offer, cloud_tags(launch, boot, pool.tags)
    marks = {"labels": labels_of(tags), "description": description_of(tags, pool.tags)}
    metadata = {"startup-script": boot["script"], "block-project-ssh-keys": "true"}
    own_tags = [ssh_rule_name(tags[INSTALLATION], offer.pool)] if pool.direct else []
    machine_type, disks = machine_type_of(offer.type), pool.disks_for(offer.type, offer.shape.gpus)
    local_ssds = disks.local_ssds
    if reservation:  # An instance has to have just what was reserved.
        local_ssds = len(reservation.record.specific_reservation.instance_properties.local_ssds)
    body = marks | {
        "name": name,
        "machine_type": f"zones/{offer.zone}/machineTypes/{machine_type.name}",
        "disks": [_boot_disk(name, pool, offer, disks, marks), *[_local_ssd(offer)] * local_ssds],
        "network_interfaces": [_interface(pool, offer)],
        "metadata": {"items": [{"key": key, "value": value} for key, value in metadata.items()]},
        "tags": {"items": ["burstlane", *own_tags, *pool.gcp.network_tags]},
        "scheduling": _scheduling(pool, offer),
    }
    if pool.identity:
        scopes = ["https://www.googleapis.com/auth/cloud-platform"]
        body["service_accounts"] = [{"email": pool.identity, "scopes": scopes}]
    if count := machine_type.attached_t4s:
        kind = f"zones/{offer.zone}/acceleratorTypes/{T4}"
        body["guest_accelerators"] = [{"accelerator_type": kind, "accelerator_count": count}]
    if (policy := pool.gcp.placement_policy) and len(launch.boots) > 1:
        body["resource_policies"] = [_path(f"regions/{pool.region}/resourcePolicies", policy)]
    return on_reservation(body, reservation) if reservation else body


def image_for(pool: GcpPool, has_gpus: bool) -> str:
    named = (pool.image or GPU_IMAGE) if has_gpus else (pool.cpu_image or pool.image or CPU_IMAGE)
    return _path("global/images", named)


def subnet_for(name: str, pool: GcpPool) -> str | None:
    """Return the pool's subnet, or None where the network picks it.

    With neither `network` nor `subnets`, it is the one that the Terraform makes.
    """
    if pool.network and not pool.subnets:
        return None
    subnet = pool.subnets[0] if pool.subnets else f"burstlane-{pool_slug(name)}"
    return _path(f"regions/{pool.region}/subnetworks", subnet)


def subnet_of(api: GcpApi, name: str, pool: GcpPool) -> Any:
    """Fetch the pool's subnet. In an automatic network, each subnet has the network's name."""
    path = subnet_for(name, pool) or pool.network or ""
    where = {"project": api.project_of(path), "region": pool.region}
    return api.call("Subnetworks", "get", **where, subnetwork=path.rpartition("/")[2])


def describe(instance: Any, *, is_deleted: bool) -> Machine:
    """Return an instance as a machine. STOPPING may be a deletion or a shutdown, so the caller says
    which.
    """
    machine_id = f"{instance.zone.rpartition('/')[2]}/{instance.name}"
    started_at = datetime.fromisoformat(instance.creation_timestamp).timestamp()
    is_down = instance.status in _DOWN
    if is_deleted and instance.status in ("STOPPING", "DEPROVISIONING"):
        # One that powered off has not been billed since, however late it is deleted.
        stopped_at = instance.last_stop_timestamp
        ended_at = datetime.fromisoformat(stopped_at).timestamp() if stopped_at else time.time()
        return machine_of(machine_id, tags_of(instance), started_at, ended_at, "released")
    return machine_of(machine_id, tags_of(instance), started_at, stopped=is_down)


def _local_ssd(offer: Offer) -> dict[str, Any]:
    parameters = {"disk_type": f"zones/{offer.zone}/diskTypes/local-ssd"}
    return {
        "type_": "SCRATCH",
        "interface": "NVME",
        "auto_delete": True,
        "initialize_params": parameters,
    }


def _boot_disk(
    name: str, pool: GcpPool, offer: Offer, disks: Disks, marks: dict[str, Any]
) -> dict[str, Any]:
    """Return the part of an insert that describes the boot disk."""
    disk: dict[str, Any] = {"boot": True, "auto_delete": True}
    disk["initialize_params"] = marks | {
        "disk_name": name,
        "source_image": image_for(pool, offer.shape.gpus > 0),
        "disk_size_gb": disks.gib,
        "disk_type": f"zones/{offer.zone}/diskTypes/{disks.type}",
    }
    if disks.mibps:
        speed = {"provisioned_throughput": disks.mibps, "provisioned_iops": disks.iops}
        disk["initialize_params"] |= speed
    if pool.disk_key:  # Without one, Google encrypts with its own.
        disk["disk_encryption_key"] = {"kms_key_name": pool.disk_key}
    return disk


def _interface(pool: GcpPool, offer: Offer) -> dict[str, Any]:
    interface: dict[str, Any] = {}
    if pool.network:
        interface["network"] = _path("global/networks", pool.network)
    if subnet := subnet_for(offer.pool, pool):
        interface["subnetwork"] = subnet
    if offer.type.startswith(_NEEDS_GVNIC):
        interface["nic_type"] = "GVNIC"
    if pool.public_address:  # An ephemeral one, which goes with the instance.
        interface["access_configs"] = [{"name": "public", "type_": "ONE_TO_ONE_NAT"}]
    return interface


def _scheduling(pool: GcpPool, offer: Offer) -> dict[str, Any]:
    """Return the part of an insert that chooses the market, and how the instance ends."""
    is_spot = offer.market == "spot"
    scheduling: dict[str, Any] = {
        "provisioning_model": "SPOT" if is_spot else "STANDARD",
        "on_host_maintenance": "TERMINATE" if is_spot or offer.shape.gpus else "MIGRATE",
        # A node can't enrol twice, so one that restarted would only cost money.
        "automatic_restart": False,
    }
    if is_spot:
        scheduling["instance_termination_action"] = "DELETE"
        if pool.spot_shutdown_s == LONG_NOTICE_S:
            scheduling["preemption_notice_duration"] = {"seconds": LONG_NOTICE_S}
    return scheduling


def _path(collection: str, reference: str) -> str:
    is_path = reference.startswith(("projects/", "https://", "global/", "regions/"))
    return reference if is_path else f"{collection}/{reference}"
