"""Bytes that leave a cloud for home: their price, the money held for them, and their rows."""

import pytest

from burstlane.control.stores.byte_counts import ByteCounter, Sender
from burstlane.model.config.pools import BasePool
from burstlane.model.events import BytesSentHome, Checkpointed, MemberExited
from burstlane.policy.eligibility.payers import EVER, EVERYONE, BudgetScope
from burstlane.policy.money.funds import held
from tests.support.money import Accounts
from tests.support.policy import HOUR, burst, home, offer

GB = 10**9
ON_DEMAND = ("london", "on-demand")
SAVES = {"checkpoint": "10m", "duration": "1h", "takes": 1000 * HOUR}
BUCKET = {"url": "s3://ours", "endpoint": "http://127.0.0.1:9", "country": "GB"}


@pytest.fixture(autouse=True)
def _direct(monkeypatch):
    """The rehearsal's market is the sandbox's, whose pools then count as a real cloud's."""
    monkeypatch.setattr(BasePool, "direct", property(lambda pool: not pool.owned))


def cloud(budget=100, home_gpus=0, **pool):
    """A dollar an hour for a GPU of 40 GB, and ten cents for each GB that leaves."""
    london = burst(offer(on_demand=1, spot=None), idle_timeout=0, egress_per_gb=0.1, **pool)
    return Accounts(pools={"home": home(gpus=home_gpus), "london": london}, budget=budget)


def send(accounts, attempt, part, size):
    accounts.happen(BytesSentHome, attempt, "default", "training", *ON_DEMAND, part, size)


def save(accounts, attempt, size):
    send(accounts, attempt, "checkpoint", size)
    accounts.happen(Checkpointed, attempt, None, None, None, size)


def reserved(accounts):
    return held(accounts.state, BudgetScope(EVERYONE), EVER) / 1e6


def test_checkpoints_are_in_the_expected_cost_only_where_there_is_no_bucket():
    costs = []
    for accounts in (cloud(), cloud(store=BUCKET)):
        accounts.submit("job", **SAVES)
        costs.append(accounts.option("job", *ON_DEMAND).expected_cost / 1e6)

    assert costs == [pytest.approx(1 + 4, rel=0.1), pytest.approx(1, rel=0.1)]


def test_once_a_checkpoints_size_is_known_each_save_is_priced():
    accounts = cloud()
    accounts.submit("job", **SAVES)
    save(accounts, "job.0.1", 2 * GB)
    accounts.happen(MemberExited, "job.0.1", 0, 143, "preempted")

    assert accounts.state.attempts["job.0.2"].egress_cost == 6 * 200_000


def test_work_does_not_start_unless_its_checkpoints_can_be_paid_for():
    accounts = cloud(budget=4)
    accounts.submit("saves", **SAVES)
    accounts.submit("plain", duration="1h")

    assert accounts.why("saves")[ON_DEMAND][1] == "budget"
    assert (accounts.places("saves"), accounts.places("plain")) == ([], [ON_DEMAND])


def test_each_part_is_booked_by_its_real_size_and_nothing_stays_held():
    accounts = cloud()
    accounts.submit("job", **SAVES, output_size="50GB")
    assert reserved(accounts) > 5 + 4 + 4
    save(accounts, "job.0.1", 2 * GB)
    save(accounts, "job.0.1", 2 * GB)
    send(accounts, "job.0.1", "outputs", 3 * GB)
    accounts.happen(MemberExited, "job.0.1", 0, 0, None, None, 3 * GB)
    send(accounts, "job.0.1", "logs", GB)
    accounts.advance(60)

    assert accounts.parts(kind="transfer") == {"checkpoint": 0.4, "outputs": 0.3, "logs": 0.1}
    assert sum(row.size for row in accounts.ledger if row.workload == "job") == 8 * GB
    assert reserved(accounts) == 0


def test_a_job_that_saves_far_more_than_expected_is_stopped_inside_the_budget():
    accounts = cloud(budget=20)
    accounts.submit("job", **SAVES)
    attempt = accounts.state.attempts["job.0.1"]
    saves = 0
    while attempt.stop_reason is None:
        save(accounts, attempt.id, 10 * GB)
        saves += 1
        assert saves < 25
    send(accounts, attempt.id, "checkpoint", 10 * GB)  # It saves as it stops.

    assert saves > 10 and accounts.bill() <= 20
    assert "give the pool a `store`" in " ".join(accounts.workloads["job"].warnings)


def test_a_checkpoint_that_is_at_home_already_is_not_paid_for_again():
    accounts = cloud(home_gpus="A100:1")
    accounts.submit("at-home", takes=HOUR / 4)
    accounts.submit("job", **SAVES)
    save(accounts, "job.0.1", 2 * GB)
    accounts.advance(HOUR / 2)

    assert accounts.places("job")[-1] == ("home", "owned")
    assert accounts.parts(kind="transfer") == {"checkpoint": 0.2}


@pytest.mark.parametrize("code", [0, 1])
@pytest.mark.parametrize("declared", ["0B", "50GB"])
def test_outputs_in_a_bucket_are_booked_by_their_real_size_whatever_the_outcome(code, declared):
    accounts = cloud(store=BUCKET)
    accounts.submit("job", output_size=declared)
    accounts.happen(MemberExited, "job.0.1", 0, code, None, None, 7 * GB)

    assert accounts.parts(kind="transfer") == {"outputs": 0.7}


def test_the_server_reports_every_byte_in_few_events():
    events = []
    counter, sender = ByteCounter(events.extend), Sender("w.0.1", "x", "training", *ON_DEMAND)
    for number in range(100):
        counter.count(sender, "logs/w/0.1.0/0", 10)
        counter.count(sender, f"checkpoints/w.0/data/{number}", 2**20)
    counter.count(sender, "checkpoints/w.0/log/000000000001.json", 5)
    assert sum(event.size for event in events if event.part == "checkpoint") == 100 * 2**20 + 5
    counter.count(sender, "outputs/w.0.1/chunks/a", 7)
    counter.report_the_rest(older_than_s=0)

    assert sum(event.size for event in events) == 100 * 2**20 + 1012
    assert (events[-1].part, len(events)) == ("outputs", 5)
