"""These tests run batch work on storage and network links that services depend on."""

import pytest

from burstlane.policy.scheduler.admission import NeverRunsError
from burstlane.policy.views.queue_forecast import forecast_start
from tests.support.policy import HOUR, Rehearsal, burst, home

NFS = {"nfs": {"bandwidth": "1GB/s", "serving": "40%"}}
HOME = {"home": home(gpus="A100:4")}


def test_batch_work_that_does_not_fit_waits():
    world = Rehearsal(pools=HOME, links=NFS)
    for name in ("first", "second", "third"):
        world.submit(name, io={"nfs": "300MB/s"})
    world.submit("light")
    assert [bool(world.places(name)) for name in ("second", "third", "light")] == [
        True,
        False,
        True,
    ]
    option = world.option("third", "home", "owned")
    assert option.reason == "link" and "600 MB/s of the 600 MB/s" in option.detail
    assert (
        forecast_start(world.state, "third", world.world.now).start_at is None
    )  # though a GPU is free
    world.advance(HOUR)
    assert world.places("third") == [("home", "owned")]


def test_or_bursts_to_where_the_link_is_not_used():
    world = Rehearsal(pools=HOME | {"london": burst()}, links=NFS)
    world.submit("shards", shards=3, io={"nfs": "300MB/s"})
    assert [pool for pool, _ in world.places("shards")] == ["home", "home", "london"]


def test_more_than_the_batch_share_never_runs():
    with pytest.raises(NeverRunsError, match="batch work may have 600 MB/s"):
        Rehearsal(pools=HOME, links=NFS).submit("greedy", io={"nfs": "700MB/s"})


def test_a_dataset_transfer_counts():
    pools = {"home": home(bandwidth="1GB/s"), "london": burst(bandwidth="400MB/s")}
    data = {"rows": {"tier": "open", "size": "10GB", "copies": {"home": "/rows"}}}
    world = Rehearsal(pools=pools, links=NFS, datasets=data)
    world.submit("reader", io={"nfs": "300MB/s"}, datasets=[])
    world.submit("away", datasets=["rows"])
    assert not world.places("away")
    assert world.why("away")["london", "on-demand"] == ("refused", "link")


@pytest.mark.slow
def test_a_missed_slo_holds_batch_work_back_and_why_says_so(serving):
    world = serving(pools=HOME, links=NFS)
    world.hand_in("chat", slo={"p95": "2s"})
    world.submit("saves", io={"nfs": "100MB/s"}, checkpoint="auto")
    world.submit("cannot", io={"nfs": "200MB/s"})
    world.demand, world.request_s = 4, 3
    world.run(10)
    world.submit("late", io={"nfs": "100MB/s"})
    world.run(70, tick=10)
    [option] = world.shown("late")["options"]
    assert (option["reason"], world.attempts("late")) == ("link", [])
    assert "a service on link nfs misses its SLO" in option["detail"]
    assert [attempt.outcome for attempt in world.attempts("saves")] == ["held-back"]
    assert [attempt.outcome for attempt in world.attempts("cannot")] == [None]
    world.request_s = 1
    world.run(90, tick=10)
    assert world.live("late") and world.live("saves")
