"""The `gcp` section of a burst pool."""

from typing import Annotated

from pydantic import Field

from burstlane.model.config.cloud_keys import Reference
from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.fields import Name, Several


class GcpSettings(Section):
    """What only `cloud: gcp` takes."""

    project: Annotated[str, Field(pattern=r"^[a-z][a-z0-9.:-]{0,99}$")] | None = None
    """The project's id. By default, that of the credentials."""
    disk_type: Name | None = None
    """By default pd-ssd with GPUs, else pd-balanced; hyperdisk-balanced where a type needs it."""
    local_ssd: bool = True
    """Gives direct G2 and A2 nodes a local SSD of 375 GiB for each GPU, as scratch space."""
    network_tags: Several[Name] = Field(default=(), max_length=60)
    """For the network's firewall rules. Every node has the tag `burstlane` too."""
    placement_policy: Reference | None = None
    """For gangs: the name of a compact placement policy in the region."""
