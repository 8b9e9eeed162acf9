"""These queries read workloads, attempts, nodes and facts from their rows, on any thread."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter

from sqlalchemy import Connection, exists, select

from burstlane.db import tables
from burstlane.db.codec import decode, decode_fact, decode_workload
from burstlane.model.errors import NotFoundError, near_miss
from burstlane.model.events import Submission
from burstlane.policy.state.records import Attempt, Node, Task, Workload
from burstlane.policy.state.topics import Topic, Value

_WORKLOADS = tables.workloads.c
_NEWEST_FIRST = select(_WORKLOADS.job, _WORKLOADS.data).order_by(_WORKLOADS.sequence.desc())
_EXPIRED = exists().where(
    tables.expiries.c.workload == _WORKLOADS.id, tables.expiries.c.part == "workloads"
)
_IDS_PER_QUERY = 500


def find_workload(
    connection: Connection, name: str, team: str | None = None, among: Collection[str] | None = None
) -> Workload:
    """Return the workload with this id, or else the newest of this name.

    The team's own is preferred. With `among`, only those teams' workloads are seen. Raises
    NotFoundError if there is none.
    """
    seen = [] if among is None else [_WORKLOADS.team.in_(among)]
    named = _WORKLOADS.name == name
    own = [named & (_WORKLOADS.team == team)] if team else []
    for condition in (_WORKLOADS.id == name, *own, named):
        if row := connection.execute(_NEWEST_FIRST.where(condition, *seen).limit(1)).first():
            found = decode_workload(*row)
            if found.scaling and found.ended_at is not None and found.job.id != name:
                # An update that was stopped leaves the version before it to go by the name.
                same = (named, _WORKLOADS.team == found.job.team, _WORKLOADS.live)
                row = connection.execute(_NEWEST_FIRST.where(*same).limit(1)).first()
                return decode_workload(*row) if row else found
            return found
    recent = select(_WORKLOADS.name).order_by(_WORKLOADS.sequence.desc()).limit(200)
    names = set(connection.execute(recent.where(*seen)).scalars())
    raise NotFoundError(f"There is no workload {name[:80]!r}. {near_miss(name, names)}")


def list_workloads(
    connection: Connection,
    ended_too: bool,
    limit: int,
    before: int | None,
    among: Collection[str] | None = None,
    *,
    search: str | None = None,
    state: str | None = None,
    kinds: Collection[str] | None = None,
) -> list[Workload]:
    """Return the newest `limit` workloads that match, oldest first.

    `search` is part of a name, an id or a team.
    """
    chosen = select(_WORKLOADS.id).order_by(_WORKLOADS.sequence.desc()).limit(limit)
    chosen = chosen.where(~_EXPIRED if ended_too else _WORKLOADS.live)
    if among is not None:
        chosen = chosen.where(_WORKLOADS.team.in_(among))
    if before is not None:
        chosen = chosen.where(_WORKLOADS.sequence < before)
    if state:
        chosen = chosen.where(_WORKLOADS.state == state)
    if kinds:
        chosen = chosen.where(_WORKLOADS.kind.in_(kinds))
    if words := (search or "").strip():
        names = _WORKLOADS.name + " " + _WORKLOADS.id + " " + _WORKLOADS.team
        chosen = chosen.where(names.icontains(words, autoescape=True))
    rows = select(_WORKLOADS.job, _WORKLOADS.data).where(_WORKLOADS.id.in_(chosen))
    return sorted(
        (decode_workload(*row) for row in connection.execute(rows)), key=attrgetter("sequence")
    )


def first_submitted_at(connection: Connection) -> float | None:
    first = select(_WORKLOADS.job, _WORKLOADS.data).order_by(_WORKLOADS.sequence).limit(1)
    row = connection.execute(first).first()
    return decode_workload(*row).job.submitted_at if row else None


def workload_states(connection: Connection, ids: Collection[str]) -> dict[str, str]:
    query = select(_WORKLOADS.id, _WORKLOADS.state).where(_WORKLOADS.id.in_(ids))
    return {row.id: row.state for row in connection.execute(query)}


def workload_names(connection: Connection, ids: Collection[str]) -> dict[str, str]:
    names = select(_WORKLOADS.id, _WORKLOADS.name)
    batches = (names.where(_WORKLOADS.id.in_(some)) for some in in_batches(list(ids)))
    return {row.id: row.name for query in batches for row in connection.execute(query)}


def workloads_named(connection: Connection, name: str, limit: int) -> set[str]:
    """Return the ids of the newest `limit` workloads with this name."""
    query = select(_WORKLOADS.id).where(_WORKLOADS.name == name)
    return set(
        connection.execute(query.order_by(_WORKLOADS.sequence.desc()).limit(limit)).scalars()
    )


def live_services(connection: Connection) -> dict[str, str]:
    """Return the names of the live services and workers, by id."""
    query = select(_WORKLOADS.id, _WORKLOADS.name).where(_WORKLOADS.live, _WORKLOADS.kind != "job")
    return {row.id: row.name for row in connection.execute(query)}


def service_names(connection: Connection, workloads: list[str]) -> dict[str, str]:
    """Return the names of those of these workloads that are services or workers, by id."""
    query = select(_WORKLOADS.id, _WORKLOADS.name).where(_WORKLOADS.kind != "job")
    return {
        row.id: row.name
        for ids in in_batches(workloads)
        for row in connection.execute(query.where(_WORKLOADS.id.in_(ids)))
    }


def attempts_of(connection: Connection, workloads: list[str]) -> dict[str, list[Attempt]]:
    """Return each workload's attempts that have started, in the order in which they did."""
    found = defaultdict(list)
    for ids in in_batches(workloads):
        some = tables.attempts.c.workload.in_(ids)
        for row in connection.execute(select(tables.attempts).where(some)):
            attempt = decode(Attempt, row.data)
            if attempt.started_at is not None:
                found[row.workload].append(attempt)
    for attempts in found.values():
        attempts.sort(key=lambda attempt: (attempt.started_at, len(attempt.id), attempt.id))
    return found


def attempts_with_kept(connection: Connection, job: Submission) -> list[Attempt]:
    """Return a job's attempts, after those of earlier jobs that `retry --failed` kept for it."""
    kept = set(job.continues.kept_attempts)
    by_job = attempts_of(connection, [job.id, *job.continues.kept_jobs])
    own = by_job.pop(job.id, [])
    found = [attempt for attempts in by_job.values() for attempt in attempts if attempt.id in kept]
    if len(found) < len(kept):
        raise NotFoundError(
            f"The records of the tasks that {job.name} took over from an earlier run are gone. "
            "Submit all of it again."
        )
    return found + own


def tasks_of(connection: Connection, workload: str) -> list[Task]:
    """Return a workload's tasks, with those that have ended."""
    query = select(tables.tasks.c.data).where(tables.tasks.c.workload == workload)
    return [decode(Task, data) for data in connection.execute(query).scalars()]


def find_attempt(connection: Connection, name: str) -> Attempt | None:
    rows = tables.attempts.c
    data = connection.execute(select(rows.data).where(rows.id == name)).scalar()
    return decode(Attempt, data) if data else None


def live_attempts(connection: Connection) -> list[tuple[str, Attempt]]:
    """Return the attempts that have not ended, each with its team."""
    rows = tables.attempts.c
    query = select(_WORKLOADS.team, rows.data).where(rows.live, rows.workload == _WORKLOADS.id)
    return [(row.team, decode(Attempt, row.data)) for row in connection.execute(query)]


def live_attempts_of(connection: Connection, workload: str) -> list[Attempt]:
    """Return a workload's attempts that have not ended, in the order of their tasks."""
    rows = tables.attempts.c
    query = select(rows.data).where(rows.live, rows.workload == workload)
    attempts = [decode(Attempt, data) for data in connection.execute(query).scalars()]
    return sorted(attempts, key=lambda attempt: (len(attempt.task), attempt.task))


def live_nodes(connection: Connection) -> list[Node]:
    query = select(tables.nodes.c.data).where(tables.nodes.c.live)
    nodes = [decode(Node, data) for data in connection.execute(query).scalars()]
    return sorted(nodes, key=lambda node: (node.rented_at, node.id))


def find_node(connection: Connection, name: str) -> Node | None:
    data = connection.execute(select(tables.nodes.c.data).where(tables.nodes.c.id == name)).scalar()
    return decode(Node, data) if data else None


def facts_on(connection: Connection, topic: Topic[Value]) -> dict[str, Value]:
    """Return the stored facts on a topic, by key."""
    query = select(tables.facts).where(tables.facts.c.topic == topic.stored_name)
    return {row.key: decode_fact(topic, row.value) for row in connection.execute(query)}


def in_batches(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    """Split the ids into batches that are small enough for one query to name."""
    return (ids[first : first + _IDS_PER_QUERY] for first in range(0, len(ids), _IDS_PER_QUERY))
