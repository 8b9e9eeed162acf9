"""`exec` and `forward` give nobody more than they had."""

import json
import shutil
import socket

import pytest

from burstlane.client import BurstlaneError, Client
from burstlane.client._api import Api
from burstlane.client._inside import TunnelCutError, carry
from burstlane.model.config.config import Config
from burstlane.model.events import Submission
from burstlane.model.roles import Caller, ForbiddenError
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.operations.look_inside import check_access
from tests.support.access import call, client_with
from tests.support.inside import look_around, serve_echo
from tests.support.live import until
from tests.support.parts import missing
from tests.support.policy import burst, home

CONFIG = {
    "server": {"country": "GB", "on_prem": True, "store": "/shared"},
    "pools": {
        "home": home(),
        "isolated": home(isolation="bubblewrap"),
        "slurm": {"engine": "slurm", "slurm": {"user": "shared"}},
        "pods": {"engine": "kubernetes", "kubernetes": {"supervisor_image": "supervisor"}},
        "sandbox": burst(),
    },
    "teams": {"vision": {}, "speech": {}},
    "datasets": {
        "claims": {"tier": "on-prem"},
        "notes": {"tier": "uk-only"},
        "taken": {"tier": "open", "teams": "speech"},
    },
    "exec_tiers": "uk-only",
}
ADA, BOB = (Caller(f"user:{name}", {"vision": "member"}) for name in ("ada", "bob"))
TOKEN = Caller("token:ci:1", {"vision": "member"})
TEAM_ADMIN, ADMIN = Caller("user:lead", {"vision": "admin"}), Caller("root", {"*": "admin"})


@pytest.mark.parametrize(
    ("pool", "caller", "unix_user", "work", "refusal"),
    [
        ("pods", BOB, None, {}, None),
        ("pods", Caller("user:eve", {"vision": "viewer"}), None, {}, "needs the role member"),
        ("pods", Caller("user:eve", {"speech": "admin"}), None, {}, "needs the role member"),
        ("isolated", BOB, None, {}, None),
        ("home", ADMIN, None, {}, None),
        ("home", TEAM_ADMIN, None, {}, "server's own user"),
        ("sandbox", BOB, None, {}, "server's own user"),
        ("slurm", BOB, "ada", {}, None),
        ("slurm", ADA, None, {}, None),
        ("slurm", BOB, "bob", {}, "Unix user ada"),
        ("slurm", BOB, None, {}, "Unix user ada"),
        ("slurm", ADMIN, "root", {}, "Unix user ada"),
        ("slurm", TOKEN, "bob", {"actor": TOKEN.actor}, "Unix user ada"),
        ("slurm", BOB, None, {"user": None}, None),
        ("slurm", BOB, "bob", {"user": None}, None),
        ("pods", BOB, None, {"datasets": ["notes"]}, None),
        ("pods", ADMIN, None, {"datasets": ["notes", "claims"]}, "Tier on-prem binds"),
        ("pods", ADMIN, None, {"datasets": None}, "Tier on-prem binds"),
        ("pods", BOB, None, {"inherited_tiers": ("uk-or-eu",)}, "Tier uk-or-eu binds"),
        ("pods", BOB, None, {"datasets": ["taken"]}, "no longer open"),
        ("pods", BOB, None, {"secrets": ["OURS"], "trusted": True}, None),
        ("pods", BOB, None, {"secrets": ["SERVERS"], "trusted": True}, "secret SERVERS"),
        ("pods", ADMIN, None, {"secrets": ["SERVERS"], "trusted": True}, None),
        ("gone", ADMIN, None, {}, "left the config"),
    ],
)
def test_who_may(pool, caller, unix_user, work, refusal):
    keys = {"run": "true", "datasets": []} | {
        key: work[key] for key in ("datasets", "secrets") if key in work
    }
    facts = {"user": "ada", "actor": ADA.actor, "trusted": False}
    facts |= {key: value for key, value in work.items() if key not in keys}
    job = Submission("id", "train", "vision", WorkloadSpec.model_validate(keys), 0, **facts)
    try:
        check_access(Config.model_validate(CONFIG), job, pool, caller, unix_user, ["OURS"])
    except ForbiddenError as error:
        assert refusal and refusal in str(error)
    else:
        assert refusal is None


@pytest.mark.bridge
def test_a_member_enters_only_what_is_isolated_and_only_while_their_token_lasts(live):
    if not shutil.which("slirp4netns"):
        missing("bubblewrap (run scripts/install-bridge.sh)")
    live.up(pools={"home": home(gpus=0, cpus=4)})
    live.submit("before", "sleep 600")
    until(lambda: live.client.workload("before")["state"] == "running")
    member = client_with(live, default="member")
    with pytest.raises(BurstlaneError, match="server's own user"):
        member.exec("before", "true")
    assert [row for row in live.client.audit() if row["action"] == "refuse"]

    config = {"pools": {"home": home(gpus=0, cpus=4, isolation="bubblewrap")}}
    (live.folder / "burstlane.yaml").write_text(json.dumps(config))
    live.client.reload()
    with pytest.raises(BurstlaneError, match="began before its pool had `isolation`"):
        member.exec("before", "true")
    port = serve_echo(live, "after")
    look_around(live, "after", port)
    assert member.exec("after", ["test", "-e", str(live.home / "token")]).returncode == 1
    # The attempt's loopback is not the machine's.
    with socket.create_server(("127.0.0.1", 0)) as outside:
        entrance = Api(member).entrance("after", None, 0)
        with pytest.raises(BurstlaneError, match="Nothing answers"):
            entrance.open({"port": outside.getsockname()[1]})

    url, made = live.client.server()["url"], live.json("token", "create", "x", "--team", "default")
    assert call(f"{url}/v1/workloads/after/tunnels", "POST", made["token"]).status == 426
    entrance = Api(Client(url, made["token"])).entrance("after", None, 0)
    tunnel = entrance.open({"command": ["sleep", "600"], "terminal": None})
    live.command("token", "revoke", made["id"])
    with pytest.raises(TunnelCutError):
        carry(tunnel, bytes, {})
