"""A queue's depth is read from Prometheus, and a missing signal is never taken for zero."""

from contextlib import suppress

import pytest

from burstlane.model.workload.queue_address import QueueReading
from burstlane.model.workload.queues import QueueSpec
from burstlane.queues.adapters import open_queue
from burstlane.queues.queue import QueueError
from tests.support.live import until
from tests.support.programs import prometheus

pytestmark = pytest.mark.queue


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    config = tmp_path_factory.mktemp("prometheus") / "config.yml"
    config.write_text("global: {}")

    def read(query, **keys):
        return open_queue(QueueSpec(url=url, query=query, **keys).address()).read()

    def answers():
        with suppress(QueueError):
            return read("1")

    with prometheus(config) as url:
        until(answers)
        yield read


def test_series_add_up_and_the_oldest_counts(read):
    two = 'label_replace(vector(3), "q", "a&b=c", "", "") or vector(4)'
    assert read(two, in_flight_query="2", age_query=two) == QueueReading(7, 2, 4)
    assert read("vector(0)", age_query="absent_metric") == QueueReading(0, None, None)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("absent_metric", "no series, which is not taken for zero"),
        ("vector(0) / 0", "no count"),
        ("vector(-1)", "no count"),
        ("sum(", "Prometheus refused `query`: .*parse error"),
        ("vector(1)[1m:10s]", "instant values"),
    ],
)
def test_a_missing_signal_is_an_error(read, query, message):
    with pytest.raises(QueueError, match=message):
        read(query)
