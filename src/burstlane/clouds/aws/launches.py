"""This module builds one node's RunInstances request, and says what each refusal of it means."""

import hashlib
from collections.abc import Mapping
from decimal import Decimal

from burstlane.clouds import tags
from burstlane.clouds.aws.access import AwsError
from burstlane.clouds.aws.region import Item, is_capacity_block
from burstlane.clouds.cloud import LaunchRefusedError
from burstlane.model.fleet import Offer
from burstlane.model.providers.aws import AwsPool

MAX_USER_DATA = 16 * 1024
_MAX_TAG_VALUE = 256

_SOLD_OUT = {"InsufficientInstanceCapacity", "InsufficientCapacity", "InsufficientHostCapacity"}
_SOLD_OUT |= {"InsufficientReservedInstanceCapacity", "UnfulfillableCapacity"}
_SOLD_OUT |= {"InsufficientVolumeCapacity", "ReservationCapacityExceeded"}
_QUOTA = {"VcpuLimitExceeded", "MaxSpotInstanceCountExceeded", "InstanceLimitExceeded"}
_QUOTA |= {"VolumeLimitExceeded", "NetworkInterfaceLimitExceeded", "AddressLimitExceeded"}


def request_for(
    pool: AwsPool,
    offer: Offer,
    node_tags: Mapping[str, str],
    script: str,
    subnet: Item,
    image: Item,
    usd_rate: Decimal,
) -> Item:
    """Return the RunInstances request for one node. Its client token makes a repeat harmless."""
    if len(script.encode()) > MAX_USER_DATA:
        problem = f"The boot script has {len(script.encode()):,} bytes, and AWS takes 16 KB"
        raise LaunchRefusedError("error", f"{problem}. Shorten the server's chain of certificates.")
    name, spot = node_tags[tags.NODE], offer.market == "spot"
    fitted = [
        {"Key": key, "Value": value[:_MAX_TAG_VALUE]}
        for key, value in sorted({**node_tags, "Name": name}.items())
    ]
    kinds = ["instance", "volume", "network-interface"] + ["spot-instances-request"] * spot
    interface = {
        "DeviceIndex": 0,
        "SubnetId": subnet["SubnetId"],
        "AssociatePublicIpAddress": pool.public_address,  # whatever the subnet's default
        "DeleteOnTermination": True,
    }
    if pool.aws.security_groups:
        interface["Groups"] = list(pool.aws.security_groups)
    request: Item = {
        "ClientToken": hashlib.sha256(
            f"{node_tags[tags.INSTALLATION]}/{name}".encode()
        ).hexdigest(),
        "MinCount": 1,
        "MaxCount": 1,
        "InstanceType": offer.type,
        "ImageId": image["ImageId"],
        "UserData": script,
        "NetworkInterfaces": [interface],
        "BlockDeviceMappings": _disks(pool, offer, image),
        "InstanceInitiatedShutdownBehavior": "terminate",
        # One hop keeps the boot script and the node's role from containers.
        "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1},
        "TagSpecifications": [{"ResourceType": kind, "Tags": fitted} for kind in kinds],
    }
    if pool.identity:
        key = "Arn" if pool.identity.startswith("arn:") else "Name"
        request["IamInstanceProfile"] = {key: pool.identity}
    if spot:
        terms = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        if offer.ceiling:  # The lease was drawn at this price, so AWS may charge no more.
            terms["MaxPrice"] = f"{Decimal(offer.ceiling) / usd_rate / 10**6:.6f}"
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": terms}
    return request


def on_reservation(request: Item, reservation: Item) -> Item:
    target = {"CapacityReservationId": reservation["CapacityReservationId"]}
    request = request | {"CapacityReservationSpecification": {"CapacityReservationTarget": target}}
    if is_capacity_block(reservation):
        request["InstanceMarketOptions"] = {"MarketType": "capacity-block"}
    return request


def refusal_of(error: AwsError, offer: Offer, region: str) -> LaunchRefusedError | None:
    """Return the refusal that an error means, or None if the machine may exist all the same."""
    code, what = error.code, f"{offer.market} {offer.type}"
    if code in _SOLD_OUT:
        return LaunchRefusedError("no-capacity", f"{what} is sold out in {offer.zone} ({code})")
    if code == "Unsupported":
        return LaunchRefusedError("no-capacity", f"{offer.zone} does not sell {what} ({code})")
    if code == "SpotMaxPriceTooLow":
        problem = f"{what} in {offer.zone} now costs more than its lease allows ({code})"
        return LaunchRefusedError("no-capacity", f"{problem}; see `burstlane offers --refresh`")
    if code == "InsufficientFreeAddressesInSubnet":
        problem = f"the subnet in {offer.zone} has no free address ({code}); use a larger one"
        return LaunchRefusedError("no-capacity", problem)
    if code in _QUOTA:
        problem = f"the AWS account's quota for {what} in {region} is used up ({code})"
        return LaunchRefusedError("quota", f"{problem}; ask for more in Service Quotas")
    if error.status >= 500 or code.startswith("Idempotent") or code == "RequestTimeout":
        return None
    return LaunchRefusedError(
        "error", f"{error} Correct the pool's keys; `burstlane doctor` helps."
    )


def _disks(pool: AwsPool, offer: Offer, image: Item) -> list[Item]:
    """Return a mapping for each of the image's disks, since one left out keeps the image's
    settings.

    A type's local NVMe disks need no mapping: they are always attached.
    """
    disks = pool.disks_for(offer.type, offer.shape.gpus)
    root = image.get("RootDeviceName", "/dev/sda1")
    sizes = {root: 0} | {
        mapping["DeviceName"]: mapping["Ebs"].get("VolumeSize", 0)
        for mapping in image.get("BlockDeviceMappings", ())
        if "Ebs" in mapping
    }
    sizes[root] = max(sizes[root], disks.gib)
    every: Item = {"VolumeType": disks.type, "Encrypted": True, "DeleteOnTermination": True}
    if pool.disk_key:
        every["KmsKeyId"] = pool.disk_key
    volumes = {
        device: every | ({"VolumeSize": size} if size else {}) for device, size in sizes.items()
    }
    volumes[root] |= {"Throughput": disks.mibps, "Iops": disks.iops}
    return [{"DeviceName": device, "Ebs": volume} for device, volume in volumes.items()]
