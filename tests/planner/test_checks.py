"""The five checks say whether a group should burst."""

import pytest

from tests.support.plans import HOUR, START, jobs, peaky, searched, series


def results(history, **flags):
    (assessment,) = searched(history, **flags).assessments
    return {check.name: check.result for check in assessment.checks}


def test_what_nobody_has_said_is_unknown():
    assert results(jobs(peaky())) == {
        "demand pattern": "pass",
        "start-up delay": "unknown",
        "checkpoint or queue": "unknown",
        "data location": "unknown",
        "unit cost": "pass",
    }


@pytest.mark.parametrize(
    ("flags", "check", "result"),
    [
        ({"latency": "tolerant"}, "start-up delay", "pass"),
        ({"latency": "critical"}, "start-up delay", "fail"),
        ({"latency": "sensitive"}, "start-up delay", "caution"),
        ({"latency": "tolerant", "boot_time": "100h"}, "start-up delay", "caution"),
        ({"checkpoint": "yes"}, "checkpoint or queue", "pass"),
        ({"checkpoint": "no"}, "checkpoint or queue", "pass"),
        ({"checkpoint": "no", "max_wait": 0}, "checkpoint or queue", "caution"),
        ({"tier": "open"}, "data location", "pass"),
        ({"tier": "on-prem"}, "data location", "fail"),
        ({"tier": "uk-only"}, "data location", "fail"),
        ({"tier": "uk-only", "cloud_country": "UK"}, "data location", "pass"),
        ({"tier": "uk-or-eu", "country": "IE", "cloud_country": "IE"}, "data location", "pass"),
        ({"tier": "uk-or-eu", "country": "IE", "cloud_country": "CH"}, "data location", "fail"),
        ({"latency": "sensitive"}, "data location", "fail"),
        ({"latency": "sensitive", "country": "GB", "cloud_country": "US"}, "data location", "fail"),
        ({"tier": "open", "data_size": "20TB"}, "data location", "caution"),
        ({"tier": "open", "data_size": "20TB", "cloud_copy": "yes"}, "data location", "pass"),
        ({"on_demand_price": 5.6}, "unit cost", "caution"),
        ({"on_demand_price": 7}, "unit cost", "fail"),
        ({"output_size": "5TB"}, "unit cost", "fail"),
    ],
)
def test_each_check(flags, check, result):
    assert results(jobs(peaky()), **flags)[check] == result


def test_work_that_already_waits_longer_than_a_boot_can_bear_one():
    history = jobs([(0, 5, 1), (9, 5, 1)], start=[START + HOUR, START + 10 * HOUR])
    assert results(history)["start-up delay"] == "pass"


def test_a_blip_does_not_make_demand_uneven_but_a_rare_flood_does():
    assert results(series([100] * 999 + [200]))["demand pattern"] == "fail"
    assert results(series([100] * 990 + [1000] * 10))["demand pattern"] == "pass"
