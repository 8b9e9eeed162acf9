"""While paused after a restore, this module compares the records with the clouds and the store.

It changes nothing there but lease tags, without which the reaper would end nodes that keep their
work.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

from burstlane.clouds.cloud import Cloud, CloudError, Machine
from burstlane.control.act.cancellations import marked_cancellations
from burstlane.control.adapters import Adapters
from burstlane.control.calls import Call, Calls
from burstlane.control.clock import Clock
from burstlane.control.context import ServerContext
from burstlane.control.observe.sweep import INVISIBLE_S
from burstlane.control.reports import SupervisorReport
from burstlane.control.stores.server_store import store_of
from burstlane.db import queries
from burstlane.db.codec import decode, encode
from burstlane.db.database import DatabaseError
from burstlane.model.events import (
    STORE,
    AttemptsFound,
    Event,
    FoundAttempt,
    NodeGone,
    NodeLaunched,
    Reconciled,
    SpendFound,
)
from burstlane.policy.state import topics
from burstlane.policy.state.records import Node
from burstlane.policy.state.view import StateView
from burstlane.policy.transitions.recovery import sources
from burstlane.storage.store import Store
from burstlane.supervisor.attempt.results import RESULTS, Result, read_results

EVERY_S = 15
_NAMES_SHOWN = 10

# A comparison returns the events that it found, and its summary.
_Findings = tuple[list[Event], Reconciled]


class Reconciler:
    """The reconciler compares each source regularly, and again when the operator asks to resume."""

    def __init__(self, calls: Calls, context: ServerContext, clock: Clock) -> None:
        self._calls, self._context, self._clock = calls, context, clock
        self._asked: dict[str, tuple[float, str | None]] = {}

    def observe(self, state: StateView, adapters: Adapters) -> None:
        """Start a comparison with each cloud, and with the store, if one is due."""
        now, resume = self._clock.monotonic(), state.facts[topics.RECOVERY].get("resume")
        for source in sources(adapters.fleet.config):
            # The first comparison can't allow a resume: the leases it confirms need renewing first.
            request = (
                resume["request"]
                if resume and state.facts[topics.RECOVERY].get(f"source/{source}")
                else None
            )
            due, answered = self._asked.get(source, (now, None))
            key = ("reconcile", source)
            if (now >= due or request not in (None, answered)) and not self._calls.is_pending(key):
                self._asked[source] = now + EVERY_S, request
                self._calls.forget(key)
                look = partial(self._look, state, adapters, source, request)
                self._calls.once(key, source, look, retry=False)

    def _look(self, state: StateView, adapters: Adapters, source: str, request: str | None) -> Call:
        """Return the call that compares one source. A failure is reported in its summary."""
        taken_at: float = (state.facts[topics.RECOVERY].get("paused") or {})["taken_at"]
        compare: Callable[[Reconciled], _Findings]
        if source == STORE:
            order = {name: workload.sequence for name, workload in state.workloads.items()}
            store = store_of(adapters.fleet.config, self._context.home)
            compare = partial(self._compare_store, store, order, taken_at)
        else:
            nodes = [replace(node) for node in state.nodes.values() if node.offer.pool == source]
            compare = partial(self._compare_cloud, adapters.clouds[source], nodes, taken_at)

        def look() -> Sequence[Event]:
            blank = Reconciled(self._clock.now(), source, request)
            try:
                events, summary = compare(blank)
            except DatabaseError:
                raise
            except Exception as error:
                return [replace(blank, error=(str(error) or type(error).__name__)[:500])]
            return [*events, summary]

        return look

    def _compare_cloud(
        self, cloud: Cloud, nodes: list[Node], taken_at: float, blank: Reconciled
    ) -> _Findings:
        """Find the recorded nodes that have gone, and the machines rented since the backup."""
        machines, now = {machine.node: machine for machine in cloud.machines()}, self._clock.now()
        numbers = [int(n[1]) for name in machines if (n := re.search(r"-(\d+)-\w*$", name))]
        events: list[Event] = []
        running = []
        for node in nodes:
            machine = machines.pop(node.id, None)
            if machine is None:
                if now - node.rented_at > INVISIBLE_S:
                    events.append(NodeGone(min(now, node.lease_end), node.id, "lost"))
                continue
            if node.phase == "launching":
                events.append(NodeLaunched(machine.started_at, node.id, machine.id))
            if machine.ended_at is None:
                running.append(node.id)
                # The lease only moves forwards, since the tag may be newer than the backup.
                if machine.lease_end is not None and node.lease_end >= machine.lease_end + 1:
                    with suppress(CloudError):  # The next look tries again.
                        cloud.renew(machine.id, node.lease_end)
            else:
                events.append(NodeGone(machine.ended_at, node.id, machine.end_reason or "lost"))
        unrecorded = self._unrecorded(machines.values(), taken_at)
        for found in unrecorded:
            about = (
                blank.source,
                found.id,
                found.tags.get("team", "unknown"),
                found.price,
                found.started_at,
            )
            events.append(SpendFound(found.ended_at or now, *about))
        notes = _notes(
            ("Recorded nodes that still run, and keep their work", running),
            ("Rented after the backup and gone; now booked", _names(unrecorded, ended=True)),
            (
                "Rented after the backup and still running; booked so far, and deleted on resume",
                _names(unrecorded, ended=False),
            ),
        )
        highest = max(numbers, default=0)
        return events, replace(
            blank, notes=notes, running=tuple(running), highest_node_number=highest
        )

    def _unrecorded(self, machines: Collection[Machine], taken_at: float) -> list[Machine]:
        """Return the machines that ran after the backup was taken, and have no record."""
        recent = [
            machine
            for machine in machines
            if machine.ended_at is None or machine.ended_at > taken_at
        ]
        with self._context.database.reading() as connection:
            return [
                machine for machine in recent if queries.find_node(connection, machine.node) is None
            ]

    def _compare_store(
        self, store: Store, order: dict[str, int], taken_at: float, blank: Reconciled
    ) -> _Findings:
        """Find the results and cancellations that were stored since the backup."""
        written = [(entry.key.split("/")[1], entry.modified) for entry in store.list(RESULTS)]
        marks = marked_cancellations(store, self._clock.now())
        marks = [mark for mark in marks if mark.workload in order]
        # A trial has to be known as dropped before it ends, or its end would cancel the sweep.
        events: list[Event] = [mark for mark in marks if mark.task is not None]
        damaged = []
        # It goes stage by stage, since one can end only after those that it waits for.
        for workload in sorted({name for name, _ in written} & order.keys(), key=order.__getitem__):
            try:
                events += history_of(store, workload, self._clock.now())
            except (
                ValueError,
                KeyError,
                TypeError,
            ):  # A job can write to its own results.
                damaged.append(workload)
        # These follow the results, since what finished before its cancellation stays finished.
        events += [mark for mark in marks if mark.task is None]
        newest = [
            (event.task, event.attempts[-1]) for event in events if isinstance(event, AttemptsFound)
        ]
        unfinished = [
            f"{task}.{attempt.number}"
            for task, attempt in newest
            if not attempt.exits and attempt.started_at > taken_at
        ]
        recent = {name for name, at in written if at > taken_at and name not in order}
        with self._context.database.reading() as connection:
            lost = [
                name for name in sorted(recent) if not queries.workload_states(connection, [name])
            ]
        notes = _notes(
            (
                "Attempts begun after the backup and not ended; may start again on resume",
                unfinished,
            ),
            ("Workloads submitted after the backup; stopped on resume, so submit them again", lost),
            ("Workloads whose results can't be read; they may run again", damaged),
        )
        return events, replace(blank, notes=notes)


def history_of(store: Store, workload: str, now: float) -> list[Event]:
    """Return events for all the attempts of a workload whose results are in the store."""
    events: list[Event] = []
    by_task: defaultdict[str, list[FoundAttempt]] = defaultdict(list)
    for attempt, members in read_results(store, workload).items():
        task, _, number = attempt.rpartition(".")
        reports = {rank: _reports(result) for rank, result in sorted(members.items())}
        # These count only if the attempt is on our record.
        events += [
            report.event(attempt, rank, now)
            for rank, member_reports in reports.items()
            for report in member_reports
        ]
        by_task[task].append(_found(int(number), members, reports, now))
    for task, found in by_task.items():
        events.append(
            AttemptsFound(now, task, tuple(sorted(found, key=lambda attempt: attempt.number)))
        )
    return events


def _reports(result: Result) -> list[SupervisorReport]:
    return [SupervisorReport.model_validate(report) for report in result["reports"]]


def _found(
    number: int, members: dict[int, Result], reports: dict[int, list[SupervisorReport]], now: float
) -> FoundAttempt:
    """Describe an attempt from its members' results. It has ended only if they all have."""
    first = members[min(members)]
    exits = [
        report
        for member_reports in reports.values()
        for report in member_reports
        if report.kind == "exit"
    ]
    over = len(exits) == first["members"]
    found = FoundAttempt(
        number,
        first["pool"],
        first["market"],
        tuple(members[rank]["node"] for rank in sorted(members)),
        first["gpus"],
        min(now, *(report.at for member_reports in reports.values() for report in member_reports)),
        min(now, max(report.at for report in exits)) if over else None,
        tuple((report.code, report.stopped, report.error) for report in exits) if over else (),
    )
    return decode(FoundAttempt, encode(found))  # This checks the types of what was read.


def _names(machines: list[Machine], *, ended: bool) -> list[str]:
    return [machine.node for machine in machines if (machine.ended_at is not None) == ended]


def _notes(*lists: tuple[str, list[str]]) -> tuple[str, ...]:
    """Return a line for each list that is not empty, with its count and its first names."""
    return tuple(
        f"{what} ({len(names)}): {', '.join(islice(names, _NAMES_SHOWN))}"
        + (", ..." if len(names) > _NAMES_SHOWN else "")
        for what, names in lists
        if names
    )
