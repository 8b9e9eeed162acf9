"""One look at an engine, compared with the records as they stood when it was asked for."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from burstlane.control.calls import Calls
from burstlane.control.clock import Clock
from burstlane.control.observe.endings import endings
from burstlane.control.observe.native_jobs import KnownJobs, NativeJobTracker, known_jobs
from burstlane.control.outboxes.collector import Outboxes
from burstlane.control.runs import run_of, run_of_ticket
from burstlane.control.shapes import usable
from burstlane.control.timers import Timers
from burstlane.engines.engine import Engine, Run
from burstlane.model import events
from burstlane.model.events import Event
from burstlane.model.fleet import Fleet
from burstlane.model.roles import ForbiddenError
from burstlane.model.survey import MemberState, RentedNode, Survey
from burstlane.model.units import format_duration
from burstlane.model.wire.nodes import StopReason
from burstlane.policy.transitions.apply import State
from burstlane.storage.store import StorageError, Store

log = logging.getLogger(__name__)

_FORGOTTEN = MemberState("ended")
_UNSEEN = RentedNode(False, 0)
_UNREADABLE_S = 600


class WatchedRun(NamedTuple):
    """A run that the engine has been told of."""

    run: Run
    attempt: str
    pool: str
    nodes: tuple[str, ...] = ()
    running: bool = False
    exits: tuple[int, ...] = ()
    stop_reason: StopReason | None = None
    # For a ticket, why it waits.
    detail: str | None = None
    # Why the engine has not taken it yet. The call is being retried.
    start_error: str | None = None
    # Those of its direct nodes that the cloud has deleted.
    gone: tuple[str, ...] = ()


class ExpectedRentedNode(NamedTuple):
    gpus: int
    joined: bool
    open: bool


@dataclass(frozen=True)
class EngineRecords:
    """A copy of what a look needs from the state, for another thread."""

    fleet: Fleet
    live: list[Run]
    watched: list[WatchedRun]
    rented: dict[str, ExpectedRentedNode]
    jobs: KnownJobs


def engine_records(state: State, pool: str, calls: Calls) -> EngineRecords:
    def watch(it: WatchedRun, *, begun: bool = False) -> None:
        start, stop = ("start", it.run.key), ("stop", it.run.key)
        if begun or calls.is_answered(start) or calls.is_answered(stop):
            watched.append(it)
        elif pool in state.shared and (error := calls.error_of(start)):
            watched.append(it._replace(start_error=error))

    engine_pool, live, watched = state.fleet.config.engine_pool, [], list[WatchedRun]()
    for it in state.attempts.values():
        if it.phase == "waiting" or engine_pool(it.pool) != pool:
            continue
        live.append(run := run_of(it, state.workloads[it.workload].job))
        nodes, running = tuple(slot.node for slot in it.slots), it.running_at is not None
        about = WatchedRun(run, it.id, it.pool, nodes, running, tuple(it.exits), it.stop_reason)
        if state.fleet.config.pools[pool].direct:
            # Its engine can't tell a machine that is gone from one that is silent.
            about = about._replace(gone=tuple(name for name in nodes if name not in state.nodes))
        watch(about, begun=it.ticket is not None or bool(about.gone))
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
    def __init__(self, pool: str, clock: Clock, outboxes: Outboxes | None = None) -> None:
        self._pool, self._clock, self._outboxes = pool, clock, outboxes
        self._timers = Timers()
        self._jobs = NativeJobTracker(pool, self._timers)
        # What is wrong with each rented node that has shown up and not yet passed its check.
        self.defects: dict[str, str] = {}

    def look(self, engine: Engine, store: Store, brief: EngineRecords) -> Sequence[Event]:
        name, config = self._pool, brief.fleet.config
        shared = config.pools[name].shared
        try:
            survey = engine.survey([it.run for it in brief.watched])
        except Exception as error:
            self._timers.blind()
            if not shared:
                raise
            words = (str(error).strip() or repr(error))[:500]
            known = brief.fleet.away.get(name) == words
            return [] if known else [events.SurveyFailed(self._clock.now(), name, words)]
        now = self._clock.now()
        self._timers.tick(self._clock.monotonic())
        news: list[Event] = []
        fleet = brief.fleet
        if shared:
            nodes = usable(survey.nodes, config.pools[name])
            if name in brief.fleet.away or nodes != brief.fleet.owned.get(name):
                news.append(events.Surveyed(now, name, nodes))
            fleet = replace(fleet, owned=fleet.owned | {name: nodes})
            news += self._of_rented_nodes(survey, brief, now)
        for it in brief.watched:
            absent = MemberState("queued", detail=it.start_error) if it.start_error else _FORGOTTEN
            members = survey.runs.get(it.run.key) or (absent,) * it.run.size
            members = tuple(
                replace(member, state="ended") if member.node in it.gone else member
                for member in members
            )
            news += self._of_run(it, members, survey, brief, now) if shared else ()
            news += self._endings(it, members, store, now)
        if shared:
            news += self._jobs.compare(survey, fleet, brief.jobs, brief.live, now)
        if config.enforces_any or brief.live or not shared:
            self._clear_up(engine, survey, brief)
        return news

    def _endings(
        self, it: WatchedRun, members: Sequence[MemberState], store: Store, now: float
    ) -> Sequence[Event]:
        own_store = None if it.run.adopted else store
        ended = [rank for rank, member in enumerate(members) if member.state == "ended"]
        unheard = [rank for rank in ended if own_store and rank not in it.exits]
        try:
            about = (it.pool, it.attempt, it.run.key, unheard)
            if self._outboxes and not self._outboxes.collect(*about):
                return []
            return endings(own_store, it.attempt, members, it.exits, it.stop_reason, now)
        except ForbiddenError:
            # What it stored last can't be kept, so whatever its exit code, it has not finished.
            return [
                events.MemberExited(now, it.attempt, rank, None, "residency") for rank in unheard
            ]
        except StorageError as error:
            # It may have finished, so it is neither restarted nor allowed to hold up the others.
            if not self._timers.overdue(("unreadable", it.run.key), _UNREADABLE_S):
                return []
            words = f"its result can't be read: {error}"[:2000]
            return [events.MemberExited(now, it.attempt, rank, error=words) for rank in ended]

    def _of_rented_nodes(self, survey: Survey, brief: EngineRecords, now: float) -> Iterator[Event]:
        defects, limit_s = {}, brief.fleet.config.pools[self._pool].start_within
        for name, it in brief.rented.items():
            seen = survey.rented.get(name, _UNSEEN)
            if seen.ready and seen.gpus >= it.gpus:
                if not it.joined:
                    yield events.NodeJoined(now, name)
            elif it.joined and it.open and self._timers.overdue(("unwell", name), limit_s):
                yield events.NodeFailed(now, name)
            elif name in survey.rented:
                lacks = f"It showed {seen.gpus} of its {it.gpus} GPUs."
                defects[name] = lacks if seen.gpus < it.gpus else "It never became ready."
        self.defects = defects

    def _of_run(
        self,
        it: WatchedRun,
        members: Sequence[MemberState],
        survey: Survey,
        brief: EngineRecords,
        now: float,
    ) -> Iterator[Event]:
        queued = [member for member in members if member.state == "queued"]
        nodes = tuple(member.node or "" for member in members)
        if not queued:
            # Once its supervisors have met, their word on who has which rank stands.
            if all(nodes) and nodes != it.nodes and not (it.running and all(it.nodes)):
                yield events.AttemptPlaced(now, it.attempt, nodes)
            if it.run.adopted and not it.running and all(nodes):
                yield events.MemberStarted(now, it.attempt)
        elif it.detail is not None:
            if (detail := queued[0].detail[:300]) != it.detail:
                yield events.TicketWaits(now, it.attempt.rpartition(".")[0], it.run.key, detail)
        elif any(node not in brief.rented for node in it.run.nodes):
            # The cluster would wait for ever for a node that is gone.
            for rank in range(it.run.size):
                yield events.MemberExited(now, it.attempt, rank, stopped=it.stop_reason or "lost")
        elif it.run.nodes and not it.stop_reason and _are_ready(it.run.nodes, survey):
            # Its nodes are being paid for, so this wait has to end.
            limit_s = brief.fleet.config.pools[it.pool].join_timeout
            if self._timers.overdue(("queued", it.run.key), limit_s):
                waited = format_duration(limit_s)
                error = f"the cluster left it queued beside its rented nodes for {waited}"
                error += f": {queued[0].detail[:300]}" if queued[0].detail else ""
                for rank in range(it.run.size):
                    yield events.MemberExited(now, it.attempt, rank, error=error)

    def _clear_up(self, engine: Engine, survey: Survey, brief: EngineRecords) -> None:
        """A failure here loses nothing that was seen, and the next look tries again."""
        try:
            for node in survey.rented.keys() - brief.rented.keys():
                # Not at first sight: a leader that was deposed meanwhile would not know of it.
                if self._timers.overdue(("stray", node), 0.001):
                    engine.remove(node)
            for run in self._jobs.unwanted:
                engine.stop(run, "cancelled", 0)
            engine.tidy(brief.live)
        except Exception as error:
            log.warning("Pool %s could not be tidied: %r", self._pool, error)


def _are_ready(nodes: Sequence[str], survey: Survey) -> bool:
    """If one is not, the wait is its fault and not the run's, and `NodeFailed` ends it."""
    return all(survey.rented.get(node, _UNSEEN).ready for node in nodes)
