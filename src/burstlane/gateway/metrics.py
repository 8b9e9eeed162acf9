"""Gives Prometheus the gateway's own metrics, which go on while the server is away."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from time import monotonic

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from burstlane.gateway.services import Service
from burstlane.model.wire.gateway import LATENCY_BOUNDS_S

_PREFIX = "burstlane_gateway_"
_EVERY = 4  # Only every fourth bound is shown, so that each bucket is about twice the one before.


def exposition(services: list[Service], connections: int, synced_at: float | None) -> bytes:
    """Return the text of `/-/metrics`."""

    class Now(Collector):
        """The metrics as they are at this moment."""

        def collect(self) -> Iterable[Metric]:
            yield GaugeMetricFamily(f"{_PREFIX}connections", "Open clients.", connections)
            if synced_at is not None:
                text = "Time since the server last answered."
                yield GaugeMetricFamily(f"{_PREFIX}sync_age_seconds", text, monotonic() - synced_at)
            yield from _of(services)

    return generate_latest(Now())


def _of(services: list[Service]) -> Iterator[Metric]:
    """Yield the metrics that have a series for each service."""
    by = ["service"]
    requests = CounterMetricFamily(f"{_PREFIX}requests", "Replies.", labels=[*by, "status"])
    queue = GaugeMetricFamily(f"{_PREFIX}queue", "Requests that wait.", labels=by)
    in_flight = GaugeMetricFamily(f"{_PREFIX}in_flight", "Requests on replicas.", labels=by)
    replicas = GaugeMetricFamily(f"{_PREFIX}replicas", "Replicas that take requests.", labels=by)
    latency = HistogramMetricFamily(
        f"{_PREFIX}latency_seconds", "To a stream's first byte, or a reply's last.", labels=by
    )
    for service in services:
        name, meter = [service.name], service.meter
        for status, count in sorted(meter.statuses.items()):
            requests.add_metric([*name, str(status)], count)
        queue.add_metric(name, len(service.queue))
        in_flight.add_metric(name, meter.in_flight)
        replicas.add_metric(name, len(service.usable))
        totals = list(accumulate(meter.all_latencies))
        buckets = [(f"{bound:.4g}", n) for bound, n in zip(LATENCY_BOUNDS_S, totals, strict=True)]
        latency.add_metric(name, [*buckets[:-1:_EVERY], ("+Inf", totals[-1])], meter.latency_sum_s)
    yield from (requests, queue, in_flight, replicas, latency)
