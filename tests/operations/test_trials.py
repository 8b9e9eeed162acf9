"""These tests read metrics.json as training scripts write it, and the times of a `cron`."""

from datetime import datetime

import pytest

from burstlane.model.workload.routine import next_time
from burstlane.operations.trials import parse_metrics


@pytest.mark.parametrize(
    ("content", "numbers", "problem"),
    [
        (b'{"loss": 0.5, "steps": 3, "ok": true, "note": "x"}', {"loss": 0.5, "steps": 3}, None),
        (b'{"eval": {"f1": 1e-3}, "loss": [3, 2, 1]}', {"eval.f1": 0.001, "loss": 1}, None),
        (b'{"loss": 3}\r\n{"loss": 2, "f1": 1}\n\n{"loss": 1}\n', {"loss": 1, "f1": 1}, None),
        (b'[{"loss": 3}, {"loss": 2}]', {"loss": 2}, None),
        ('{"größe": 1}'.encode("utf-16"), {"größe": 1}, None),
        (b'\xef\xbb\xbf{"loss": 1}', {"loss": 1}, None),
        (b'{"loss": 1}\n{"loss": NaN, "f1": 0}', {"f1": 0}, "its loss is nan"),
        (b'{"loss": ' + b"9" * 5000 + b"}", {}, "its loss is inf"),
        (b"0.5", {}, "no named numbers"),
        (b'{"loss": ', {}, "not JSON"),
        (b"[" * 100_000, {}, "not JSON"),
    ],
    ids=range(11),
)
def test_metrics_are_the_last_number_of_each_name(content, numbers, problem):
    found = parse_metrics(content)
    assert found.numbers == numbers
    assert found.problem is None if problem is None else problem in found.problem


@pytest.mark.parametrize(
    ("cron", "after", "then"),
    [
        ("0 2 * * *", "2027-07-01T00:00Z", "2027-07-01T01:00Z"),
        ("0 9 * * mon-fri", "2027-01-01T09:00Z", "2027-01-04T09:00Z"),
        # 01:30 does not exist on the day that the clocks go forward, and comes twice in autumn.
        ("30 1 * * *", "2027-03-28T00:00Z", "2027-03-28T01:00Z"),
        ("30 1 * * *", "2027-10-31T00:30Z", "2027-11-01T01:30Z"),
        ("30 1 * * *", "2027-10-31T01:10Z", "2027-11-01T01:30Z"),
    ],
)
def test_a_schedule_follows_the_clocks_of_its_time_zone(cron, after, then):
    after, then = (datetime.fromisoformat(moment).timestamp() for moment in (after, then))
    assert next_time(cron, "Europe/London", after) == then
