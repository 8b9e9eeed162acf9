"""Adds up what the gateways and the replicas report into each service's signals.

The sums live only in the server's memory. Gateways report every second, so a restart loses nothing.
"""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from burstlane.model.wire.gateway import (
    LATENCY_BOUNDS_S,
    EngineReading,
    GatewayReply,
    GatewayReport,
    Load,
    RouteTable,
)
from burstlane.policy.scaling.terms import Signals

FRESH_S = 10.0
# A gateway that has fallen silent may still have requests on a replica.
_FORGOTTEN_S = 120.0
# Every gateway has called a server that has just started within this time.
_MEETING_S = 5.0
_READING_FRESH_S = 45.0  # DCGM refreshes every 30 s.
_P95_WINDOW_S = 15.0
_ENOUGH_FOR_P95 = 20
_MAX_GATEWAYS = 1_000


@dataclass
class _Gateway:
    """A gateway's latest report, and when it came."""

    at: float
    report: GatewayReport
    # Its last table let it use these replicas. Its next report shows whether it did.
    offered: frozenset[str] = frozenset()
    offered_before: frozenset[str] = frozenset()


@dataclass
class _Span:
    """One gateway's part in a service's load since the scaler last looked."""

    seconds: float = 0.0
    arrived: int = 0
    in_flight_s: float = 0.0


@dataclass
class _Tally:
    """All that has been reported of one service."""

    spans: dict[str, _Span] = field(default_factory=lambda: defaultdict(_Span))
    # Each gateway's last rates stand in if the scaler looks before its next report.
    rates: dict[str, tuple[float, float]] = field(default_factory=dict)
    finished: int = 0
    busy_s: float = 0.0
    latencies: deque[tuple[float, list[list[int]]]] = field(default_factory=deque)
    looked_at: float = -math.inf
    readings: dict[str, tuple[float, EngineReading]] = field(default_factory=dict)
    answered: Counter[str] = field(default_factory=Counter)
    failed: Counter[str] = field(default_factory=Counter)
    seen_at: dict[str, float] = field(default_factory=dict)


class Gauges:
    """The live load of every service, and the state of its replicas, as the gateways see them."""

    def __init__(self) -> None:
        self._gateways: dict[str, _Gateway] = {}
        self._tallies: dict[str, _Tally] = defaultdict(_Tally)
        self._since: float | None = None

    def add(self, report: GatewayReport, now: float) -> None:
        """Take in a gateway's report, and forget the gateways that have long been silent."""
        self._uptime_s(now)
        name = report["gateway"]
        gateway = self._gateways.pop(name, None) or _Gateway(now, report)
        gateway.at, gateway.report, gateway.offered_before = now, report, gateway.offered
        if not report["leaving"]:
            self._gateways[name] = gateway
        for other, known in list(self._gateways.items()):
            if now - known.at > _FORGOTTEN_S or len(self._gateways) > _MAX_GATEWAYS:
                del self._gateways[other]
        for service, load in report["loads"].items():
            self._count(self._tallies[service], name, report["seconds"], load, now)

    def _count(self, tally: _Tally, gateway: str, seconds: float, load: Load, now: float) -> None:
        """Add one gateway's load on one service, over these seconds, to the service's tally."""
        span = tally.spans[gateway]
        span.seconds += seconds
        span.arrived += load["arrived"]
        span.in_flight_s += load["in_flight_s"]
        tally.finished += load["finished"]
        tally.busy_s += load["busy_s"]
        if load["latencies"]:
            tally.latencies.append((now, load["latencies"]))
        while tally.latencies and now - tally.latencies[0][0] > _FORGOTTEN_S:
            tally.latencies.popleft()
        for replica, replica_load in load["replicas"].items():
            tally.seen_at[replica] = now
            tally.answered[replica] += replica_load["answered"]
            tally.failed[replica] += replica_load["failed"]
            if "engine" in replica_load:
                tally.readings[replica] = (now, replica_load["engine"])

    def read_engine(self, service: str, replica: str, reading: EngineReading, now: float) -> None:
        """Take in what a replica's model server says of its own load."""
        tally = self._tallies[service]
        tally.readings[replica], tally.seen_at[replica] = (now, reading), now

    def signals(self, service: str, *, ready: int, starting: int, now: float) -> Signals:
        """Return the service's load since the last call for it, and start counting afresh."""
        tally, loads = self._tallies[service], self._loads(service, now)
        for gateway, span in tally.spans.items():
            if span.seconds > 0:
                tally.rates[gateway] = span.arrived / span.seconds, span.in_flight_s / span.seconds
        tally.rates = {name: rates for name, rates in tally.rates.items() if name in loads}
        for replica in [name for name, at in tally.seen_at.items() if now - at > _FORGOTTEN_S]:
            for kept in (tally.seen_at, tally.readings, tally.answered, tally.failed):
                kept.pop(replica, None)
        rates = tally.rates.values()
        readings = [
            reading for at, reading in tally.readings.values() if now - at <= _READING_FRESH_S
        ]
        waiting = [reading["waiting"] for reading in readings if reading["waiting"] is not None]
        running = [reading["running"] for reading in readings if reading["running"] is not None]
        use = [reading["gpu_util"] for reading in readings if reading["gpu_util"] is not None]
        slowest = [reading["p95_s"] for reading in readings if reading["p95_s"] is not None]
        full = [
            reading["running"] for reading in readings if reading["waiting"] and reading["running"]
        ]
        measured = _p95(tally, now)
        signals = Signals(
            ready=ready,
            starting=starting,
            arrival_rps=sum(rate for rate, _ in rates) if rates else None,
            in_flight=sum(mean for _, mean in rates) if rates else None,
            queue=sum(load["queue"] for load in loads.values()) if loads else None,
            # The gateway's figure is what callers feel. The servers' own stands in for it.
            p95_s=max(slowest, default=None) if measured is None else measured,
            gpu_util=sum(use) / len(use) if use else None,
            service_s=tally.busy_s / tally.finished if tally.finished else None,
            engine_waiting=sum(waiting) if waiting else None,
            engine_running=sum(running) if running else None,
            engine_slots=sum(full) / len(full) if full else None,
        )
        tally.spans.clear()
        tally.finished, tally.busy_s, tally.looked_at = 0, 0.0, now
        return signals

    def waiting(self, service: str, now: float) -> int:
        """Return how many of the service's requests wait in the gateways."""
        return sum(load["queue"] for load in self._loads(service, now).values())

    def drained(self, service: str, replica: str, now: float) -> bool:
        """Return whether no gateway has a request on the replica, or may yet send it one."""
        if self._uptime_s(now) < _MEETING_S:
            return False
        for gateway in self._gateways.values():
            if now - gateway.at > _FORGOTTEN_S:
                continue
            load = gateway.report["loads"].get(service)
            replica_load = load["replicas"].get(replica) if load else None
            if replica_load and replica_load["in_flight"]:
                return False
            may_use = replica in gateway.offered or replica in gateway.offered_before
            if now - gateway.at <= FRESH_S and (
                not replica_load["drained"] if replica_load else may_use
            ):
                return False
        return True

    def healthy(self, service: str, replica: str, now: float) -> bool | None:
        """Return whether any gateway finds the replica healthy, or None if none knows of it."""
        known = (load["replicas"].get(replica) for load in self._loads(service, now).values())
        return max(
            (replica_load["healthy"] for replica_load in known if replica_load), default=None
        )

    def outcomes(self, service: str, replica: str) -> tuple[int, int]:
        """Return how many requests the replica has answered, and how many it has failed."""
        tally = self._tallies.get(service)
        return (tally.answered[replica], tally.failed[replica]) if tally else (0, 0)

    def reply(self, report: GatewayReport, table: RouteTable, now: float) -> GatewayReply:
        """Return the answer to a report: the table if it is new, and the other gateways' load."""
        if gateway := self._gateways.get(report["gateway"]):
            replicas = (replica for route in table["routes"] for replica in route["replicas"])
            gateway.offered = frozenset(
                replica["id"] for replica in replicas if replica["state"] != "draining"
            )
        others = [other for other in self.gateways(now) if other["gateway"] != report["gateway"]]
        elsewhere: Counter[str] = Counter()
        for load in (load for other in others for load in other["loads"].values()):
            elsewhere.update(
                {name: replica["in_flight"] for name, replica in load["replicas"].items()}
            )
        return GatewayReply(
            table=None if table["version"] == report["table"] else table,
            elsewhere=dict(+elsewhere),
            gateways=len(others) + 1,
        )

    def gateways(self, now: float) -> list[GatewayReport]:
        """Return the latest report of each gateway that has called lately."""
        return [
            gateway.report for gateway in self._gateways.values() if now - gateway.at <= FRESH_S
        ]

    def forget(self, service: str) -> None:
        self._tallies.pop(service, None)

    def _loads(self, service: str, now: float) -> dict[str, Load]:
        reports = self.gateways(now)
        return {
            report["gateway"]: report["loads"][service]
            for report in reports
            if service in report["loads"]
        }

    def _uptime_s(self, now: float) -> float:
        """Return how long reports have been collected, counting from the first call."""
        self._since = now if self._since is None else min(self._since, now)
        return now - self._since


def _p95(tally: _Tally, now: float) -> float | None:
    """Return the p95 latency since the last look, or a little longer if that has few requests."""
    counts: Counter[int] = Counter()
    for at, pairs in reversed(tally.latencies):
        enough = counts.total() >= _ENOUGH_FOR_P95 or now - at > _P95_WINDOW_S
        if at <= tally.looked_at and enough:
            break
        for index, count in pairs:
            counts[index] += count
    rank, below = 0.95 * counts.total(), 0
    for index, count in sorted((+counts).items()):
        if below + count >= rank:
            low = LATENCY_BOUNDS_S[index - 1] if index else 0.0
            return low + (LATENCY_BOUNDS_S[index] - low) * (rank - below) / count
        below += count
    return None
