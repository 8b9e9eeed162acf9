"""Services go ahead of jobs for capacity at home, long leases, and the last of a budget."""

import pytest

from burstlane.policy.scheduler.leases import SERVICE_LEASE_S
from tests.support.policy import HOUR, burst, home, offer
from tests.support.serving import Serving

pytestmark = pytest.mark.slow


def overflowing(folder, **team):
    """Run one replica at home and one rented, at a dollar an hour."""
    pools = {"home": home(), "london": burst(offer(on_demand=1, spot=None), idle_timeout=0)}
    world = Serving(folder, pools=pools, teams={"default": team})
    world.hand_in("chat", replicas={"min": 1, "max": 2}, concurrency=1)
    world.demand = 20
    world.run(120)
    return world


def test_a_service_is_leased_for_twelve_hours_and_jobs_stay_off_its_nodes(tmp_path):
    world = overflowing(tmp_path, budget=1000, kept_for_services=999)
    (node,) = world.controller.state.nodes.values()
    assert node.lease_end - node.rented_at == SERVICE_LEASE_S
    world.submit("job", duration="2h")
    world.run()
    assert world.why("job")["london", "on-demand"] == "budget"


def test_a_service_goes_on_when_jobs_have_spent_their_part(tmp_path):
    world = overflowing(tmp_path, budget=8, kept_for_services=6)
    world.submit("job", takes=100 * HOUR, duration="1h", checkpoint="auto")
    world.run(3 * HOUR, tick=300)
    assert [attempt.outcome for attempt in world.attempts("job")] == ["lease"]
    assert [attempt.outcome for attempt in world.attempts("chat")] == [None, None]


def test_a_baseline_preempts_only_a_lesser_job_that_checkpoints(tmp_path):
    world = Serving(tmp_path, pools={"home": home(gpus="A100:4")})
    world.submit("older", checkpoint="auto")
    world.run(10)
    world.submit("newer", checkpoint="auto")
    world.submit("unsafe")
    world.submit("urgent", checkpoint="auto", priority=1)
    world.run(10)
    world.hand_in("chat")
    world.run(10)
    outcomes = {name: world.attempts(name)[0].outcome for name in ("older", "newer", "chat")}
    assert outcomes == {"older": None, "newer": "displaced", "chat": None}
    world.hand_in("more", replicas=3)
    world.run(10)
    assert len(world.attempts("more")) == 1
    assert world.attempts("unsafe")[0].outcome is world.attempts("urgent")[0].outcome is None
