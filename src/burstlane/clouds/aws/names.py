"""This module says what the module, its checks and its Terraform have to agree on.

It needs no SDK.
"""

import re

from burstlane.model.providers.aws import AwsPool

REAPER = "burstlane-reaper"
NODE_ROLE = "burstlane-node"

# Public parameters, which AWS and Canonical keep pointing at their newest image in each region.
GPU_IMAGE = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"  # noqa: E501  # fmt: skip
CPU_IMAGE = "/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id"

_ARM = re.compile(r"[a-z]+\d+g[a-z]*\.|a1\.|.*-gb\d")
# Not NVIDIA's, or older than its open driver supports.
_NEEDS_OWN_IMAGE = re.compile(r"(p2|p3|p3dn|g2|g3|g3s|g4ad|(dl|inf|trn)\d\w*)\.")


def image_for(pool: AwsPool, *, gpus: bool) -> str:
    """Return the id of the pool's image, or the name of a parameter that holds it."""
    return (pool.image or GPU_IMAGE) if gpus else (pool.cpu_image or pool.image or CPU_IMAGE)


def can_boot(pool: AwsPool, instance_type: str) -> bool:
    """Return whether the type is x86-64, as the supervisor needs, and has an image with its
    driver.
    """
    if _ARM.match(instance_type):
        return False
    return pool.image is not None or not _NEEDS_OWN_IMAGE.match(instance_type)
