"""Quotas, borrowing, fair share, backfill, and the place in the queue."""

import pytest

from burstlane.policy.scheduler.admission import NeverRunsError
from burstlane.policy.views.queue_forecast import forecast_start
from tests.support.money import Accounts
from tests.support.policy import HOUR, START, burst, home, offer

HOME, ON_DEMAND = ("home", "owned"), ("london", "on-demand")
RESUMES = {"checkpoint": "auto", "takes": 10 * HOUR}


def at_home(gpus, nodes=1, **config):
    return Accounts(pools={"home": home(gpus=f"A100:{gpus}", nodes=nodes)}, **config)


def in_cloud(max_gpus, **config):
    london = burst(offer(spot=None), max_gpus=max_gpus, idle_timeout=300)
    return Accounts(pools={"home": home(gpus=0), "london": london}, **config)


def lenders(**changes):
    return {"owner": {"gpu_quota": 3} | changes, "guest": {"gpu_quota": 1, "borrow": 9}}


def test_only_work_that_checkpoints_borrows_and_only_what_is_idle_and_lent():
    it = at_home(8, teams=lenders(lend=2))
    for name in ("own", "unsafe"):
        it.submit(name, team="guest")
    it.submit("loan", team="guest", shards=5, **RESUMES)
    assert it.running() == ["loan", "loan", "own"]
    assert it.why("unsafe")[HOME] == it.why("loan")[HOME] == ("refused", "quota")
    assert "only jobs that checkpoint" in it.option("unsafe", *HOME).detail


def test_a_gang_borrows_and_work_that_cannot_checkpoint_gets_its_teams_own_quota():
    it = at_home(8, teams={"owner": {"gpu_quota": 4}, "guest": {"gpu_quota": 2, "borrow": 4}})
    for name in ("a", "gang"):
        it.submit(name, team="guest", gpus=2, **RESUMES)
    it.submit("unsafe", team="guest", gpus=2)
    assert it.running() == ["a", "gang", "unsafe"]
    it.submit("mine", team="owner", gpus=4)
    assert it.running() == ["mine", "unsafe"]


def test_a_lender_gets_its_room_back_by_checkpoint_and_the_newest_goes():
    it = at_home(4, teams=lenders())
    for name in "abcd":
        it.submit(name, team="guest", **RESUMES)
        it.advance(HOUR)
    it.submit("mine", team="owner", gpus=2)
    assert it.running() == ["a", "b", "mine"]
    it.advance(20 * HOUR)
    assert it.outcomes("c") == it.outcomes("d") == ["displaced", "succeeded"]
    assert it.workloads["d"].ended_at == START + 14 * HOUR, "it lost only the hour that it waited"


def test_a_lender_does_not_pay_to_burst_while_its_gpus_at_home_are_lent():
    it = Accounts(pools={"home": home(gpus="A100:2"), "london": burst()}, teams=lenders())
    it.submit("a", team="guest", shards=2, market="on-demand", **RESUMES)
    it.submit("mine", team="owner")
    assert it.places("mine") == [HOME]


def test_work_within_its_own_quota_is_never_displaced():
    it = at_home(2, teams={"owner": {"gpu_quota": 2}, "guest": {"gpu_quota": 2, "borrow": 2}})
    it.submit("a", team="guest", shards=2, **RESUMES)
    it.submit("mine", team="owner")
    assert it.running() == ["a", "a"]


@pytest.mark.parametrize("max_gpus", [4, 100])
def test_rented_loans_are_recalled_whether_or_not_the_cap_is_in_the_way(max_gpus):
    it = in_cloud(max_gpus, teams=lenders())
    it.submit("loan", team="guest", shards=4, **RESUMES)
    it.advance(HOUR)
    it.submit("mine", team="owner", nodes=2)
    assert it.running() == ["loan", "loan", "mine"]
    assert it.outcomes("loan").count("displaced") == 2


def test_a_team_that_floods_the_queue_does_not_hold_up_another():
    it = at_home(1, teams={"x": {}, "y": {}})
    it.submit("flood", team="x", shards=20, priority=1000)
    it.submit("one", team="y")
    it.advance(3 * HOUR)
    assert it.started("one") == 1


@pytest.mark.parametrize(
    ("config", "hour"), [({"fair_share": False}, 5), ({"teams": {"x": {"max_priority": 1}}}, 5)]
)
def test_without_fair_share_or_with_leave_to_priority_counts_across_teams(config, hour):
    it = at_home(1, **config | {"teams": {"x": {}, "y": {}} | config.get("teams", {})})
    it.submit("flood", team="x", shards=5, priority=1)
    it.submit("one", team="y")
    it.advance(6 * HOUR)
    assert it.started("one") == hour


def test_busy_teams_get_gpus_in_proportion_to_their_shares_each_in_its_own_order():
    it = at_home(4, teams={"x": {"share": 3}, "y": {}})
    for team in "xy":
        it.submit(team, team=team, shards=100, run_now=False)
    it.advance(19.5 * HOUR)
    assert (len(it.places("x")), len(it.places("y"))) == (60, 20)
    order = [int(a.task.split(".")[1]) for a in it.attempts.values() if a.workload == "y"]
    assert order == list(range(20))


@pytest.mark.parametrize(("half_life", "first"), [("30d", "y"), ("1d", "x")])
def test_old_use_fades(half_life, first):
    it = at_home(1, teams={"x": {}, "y": {}}, fair_share={"half_life": half_life})
    it.submit("long-ago", team="x", takes=10 * HOUR)
    it.advance(7 * 24 * HOUR)
    it.submit("lately", team="y", takes=2 * HOUR)
    for team in "yx" if first == "x" else "xy":
        it.submit(team, team=team)
    it.advance(2.5 * HOUR)
    assert it.running() == [first]


SCARCE = {
    "home": lambda: at_home(1, nodes=4),
    "quota": lambda: at_home(1, nodes=8, teams={"x": {"gpu_quota": 4}}),
    "cap": lambda: in_cloud(4),
}


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("scarce", SCARCE)
def test_a_stream_of_small_jobs_never_starves_a_gang(scarce, known):
    it, small = SCARCE[scarce](), {"duration": "1h"} if known else {}
    for number in range(16):
        if number == 3:
            it.submit("gang", nodes=4)
        it.submit(f"small{number}", **small)
        it.advance(HOUR / 3)
    assert it.started("gang") == pytest.approx(5 / 3)


@pytest.mark.parametrize("scarce", SCARCE)
def test_work_that_ends_in_time_is_backfilled_even_from_behind_a_longer_job(scarce):
    it = SCARCE[scarce]()
    it.submit("first", duration="3h", takes=3 * HOUR)
    it.submit("gang", nodes=4)
    it.submit("long", duration="4h")
    it.submit("short", duration="2h", takes=2 * HOUR)
    assert it.running() == ["first", "short"]
    it.advance(4 * HOUR)
    assert it.started("gang") == 3


def test_a_gang_whose_turn_has_come_keeps_it_when_shares_shift():
    it = at_home(1, nodes=2, teams={"x": {}, "y": {}, "z": {}})
    it.submit("past", team="x", takes=HOUR)
    it.submit("busy", team="y", takes=10 * HOUR)
    it.advance(3 * HOUR)
    it.submit("gang", team="x", nodes=2)
    it.submit("behind", team="y")
    it.submit("newcomer", team="z", takes=50 * HOUR)
    it.advance(8 * HOUR)
    assert it.started("gang") == 10


def test_the_outlook_foretells_each_place_and_start():
    it = at_home(2, teams={"x": {}, "y": {}})
    jobs = [
        ("a", "x", 2, 2),
        ("b", "x", 1, 3),
        ("c", "x", 2, 1),
        ("d", "y", 1, 1),
        ("e", "x", 2, 1),
    ]
    for name, team, gpus, hours in jobs:
        it.submit(name, team=team, gpus=gpus, duration=f"{hours}h", takes=hours * HOUR)
    told = {name: forecast_start(it.state, name, it.world.now) for name in "abcde"}
    assert told.pop("a") is None
    assert [told[name][:2] for name in "dbce"] == [(1, 4), (2, 4), (3, 4), (4, 4)]
    it.advance(20 * HOUR)
    for name, said in told.items():
        assert said[2:] == (START + it.started(name) * HOUR, "home", "estimates")


def test_the_outlook_knows_the_lanes_wait_the_budget_and_a_guess():
    pools = {"home": home(), "london": burst(offer(spot=None), boot_time=60)}
    lanes = [{"name": "all", "pools": list(pools), "max_wait": "10m"}]
    it = Accounts(pools=pools, lanes=lanes, teams={"x": {"budget": 10}})
    it.submit("running")
    it.submit("bursts", duration="3h", takes=3 * HOUR)
    it.submit("too-dear", duration="9h")
    assert forecast_start(it.state, "bursts", START)[2:] == (START + 660, "london", "estimates")
    assert forecast_start(it.state, "too-dear", START)[2:] == (START + HOUR, "home", "guess")
    it = in_cloud(4, teams={"x": {"budget": 10}})
    for name, hours in (("spends", 3), ("waits", 1), ("never", 9)):
        it.submit(name, duration=f"{hours}h")
    assert forecast_start(it.state, "waits", START)[2:] == (
        START + 31 * 24 * HOUR,
        "london",
        "budget",
    )
    assert forecast_start(it.state, "never", START)[2:] == (None, None, "unknown")


def test_a_gang_that_has_nobody_to_borrow_from_is_refused():
    it = at_home(8, teams={"owner": {"gpu_quota": 4, "lend": 1}, "guest": lenders()["guest"]})
    with pytest.raises(NeverRunsError, match="whole quota of 2 GPUs"):
        it.submit("gang", team="guest", gpus=3, **RESUMES)


def test_a_gang_that_waits_for_lenders_holds_up_none_of_its_teams_own_quota():
    it = at_home(8, teams=lenders())
    it.submit("busy", team="owner", gpus=3, takes=10 * HOUR)
    it.submit("gang", team="guest", gpus=3, **RESUMES)
    it.submit("small", team="guest")
    assert it.running() == ["busy", "small"]
