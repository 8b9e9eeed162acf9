"""This module decides a recorded call as IAM does: some statement must allow it, and none deny
it.
"""

from fnmatch import fnmatchcase

from tests.support.aws import ACCOUNT

_OF_ID = {"i": "instance", "vol": "volume", "eni": "network-interface", "sg": "security-group"}
_TARGET = "CapacityReservationSpecification.CapacityReservationTarget.CapacityReservationId"


def refusals(policies, call):
    """Return the (action, resource) pairs of the call that the policies do not allow."""
    statements = [statement for policy in policies for statement in policy["Statement"]]
    refused = []
    for action, resource, keys in _questions(call):
        keys = keys | {"aws:RequestedRegion": call.region}
        effects = {
            statement["Effect"]
            for statement in statements
            if _applies(statement, action, resource, keys)
        }
        if effects != {"Allow"}:
            refused.append((action, resource))
    return refused


def _questions(call):
    given, action = call.parameters, f"{call.service}:{call.action}"
    arn = f"arn:aws:{call.service}:{call.region}:{ACCOUNT}:"
    if action == "sts:GetCallerIdentity":  # It needs no permission.
        return
    if call.action == "RunInstances":
        yield from _launch(call, arn)
    elif call.action == "GetParameter":
        yield action, f"arn:aws:ssm:{call.region}::parameter{given['Name']}", {}
    elif call.service == "events":
        yield action, f"{arn}rule/{given.get('Name') or given['Rule']}", {}
    elif call.action.startswith(("Describe", "Get")) and call.action != "GetConsoleOutput":
        yield action, "*", {}
    else:
        names = (
            "InstanceId",
            "GroupId",
            "InstanceId.1",
            "ResourceId.1",
            "VolumeId",
            "NetworkInterfaceId",
        )
        name = next(given[key] for key in names if key in given)
        keys = {f"aws:ResourceTag/{key}": value for key, value in call.resource_tags.items()}
        yield (
            action,
            f"{arn}{_OF_ID[name.split('-')[0]]}/{name}",
            keys | _asked(call.tags_under("")),
        )


def _launch(call, arn):
    given = call.parameters
    made = {
        "instance": {
            "ec2:InstanceType": given["InstanceType"],
            "ec2:MetadataHttpTokens": given.get("MetadataOptions.HttpTokens", "optional"),
        },
        "volume": {"ec2:Encrypted": given.get("BlockDeviceMapping.1.Ebs.Encrypted", "false")},
        "network-interface": {
            "ec2:AssociatePublicIpAddress": given["NetworkInterface.1.AssociatePublicIpAddress"]
        },
    }
    if given.get("InstanceMarketOptions.MarketType") == "spot":
        made["spot-instances-request"] = {}
    for kind, keys in made.items():
        asked = _asked(call.tags_for(kind))
        yield "ec2:RunInstances", f"{arn}{kind}/*", keys | asked
        if asked:
            yield "ec2:CreateTags", f"{arn}{kind}/*", asked | {"ec2:CreateAction": "RunInstances"}
    yield "ec2:RunInstances", f"arn:aws:ec2:{call.region}::image/{given['ImageId']}", {}
    used = {
        "subnet": given["NetworkInterface.1.SubnetId"],
        "security-group": given.get("NetworkInterface.1.SecurityGroupId.1", "sg-default"),
        "capacity-reservation": given.get(_TARGET),
        "placement-group": given.get("Placement.GroupName"),
    }
    yield from (
        ("ec2:RunInstances", f"{arn}{kind}/{used_id}", {})
        for kind, used_id in used.items()
        if used_id
    )
    if profile := given.get("IamInstanceProfile.Name"):
        passed = {"iam:PassedToService": "ec2.amazonaws.com"}
        yield "iam:PassRole", f"arn:aws:iam::{ACCOUNT}:role/{profile}", passed
    if key := given.get("BlockDeviceMapping.1.Ebs.KmsKeyId"):
        via = {"kms:ViaService": f"ec2.{call.region}.amazonaws.com"}
        yield from (
            (f"kms:{action}", key, via)
            for action in ("CreateGrant", "GenerateDataKeyWithoutPlaintext")
        )


def _asked(tags):
    keys = {f"aws:RequestTag/{key}": value for key, value in tags.items()}
    return keys | ({"aws:TagKeys": list(tags)} if tags else {})


def _applies(statement, action, resource, keys):
    return (
        any(fnmatchcase(action, pattern) for pattern in statement["Action"])
        and any(fnmatchcase(resource, pattern) for pattern in statement["Resource"])
        and all(
            _holds(operator, keys.get(key), [wanted] if isinstance(wanted, str) else wanted)
            for operator, tests in statement.get("Condition", {}).items()
            for key, wanted in tests.items()
        )
    )


def _holds(operator, value, wanted):
    return {
        "StringEquals": lambda: value in wanted,
        "Bool": lambda: value in wanted,
        "BoolIfExists": lambda: value is None or value in wanted,
        "StringNotEquals": lambda: value not in wanted,
        "StringLike": lambda: (
            value is not None and any(fnmatchcase(value, pattern) for pattern in wanted)
        ),
        "Null": lambda: (value is None) == (wanted == ["true"]),
        "ForAllValues:StringEquals": lambda: set(value or ()) <= set(wanted),
    }[operator]()
