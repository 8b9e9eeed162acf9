"""This module writes IAM policies, as data: the least that the controller needs, and where
nothing may be launched.
"""

from collections.abc import Iterable
from typing import Any

from burstlane.clouds import tags
from burstlane.clouds.allowlists import pool_regions, tier_regions
from burstlane.clouds.aws.names import NODE_ROLE, REAPER, image_for
from burstlane.model.config.config import Config
from burstlane.model.providers.aws import AwsPool

Statement = dict[str, Any]

_TIER = f"aws:RequestTag/{tags.PREFIX}tier"
_READS = (
    *("CapacityReservations", "Images", "InstanceTypeOfferings", "Instances"),
    *("NetworkInterfaces", "RouteTables", "SpotPriceHistory", "Subnets", "Volumes"),
)


def controller_policy(config: Config) -> dict[str, Any]:
    """Return the IAM policy that lets the server rent and delete the config's machines, and no
    others.
    """
    named = config.pools_of(AwsPool)
    pools = list(named.values())
    here = {"aws:RequestedRegion": pool_regions(config, "aws")}
    ours = _on_our_machines(named, here)
    images = {image_for(pool, gpus=gpus) for pool in pools for gpus in (True, False)}
    roles = {NODE_ROLE, *(pool.identity.rpartition("/")[2] for pool in pools if pool.identity)}
    statements = [
        _allow(
            "Look",
            [*(f"ec2:Describe{subject}" for subject in _READS), "servicequotas:GetServiceQuota"],
            ["*"],
            StringEquals=here,
        ),
        # Served from three regions only. The call names no job and carries no data.
        _allow("ReadPrices", ["pricing:GetProducts"], ["*"]),
        _allow(
            "FindImages",
            ["ssm:GetParameter"],
            sorted(f"arn:*:ssm:*:*:parameter{image}" for image in images if image.startswith("/")),
            StringEquals=here,
        ),
        _allow(
            "SeeTheReaper",
            ["events:DescribeRule", "events:ListTargetsByRule"],
            [f"arn:*:events:*:*:rule/{REAPER}"],
            StringEquals=here,
        ),
        *_launching(named, here),
        _allow(
            "TagAtLaunch",
            ["ec2:CreateTags"],
            ["arn:*:ec2:*:*:*/*"],
            StringEquals=here | {"ec2:CreateAction": "RunInstances"},
        ),
        _allow(
            "RenewLeases",
            ["ec2:CreateTags"],
            _ec2("instance"),
            **ours,
            **{"ForAllValues:StringEquals": {"aws:TagKeys": [tags.LEASE_END]}},
        ),
        _allow(
            "DeleteOurOwn",
            ["ec2:TerminateInstances", "ec2:DeleteVolume", "ec2:DeleteNetworkInterface"],
            _ec2("instance", "volume", "network-interface"),
            **ours,
        ),
        _allow(
            "GiveNodesTheirRole",
            ["iam:PassRole"],
            sorted(f"arn:*:iam::*:role/{role}" for role in roles),
            StringEquals={"iam:PassedToService": "ec2.amazonaws.com"},
        ),
        _allow(
            "FirstSpotLaunch",
            ["iam:CreateServiceLinkedRole"],
            ["arn:*:iam::*:role/aws-service-role/spot.amazonaws.com/*"],
            StringEquals={"iam:AWSServiceName": "spot.amazonaws.com"},
        ),
        _allow(
            "UseTheDiskKeys",
            [
                *("kms:CreateGrant", "kms:Decrypt", "kms:DescribeKey"),
                *("kms:GenerateDataKeyWithoutPlaintext", "kms:ReEncrypt*"),
            ],
            sorted({_key_arn(pool.disk_key) for pool in pools if pool.disk_key}),
            StringLike={"kms:ViaService": "ec2.*.amazonaws.com"},
        ),
    ]
    return _policy([statement for statement in statements if statement["Resource"]])


def direct_policy(config: Config) -> dict[str, Any]:
    """Return what direct pools add. It stands apart, since a policy holds 6,144 characters.

    Port 22 is opened in the Terraform's group for the pool, or else in the first that it names.
    """
    pools = {name: pool for name, pool in config.pools_of(AwsPool).items() if pool.direct}
    here = {"aws:RequestedRegion": pool_regions(config, "aws")}
    rules = ["ec2:AuthorizeSecurityGroupIngress", "ec2:RevokeSecurityGroupIngress"]
    firsts = sorted({group for pool in pools.values() for group in pool.aws.security_groups[:1]})
    tagged = here | {f"aws:ResourceTag/{tags.POOL}": sorted(pools)}
    statements = [
        _allow("SeeGroups", ["ec2:DescribeSecurityGroups"], ["*"], StringEquals=here),
        _allow("OpenPort22", rules, _ec2("security-group"), StringEquals=tagged),
        _allow(
            "OpenPort22In", rules, [f"arn:*:ec2:*:*:security-group/{group}" for group in firsts]
        ),
        _allow(
            "ReadBootLogs",
            ["ec2:GetConsoleOutput"],
            _ec2("instance"),
            **_on_our_machines(pools, here),
        ),
    ]
    return _policy([statement for statement in statements if pools and statement["Resource"]])


def guard_rails(config: Config) -> dict[str, Any]:
    """Return a policy of denials alone, which serves for a role and for an organisation."""
    outside = {"aws:RequestedRegion": pool_regions(config, "aws")}
    tagged = {f"aws:RequestTag/{tags.INSTALLATION}": "false"}
    statements = [_deny_launch("OutsideThePools", Null=tagged, StringNotEquals=outside)]
    for number, (tier, regions) in enumerate(tier_regions(config, "aws").items(), 1):
        # The tag joins all of a job's tiers with `+`.
        conditions = {"StringLike": {_TIER: [tier, f"{tier}+*", f"*+{tier}", f"*+{tier}+*"]}}
        if regions:
            conditions["StringNotEquals"] = {"aws:RequestedRegion": regions}
        name = "".join(filter(str.isalnum, tier.title()))
        statements.append(_deny_launch(f"Tier{number}{name}", **conditions))
    return _policy(statements)


def _launching(named: dict[str, AwsPool], here: dict[str, list[str]]) -> list[Statement]:
    """Return the statements that allow a launch. AWS judges each of its resources separately."""
    pools, run = list(named.values()), ["ec2:RunInstances"]
    tagged = {
        "StringEquals": here | {f"aws:RequestTag/{tags.POOL}": sorted(named)},
        "Null": {
            f"aws:RequestTag/{key}": "false"
            for key in (tags.INSTALLATION, tags.NODE, tags.LEASE_END)
        },
    }
    machine: dict[str, Any] = {"ec2:MetadataHttpTokens": "required"}
    if all(pool.types for pool in pools):
        machine["ec2:InstanceType"] = sorted(
            {name for pool in pools for name in (*pool.types, *pool.reservations)}
        )
    private = {"BoolIfExists": {"ec2:AssociatePublicIpAddress": "false"}}
    subnets = {name for pool in pools for name in pool.subnets or ("*",)}
    using = _ec2("image", "snapshot", "security-group", "capacity-reservation", "placement-group")
    using += [
        f"arn:*:ec2:*:*:subnet/{subnet}"
        for subnet in (["*"] if "*" in subnets else sorted(subnets))
    ]
    return [
        _allow("LaunchMachines", run, _ec2("instance"), **tagged, StringLike=machine),
        _allow("LaunchDisks", run, _ec2("volume"), **tagged, Bool={"ec2:Encrypted": "true"}),
        _allow(
            "LaunchInterfaces",
            run,
            _ec2("network-interface"),
            **tagged,
            **({} if any(pool.public_address for pool in pools) else private),
        ),
        _allow("LaunchOnSpot", run, _ec2("spot-instances-request"), **tagged),
        _allow("LaunchUsing", run, using, StringEquals=here),
    ]


def _on_our_machines(pools: Iterable[str], here: dict[str, list[str]]) -> dict[str, Any]:
    return {
        "StringEquals": here | {f"aws:ResourceTag/{tags.POOL}": sorted(pools)},
        "Null": {f"aws:ResourceTag/{tags.INSTALLATION}": "false"},
    }


def _key_arn(key: str) -> str:
    """Return the ARN to allow for a disk key. An alias can't stand for its key in a policy."""
    if "alias/" in key:
        return "arn:*:kms:*:*:key/*"
    return key if key.startswith("arn:") else f"arn:*:kms:*:*:key/{key}"


def _ec2(*kinds: str) -> list[str]:
    return [f"arn:*:ec2:*:*:{kind}/*" for kind in kinds]


def _allow(name: str, actions: list[str], resources: list[str], **conditions: Any) -> Statement:
    statement = {"Sid": name, "Effect": "Allow", "Action": actions, "Resource": resources}
    return statement | ({"Condition": conditions} if conditions else {})


def _deny_launch(name: str, **conditions: Any) -> Statement:
    return _allow(name, ["ec2:RunInstances"], _ec2("instance"), **conditions) | {"Effect": "Deny"}


def _policy(statements: list[Statement]) -> dict[str, Any]:
    return {"Version": "2012-10-17", "Statement": statements}
