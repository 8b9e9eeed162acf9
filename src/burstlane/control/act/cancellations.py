"""This module marks each cancelled workload or task in the store, so no restore brings it back."""

from collections.abc import Sequence
from functools import partial

from burstlane.control.calls import Call, Calls
from burstlane.control.context import ServerContext
from burstlane.model.config.config import Config
from burstlane.model.events import CancelRequested, Event
from burstlane.policy.state.journal import Journal
from burstlane.storage.store import Store

_FOLDER = "cancelled"
_QUEUE = "(cancellations)"  # With a queue of their own, a slow store holds up no stop.


def mark_cancellations(
    calls: Calls, context: ServerContext, config: Config, journal: Journal
) -> None:
    """Mark the committed journal's cancelled workloads and tasks, off the loop's thread."""

    def make_call(name: str) -> Call:
        def mark() -> Sequence[Event]:
            context.store(config).put(f"{_FOLDER}/{name}", b"")
            return []

        return mark

    cancelled = [name for name, workload in journal.workloads.items() if workload.cancelling]
    cancelled += [name for name, task in journal.tasks.items() if task.cancelling]
    for name in cancelled:
        calls.once(("mark-cancelled", name), _QUEUE, partial(make_call, name), remember=False)


def marked_cancellations(store: Store, now: float) -> list[CancelRequested]:
    """Return a request for each cancellation that is marked in the store."""
    marks = (entry.key.removeprefix(f"{_FOLDER}/").partition(".") for entry in store.list(_FOLDER))
    return [
        CancelRequested(now, workload, "restore", int(index) if index.isdecimal() else None)
        for workload, _, index in marks
    ]
