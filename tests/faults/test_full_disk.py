"""A real file system fills up, under the server's home and under a job's store."""

import fcntl
import signal
import subprocess
import time
from contextlib import closing

import pytest

from burstlane.client import ServerAwayError
from burstlane.supervisor import processes
from burstlane.supervisor.attempt.supervisor import _LINGER_S
from burstlane.supervisor.folders import MemberFolder, NodeFolder
from burstlane.system.json_files import write_json
from tests.support.disks import OnSmallDisk
from tests.support.live import until
from tests.support.policy import home

pytestmark = pytest.mark.slow


@pytest.fixture
def small_home(tmp_path):
    with closing(OnSmallDisk(tmp_path, "home")) as live:
        yield live.up(pools={"home": home()})


@pytest.fixture(scope="module")
def small_store(tmp_path_factory):
    with closing(OnSmallDisk(tmp_path_factory.mktemp("small"), "store")) as live:
        yield live.up(pools={"home": home()}, server={"store": str(live.disk)})


def wait_at(gate):
    return f"until [ -e {gate} ]; do sleep 0.05; done"


def warnings(live, name):
    return " ".join(live.client.workload(name)["warnings"])


def submit_until_refused(live):
    """Submit until the server refuses, since the database has some space in its own files."""
    accepted = []
    with pytest.raises(ServerAwayError, match=r"disk is full.*free space"):
        for _ in range(2000):
            accepted.append(live.client.submit({"run": "true", "gpus": 1})["id"])
    return accepted


def test_a_full_home_refuses_new_work_and_loses_none_that_it_accepted(small_home):
    live = small_home
    gate, runs = live.folder / "gate", live.folder / "runs"
    work = f"echo before; {wait_at(gate)}; echo after; echo ran >> {runs}"
    live.submit("running", work, gpus=1, cpus=1)
    live.submit("quiet", f"echo before; {wait_at(gate)}; echo ran >> {runs}")
    for name in ("running", "quiet"):
        live.wait_for_log(name, "before")
    queued = live.client.submit({"run": "true", "gpus": 1})["id"]
    for spool in live.inside(live.home / "nodes").glob("*/*/*/reports"):
        # Only the start of the next report finds room in the spool's last block.
        spool.write_text(spool.read_text().rstrip().ljust(4080) + "\n")
    live.fill()
    accepted = submit_until_refused(live)

    gate.touch()  # They end with nowhere to write that down.
    until(lambda: runs.exists() and not processes.find(live.home / "nodes"))
    live.kill_server()
    time.sleep(_LINGER_S + 1)  # By now a supervisor with its report on disk would have left.
    live.inside(live.home / "server.log").unlink()  # Its last block has room too.
    refusal = live.command("up", expect=1).stderr
    assert f"The disk under {live.home} is full" in refusal

    live.make_room()
    live.up()
    assert [len(live.wait(name)["attempts"]) for name in ("running", "quiet")] == [1, 1]
    assert runs.read_text() == "ran\n" * 2
    assert live.log("running").startswith("before\nafter\n")
    live.wait(queued)
    listed = {workload["id"] for workload in live.client.workloads(ended_too=True)}
    assert listed >= {*accepted} and len(listed) == len(accepted) + 3
    live.command("audit", "verify")


def test_a_server_carries_on_by_itself_once_its_home_has_room(small_home):
    live = small_home
    live.fill()
    accepted = submit_until_refused(live)
    assert len(live.client.workloads(ended_too=True)) <= len(accepted)  # It still answers.
    live.make_room()
    for name in [*accepted, live.submit("later", "true")]:
        live.wait(name)


def test_a_job_that_ends_on_a_full_store_waits_for_room(small_store, tmp_path):
    live, gate = small_store, tmp_path / "gate"
    work = f"echo before; {wait_at(gate)}; echo after; seq 99999 > $BURSTLANE_OUTPUT_DIR/result"
    live.submit("ending", work)
    live.wait_for_log("ending", "before")
    live.fill()
    with pytest.raises(ServerAwayError, match=f"{live.disk} is full"):
        live.submit("refused", "true", {"new": "code"})
    gate.touch()
    until(lambda: "waits for room" in warnings(live, "ending"))
    assert f"{live.disk} is full" in warnings(live, "ending")

    live.make_room()
    assert len(live.wait("ending")["attempts"]) == 1
    assert live.log("ending").startswith("before\nafter\n")
    live.client.outputs("ending", tmp_path)
    assert (tmp_path / "result").read_text().split() == [str(n + 1) for n in range(99999)]


def test_an_output_that_the_store_has_lost_is_reported(small_store, tmp_path):
    live = small_store
    name = live.wait(live.submit("lost", "echo a > $BURSTLANE_OUTPUT_DIR/out"))["id"]
    (chunk,) = (path for path in live.inside(live.disk).glob("**/chunks/*") if name in str(path))
    chunk.unlink()  # As somebody who is short of room might.
    with pytest.raises(ServerAwayError, match="out was cut short"):
        live.client.outputs(name, tmp_path)
    assert [*tmp_path.iterdir()] == []
    until(lambda: "was cut short: There is no " in (live.home / "server.log").read_text())


def test_a_job_that_waits_for_room_can_be_cancelled(small_store, tmp_path):
    live, gate = small_store, tmp_path / "gate"
    live.submit("stuck", f"echo before; {wait_at(gate)}; echo after")
    live.wait_for_log("stuck", "before")
    live.fill()
    gate.touch()
    until(lambda: "waits for room" in warnings(live, "stuck"))
    live.client.cancel("stuck")
    assert "end of the log is lost" in " ".join(live.client.wait("stuck", 60)["warnings"])
    live.make_room()


def test_a_job_that_resumes_on_a_full_store_waits_for_room(small_store, tmp_path):
    live, gate = small_store, tmp_path / "gate"
    work = (
        f"cd $BURSTLANE_CHECKPOINT_DIR; [ -e model ] && exit; echo > model; {wait_at(gate)}; false"
    )
    live.submit("resuming", work, checkpoint="auto", retries=1)
    until(lambda: any(attempt["checkpointed"] for attempt in live.attempts("resuming")))
    live.fill()
    gate.touch()
    until(lambda: "waits for room" in warnings(live, "resuming"))
    live.make_room()
    assert [attempt["state"] for attempt in live.wait("resuming")["attempts"]] == [
        "failed",
        "succeeded",
    ]


def test_a_checkpoint_that_does_not_fit_leaves_the_last_one_and_the_room(small_store, tmp_path):
    live, gate, end = small_store, tmp_path / "gate", tmp_path / "end"
    work = f"""
cd $BURSTLANE_CHECKPOINT_DIR; [ -e model ] && exec cat model
echo first > model; {wait_at(gate)}
for part in a b c d model; do head -c 1000000 /dev/urandom > $part; done; {wait_at(end)}; exit 1
"""
    live.submit("saving", work, checkpoint="auto", retries=1)
    until(lambda: any(attempt["checkpointed"] for attempt in live.attempts("saving")))
    live.fill(leaving=2_500_000)
    gate.touch()
    until(lambda: f"could not be kept: The store {live.disk} is full" in warnings(live, "saving"))
    end.touch()
    live.wait("saving")
    assert live.log("saving").endswith("first\n") and live.free_bytes() > 2_000_000
    live.make_room()


def test_a_node_with_a_full_disk_still_stops_its_work(small_store):
    live = small_store
    member = MemberFolder(live.inside(live.disk / "node/member"))
    member.path.mkdir(parents=True)
    with subprocess.Popen(["sleep", "60"]) as work, (member.path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        write_json(member.path / "pid", work.pid)
        live.fill()
        NodeFolder(member.path.parent).drain("lease", 1)
    live.make_room()
    assert work.returncode == -signal.SIGTERM
    assert sorted(path.name for path in member.path.iterdir()) == ["lock", "pid"]
