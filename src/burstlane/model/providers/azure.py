"""The `azure` section of a burst pool."""

from typing import Annotated

from pydantic import Field

from burstlane.model.config.cloud_keys import Reference
from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.fields import Name


class AzureSettings(Section):
    """What only `cloud: azure` takes."""

    subscription: Name | None = None
    """The subscription's id. By default $AZURE_SUBSCRIPTION_ID."""
    resource_group: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.()-]{1,90}$")] | None = None
    """Holds the nodes. By default `burstlane-` and the pool's name, as in the Terraform."""
    disk_type: Name | None = None
    """By default Premium_LRS with GPUs, else StandardSSD_LRS."""
    encryption_at_host: bool = False
    """Also encrypts the disks' caches and the temporary disk. The subscription has to allow it."""
    ssh_key: Annotated[str, Field(pattern=r"^ssh-\S+ [ -~]+$", max_length=4000)] | None = None
    """A public key for the user `burstlane`. By default nobody can log in."""
    placement_group: Reference | None = None
    """For gangs: a proximity placement group."""
