"""This module describes Amazon Web Services: its descriptor, and the pool type for `cloud: aws`."""

from decimal import Decimal

from pydantic import Field

from burstlane.model.config.cloud_keys import Reference
from burstlane.model.config.pools import CloudPool
from burstlane.model.providers.disks import Disks, throughput_mibps
from burstlane.model.providers.provider import BucketKind, EgressPrices, Provider, regions_from
from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.fields import Several

# A region's prefix says nothing about its country: eu-west-2 is not in the EU.
_REGIONS = """
AE me-central-1; AU ap-southeast-2 ap-southeast-4; BH me-south-1; BR sa-east-1;
CA ca-central-1 ca-west-1; CH eu-central-2; CN cn-north-1 cn-northwest-1;
DE eu-central-1 eusc-de-east-1; ES eu-south-2; FR eu-west-3; GB eu-west-2; HK ap-east-1;
ID ap-southeast-3; IE eu-west-1; IL il-central-1; IN ap-south-1 ap-south-2; IT eu-south-1;
JP ap-northeast-1 ap-northeast-3; KR ap-northeast-2; MX mx-central-1; MY ap-southeast-5;
NZ ap-southeast-6; SE eu-north-1; SG ap-southeast-1; TH ap-southeast-7; TW ap-east-2;
US us-east-1 us-east-2 us-west-1 us-west-2 us-gov-east-1 us-gov-west-1; ZA af-south-1
"""
_FREE_MIBPS = 125

AWS = Provider(
    name="aws",
    libraries=("botocore",),
    regions=regions_from(_REGIONS),
    # Local Zones are left out: eu-central-1-waw-1a is in Poland, not Germany.
    zone_pattern="{region}[a-z]",
    zone_example="{region}a",
    egress=EgressPrices(Decimal("0.02"), Decimal("0.09")),
    price_tables="burstlane.clouds.aws",
    # Each market has its own API, and either may fail or be forbidden alone.
    price_feeds={
        "on_demand": "burstlane.clouds.aws.prices:on_demand",
        "spot": "burstlane.clouds.aws.prices:spot",
    },
    disk_usd_per_gib={"gp3": "0.08"},
    least_billed_s=60,
    caps_spot_price=True,
    bill_name="AWS",
    bill_words=("aws", "amazon"),
    notice_s=120,
    notice_reader="burstlane.clouds.aws.notices:AwsNotices",
    power_off_ends_bill=True,
    bucket=BucketKind(
        "s3",
        locate="burstlane.clouds.aws.buckets:locate",
        options="burstlane.clouds.aws.buckets:options",
        endpoint_variables=("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    ),
    connector="burstlane.clouds.aws.connect.connector:AwsConnector",
    terraform="burstlane.clouds.aws.terraform:modules",
    endpoint_variable_prefix="AWS_ENDPOINT_URL",
    reserved_tag_prefixes=("aws:",),
    sweeps_unused_pools=False,
    private_keys=("aws.profile", "aws.role"),
)


class AwsSettings(Section):
    """The settings that only `cloud: aws` takes."""

    profile: Reference | None = None
    """A profile of the AWS config file. By default the SDK's usual chain of credentials is used."""
    role: Reference | None = None
    """The ARN of a role to assume with those credentials."""
    security_groups: Several[Reference] = Field(default=(), max_length=5)
    """The ids of the nodes' security groups. By default they get the network's default group."""
    placement_group: Reference | None = None
    """The name of a cluster placement group, in which the nodes of a gang are launched."""


class AwsPool(CloudPool):
    """A pool of EC2 instances."""

    provider = AWS

    aws: AwsSettings = AwsSettings()
    """The credentials, security groups and placement group to use on AWS."""

    def disks_for(self, instance_type: str, gpus: int) -> Disks:
        mibps = throughput_mibps(self.disk_throughput, gpus, _FREE_MIBPS)
        return Disks("gp3", self.disk_gib, self.disk_gib, mibps, _FREE_MIBPS)
