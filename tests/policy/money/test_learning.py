"""The market is learnt from the installation's own nodes."""

import pytest

from burstlane.model.events import NodeDraining, NodeGone
from burstlane.policy.money.node_statistics import interruption_rate
from burstlane.policy.state import topics
from burstlane.policy.transitions.apply import apply
from tests.support.policy import HOUR, Rehearsal, burst, home
from tests.support.state import reloaded


def on_spot(hours, **pool):
    rehearsal = Rehearsal(pools={"home": home(gpus=0, gpu_hour_cost=0.9), "london": burst(**pool)})
    rehearsal.submit("a", checkpoint="auto", market="spot", takes=hours * HOUR)
    return rehearsal


def alerts(rehearsal):
    return [row.message for row in rehearsal.audit if row.action == "alert"]


def test_a_reclaim_counts_once_however_often_it_is_reported():
    rehearsal = on_spot(10)
    rehearsal.advance(4 * HOUR)
    (node,) = rehearsal.state.nodes
    for event in (NodeDraining, NodeDraining, NodeGone):
        apply(rehearsal.state, event(rehearsal.world.now, node, "reclaimed"))
    seen = rehearsal.state.spot.market("london").as_of("a100x1/a", rehearsal.world.now + HOUR).total
    assert (seen.interruptions, seen.gpu_hours) == (1, pytest.approx(4))


def test_what_is_learnt_outlives_a_restart():
    rehearsal = on_spot(50, reclaim_rate=1)
    rehearsal.advance(49 * HOUR)
    spot = rehearsal.state.fleet.offers["london"][0]
    assert (
        interruption_rate(reloaded(rehearsal.state), spot)
        == interruption_rate(rehearsal.state, spot)
        > 0.4
    )


@pytest.mark.parametrize(("real_rate", "count"), [(0.06, 0), (1, 1), (0, 1)])
def test_drift_raises_one_alert(real_rate, count):
    rehearsal = on_spot(200, reclaim_rate=real_rate)
    rehearsal.advance(201 * HOUR)
    assert len(alerts(rehearsal)) == len(rehearsal.state.facts[topics.SPOT_ALERTS].values) == count
    for message in alerts(rehearsal):
        assert "not the 60.0 assumed" in message
        assert "crossover" in message and "floor from 1 to 1 GPUs" in message
