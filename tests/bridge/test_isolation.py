"""One team's work can't reach another's, on any of the engines."""

import ctypes
import json
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from burstlane.cli.main import main
from tests.support.kubernetes import CHART, TOOLS
from tests.support.live import Live, until
from tests.support.machines import Network
from tests.support.parts import missing
from tests.support.policy import burst, home
from tests.support.wheels import make_wheel

ANNA, BEN, GATEWAY = 1001, 4_000_000_002, 1003


def socket_of(network, uid):
    """A socket is its maker's. `setfsuid` changes only the thread that calls it."""

    def make():
        with network.entered():
            ctypes.CDLL(None).setfsuid(ctypes.c_uint(uid))
            return socket.socket()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result()


def connects(network, uid, place, timeout):
    with socket_of(network, uid) as caller:
        caller.settimeout(timeout)
        return caller.connect_ex(place) == 0


@pytest.mark.bridge
def test_slurms_prolog_keeps_users_apart_on_a_node_and_between_nodes(cleanup, tmp_path, capsys):
    config = {"server": {"store": "/s"}, "pools": {"home": {"engine": "slurm"}}}
    file = tmp_path / "burstlane.yaml"
    file.write_text(json.dumps(config))
    assert main(["slurm-prolog", "-c", str(file)]) == 2
    assert "isolated_networks" in capsys.readouterr().err
    config["pools"]["home"]["slurm"] = {"isolated_networks": "10.7.0.0/24"}
    file.write_text(json.dumps(config))
    assert main(["slurm-prolog", "-c", str(file)]) == 0
    prolog = capsys.readouterr().out

    here, there = cleanup(Network.new()), cleanup(Network.new())
    here.cable(there, "eth0", "10.7.0.1/24", "eth0", "10.7.0.2/24")
    listener = cleanup(socket_of(here, ANNA))
    listener.bind(("0.0.0.0", 8000))
    listener.listen()
    assert connects(there, BEN, ("10.7.0.1", 8000), 10)
    for node, uid in ((here, ANNA), (here, ANNA), (there, ANNA), (there, BEN)):
        node.run("sh", text=prolog, env={"SLURM_JOB_UID": str(uid)})
    assert not connects(there, BEN, ("10.7.0.1", 8000), 0.5)  # He has run nothing here yet.
    here.run("sh", text=prolog, env={"SLURM_JOB_UID": str(BEN)})
    for node, address in ((here, "127.0.0.1"), (here, "10.7.0.1"), (there, "10.7.0.1")):
        assert all(connects(node, uid, (address, 8000), 10) for uid in (ANNA, GATEWAY, 0))
        assert not connects(node, BEN, (address, 8000), 0.5)
    assert connects(there, BEN, here.listen("10.7.0.1").getsockname(), 10)  # as slurmd is root's


@pytest.mark.kubernetes
def test_the_chart_lets_in_only_the_team_and_the_gateway():
    if not (TOOLS / "helm").exists():
        missing("Helm (run scripts/install-kubernetes.sh)")
    values = {"server": {"enabled": False}, "config": {"teams": {"vision": {}, "speech": {}}}}
    values["networkPolicies"] = {"gateways": [{"ipBlock": {"cidr": "10.0.0.7/32"}}]}
    command = [TOOLS / "helm", "template", CHART, "--namespace=ours", "-f", "-"]
    made = subprocess.check_output(command, input=json.dumps(values), text=True)
    policies = [
        manifest
        for manifest in yaml.safe_load_all(made)
        if manifest and manifest["kind"] == "NetworkPolicy"
    ]
    assert {policy["metadata"]["namespace"] for policy in policies} == {
        "burstlane-vision",
        "burstlane-speech",
    }
    beside_the_server = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "ours"}}
    }
    assert policies[0]["spec"]["ingress"] == [
        {"from": [{"podSelector": {}}]},
        {
            "from": [beside_the_server, *values["networkPolicies"]["gateways"]],
            "ports": [{"protocol": "TCP", "port": 20000, "endPort": 29999}],
        },
    ]


@pytest.fixture
def enclosed(cleanup, tmp_path):
    """A server in a network of the test's own, in which 10.6.0.1 stands for all that is outside."""
    network = cleanup(Network.new())
    network.ip("address add 10.6.0.1/32 dev lo")
    cleanup.enter(network.entered())
    live = cleanup(Live(tmp_path))
    live.network, live.shared, data = network, tmp_path / "shared", tmp_path / "data"
    for folder in (live.shared, data):
        folder.mkdir()
        (folder / "file").write_text(f"in {folder.name}")
    live.env |= {"AWS_SECRET_ACCESS_KEY": "the server's own", "BURSTLANE_SECRET_KEY": "the job's"}
    pool = home(gpus="A100:2", isolation="bubblewrap", mounts=[str(live.shared)])
    return live.up(
        pools={"home": pool, "london": burst()},
        teams={"vision": {}, "speech": {}},
        datasets={"texts": {"tier": "open", "copies": {"home": str(data)}}},
    )


LOOK_AROUND = """
import json, os, pathlib, socket, sys
def reaches(host, port):
    return socket.socket().connect_ex((host, int(port))) == 0
token, shared, replica, server, outside = sys.argv[1:]
os.symlink(token, os.environ["BURSTLANE_OUTPUT_DIR"] + "/link")
print(json.dumps({
    "files": [*map(os.path.exists, (token, shared, os.environ["BURSTLANE_MEMBER"] + "/pid"))],
    "dataset": pathlib.Path(os.environ["BURSTLANE_DATASET_TEXTS"], "file").read_text(),
    "processes": len([it for it in os.listdir("/proc") if it.isdigit()]) < 6,
    "variables": [name in os.environ for name in ("AWS_SECRET_ACCESS_KEY", "KEY")],
    "loopback": [reaches(at, it) for at in ("127.0.0.1", "10.0.2.2") for it in (replica, server)],
    "outside": reaches("10.6.0.1", outside),
}))
"""


@pytest.mark.bridge
def test_under_bubblewrap_a_job_has_only_its_own_and_a_replica_still_serves(enclosed, tmp_path):
    live, serve = enclosed, f"{sys.executable} -m http.server -b $BURSTLANE_HOST $PORT"
    live.submit("web", serve, {"page": "hello"}, kind="service", team="speech", gpus=1, public=True)
    listening = "ss -Hltn 'sport >= :20000 and sport <= :29999'"
    replica = until(lambda: live.network.run("sh", "-c", listening)).split()[3]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(f"http://{replica}/page").read() == b"hello"
    until(lambda: live.client.workload("web")["state"] == "running")

    ports = [url.rpartition(":")[2] for url in (replica, live.client.server()["url"])]
    ports.append(live.network.listen("10.6.0.1").getsockname()[1])
    run = f"python look.py {live.home}/token {live.shared} {' '.join(map(str, ports))}"
    spec = {"team": "vision", "gpus": 1, "datasets": ["texts"], "secrets": ["KEY"]}
    live.submit("look", run, {"look.py": LOOK_AROUND}, **spec)
    live.wait("look")
    assert json.loads(live.log("look")) == {
        "files": [False, False, False],
        "dataset": "in data",
        "processes": True,
        "variables": [False, True],
        "loopback": [False] * 4,
        "outside": True,
    }
    # The link is kept, and what it names is not.
    assert not list((live.home / "store/outputs").glob("*/chunks/*"))

    live.submit("named", f"cat {live.shared}/file", team="vision", paths=[str(live.shared)])
    (live.shared / "way").symlink_to(live.home)
    live.submit("linked", "true", team="vision", paths=[f"{live.shared}/way"], retries=0)
    live.wait("named")
    assert live.log("named") == "in shared"
    assert "not in the pool's `mounts`" in live.wait("linked", "failed")["message"]


@pytest.mark.bridge
def test_under_bubblewrap_a_job_gets_its_requirements_and_our_library(enclosed):
    run = "tools\npython -c 'import tools, burstlane.checkpoint'"
    wanted = ["--no-index", "-f .", "tools"]
    file = enclosed.write("job", run=run, team="vision", requirements=wanted)
    make_wheel(file.parent, "tools", "1.0")
    enclosed.client.submit(file)
    enclosed.wait("job")
    assert enclosed.log("job").endswith("\ntools 1.0\n")


@pytest.mark.bridge
def test_under_bubblewrap_a_reclaimed_job_saves_and_resumes(enclosed):
    run = """file=$BURSTLANE_CHECKPOINT_DIR/step; [ ! -e $file ] || exec cat $file
    trap 'sleep 0.3; cat $BURSTLANE_DATASET_TEXTS/file made >$file; exit' TERM
    echo begun; while sleep 0.1; do :; done"""
    live = enclosed
    live.submit("full", "sleep 900", team="speech", gpus=2)
    spec = {"gpus": 1, "checkpoint": "auto", "market": "spot", "datasets": ["texts"]}
    live.submit("train", run, team="vision", setup="echo , set up >made", **spec)
    live.wait_for_log("train", "begun")
    live.reclaim("train")
    live.wait("train")
    assert "in data, set up" in live.log("train")
