"""This module deletes burstlane's machines whose lease is over.

It runs in AWS Lambda, once a minute.

It stands alone: `burstlane export terraform` copies this file, and Lambda provides boto3.
"""

import time
from typing import Any

import boto3
from botocore.exceptions import ClientError

# A healthy node has destroyed itself by then, and a renewal has had time to reach its tag.
GRACE_S = 120

_LEASE_END = "burstlane-lease-end"
_MARKS = {"burstlane-installation", "burstlane-pool", "burstlane-node"}
_LIVE = ["pending", "running", "stopping", "stopped"]


def handler(event: object, context: object) -> dict[str, list[str]]:
    return {"deleted": reap(boto3.client("ec2"), time.time())}


def reap(ec2: Any, now: float) -> list[str]:
    """Delete burstlane's instances whose lease has ended, and return their ids."""
    wanted = [
        {"Name": "tag-key", "Values": ["burstlane-installation"]},
        {"Name": "instance-state-name", "Values": _LIVE},
    ]
    pages = ec2.get_paginator("describe_instances").paginate(Filters=wanted)
    deleted, failed = [], []
    for instance in list(pages.search("Reservations[].Instances[]")):
        name = instance["InstanceId"]
        tags = {tag["Key"]: tag.get("Value", "") for tag in instance.get("Tags", ())}
        # With its tag removed or mangled, a machine has no lease.
        lease = tags.get(_LEASE_END, "")
        lease_end = int(lease) if lease.isascii() and lease.isdigit() else 0
        if not tags.keys() >= _MARKS or now < lease_end + GRACE_S:
            continue
        try:
            ec2.terminate_instances(InstanceIds=[name])  # One bad id would fail a whole batch.
        except ClientError as error:
            if error.response["Error"]["Code"] != "InvalidInstanceID.NotFound":
                failed.append(f"{name}: {error}")
        else:
            print(f"Deleted {name}, node {tags['burstlane-node']}: its lease ended at {lease!r}")
            deleted.append(name)
    if failed:
        raise RuntimeError("; ".join(failed))  # It shows in the function's Errors metric.
    return deleted
