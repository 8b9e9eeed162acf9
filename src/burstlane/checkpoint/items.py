"""Batch inference records its finished items here, so that a shard can resume in its middle."""

import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from burstlane.checkpoint.checkpointer import Checkpointer
from burstlane.checkpoint.errors import CheckpointError, Interrupted
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.units import format_size

if TYPE_CHECKING:
    from typing import Self

MAX_BYTES = 2**30

T = TypeVar("T")
Key = str | int


class FinishedItems:
    """Keeps a durable set of keys, each with a small JSON result if you wish.

        with FinishedItems(total=len(names)) as finished:
            for name in finished.pending(names):
                finished.add(name, predict(name))

    It saves as a `Checkpointer` does: when due, on SIGTERM and on leaving the block. After a kill,
    the items since the last save are done again, and each still has one result. A job that makes
    several passes gives each a `name`, and is refused otherwise.
    """

    def __init__(
        self,
        location: str | os.PathLike[str] | None = None,
        *,
        total: int | None = None,
        interval: str | float | None = None,
        name: str | None = None,
    ) -> None:
        if location is None and (ranks := os.environ.get("WORLD_SIZE", "1")) not in ("", "1"):
            raise InputError(
                f"This job has {ranks} ranks, which can't share one record of finished items. "
                "Pass a location for each rank, or split the work with `shards`."
            )
        self._checkpoints = Checkpointer(
            location, interval=interval, total_steps=total, distributed=False, name=name
        )
        # It holds a line for each item. It only grows, so a save writes just its last chunks.
        self._lines = bytearray()
        self._keys: set[Key] = set()
        self._restored = 0
        self._open: ExitStack | None = None

    def __enter__(self) -> "Self":
        with ExitStack() as stack:
            found = stack.enter_context(self._checkpoints).restore(rng=False)
            if found:
                self._load(found.state)
            self._open = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        stack, self._open = self._open or ExitStack(), None
        if error is None:
            with stack:
                self._save_the_rest()
            return
        try:
            with suppress(BurstlaneError, Interrupted):  # They must not hide `error`.
                self._save_the_rest()
        finally:
            stack.__exit__(kind, error, traceback)

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: Key) -> bool:
        return _checked(key) in self._keys

    def pending(self, items: Iterable[T], key: Callable[[T], Key] | None = None) -> Iterator[T]:
        """Yield the items that are not finished. Each is its own key, unless `key` gives one."""
        self._begin_work()
        keyed: Callable[[Any], Key] = key or _checked
        return (item for item in items if keyed(item) not in self)

    def add(self, key: Key, result: Any = None) -> None:
        """Record an item as finished. If it already is, its first result stands."""
        self._begin_work()
        key = _checked(key)
        if key not in self._keys:
            try:
                line = json.dumps([key, result], default=_as_list).encode() + b"\n"
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"The result for {key!r:.60} is not JSON: {error}.") from None
            if len(self._lines) + len(line) > MAX_BYTES:
                raise InputError(
                    f"Keys and results come to over {format_size(MAX_BYTES)}. Write large results "
                    "to storage and record their names, or use more shards."
                )
            self._lines += line
            self._keys.add(key)
        self._checkpoints.maybe_save(len(self), self._state)

    def results(self) -> dict[Key, Any]:
        """Return the results of every attempt, in the order in which the items were finished."""
        return dict(map(json.loads, self._lines.splitlines()))

    def _state(self) -> dict[str, Any]:
        return {"finished_items": self._lines}

    def _load(self, state: Any) -> None:
        if not isinstance(state, dict) or "finished_items" not in state:
            raise InputError(
                f"{self._checkpoints.location} holds other checkpoints, not finished items. "
                "Use another location."
            )
        self._lines = state["finished_items"]
        self._keys = {json.loads(line)[0] for line in self._lines.splitlines()}
        self._restored = len(self)

    def _save_the_rest(self) -> None:
        """Save once more, if items were finished since the last save."""
        with suppress(CheckpointError):  # It is logged, and the save below makes up for it.
            self._checkpoints.wait()
        saved = self._checkpoints.last_saved
        if len(self) > (saved.step if saved else self._restored):
            self._checkpoints.save(len(self), self._state)

    def _begin_work(self) -> None:
        if self._open is None:
            raise InputError("FinishedItems is not open. Use it in a `with` block.")
        self._checkpoints._loop.working()


def _checked(key: Any) -> Key:
    if isinstance(key, str | os.PathLike):
        return str(os.fspath(key))
    try:
        return operator.index(key)
    except TypeError:
        raise InputError(
            f"An item's key is text, a path or a whole number, not a {type(key).__qualname__}. "
            "Give pending() a `key` function."
        ) from None


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__qualname__}")
    return value.tolist()
