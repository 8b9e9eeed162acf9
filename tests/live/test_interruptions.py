"""Reclaims, lost nodes and checkpoints, with real processes."""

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
def it(shared_server):
    return shared_server


def endings(it, name):
    return [(attempt["market"], attempt["state"]) for attempt in it.attempts(name)]


def test_k2_a_trainer_under_two_shells_is_told_and_resumes_where_it_saved(it):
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
    it.submit("nested", run, {"train.py": script}, gpus="H100", checkpoint_dir="saves")
    it.wait_for_log("nested", "at step 17")
    it.command("sandbox", "reclaim", it.attempts("nested")[0]["node"])
    it.wait("nested")
    assert endings(it, "nested") == [("spot", "reclaimed"), ("spot", "succeeded")]
    assert it.log("nested").endswith("resumed at 17\n")


@pytest.mark.parametrize("how", ["reclaim", "power cut", "supervisor killed", "job killed"])
def test_a_half_written_file_is_never_restored(it, how):
    name, gate = how.replace(" ", "-"), it.folder / f"gate-{how.split()[0]}"
    run = f"""
cd $BURSTLANE_CHECKPOINT_DIR
[ $BURSTLANE_ATTEMPT = 2 ] && exec cat model
echo whole > model
until [ -e {gate} ]; do sleep 0.05; done
exec 3> model; printf hal >&3; sleep 1; echo "writing $$ $PPID"; exec sleep 600
"""
    it.submit(name, run, **ON_SPOT, retries=int(how == "job killed"))
    until(lambda: any(attempt["checkpointed"] for attempt in it.attempts(name)))
    gate.touch()
    it.wait_for_log(name, "writing")
    job, supervisor = map(int, it.log(name).split()[1:])
    if how == "reclaim":
        it.reclaim(name)
    else:
        machine = it.home / "sandbox/machines" / it.attempts(name)[0]["node"]
        victims = {"power cut": int((machine / "pid").read_text()), "job killed": job}
        os.kill(victims.get(how, supervisor), signal.SIGKILL)
    assert len(it.wait(name)["attempts"]) == 2
    assert it.log(name).splitlines()[-1] == "whole"


def test_a_command_that_cleared_its_environment_does_not_outlive_its_supervisor(it):
    run = '[ $BURSTLANE_ATTEMPT = 2 ] && exit; sleep 0.5; echo "$$ $PPID"; exec env -i sleep 600'
    it.submit("hidden", run)
    job, supervisor = (psutil.Process(int(pid)) for pid in until(lambda: it.log("hidden")).split())
    supervisor.kill()
    it.wait("hidden")
    assert not is_running(job)


def test_a_job_that_saves_all_the_time_still_has_checkpoints_kept(it):
    run = """
cd $BURSTLANE_CHECKPOINT_DIR
[ -e step ] && exec cat step
for step in $(seq 10000); do echo $step > new; mv new step; sleep 0.05; done
"""
    it.submit("busy", run, **ON_SPOT)
    until(lambda: any(attempt["checkpointed"] for attempt in it.attempts("busy")))
    it.client.cancel("busy")
    assert it.wait("busy", "cancelled")["warnings"] == []


def test_a_job_that_saves_nothing_is_warned_about_and_leaves_spot(it):
    run = '[ $BURSTLANE_MARKET = spot ] || exit 0; echo "try $BURSTLANE_ATTEMPT"; sleep 600'
    it.submit("liar", run, **ON_SPOT)
    for number in (1, 2):
        it.wait_for_log("liar", f"try {number}")
        it.reclaim("liar")
    assert "saved nothing" in it.wait("liar")["warnings"][0]
    assert endings(it, "liar") == [("spot", "reclaimed")] * 2 + [("on-demand", "succeeded")]


def test_one_reclaimed_node_restarts_the_whole_gang(it):
    run = '[ $BURSTLANE_ATTEMPT = 2 ] || { echo "up $RANK"; sleep 600; }'
    it.submit("pair", run, **ON_SPOT, nodes=2)
    until(lambda: it.log("pair").count("up") == 2)
    it.reclaim("pair", rank=1)
    it.wait("pair")
    assert endings(it, "pair") == [("spot", "reclaimed"), ("spot", "succeeded")]
    until(lambda: not it.client.nodes())
    assert float(it.client.cost("all")["burst"]) == pytest.approx(
        float(it.bill()["total"]), abs=1e-4
    )


def test_a_gang_does_not_resume_from_a_save_that_one_member_had_not_finished(it):
    gate = it.folder / "gate-shards"
    run = f"""
cd $BURSTLANE_CHECKPOINT_DIR
[ $BURSTLANE_ATTEMPT = 2 ] && exec echo resumed $(cat shard-0 shard-1)
echo 1 > shard-$RANK
until [ -e {gate} ]; do sleep 0.05; done
if [ $RANK = 0 ]; then echo 2 > shard-0; else exec 3> shard-1; fi; echo "saving $RANK"; sleep 600
"""
    job = it.submit("shards", run, **ON_SPOT, nodes=2)
    store, key = FolderStore(it.home / "store"), f"checkpoints/{job}.0"

    def saves():
        return [history[0].body["saves"] for history in member_histories(store, key).values()]

    until(lambda: saves() == [1, 1])
    gate.touch()
    until(lambda: saves() == [2, 1] and "saving 1" in it.log("shards"))
    it.reclaim("shards", rank=1)
    it.wait("shards")
    assert it.log("shards").count("resumed 1 1\n") == 2
