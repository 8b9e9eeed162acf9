"""These tests cover our work on a cluster that others use too."""

from concurrent.futures import Executor, Future

import pytest

from burstlane.control.context import ServerContext
from burstlane.control.controller import Controller
from burstlane.control.observe.observer import SLOW_S
from burstlane.model import events
from burstlane.policy.scheduler.admission import NeverRunsError
from tests.support.clusters import ClusterSimulation, cluster, joining
from tests.support.policy import HOUR, home
from tests.support.simulated import AtOnce


@pytest.fixture
def make(tmp_path):
    def make(max_wait=0, busy_for=0, **config):
        config.setdefault("pools", {"home": cluster(), "london": joining()})
        lanes = [{"name": "all", "pools": list(config["pools"]), "max_wait": max_wait}]
        world = ClusterSimulation(tmp_path, **{"lanes": lanes} | config)
        if busy_for:
            world.cluster.submit("theirs", takes=busy_for)
        world.run()
        return world

    return make


def detail(world, name, pool):
    options = world.workload(name).decision.options
    return next(
        option.detail for option in options if option.pool == pool and option.market != "spot"
    )


def test_it_takes_what_others_leave_free_and_bursts_the_rest(make):
    world = make()
    world.cluster.submit("theirs", gpus=1)
    world.run(5)
    world.submit("first", takes=200)
    world.submit("second", takes=50)
    world.run(210)
    assert world.places("first") == [(1, "home", "succeeded")]
    assert world.places("second") == [(1, "london", "succeeded")]
    assert world.attempts("first")[0].slots[0].node == "home0"


def test_it_waits_in_the_engines_queue_and_is_booked_only_from_its_start(make):
    pools = {"home": cluster(gpu_hour_cost=36), "london": joining()}
    world = make(max_wait=600, busy_for=200, pools=pools)
    world.submit("job", takes=100)
    world.run(100)
    assert (world.cluster.queued(), world.attempts("job")) == (["job"], [])
    assert world.workload("job").cost == 0
    assert detail(world, "job", "home") == "work waits in the cluster's own queue (Resources)"

    world.run(210)
    assert world.places("job") == [(1, "home", "succeeded")]
    assert (world.workload("job").cost, world.cloud.vms) == (1_000_000, {})
    assert "its turn came" in world.workload("job").decision.summary


def test_a_steady_backlog_of_other_peoples_jobs_does_not_push_ours_to_the_cloud(make):
    world = make(max_wait=600, busy_for=120)
    for number in range(5):
        world.cluster.submit(f"theirs-{number}", takes=120)
        world.submit(f"ours-{number}", takes=30, gpus=1)
        world.run(150, tick=10)
    world.run(200, tick=10)
    assert {world.places(f"ours-{number}")[0] for number in range(5)} == {(1, "home", "succeeded")}
    assert not world.cloud.vms


def test_the_ticket_is_kept_while_a_node_boots_and_withdrawn_once_it_is_ready(make):
    world = make(busy_for=HOUR)
    world.submit("job")
    world.run(115)
    assert (world.cluster.queued(), len(world.cloud.live())) == (["job"], 1)
    world.run(15)
    assert (world.cluster.queued(), world.places("job")) == ([], [(1, "london", None)])


def test_a_ticket_that_starts_first_drops_the_claim_on_the_booting_node(make):
    world = make(busy_for=60)
    world.submit("job")
    world.run(70)
    assert (world.places("job"), world.cloud.live()) == ([(1, "home", None)], [])


def test_a_ticket_that_starts_just_as_it_is_withdrawn_wins(make, monkeypatch):
    world = make(busy_for=HOUR)
    world.submit("job")
    world.run(115)
    survey, theirs = world.cluster.survey, world.cluster.jobs[0]

    def start_it_after_the_look(runs):
        seen = survey(runs)
        if seen.rented and theirs.running:
            world.cluster.end(theirs, code=0)
            with monkeypatch.context() as unheard:
                unheard.setattr(world, "tell", lambda *_: None)
                world.cluster.schedule()
        return seen

    monkeypatch.setattr(world.cluster, "survey", start_it_after_the_look)
    world.run(20)
    assert world.places("job") == [(1, "home", None)]
    assert world.attempts("job")[0].slots[0].node == "home0"


def test_room_that_the_engine_does_not_give_is_given_up_on(make):
    world = make()
    world.cluster.frozen = True
    world.submit("job")
    world.run(55)
    assert not world.cloud.vms
    world.run(10)
    assert (len(world.cloud.vms), world.cluster.queued()) == (1, ["job"])
    world.run(130)
    assert (len(world.cloud.vms), world.places("job")) == (1, [(1, "london", None)])


def test_tickets_are_bounded_and_go_by_priority(make):
    world = make(busy_for=50, pools={"home": cluster(max_queued=3)})
    world.submit("sweep", takes=10, shards=8)
    world.submit("urgent", takes=10, priority=1)
    world.run(10)
    assert world.cluster.queued() == ["urgent", "sweep", "sweep"]
    world.run(120)
    assert world.workload("sweep").state == "succeeded"


def test_tickets_count_against_the_quota_without_keeping_their_own_task_from_bursting(make):
    world = make(max_wait=30, busy_for=HOUR, teams={"default": {"gpu_quota": 2}})
    world.submit("sweep", shards=4)
    world.run(10)
    assert len(world.cluster.queued()) == 2
    world.run(160)
    assert world.places("sweep") == [(1, "london", None)] * 2
    assert (world.cluster.queued(), len(world.cloud.vms)) == ([], 2)


@pytest.mark.parametrize("other", [cluster(), home(gpus=2)], ids=["cluster", "local"])
def test_the_ticket_is_given_up_for_another_home_that_has_room(make, other):
    world = make(busy_for=HOUR, pools={"home": cluster(), "other": other})
    world.submit("blocker", takes=30, gpus=2)
    world.run()
    world.submit("job", gpus=2)
    world.run(10)
    if "other" in world.clusters:
        assert [*world.cluster.queued(), *world.clusters["other"].queued()] == ["job"]
    world.run(40)
    assert (world.places("job"), world.cluster.queued()) == ([(1, "other", None)], [])


def test_cancelling_takes_the_ticket_out_of_the_queue(make):
    world = make(max_wait=HOUR, busy_for=HOUR)
    world.submit("job")
    world.run(5)
    world.tell(events.CancelRequested, "job")
    world.run()
    assert (world.workload("job").state, world.cluster.queued()) == ("cancelled", [])
    assert not world.controller.state.tickets


def test_a_restart_at_every_step_doubles_nothing(make):
    world = make(max_wait=20, busy_for=HOUR)
    world.submit("job", takes=30)
    for _ in range(40):
        world.run(5)
        world.restart()
    assert world.places("job") == [(1, "london", "succeeded")]
    assert [len(job.starts) for job in world.cluster.jobs if job.name == "job"] == [0, 1]


def test_what_the_engine_refuses_fails_in_its_words(make):
    world = make()
    world.cluster.refusal = "no such account"
    world.submit("job")
    world.run()
    workload = world.workload("job")
    assert (workload.state, workload.message) == ("failed", "no such account")


@pytest.mark.parametrize(
    ("ending", "outcomes"),
    [
        ({"stopped": "lost"}, ["lost", None]),
        ({"stopped": "preempted"}, ["preempted", None]),
        ({"stopped": "cancelled"}, ["cancelled"]),
        ({"stopped": "timeout"}, ["timeout"]),
        ({"error": "out of memory"}, ["failed"]),
    ],
)
def test_only_the_nodes_failure_restarts(make, ending, outcomes):
    world = make()
    world.submit("job")
    world.run(5)
    world.cluster.end(world.cluster.jobs[0], **ending)
    world.run(10)
    assert [attempt.outcome for attempt in world.attempts("job")] == outcomes


def test_an_engine_that_is_down_is_reported_and_its_work_left_alone(make):
    world = make(pools={"home": cluster(), "other": cluster(), "london": joining()})
    world.submit("running", gpus=2)
    world.run(5)
    world.cluster.down = True
    world.run(5)
    world.submit("elsewhere", gpus=2)
    world.submit("waits", gpus=1, takes=10)
    world.run(600, tick=20)
    assert world.places("running") == [(1, "home", None)]
    assert world.places("elsewhere") == [(1, "other", None)]
    assert detail(world, "waits", "london") == "pool home can't be used: connection refused"
    assert not world.cloud.vms

    world.cluster.down = False
    world.run(150)
    assert world.places("waits") == [(1, "london", "succeeded")]
    assert [message for message in world.audit() if message.startswith("pool")] == [
        "pool home does not answer: connection refused",
        "pool home answers again",
    ]


def test_a_ticket_in_an_engine_that_is_down_holds_nothing_up_and_never_runs(make):
    world = make(busy_for=60, pools={"home": cluster(), "other": home(gpus=1)})
    world.submit("blocker", takes=20)
    world.submit("job")
    world.run(5)
    assert world.cluster.queued() == ["job"]
    world.cluster.down = True
    world.run(100)
    assert world.places("job") == [(1, "other", None)]
    assert world.cluster.jobs[-1].ending and not world.cluster.jobs[-1].starts


def test_a_cluster_that_has_never_answered_is_not_taken_as_empty(tmp_path):
    world = ClusterSimulation(tmp_path)
    world.cluster.down = True
    world.run()
    world.submit("job", gpus=2)
    assert world.warnings == ("Pool home has not answered yet, so the job may not fit it.",)
    world.submit("could-burst", takes=10)
    world.run(60)
    assert not world.cloud.vms
    world.cluster.down = False
    world.run(5)
    assert world.places("job") == [(1, "home", None)]


def test_an_engine_that_hangs_is_reported(make):
    class Hangs(Executor):
        def submit(self, call):
            return Future()

    world, executors = make(pools={"home": cluster()}), iter([Hangs(), AtOnce()])
    context = ServerContext(world.database, world.home, "http://127.0.0.1:1")
    world.controller = Controller(
        world.adapters, context, world.inbox, world.clock, lambda: next(executors)
    )
    world.run(SLOW_S - 5)
    assert not world.controller.adapters.fleet.away
    world.run(10)
    assert world.controller.adapters.fleet.away == {"home": "no answer in 30s"}


def test_a_node_without_its_gpus_is_given_back_by_the_deadline_and_removed(make):
    world = make(busy_for=HOUR, pools={"home": cluster(), "london": joining(join_timeout=60)})
    world.cluster.lacks_gpus = True
    world.submit("job")
    world.run(175)
    [node] = world.cluster.rented
    world.run(20)
    assert "It showed 0 of its 1 GPUs." in world.workload("job").warnings[0]
    assert node not in world.cluster.rented
    assert world.cloud.vms[node].ended_at and world.cluster.queued() == ["job"]


def test_an_idle_node_that_drops_out_of_its_cluster_is_given_back(make):
    world = make(busy_for=HOUR)
    world.submit("job", takes=10)
    world.run(150)
    world.cluster.rented.clear()
    world.run(55)
    assert world.cloud.live()
    world.run(15)
    assert not world.cloud.live()


def test_checkpointing_work_comes_home_without_running_twice(make):
    world = make(busy_for=300)
    world.submit("job", takes=10 * HOUR, duration=10 * HOUR, checkpoint="auto")
    world.run(330)
    assert world.places("job") == [(1, "london", "moved"), (2, "home", None)]


def test_a_missing_path_rules_a_pool_out_before_anything_is_rented(make):
    pools = {"home": cluster(mounts=["/data", "/home"]), "london": joining(mounts="/data")}
    world = make(busy_for=HOUR, pools=pools)
    world.submit("job", paths=["/data/set", "/home/alice"])
    world.run(10)
    assert detail(world, "job", "london") == "/home/alice is not among the pool's `mounts`"
    assert not world.cloud.vms
    with pytest.raises(NeverRunsError, match="/database is not among"):
        world.submit("never", paths="/database")


def test_a_dataset_is_copied_only_from_a_path_that_the_pool_sees(make):
    datasets = {
        name: {"tier": "open", "copies": {"home": f"/{name}/set"}} for name in ("near", "far")
    }
    pools = {"home": cluster(), "london": joining(mounts="/near")}
    world = make(busy_for=HOUR, pools=pools, datasets=datasets)
    for name in datasets:
        world.submit(name, datasets=name)
    world.run(130)
    assert world.why("far")["london", "on-demand"] == "transfer"
    order = world.cluster.jobs[-1].order
    assert (order.name, order.mounts[0]) == ("near", ("/near/set", False))
    assert order.members[0]["datasets"][0]["cache"] == "datasets/near"


def test_each_node_keeps_its_reserve(make):
    world = make(pools={"home": cluster(reserve={"cpus": 2, "memory": "20GB"})})
    world.submit("job", gpus=2)
    world.run()
    needs = world.cluster.jobs[0].order.needs
    assert (needs.millicpus, needs.memory) == (14_000, 80 * 10**9)
    with pytest.raises(NeverRunsError):
        world.submit("greedy", cpus=15)


def test_a_start_that_keeps_failing_is_shown_and_does_not_hold_a_paid_node(make, monkeypatch):
    def refuse(order):
        raise OSError("sudo: a password is required")

    pools = {"home": cluster(), "london": joining(boot_time=10, join_timeout=30)}
    world = make(max_wait=20, busy_for=HOUR, pools=pools)
    monkeypatch.setattr(world.cluster, "start", refuse)
    world.submit("job")
    world.run(15)
    assert "a password is required" in detail(world, "job", "home")
    world.run(80)
    assert world.workload("job").state == "failed"
    assert "a password is required" in world.workload("job").message


def test_a_result_that_cannot_be_read_holds_up_no_other_run(make, tmp_path):
    world = make()
    world.submit("unreadable")
    world.submit("other")
    world.run(5)
    (tmp_path / "shared/results/unreadable/0.1.0").symlink_to("/")
    for job in world.cluster.jobs:
        world.cluster.end(job, error="out of memory")
    world.run(10)
    assert [world.workload(name).state for name in ("unreadable", "other")] == ["running", "failed"]
    world.run(620, tick=10)
    assert world.workload("unreadable").message.startswith("its result can't be read")


def test_a_run_that_is_queued_for_a_node_that_is_gone_starts_again_elsewhere(make, monkeypatch):
    world = make(busy_for=HOUR)
    with monkeypatch.context() as patch:
        patch.setattr(world.cluster, "schedule", lambda: None)
        world.submit("job", takes=60)
        world.run(150)
        world.cloud.terminate(*world.cloud.vms, "lost")
        world.run(10)
    world.run(300)
    assert world.places("job") == [(1, "london", "lost"), (2, "london", "succeeded")]


def test_a_deadline_is_accepted_before_the_cluster_has_answered(tmp_path):
    world = ClusterSimulation(tmp_path, pools={"home": cluster()})
    world.cluster.down = True
    world.run()
    world.submit("job", deadline="2h", duration="1h")
    assert world.warnings == ("Pool home has not answered yet, so the job may not fit it.",)
