"""This module marks each cancelled workload in the store, so no restore brings it back."""

from collections.abc import Sequence
from functools import partial

from burstlane.control.calls import Call, Calls
from burstlane.control.context import ServerContext
from burstlane.model.config.config import Config
from burstlane.model.events import Event
from burstlane.policy.state.journal import Journal
from burstlane.storage.store import Store

_FOLDER = "cancelled"
_QUEUE = "(cancellations)"  # With a queue of their own, a slow store holds up no stop.


def mark_cancellations(
    calls: Calls, context: ServerContext, config: Config, journal: Journal
) -> None:
    """Mark the committed journal's cancelled workloads, off the loop's thread."""

    def make_call(workload: str) -> Call:
        def mark() -> Sequence[Event]:
            context.store(config).put(f"{_FOLDER}/{workload}", b"")
            return []

        return mark

    for name, workload in journal.workloads.items():
        if workload.cancelling:
            calls.once(("mark-cancelled", name), _QUEUE, partial(make_call, name), remember=False)


def cancelled_workloads(store: Store) -> set[str]:
    return {entry.key.removeprefix(f"{_FOLDER}/") for entry in store.list(_FOLDER)}
