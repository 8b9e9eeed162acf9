"""The ledger's parts: whose time it was, at which price, and what late news changes."""

import pytest

from burstlane.model.events import Checkpointed, MemberExited, NodeGone, NodePriced
from burstlane.policy.money.ledger_rows import unbooked
from burstlane.policy.transitions.apply import apply
from tests.support.money import Accounts
from tests.support.policy import HOUR, START, burst, home, offer


def cloud(an_offer, **pool):
    return Accounts(pools={"home": home(gpus=0), "london": burst(an_offer, **pool)})


def test_m2_used_and_idle_add_up_to_the_node():
    it = cloud(offer(gpus="A100:4", cpus=32, on_demand=8), idle_timeout="1h", lease="3h")
    it.submit("a", takes=HOUR, type="evaluation")
    it.advance(5 * HOUR)
    assert it.parts() == {"work": 2, "idle": 14}
    assert it.parts(workload="a", type="evaluation") == {"work": 2}
    assert sum(row.gpu_s for row in it.ledger if row.part == "idle") == 7 * HOUR
    assert sum(row.cpu_s for row in it.ledger if row.part == "work") == 8 * HOUR


def test_m2_a_node_that_never_gets_its_job_is_all_boot_and_idle():
    it = cloud(offer(gpus="A100:4", cpus=32, on_demand=8), idle_timeout="2h", lease="3h")
    it.submit("a", takes=0)
    it.advance(5 * HOUR)
    assert it.parts() == {"idle": 16}


def test_boot_disk_and_recomputed_time_show_as_such():
    it = cloud(offer(spot=None, on_demand=4, disk_price=1), boot_time="15m", idle_timeout=0)
    it.submit("a", checkpoint="auto", takes=10 * HOUR)
    it.advance(1.25 * HOUR)
    it.happen(Checkpointed, "a.0.1")
    it.advance(2 * HOUR)  # Several renewals book this time as work.
    it.happen(MemberExited, "a.0.1", 0, None, "lost")
    first = next(iter(it.nodes))
    assert it.parts(node=first) == {"boot": 1, "work": 4, "recomputed": 8, "disk": 3.25}
    assert it.bill(node=first) == 16.25 and it.workloads["a"].cost == 12 * 10**6


@pytest.mark.parametrize(("exit_code", "part"), [(0, "work"), (None, "recomputed")])
def test_a_node_that_went_before_its_work_was_heard_from_is_settled_later(exit_code, part):
    it = cloud(offer(spot=None, on_demand=1))
    it.submit("a", takes=10 * HOUR, checkpoint="auto")
    it.advance(3 * HOUR)
    first = next(iter(it.nodes))
    apply(it.state, NodeGone(START + 2 * HOUR, first, "lost"))
    stopped = "lost" if exit_code is None else None
    apply(it.state, MemberExited(START + 1.5 * HOUR, "a.0.1", 0, exit_code, stopped))
    it.advance(0)
    assert it.parts(node=first) == {part: 1.5, "idle": 0.5}


def test_spot_is_booked_at_the_price_in_force_however_late_that_is_known():
    it = cloud(offer(spot=1, on_demand=5, spot_prices=[["1h", 3]]), idle_timeout=0)
    it.submit("a", checkpoint="auto", market="spot", takes=4 * HOUR)
    it.advance(3.2 * HOUR)
    prices = ((START, 10**6), (START + HOUR, 3 * 10**6), (START + 2 * HOUR, 2 * 10**6))
    for _ in range(2):
        it.happen(NodePriced, next(iter(it.nodes)), prices)
    it.advance(HOUR)
    assert [it.bill(price=price * 10**6) for price in (1, 3, 2)] == [1, 3, 4]
    assert it.parts() == {"work": 8} and it.workloads["a"].cost == 8 * 10**6
    assert sum(row.on_demand for row in it.ledger) == 20 * 10**6


def test_a_price_change_counts_though_its_news_is_dated_before_the_last():
    it = cloud(offer(spot=1, on_demand=5, spot_prices=[["1h", 3]]), idle_timeout=0)
    it.submit("a", checkpoint="auto", market="spot", takes=4 * HOUR)
    it.advance(2.2 * HOUR)
    node, prices = next(iter(it.nodes)), ((START, 10**6), (START + HOUR, 3 * 10**6))
    it.happen(NodePriced, node, prices[:1])
    apply(it.state, NodePriced(it.world.now - 20, node, prices))
    apply(it.state, NodePriced(it.world.now - 30, node, prices[:1]))
    assert it.nodes[node].meter.prices == prices


def test_many_short_tasks_on_one_node_lose_no_millionth_and_keep_its_record_small():
    it = cloud(offer(gpus="A100:3", cpus=24, on_demand=3.333331), idle_timeout=0, max_gpus=3)
    it.submit("a", shards=150, takes=7.3, market="on-demand")
    it.advance(360)
    (node,) = it.nodes.values()
    assert len(node.meter.spans) < 70
    it.advance(HOUR)
    assert sum(row.amount for row in it.ledger) == int(3333331 * (node.ended_at - START) / HOUR)
    assert len({row.attempt for row in it.ledger if row.part == "work"}) == 150
    assert "idle" not in it.parts()


def test_work_at_home_follows_the_rate_and_is_booked_at_the_months_end():
    def pools(rate):
        return {"home": home(gpu_hour_cost=rate)}

    it = Accounts(START + (31 * 24 - 3) * HOUR, pools=pools(1))
    it.submit("a", takes=10 * HOUR)
    it.advance(2 * HOUR)
    it.configure(pools=pools(2))
    it.advance(2 * HOUR)
    assert it.parts() == it.parts(month="2026-01") == {"work": 4}
    rows = unbooked(it.config, (), it.state.attempts.values(), it.world.now)
    assert [(row.month, row.amount) for row in rows] == [("2026-02", 2 * 10**6)]
    it.advance(10 * HOUR)
    assert it.parts(month="2026-02") == {"work": 14} and it.workloads["a"].cost == 18 * 10**6
