"""These tests run real jobs under a real server."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from burstlane.client import InputError
from tests.support.live import until


@pytest.fixture
def server(shared_server):
    return shared_server


def outputs(server, name):
    folder = server.folder / "outputs" / name
    return {
        file: (folder / file).read_text().strip() for file in server.client.outputs(name, folder)
    }


def test_a_job_runs_in_a_copy_of_its_folder_with_its_variables(server):
    files = {"say.sh": 'echo "$GREETING"; ls; env', "secret.key": "", ".gitignore": "*.key"}
    server.submit("plain", "sh say.sh; touch made", files, gpus=2, env={"GREETING": "$(date) 'hi'"})
    server.wait("plain")
    lines = server.log("plain").splitlines()
    assert lines[:3] == ["$(date) 'hi'", "job.yaml", "say.sh"]
    expected = ["BURSTLANE_POOL=home", "BURSTLANE_ATTEMPT=1", "CUDA_VISIBLE_DEVICES=0,1"]
    assert set(lines) >= {*expected, "BURSTLANE_SHARD=0", "WORLD_SIZE=1"}
    assert not any("hunter2" in line for line in lines)
    assert not (server.folder / "jobs/plain/made").exists()


def test_a_secret_reaches_the_job_and_is_kept_nowhere(server):
    server.submit("secretive", 'echo "${#API_KEY} $API_KEY"', secrets=["API_KEY"])
    server.wait("secretive")
    assert server.log("secretive") == "15 ***\n"
    kept = [*server.home.glob("burstlane.db*"), *server.home.glob("store/**/*")]
    assert not any(b"hunter2" in file.read_bytes() for file in kept if file.is_file())
    with pytest.raises(InputError, match="holds no secret PATH"):
        server.submit("greedy", "true", secrets=["PATH"])
    (server.home / "secrets").mkdir()
    (server.home / "secrets/BINARY").write_bytes(b"\xff\0")
    with pytest.raises(InputError, match="base64"):
        server.submit("binary", "true", secrets=["BINARY"])


def test_shards_and_trials_each_run_once_and_a_pipeline_reads_their_outputs(server):
    run = """
echo "$lr $BURSTLANE_SHARD" > $BURSTLANE_OUTPUT_DIR/part
[ $BURSTLANE_TASK.$BURSTLANE_ATTEMPT != 1.1 ]
"""
    server.submit("map", run, shards=2, sweep={"lr": ["1e-3", "a b"]}, retries=1)
    server.submit("reduce", "cat $BURSTLANE_INPUT_MAP/*/part", after=["map"])
    server.wait("reduce")
    assert server.log("reduce") == "1e-3 0\n1e-3 1\na b 0\na b 1\n"
    assert sorted(attempt["task"] for attempt in server.attempts("map")) == [0, 1, 1, 2, 3]
    assert outputs(server, "map")["3/part"] == "a b 1"


def test_a_failure_is_reported_plainly_and_takes_later_stages_with_it(server):
    gate = server.folder / "gate"
    server.submit(
        "broken", f"until [ -e {gate} ]; do sleep 0.05; done; echo oops >&2; exit 7", retries=1
    )
    server.submit("next", "true", after="broken")
    gate.touch()
    failed = server.wait("broken", "failed")
    assert (failed["exit_code"], failed["message"]) == (7, "exited with code 7")
    assert server.log("broken") == "oops\noops\n"
    assert server.wait("next", "failed")["attempts"] == []


def test_a_timeout_ends_even_a_job_that_ignores_sigterm(server):
    server.submit("slow", "trap '' TERM; sleep 600", timeout="0.5s", grace="0.2s")
    assert server.wait("slow", "failed")["exit_code"] == 124


def test_a_gang_meets_at_torchruns_address(server):
    script = """
import os, socket, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    print(socket.create_server(address).accept()[0].recv(99).decode(), os.environ["WORLD_SIZE"])
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    peer.send(f"from {os.environ['NODE_RANK']} of".encode())
"""
    server.submit("gang", f"{sys.executable} meet.py", {"meet.py": script}, nodes=2, gpus=1)
    assert len(set(server.wait("gang")["attempts"][0]["nodes"])) == 2
    assert server.log("gang") == "from 1 of 2\n"


def test_one_failed_member_ends_the_gang(server):
    server.submit("split", "[ $RANK = 0 ] && sleep 600; exit 3", nodes=2)
    assert server.wait("split", "failed")["exit_code"] == 3


def test_sidecars_and_strays_live_no_longer_than_the_attempt(server):
    run = "setsid sleep 600 & echo $!; until [ -s side ]; do sleep 0.05; done; cat side"
    server.submit("helped", run, sidecars=[{"run": "echo $$ > side; exec sleep 600"}])
    server.wait("helped")
    pids = [int(line) for line in server.log("helped").split()]
    assert len(pids) == 2
    assert all(
        not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie" for pid in pids
    )


def test_only_the_view_is_copied_out_and_outputs_keep_the_datasets_tier(server):
    run = "cat $BURSTLANE_DATASET_CLAIMS"
    server.submit("viewer", run, gpus="H100", datasets=["claims"], accept_views=True)
    server.submit("reader", f"{run}/rows.csv", gpus=1, datasets=["claims"], accept_views=True)
    assert server.wait("viewer")["attempts"][0]["pool"] == "london"
    server.wait("reader")
    assert (server.log("viewer"), server.log("reader")) == ("numbers", "names and addresses")
    assert [file.name for file in server.home.glob("datasets/**/*.csv")] == ["features.csv"]
    with pytest.raises(InputError, match="london: residency"):
        server.submit("leaker", "true", gpus="H100", datasets=[], after=["reader"])


def test_code_that_lies_inside_a_dataset_has_its_tier(server):
    with pytest.raises(InputError, match="london: residency"):
        server.client.submit(
            {"run": "true", "gpus": "H100", "datasets": []}, folder=server.folder / "claims"
        )


def test_j4_a_cancelled_job_keeps_its_last_lines_after_its_node_is_gone(server):
    run = "trap 'seq 51 55; exit 0' TERM; seq 1 50; sleep 600 & wait"
    server.submit("chatty", run, gpus="H100")
    server.wait_for_log("chatty", "50")
    server.client.cancel("chatty")
    server.wait("chatty", "cancelled")
    until(lambda: not any(vm["running"] for vm in server.bill()["vms"]))
    assert server.log("chatty").split() == [str(number) for number in range(1, 56)]


def test_one_idempotency_key_makes_one_job(server):
    def submit(run="true"):
        return server.client.submit({"name": "once", "run": run}, idempotency_key="k")["id"]

    with ThreadPoolExecutor(8) as pool:
        assert len({future.result() for future in [pool.submit(submit) for _ in range(8)]}) == 1
    assert [job["name"] for job in server.client.workloads(ended_too=True)].count("once") == 1
    with pytest.raises(InputError, match="another file"):
        submit("false")


@pytest.mark.slow
def test_j3_concurrent_submissions_never_share_a_gpu(server):
    for turn in range(20):
        gate = server.folder / f"gate{turn}"
        spec = {"gpus": "A100", "run": f"until [ -e {gate} ]; do sleep 0.05; done"}
        with ThreadPoolExecutor(8) as pool:
            ids = [reply["id"] for reply in pool.map(server.client.submit, [spec] * 8)]
        # A job that an earlier test left may hold a GPU's share of the CPUs a little longer.
        until(lambda ids=ids: sum(len(server.attempts(name)) for name in ids) >= 4)
        attempts = [attempt for name in ids for attempt in server.attempts(name)]
        assert len(attempts) == len({(a["node"], *a["devices"]) for a in attempts}) == 4
        gate.touch()
        for name in ids:
            server.wait(name)
