"""Promises that have to hold when the config changes under running work."""

import pytest

from burstlane.engines.local import LocalEngine
from burstlane.engines.machine import GpuKind
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.policy.views.queue_forecast import forecast_start
from tests.support.money import Accounts
from tests.support.policy import HOUR, burst, home, offer
from tests.support.serving import Serving


def devices_in_use(world):
    attempts = world.state.attempts.values()
    return sorted(device for attempt in attempts for device in attempt.slots[0].devices)


class OneMachine(Accounts):
    """Its local pools have the `devices` that they list, as on a real machine."""

    def happen(self, event, fleet):
        for name, pool in fleet.config.pools.items():
            each = pool.gpus.number
            fleet.owned[name] = tuple(
                type(node)(node.id, node.shape, pool.devices[index * each :][:each])
                for index, node in enumerate(fleet.owned[name])
            )
        super().happen(event, fleet)

    def _record(self, journal):
        """A node that a reload has shrunk may be overfull, but no GPU may have two jobs."""
        assert len(devices_in_use(self)) == len(set(devices_in_use(self)))


@pytest.mark.parametrize(
    "after",
    [
        {"home": home(devices=[0]), "lab": home(devices=[1])},
        {"home": home(devices=[1]), "lab": home(devices=[0])},
        {"home": home(nodes=2, devices=[1, 0])},
    ],
    ids=["split", "swapped", "two-nodes"],
)
def test_a_gpu_that_is_given_to_another_node_is_free_only_once_its_job_has_ended(after):
    world = OneMachine(pools={"home": home(gpus="A100:2", devices=[0, 1])})
    world.submit("short", takes=HOUR, cpus=1, memory="1GB")
    world.submit("long", takes=2 * HOUR, cpus=1, memory="1GB")
    world.configure(pools=after)
    world.submit("third", takes=9 * HOUR, cpus=1, memory="1GB")
    world.submit("fourth", takes=9 * HOUR, cpus=1, memory="1GB")
    assert world.running() == ["long", "short"]

    world.advance(1.5 * HOUR)
    world.state.reindex()  # As a restart does.
    world.advance(0)
    assert (world.running(), devices_in_use(world)) == (["long", "third"], [0, 1])
    world.advance(HOUR)
    assert (world.running(), devices_in_use(world)) == (["fourth", "third"], [0, 1])


def local_devices(folder, **pools):
    config = Config.model_validate({"pools": pools})
    engines = {name: LocalEngine(name, config, folder, "0") for name in pools}
    return {
        name: [node.devices for node in engine.survey(()).nodes] for name, engine in engines.items()
    }


def test_local_pools_are_given_different_gpus(tmp_path, monkeypatch):
    kind = GpuKind("A100", 40 * 10**9)
    monkeypatch.setattr("burstlane.engines.local.detect_gpus", lambda: {kind: (0, 1, 2, 3, 4)})
    pools = {"first": home(nodes=2), "rest": {"engine": "local"}, "listed": home(devices=[1])}

    found = local_devices(tmp_path, **pools, last=home())

    assert found == {"first": [(0,), (2,)], "rest": [(4,)], "listed": [(1,)], "last": [(3,)]}


def test_two_pools_may_not_list_one_gpu(tmp_path):
    with pytest.raises(InputError, match="'home' and 'lab' both list device 1"):
        local_devices(tmp_path, home=home(devices=[1]), lab=home(devices=[1]))


def rented(world):
    return len(world.state.nodes)


@pytest.mark.parametrize(
    ("cap", "an_offer", "keys"),
    [
        ("max_gpus", offer(), {}),
        ("max_cpu_nodes", offer(gpus=0, cpus=1), {"gpus": 0, "cpus": 1, "memory": "1GB"}),
    ],
)
def test_a_lowered_cap_is_reached_as_tasks_end_though_there_is_a_backlog(cap, an_offer, keys):
    def pools(most):
        return {"home": home(gpus=0, cpus=0.5), "london": burst(an_offer, **{cap: most})}

    world = Accounts(pools=pools(4))
    world.submit("long", takes=9 * HOUR, market="on-demand", **keys)
    world.submit("many", takes=600, shards=100, market="on-demand", **keys)
    world.advance(60)
    world.configure(pools=pools(2))
    assert rented(world) == 4

    for _ in range(12):
        world.advance(600)
        assert (rented(world), world.running()) == (2, ["long", "many"])
    assert set(world.outcomes("many")) == {"succeeded", None} and world.outcomes("long") == [None]


def test_a_node_with_room_takes_no_new_work_while_its_pool_is_over_the_cap():
    def pools(most):
        return {"home": home(gpus=0), "london": burst(offer(gpus="A100:2"), max_gpus=most)}

    world = Accounts(pools=pools(4))
    for number in range(4):  # One of each node's two tasks is always running.
        world.submit(f"early-{number}", takes=600 + 300 * (number % 2), market="on-demand")
    world.submit("many", takes=600, shards=100, market="on-demand")
    world.configure(pools=pools(2))
    world.advance(700)
    assert world.why("many")["london", "on-demand"] == ("refused", "cap")

    world.advance(300)
    assert (rented(world), world.running()) == (1, ["many", "many"])


def test_nodes_that_still_boot_are_given_back_at_once():
    def pools(most):
        return {"home": home(gpus=0), "london": burst(max_gpus=most, boot_time=300)}

    world = Accounts(pools=pools(3))
    world.submit("many", shards=3, market="on-demand")
    world.configure(pools=pools(1))
    world.advance(600)
    assert (rented(world), world.running()) == (1, ["many"])


def test_replicas_which_never_end_are_stopped_for_a_lowered_cap(tmp_path):
    def pools(most):
        return {"home": home(gpus=0), "london": burst(max_gpus=most)}

    world = Serving(tmp_path, pools=pools(3))
    world.hand_in("chat", replicas={"min": 3, "max": 3})
    world.run(60, tick=30)
    assert len(world.cloud.live()) == 3

    world.config = Config.model_validate({"pools": pools(1)})
    world.controller.configure(world.connect())
    world.run(120, tick=30)

    assert len(world.cloud.live()) == len(world.listed()) == 1
    assert world.workload("chat").state == "running"


def away(**changes):
    return {"home": home(gpus="T4:1"), "london": burst(**{"country": "US"} | changes)}


@pytest.mark.parametrize(
    "change",
    [
        {"datasets": {"rows": {"tier": "uk-only"}}},
        {"datasets": {}},
        {"pools": away(max_gpus=0)},
        {"pools": away(offers=[offer(gpus="L4:1")])},
        {"lanes": [{"name": "all", "pools": ["home"]}]},
        {"teams": {"default": {"gpu_quota": 0}}},
    ],
    ids=["tier", "dataset", "cap", "offers", "lane", "quota"],
)
def test_work_that_is_left_with_no_pool_still_has_a_place_and_a_reason(change):
    world = Accounts(pools=away(max_gpus=1), datasets={"rows": {"tier": "open"}})
    world.submit("first", gpus="A100:1", datasets=[])
    world.submit("stranded", gpus="A100:1", datasets=["rows"])
    world.configure(**change)

    found = forecast_start(world.state, "stranded", world.world.now)

    assert (found.place, found.start_at, found.basis) == (1, None, "unknown")
    assert {verdict for verdict, _ in world.why("stranded").values()} == {"refused"}
