"""The supervisor as a cluster runs it, with no server to report to."""

import os
import signal
import time

import pytest

from burstlane.control.act.gang_variables import gang_variables
from burstlane.model.providers.azure import AZURE
from burstlane.storage import gates
from burstlane.storage.logs import read_log
from burstlane.supervisor import processes
from burstlane.supervisor.attempt.memory import oom_kills
from burstlane.supervisor.attempt.results import read_results
from burstlane.supervisor.network.addresses import cloud_interface
from burstlane.supervisor.node import NodeSupervisor
from burstlane.supervisor.preparation.caches import built_once
from tests.support.live import until


def test_a_bridged_gang_on_azure_keeps_to_the_clouds_ethernet(member, tmp_path):
    variables = gang_variables(nodes=2, rank=0, gpus=8, bridged=True, provider=AZURE)
    env = {name: str(value) for name, value in variables.items()} | {"BURSTLANE_TEAM": "vision"}
    run = f"echo $GLOO_SOCKET_IFNAME $NCCL_IB_DISABLE > {tmp_path}/seen"
    assert member(run, env=env).wait() == 0
    assert (tmp_path / "seen").read_text().split() == [cloud_interface()[0], "1"]


def test_a_withdrawn_run_does_nothing(member, store, tmp_path):
    gates.settle(store, "run_key/1", "withdrawn")
    assert member(f"touch {tmp_path}/ran").wait() == 143
    assert not (tmp_path / "ran").exists() and not read_results(store, "w")


@pytest.mark.slow
def test_a_run_that_its_engine_starts_again_runs_once(member, store, tmp_path):
    run = f"echo ran >> {tmp_path}/runs; exit 4"
    assert [member(run).wait(), member(run).wait()] == [4, 143]
    assert (tmp_path / "runs").read_text() == "ran\n"
    assert read_results(store, "w")["w.0.1"][0]["reports"][-1]["code"] == 4


@pytest.mark.slow
def test_setup_runs_once_on_a_node_and_inside_the_wrapper(member, store):
    wrapper = ["env", "PATH=/usr/bin:/bin", "INSIDE={cache}"]
    setup = "echo building; cd $BURSTLANE_SETUP_DIR; mkdir bin; ln -s $(which printenv) bin/show"
    for number in (1, 2):
        assert member("show INSIDE", number, wrapper, setup=setup).wait() == 0
    first, second = (read_log(store, f"logs/{number}", 0).decode() for number in (1, 2))
    assert first == f"building\n{second}"
    assert second.endswith(f"/burstlane-{os.getuid()}-vision\n")


@pytest.mark.slow
def test_a_node_finds_its_supervisors_and_an_old_attempt_saves_over_nothing(
    member, store, tmp_path
):
    save = "$BURSTLANE_CHECKPOINT_DIR/state"
    old = member(f"trap 'echo old > {save}; exit' TERM; echo up; sleep 600 & wait")
    until(lambda: b"up" in read_log(store, "logs/1", 0))
    assert [found.pid for found in processes.supervisors_on(tmp_path.name)] == [old.pid]

    # It would write to the same paths as its successor, so that ends its command.
    assert member(f"echo new > {save}", 2).wait() == 0
    assert old.wait() == 128 + signal.SIGKILL
    assert member(f"cat {save}", 3).wait() == 0
    assert read_log(store, "logs/3", 0) == b"new\n"


@pytest.mark.slow
def test_a_command_that_saves_and_runs_on_is_ended_before_its_machine_is(member, store, tmp_path):
    save = "$BURSTLANE_CHECKPOINT_DIR/state"
    run = f"trap 'echo 17 > {save}' TERM; echo up; while :; do sleep 0.1; done"
    first = member(run, grace_s=600)
    until(lambda: b"up" in read_log(store, "logs/1", 0))
    contact = {"url": "http://127.0.0.1:1", "token": "", "address_file": None}
    boot = {"node": tmp_path.name, "contact": contact, "attempts_dir": None}
    node = NodeSupervisor(boot | {"lease_end": time.time() + 3600, "drain_s": 10})
    node.on_notice(1)

    assert node.run() == "reclaimed"
    assert first.wait(60) == 143
    assert member(f"cat {save}", 2).wait() == 0
    assert read_log(store, "logs/2", 0) == b"17\n"


def test_a_build_that_was_cut_short_starts_afresh(tmp_path):
    def fail(folder):
        (folder / "half").touch()
        raise OSError

    with pytest.raises(OSError):
        built_once(tmp_path / "it", fail)
    built_once(tmp_path / "it", lambda folder: (folder / "whole").touch())
    assert [path.name for path in built_once(tmp_path / "it", fail).iterdir()] == ["whole"]


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/job/7\n", "job/7/memory.events"),
        ("0::/\n", "memory.events"),
        ("5:cpu:/a\n4:memory:/pod/7\n0::/\n", "memory/memory.oom_control"),
    ],
)
def test_kills_for_lack_of_memory_are_read_from_either_kind_of_control_group(
    tmp_path, groups, file
):
    assert oom_kills(tmp_path) == 0
    counts = "oom_kill_disable 0\noom_kill 2\n"
    for path, text in (("proc/self/cgroup", groups), (f"sys/fs/cgroup/{file}", counts)):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert oom_kills(tmp_path) == 2
