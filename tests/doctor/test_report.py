"""These tests cover what `doctor` says of a direct pool, and what it keeps out of a bug report."""

import json
from http.server import BaseHTTPRequestHandler

import pytest

from burstlane.cli.commands.admin.doctor.redaction import redact
from burstlane.model.config.config import Config
from burstlane.operations.doctor.direct_health import check_direct_pools
from burstlane.operations.doctor.setup_report import describe_setup
from tests.support import aws_account
from tests.support.aws import ACCOUNT
from tests.support.buckets import listening

HOME = {"engine": "local"}


@pytest.mark.parametrize(
    ("text", "private"),
    [
        ("as arn:aws:sts::210987654321:assumed-role/Admin/ada.", ["210987654321", "ada"]),
        ("--scope /subscriptions/3f2504e0-4f89-11d3-9a0c-0305e82c3301/providers", ["3f2504e0"]),
        ("in the project acme-ml. projects/acme-ml/zones --project=acme-ml", ["acme"]),
        ("user:ada@acme.co.uk lacks it", ["ada", "acme"]),
        ("GET https://b.s3.amazonaws.com/k?X-Amz-Signature=0a1b failed", ["0a1b"]),
        ("pip: https://ada:hunter2@index.acme/simple", ["hunter2"]),
        ("Authorization: Bearer abcdefgh.ijkl", ["abcdefgh"]),
        ('{"token": "correct-horse"} AWS_SECRET_ACCESS_KEY=battery/staple', ["horse", "staple"]),
        ("blt_abc ASIAABCDEFGHIJKLMNOP", ["blt_abc", "ABCDEFGH"]),
        ("x -----BEGIN OPENSSH PRIVATE KEY-----\nb3Blbn\nNzaC1r", ["b3Blbn", "NzaC1r"]),
        ("said wJalrXUtnFEMI/K7MDENG/bPxRfiCYzzzzzzzKEY1", ["wJalr", "KEY1"]),
        ("said " + "ab12" * 16, ["ab12"]),
        ("connect to host 203.0.113.9 port 22; admit 203.0.113.7.", ["203.0"]),
    ],
)
def test_credentials_and_ids_are_taken_out(text, private):
    assert [word for word in private if word in redact(text, {})] == []


@pytest.mark.parametrize(
    "text",
    [
        "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest",
        "--service-code ec2 --quota-code L-DB2E81BA --desired-value 16",
        "--service=compute.googleapis.com --quota-id=PREEMPTIBLE-NVIDIA-L4-GPUS-per-project-region",
        "Started getty@tty1.service on 10.213.0.4 with driver 580.65.06 at 1798785600",
        "on-demand g5.xlarge from ami-0123456789abcdef0 in sg-0123456789abcdef0",
    ],
)
def test_what_explains_a_fault_stays(text):
    assert redact(text, {}) == text


def test_settings_name_no_account_script_or_tag():
    keys = {"cloud": "gcp", "region": "europe-west2", "max_gpus": 4, "store": "gs://acme-data"}
    keys |= {"gcp": {"project": "acme-ml"}, "tags": {"acme": "x"}, "node_setup": "login acme"}
    setup = describe_setup(Config.model_validate({"pools": {"home": HOME, "london": keys}}))
    assert setup["pools"]["london"].items() >= {"max_gpus": "4", "node_setup": "(set)"}.items()
    assert "acme" not in json.dumps(setup["pools"])
    assert "acme" not in redact("acme-ml can't write gs://acme-data/x", setup["private"])


def test_the_way_to_a_direct_node_is_checked(monkeypatch):
    class Address(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(b"203.0.113.7\n" if self.path == "/good" else b"<html>")

    def levels(**ssh):
        pool = {"cloud": "aws", "region": "eu-west-2", "max_gpus": 1, "ssh": ssh}
        config = Config.model_validate({"pools": {"home": HOME, "london": pool}})
        found = check_direct_pools(config)
        return {one["check"]: one["level"] for one in found if one["check"] != "store-access"}

    with listening(Address) as url:
        assert levels(address_url=f"{url}/good") == {"ssh": "ok", "address": "ok"}
        assert levels(address_url=f"{url}/captive")["address"] == "failure"
    assert levels(proxy_command="not-installed %h") == {"ssh": "failure"}
    monkeypatch.setenv("PATH", "")
    assert levels(via="private") == {"ssh": "failure"}


@pytest.mark.cloud
def test_a_node_that_never_answers_leaves_its_boot_log_in_the_report(live, tmp_path):
    with aws_account.harness(tmp_path / "aws") as account:
        account.start_afresh()
        live.env |= account.env | {"AWS_ENDPOINT_URL": account.url}
        live.up(pools={"home": HOME}, **account.top_keys())
        # The proxy command fails at once, so nothing connects to the address that moto makes up.
        keys = ("--set=ssh.proxy_command=false %h", "--set=public_address=true")
        live.command("connect", "aws", "--region=eu-west-2", "--budget=20", "--yes", *keys)
        serial_log = f"NVRM: no GPU found\naccount {ACCOUNT} token=correct-horse"
        account.after_call = lambda call: account.consoles.update(
            dict.fromkeys(account.nodes(), serial_log)
        )
        asked = ("doctor", "--yes", "--pool=aws-eu-west-2", "--timeout=6s")
        report = live.command(*asked, expect=1).stdout
        (launch,) = (
            call for call in account.sent("RunInstances") if "DryRun" not in call.parameters
        )
        assert account.nodes() == []
        (node,) = account.consoles
        live.command("down")

    assert launch.parameters["InstanceType"] == "g5.xlarge"
    (failure,) = (line for line in report.splitlines() if "FAIL" in line)
    assert f"{node} was rented, and did not join" in failure
    assert f"boot log of {node}" in report and "NVRM: no GPU found" in report
    assert "botocore" in report and "region=eu-west-2" in report
    assert not [word for word in (ACCOUNT, "horse", "bridge", "tls") if word in report]
