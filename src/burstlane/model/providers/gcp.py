"""This module describes Google Cloud: its descriptor, and the pool type for `cloud: gcp`."""

from dataclasses import replace
from decimal import Decimal
from typing import Annotated

from pydantic import Field

from burstlane.model.config.cloud_keys import Reference
from burstlane.model.config.pools import CloudPool
from burstlane.model.providers.disks import Disks, throughput_mibps
from burstlane.model.providers.provider import (
    BucketKind,
    EgressPrices,
    Provider,
    SelfDeletion,
    regions_from,
)
from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.fields import Name, Several

_REGIONS = """
AU australia-southeast1 australia-southeast2; BE europe-west1; BR southamerica-east1;
CA northamerica-northeast1 northamerica-northeast2; CH europe-west6; CL southamerica-west1;
DE europe-west3 europe-west10; ES europe-southwest1; FI europe-north1; FR europe-west9;
GB europe-west2; HK asia-east2; ID asia-southeast2; IL me-west1; IN asia-south1 asia-south2;
IT europe-west8 europe-west12; JP asia-northeast1 asia-northeast2; KR asia-northeast3;
MX northamerica-south1; NL europe-west4; PL europe-central2; QA me-central1; SA me-central2;
SE europe-north2; SG asia-southeast1; TH asia-southeast3; TW asia-east1;
US us-central1 us-east1 us-east4 us-east5 us-south1 us-west1 us-west2 us-west3 us-west4;
ZA africa-south1
"""
_DELETE_THIS_MACHINE = r"""
flavor='Metadata-Flavor: Google' at=/computeMetadata/v1
project=$(metadata "$flavor" $at/project/project-id) &&
    zone=$(metadata "$flavor" $at/instance/zone) &&
    name=$(metadata "$flavor" $at/instance/name) &&
    delete "$API/compute/v1/projects/$project/zones/${zone##*/}/instances/$name" \
        "$(metadata "$flavor" $at/instance/service-accounts/default/token)"
"""

_NOTICE_S, LONG_NOTICE_S = 30, 120
NEEDS_HYPERDISK = ("a3-ultra", "a4", "c4", "g4", "n4")
_HYPERDISK, _HYPERDISK_FREE_MIBPS = "hyperdisk-balanced", 140
# These types take local SSDs without coming with any. One for each GPU is always allowed.
_TAKES_LOCAL_SSDS = ("a2-highgpu", "a2-megagpu", "g2-")
_MOST_LOCAL_SSDS, _LOCAL_SSD_GIB = 8, 375

GCP = Provider(
    name="gcp",
    libraries=("google-cloud-compute",),
    regions=regions_from(_REGIONS),
    zone_pattern="{region}-[a-z]",
    zone_example="{region}-a",
    egress=EgressPrices(Decimal("0.02"), Decimal("0.12")),
    price_tables="burstlane.clouds.gcp",
    price_feeds={"rates": "burstlane.clouds.gcp.prices:rates"},
    disk_usd_per_gib={
        "pd-standard": "0.04",
        "pd-balanced": "0.10",
        "pd-ssd": "0.17",
        _HYPERDISK: "0.08",
    },
    least_billed_s=60,
    bill_name="Google Cloud",
    bill_words=("google",),
    notice_s=_NOTICE_S,
    notice_reader="burstlane.clouds.gcp.notices:GcpNotices",
    # A machine that only powers off keeps its disk.
    self_deletion=SelfDeletion(_DELETE_THIS_MACHINE, "https://compute.googleapis.com"),
    hides_identity=True,
    bucket=BucketKind(
        "gs",
        locate="burstlane.clouds.gcp.buckets:locate",
        options="burstlane.clouds.gcp.buckets:options",
        endpoint_variables=("GOOGLE_BASE_URL",),
    ),
    connector="burstlane.clouds.gcp.connect.connector:GcpConnector",
    terraform="burstlane.clouds.gcp.terraform:modules",
    sweeps_unused_pools=False,
    public_keys=("gcp.disk_type",),
    private_keys=("gcp.project",),
)


class GcpSettings(Section):
    """The settings that only `cloud: gcp` takes."""

    project: Annotated[str, Field(pattern=r"^[a-z][a-z0-9.:-]{0,99}$")] | None = None
    """The project's id. By default it is the project of the credentials."""
    disk_type: Name | None = None
    """The boot disk's type. By default it is hyperdisk-balanced where the machine type needs that,
    and otherwise pd-ssd with GPUs and pd-balanced without."""
    local_ssd: bool = True
    """Whether direct G2 and A2 nodes get a local SSD of 375 GiB for each GPU, as scratch space."""
    network_tags: Several[Name] = Field(default=(), max_length=60)
    """Tags for the network's firewall rules to match. Every node has the tag `burstlane` too."""
    placement_policy: Reference | None = None
    """The name of a compact placement policy in the region, with which gangs are launched."""


class GcpPool(CloudPool):
    """A pool of Compute Engine instances."""

    provider = GCP

    gcp: GcpSettings = GcpSettings()
    """The project, disks, network tags and placement policy to use on Google Cloud."""

    @property
    def location(self) -> tuple[str | None, ...]:
        return (*super().location, self.gcp.project)

    @property
    def spot_shutdown_s(self) -> int:
        """Google has these two lengths, and its notice does not say which one a machine has."""
        return LONG_NOTICE_S if self.notice >= LONG_NOTICE_S else _NOTICE_S

    def disks_for(self, instance_type: str, gpus: int) -> Disks:
        usual_type = "pd-ssd" if gpus else "pd-balanced"
        if instance_type.startswith(NEEDS_HYPERDISK):
            usual_type = _HYPERDISK
        disks = Disks(self.gcp.disk_type or usual_type, self.disk_gib, self.disk_gib)
        if disks.type == _HYPERDISK:
            mibps = throughput_mibps(self.disk_throughput, gpus, _HYPERDISK_FREE_MIBPS)
            disks = replace(disks, mibps=mibps, free_mibps=_HYPERDISK_FREE_MIBPS)
        if self.direct and self.gcp.local_ssd and instance_type.startswith(_TAKES_LOCAL_SSDS):
            count = min(gpus, _MOST_LOCAL_SSDS)
            disks = replace(disks, local_ssds=count, local_ssd_gib=_LOCAL_SSD_GIB)
        return disks
