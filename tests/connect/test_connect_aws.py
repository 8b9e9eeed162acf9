"""`connect aws` and `disconnect`, against the AWS stand-in."""

import io
import json
import zipfile
from importlib.resources import files

import pytest

from tests.support.aws import ACCOUNT, LONDON, Refusal
from tests.support.aws_account import harness

pytestmark = pytest.mark.cloud

POOL = "aws-eu-west-2"
CONNECT = "connect aws --region eu-west-2 --budget 100"
EVERYTHING = {"bucket": 1, "role": 1, "function": 1, "rule": 1, "log-group": 1, "group": 1}


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    with harness(tmp_path_factory.mktemp("aws")) as account:
        yield account


@pytest.fixture
def aws(front, monkeypatch):
    front.start_afresh()
    monkeypatch.setenv("AWS_ENDPOINT_URL", front.url)
    return front


def bucket_of(laptop):
    return laptop.config().pools[POOL].store.url.removeprefix("s3://")


def test_a_laptop_with_no_config_gets_a_private_pool_and_can_take_it_all_back(aws, laptop):
    aws.role_delay = 3
    said = laptop.run(CONNECT, answers=["y"])
    assert "a private bucket" in said and "Cost: free" in said and "error" not in said
    config = laptop.config()
    pool = config.pools[POOL]
    assert pool.direct and pool.public_address and (pool.max_gpus, config.budget) == (4, 100)
    assert config.lanes[0].pools == ("home", POOL)
    assert aws.created() == EVERYTHING

    (group,) = aws.client("ec2").describe_security_groups(GroupIds=pool.aws.security_groups)[
        "SecurityGroups"
    ]
    (rule,) = group["IpPermissions"]
    assert not rule["IpRanges"] and rule["UserIdGroupPairs"][0]["GroupId"] == group["GroupId"]
    s3, bucket = aws.client("s3"), {"Bucket": bucket_of(laptop)}
    assert s3.get_bucket_location(**bucket)["LocationConstraint"] == LONDON
    assert all(s3.get_public_access_block(**bucket)["PublicAccessBlockConfiguration"].values())
    assert "Status" not in s3.get_bucket_versioning(**bucket)
    assert aws.sent("CreateServiceLinkedRole")

    from moto.awslambda.models import lambda_backends

    function = lambda_backends[ACCOUNT][LONDON].get_function("burstlane-reaper")
    deployed = zipfile.ZipFile(io.BytesIO(function.code_bytes)).read("reaper.py")
    assert deployed == files("burstlane.clouds.aws").joinpath("reaper.py").read_bytes()

    written = laptop.file.read_text()
    assert "Creating" not in laptop.run(CONNECT)
    assert (laptop.file.read_text(), aws.created()) == (written, EVERYTHING)

    laptop.run(f"disconnect {POOL}", answers=["y"])
    assert aws.created() == {}
    assert laptop.config().lanes[0].pools == ("home", "rehearsal")


def test_a_group_that_aws_does_not_show_yet_is_waited_for(aws, laptop):
    unseen = ["RunInstances", "AuthorizeSecurityGroupIngress"]

    def deny_it(call):
        if call.action in unseen and "sg-" in str(call.parameters):
            unseen.remove(call.action)
            raise Refusal("InvalidGroup.NotFound")

    aws.on_call = deny_it
    assert "error" not in laptop.run(f"{CONNECT} --yes") and not unseen


def test_nothing_is_created_unless_the_user_agrees(aws, laptop):
    assert "Add --yes" in laptop.run(CONNECT, expect=2)
    laptop.run(CONNECT, answers=["n"], expect=1)
    assert aws.created() == {} and not laptop.file.exists()


def test_zero_gpu_quota_gives_the_request_and_creates_nothing(aws, laptop):
    aws.quotas = dict.fromkeys(("L-DB2E81BA", "L-3819A6DF", "L-417A185B", "L-7212CCBC"), 0)
    said = laptop.run(f"{CONNECT} --yes", expect=1)
    assert (
        "--region eu-west-2 --service-code ec2 --quota-code L-3819A6DF --desired-value 16" in said
    )
    assert aws.created() == {}


def test_missing_rights_are_named_before_anything_is_created(aws, laptop):
    aws.forbidden = {"iam:CreateRole", "s3:CreateBucket"}
    assert "may not iam:CreateRole, s3:CreateBucket" in laptop.run(f"{CONNECT} --yes", expect=1)
    assert aws.created() == {}


def test_an_expired_sign_on_says_how_to_renew_it(aws, laptop, tmp_path, monkeypatch):
    profile = "sso_start_url = https://example.invalid/start\nsso_region = eu-west-2\n"
    profile += f"sso_account_id = {ACCOUNT}\nsso_role_name = Admin\n"
    (tmp_path / "aws-config").write_text(f"[profile work]\n{profile}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    said = laptop.run(f"{CONNECT} --set aws.profile=work", expect=1)
    assert "Run `aws sso login --profile work`" in said


def test_a_console_login_that_has_ended_says_how_to_renew_it(aws, laptop, tmp_path, monkeypatch):
    profile = f"[profile work]\nlogin_session = arn:aws:iam::{ACCOUNT}:user/admin\n"
    (tmp_path / "aws-config").write_text(profile)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path / "logins"))
    said = laptop.run(f"{CONNECT} --set aws.profile=work", expect=1)
    assert "Run `aws login --profile work`" in said


@pytest.mark.parametrize("then", ["connect", "disconnect"])
def test_a_run_that_stops_half_way_can_be_finished_or_undone(aws, laptop, then):
    aws.cut_off_default_network()

    failing = ["PutRule", "CreateRoute", "AuthorizeSecurityGroupIngress"]

    def fail(call):
        if call.action in failing:
            failing.remove(call.action)
            raise Refusal("InternalException", 500)

    aws.on_call = fail
    for _ in range(3):
        assert f"disconnect {POOL}" in laptop.run(f"{CONNECT} --yes", expect=1)
    assert aws.created()["group"] == 1 and not laptop.file.exists()
    if then == "connect":
        assert "error" not in laptop.run(f"{CONNECT} --yes")
        assert aws.created() == EVERYTHING | {"network": 1, "subnet": 3, "gateway": 1}
        assert laptop.config().pools[POOL].network
    laptop.run(f"disconnect {POOL} --yes")
    assert aws.created() == {}


def test_colleagues_in_one_account_share_only_the_reaper(aws, laptop, tmp_path, monkeypatch):
    laptop.run(f"{CONNECT} --yes")
    with monkeypatch.context() as colleague:
        colleague.setenv("BURSTLANE_HOME", str(tmp_path / "theirs"))
        aws.forbidden = {"iam:CreateRole", "iam:PutRolePolicy"}
        laptop.run(f"{CONNECT} --yes -c theirs.yaml")
        assert aws.created() == EVERYTHING | {"bucket": 2, "group": 2}
        laptop.run(f"disconnect {POOL} --yes -c theirs.yaml")
    assert aws.created() == EVERYTHING
    aws.client("s3").head_bucket(Bucket=bucket_of(laptop))


def test_disconnect_stops_for_machines_and_asks_before_it_deletes_data(aws, laptop):
    aws.cut_off_default_network()
    laptop.run(f"{CONNECT} --yes")
    ec2, s3, bucket = aws.client("ec2"), aws.client("s3"), bucket_of(laptop)
    s3.put_object(Bucket=bucket, Key="checkpoints/a", Body=b"weights")
    groups = laptop.config().pools[POOL].aws.security_groups
    launched = ec2.run_instances(
        ImageId=aws.image(), MinCount=1, MaxCount=1, SecurityGroupIds=groups
    )
    machine = launched["Instances"][0]["InstanceId"]
    assert machine in laptop.run(f"disconnect {POOL} --yes --delete-data", expect=1)
    ec2.terminate_instances(InstanceIds=[machine])

    assert "--delete-data or --keep-data" in laptop.run(f"disconnect {POOL} --yes", expect=2)
    assert aws.created().items() >= EVERYTHING.items() and POOL in laptop.config().pools
    laptop.run(f"disconnect {POOL}", answers=["y", "n"])
    assert aws.created() == {"bucket": 1} and POOL not in laptop.config().pools

    laptop.run(f"{CONNECT} --yes")
    assert s3.get_object(Bucket=bucket_of(laptop), Key="checkpoints/a")["Body"].read() == b"weights"
    laptop.run(f"disconnect {POOL} --yes --delete-data")
    assert aws.created() == {}


def test_what_happens_while_a_question_is_open_is_not_undone_by_the_answer(aws, laptop):
    def edit():
        laptop.file.write_text(f"{laptop.file.read_text()}# A colleague's line.\n")

    def launch():
        groups = laptop.config().pools[POOL].aws.security_groups
        aws.client("ec2").run_instances(
            ImageId=aws.image(), MinCount=1, MaxCount=1, SecurityGroupIds=groups
        )

    aws.cut_off_default_network()
    laptop.run("init")
    assert "edited meanwhile" in laptop.run(CONNECT, answers=["y"], meanwhile=edit, expect=1)
    laptop.run(CONNECT)
    for meanwhile, words in ((edit, "edited meanwhile"), (launch, "still use the pool's network")):
        line = f"disconnect {POOL} --delete-data"
        assert words in laptop.run(line, answers=["y"], meanwhile=meanwhile, expect=1)
        assert aws.created().items() >= EVERYTHING.items() and POOL in laptop.config().pools
    assert laptop.file.read_text().count("A colleague's line") == 2


def test_a_server_that_began_without_credentials_takes_the_pool_on(aws, live):
    signed_in = live.env | {"AWS_ENDPOINT_URL": aws.url, **aws.env}
    live.env = {name: value for name, value in signed_in.items() if "ACCESS_KEY" not in name}
    live.command("up")
    live.env = signed_in
    # With a proxy command, doctor asks nobody for this machine's public address.
    keys = ("--set=ssh.proxy_command=false %h", "--set=public_address=true")
    assert live.json(*CONNECT.split(), "--yes", *keys)["pool"] == POOL
    (plan,) = live.client.dry_run({"name": "train", "run": "true", "gpus": 1, "market": "spot"})
    assert POOL in {option["pool"] for option in plan["options"] if option["verdict"] != "refused"}
    report = json.loads(live.command("doctor", "--no-jobs", "--json", expect=None).stdout)
    passed = {
        finding["check"]
        for finding in report["findings"]
        if (finding["pool"], finding["level"]) == (POOL, "ok")
    }
    assert passed >= {"credentials", "network", "launch", "store", "bucket-region", "reaper"}
    live.command("disconnect", POOL, "--yes")
    assert aws.created() == {}
