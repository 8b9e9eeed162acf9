"""This module surveys an engine, and compares it with the records as they stood when asked."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from burstlane.control.calls import Calls
from burstlane.control.clock import Clock
from burstlane.control.observe.adopted_logs import AdoptedLogs, LoggedRun
from burstlane.control.observe.endings import endings
from burstlane.control.observe.native_gpu_use import NativeGpuMeter
from burstlane.control.observe.native_jobs import NativeJobTracker
from burstlane.control.observe.native_records import KnownJobs, known_jobs
from burstlane.control.outboxes.collector import Outboxes
from burstlane.control.runs import run_of, run_of_ticket
from burstlane.control.shapes import usable
from burstlane.control.timers import Timers
from burstlane.engines.engine import Engine, JudgesJobs, Run
from burstlane.engines.output import KeepsOutput
from burstlane.model import events
from burstlane.model.config.pools import DEFAULT_JOIN_TIMEOUT_S, DEFAULT_START_WITHIN_S
from burstlane.model.events import Event
from burstlane.model.fleet import Fleet
from burstlane.model.native import HANDOVER_S
from burstlane.model.roles import ForbiddenError
from burstlane.model.survey import MemberState, RentedNode, Survey
from burstlane.model.units import format_duration
from burstlane.model.wire.nodes import StopReason
from burstlane.policy.state.view import StateView
from burstlane.storage.store import StorageError, Store

log = logging.getLogger(__name__)

_FORGOTTEN = MemberState("ended")
_UNSEEN = RentedNode(False, 0)
_UNREADABLE_S = 600


class WatchedRun(NamedTuple):
    """This is a run that the engine has been told of, with what the records say of it."""

    run: Run
    attempt: str
    pool: str
    nodes: tuple[str, ...] = ()
    running: bool = False
    exits: tuple[int, ...] = ()
    stop_reason: StopReason | None = None
    # For a ticket, this says why it waits.
    detail: str | None = None
    # This says why the engine has not taken it yet, while the call is being retried.
    start_error: str | None = None
    # These are its direct or managed nodes that the cloud has deleted.
    gone: tuple[str, ...] = ()
    pods: tuple[str, ...] = ()


class ExpectedRentedNode(NamedTuple):
    """This is what the records say of a rented node. It is `open` while it may take new work."""

    gpus: int
    joined: bool
    open: bool


@dataclass(frozen=True)
class EngineRecords:
    """This is a copy of what a survey needs from the state, for another thread to read."""

    fleet: Fleet
    live: list[Run]
    watched: list[WatchedRun]
    rented: dict[str, ExpectedRentedNode]
    jobs: KnownJobs


def engine_records(state: StateView, pool: str, calls: Calls) -> EngineRecords:
    """Copy the records of the runs and rented nodes that belong to one pool's engine.

    A run is watched only once the engine has answered for it, or its absence would count as its
    end.
    """

    def watch(watched_run: WatchedRun, *, begun: bool = False) -> None:
        start, stop = ("start", watched_run.run.key), ("stop", watched_run.run.key)
        if begun or calls.is_answered(start) or calls.is_answered(stop):
            watched.append(watched_run)
        elif pool in state.rules.shared_pools and (error := calls.error_of(start)):
            watched.append(watched_run._replace(start_error=error))

    engine_pool, live, watched = state.fleet.config.engine_pool, [], list[WatchedRun]()
    for attempt in state.attempts.values():
        if attempt.phase == "waiting" or engine_pool(attempt.pool) != pool:
            continue
        live.append(run := run_of(attempt, state.workloads[attempt.workload].job))
        nodes, running = tuple(slot.node for slot in attempt.slots), attempt.running_at is not None
        about = WatchedRun(
            run, attempt.id, attempt.pool, nodes, running, tuple(attempt.exits), attempt.stop_reason
        )
        about = about._replace(pods=attempt.pods)
        if state.fleet.config.pools[pool].linked:
            # Its engine can't tell a machine that is gone from one that is silent.
            about = about._replace(gone=tuple(name for name in nodes if name not in state.nodes))
        watch(about, begun=attempt.ticket is not None or bool(about.gone))
    for ticket in state.tickets.values():
        if ticket.request.pool == pool:
            live.append(run := run_of_ticket(ticket))
            if not ticket.withdrawing:
                watch(WatchedRun(run, ticket.attempt, pool, detail=ticket.detail))
    rented = {
        node.id: ExpectedRentedNode(node.offer.shape.gpus, node.joined, not node.closed)
        for node in state.nodes.values()
        if engine_pool(node.offer.pool) == pool and node.phase != "releasing"
    }
    return EngineRecords(state.fleet, live, watched, rented, known_jobs(state, pool))


class Surveyor:
    """A surveyor follows one engine, and remembers for how long each problem has lasted."""

    def __init__(
        self,
        pool: str,
        clock: Clock,
        read_secret: Callable[[str], str],
        outboxes: Outboxes | None = None,
    ) -> None:
        self._pool, self._clock, self._outboxes = pool, clock, outboxes
        self._timers, self._logs = Timers(), AdoptedLogs()
        self._jobs = NativeJobTracker(pool, self._timers)
        self._gpu_meter = NativeGpuMeter(pool, read_secret)
        # This says what is wrong with each rented node that has shown up but is not yet ready.
        self.defects: dict[str, str] = {}

    def look(self, engine: Engine, store: Store, records: EngineRecords) -> Sequence[Event]:
        """Survey the engine, tidy it, and return an event for each difference from the records."""
        name, config = self._pool, records.fleet.config
        shared = config.pools[name].shared
        try:
            survey = engine.survey([watched.run for watched in records.watched])
        except Exception as error:
            self._timers.blind()
            if not shared:
                raise
            words = (str(error).strip() or repr(error))[:500]
            known = records.fleet.away.get(name) == words
            return [] if known else [events.SurveyFailed(self._clock.now(), name, words)]
        now = self._clock.now()
        self._timers.tick(self._clock.monotonic())
        news: list[Event] = []
        fleet = records.fleet
        if shared:
            nodes = usable(survey.nodes, config.owned_pool(name))
            if name in records.fleet.away or nodes != records.fleet.owned.get(name):
                news.append(events.Surveyed(now, name, nodes))
            fleet = replace(fleet, owned=fleet.owned | {name: nodes})
            news += self._rented_node_events(survey, records, now)
        for watched in records.watched:
            absent = (
                MemberState("queued", detail=watched.start_error)
                if watched.start_error
                else _FORGOTTEN
            )
            members = survey.runs.get(watched.run.key) or (absent,) * watched.run.size
            members = tuple(
                replace(member, state="ended") if member.node in watched.gone else member
                for member in members
            )
            if shared:
                news += self._run_events(engine, watched, members, survey, records, now)
            news += _pod_events(watched, members, now)
            news += self._endings(watched, members, store, now)
        if isinstance(engine, KeepsOutput):
            self._logs.copy(engine, store, _logged_runs(records.watched, survey))
        if shared:
            news += self._jobs.compare(engine, survey, fleet, records.jobs, records.live, now)
            news += self._gpu_meter.take(config, survey.jobs, now)
        if config.enforces_any or records.live or not shared:
            self._clear_up(engine, survey, records)
        return news

    def _endings(
        self, watched: WatchedRun, members: Sequence[MemberState], store: Store, now: float
    ) -> Sequence[Event]:
        """Return the events for a run's ended members, once their outboxes are taken in."""
        own_store = None if watched.run.adopted else store
        ended = [rank for rank, member in enumerate(members) if member.state == "ended"]
        unheard = [rank for rank in ended if own_store and rank not in watched.exits]
        try:
            about = (watched.pool, watched.attempt, watched.run.key, unheard)
            if self._outboxes and not self._outboxes.collect(*about):
                return []
            return endings(
                own_store, watched.attempt, members, watched.exits, watched.stop_reason, now
            )
        except ForbiddenError:
            # What it stored last can't be kept, so whatever its exit code, it has not finished.
            return [
                events.MemberExited(now, watched.attempt, rank, None, "residency")
                for rank in unheard
            ]
        except StorageError as error:
            # It may have finished, so it is neither restarted nor allowed to hold up the others.
            if not self._timers.overdue(("unreadable", watched.run.key), _UNREADABLE_S):
                return []
            words = f"its result can't be read: {error}"[:2000]
            return [events.MemberExited(now, watched.attempt, rank, error=words) for rank in ended]

    def _rented_node_events(
        self, survey: Survey, records: EngineRecords, now: float
    ) -> Iterator[Event]:
        """Yield an event for each rented node that has joined, or has been unwell for too long."""
        defects, pool = {}, records.fleet.config.pools[self._pool]
        limit_s = pool.start_within if pool.owned else DEFAULT_START_WITHIN_S
        for name, expected in records.rented.items():
            seen = survey.rented.get(name, _UNSEEN)
            if seen.ready and seen.gpus >= expected.gpus:
                if not expected.joined:
                    yield events.NodeJoined(now, name)
            elif (
                expected.joined
                and expected.open
                and self._timers.overdue(("unwell", name), limit_s)
            ):
                yield events.NodeFailed(now, name)
            elif name in survey.rented:
                lacks = f"It showed {seen.gpus} of its {expected.gpus} GPUs."
                defects[name] = lacks if seen.gpus < expected.gpus else "It never became ready."
        self.defects = defects

    def _run_events(
        self,
        engine: Engine,
        watched: WatchedRun,
        members: Sequence[MemberState],
        survey: Survey,
        records: EngineRecords,
        now: float,
    ) -> Iterator[Event]:
        """Yield the news of a run on a cluster: where it was placed, or why it still waits."""
        queued = [member for member in members if member.state == "queued"]
        nodes = tuple(member.node or "" for member in members)
        if not queued:
            now = min(members[0].started_at or now, now)
            # Once its supervisors have met, their word on who has which rank stands.
            if (
                all(nodes)
                and nodes != watched.nodes
                and not (watched.running and all(watched.nodes))
            ):
                yield events.AttemptPlaced(now, watched.attempt, nodes)
            if watched.run.adopted and not watched.running and all(nodes):
                yield events.MemberStarted(now, watched.attempt)
        elif watched.detail is not None:
            if (detail := queued[0].detail[:300]) != watched.detail:
                yield events.TicketWaits(
                    now, watched.attempt.rpartition(".")[0], watched.run.key, detail
                )
        elif any(node not in records.rented for node in watched.run.nodes):
            # The cluster would wait for ever for a node that is gone.
            for rank in range(watched.run.size):
                yield events.MemberExited(
                    now, watched.attempt, rank, stopped=watched.stop_reason or "lost"
                )
        elif (
            watched.run.nodes and not watched.stop_reason and _are_ready(watched.run.nodes, survey)
        ):
            # Its nodes are being paid for, so this wait has to end.
            pool = records.fleet.config.pools[watched.pool]
            limit_s = DEFAULT_JOIN_TIMEOUT_S if pool.owned else pool.join_timeout
            limit_s = min(limit_s, HANDOVER_S) if watched.run.adopted else limit_s
            is_overdue = self._timers.overdue(("queued", watched.run.key), limit_s)
            if is_overdue and _gives_up(engine, watched.run):
                waited = format_duration(limit_s)
                error = f"the cluster left it queued beside its rented nodes for {waited}"
                error += f": {queued[0].detail[:300]}" if queued[0].detail else ""
                for rank in range(watched.run.size):
                    yield events.MemberExited(now, watched.attempt, rank, error=error)

    def _clear_up(self, engine: Engine, survey: Survey, records: EngineRecords) -> None:
        """Remove the nodes, adopted jobs and runs that the records don't want.

        A failure here loses nothing that was seen, and the next survey tries again.
        """
        try:
            for node in survey.rented.keys() - records.rented.keys():
                # It stays at first sight, since a leader deposed meanwhile would not know of it.
                if self._timers.overdue(("stray", node), 0.001):
                    engine.remove(node)
            engine.tidy(records.live)
            self._jobs.carry_out(engine)
        except Exception as error:
            log.warning("Pool %s could not be tidied: %r", self._pool, error)


def _gives_up(engine: Engine, run: Run) -> bool:
    """Take an overdue native job off its rented nodes, and return whether it had yet to start.

    If it could still start once its attempt had ended, its nodes would be returned from under it.
    """
    return engine.withdraw(run) if run.adopted and isinstance(engine, JudgesJobs) else True


def _pod_events(watched: WatchedRun, members: Sequence[MemberState], now: float) -> list[Event]:
    """Return the news of which pods a run has, once they all have nodes."""
    pods = tuple(dict.fromkeys(member.pod for member in members if member.pod))
    is_news = not set(pods) <= set(watched.pods) and all(one.state != "queued" for one in members)
    return [events.PodsSeen(now, watched.attempt, pods)] if is_news else []


def _logged_runs(runs: Sequence[WatchedRun], survey: Survey) -> list[LoggedRun]:
    """Return the adopted runs that have begun."""
    return [
        LoggedRun(watched.run, watched.attempt, "ended" in states)
        for watched in runs
        if watched.run.adopted
        if (states := {member.state for member in survey.runs.get(watched.run.key, ())})
        if "queued" not in states
    ]


def _are_ready(nodes: Sequence[str], survey: Survey) -> bool:
    """Return whether all these rented nodes are ready.

    If one is not, the wait is its fault and not the run's, and `NodeFailed` ends it.
    """
    return all(survey.rented.get(node, _UNSEEN).ready for node in nodes)
