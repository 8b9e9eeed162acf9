"""This module watches services and workers, by their gateways, replicas, queues and Deployments.

What is gathered here lives in memory. After a restart it is missing for a moment, and the scaler
holds still until it is back.
"""

import json
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from statistics import fmean
from typing import Any

from burstlane.control.clock import Clock
from burstlane.control.context import ServerContext
from burstlane.control.observe.deployments import DeploymentReader
from burstlane.control.observe.poller import PolledSource, Poller
from burstlane.model.events import Event, GatewayHeard, MemberMeasured, Submission
from burstlane.model.wire.gateway import EngineReading, GatewayReply, GatewayReport, RouteTable
from burstlane.policy.scaling.gauges import Gauges
from burstlane.policy.state.records import Workload
from burstlane.policy.state.replica_records import OwnReplica, own_replicas
from burstlane.policy.state.replicas import (
    families,
    head_count,
    in_force,
    replicas_of,
    scaling_of,
    staying,
)
from burstlane.policy.state.view import StateView
from burstlane.policy.transitions import scaling as seen
from burstlane.queues.adapters import open_queue

TICK_S = 1
LOOK_S = 5
_DEPLOYMENT_POLL_S = 3
_STALE_S = 30
# Gateways get this long to hear of a replica and try it, before an update counts it as sound.
_REACHED_WITHIN_S = 5
# One failed connection takes a replica out for a moment, as while a tunnel to its node is opened.
_OUT_OF_REACH_S = 30
# An update is stopped if, after this many requests, most have failed.
_REQUESTS_TO_JUDGE = 10


class ReplicaMonitor:
    """The monitor gathers load and health, and turns them into observations for the state.

    `hear`, `reply` and `is_drained` may be called from any thread.
    """

    def __init__(
        self,
        context: ServerContext,
        clock: Clock,
        new_executor: Callable[[], Executor],
        wake: Callable[[], None],
    ) -> None:
        self._context, self._clock, self._wake = context, clock, wake
        self._new_poller = partial(Poller, clock=clock, new_executor=new_executor, wake=wake)
        self._gauges, self._lock = Gauges(), threading.Lock()
        self._since = clock.now()
        self._ticked_at, self._unfinished = -float(TICK_S), False
        self._looked_at: dict[str, float] = {}  # by lineage
        self._pollers: dict[str, Poller] = {}  # by workload
        self._first_seen: dict[str, float] = {}  # by own replica
        self._readings: dict[str, MemberMeasured] = {}  # by attempt
        self._unreachable_since: dict[str, float] = {}  # by attempt

    def hear(self, report: GatewayReport) -> None:
        """Take in a gateway's report, and wake the loop if requests wait with no replica."""
        with self._lock:
            self._gauges.add(report, self._clock.now())
        if any(load["queue"] and not load["replicas"] for load in report["loads"].values()):
            self._wake()

    def reply(self, report: GatewayReport, table: RouteTable) -> GatewayReply:
        with self._lock:
            return self._gauges.reply(report, table, self._clock.now())

    def is_drained(self, lineage: str, attempt: str) -> bool:
        """Return whether the gateways have no request left on a replica."""
        with self._lock:
            return self._gauges.drained(lineage, attempt, self._clock.now())

    def note(self, state: StateView, event: Event) -> None:
        """Take in the gateway's report or the replica's reading that an inbox event may carry."""
        if isinstance(event, GatewayHeard):
            with self._lock:
                self._gauges.add(json.loads(event.report), event.at)
        elif isinstance(event, MemberMeasured) and event.seconds and not event.rank:
            attempt = state.attempts.get(event.attempt)
            if attempt is None or attempt.workload not in state.workloads.long_running:
                return
            self._readings[attempt.id] = event
            if attempt.url:
                lineage = scaling_of(state.workloads.long_running[attempt.workload]).lineage
                reading = EngineReading(
                    waiting=event.waiting,
                    running=event.running,
                    p95_s=event.p95_s,
                    gpu_util=event.gpu,
                )
                with self._lock:
                    self._gauges.read_engine(lineage, attempt.id, reading, self._clock.now())

    def look(self, state: StateView) -> Iterator[seen.Observation]:
        """Yield the observations that are due. Apply each before taking the next."""
        # An observation that can't be applied must not fail every turn, and so stop all other work.
        failed, self._unfinished = self._unfinished, not self._unfinished
        if not failed and (state.workloads.long_running or self._looked_at or self._pollers):
            yield from self._look(state)
        self._unfinished = False

    def _look(self, state: StateView) -> Iterator[seen.Observation]:
        """Yield each service's and worker's observations, and then a tick if one is due."""
        live, polled = families(state), set[str]()
        for family in live.values():
            if not (versions := in_force(family)):
                continue
            head = versions[-1]
            polled.add(head.job.id)
            if head.job.spec.kind == "worker":
                yield from self._look_at_queue(state, head, family)
            elif len(versions) > 1 and (cause := self._why_failing(state, head)):
                yield seen.UpdateFailing(self._clock.now(), head.job.id, cause)
            else:
                yield from self._look_at_own_replicas(state, head)
                yield from self._look_at_load(state, head, family)
        if self._clock.monotonic() - self._ticked_at >= TICK_S or not state.workloads.long_running:
            self._ticked_at = self._clock.monotonic()
            self._unreachable_since = lost = {
                attempt: self._unreachable_since.get(attempt, self._ticked_at)
                for version in state.workloads.long_running.values()
                for attempt in self._unreachable(state, version)
            }
            drained = frozenset(self._drained(state))
            yield seen.Tick(self._clock.now(), drained, self._since, frozenset(lost))
            self._forget_the_rest(state, set(live), polled)

    def pause_s(self, state: StateView) -> float:
        """Return how many seconds may pass before `look` has to be called again."""
        if not state.workloads.long_running:
            return math.inf
        due = min([self._ticked_at + TICK_S, *(poller.due for poller in self._pollers.values())])
        return max(due - self._clock.monotonic(), 0.01)

    def close(self) -> None:
        while self._pollers:
            self._pollers.popitem()[1].close()

    def _look_at_load(
        self, state: StateView, head: Workload, family: list[Workload]
    ) -> Iterator[seen.LoadSeen]:
        """Yield a service's load when due, which is sooner if requests wait for a first replica."""
        scaling, now = scaling_of(head), self._clock.now()
        lineage, monotonic = scaling.lineage, self._clock.monotonic()
        waited_s = monotonic - self._looked_at.setdefault(lineage, monotonic)
        with self._lock:
            called_for = not scaling.wanted and self._gauges.waiting(lineage, now)
            if waited_s < (TICK_S / 10 if called_for else LOOK_S):
                return
            ready, starting = head_count(state, family)
            signals = self._gauges.signals(lineage, ready=ready, starting=starting, now=now)
        self._looked_at[lineage] = monotonic
        yield seen.LoadSeen(now, head.job.id, signals)

    def _look_at_queue(
        self, state: StateView, head: Workload, family: list[Workload]
    ) -> Iterator[seen.QueueSeen]:
        """Yield a worker's queue when there is a new reading, with its replicas' use."""
        job, now = head.job, self._clock.now()
        assert job.spec.queue
        if (answer := self._poll(job, job.spec.queue.poll, partial(self._open_queue, job))) is None:
            return
        readings = [
            reading
            for replica in staying(state, *family)
            if replica.attempt and (reading := self._readings.get(replica.attempt.id))
            if now - reading.at < _STALE_S
        ]
        cpu, memory = (
            _mean([reading.cpu for reading in readings]),
            _mean([reading.memory for reading in readings]),
        )
        yield seen.QueueSeen(now, job.id, answer[0], answer[1], cpu, memory)

    def _open_queue(self, job: Submission) -> PolledSource:
        queue, vault = job.spec.queue, self._context.vault
        assert queue
        secret = queue.secret and vault.read(job.team, queue.secret, trusted=job.trusted)
        return open_queue(queue.address(), secret)

    def _look_at_own_replicas(
        self, state: StateView, head: Workload
    ) -> Iterator[seen.OwnReplicasSeen]:
        """Yield the replicas that a team runs itself, if they or their health have changed."""
        job, scaling, now = head.job, scaling_of(head), self._clock.now()
        if not (baseline := job.spec.baseline):
            return
        own, error, answer = scaling.own, None, None
        if baseline.deployment:
            config = state.fleet.config
            pool = baseline.pool or config.first_owned_pool
            reader = partial(DeploymentReader, config, pool, job.team, baseline)
            if (answer := self._poll(job, _DEPLOYMENT_POLL_S, reader)) is None:
                return
            # A listing that failed is not an empty one.
            urls, error = answer
            own = own if error else own_replicas(scaling.lineage, urls, pool)
        with self._lock:
            own = tuple(self._with_health(scaling.lineage, replica, now) for replica in own or ())
        if own != scaling.own or error or (answer and "baseline" in scaling.alerts):
            yield seen.OwnReplicasSeen(now, job.id, own, error)

    def _with_health(self, lineage: str, own: OwnReplica, now: float) -> OwnReplica:
        """Return the replica with its health as the gateways see it.

        A gateway calls a new one unhealthy until it has tried it, and that is no cause to rent.
        """
        healthy = self._gauges.healthy(lineage, own.id, now)
        if healthy is None:
            return own._replace(healthy=None)
        is_new = now - self._first_seen.setdefault(own.id, now) < _REACHED_WITHIN_S
        return own._replace(healthy=healthy or (None if is_new else False))

    def _poll(
        self, job: Submission, every_s: float, open_source: Callable[[], PolledSource]
    ) -> Any:
        if job.id not in self._pollers:
            self._pollers[job.id] = self._new_poller(open_source, every_s)
        return self._pollers[job.id].take()

    def _unreachable(self, state: StateView, version: Workload) -> list[str]:
        """Return the version's ready replicas from which no gateway gets a healthy answer."""
        lineage, now = scaling_of(version).lineage, self._clock.now()
        with self._lock:
            return [
                replica.attempt.id
                for replica in staying(state, version)
                if replica.attempt
                and replica.attempt.url
                and replica.ready_for(_REACHED_WITHIN_S, now)
                if self._gauges.healthy(lineage, replica.attempt.id, now) is False
            ]

    def _why_failing(self, state: StateView, head: Workload) -> str | None:
        """Return why an update to this version should be stopped, or None if it may go on."""
        now = self._clock.monotonic()
        if any(
            now - self._unreachable_since.get(attempt, now) >= _OUT_OF_REACH_S
            for attempt in self._unreachable(state, head)
        ):
            return "no gateway gets a healthy answer from its replica"
        lineage = scaling_of(head).lineage
        with self._lock:
            outcomes = [
                self._gauges.outcomes(lineage, replica.attempt.id)
                for replica in staying(state, head)
                if replica.attempt
            ]
        answered, failed = (sum(outcome[index] for outcome in outcomes) for index in (0, 1))
        if answered + failed >= _REQUESTS_TO_JUDGE and failed > answered:
            return f"it failed {failed} of its first {answered + failed} requests"
        return None

    def _drained(self, state: StateView) -> Iterator[str]:
        """Yield the retiring replicas that have finished their requests."""
        for version in state.workloads.long_running.values():
            for task, attempt in replicas_of(state, version):
                retiring = attempt and task.retired_at is not None and not attempt.stop_reason
                if (
                    attempt
                    and retiring
                    and self.is_drained(scaling_of(version).lineage, attempt.id)
                ):
                    yield attempt.id

    def _forget_the_rest(self, state: StateView, lineages: set[str], polled: set[str]) -> None:
        """Drop the pollers and readings of workloads and replicas that have ended."""
        for name in self._pollers.keys() - polled:
            self._pollers.pop(name).close()
        for lineage in self._looked_at.keys() - lineages:
            del self._looked_at[lineage]
            with self._lock:
                self._gauges.forget(lineage)
        own = {
            replica.id
            for version in state.workloads.long_running.values()
            for replica in scaling_of(version).own or ()
        }
        self._first_seen = {name: at for name, at in self._first_seen.items() if name in own}
        for attempt in self._readings.keys() - state.attempts.keys():
            del self._readings[attempt]


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
