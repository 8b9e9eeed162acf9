"""This module makes a job's table of trials from its records and from each task's metrics.json."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from burstlane.books.costs import unbooked_cost
from burstlane.db import queries, tables
from burstlane.model import keys
from burstlane.model.api.runs import TrialView
from burstlane.model.events import Submission
from burstlane.model.money import decimal_string
from burstlane.policy.state.records import Attempt
from burstlane.storage.store import Store
from burstlane.storage.trees.tree import Listing, read_file

METRICS_FILE = "metrics.json"
MAX_METRICS_BYTES = 1_000_000
MAX_METRICS = 100
_MAX_DEPTH = 5
_MAX_NAME_LENGTH = 100


class Metrics(NamedTuple):
    """These are the numbers that a task reported, or the reason why there are none."""

    numbers: dict[str, float]
    problem: str | None = None


def trial_rows(
    connection: Connection, job: Submission, wanted: range, now: float
) -> list[tuple[TrialView, list[Attempt]]]:
    """Return each wanted task's row without its metrics, and its attempts, newest first."""
    spec, by_task = job.spec, defaultdict(list)
    for attempt in reversed(queries.attempts_with_kept(connection, job)):
        by_task[keys.task_index(attempt.task)].append(attempt)
    endings = {task.index: task.ending for task in queries.tasks_of(connection, job.id)}
    booked = _booked_costs(connection, [job.id, *job.continues.kept_jobs])
    rows = []
    for index in wanted:
        attempts = by_task[index]
        live = attempts[0].phase if attempts and attempts[0].outcome is None else "queued"
        row = TrialView(
            task=index,
            values=spec.trial(index),
            shard=index % spec.shards if spec.shards > 1 else None,
            # A task that `retry --failed` kept has no record in this job.
            state=endings.get(index, "succeeded") or live,
            attempts=len(attempts),
            seconds=round(sum(_seconds_of(attempt, now) for attempt in attempts), 3),
            cost=decimal_string(sum(_cost_of(attempt, booked, now) for attempt in attempts)),
            metrics={},
            problem=None,
        )
        rows.append((row, attempts))
    return rows


def read_metrics(store: Store, outputs: Listing) -> Metrics:
    """Return the numbers in a task's metrics.json: the top one, or else the least deep."""
    names = [name for name in outputs if name.rpartition("/")[2] == METRICS_FILE]
    if not names:
        return Metrics({})
    stored = outputs[min(names, key=lambda name: (name.count("/"), name))]
    if stored["size"] > MAX_METRICS_BYTES:
        return Metrics({}, f"its {METRICS_FILE} is over {MAX_METRICS_BYTES:,} bytes")
    return parse_metrics(b"".join(read_file(store, stored)))


def parse_metrics(content: bytes) -> Metrics:
    """Read a JSON object, or a list or lines of them, in which a name's last number counts."""
    try:
        text = content.decode(json.detect_encoding(content)).strip()
        decoder, position, records = json.JSONDecoder(parse_int=float), 0, list[Any]()
        while position < len(text):
            value, position = decoder.raw_decode(text, position)
            records += value if isinstance(value, list) else [value]
            while text[position : position + 1].isspace():
                position += 1
    except (ValueError, RecursionError):
        return Metrics({}, f"its {METRICS_FILE} is not JSON")
    found = {name: number for record in records for name, number in _numbers(record, ())}
    problem = None
    if diverged := [name for name, number in found.items() if not math.isfinite(number)]:
        problem = f"its {diverged[0]} is {found[diverged[0]]}"
    elif not found:
        problem = f'its {METRICS_FILE} has no named numbers, as in {{"loss": 0.5}}'
    elif len(found) > MAX_METRICS:
        problem = f"only the first {MAX_METRICS} numbers of its {METRICS_FILE} are shown"
    finite = [(name, number) for name, number in found.items() if math.isfinite(number)]
    return Metrics(dict(finite[:MAX_METRICS]), problem)


def _numbers(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    if isinstance(value, float) and path:
        yield ".".join(path)[:_MAX_NAME_LENGTH].encode(errors="replace").decode(), value
    elif isinstance(value, dict) and len(path) < _MAX_DEPTH:
        for key, inner in value.items():
            yield from _numbers(inner, (*path, key[:_MAX_NAME_LENGTH]))
    elif isinstance(value, list) and value and isinstance(value[-1], float):
        yield from _numbers(value[-1], path)  # It is a history, such as the loss of each epoch.


def _booked_costs(connection: Connection, jobs: Sequence[str]) -> dict[tuple[str, bool], int]:
    """Return the ledger's sums by attempt, and by whether they are for transfers."""
    ledger = tables.ledger.c
    query = select(ledger.attempt, ledger.kind, func.sum(ledger.amount))
    query = query.where(ledger.workload.in_(jobs)).group_by(ledger.attempt, ledger.kind)
    sums: defaultdict[tuple[str, bool], int] = defaultdict(int)
    for attempt, kind, amount in connection.execute(query):
        sums[attempt, kind == "transfer"] += int(amount)
    return sums


def _cost_of(attempt: Attempt, booked: dict[tuple[str, bool], int], now: float) -> int:
    """Return an attempt's part of its workload's cost."""
    # A rented node's time reaches the ledger later, so an attempt has its own sum of it.
    nodes = booked[attempt.id, False] if attempt.node_cost is None else attempt.node_cost
    return booked[attempt.id, True] + (nodes if attempt.outcome else unbooked_cost(attempt, now))


def _seconds_of(attempt: Attempt, now: float) -> float:
    return max((attempt.ended_at or now) - (attempt.started_at or now), 0)
