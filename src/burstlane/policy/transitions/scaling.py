"""Scales services and workers on what the loop has observed of their load or their queue.

These observations never lie in the inbox: one that is lost in a crash is simply taken again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from burstlane.model import events
from burstlane.model.workload.queue_address import QueueReading
from burstlane.model.workload.serving import ScalingRules
from burstlane.policy.eligibility.traits import traits_of
from burstlane.policy.scaling.scaler import explain, scale
from burstlane.policy.scaling.terms import Rules, Signals
from burstlane.policy.scaling.workers import WorkerSignals, scale_workers
from burstlane.policy.state import topics
from burstlane.policy.state.records import Workload
from burstlane.policy.state.replica_records import OwnReplica
from burstlane.policy.state.replicas import (
    STABLE_AFTER_S,
    families,
    family_of,
    head_count,
    in_force,
    replicas_of,
    scaling_of,
    staying,
)
from burstlane.policy.state.state import State
from burstlane.policy.transitions import link_holds, readings, replicas, usage
from burstlane.policy.transitions.recovery import is_paused
from burstlane.policy.transitions.replicas import set_alert
from burstlane.policy.transitions.scheduled_spikes import lead_s, spikes_of, start_up_s
from burstlane.policy.transitions.updates import settle, share_load
from burstlane.policy.transitions.warm_replicas import without_warm
from burstlane.policy.transitions.workloads import refresh

# A replica that has been ready for this long has sent its first readings.
_REPORTS_WITHIN_S = 30


@dataclass(frozen=True, slots=True)
class LoadSeen:
    """The loop has read the load on a service."""

    at: float
    workload: str
    signals: Signals


@dataclass(frozen=True, slots=True)
class QueueSeen:
    """The loop has read a worker's queue, or has failed to."""

    at: float
    workload: str
    reading: QueueReading | None
    error: str | None = None
    cpu: float | None = None
    memory: float | None = None


@dataclass(frozen=True, slots=True)
class OwnReplicasSeen:
    """The loop has looked at the replicas that a team runs itself."""

    at: float
    workload: str
    own: tuple[OwnReplica, ...]
    error: str | None = None


@dataclass(frozen=True, slots=True)
class UpdateFailing:
    """The new version passes its health check, but fails its requests."""

    at: float
    workload: str
    cause: str


@dataclass(frozen=True, slots=True)
class Tick:
    """Time has passed, so drains, back-offs and updates may have to move on."""

    at: float
    drained: frozenset[str] = frozenset()
    # A drain's limit counts only the time in which gateways could hear of it.
    watched_since: float = 0
    # Every gateway doubts the health of these replicas.
    unreachable: frozenset[str] = frozenset()


Observation = LoadSeen | QueueSeen | OwnReplicasSeen | UpdateFailing | Tick


def _load_seen(state: State, event: LoadSeen) -> None:
    """Ask the scaler how many replicas the service needs, and act on its answer."""
    head, signals, at = state.workloads.long_running[event.workload], event.signals, event.at
    scaling, spec = state.workloads.edit_scaling(head), head.job.spec
    given = spec.scaling or ScalingRules()
    rules = Rules(
        min=spec.least_replicas,
        max=spec.most_replicas,
        start_s=start_up_s(state, head),
        concurrency=spec.concurrency,
        p95_s=spec.slo.p95 if spec.slo else None,
        preset=given.preset,
        queue=given.queue,
        gpu_util=given.gpu_util,
        cooldown_s=given.cooldown,
        events=spikes_of(head, at),
    )
    if scaling.memory.at is None:  # The scaler starts from what runs, as if load had asked for it.
        signals = without_warm(state, head, signals)
    advice = scale(rules, scaling.memory, signals, at)
    scaling.memory, scaling.fill = advice.memory, advice.slots
    slots = advice.slots or spec.concurrency
    scaling.readings = readings.of_service(rules, signals, advice.memory, slots)
    if signals.arrival_rps or signals.queue or signals.in_flight:
        scaling.busy_at = at
    _alert_if_lost(state, head, advice.missing, at)
    _alert_if_short(state, head, advice.short, at)
    if rules.p95_s and signals.ready and (signals.p95_s or 0) > rules.p95_s:
        link_holds.hold_back_batch(state, head, at)
    _scaled(state, head, advice.replicas, explain(rules, signals, advice), at)


def _queue_seen(state: State, event: QueueSeen) -> None:
    """Work out how many workers the queue and the schedule need, and act on that."""
    head, at = state.workloads.long_running[event.workload], event.at
    scaling, spec = state.workloads.edit_scaling(head), head.job.spec
    assert spec.queue
    ready, start_s = head_count(state, family_of(state, head))[0], start_up_s(state, head)
    done = (scaling.tasks_done, scaling.task_seconds)
    use = (event.cpu, event.memory)
    signals = WorkerSignals(event.reading, scaling.wanted, ready, start_s, *done, *use)
    # Workers wait for home like any batch work, so that comes before their start-up.
    ahead_s = (
        lead_s(state, head)
        + state.rules.eligibility(state.workloads.scheduling_classes[head.job.id]).lane.max_wait
    )
    events = spikes_of(head, at)
    booked = max((spike.replicas for spike in events if spike.start - at <= ahead_s), default=0)
    low = max(spec.least_replicas, booked)
    count, reason, scaling.worker_memory = scale_workers(
        spec.queue, scaling.worker_memory, signals, low, spec.most_replicas, at
    )
    scaling.readings = readings.of_worker(spec.queue, signals, scaling.worker_memory)
    if booked and count == booked:
        reason += f"; its schedule asks for {booked}"
    blind = (
        event.error and f"Its queue can't be read, so the workers stay as they are: {event.error}"
    )
    set_alert(state, head, "signal", blind, at)
    due = max((spike.replicas for spike in events if spike.start <= at), default=0)
    _alert_if_short(state, head, max(due - ready, 0), at)
    _scaled(state, head, count, f"{count} wanted: {reason}.", at)


def _alert_if_lost(state: State, head: Workload, missing: tuple[str, ...], at: float) -> None:
    """Alert on missing signals, but not on those that replicas have had no time to send."""
    if not any(replica.ready_for(_REPORTS_WITHIN_S, at) for replica in staying(state, head)):
        has_own = bool(scaling_of(head).own)
        missing = tuple(name for name in missing if name == "gateway" or has_own)
    message = f"Not known now: {', '.join(missing)}. That is not taken as zero load."
    set_alert(state, head, "signal", message if missing else None, at)


def _alert_if_short(state: State, head: Workload, short: int, at: float) -> None:
    message = f"A scheduled event lacks {short} of its replicas. `why` says what holds them up."
    set_alert(state, head, "schedule", message if short else None, at)


def _scaled(state: State, head: Workload, count: int, reason: str, at: float) -> None:
    """Give every version of the family the new count, and add or retire replicas to reach it."""
    job, family = head.job, family_of(state, head)
    scaling = state.workloads.edit_scaling(head)
    if count != scaling.wanted:
        message = f"{job.name} goes from {scaling.wanted} to {count}. {reason}"
        details = {"from": scaling.wanted, "to": count}
        state.log.audit(at, "scale", message, team=job.team, workload=job.id, details=details)
        scaling.scaled_at = at
    if olds := [version.job.id for version in in_force(family) if version is not head]:
        reason += f" Version {job.id} is taking over from {', '.join(olds)}."
    scaling.wanted, scaling.reason = count, reason
    # Any version may be left to rule, if an update is stopped.
    for version in family:
        share_load(state, head, version)
    settle(state, family, at)


def _own_replicas_seen(state: State, event: OwnReplicasSeen) -> None:
    head = state.workloads.long_running[event.workload]
    state.workloads.edit_scaling(head).own = event.own
    problem = event.error and f"Its Deployment can't be read: {event.error}"
    if down := [replica.url for replica in event.own if replica.healthy is False]:
        problem = problem or f"Its own replica {down[0]} fails its health check."
    set_alert(state, head, "baseline", problem, event.at)
    refresh(state, head)


def _update_failing(state: State, event: UpdateFailing) -> None:
    version = state.workloads.long_running[event.workload]
    if replicas.is_an_update(state, version):
        replicas.stop_update(state, version, event.cause, event.at)


def _tick(state: State, event: Tick) -> None:
    for family in families(state).values():
        for version in family:
            if version.cancelling:  # A restore may find that it was.
                replicas.wind_up(state, version, "cancelled", None, event.at)
            _review(state, version, event)
        if not is_paused(state):
            settle(state, family, event.at)
    link_holds.review_holds(state, event.at)


def _review(state: State, version: Workload, event: Tick) -> None:
    """Stop the version's drained replicas, and raise or clear the alerts about the others."""
    scaling, spec, now = scaling_of(version), version.job.spec, event.at
    limit_s = min(spec.drain, spec.grace) if version.cancelling else spec.drain
    lost = [
        replica.attempt.url
        for replica in staying(state, version)
        if replica.attempt and replica.attempt.id in event.unreachable
    ]
    problem = f"No gateway gets a healthy answer from {lost[0]}. See their logs." if lost else None
    set_alert(state, version, replicas.UNREACHABLE, problem, now)
    for replica in replicas_of(state, version):
        attempt, retired_at = replica.attempt, replica.task.retired_at
        if attempt and retired_at is not None:
            overdue = now - max(retired_at, event.watched_since) >= limit_s
            if overdue or attempt.id in event.drained:
                replicas.stop(state, attempt, now)
        elif attempt and replica.ready_for(STABLE_AFTER_S, now):
            if not scaling.proven:
                state.workloads.edit_scaling(version).proven = True
            if (attempt.started_at or 0) >= scaling.failed_at:
                set_alert(state, version, "replica", None, now)


def _measured(state: State, event: events.MemberMeasured) -> None:
    """Record a member's report of its GPU use and, for a worker, of the items that it has done."""
    attempt = state.attempts.get(event.attempt)
    if attempt is None or attempt.phase == "waiting":
        return
    usage.add_to_history(state, attempt, event)
    if event.seconds and attempt.gpus:
        usage.measured(state, attempt.id, event.rank, event.at, event.seconds, event.gpu, event.cpu)
    workload = state.workloads[attempt.workload]
    if not traits_of(workload.job.spec).consumes_queue or event.rank:
        return
    if attempt.busy != event.busy:
        state.attempts.edit(attempt).busy = event.busy
    if event.tasks <= attempt.tasks_done:
        return
    tasks, seconds = event.tasks - attempt.tasks_done, event.task_seconds - attempt.task_seconds
    editor = state.attempts.edit(attempt)
    editor.tasks_done, editor.task_seconds = event.tasks, event.task_seconds
    state.workloads.edit_scaling(workload).proven = True
    for version in family_of(state, workload):
        scaling = state.workloads.edit_scaling(version)
        scaling.tasks_done += tasks
        scaling.task_seconds += max(seconds, 0)
    usage.served(state, attempt.workload, attempt.pool, event.at, tasks=tasks)


def _served(state: State, event: events.RequestsServed) -> None:
    """Record a gateway's batch of usage, unless it has been recorded already."""
    if state.facts[topics.USAGE_KEYS].get(event.key):
        return
    state.facts[topics.USAGE_KEYS].set(event.key, True)
    for line in event.lines:
        where, counts = (line.workload, line.pool, event.at), (line.requests, line.tokens)
        usage.served(state, *where, *counts, key=line.key, busy_s=line.busy_s)


HANDLERS: dict[type, Callable[[State, Any], None]] = {
    LoadSeen: _load_seen,
    QueueSeen: _queue_seen,
    OwnReplicasSeen: _own_replicas_seen,
    UpdateFailing: _update_failing,
    Tick: _tick,
    events.ReplicaReady: replicas.became_ready,
    events.ReplicaLeaving: replicas.began_to_leave,
    events.MemberMeasured: _measured,
    events.RequestsServed: _served,
    events.GatewayHeard: lambda state, event: None,  # It is for the loop's gauges.
}
