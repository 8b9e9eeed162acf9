"""What the gateways and the replicas have reported, added up into each service's signals.

It lives in the server's memory: gateways report every second, so a restart loses nothing.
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
_MEETING_S = 5.0  # for every gateway to call a server that has just started
_READING_FRESH_S = 45.0  # DCGM refreshes every 30 s
_P95_WINDOW_S = 15.0
_ENOUGH_FOR_P95 = 20
_MAX_GATEWAYS = 1_000


@dataclass
class _Heard:
    at: float
    report: GatewayReport
    # Replicas that its last table let it use. Its next report shows whether it did.
    offered: frozenset[str] = frozenset()
    offered_before: frozenset[str] = frozenset()


@dataclass
class _Span:
    """One gateway's part in a service since the last look."""

    seconds: float = 0.0
    arrived: int = 0
    in_flight_s: float = 0.0


@dataclass
class _Tally:
    spans: dict[str, _Span] = field(default_factory=lambda: defaultdict(_Span))
    # Each gateway's last rates, for a look that comes before its next report.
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
    def __init__(self) -> None:
        self._heard: dict[str, _Heard] = {}
        self._tallies: dict[str, _Tally] = defaultdict(_Tally)
        self._since: float | None = None

    def add(self, report: GatewayReport, now: float) -> None:
        self._age(now)
        name = report["gateway"]
        heard = self._heard.pop(name, None) or _Heard(now, report)
        heard.at, heard.report, heard.offered_before = now, report, heard.offered
        if not report["leaving"]:
            self._heard[name] = heard
        for other, it in list(self._heard.items()):
            if now - it.at > _FORGOTTEN_S or len(self._heard) > _MAX_GATEWAYS:
                del self._heard[other]
        for service, load in report["loads"].items():
            self._count(self._tallies[service], name, report["seconds"], load, now)

    def _count(self, tally: _Tally, gateway: str, seconds: float, load: Load, now: float) -> None:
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
        for replica, its in load["replicas"].items():
            tally.seen_at[replica] = now
            tally.answered[replica] += its["answered"]
            tally.failed[replica] += its["failed"]
            if "engine" in its:
                tally.readings[replica] = (now, its["engine"])

    def read_engine(self, service: str, replica: str, reading: EngineReading, now: float) -> None:
        tally = self._tallies[service]
        tally.readings[replica], tally.seen_at[replica] = (now, reading), now

    def signals(self, service: str, *, ready: int, starting: int, now: float) -> Signals:
        """The service's load since the last call for it."""
        tally, loads = self._tallies[service], self._loads(service, now)
        for gateway, span in tally.spans.items():
            if span.seconds > 0:
                tally.rates[gateway] = span.arrived / span.seconds, span.in_flight_s / span.seconds
        tally.rates = {name: it for name, it in tally.rates.items() if name in loads}
        for replica in [name for name, at in tally.seen_at.items() if now - at > _FORGOTTEN_S]:
            for kept in (tally.seen_at, tally.readings, tally.answered, tally.failed):
                kept.pop(replica, None)
        rates = tally.rates.values()
        readings = [it for at, it in tally.readings.values() if now - at <= _READING_FRESH_S]
        waiting = [it["waiting"] for it in readings if it["waiting"] is not None]
        running = [it["running"] for it in readings if it["running"] is not None]
        use = [it["gpu_util"] for it in readings if it["gpu_util"] is not None]
        slowest = [it["p95_s"] for it in readings if it["p95_s"] is not None]
        full = [it["running"] for it in readings if it["waiting"] and it["running"]]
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
        return sum(load["queue"] for load in self._loads(service, now).values())

    def drained(self, service: str, replica: str, now: float) -> bool:
        """Whether no gateway has a request on it, or may yet send it one."""
        if self._age(now) < _MEETING_S:
            return False
        for heard in self._heard.values():
            if now - heard.at > _FORGOTTEN_S:
                continue
            load = heard.report["loads"].get(service)
            its = load["replicas"].get(replica) if load else None
            if its and its["in_flight"]:
                return False
            may_use = replica in heard.offered or replica in heard.offered_before
            if now - heard.at <= FRESH_S and (not its["drained"] if its else may_use):
                return False
        return True

    def healthy(self, service: str, replica: str, now: float) -> bool | None:
        """Whether any gateway finds it so. None if none knows of it."""
        known = (load["replicas"].get(replica) for load in self._loads(service, now).values())
        return max((its["healthy"] for its in known if its), default=None)

    def outcomes(self, service: str, replica: str) -> tuple[int, int]:
        """The requests that it has answered, and those that it has failed."""
        tally = self._tallies.get(service)
        return (tally.answered[replica], tally.failed[replica]) if tally else (0, 0)

    def reply(self, report: GatewayReport, table: RouteTable, now: float) -> GatewayReply:
        if heard := self._heard.get(report["gateway"]):
            replicas = (it for route in table["routes"] for it in route["replicas"])
            heard.offered = frozenset(it["id"] for it in replicas if it["state"] != "draining")
        others = [it for it in self.gateways(now) if it["gateway"] != report["gateway"]]
        elsewhere: Counter[str] = Counter()
        for load in (load for other in others for load in other["loads"].values()):
            elsewhere.update({name: it["in_flight"] for name, it in load["replicas"].items()})
        return GatewayReply(
            table=None if table["version"] == report["table"] else table,
            elsewhere=dict(+elsewhere),
            gateways=len(others) + 1,
        )

    def gateways(self, now: float) -> list[GatewayReport]:
        return [it.report for it in self._heard.values() if now - it.at <= FRESH_S]

    def forget(self, service: str) -> None:
        self._tallies.pop(service, None)

    def _loads(self, service: str, now: float) -> dict[str, Load]:
        reports = self.gateways(now)
        return {it["gateway"]: it["loads"][service] for it in reports if service in it["loads"]}

    def _age(self, now: float) -> float:
        self._since = now if self._since is None else min(self._since, now)
        return now - self._since


def _p95(tally: _Tally, now: float) -> float | None:
    """Since the last look, reaching a little further back if that has too few requests."""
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
