"""A history becomes the jobs to replay."""

import numpy as np
import pytest

from burstlane.model.errors import InputError
from burstlane.planner import work as work_module
from burstlane.planner.history import History, Series, Traffic
from tests.support.plans import HOUR, START, hourly, jobs, searched, series


def test_jobs_are_placed_at_their_submission():
    history = jobs([(0, 1, 4), (0, 1, 4)], start=[START, START + HOUR])
    assert (history.demand.peak, searched(history).work.demand.peak) == (4, 8)


@pytest.mark.parametrize(
    ("asked", "gpus", "nodes"), [(0.25, 1, 1), (8, 8, 1), (12, 12, 2), (17, 18, 3), (128, 128, 16)]
)
def test_a_job_has_whole_gpus_and_the_same_on_each_node(asked, gpus, nodes):
    work = searched(jobs([(0, 1, asked)])).work
    assert (work.gpus[0], work.nodes[0]) == (gpus, nodes)


@pytest.mark.parametrize("scale", [1, 2000])
def test_a_series_is_cut_into_jobs_that_add_up_to_it(scale):
    levels = np.random.default_rng(0).integers(0, 30, 40) * scale + 3
    work = searched(series(levels)).work
    assert work.demand.at(hourly(levels).edges[:-1]).tolist() == levels.tolist()
    assert work.gpus.max() == (1 if scale == 1 else 8)


def test_a_series_keeps_its_quiet_ends_and_its_teams():
    teams = {"a": hourly([0, 1, 1, 0]), "b": hourly([0, 0, 5, 0])}
    work = searched(History(series=Series(hourly([0, 1, 6, 0]), by_team=teams))).work
    assert [group.name for group in work.groups] == ["b", "a"]
    assert work.demand.span_s == 4 * HOUR


def test_requests_become_whole_gpus_that_do_not_queue():
    traffic = Traffic(hourly([5, 25]), 30 * HOUR, 2 * HOUR)
    search = searched(History(traffic=traffic, requests_per_gpu=10))
    assert search.work.demand.levels.tolist() == [1, 3]
    assert search.given.profile.max_wait == 0


def test_no_demand_is_refused_with_the_readers_reason():
    history = History(series=Series(hourly([0, 0])), warnings=("Every value is zero.",))
    with pytest.raises(InputError, match=r"no GPU demand.*Every value is zero"):
        searched(history)


def test_a_misspelt_team_is_refused():
    with pytest.raises(InputError, match=r"no team 'visoin'.*`vision`"):
        searched(jobs([(0, 1, 1, "vision")]), "teams: {visoin: {tier: on-prem}}")


def test_limits(monkeypatch):
    with pytest.raises(InputError, match="limit is 1,000,000"):
        searched(jobs([(0, 1, 2e6)]))
    with pytest.raises(InputError, match="limit is 2,000,000"):
        searched(series([0, 900_000] * 100))
    monkeypatch.setattr(work_module, "MAX_JOBS", 2)
    with pytest.raises(InputError, match="3 jobs to replay"):
        searched(jobs([(0, 1, 1)] * 3))
