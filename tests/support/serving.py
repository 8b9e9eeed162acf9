"""This module adds services and workers to a `Simulation`, with fake replicas, gateway and
queue.
"""

import json
import math
from collections import Counter

from burstlane.model import events
from burstlane.model.events import ReplicaReady
from burstlane.model.wire.gateway import LATENCY_BOUNDS_S
from burstlane.model.workload.queue_address import QueueReading
from burstlane.operations.intake.submissions import Code, make_jobs, read_stages
from burstlane.policy.state import topics
from burstlane.server.routes.views import why_view
from tests.support.books import BookedSimulation
from tests.support.policy import burst, home

QUEUE = {"url": "redis://127.0.0.1:1", "list": "tasks"}


class FakeQueue:
    """`reading` may be an exception."""

    def __init__(self):
        self.reading = QueueReading(0, 0, None)

    def read(self):
        if isinstance(self.reading, Exception):
            raise self.reading
        return self.reading

    def close(self):
        pass


class Serving(BookedSimulation):
    """`demand` requests are always under way, each for `request_s` once a replica has it.

    With `arrival_rps`, they come at that rate instead of as fast as they are answered.
    """

    def __init__(self, folder, **config):
        config.setdefault("pools", {"home": home(), "london": burst(idle_timeout=10)})
        self.demand, self.request_s, self.load_s, self.arrival_rps = 0, 1.0, 0, None
        self.gateway_up, self.streams, self.failing, self.crashing = True, {}, set(), set()
        self.unhealthy, self._told, self._versions = set(), set(), Counter()
        super().__init__(folder, **config)

    def hand_in(self, name, *, trusted=True, **spec):
        """Submit a workload as the API does.

        An update has the name of the first version, and its own id.
        """
        text = json.dumps({"kind": "service", "name": name, "run": "inf", "gpus": 1} | spec)
        stages = read_stages(text, "service.yaml", self.config)
        fleet, now = self.adapters.fleet, self.clock.now()
        [job] = make_jobs(stages, fleet, Code(None), now, self._ids(name), None, trusted=trusted)
        self.tell(events.Submitted, job)
        self.run()
        return job

    def _ids(self, name):
        self._versions[name] += 1
        return lambda: name if self._versions[name] == 1 else f"{name}{self._versions[name]}"

    def run(self, seconds=0, tick=5):
        end = self.clock.elapsed + seconds
        while True:
            super().run()
            if self._drive_replicas():
                super().run()
            if self.clock.elapsed >= end:
                return
            step = min(tick, end - self.clock.elapsed)
            self.clock.elapsed += step
            for entry in self.routes() if self.gateway_up else ():
                self._report(entry["route"], step)

    def routes(self):
        return list(self.controller.state.facts[topics.GATEWAY_ROUTES].values.values())

    def listed(self, state="ready"):
        """Return what gateways are told."""
        [entry] = self.routes()
        return [
            replica["id"] for replica in entry["route"]["replicas"] if replica["state"] == state
        ]

    def live(self, name):
        return [
            attempt
            for attempt in self.controller.state.attempts.values()
            if attempt.workload == name
        ]

    def markets(self, name):
        return sorted(attempt.market for attempt in self.live(name))

    def shown(self, name):
        return why_view(self.workload(name), "USD")

    def _drive_replicas(self):
        news = False
        for member in list(self.engine.running):
            attempt = self.controller.state.attempts.get(member.attempt)
            if attempt is None or attempt.id in self._told:
                continue
            if attempt.workload in self.crashing:
                self.engine.end(member, code=3)
            elif self.clock.now() - attempt.started_at >= self.load_s:
                self._told.add(attempt.id)
                self.tell(ReplicaReady, attempt.id, f"http://127.0.0.1:{len(self._told)}")
                news = True
        return news

    def _report(self, route, seconds):
        how = (self.request_s, self.arrival_rps, self.unhealthy, self.failing, self.streams)
        self.controller.replica_monitor.hear(gateway_report(route, seconds, self.demand, *how))


def gateway_report(
    route, seconds, demand, request_s=1.0, arrival_rps=None, unhealthy=(), failing=(), streams=None
):
    serving = [
        replica["id"]
        for replica in route["replicas"]
        if replica["state"] != "draining" and replica["url"] not in unhealthy
    ]
    in_flight = min(demand, len(serving) * route["concurrency"])
    done = round(in_flight * seconds / request_s)
    took_s = request_s * demand / in_flight if in_flight else 0
    replicas = {}
    for replica in route["replicas"]:
        name, share = (
            replica["id"],
            math.ceil(done / len(serving)) if replica["id"] in serving else 0,
        )
        fails, held = name.partition(".")[0] in failing, (streams or {}).get(name, 0)
        replicas[name] = {
            "in_flight": held + (in_flight // len(serving) if name in serving else 0),
            "healthy": replica["url"] not in unhealthy,
            "drained": replica["state"] == "draining" and not held,
            "answered": 0 if fails else share,
            "failed": share if fails else 0,
        }
    bucket = next(index for index, bound in enumerate(LATENCY_BOUNDS_S) if bound >= took_s)
    load = {
        "arrived": round((arrival_rps or demand / request_s) * seconds),
        "turned_away": 0,
        "finished": done,
        "busy_s": done * request_s,
        "in_flight_s": in_flight * seconds,
        "latencies": [[bucket, done]] if done else [],
        "queue": demand - in_flight,
        "replicas": replicas,
    }
    place = {"url": "http://127.0.0.1:1", "country": None, "pool": None, "embedded": True}
    rest = {"table": None, "seconds": seconds, "usage": [], "leaving": False}
    return {"gateway": "g", "loads": {route["id"]: load}} | place | rest
