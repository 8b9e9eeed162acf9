"""Each kind of limit stops spending where it should, and raises its alerts."""

from datetime import datetime

import pytest

from burstlane.model.calendar import month_of
from burstlane.model.config.config import parse_config
from burstlane.model.errors import InputError
from burstlane.model.events import Checkpointed, NodePriced
from burstlane.policy.money.budget_report import budget_report
from burstlane.policy.state.state import State
from tests.support.money import Accounts
from tests.support.policy import HOUR, START, burst, home, offer

ON_DEMAND, HOME = ("london", "on-demand"), ("home", "owned")
FEBRUARY = START + 31 * 24 * HOUR
LONG = {"checkpoint": "auto", "duration": "1h", "takes": 1000 * HOUR}


def cloud(start=START, home_gpus=0, an_offer=None, pool=(), **config):
    """One dollar an hour."""
    london = burst(an_offer or offer(on_demand=1, spot=None), idle_timeout=0, **dict(pool))
    return Accounts(start, pools={"home": home(gpus=home_gpus), "london": london}, **config)


def raised(accounts):
    return [(alert.kind, (alert.details or {}).get("percent")) for alert in accounts.alerts]


def test_the_installations_budget_binds_all_teams_together_even_one_on_alerts_only():
    accounts = cloud(budget=5, teams={"x": {"budget": 1, "alerts_only": True}, "y": {}})
    accounts.submit("a", team="x", **LONG)
    accounts.submit("b", team="y", **LONG)
    accounts.advance(20 * HOUR)
    assert 4.9 < accounts.bill() <= 5
    assert accounts.bill(team="x") > 2
    assert "of the installation's budget" in accounts.option("b", *ON_DEMAND).detail
    of_x = [alert.details["percent"] for alert in accounts.alerts if alert.team == "x"]
    assert [percent for percent in of_x if percent] == [75, 90, 100]


def test_max_cost_counts_boot_and_idle_gpus_and_holds_up_nobody_else():
    four = offer(gpus="A100:4", cpus=32, on_demand=4, spot=None)
    accounts = cloud(an_offer=four, pool={"boot_time": "15m", "max_gpus": 16})
    accounts.submit("capped", max_cost=10, **LONG)
    accounts.submit("too-expensive", max_cost=1, duration="1h")
    accounts.submit("free", duration="5h", takes=5 * HOUR)
    accounts.advance(10 * HOUR)
    own, other = accounts.nodes
    assert 9.9 < accounts.bill(node=own) <= 10
    assert accounts.outcomes("capped") == ["lease"]
    assert (accounts.attempts["free.0.1"].slots[0].node, accounts.outcomes("free")) == (
        other,
        ["succeeded"],
    )
    assert "of its max_cost" in accounts.option("too-expensive", *ON_DEMAND).detail
    assert raised(accounts) == [("max-cost", None)]
    accounts.advance(40 * 24 * HOUR)
    assert accounts.outcomes("capped") == ["lease"], "a new month does not renew it"


def test_shards_share_one_max_cost():
    accounts = cloud()
    accounts.submit("a", max_cost=3.5, shards=5, duration="1h", takes=HOUR / 2 + 1500)
    accounts.advance(10 * HOUR)
    assert accounts.outcomes("a") == ["succeeded"] * 3
    assert accounts.bill() <= 3.5


def test_jobs_cannot_touch_the_part_that_is_kept_for_services():
    accounts = cloud(teams={"x": {"budget": 10, "kept_for_services": 6}})
    accounts.submit("job", **LONG)
    accounts.advance(10 * HOUR)
    assert 3.9 < accounts.bill() <= 4
    assert "budget for jobs" in accounts.option("job", *ON_DEMAND).detail
    view = budget_report(accounts.state, accounts.world.now)["teams"][0]
    assert float(view["left"]) >= 6 and float(view["left_for_jobs"]) < 0.1


def test_a_lease_across_the_months_end_draws_on_each_month_for_its_part():
    accounts = cloud(FEBRUARY - 4 * HOUR, teams={"x": {"budget": 5}})
    accounts.submit("too-much-in-february", duration="10h", checkpoint="auto")
    accounts.submit("split", duration="8h", checkpoint="auto", takes=8 * HOUR)
    assert "$6.00 in 2026-02" in accounts.option("too-much-in-february", *ON_DEMAND).detail
    accounts.advance(9 * HOUR)
    assert accounts.outcomes("split") == ["succeeded"]
    assert (accounts.bill(month="2026-01"), accounts.bill(month="2026-02")) == pytest.approx((4, 4))


@pytest.mark.parametrize(
    ("zone", "february_begins"),
    [("Asia/Kathmandu", FEBRUARY - 5.75 * HOUR), ("America/New_York", FEBRUARY + 5 * HOUR)],
)
def test_a_budget_starts_afresh_at_midnight_in_its_time_zone(zone, february_begins):
    accounts = cloud(FEBRUARY - 24 * HOUR, time_zone=zone, teams={"x": {"budget": 2}})
    accounts.submit("a", duration="2h", takes=1.9 * HOUR)
    accounts.submit("b", duration="1h")
    accounts.advance(48 * HOUR)
    assert accounts.attempts["b.0.1"].started_at == february_begins


@pytest.mark.parametrize(
    ("zone", "begins"),
    [
        ("Europe/London", "2026-03-31T23:00Z"),
        ("America/Asuncion", "2023-10-01T04:00Z"),  # Midnight was skipped.
        ("America/Havana", "2026-11-01T04:00Z"),  # Midnight comes twice.
        ("America/St_Johns", "2009-11-01T02:30Z"),  # Clocks went back from 00:01 into October.
    ],
)
def test_a_month_begins_once_whatever_the_clocks_do(zone, begins):
    moment = datetime.fromisoformat(begins).timestamp()
    before, ends = month_of(moment - 1, zone)
    after = {month_of(moment + minutes * 60, zone)[0] for minutes in range(0, 180, 10)}
    assert ends == moment and len(after) == 1 and before < min(after)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("time_zone: Europe/Londn", "Did you mean `Europe/London`"),
        ("time_zone: ../../etc/passwd", "is not a time zone"),
        ("kept_for_services: 5", "set a budget"),
        ("teams: {x: {budget: 4, kept_for_services: 5}}", "at least as large"),
        ("teams: {x: {alerts_only: true}}", "need a `budget`"),
        ("teams: {x: {borrow: 2}}", "needs a `gpu_quota`"),
        ("teams: {x: {share: 0}}", "teams.x.share"),
    ],
)
def test_bad_settings_are_refused(text, problem):
    with pytest.raises(InputError, match=problem):
        parse_config(text, "c.yaml")


def test_each_alert_comes_once_and_on_time_even_across_a_restart():
    accounts = cloud(teams={"x": {"budget": 100}})
    accounts.submit("a", **LONG)
    accounts.advance(80 * HOUR)
    state = accounts.state
    facts = state.facts.rows()
    tables = (state.workloads, state.tasks, state.attempts, state.nodes)
    accounts.state = accounts.world.state = State.restore(
        state.fleet, *(t.values() for t in tables), facts
    )
    accounts.advance(100 * HOUR)
    assert raised(accounts) == [
        ("forecast", None),
        ("budget", 75),
        ("budget", 90),
        ("lease", None),
        ("budget", 100),
    ]
    hours = [(alert.at - START) / HOUR for alert in accounts.alerts]
    assert hours[1:3] == pytest.approx([75, 90], abs=0.01)
    assert hours[0] < 30 and 99 < hours[3] < hours[4] <= 100
    accounts.advance(31 * 24 * HOUR)
    assert raised(accounts).count(("budget", 75)) == 2, "and again in the next month"


def test_a_quiet_month_raises_nothing():
    accounts = cloud(teams={"x": {"budget": 100}})
    accounts.submit("a", duration="3h", takes=3 * HOUR)
    accounts.advance(31 * 24 * HOUR)
    assert accounts.alerts == []


def test_at_the_limit_burst_work_goes_back_to_the_home_queue_and_home_carries_on():
    accounts = cloud(home_gpus="A100:1", teams={"x": {"budget": 2}})
    accounts.submit("at-home", takes=5 * HOUR)
    accounts.submit("away", checkpoint="auto", duration="1h", takes=4 * HOUR)
    accounts.advance(10 * HOUR)
    assert accounts.outcomes("at-home") == ["succeeded"]
    assert (accounts.places("away"), accounts.outcomes("away")) == (
        [ON_DEMAND, HOME],
        ["lease", "succeeded"],
    )
    assert accounts.workloads["away"].ended_at == pytest.approx(START + 7 * HOUR, abs=60)


def test_raising_a_budget_takes_effect_at_once_is_audited_and_rearms_the_alerts():
    accounts = cloud(teams={"x": {"budget": 2}})
    accounts.submit("a", **LONG)
    accounts.advance(1.9 * HOUR)
    (node,) = accounts.nodes.values()
    assert node.lease_end <= START + 2 * HOUR
    accounts.submit("b", duration="1h")
    accounts.configure(teams={"x": {"budget": 20}})
    assert node.lease_end == accounts.world.now + HOUR and accounts.places("b") == [ON_DEMAND]
    changes = [(row.team, row.message) for row in accounts.audit if row.action == "budget"]
    assert changes[1:] == [("x", "Team x's budget went from $2.00 to $20.00")]
    accounts.configure()
    assert sum(row.action == "budget" for row in accounts.audit) == 2
    accounts.advance(30 * HOUR)
    assert raised(accounts).count(("budget", 90)) == raised(accounts).count(("lease", None)) == 2


def test_lowering_a_budget_below_what_is_spent_renews_nothing():
    accounts = cloud(teams={"x": {"budget": 50}})
    accounts.submit("a", **LONG)
    accounts.advance(10 * HOUR)
    accounts.configure(teams={"x": {"budget": 5}})
    accounts.advance(10 * HOUR)
    assert accounts.outcomes("a") == ["lease"] and accounts.bill() <= 11


def test_spot_and_disks_are_reserved_at_the_most_that_they_can_cost():
    dear = offer(on_demand=None, spot=1, spot_prices=[["1h", 3]], disk_price=1)
    accounts = cloud(an_offer=dear, teams={"x": {"budget": 20}})
    accounts.submit("a", market="spot", **LONG)
    accounts.advance(20 * HOUR)  # No word of the price has come, so it may have been 3 throughout.
    first = next(iter(accounts.nodes.values()))
    assert 4.9 * HOUR < first.ended_at - START <= 5 * HOUR


def test_a_confirmed_low_price_gives_the_money_back():
    dear = offer(on_demand=None, spot=1, spot_prices=[["100h", 4]])
    accounts = cloud(an_offer=dear, teams={"x": {"budget": 20}})
    accounts.submit("a", market="spot", **LONG)
    for _ in range(24):
        accounts.advance(HOUR / 2)
        accounts.happen(NodePriced, next(iter(accounts.nodes)), ((START, 10**6),))
    assert accounts.outcomes("a") == [None]


def with_egress(budget):
    """Home is busy for ten hours. A rented GPU's 40 GB cost about four dollars to take there."""
    accounts = cloud(
        home_gpus="A100:1", pool={"egress_per_gb": 0.1}, teams={"x": {"budget": budget}}
    )
    accounts.submit("at-home", takes=10 * HOUR)
    return accounts


def test_a_first_checkpoint_at_the_very_end_of_the_budget_gets_home_inside_it():
    accounts = with_egress(6)
    accounts.submit("away", **LONG)
    (node,) = accounts.state.nodes.values()
    while accounts.world.now + 5 < node.drain_at:
        accounts.advance(node.drain_at - 5 - accounts.world.now)
    accounts.happen(Checkpointed, "away.0.1", None, None, None, 39 * 10**9)
    accounts.advance(11 * HOUR)
    assert accounts.places("away") == [ON_DEMAND, HOME]
    assert accounts.parts(kind="transfer") == {"checkpoint": pytest.approx(3.9)}
    assert 5 < accounts.bill() <= 6


def test_work_does_not_leave_home_without_a_checkpoint_egress_reserve():
    accounts = with_egress(4)
    accounts.submit("saves", **LONG)
    accounts.submit("plain", duration="1h")
    assert "would bring its checkpoint home" in accounts.option("saves", *ON_DEMAND).detail
    assert (accounts.places("saves"), accounts.places("plain")) == ([], [ON_DEMAND])


def test_the_checkpoints_way_home_is_held_back_from_leases_and_then_booked():
    accounts = with_egress(6)
    accounts.submit("away", **LONG)
    accounts.happen(Checkpointed, "away.0.1", None, None, None, 20 * 10**9)
    accounts.advance(11 * HOUR)
    assert accounts.places("away") == [ON_DEMAND, HOME]
    assert accounts.parts(kind="transfer") == {"checkpoint": 2}
    assert 5.9 < accounts.bill() <= 6
    assert "checkpoint (20 GB) from london to home" in "".join(
        row.message for row in accounts.audit
    )


def test_the_report_shows_spent_reserved_and_forecast():
    accounts = cloud(START + 10 * 24 * HOUR, teams={"x": {"budget": 1000}, "y": {}})
    accounts.submit(
        "a", team="x", duration="200h", takes=1000 * HOUR, checkpoint="auto", max_cost=900
    )
    accounts.advance(7 * 24 * HOUR + 60)
    report = budget_report(accounts.state, accounts.world.now)
    x, y = report["teams"]
    figures = [float(x[key]) for key in ("spent", "reserved", "left", "forecast", "per_hour")]
    assert figures == pytest.approx([168, 32, 800, 21 * 24, 1], abs=0.05)
    assert (y["budget"], y["spent"], report["installation"]["spent"]) == (None, "0.00", x["spent"])
    assert [(cap["name"], cap["spent"]) for cap in report["workloads"]] == [("a", x["spent"])]
