"""A replica's start is shown by phase, and a service may keep a rented replica warm."""

import pytest

from burstlane.model import events
from burstlane.model.errors import InputError
from burstlane.policy.transitions.replicas import note_start_phases
from burstlane.policy.views.start_phases import start_advice, start_phases
from tests.support.policy import burst, home

SCALED = {"replicas": {"min": 1, "max": 3}, "concurrency": 4}


def test_a_start_is_shown_by_phase_with_the_one_to_shorten(serving):
    world = serving()
    world.load_s = 100
    world.hand_in("chat")
    world.run(100, tick=20)
    [attempt] = world.live("chat")
    phases = (("code", 1), ("weights", 70), ("packages", 40), ("setup", 4))
    started = events.MemberStarted(attempt.started_at + 80, attempt.id, 0, phases)
    world.controller.state.attempts.edit(attempt).running_at = started.at
    note_start_phases(world.controller.state, attempt, started)
    assert start_phases(attempt) == {"node": 0, "launch": 5, **dict(phases), "load": 20}
    assert start_advice([attempt]).startswith("The phase to shorten is `weights`, which took 1m")


def test_a_warm_replica_is_priced_takes_the_first_overflow_and_stays(serving):
    world = serving()
    job = world.hand_in("chat", warm=1, **SCALED)
    assert "an hour" in job.warnings[0] and "in 30 days" in job.warnings[0]
    world.run(120, tick=20)
    assert world.markets("chat") == ["on-demand", "owned"]
    assert any("an hour, as `warm` asks" in message for message in world.audit())
    first = world.listed()
    world.demand = 5
    world.run(180, tick=10)
    assert world.workload("chat").scaling.wanted == len(world.listed()) > 1
    world.demand = 0
    world.run(2400, tick=60)
    assert world.listed() == first


def test_an_update_ends_with_one_warm_replica_of_the_new_version(serving):
    world = serving()
    for _ in range(2):
        world.hand_in("chat", warm=1, **SCALED)
        world.run(200, tick=10)
    assert (world.markets("chat"), world.markets("chat2")) == ([], ["on-demand", "owned"])


def test_a_warm_replica_is_not_taken_for_load(serving):
    world = serving()
    world.hand_in("chat", warm=1, **SCALED)
    world.run(120, tick=20)
    assert world.workload("chat").scaling.wanted == 1 and not world.rows("scale")


def test_an_update_starts_no_old_replica_for_load_that_the_warm_one_carries(serving):
    world = serving()
    world.hand_in("chat", warm=1, **SCALED)
    world.run(120, tick=20)
    world.demand = 5
    world.run(180, tick=10)
    world.hand_in("chat", warm=1, **SCALED)
    world.run(5)
    assert world.workload("chat2").scaling.wanted == len(world.attempts("chat")) == 2


def test_a_warm_replica_ends_with_its_budget(serving):
    world = serving(pools={"home": home(), "london": burst()}, teams={"lab": {"budget": 10}})
    world.hand_in("chat", warm=1, **SCALED)
    world.run(120, tick=20)
    assert len(world.listed()) == 2
    world.run(6 * 3600, tick=300)
    assert world.markets("chat") == ["owned"] and 0 < world.booked() <= 10_000_000


def test_a_warm_replica_comes_back_when_there_is_money_again(serving):
    world = serving(teams={"lab": {"budget": 2}})
    world.hand_in("chat", warm=1, **SCALED)
    world.run(2 * 3600, tick=300)
    assert world.markets("chat") == ["owned"]
    world.reconfigure(pools=world.config.pools, teams={"lab": {"budget": 100}})
    world.run(900, tick=60)
    assert world.markets("chat") == ["on-demand", "owned"]


@pytest.mark.parametrize(("most", "demand", "rented"), [(3, 5, 1), (2, 50, 1), (3, 50, 2)])
def test_beside_a_teams_own_replica_the_warm_one_is_the_first_overflow(
    serving, most, demand, rented
):
    world = serving(pools={"home": home(gpus=0), "london": burst()})
    own = {"baseline": {"urls": ["http://127.0.0.1:1"]}, "replicas": {"max": most}}
    world.hand_in("chat", warm=1, concurrency=4, **own)
    world.run(120, tick=20)
    world.demand = demand
    world.run(180, tick=10)
    assert world.workload("chat").scaling.wanted == 1 + rented
    assert world.markets("chat") == ["on-demand"] * rented


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"replicas": 1}, "Raise it to 2"),
        ({"replicas": {"max": 2}, "baseline": {"urls": ["http://a", "http://b"]}}, "Raise it to 3"),
        (SCALED | {"latency": "critical"}, "no burst pool"),
    ],
)
def test_a_warm_replica_that_could_not_be_kept_is_refused(idle, keys, said):
    with pytest.raises(InputError, match=said):
        idle.hand_in("chat", warm=1, **keys)
