"""While paused after a restore: comparing the records with the clouds and the store.

It changes nothing there but lease tags, or the reaper would end nodes that keep their work.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

from burstlane.clouds.cloud import Cloud, CloudError, Machine
from burstlane.control.act.cancellations import cancelled_workloads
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
    CancelRequested,
    Event,
    FoundAttempt,
    NodeGone,
    NodeLaunched,
    Reconciled,
    SpendFound,
)
from burstlane.policy.state.records import Node
from burstlane.policy.transitions.apply import State
from burstlane.policy.transitions.recovery import sources
from burstlane.storage.store import Store
from burstlane.supervisor.attempt.results import RESULTS, Result, read_results

EVERY_S = 15
_NAMES_SHOWN = 10

# What a look found, and its summary.
_Findings = tuple[list[Event], Reconciled]


class Reconciler:
    def __init__(self, calls: Calls, context: ServerContext, clock: Clock) -> None:
        self._calls, self._context, self._clock = calls, context, clock
        self._asked: dict[str, tuple[float, str | None]] = {}

    def observe(self, state: State, adapters: Adapters) -> None:
        now, wish = self._clock.monotonic(), state.recovery.get("resume")
        for source in sources(adapters.fleet.config):
            # Not on the first look, after which the leases that it confirms have to be renewed.
            request = wish["request"] if wish and state.recovery.get(f"source/{source}") else None
            due, answered = self._asked.get(source, (now, None))
            key = ("reconcile", source)
            if (now >= due or request not in (None, answered)) and not self._calls.is_pending(key):
                self._asked[source] = now + EVERY_S, request
                self._calls.forget(key)
                look = partial(self._look, state, adapters, source, request)
                self._calls.once(key, source, look, retry=False)

    def _look(self, state: State, adapters: Adapters, source: str, request: str | None) -> Call:
        taken_at: float = (state.recovery.get("paused") or {})["taken_at"]
        compare: Callable[[Reconciled], _Findings]
        if source == STORE:
            order = {name: it.sequence for name, it in state.workloads.items()}
            store = store_of(adapters.fleet.config, self._context.home)
            compare = partial(self._compare_store, store, order, taken_at)
        else:
            nodes = [replace(it) for it in state.nodes.values() if it.offer.pool == source]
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
        machines, now = {it.node: it for it in cloud.machines()}, self._clock.now()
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
                # Only forwards: the tag may be newer than the backup.
                if machine.lease_end is not None and node.lease_end >= machine.lease_end + 1:
                    with suppress(CloudError):  # The next look tries again.
                        cloud.renew(machine.id, node.lease_end)
            else:
                events.append(NodeGone(machine.ended_at, node.id, machine.end_reason or "lost"))
        strangers = self._unrecorded(machines.values(), taken_at)
        for it in strangers:
            about = (blank.source, it.id, it.tags.get("team", "unknown"), it.price, it.started_at)
            events.append(SpendFound(it.ended_at or now, *about))
        notes = _notes(
            ("Recorded nodes that still run, and keep their work", running),
            ("Rented after the backup and gone; now booked", _names(strangers, ended=True)),
            (
                "Rented after the backup and still running; booked so far, and deleted on resume",
                _names(strangers, ended=False),
            ),
        )
        highest = max(numbers, default=0)
        return events, replace(
            blank, notes=notes, running=tuple(running), highest_node_number=highest
        )

    def _unrecorded(self, machines: Collection[Machine], taken_at: float) -> list[Machine]:
        recent = [it for it in machines if it.ended_at is None or it.ended_at > taken_at]
        with self._context.database.reading() as connection:
            return [it for it in recent if queries.find_node(connection, it.node) is None]

    def _compare_store(
        self, store: Store, order: dict[str, int], taken_at: float, blank: Reconciled
    ) -> _Findings:
        written = [(it.key.split("/")[1], it.modified) for it in store.list(RESULTS)]
        events: list[Event] = []
        damaged = []
        # Stage by stage, since one can end only after those that it waits for.
        for workload in sorted({name for name, _ in written} & order.keys(), key=order.__getitem__):
            try:
                events += history_of(store, workload, self._clock.now())
            except (ValueError, KeyError, TypeError):  # A job can write to its own results.
                damaged.append(workload)
        # After the results, since what had finished before its cancellation stays finished.
        cancelled = sorted(cancelled_workloads(store) & order.keys())
        events += [CancelRequested(self._clock.now(), name, "restore") for name in cancelled]
        newest = [(it.task, it.attempts[-1]) for it in events if isinstance(it, AttemptsFound)]
        unfinished = [
            f"{task}.{it.number}"
            for task, it in newest
            if not it.exits and it.started_at > taken_at
        ]
        recent = {name for name, at in written if at > taken_at and name not in order}
        with self._context.database.reading() as connection:
            lost = [it for it in sorted(recent) if not queries.workload_states(connection, [it])]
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
    events: list[Event] = []
    by_task: defaultdict[str, list[FoundAttempt]] = defaultdict(list)
    for attempt, members in read_results(store, workload).items():
        task, _, number = attempt.rpartition(".")
        reports = {rank: _reports(it) for rank, it in sorted(members.items())}
        # These count only if the attempt is on our record.
        events += [it.event(attempt, rank, now) for rank, its in reports.items() for it in its]
        by_task[task].append(_found(int(number), members, reports, now))
    for task, found in by_task.items():
        events.append(AttemptsFound(now, task, tuple(sorted(found, key=lambda it: it.number))))
    return events


def _reports(result: Result) -> list[SupervisorReport]:
    return [SupervisorReport.model_validate(it) for it in result["reports"]]


def _found(
    number: int, members: dict[int, Result], reports: dict[int, list[SupervisorReport]], now: float
) -> FoundAttempt:
    first = members[min(members)]
    exits = [it for its in reports.values() for it in its if it.kind == "exit"]
    over = len(exits) == first["members"]
    found = FoundAttempt(
        number,
        first["pool"],
        first["market"],
        tuple(members[rank]["node"] for rank in sorted(members)),
        first["gpus"],
        min(now, *(it.at for its in reports.values() for it in its)),
        min(now, max(it.at for it in exits)) if over else None,
        tuple((it.code, it.stopped, it.error) for it in exits) if over else (),
    )
    return decode(FoundAttempt, encode(found))  # To check the types of what was read.


def _names(machines: list[Machine], *, ended: bool) -> list[str]:
    return [it.node for it in machines if (it.ended_at is not None) == ended]


def _notes(*lists: tuple[str, list[str]]) -> tuple[str, ...]:
    return tuple(
        f"{what} ({len(names)}): {', '.join(islice(names, _NAMES_SHOWN))}"
        + (", ..." if len(names) > _NAMES_SHOWN else "")
        for what, names in lists
        if names
    )
