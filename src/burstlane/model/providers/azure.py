"""This module describes Microsoft Azure: its descriptor, and the pool type for `cloud: azure`."""

import math
from decimal import Decimal
from typing import Annotated, Self

from pydantic import Field, model_validator

from burstlane.model.config.cloud_keys import Reference
from burstlane.model.config.pools import CloudPool
from burstlane.model.providers.disks import Disks
from burstlane.model.providers.provider import (
    BucketKind,
    EgressPrices,
    Provider,
    SelfDeletion,
    regions_from,
)
from burstlane.model.yaml.documents import KeyProblem, Section
from burstlane.model.yaml.fields import Name

_REGIONS = """
AE uaenorth uaecentral; AT austriaeast;
AU australiaeast australiasoutheast australiacentral australiacentral2; BE belgiumcentral;
BR brazilsouth brazilsoutheast; CA canadacentral canadaeast; CH switzerlandnorth switzerlandwest;
CL chilecentral; DE germanywestcentral germanynorth; DK denmarkeast; ES spaincentral;
FR francecentral francesouth; GB uksouth ukwest; HK eastasia; ID indonesiacentral; IE northeurope;
IL israelcentral; IN centralindia southindia westindia jioindiawest jioindiacentral;
IT italynorth; JP japaneast japanwest; KR koreacentral koreasouth; MX mexicocentral;
MY malaysiawest; NL westeurope; NO norwayeast norwaywest; NZ newzealandnorth; PL polandcentral;
QA qatarcentral; SE swedencentral swedensouth; SG southeastasia;
US eastus eastus2 centralus northcentralus southcentralus westcentralus westus westus2 westus3;
ZA southafricanorth southafricawest
"""
# An Azure policy may give a machine a second identity. Unless the request for a token names the
# pool's own, the machine would get that one's token, or none.
_DELETE_THIS_MACHINE = r"""
flavor='Metadata: true' at=/metadata/identity/oauth2/token?api-version=2018-02-01
case $IDENTITY in %2F*) as="&msi_res_id=$IDENTITY" ;; *) as= ;; esac
about='/metadata/instance/compute/resourceId?api-version=2021-02-01&format=text'
id=$(metadata "$flavor" "$about") &&
    delete "$API$id?api-version=2024-07-01&forceDeletion=true" \
        "$(metadata "$flavor" "$at&resource=https://management.azure.com/$as")"
"""
_AGENTS_SERVICE = "168.63.129.16"

AZURE = Provider(
    name="azure",
    libraries=("azure-mgmt-compute",),
    regions=regions_from(_REGIONS),
    zone_pattern="[1-9]",
    zone_example="1",
    egress=EgressPrices(Decimal("0.02"), Decimal("0.087")),
    price_tables="burstlane.clouds.azure",
    price_feeds={"rates": "burstlane.clouds.azure.prices:rates"},
    disk_usd_per_gib={"Standard_LRS": "0.045", "StandardSSD_LRS": "0.075", "Premium_LRS": "0.15"},
    caps_spot_price=True,
    bill_name="Microsoft",
    bill_words=("microsoft", "azure"),
    notice_reader="burstlane.clouds.azure.notices:AzureNotices",
    # A machine that only powers off is billed in full, so it keeps trying for half an hour.
    self_deletion=SelfDeletion(_DELETE_THIS_MACHINE, "https://management.azure.com", tries=60),
    hides_identity=True,
    # The service for Azure's agents hands out the machine's custom data.
    private_services=((_AGENTS_SERVICE, 80), (_AGENTS_SERVICE, 32526)),
    # Machines outside one scale set can't reach each other by InfiniBand, and NCCL then fails
    # instead of using Ethernet.
    gang_variables={"NCCL_IB_DISABLE": 1},
    bucket=BucketKind(
        "az",
        locate="burstlane.clouds.azure.buckets:locate",
        options="burstlane.clouds.azure.buckets:options",
        endpoint_variables=("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
        account_variable="AZURE_STORAGE_ACCOUNT_NAME",
    ),
    connector="burstlane.clouds.azure.connect.connector:AzureConnector",
    terraform="burstlane.clouds.azure.terraform:modules",
    sweeps_unused_pools=False,
    public_keys=("azure.disk_type",),
    private_keys=("azure.subscription",),
)


class AzureSettings(Section):
    """The settings that only `cloud: azure` takes."""

    subscription: Name | None = None
    """The subscription's id. By default it is $AZURE_SUBSCRIPTION_ID."""
    resource_group: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.()-]{1,90}$")] | None = None
    """The resource group that holds the nodes. By default it is `burstlane-` and the pool's name,
    as in the exported Terraform."""
    disk_type: Name | None = None
    """The boot disk's type. By default it is Premium_LRS with GPUs, and StandardSSD_LRS without."""
    encryption_at_host: bool = False
    """Whether the disks' caches and the temporary disk are encrypted too. The subscription has to
    allow it."""
    ssh_key: Annotated[str, Field(pattern=r"^ssh-\S+ [ -~]+$", max_length=4000)] | None = None
    """A public key for the user `burstlane`. By default nobody can log in."""
    placement_group: Reference | None = None
    """A proximity placement group, in which the nodes of a gang are launched."""


class AzurePool(CloudPool):
    """A pool of Azure virtual machines."""

    provider = AZURE

    azure: AzureSettings = AzureSettings()
    """The subscription, resource group, disks and placement group to use on Azure."""

    @model_validator(mode="after")
    def _check_disk(self) -> Self:
        if self.disk_throughput:
            problem = "an Azure disk's speed follows from `disk_size` and `azure.disk_type`."
            raise KeyProblem(("disk_throughput",), f"{problem} Remove this key.")
        return self

    @property
    def location(self) -> tuple[str | None, ...]:
        return (*super().location, self.azure.subscription, self.azure.resource_group)

    def stock_ubuntu(self, gpu_model: str | None) -> str | None:
        release = super().stock_ubuntu(gpu_model)
        # Azure has drivers for these only in its older images.
        return "22.04" if release and (gpu_model or "").startswith(("V100", "MI")) else release

    def disks_for(self, instance_type: str, gpus: int) -> Disks:
        disk_type = self.azure.disk_type or ("Premium_LRS" if gpus else "StandardSSD_LRS")
        # Azure bills a disk as the next size that is a power of two.
        return Disks(disk_type, self.disk_gib, billed_gib=2 ** math.ceil(math.log2(self.disk_gib)))
