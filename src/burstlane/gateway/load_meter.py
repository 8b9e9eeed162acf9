"""Counts a service's load in one gateway, both for the next report and in total."""

from bisect import bisect_left
from collections import Counter

from burstlane.model.wire.gateway import LATENCY_BOUNDS_S, Load, ReplicaLoad


class LoadMeter:
    """The counts of one service. Those that go into a report start again from zero after it."""

    def __init__(self, now: float) -> None:
        self.in_flight = 0
        self.typical_s = 1.0  # This is a moving mean of a request's time on a replica.
        self.statuses: Counter[int] = Counter()
        self.all_latencies = [0] * len(LATENCY_BOUNDS_S)
        self.latency_sum_s = 0.0
        self._changed_at = now
        self._reset()

    def _reset(self) -> None:
        self.arrived = self.turned_away = self._finished = 0
        self._busy_s = self._in_flight_s = 0.0
        self._latencies: Counter[int] = Counter()

    def change_in_flight(self, by: int, now: float) -> None:
        self._in_flight_s += self.in_flight * (now - self._changed_at)
        self.in_flight += by
        self._changed_at = now

    def finished(self, status: int, busy_s: float) -> None:
        """Count a reply, and the time that its request spent on the replica."""
        self.statuses[status] += 1
        self._finished += 1
        self._busy_s += busy_s
        self.typical_s += 0.1 * (busy_s - self.typical_s)

    def timed(self, latency_s: float) -> None:
        """Count a request's latency, up to a stream's first byte or another reply's last."""
        index = min(bisect_left(LATENCY_BOUNDS_S, latency_s), len(LATENCY_BOUNDS_S) - 1)
        self._latencies[index] += 1
        self.all_latencies[index] += 1
        self.latency_sum_s += latency_s

    def take(self, now: float, queue: int, replicas: dict[str, ReplicaLoad]) -> Load:
        """Return the load since the last report, and start counting afresh."""
        self.change_in_flight(0, now)
        load = Load(
            arrived=self.arrived,
            turned_away=self.turned_away,
            finished=self._finished,
            busy_s=self._busy_s,
            in_flight_s=self._in_flight_s,
            latencies=[list(pair) for pair in sorted(self._latencies.items())],
            queue=queue,
            replicas=replicas,
        )
        self._reset()
        return load
