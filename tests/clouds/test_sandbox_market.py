import statistics

import pytest

from burstlane.clouds.cloud import LaunchRefusedError
from burstlane.clouds.sandbox.market import SandboxMarket
from burstlane.clouds.sandbox.trace import read_trace
from tests.support.policy import HOUR, burst
from tests.support.pools import pool_of


def market(trace=None, **pool):
    sandbox = SandboxMarket("p", pool_of(**burst(**pool)), trace, epoch=1000)
    return sandbox, *sandbox.offers()[:2]


def test_reclaims_come_at_the_seeded_rate_and_only_on_spot():
    def lifetimes(seed, suffix):
        sandbox, spot, on_demand = market(reclaim_rate=2, seed=seed)
        assert sandbox.reclaim_time(on_demand, "p-1-x", 0) is None
        return [sandbox.reclaim_time(spot, f"p-{number}-{suffix}", 0) for number in range(2000)]

    assert lifetimes(1, "x") == lifetimes(1, "y") != lifetimes(2, "x")
    assert statistics.mean(lifetimes(1, "x")) == pytest.approx(HOUR / 2, rel=0.1)


def test_a_trace_says_when_spot_is_sold_and_when_it_is_taken_back(tmp_path):
    rows = "zone,start_s,end_s,available\nz,0,600,1\nz,600,1200,0\n"
    (tmp_path / "availability.csv").write_text(rows)
    sandbox, spot, on_demand = market(read_trace(tmp_path), time_scale=60)
    sandbox.check_launch(spot, 1, {}, 1009)
    assert sandbox.reclaim_time(spot, "p-1-x", 1002) == 1010
    with pytest.raises(LaunchRefusedError, match="sold out"):
        sandbox.check_launch(spot, 1, {}, 1011)
    sandbox.check_launch(on_demand, 1, {}, 1011)
