"""The ledger says whose time it was and at which price, and late news corrects it."""

import pytest

from burstlane.model.events import Checkpointed, MemberExited, NodeGone, NodePriced
from burstlane.policy.money.ledger_rows import unbooked
from burstlane.policy.transitions.apply import apply
from tests.support.money import Accounts
from tests.support.policy import HOUR, START, burst, home, offer


def cloud(an_offer, **pool):
    return Accounts(pools={"home": home(gpus=0), "london": burst(an_offer, **pool)})


def test_m2_used_and_idle_add_up_to_the_node():
    accounts = cloud(offer(gpus="A100:4", cpus=32, on_demand=8), idle_timeout="1h", lease="3h")
    accounts.submit("a", takes=HOUR, type="evaluation")
    accounts.advance(5 * HOUR)
    assert accounts.parts() == {"work": 2, "idle": 14}
    assert accounts.parts(workload="a", type="evaluation") == {"work": 2}
    assert sum(row.gpu_s for row in accounts.ledger if row.part == "idle") == 7 * HOUR
    assert sum(row.cpu_s for row in accounts.ledger if row.part == "work") == 8 * HOUR


def test_m2_a_node_that_never_gets_its_job_is_all_boot_and_idle():
    accounts = cloud(offer(gpus="A100:4", cpus=32, on_demand=8), idle_timeout="2h", lease="3h")
    accounts.submit("a", takes=0)
    accounts.advance(5 * HOUR)
    assert accounts.parts() == {"idle": 16}


def test_boot_disk_and_recomputed_time_show_as_such():
    accounts = cloud(offer(spot=None, on_demand=4, disk_price=1), boot_time="15m", idle_timeout=0)
    accounts.submit("a", checkpoint="auto", takes=10 * HOUR)
    accounts.advance(1.25 * HOUR)
    accounts.happen(Checkpointed, "a.0.1")
    accounts.advance(2 * HOUR)  # Several renewals book this time as work.
    accounts.happen(MemberExited, "a.0.1", 0, None, "lost")
    first = next(iter(accounts.nodes))
    assert accounts.parts(node=first) == {"boot": 1, "work": 4, "recomputed": 8, "disk": 3.25}
    assert accounts.bill(node=first) == 16.25 and accounts.workloads["a"].cost == 12 * 10**6


@pytest.mark.parametrize(("exit_code", "part"), [(0, "work"), (None, "recomputed")])
def test_a_node_that_went_before_its_work_was_heard_from_is_settled_later(exit_code, part):
    accounts = cloud(offer(spot=None, on_demand=1))
    accounts.submit("a", takes=10 * HOUR, checkpoint="auto")
    accounts.advance(3 * HOUR)
    first = next(iter(accounts.nodes))
    apply(accounts.state, NodeGone(START + 2 * HOUR, first, "lost"))
    stopped = "lost" if exit_code is None else None
    apply(accounts.state, MemberExited(START + 1.5 * HOUR, "a.0.1", 0, exit_code, stopped))
    accounts.advance(0)
    assert accounts.parts(node=first) == {part: 1.5, "idle": 0.5}


def test_spot_is_booked_at_the_price_in_force_however_late_that_is_known():
    accounts = cloud(offer(spot=1, on_demand=5, spot_prices=[["1h", 3]]), idle_timeout=0)
    accounts.submit("a", checkpoint="auto", market="spot", takes=4 * HOUR)
    accounts.advance(3.2 * HOUR)
    prices = ((START, 10**6), (START + HOUR, 3 * 10**6), (START + 2 * HOUR, 2 * 10**6))
    for _ in range(2):
        accounts.happen(NodePriced, next(iter(accounts.nodes)), prices)
    accounts.advance(HOUR)
    assert [accounts.bill(price=price * 10**6) for price in (1, 3, 2)] == [1, 3, 4]
    assert accounts.parts() == {"work": 8} and accounts.workloads["a"].cost == 8 * 10**6
    assert sum(row.on_demand for row in accounts.ledger) == 20 * 10**6


def test_a_price_change_counts_though_its_news_is_dated_before_the_last():
    accounts = cloud(offer(spot=1, on_demand=5, spot_prices=[["1h", 3]]), idle_timeout=0)
    accounts.submit("a", checkpoint="auto", market="spot", takes=4 * HOUR)
    accounts.advance(2.2 * HOUR)
    node, prices = next(iter(accounts.nodes)), ((START, 10**6), (START + HOUR, 3 * 10**6))
    accounts.happen(NodePriced, node, prices[:1])
    apply(accounts.state, NodePriced(accounts.world.now - 20, node, prices))
    apply(accounts.state, NodePriced(accounts.world.now - 30, node, prices[:1]))
    assert accounts.nodes[node].meter.prices == prices


def test_many_short_tasks_on_one_node_lose_no_millionth_and_keep_its_record_small():
    accounts = cloud(offer(gpus="A100:3", cpus=24, on_demand=3.333331), idle_timeout=0, max_gpus=3)
    accounts.submit("a", shards=150, takes=7.3, market="on-demand")
    accounts.advance(360)
    (node,) = accounts.nodes.values()
    assert len(node.meter.spans) < 70
    accounts.advance(HOUR)
    assert sum(row.amount for row in accounts.ledger) == int(
        3333331 * (node.ended_at - START) / HOUR
    )
    assert len({row.attempt for row in accounts.ledger if row.part == "work"}) == 150
    assert "idle" not in accounts.parts()


def test_work_at_home_follows_the_rate_and_is_booked_at_the_months_end():
    def pools(rate):
        return {"home": home(gpu_hour_cost=rate)}

    accounts = Accounts(START + (31 * 24 - 3) * HOUR, pools=pools(1))
    accounts.submit("a", takes=10 * HOUR)
    accounts.advance(2 * HOUR)
    accounts.configure(pools=pools(2))
    accounts.advance(2 * HOUR)
    assert accounts.parts() == accounts.parts(month="2026-01") == {"work": 4}
    rows = unbooked(accounts.config, (), accounts.state.attempts.values(), accounts.world.now)
    assert [(row.month, row.amount) for row in rows] == [("2026-02", 2 * 10**6)]
    accounts.advance(10 * HOUR)
    assert (
        accounts.parts(month="2026-02") == {"work": 14}
        and accounts.workloads["a"].cost == 18 * 10**6
    )
