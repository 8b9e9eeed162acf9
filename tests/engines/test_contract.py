"""These tests cover what every engine has to do, seen through a real server.

The workloads are the same on all.
"""

from pathlib import Path

import pytest

from tests.support.kubernetes import HOST_PYTHON
from tests.support.live import Live, until
from tests.support.policy import burst, home, offer
from tests.support.wheels import make_wheel

_CLUSTERS = [
    pytest.param(engine, marks=getattr(pytest.mark, engine)) for engine in ("slurm", "kubernetes")
]
_LOCAL = pytest.param("local", marks=pytest.mark.slow)

on_every_engine = pytest.mark.parametrize("cluster", [_LOCAL, *_CLUSTERS], indirect=True)
on_clusters = pytest.mark.parametrize("cluster", _CLUSTERS, indirect=True)

MEET = """
import os, socket, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    print("heard", socket.create_server(("", address[1])).accept()[0].recv(99).decode())
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.1)
    peer.sendall(os.environ["BURSTLANE_NODE"].encode())
"""
SAVES_ON_SIGTERM = """
file=$BURSTLANE_CHECKPOINT_DIR/state
if [ -e $file ]; then echo "resumed from $(cat $file) at $BURSTLANE_POOL"; exit; fi
trap 'echo $BURSTLANE_POOL > $file; exit 0' TERM
echo working; sleep 600 & wait
"""


class ThisMachine:
    """This gives the local engine what the clusters' fixtures give theirs."""

    def __init__(self, folder):
        self.live, self.shared = Live(folder), folder / "shared"
        self.shared.mkdir()
        self.config = {"pools": {"home": home(gpus="A100:2", nodes=2, mounts=str(self.shared))}}
        self.burst = {"mounts": str(self.shared)}

    def listing(self):
        return ""


@pytest.fixture
def cluster(request, tmp_path):
    """Provide two nodes with two GPUs each."""
    if request.param != "local":
        yield request.getfixturevalue(f"{request.param}_cluster")
        return
    machine = ThisMachine(tmp_path)
    yield machine
    machine.live.close()


def up(cluster, rented=None, **config):
    pools = dict(cluster.config["pools"])
    if rented is not None:
        pools["london"] = burst(offer(memory="8GB"), idle_timeout=1, **cluster.burst | rented)
    live = cluster.live.up(**cluster.config | {"pools": pools} | config)
    until(lambda: [node["state"] for node in live.client.nodes(owned_too=True)] == ["ready"] * 2)
    return live


def wait_until_busy(live):
    until(lambda: [node["gpus_in_use"] for node in live.client.nodes(owned_too=True)] == [2, 2])


def until_exists(file):
    return f"until [ -e {file} ]; do sleep 0.1; done"


@on_every_engine
def test_a_job_gets_its_code_secrets_and_setup_and_leaves_logs_and_outputs(cluster, tmp_path):
    (cluster.live.home / "secrets").mkdir(parents=True)
    (cluster.live.home / "secrets" / "API_KEY").write_text("opensesame")
    (cluster.live.home / "secrets" / "STORE_KEY").write_text("key")
    for_store = {"store_env": {"STORE_AT": "here"}, "store_secrets": "STORE_KEY"}
    live = up(cluster, server=cluster.config.get("server", {}) | for_store)
    go = cluster.shared / "go"
    run = f"""
        cat note.txt; echo "$GREETING $API_KEY ${{#API_KEY}} $STORE_AT $STORE_KEY" >&2
        made-by-setup
        {until_exists(go)}; echo $BURSTLANE_NODE > $BURSTLANE_OUTPUT_DIR/where
    """
    setup = "cd $BURSTLANE_SETUP_DIR; mkdir bin; echo 'echo was set up' > bin/made-by-setup"
    live.submit(
        "job",
        run,
        {"note.txt": "from the folder\n"},
        gpus=1,
        env={"GREETING": "it's $HOME"},
        secrets="API_KEY",
        paths=str(cluster.shared),
        setup=f"{setup}; chmod +x bin/*",
    )
    live.wait_for_log("job", "was set up")
    assert "opensesame" not in cluster.listing()
    assert sum(node["gpus_in_use"] for node in live.client.nodes(owned_too=True)) == 1
    go.touch()

    [attempt] = live.wait("job")["attempts"]
    assert live.log("job") == "from the folder\nit's $HOME *** 10 here key\nwas set up\n"
    assert (attempt["number"], attempt["pool"], attempt["gpus"]) == (1, "home", 1)
    live.command("outputs", "job", tmp_path / "out")
    assert (tmp_path / "out" / "where").read_text() == f"{attempt['node']}\n"


@on_every_engine
def test_the_users_failures_are_reported_plainly_and_not_restarted(cluster):
    live = up(cluster)
    live.submit("exits", "exit 7")
    live.submit("setup", "true", setup="echo no such package; exit 3")
    live.submit("slow", "sleep 600", timeout=1)
    live.submit("gang", '[ "$RANK" = 1 ] && exit 9; sleep 600', nodes=2)

    ended = [live.wait(name, "failed") for name in ("exits", "setup", "slow", "gang")]
    assert [
        (workload["exit_code"], workload["message"], len(workload["attempts"]))
        for workload in ended
    ] == [
        (7, "exited with code 7", 1),
        (1, "could not start: `setup` exited with code 3", 1),
        (124, "ran past its timeout of 1s", 1),
        (9, "exited with code 9", 1),
    ]
    assert "no such package" in live.log("setup")
    refusal = live.command("submit", live.write("lost", run="true", paths="/nowhere"), expect=2)
    assert "/nowhere is not among the pool's `mounts`" in refusal.stderr


@on_every_engine
def test_a_job_gets_its_requirements_and_our_library_and_stops_at_a_failed_line(cluster):
    live = up(cluster)
    run = "tools\npython -c 'import tools, burstlane.checkpoint'\nfalse | cat\necho after"
    # The lab's pods have a whole Python only if they borrow this machine's.
    paths = HOST_PYTHON if cluster.config["pools"]["home"]["engine"] == "kubernetes" else []
    keys = {"paths": paths, "env": {"UV_PYTHON_DOWNLOADS": "never", "PIP_CONFIG_FILE": "/dev/null"}}
    file = live.write("job", run=run, requirements=["--no-index", "-f .", "tools"], **keys)
    make_wheel(file.parent, "tools", "1.0")
    live.client.submit(file)
    assert live.wait("job", "failed")["message"] == "exited with code 1 at line 3: false | cat"
    assert live.log("job").endswith("\ntools 1.0\n")


@on_every_engine
def test_a_gang_meets_across_nodes_and_a_cancel_gives_its_grace_period(cluster):
    live = up(cluster)
    live.submit("gang", "python3 meet.py", {"meet.py": MEET}, nodes=2, gpus=1)
    live.submit("polite", "trap 'sleep 1; echo saved; exit' TERM; echo up; sleep 600 & wait")
    live.submit("deaf", "trap '' TERM; echo up; sleep 600", grace=1)

    [attempt] = live.wait("gang")["attempts"]
    assert len(set(attempt["nodes"])) == 2
    assert live.log("gang") == f"heard {attempt['nodes'][1]}\n"
    for name in ("polite", "deaf"):
        live.wait_for_log(name, "up")
        live.client.cancel(name)
    assert [len(live.wait(name, "cancelled")["attempts"]) for name in ("polite", "deaf")] == [1, 1]
    assert "saved" in live.log("polite")


@on_every_engine
def test_work_goes_on_and_its_result_is_kept_while_the_server_is_away(cluster):
    live, go, runs = up(cluster), cluster.shared / "go", cluster.shared / "runs"
    run = f"echo up; {until_exists(go)}; echo ran >> {runs}; exit 5"
    live.submit("job", run, paths=str(cluster.shared))
    live.wait_for_log("job", "up")
    live.kill_server()
    go.touch()
    until(runs.exists)

    up(cluster)
    ended = live.wait("job", "failed")
    assert (ended["exit_code"], len(ended["attempts"]), runs.read_text()) == (5, 1, "ran\n")


@on_every_engine
def test_a_rented_node_joins_and_after_a_reclaim_the_job_resumes_from_its_checkpoint(cluster):
    live = up(cluster, {"notice": 20})
    live.submit("filler", "sleep 600", nodes=2, gpus=2)
    until(lambda: live.client.workload("filler")["state"] == "running")
    live.submit("job", SAVES_ON_SIGTERM, gpus=1, checkpoint="auto", market="spot")
    live.wait_for_log("job", "working")
    live.reclaim("job")

    first, second = live.wait("job")["attempts"]
    assert (first["state"], second["number"]) == ("reclaimed", 2)
    assert "resumed from london at london" in live.log("job")
    until(lambda: not live.client.nodes())
    assert [vm["running"] for vm in live.bill()["vms"]] == [False, False]


@on_clusters
def test_behind_other_peoples_work_it_keeps_its_ticket_while_a_node_boots(cluster):
    end_their_job = cluster.occupy(2, 2)
    live = up(cluster, {"boot_time": 600})
    wait_until_busy(live)
    live.submit("job", "echo ran at $BURSTLANE_POOL", gpus=1)
    until(lambda: [node["state"] for node in live.client.nodes()] == ["booting"])
    end_their_job()

    assert [(attempt["number"], attempt["pool"]) for attempt in live.wait("job")["attempts"]] == [
        (1, "home")
    ]
    assert live.log("job") == "ran at home\n"
    until(lambda: not live.client.nodes())


@on_clusters
def test_a_node_that_lacks_its_gpus_gets_no_work_and_is_given_back(cluster):
    before = cluster.node_names()
    cluster.occupy(2, 2)
    boot = f"export BURSTLANE_GPUS=0; {cluster.burst['boot_command']}"
    live = up(cluster, {"boot_command": boot, "join_timeout": 8, "max_gpus": 1})
    wait_until_busy(live)
    live.submit("job", "true", gpus=1)

    assert "never joined" in until(lambda: live.client.workload("job")["warnings"])[0]
    live.client.cancel("job")
    assert live.wait("job", "cancelled")["attempts"] == []
    until(lambda: not live.client.nodes() and cluster.node_names() == before)


@on_every_engine
def test_a_retry_goes_on_from_its_checkpoint_and_saves_new_ones(cluster):
    live = up(cluster)
    run = "cd $BURSTLANE_CHECKPOINT_DIR; echo $BURSTLANE_ATTEMPT >> runs; echo $(cat runs); exit 1"
    live.wait(live.submit("again", run, checkpoint="auto"), "failed")

    for _ in range(2):
        live.wait(live.client.retry("again")["id"], "failed")

    assert live.log("again").splitlines()[0] == "1 2 3"


@on_every_engine
def test_a_cancel_keeps_the_outputs_and_a_retry_finds_its_files_at_the_same_paths(
    cluster, tmp_path
):
    live = up(cluster, {"notice": 20})
    run = """
        echo "$(pwd -P) $BURSTLANE_OUTPUT_DIR" >> paths; echo $BURSTLANE_POOL >> pools
        [ $BURSTLANE_ATTEMPT = 1 ] || exit 0
        echo weights > model.pt; echo rows > $BURSTLANE_OUTPUT_DIR/rows; echo working; sleep 600
    """
    first = live.submit("job", run, gpus=1, checkpoint="auto")
    live.wait_for_log("job", "working")
    live.client.cancel("job")
    live.wait("job", "cancelled")
    assert live.client.outputs("job", tmp_path / "a") == ["model.pt", "paths", "pools", "rows"]
    assert list(Path(live.client.server()["store"]).glob(f"outputs/{first}.0.1/listings/*"))

    live.submit("filler", "sleep 600", nodes=2, gpus=2)
    until(lambda: live.client.workload("filler")["state"] == "running")
    live.wait(live.client.retry("job")["id"])
    assert live.client.outputs("job", tmp_path / "b") == ["model.pt", "paths", "pools", "rows"]
    at_home, rented = (tmp_path / "b/paths").read_text().splitlines()
    assert at_home == rented and (tmp_path / "b/pools").read_text() == "home\nlondon\n"
