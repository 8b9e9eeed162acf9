"""These tests cover reclaims, lost nodes and checkpoints, with real processes."""

import os
import signal
import sys

import psutil
import pytest

from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.trees.snapshots import member_histories
from burstlane.supervisor.processes import is_running
from tests.support.live import until

ON_SPOT = {"gpus": "H100", "checkpoint": "auto"}


@pytest.fixture
def server(shared_server):
    return shared_server


def endings(server, name):
    return [(attempt["market"], attempt["state"]) for attempt in server.attempts(name)]


def test_k2_a_trainer_under_two_shells_is_told_and_resumes_where_it_saved(server):
    script = """
import os, pathlib, signal, sys, time
file = pathlib.Path("saves/step.out")
if file.exists():
    sys.exit(print("resumed at", file.read_text()))
def save(*_):
    time.sleep(0.3)
    print("saving")
    file.write_text("17")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("at step 17")
time.sleep(600)
"""
    run = f"sh -c \"bash -c '{sys.executable} train.py; true'; true\" | grep --line-buffered ."
    server.submit("nested", run, {"train.py": script}, gpus="H100", checkpoint_dir="saves")
    server.wait_for_log("nested", "at step 17")
    server.command("sandbox", "reclaim", server.attempts("nested")[0]["node"])
    server.wait("nested")
    assert endings(server, "nested") == [("spot", "reclaimed"), ("spot", "succeeded")]
    assert server.log("nested").endswith("resumed at 17\n")


@pytest.mark.parametrize("how", ["reclaim", "power cut", "supervisor killed", "job killed"])
def test_a_half_written_file_is_never_restored(server, how):
    name, gate = how.replace(" ", "-"), server.folder / f"gate-{how.split()[0]}"
    run = f"""
cd $BURSTLANE_CHECKPOINT_DIR
[ $BURSTLANE_ATTEMPT = 2 ] && exec cat model
echo whole > model
until [ -e {gate} ]; do sleep 0.05; done
exec 3> model; printf hal >&3; sleep 1; echo "writing $$ $PPID"; exec sleep 600
"""
    server.submit(name, run, **ON_SPOT, retries=int(how == "job killed"))
    until(lambda: any(attempt["checkpointed"] for attempt in server.attempts(name)))
    gate.touch()
    server.wait_for_log(name, "writing")
    job, supervisor = map(int, server.log(name).split()[1:])
    if how == "reclaim":
        server.reclaim(name)
    else:
        machine = server.home / "sandbox/machines" / server.attempts(name)[0]["node"]
        victims = {"power cut": int((machine / "pid").read_text()), "job killed": job}
        os.kill(victims.get(how, supervisor), signal.SIGKILL)
    assert len(server.wait(name)["attempts"]) == 2
    assert server.log(name).splitlines()[-1] == "whole"


def test_a_command_that_cleared_its_environment_does_not_outlive_its_supervisor(server):
    run = '[ $BURSTLANE_ATTEMPT = 2 ] && exit; sleep 0.5; echo "$$ $PPID"; exec env -i sleep 600'
    server.submit("hidden", run)
    job, supervisor = (
        psutil.Process(int(pid)) for pid in until(lambda: server.log("hidden")).split()
    )
    supervisor.kill()
    server.wait("hidden")
    assert not is_running(job)


def test_a_job_that_saves_all_the_time_still_has_checkpoints_kept(server):
    run = """
cd $BURSTLANE_CHECKPOINT_DIR
[ -e step ] && exec cat step
for step in $(seq 10000); do echo $step > new; mv new step; sleep 0.05; done
"""
    server.submit("busy", run, **ON_SPOT)
    until(lambda: any(attempt["checkpointed"] for attempt in server.attempts("busy")))
    server.client.cancel("busy")
    assert server.wait("busy", "cancelled")["warnings"] == []


def test_a_job_that_saves_nothing_is_warned_about_and_leaves_spot(server):
    run = '[ $BURSTLANE_MARKET = spot ] || exit 0; echo "try $BURSTLANE_ATTEMPT"; sleep 600'
    server.submit("liar", run, **ON_SPOT)
    for number in (1, 2):
        server.wait_for_log("liar", f"try {number}")
        server.reclaim("liar")
    assert "saved nothing" in server.wait("liar")["warnings"][0]
    assert endings(server, "liar") == [("spot", "reclaimed")] * 2 + [("on-demand", "succeeded")]


def test_one_reclaimed_node_restarts_the_whole_gang(server):
    run = '[ $BURSTLANE_ATTEMPT = 2 ] || { echo "up $RANK"; sleep 600; }'
    server.submit("pair", run, **ON_SPOT, nodes=2)
    until(lambda: server.log("pair").count("up") == 2)
    server.reclaim("pair", rank=1)
    server.wait("pair")
    assert endings(server, "pair") == [("spot", "reclaimed"), ("spot", "succeeded")]
    until(lambda: not server.client.nodes())
    assert float(server.client.cost("all")["burst"]) == pytest.approx(
        float(server.bill()["total"]), abs=1e-4
    )


def test_a_gang_does_not_resume_from_a_save_that_one_member_had_not_finished(server):
    gate = server.folder / "gate-shards"
    run = f"""
cd $BURSTLANE_CHECKPOINT_DIR
[ $BURSTLANE_ATTEMPT = 2 ] && exec echo resumed $(cat shard-0 shard-1)
echo 1 > shard-$RANK
until [ -e {gate} ]; do sleep 0.05; done
if [ $RANK = 0 ]; then echo 2 > shard-0; else exec 3> shard-1; fi; echo "saving $RANK"; sleep 600
"""
    job = server.submit("shards", run, **ON_SPOT, nodes=2)
    store, key = FolderStore(server.home / "store"), f"checkpoints/{job}.0"

    def saves():
        return [history[0].body["saves"] for history in member_histories(store, key).values()]

    until(lambda: saves() == [1, 1])
    gate.touch()
    until(lambda: saves() == [2, 1] and "saving 1" in server.log("shards"))
    server.reclaim("shards", rank=1)
    server.wait("shards")
    assert server.log("shards").count("resumed 1 1\n") == 2
