"""Teams share GPUs by quota, borrowing, fair share and backfill, and `why` forecasts the queue."""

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
    rehearsal = at_home(8, teams=lenders(lend=2))
    for name in ("own", "unsafe"):
        rehearsal.submit(name, team="guest")
    rehearsal.submit("loan", team="guest", shards=5, **RESUMES)
    assert rehearsal.running() == ["loan", "loan", "own"]
    assert rehearsal.why("unsafe")[HOME] == rehearsal.why("loan")[HOME] == ("refused", "quota")
    assert "only jobs that checkpoint" in rehearsal.option("unsafe", *HOME).detail


def test_a_gang_borrows_and_work_that_cannot_checkpoint_gets_its_teams_own_quota():
    rehearsal = at_home(
        8, teams={"owner": {"gpu_quota": 4}, "guest": {"gpu_quota": 2, "borrow": 4}}
    )
    for name in ("a", "gang"):
        rehearsal.submit(name, team="guest", gpus=2, **RESUMES)
    rehearsal.submit("unsafe", team="guest", gpus=2)
    assert rehearsal.running() == ["a", "gang", "unsafe"]
    rehearsal.submit("mine", team="owner", gpus=4)
    assert rehearsal.running() == ["mine", "unsafe"]


def test_a_lender_gets_its_capacity_back_by_checkpoint_and_the_newest_goes():
    rehearsal = at_home(4, teams=lenders())
    for name in "abcd":
        rehearsal.submit(name, team="guest", **RESUMES)
        rehearsal.advance(HOUR)
    rehearsal.submit("mine", team="owner", gpus=2)
    assert rehearsal.running() == ["a", "b", "mine"]
    rehearsal.advance(20 * HOUR)
    assert rehearsal.outcomes("c") == rehearsal.outcomes("d") == ["displaced", "succeeded"]
    assert rehearsal.workloads["d"].ended_at == START + 14 * HOUR, (
        "it lost only the hour that it waited"
    )


def test_a_lender_does_not_pay_to_burst_while_its_gpus_at_home_are_lent():
    rehearsal = Accounts(pools={"home": home(gpus="A100:2"), "london": burst()}, teams=lenders())
    rehearsal.submit("a", team="guest", shards=2, market="on-demand", **RESUMES)
    rehearsal.submit("mine", team="owner")
    assert rehearsal.places("mine") == [HOME]


def test_work_within_its_own_quota_is_never_preempted():
    rehearsal = at_home(
        2, teams={"owner": {"gpu_quota": 2}, "guest": {"gpu_quota": 2, "borrow": 2}}
    )
    rehearsal.submit("a", team="guest", shards=2, **RESUMES)
    rehearsal.submit("mine", team="owner")
    assert rehearsal.running() == ["a", "a"]


@pytest.mark.parametrize("max_gpus", [4, 100])
def test_rented_loans_are_recalled_whether_or_not_the_cap_is_in_the_way(max_gpus):
    rehearsal = in_cloud(max_gpus, teams=lenders())
    rehearsal.submit("loan", team="guest", shards=4, **RESUMES)
    rehearsal.advance(HOUR)
    rehearsal.submit("mine", team="owner", nodes=2)
    assert rehearsal.running() == ["loan", "loan", "mine"]
    assert rehearsal.outcomes("loan").count("displaced") == 2


def test_a_team_that_floods_the_queue_does_not_hold_up_another():
    rehearsal = at_home(1, teams={"x": {}, "y": {}})
    rehearsal.submit("flood", team="x", shards=20, priority=1000)
    rehearsal.submit("one", team="y")
    rehearsal.advance(3 * HOUR)
    assert rehearsal.started("one") == 1


@pytest.mark.parametrize(
    ("config", "hour"), [({"fair_share": False}, 5), ({"teams": {"x": {"max_priority": 1}}}, 5)]
)
def test_without_fair_share_or_with_leave_to_priority_counts_across_teams(config, hour):
    rehearsal = at_home(1, **config | {"teams": {"x": {}, "y": {}} | config.get("teams", {})})
    rehearsal.submit("flood", team="x", shards=5, priority=1)
    rehearsal.submit("one", team="y")
    rehearsal.advance(6 * HOUR)
    assert rehearsal.started("one") == hour


def test_busy_teams_get_gpus_in_proportion_to_their_shares_each_in_its_own_order():
    rehearsal = at_home(4, teams={"x": {"share": 3}, "y": {}})
    for team in "xy":
        rehearsal.submit(team, team=team, shards=100, run_now=False)
    rehearsal.advance(19.5 * HOUR)
    assert (len(rehearsal.places("x")), len(rehearsal.places("y"))) == (60, 20)
    order = [int(a.task.split(".")[1]) for a in rehearsal.attempts.values() if a.workload == "y"]
    assert order == list(range(20))


@pytest.mark.parametrize(("half_life", "first"), [("30d", "y"), ("1d", "x")])
def test_old_use_fades(half_life, first):
    rehearsal = at_home(1, teams={"x": {}, "y": {}}, fair_share={"half_life": half_life})
    rehearsal.submit("long-ago", team="x", takes=10 * HOUR)
    rehearsal.advance(7 * 24 * HOUR)
    rehearsal.submit("lately", team="y", takes=2 * HOUR)
    for team in "yx" if first == "x" else "xy":
        rehearsal.submit(team, team=team)
    rehearsal.advance(2.5 * HOUR)
    assert rehearsal.running() == [first]


SCARCE = {
    "home": lambda: at_home(1, nodes=4),
    "quota": lambda: at_home(1, nodes=8, teams={"x": {"gpu_quota": 4}}),
    "cap": lambda: in_cloud(4),
}


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("scarce", SCARCE)
def test_a_stream_of_small_jobs_never_starves_a_gang(scarce, known):
    rehearsal, small = SCARCE[scarce](), {"duration": "1h"} if known else {}
    for number in range(16):
        if number == 3:
            rehearsal.submit("gang", nodes=4)
        rehearsal.submit(f"small{number}", **small)
        rehearsal.advance(HOUR / 3)
    assert rehearsal.started("gang") == pytest.approx(5 / 3)


@pytest.mark.parametrize("scarce", SCARCE)
def test_work_that_ends_in_time_is_backfilled_even_from_behind_a_longer_job(scarce):
    rehearsal = SCARCE[scarce]()
    rehearsal.submit("first", duration="3h", takes=3 * HOUR)
    rehearsal.submit("gang", nodes=4)
    rehearsal.submit("long", duration="4h")
    rehearsal.submit("short", duration="2h", takes=2 * HOUR)
    assert rehearsal.running() == ["first", "short"]
    rehearsal.advance(4 * HOUR)
    assert rehearsal.started("gang") == 3


def test_a_gang_whose_turn_has_come_keeps_it_when_shares_shift():
    rehearsal = at_home(1, nodes=2, teams={"x": {}, "y": {}, "z": {}})
    rehearsal.submit("past", team="x", takes=HOUR)
    rehearsal.submit("busy", team="y", takes=10 * HOUR)
    rehearsal.advance(3 * HOUR)
    rehearsal.submit("gang", team="x", nodes=2)
    rehearsal.submit("behind", team="y")
    rehearsal.submit("newcomer", team="z", takes=50 * HOUR)
    rehearsal.advance(8 * HOUR)
    assert rehearsal.started("gang") == 10


def test_the_forecast_foretells_each_place_and_start():
    rehearsal = at_home(2, teams={"x": {}, "y": {}})
    jobs = [
        ("a", "x", 2, 2),
        ("b", "x", 1, 3),
        ("c", "x", 2, 1),
        ("d", "y", 1, 1),
        ("e", "x", 2, 1),
    ]
    for name, team, gpus, hours in jobs:
        rehearsal.submit(name, team=team, gpus=gpus, duration=f"{hours}h", takes=hours * HOUR)
    told = {name: forecast_start(rehearsal.state, name, rehearsal.world.now) for name in "abcde"}
    assert told.pop("a") is None
    assert [told[name][:2] for name in "dbce"] == [(1, 4), (2, 4), (3, 4), (4, 4)]
    rehearsal.advance(20 * HOUR)
    for name, said in told.items():
        assert said[2:] == (START + rehearsal.started(name) * HOUR, "home", "estimates")


def test_the_forecast_knows_the_lanes_wait_the_budget_and_a_guess():
    pools = {"home": home(), "london": burst(offer(spot=None), boot_time=60)}
    lanes = [{"name": "all", "pools": list(pools), "max_wait": "10m"}]
    rehearsal = Accounts(pools=pools, lanes=lanes, teams={"x": {"budget": 10}})
    rehearsal.submit("running")
    rehearsal.submit("bursts", duration="3h", takes=3 * HOUR)
    rehearsal.submit("too-costly", duration="9h")
    assert forecast_start(rehearsal.state, "bursts", START)[2:] == (
        START + 660,
        "london",
        "estimates",
    )
    assert forecast_start(rehearsal.state, "too-costly", START)[2:] == (
        START + HOUR,
        "home",
        "guess",
    )
    rehearsal = in_cloud(4, teams={"x": {"budget": 10}})
    for name, hours in (("spends", 3), ("waits", 1), ("never", 9)):
        rehearsal.submit(name, duration=f"{hours}h")
    assert forecast_start(rehearsal.state, "waits", START)[2:] == (
        START + 31 * 24 * HOUR,
        "london",
        "budget",
    )
    assert forecast_start(rehearsal.state, "never", START)[2:] == (None, None, "unknown")


def test_a_gang_that_has_nobody_to_borrow_from_is_refused():
    rehearsal = at_home(
        8, teams={"owner": {"gpu_quota": 4, "lend": 1}, "guest": lenders()["guest"]}
    )
    with pytest.raises(NeverRunsError, match="whole quota of 2 GPUs"):
        rehearsal.submit("gang", team="guest", gpus=3, **RESUMES)


def test_a_gang_that_waits_for_lenders_holds_up_none_of_its_teams_own_quota():
    rehearsal = at_home(8, teams=lenders())
    rehearsal.submit("busy", team="owner", gpus=3, takes=10 * HOUR)
    rehearsal.submit("gang", team="guest", gpus=3, **RESUMES)
    rehearsal.submit("small", team="guest")
    assert rehearsal.running() == ["busy", "small"]
