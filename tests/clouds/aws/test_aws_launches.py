"""What is particular to AWS: the request, each refusal, credentials, the checks and the reaper."""

import time
from dataclasses import replace

import pytest

from burstlane.clouds.aws import reaper
from burstlane.clouds.aws.names import CPU_IMAGE, GPU_IMAGE, REAPER, can_boot
from burstlane.clouds.cloud import CloudError, CredentialsError, LaunchRefusedError, NotSentError
from tests.support.aws import Refusal
from tests.support.launches import launch_of

pytestmark = pytest.mark.cloud


def failing(action, *refusal):
    def hook(call):
        if call.action == action:
            raise Refusal(*refusal)

    return hook


def test_by_default_a_node_is_private_encrypted_tagged_and_dies_when_it_powers_off(aws):
    cloud = aws.cloud(tags={"cost-centre": "r&d"})
    launch = launch_of(cloud, "n1", checkpoint="s3://b/" + "x" * 300)
    cloud.launch(replace(launch, offer=replace(launch.offer, ceiling=750_000)))
    (call,) = aws.sent("RunInstances")
    assert {
        "NetworkInterface.1.AssociatePublicIpAddress": "false",
        "BlockDeviceMapping.1.Ebs.Encrypted": "true",
        "BlockDeviceMapping.1.Ebs.VolumeSize": "187",
        "MetadataOptions.HttpTokens": "required",
        "InstanceMarketOptions.SpotOptions.SpotInstanceType": "one-time",
        "InstanceMarketOptions.SpotOptions.MaxPrice": "0.750000",
    }.items() <= call.parameters.items()
    for kind in ("instance", "volume", "network-interface", "spot-instances-request"):
        wanted = {"environment": "burst", "team": "vision", "cost-centre": "r&d", "Name": "n1"}
        assert wanted.items() <= call.tags_for(kind).items()
    assert "SECRET" not in str(aws.calls)
    assert [request.parameters["Name"] for request in aws.sent("GetParameter")] == [GPU_IMAGE]

    aws.power_off("n1")
    (machine,) = cloud.machines()
    assert (machine.end_reason, aws.billing()) == ("lease", [])
    assert cloud.machines()[0].ended_at == machine.ended_at  # AWS gives no time for it.


def test_a_node_without_gpus_boots_plain_ubuntu(aws):
    cloud = aws.cloud()
    launch = launch_of(cloud, "n1", market="on-demand")
    shape = replace(launch.offer.shape, gpus=0, gpu_model=None)
    cloud.launch(replace(launch, offer=replace(launch.offer, type="m6i.large", shape=shape)))
    assert [request.parameters["Name"] for request in aws.sent("GetParameter")] == [CPU_IMAGE]
    assert aws.instance("n1").lifecycle is None


def test_offers_are_what_the_zones_sell_and_the_image_can_boot(aws):
    aws.not_sold = {("g5.2xlarge", "eu-west-2a")}
    offers = aws.cloud(types=["g5.xlarge", "g5.2x*"], markets="spot").offers()
    assert [(each_offer.type, each_offer.zone[-1], each_offer.price) for each_offer in offers] == [
        ("g5.xlarge", "a", 500_000),
        ("g5.xlarge", "b", 500_000),
        ("g5.2xlarge", "b", 600_000),
    ]
    pool = aws.config().pools["london"]
    types = (
        "g6e.xlarge",
        "p5.48xlarge",
        "m7i-flex.large",
        "g5g.xlarge",
        "m7gd.large",
        "p3.2xlarge",
    )
    assert [can_boot(pool, instance_type) for instance_type in types] == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("code", "status", "cause", "words"),
    [
        ("InsufficientInstanceCapacity", 500, "no-capacity", "sold out in eu-west-2a"),
        ("Unsupported", 400, "no-capacity", "does not sell"),
        ("InsufficientFreeAddressesInSubnet", 400, "no-capacity", "no free address"),
        ("SpotMaxPriceTooLow", 400, "no-capacity", "more than its lease allows"),
        ("MaxSpotInstanceCountExceeded", 400, "quota", "Service Quotas"),
        ("UnauthorizedOperation", 403, "credentials", "do not permit RunInstances"),
        ("InvalidGroup.NotFound", 400, "error", "InvalidGroup.NotFound"),
    ],
)
def test_each_refusal_has_its_cause_and_is_sent_once(aws, code, status, cause, words):
    cloud = aws.cloud()
    aws.on_call = failing("RunInstances", code, status)
    with pytest.raises(LaunchRefusedError, match=words) as refusal:
        cloud.launch(launch_of(cloud, "n1"))
    assert (refusal.value.cause, len(aws.sent("RunInstances"))) == (cause, 1)


def test_a_lost_reply_makes_no_second_machine_even_if_the_request_has_changed(aws):
    launch = launch_of(aws.cloud(), "n1")
    aws.late, aws.after_call = True, failing("RunInstances", "InternalError", 500)
    with pytest.raises(CloudError):
        aws.cloud().launch(launch)
    aws.after_call = lambda call: None
    changed = aws.cloud(disk_size="300GB")
    with pytest.raises(CloudError, match="IdempotentParameterMismatch"):
        changed.launch(launch)
    aws.settle()
    assert [listed.node for listed in changed.launch(launch)] == aws.nodes() == ["n1"]


def test_a_machine_that_aws_does_not_show_yet_is_not_taken_as_deleted(aws):
    cloud, aws.late = aws.cloud(), True
    (machine,) = cloud.launch(launch_of(cloud, "n1"))
    with pytest.raises(CloudError, match="does not show"):
        cloud.terminate(machine.id)
    cloud.terminate("i-0123456789abcdef0")


def test_a_page_that_fails_fails_the_listing(aws):
    cloud = aws.cloud()
    cloud.launch(launch_of(cloud, "n1", "n2", "n3"))

    def second_page(call):
        if "NextToken" in call.parameters:
            raise Refusal("InternalError", 500)

    aws.on_call = second_page
    with pytest.raises(CloudError):
        cloud.machines()


def test_a_capacity_block_is_left_before_aws_begins_to_clear_it(aws):
    cloud = aws.cloud(reservations=aws.reserve("cr-1", 1, ends_at=2e9))
    assert cloud.offers()[0].prepaid.ends_at == 2e9 - 30 * 60


@pytest.mark.parametrize(
    ("keys", "speed", "usd_a_month"),
    [({}, ("500", "3000"), 15), ({"disk_throughput": "1000MiB/s"}, ("1000", "4000"), 35 + 5)],
)
def test_the_disk_is_as_fast_as_the_pool_says_and_that_is_priced(aws, keys, speed, usd_a_month):
    cloud = aws.cloud(**keys)
    cloud.launch(launch := launch_of(cloud, "n1"))
    asked = aws.sent("RunInstances")[0].parameters
    assert (
        tuple(asked[f"BlockDeviceMapping.1.Ebs.{key}"] for key in ("Throughput", "Iops")) == speed
    )
    assert launch.offer.disk_price == round((187 * 0.08 + usd_a_month) / 730 * 10**6)


def test_checks_name_what_has_no_price(aws):
    findings = aws.cloud(types=["g5.xlarge", "g6.xlarge"]).check()
    (found,) = (finding for finding in findings if finding.check == "offers")
    assert found.level == "warning" and "no on-demand price is known for g6.xlarge" in found.detail


def test_checks_say_what_a_direct_pools_firewall_lacks(aws):
    def firewall(**keys):
        return next(found for found in aws.cloud(**keys).check() if found.check == "firewall")

    assert firewall(joins=None).level == "failure"
    keys = aws.direct_keys()
    assert "gang would hang" in firewall(**keys).detail
    (group,) = keys["aws"]["security_groups"]
    members = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
    aws.client("ec2").authorize_security_group_ingress(GroupId=group, IpPermissions=[members])
    assert firewall(**keys).level == "ok"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"subnets": ["subnet-1"]}, "no subnet subnet-1 in eu-west-2. Correct `subnets`"),
        ({"network": "vpc-1"}, "is not in vpc-1"),
        ({"image": "ami-12345678"}, "no image ami-12345678 in eu-west-2. Set `image`"),
    ],
)
def test_a_key_that_names_nothing_is_named(aws, keys, words):
    cloud = aws.cloud(**keys)
    with pytest.raises(LaunchRefusedError, match=words):
        cloud.launch(launch_of(cloud, "n1"))
    assert aws.billing() == []


def test_a_subnet_in_a_local_zone_is_refused(aws):
    name = aws.pool_keys()["subnets"][0]
    subnet = aws.backend().get_subnet(name)
    zone, cloud = subnet._availability_zone, aws.cloud()
    subnet._availability_zone = type("Zone", (), {"name": "eu-west-2-waw-1a", "zone_id": "x"})
    try:
        with pytest.raises(LaunchRefusedError, match="country is unknown"):
            cloud.launch(launch_of(cloud, "n1"))
    finally:
        subnet._availability_zone = zone


def test_credentials_are_read_again_after_they_have_failed(aws, monkeypatch):
    with monkeypatch.context() as without:
        without.delenv("AWS_ACCESS_KEY_ID")
        without.delenv("AWS_SECRET_ACCESS_KEY")
        cloud = aws.cloud()
        with pytest.raises(CredentialsError, match="no AWS credentials"):
            cloud.machines()
    assert cloud.machines() == []


def test_a_role_is_assumed_once_and_signs_the_calls(aws):
    cloud = aws.cloud(aws={"role": "arn:aws:iam::123456789012:role/burstlane-controller"})
    assert cloud.machines() == cloud.leftovers() == []
    assert [request.action for request in aws.calls if request.access_key == "testing"] == [
        "AssumeRole"
    ]


def test_a_region_out_of_reach_still_has_offers_and_says_that_nothing_was_sent(aws):
    cloud = aws.cloud(endpoint="http://127.0.0.1:1")
    with pytest.raises(NotSentError, match="did not answer"):
        cloud.launch(launch_of(cloud, "n1"))


def test_checks_find_a_closed_network_a_low_quota_and_no_reaper(aws):
    def problems():
        return {finding.check: finding for finding in aws.cloud().check() if finding.level != "ok"}

    aws.quotas = {"L-3819A6DF": 4}
    found = problems()
    assert {name: value.level for name, value in found.items()} == {
        "network": "failure",
        "quota": "warning",
        "reaper": "warning",
    }
    assert "--quota-code L-3819A6DF --desired-value 32" in found["quota"].fix
    assert "budgets depend on the controller" in found["reaper"].detail
    aws.quotas = {"L-3819A6DF": 0, "L-DB2E81BA": 0}
    assert problems()["quota"].level == "failure"

    ec2, events, keys = aws.client("ec2"), aws.client("events"), aws.pool_keys()
    table = ec2.create_route_table(VpcId=keys["network"])["RouteTable"]["RouteTableId"]
    gateway = ec2.create_vpn_gateway(Type="ipsec.1")["VpnGateway"]["VpnGatewayId"]
    ec2.create_route(RouteTableId=table, DestinationCidrBlock="192.168.0.0/16", GatewayId=gateway)
    for subnet in keys["subnets"]:
        ec2.associate_route_table(RouteTableId=table, SubnetId=subnet)
    events.put_rule(Name=REAPER, ScheduleExpression="rate(1 minute)", State="ENABLED")
    target = {"Id": "1", "Arn": "arn:aws:lambda:eu-west-2:123456789012:function:burstlane-reaper"}
    events.put_targets(Rule=REAPER, Targets=[target])
    aws.quotas = {}
    assert problems() == {}
    events.disable_rule(Name=REAPER)
    assert "switched off" in problems()["reaper"].detail


def test_the_reaper_deletes_only_our_machines_that_are_past_their_lease(aws, monkeypatch):
    cloud, ec2 = aws.cloud(), aws.client("ec2")
    names = ("over", "stopped", "mangled", "in-grace", "renewed")
    ids = {listed.node: listed.id for listed in cloud.launch(launch_of(cloud, *names))}
    for name in ("over", "stopped"):
        cloud.renew(ids[name], time.time() - reaper.GRACE_S - 5)
    cloud.renew(ids["in-grace"], time.time() - 5)
    ec2.stop_instances(InstanceIds=[ids["stopped"]])
    ec2.create_tags(Resources=[ids["mangled"]], Tags=[{"Key": "burstlane-lease-end", "Value": "x"}])
    lookalike = [{"Key": "burstlane-installation", "Value": "the server itself"}]
    tagged = [{"ResourceType": "instance", "Tags": lookalike}]
    ec2.run_instances(ImageId=aws.image(), MinCount=1, MaxCount=1, TagSpecifications=tagged)
    assert [listed.node for listed in cloud.machines() if listed.stopped] == ["stopped"]

    monkeypatch.setenv("AWS_ENDPOINT_URL", aws.url)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-2")
    assert len(reaper.handler({}, None)["deleted"]) == 3
    assert aws.nodes() == ["", "in-grace", "renewed"]
