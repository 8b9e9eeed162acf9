"""These tests cover releasing nodes by hand and recovering jobs, on the virtual clock."""

from dataclasses import replace

from burstlane.control.act.job_copies import read_copies
from burstlane.control.stores.server_store import store_of
from burstlane.model.events import ReleaseRequested, RentingResumed
from burstlane.operations.rescue import Recovery
from tests.support.simulated import Simulation


def two_jobs(folder):
    world = Simulation(folder)
    world.submit("a", takes=600)
    world.submit("b", takes=600)
    world.run(10)
    return world


def test_the_emergency_stop_outlasts_a_restart_until_it_is_lifted(tmp_path):
    world = two_jobs(tmp_path)
    world.tell(ReleaseRequested, (), True, "root")
    world.run(5)
    assert world.cloud.live() == []
    world.restart()
    world.run(400, tick=50)
    assert (len(world.cloud.vms), world.workload("a").state) == (2, "queued")
    assert world.why("a")["london", "on-demand"] == "cap"
    assert "`burstlane nodes resume`" in str(world.workload("a").decision.options)
    world.tell(RentingResumed)
    world.run(700, tick=50)
    assert [world.workload(name).state for name in "ab"] == ["succeeded"] * 2


def test_a_launch_in_flight_is_seen_through_and_then_released(tmp_path):
    world = Simulation(tmp_path)
    world.cloud.lose_replies = True
    world.submit("a")
    world.run()
    world.tell(ReleaseRequested, (), True)
    world.run(5)
    world.cloud.lose_replies = False
    world.run(40)
    assert (len(world.cloud.vms), world.cloud.live(), world.engine.started) == (1, [], [])


def test_one_node_is_drained_and_its_work_goes_on_elsewhere(tmp_path):
    world = two_jobs(tmp_path)
    node = world.attempts("a")[0].slots[0].node
    world.tell(ReleaseRequested, (node,))
    world.run(20)
    assert world.cloud.vms[node].end_reason == "released"
    assert [[one.outcome for one in world.attempts(name)] for name in "ab"] == [
        ["preempted", None],
        [None],
    ]


def test_a_rented_job_has_a_private_copy_until_it_ends(tmp_path):
    world = two_jobs(tmp_path)
    store = store_of(world.config, world.home)
    assert sorted(read_copies(store)[0]) == ["a", "b"]
    assert (store.root / "jobs").stat().st_mode & 0o077 == 0
    world.run(700, tick=50)
    assert read_copies(store) == ({}, [])


def test_recover_leaves_alone_what_is_not_ours(tmp_path, monkeypatch):
    for name in ("lost", "stranger", "new"):
        (tmp_path / name).mkdir()
    lost, stranger = two_jobs(tmp_path / "lost"), two_jobs(tmp_path / "stranger")
    lost.cloud.vms["theirs"] = replace(stranger.cloud.live()[0], id="theirs", node="theirs")
    del lost.cloud.vms[lost.attempts("b")[0].slots[0].node]
    store = store_of(lost.config, lost.home)
    store.put("jobs/c.json", b"{")
    monkeypatch.setattr("burstlane.operations.rescue.cloud_of", lambda *_: lost.cloud)

    new = Simulation(tmp_path / "new")
    recovery = Recovery(new.adapters.fleet, tmp_path, store, lambda _: False, new.inbox.append)
    found = recovery.run(dry_run=False, named=(), gone_too=False)
    assert [node["state"] for node in found["nodes"]] == ["deleted", "not ours"]
    assert [machine.id for machine in lost.cloud.live()] == ["theirs"]
    assert {job["id"]: job["state"] for job in found["jobs"]} == {"a": "resubmitted", "b": "left"}
    assert list(found["errors"]) == ["jobs/c.json"]
    new.run()
    assert list(new.controller.state.workloads) == ["a"]


def recovered(lost, folder, monkeypatch):
    """Recover into a simulation with a new database and the same store."""
    monkeypatch.setattr("burstlane.operations.rescue.cloud_of", lambda *_: lost.cloud)
    folder.mkdir()
    new, store = Simulation(folder), store_of(lost.config, lost.home)

    def recover():
        def is_known(name):
            return name in new.controller.state.workloads

        recovery = Recovery(new.adapters.fleet, folder, store, is_known, new.inbox.append)
        found = recovery.run(dry_run=False, named=(), gone_too=False)
        new.run()
        return [(job["id"], job["state"]) for job in found["jobs"]]

    return new, recover


def test_recover_brings_back_the_stages_that_were_waiting(tmp_path, monkeypatch):
    lost = two_jobs(tmp_path)
    lost.submit("d", takes=10, after=["a"])
    lost.submit("c", takes=10, after=["d", "b"])
    lost.run(10)
    new, recover = recovered(lost, tmp_path / "new", monkeypatch)
    assert recover() == [(name, "resubmitted") for name in "abdc"]
    assert recover() == []
    assert [new.workload(name).blocked_on for name in "dc"] == [("a",), ("d", "b")]
    new.run(1000, tick=50)
    assert [new.workload(name).state for name in "abcd"] == ["succeeded"] * 4


def test_recover_brings_back_a_service_under_replica_names_not_used_before(tmp_path, monkeypatch):
    lost = Simulation(tmp_path)
    lost.submit("chat", kind="service", replicas=1)
    lost.run(10)
    store = store_of(lost.config, lost.home)
    for attempt in ("chat.0.2", "chat.7.1"):
        store.put(f"runs/{attempt}/gate", b"")
    new, recover = recovered(lost, tmp_path / "new", monkeypatch)
    assert recover() == [("chat", "resubmitted")]
    new.run(10)
    assert [attempt.id for attempt in new.attempts("chat")] == ["chat.0.3"]
    assert new.controller.state.workloads.long_running["chat"].scaling.tasks_made == 8
