"""The market is learnt from the installation's own nodes."""

import pytest

from burstlane.model.events import NodeDraining, NodeGone
from burstlane.policy.money.node_statistics import interruption_rate
from burstlane.policy.state import topics
from burstlane.policy.transitions.apply import apply
from tests.support.policy import HOUR, Rehearsal, burst, home
from tests.support.state import reloaded


def on_spot(hours, **pool):
    it = Rehearsal(pools={"home": home(gpus=0, gpu_hour_cost=0.9), "london": burst(**pool)})
    it.submit("a", checkpoint="auto", market="spot", takes=hours * HOUR)
    return it


def alerts(it):
    return [row.message for row in it.audit if row.action == "alert"]


def test_a_reclaim_counts_once_however_often_it_is_reported():
    it = on_spot(10)
    it.advance(4 * HOUR)
    (node,) = it.state.nodes
    for event in (NodeDraining, NodeDraining, NodeGone):
        apply(it.state, event(it.world.now, node, "reclaimed"))
    seen = it.state.spot.market("london").as_of("a100x1/a", it.world.now + HOUR).total
    assert (seen.interruptions, seen.gpu_hours) == (1, pytest.approx(4))


def test_what_is_learnt_outlives_a_restart():
    it = on_spot(50, reclaim_rate=1)
    it.advance(49 * HOUR)
    spot = it.state.fleet.offers["london"][0]
    assert interruption_rate(reloaded(it.state), spot) == interruption_rate(it.state, spot) > 0.4


@pytest.mark.parametrize(("real_rate", "count"), [(0.06, 0), (1, 1), (0, 1)])
def test_drift_raises_one_alert(real_rate, count):
    it = on_spot(200, reclaim_rate=real_rate)
    it.advance(201 * HOUR)
    assert len(alerts(it)) == len(it.state.facts[topics.SPOT_ALERTS].values) == count
    for message in alerts(it):
        assert "not the 60.0 assumed" in message
        assert "crossover" in message and "floor from 1 to 1 GPUs" in message
