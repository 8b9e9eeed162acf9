"""The exported role, held against the calls that the module really makes."""

import json
import re
import time
from dataclasses import replace
from fnmatch import fnmatchcase

import pytest

from burstlane.cli.main import main
from burstlane.clouds.aws.cloud import AwsCloud
from burstlane.clouds.aws.terraform import modules
from burstlane.model.config.config import Config
from tests.support.aws import Refusal
from tests.support.iam import refusals
from tests.support.launches import launch_of
from tests.support.tofu import parse

pytestmark = pytest.mark.cloud

KEY = "arn:aws:kms:eu-west-2:123456789012:key/1234abcd"


def policies_of(config):
    files = modules(config)
    names = ("controller-policy.json", "direct-policy.json", "guard-rails.json")
    return [json.loads(files[name]) for name in names]


def config_of(aws, **regions):
    pools = {name: aws.pool_keys(region) | {"max_gpus": 8} for name, region in regions.items()}
    pools["home"] = {"engine": "slurm"}
    return Config.model_validate(aws.top_keys() | {"pools": pools, "tiers": {"eu": ["EU"]}})


def test_the_role_allows_each_call_that_the_module_makes_and_little_else(aws):
    aws.client("iam").create_instance_profile(InstanceProfileName="trainer")
    aws.client("events").put_rule(Name="burstlane-reaper", ScheduleExpression="rate(1 minute)")
    group = aws.backend().create_security_group("nodes", "nodes", aws.pool_keys()["network"]).id
    aws.reset()
    aws.reserve("cr-1", 2)
    config = aws.config(
        identity="trainer",
        disk_key=KEY,
        reservations={"g5.xlarge": "cr-1"},
        joins=None,
        aws={"security_groups": group, "placement_group": "gangs"},
    )
    priced = config.model_copy(update={"prices": config.prices.model_copy(update={"api": True})})

    def no_prices(call):
        if call.action in ("GetProducts", "DescribeSpotPriceHistory"):
            raise Refusal("InternalError", 500)

    aws.on_call = no_prices
    cloud = AwsCloud("london", priced, aws.folder, "ours")
    first, _ = cloud.launch(launch_of(cloud, "n1", "n2", market="on-demand", tier="uk-only"))
    cloud.launch(launch_of(cloud, "n3"))
    for address in ("192.0.2.1", "192.0.2.2"):
        cloud.admit([address])
    cloud.addresses(first.id)
    cloud.console(first.id)
    cloud.renew(first.id, time.time())
    cloud.terminate(first.id)
    aws.strand("n3")
    for leftover in cloud.leftovers():
        cloud.remove(leftover)
    cloud.check()

    policies = policies_of(config)
    assert [
        (request.action, no) for request in aws.calls if (no := refusals(policies, request))
    ] == []
    made = {f"{request.service}:{request.action}" for request in aws.calls}
    granted = {
        action
        for policy in policies
        for statement in policy["Statement"]
        for action in statement["Action"]
    }
    unused = {action for action in granted if not any(fnmatchcase(call, action) for call in made)}
    # AWS makes these on the caller's behalf during a launch.
    assert {action.partition(":")[0] for action in unused} == {"iam", "kms"}
    opening, reading = aws.sent("AuthorizeSecurityGroupIngress")[0], aws.sent("GetConsoleOutput")[0]
    assert refusals(policies, replace(opening, parameters={"GroupId": "sg-theirs"}))
    assert refusals(policies, replace(reading, resource_tags={}))
    assert all(len(json.dumps(document, separators=(",", ":"))) < 5120 for document in policies)


@pytest.mark.parametrize(
    ("region", "tier", "allowed"),
    [
        ("eu-west-2", "uk-only", True),
        ("eu-west-2", "eu", False),
        ("eu-west-2", "on-prem", False),
        ("eu-west-1", "eu+uk-or-eu", True),
        ("eu-west-1", "eu+uk-only", False),
        ("eu-central-2", "uk-or-eu", False),
        ("eu-central-2", None, True),
        ("us-east-1", None, False),
    ],
)
def test_the_role_allows_no_launch_outside_the_allowlist(aws, region, tier, allowed):
    regions = {"london": "eu-west-2", "dublin": "eu-west-1", "zurich": "eu-central-2"}
    config = config_of(aws, **regions)
    cloud = aws.cloud()
    cloud.launch(launch_of(cloud, "n1", **({"tier": tier} if tier else {})))
    # The same request, as a controller with a bug would send it elsewhere.
    call = replace(aws.sent("RunInstances")[0], region=region)
    assert (refusals(policies_of(config), call) == []) is allowed


def test_the_role_allows_no_laxer_machine_and_touches_nobody_elses(aws):
    cloud, policies = aws.cloud(), policies_of(aws.config())
    (machine,) = cloud.launch(launch_of(cloud, "n1"))
    cloud.renew(machine.id, 0)
    cloud.terminate(machine.id)
    launch, renewal, deletion = (
        aws.sent(action)[0] for action in ("RunInstances", "CreateTags", "TerminateInstances")
    )
    laxer = [
        {"NetworkInterface.1.AssociatePublicIpAddress": "true"},
        {"BlockDeviceMapping.1.Ebs.Encrypted": "false"},
        {"MetadataOptions.HttpTokens": "optional"},
        {"InstanceType": "p5.48xlarge"},
        {"NetworkInterface.1.SubnetId": "subnet-other"},
        {"IamInstanceProfile.Name": "admin"},
        {"TagSpecification.1.ResourceType": "none"},
    ]
    calls = [replace(launch, parameters=launch.parameters | request) for request in laxer]
    calls += [replace(request, resource_tags={"team": "vision"}) for request in (renewal, deletion)]
    calls += [replace(renewal, parameters=renewal.parameters | {"Tag.1.Key": "burstlane-pool"})]
    assert [bool(refusals(policies, request)) for request in calls] == [True] * len(calls)


def test_export_writes_terraform_that_parses_and_keeps_the_operators_changes(tmp_path, capsys):
    pools = {
        "home": {"engine": "slurm"},
        "london": {"cloud": "aws", "region": "eu-west-2", "max_gpus": 8},
        "1.dublin": {"cloud": "aws", "region": "eu-west-1", "max_gpus": 8, "zones": "eu-west-1b"},
    }
    pools["1.dublin"]["joins"] = "home"
    file, folder = tmp_path / "burstlane.yaml", tmp_path / "out"
    file.write_text(json.dumps({"server": {"store": str(tmp_path / "store")}, "pools": pools}))
    command = ["export", "terraform", "-c", str(file), "-o", str(folder)]
    assert main(command) == main(command) == 0
    written = [file for file in (folder / "aws").rglob("*") if file.is_file()]
    files = {str(file.relative_to(folder / "aws")): file.read_text() for file in written}
    parsed = parse(files, tmp_path / "parsed")
    kinds = {
        kind.strip('"')
        for document in parsed.values()
        for one in document.get("resource", ())
        for kind in one
    }
    assert {"aws_vpc_endpoint", "aws_s3_bucket", "aws_lambda_function", "aws_iam_role"} <= kinds
    joined, direct = (body for one in parsed["regions.tf"]["module"] for body in one.values())
    # Direct nodes need nothing that is billed by the hour, and reach S3 by its free gateway.
    parts = ("public_subnets", "nat_gateway", "interface_endpoints")
    assert [direct[part] for part in parts] == [True, False, []]
    assert joined["public_subnets"] is False and "var.nat_gateway" in joined["nat_gateway"]
    assert re.search(r'store += "s3://', files["main.tf"].partition('output "pool_keys"')[2])
    # A sealed node reaches its bucket only at a private address.
    variables = {
        key.strip('"'): value for one in parsed["main.tf"]["variable"] for key, value in one.items()
    }
    assert "s3" in [service.strip('"') for service in variables["interface_endpoints"]["default"]]

    (folder / "aws/main.tf").write_text("# mine\n")
    assert main(command) == 2
    assert "--force" in capsys.readouterr().err
    assert (folder / "aws/main.tf").read_text() == "# mine\n"
    assert main([*command, "--force"]) == 0
