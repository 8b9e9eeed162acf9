"""The budget holds with nobody there to enforce it."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from burstlane.client import Client
from tests.support.live import until
from tests.support.policy import burst, home, offer

BUDGET = 60


@pytest.mark.slow
def test_fifty_submissions_race_for_the_last_of_a_budget_and_the_server_stays_dead(live):
    # A dollar a second, and each job says that it needs ten of them, and runs for ever.
    london = burst(offer(on_demand=3600, spot=None), lease="12s", max_gpus=50, idle_timeout=0)
    live.up(pools={"home": home(gpus=0), "london": london}, teams={"x": {"budget": BUDGET}})
    live.submit("earlier", "sleep 1", gpus=1, duration="20s")
    live.wait("earlier")
    until(lambda: not live.client.nodes())
    spent = Decimal(live.json("budgets")["teams"][0]["spent"])
    assert 0 < spent == Decimal(live.bill()["total"])

    def submit(number):
        spec = {"name": f"j{number}", "gpus": 1, "run": "sleep 600", "duration": "10s"}
        return Client(home=live.home).submit(spec | {"checkpoint": "auto"})

    with ThreadPoolExecutor(50) as racers:
        assert len({accepted["id"] for accepted in racers.map(submit, range(50))}) == 50
    until(lambda: sum(vm["running"] for vm in live.bill()["vms"]) >= 2)
    live.kill_server()

    def all_have_ended():
        bill = live.bill()
        assert Decimal(bill["total"]) <= BUDGET
        return not any(vm["running"] for vm in bill["vms"])

    until(all_have_ended, timeout=120)
    bill = live.json("sandbox", "bill")
    assert spent + 10 < Decimal(bill["total"]) <= BUDGET
    assert "lease" in {vm["end_reason"] for vm in bill["vms"]}
