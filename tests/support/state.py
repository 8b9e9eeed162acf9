"""Checks of the state against its journal, and against a rebuild from its stored form."""

from collections import Counter
from contextlib import contextmanager
from copy import copy

from burstlane.db.codec import decode, decode_fact, encode, encode_fact
from burstlane.policy.eligibility.capacity import CapacityIndex
from burstlane.policy.state.queue import SubQueue
from burstlane.policy.state.state import State
from burstlane.policy.state.topics import BY_STORED_NAME

_IS_LIVE = {
    "workloads": lambda workload: workload.ended_at is None,
    "tasks": lambda task: task.ending is None,
    "attempts": lambda attempt: attempt is not None and attempt.phase != "ended",
    "nodes": lambda node: node.phase != "gone",
}
# These are filled on demand, are only references to other parts, or are compared on their own.
_NOT_INDEXES = {
    "_recorder",
    "_config",
    "_saved",
    "_stale_pools",
    "_moved_devices",
    "with_transfers",
    "dependants",
    "newcomers",  # After a restart every waiting task is weighed afresh, as if it were new.
    "waits",
    "likely_durations",
    "calm",
}


def stored_form(state):
    """Return every live record and fact as JSON, by its table or topic and its key."""
    rows = {
        (table, key): encode(record)
        for table in _IS_LIVE
        for key, record in getattr(state, table).items()
    }
    for topic, key, value in state.facts.rows():
        rows[f"topic {topic}", key] = encode_fact(BY_STORED_NAME[topic], value)
    return rows


def write_down(rows, journal):
    """Bring `rows`, which `stored_form` gave, up to date as the database would be."""
    for table, is_live in _IS_LIVE.items():
        for key, record in getattr(journal, table).items():
            if is_live(record):
                rows[table, key] = encode(record)
            else:
                rows.pop((table, key), None)
    for (topic, key), value in journal.facts.items():
        if value is None:
            rows.pop((f"topic {topic}", key), None)
        else:
            rows[f"topic {topic}", key] = encode_fact(BY_STORED_NAME[topic], value)


def reloaded(state):
    """Return a state that is restored from this one's stored form, with its rows reversed."""
    workloads = list(state.workloads.values())
    others = [
        [decode(type(record), encode(record)) for record in reversed(table.values())]
        for table in (state.tasks, state.attempts, state.nodes)
    ]
    facts = [
        (name, key, decode_fact(BY_STORED_NAME[name], encode_fact(BY_STORED_NAME[name], value)))
        for name, key, value in state.facts.rows()
    ]
    return State.restore(state.fleet, reversed(workloads), *others, facts)


def indexes(state):
    """Return every index of every part, in a form that does not depend on how it came about."""
    state.recount_shared_pools()
    found = {
        f"{part}.{name}": _plain(index)
        for part in ("workloads", "tasks", "attempts", "nodes", "owned", "queue")
        for name, index in vars(getattr(state, part)).items()
        if name not in _NOT_INDEXES
    }
    found["tickets"], found["pauses.rooms"] = dict(state.tickets), dict(state.pauses.rooms)
    # These two keep entries that have become harmless, which a rebuild leaves out.
    found["attempts.with_transfers"] = {
        name
        for name, attempt in state.attempts.with_transfers.items()
        if attempt.ingress_cost or attempt.egress_cost
    }
    found["workloads.dependants"] = {
        (earlier, later)
        for earlier, waiting in state.workloads.dependants.items()
        for later in waiting
        if later in state.workloads
    }
    return found


def _plain(index):
    """Leave out the empty groups and zero counts of an index, and what a sub-queue was told."""
    if isinstance(index, Counter):
        return {key: count for key, count in index.items() if count}
    if isinstance(index, dict):
        plain = {key: _plain(value) for key, value in index.items()}
        return {key: value for key, value in plain.items() if value not in ({}, [])}
    if isinstance(index, CapacityIndex):
        return dict(index.free)
    if isinstance(index, SubQueue):
        return list(index.entries)
    if type(index) is tuple:
        return tuple(map(_plain, index))
    return copy(index) if isinstance(index, list | set) else index


@contextmanager
def unchanged(state):
    """Check that the block changes no record, fact, index or journal. It may fill caches."""

    def everything():
        journal = state.recorder.journal
        return (
            stored_form(state),
            indexes(state),
            {name: copy(getattr(journal, name)) for name in journal.__slots__},
            [
                (queue.verdicts, dict(queue.unexplained))
                for queue in state.queue.sub_queues.values()
            ],
            dict(vars(state)),
        )

    before = everything()
    yield
    assert everything() == before


def check_every_journal(patch):
    """Check each state's journal and indexes whenever the journal is taken. Return the count."""
    checks = Counter()
    real_restore, real_take = State.restore, State.take_journal

    def restore(*rows):
        state = real_restore(*rows)
        state.written = stored_form(state)
        return state

    def take_journal(state):
        journal = real_take(state)
        written = vars(state).setdefault("written", {})
        write_down(written, journal)
        live = stored_form(state)
        missed = [key for key in written.keys() | live.keys() if written.get(key) != live.get(key)]
        assert not missed, f"The journal misses a change to {missed}."
        tables = (state.workloads, state.tasks, state.attempts, state.nodes)
        rebuilt = real_restore(
            state.fleet, *(table.values() for table in tables), state.facts.rows()
        )
        kept, fresh = indexes(state), indexes(rebuilt)
        stale = {name: (kept[name], fresh[name]) for name in kept if kept[name] != fresh[name]}
        assert not stale, f"These indexes differ from a rebuild: {stale}"
        for name, seconds in state.workloads.likely_durations.items():
            assert seconds == rebuilt.likely_duration(rebuilt.workloads[name])
        checks["journals"] += 1
        return journal

    patch(State, "restore", restore)
    patch(State, "take_journal", take_journal)
    return checks
