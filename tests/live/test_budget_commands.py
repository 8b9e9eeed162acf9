"""These tests show `burstlane budgets` and the queue in `why` as a user sees them."""

import pytest

from tests.support.live import until
from tests.support.policy import burst, home, offer


@pytest.mark.slow
def test_a_job_waits_for_its_budget_and_starts_when_that_is_raised(live):
    pools = {"home": home(), "london": burst(offer(spot=None))}
    live.up(pools=pools, teams={"x": {"budget": 2}, "y": {"budget": 5, "alerts_only": True}})
    live.submit("first", "sleep 600", gpus=1, team="y", duration="2h")
    live.submit("second", "sleep 600", gpus=1, team="x", duration="1h", max_cost=50)
    why = live.command("why", "second").stdout
    assert "Place 1 of 1 in the queue. Expected to start at home in about " in why
    assert "needs $3.00; $2.00 of team x's budget is uncommitted" in why
    assert live.client.why("second")["queue"]["expected_wait_s"] == pytest.approx(7200, abs=300)

    live.up(pools=pools, teams={"x": {"budget": 100}, "y": {"budget": 5, "alerts_only": True}})
    until(lambda: live.client.workload("second")["state"] == "running")
    assert live.client.why("second")["queue"] is None
    rows = [line.split() for line in live.command("budgets").stdout.splitlines()]
    assert ["x", "$100.00"] in [row[:2] for row in rows]
    assert ["second", "x", "$50.00"] in [row[:3] for row in rows]
    assert "no such team" in live.command("budgets", "--team", "z", expect=None).stderr
    messages = [row["message"] for row in live.client.audit()]
    assert "Team x's budget went from $2.00 to $100.00" in messages
