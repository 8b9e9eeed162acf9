"""This module copies adopted jobs' output into the store, where `burstlane logs` finds it.

Such a job has no supervisor to do that, and the cluster's own copy goes with its rented node.
"""

import json
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from burstlane.engines.engine import Run
from burstlane.engines.output import KeepsOutput
from burstlane.model import keys
from burstlane.model.errors import BurstlaneError
from burstlane.model.limits import MAX_LOG_BYTES
from burstlane.storage.logs import LogWriter
from burstlane.storage.store import MissingObjectError, Store

_EVERY_S = 2
_AFTER_FAILURE_S = 30
# Copying shares the pool's thread, so each survey gives it only this long, and the end longer.
_BUDGET_S, _LAST_BUDGET_S = 0.5, 15
_OVER_LIMIT = b"burstlane: the log is over its limit, and the rest is left out\n"

log = logging.getLogger(__name__)


class LoggedRun(NamedTuple):
    """This is an adopted run whose output is wanted."""

    run: Run
    attempt: str
    ended: bool


@dataclass
class _Stream:
    """This is how far one source, such as a pod, has been copied."""

    rank: int
    size: int = 0
    cursor: str = ""
    due_at: float = 0
    writer: LogWriter | None = None


class AdoptedLogs:
    """This class follows one pool's adopted runs. Its place in each is kept in the store."""

    def __init__(self) -> None:
        self._streams: dict[str, dict[str, _Stream]] = {}  # by run, and then by source

    def copy(self, engine: KeepsOutput, store: Store, runs: Collection[LoggedRun]) -> None:
        """Copy what is due, longest waiting first, and all that is left of runs that have ended."""
        began, wanted = time.monotonic(), {logged.run.key for logged in runs}
        self._streams = {key: known for key, known in self._streams.items() if key in wanted}
        due = []
        try:
            for logged in runs:
                streams = self._streams_of(store, logged.run)
                for source in engine.output_sources(logged.run):
                    stream = streams.setdefault(source, _Stream(len(streams)))
                    if logged.ended or stream.due_at <= began:
                        due.append((logged, source, stream))
        except BurstlaneError as error:
            log.debug("Adopted jobs' logs are held up: %s", error)
        due.sort(key=lambda entry: (not entry[0].ended, entry[2].due_at))
        for logged, source, stream in due:
            deadline = began + (_LAST_BUDGET_S if logged.ended else _BUDGET_S)
            try:
                while time.monotonic() < deadline and self._step(engine, store, logged, source):
                    pass
            except BurstlaneError as error:
                stream.due_at, stream.writer = began + _AFTER_FAILURE_S, None
                log.debug("The log of %s is held up: %s", source, error)

    def _step(self, engine: KeepsOutput, store: Store, logged: LoggedRun, source: str) -> bool:
        """Copy one piece of a source's output, and return whether more is waiting."""
        streams = self._streams[logged.run.key]
        stream = streams[source]
        stream.due_at = time.monotonic() + _EVERY_S
        if stream.size >= MAX_LOG_BYTES:
            return False
        data, cursor, more = engine.read_output(logged.run, source, stream.cursor)
        if not data:
            return False
        data += _OVER_LIMIT if stream.size + len(data) >= MAX_LOG_BYTES else b""
        folder = keys.logs_key(logged.attempt.partition(".")[0])
        key = f"{folder}/{keys.log_stream(logged.attempt, stream.rank)}"
        stream.writer = stream.writer or LogWriter(store, key, stream.size)
        stream.writer.write(data)
        stream.writer.flush()
        stream.size, stream.cursor = stream.size + len(data), cursor
        places = {name: (one.rank, one.size, one.cursor) for name, one in streams.items()}
        store.put(_places_key(logged.run), json.dumps(places).encode())
        return more

    def _streams_of(self, store: Store, run: Run) -> dict[str, _Stream]:
        if run.key not in self._streams:
            try:
                places = json.loads(store.get(_places_key(run)))
            except MissingObjectError:
                places = {}
            self._streams[run.key] = {name: _Stream(*place) for name, place in places.items()}
        return self._streams[run.key]


def _places_key(run: Run) -> str:
    return f"{keys.run_key(run.key)}/log-places.json"
