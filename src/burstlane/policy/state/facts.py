"""The part of the state that holds small stored values by topic and key."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final, Generic, TypeVar

from burstlane.policy.state import topics
from burstlane.policy.state.topics import Topic

Value = TypeVar("Value")


class Facts(Generic[Value]):
    """The values on one topic, by key. They outlive the records that they came from."""

    def __init__(self, topic: Topic[Value], *, journalled: bool) -> None:
        self._max_keys, self._journalled = topic.max_keys, journalled
        self._changed: dict[str, None] = {}  # Ordered, so that rows are stored in a fixed order.
        self._values: dict[str, Value] = {}
        self.values: Final[Mapping[str, Value]] = self._values

    def get(self, key: str) -> Value | None:
        return self._values.get(key)

    def set(self, key: str, value: Value) -> None:
        """Store the value. If the topic is then over its limit, forget the oldest one."""
        values = self._values
        values.pop(key, None)
        values[key] = value
        if self._journalled:
            self._changed[key] = None
        if self._max_keys is not None and len(values) > self._max_keys:
            self.forget(next(iter(values)))

    def add(self: "Facts[int]", key: str, more: int) -> None:
        """Add to a running total, which starts at zero."""
        if more:
            self.set(key, self._values.get(key, 0) + more)

    def forget(self, key: str) -> None:
        if self._values.pop(key, None) is not None and self._journalled:
            self._changed[key] = None

    def take_changes(self) -> Iterator[tuple[str, Value | None]]:
        """Yield each key that changed since the last call, with its value or None if forgotten."""
        changed, self._changed = self._changed, {}
        for key in changed:
            yield key, self._values.get(key)

    def load(self, key: str, value: Value) -> None:
        """Take in a value that is already stored."""
        self._values[key] = value


class StoredFacts:
    """The facts on every topic. For example, `state.facts[topics.SPENT]` gives the burst spend."""

    def __init__(self, *, journalled: bool) -> None:
        self._by_name = {
            name: Facts(topic, journalled=journalled)
            for name, topic in topics.BY_STORED_NAME.items()
        }

    def __getitem__(self, topic: Topic[Value]) -> Facts[Value]:
        return self._by_name[topic.stored_name]

    def count(self, counter: str, more: int = 1) -> int:
        """Advance one of the counters, and return its new value."""
        counters = self[topics.COUNTERS]
        value = (counters.get(counter) or 0) + more
        counters.set(counter, value)
        return value

    def take_changes(self) -> dict[tuple[str, str], Any]:
        """Return what has changed since the last call, in the form of `Journal.facts`."""
        return {
            (name, key): value
            for name, facts in self._by_name.items()
            for key, value in facts.take_changes()
        }

    def rows(self) -> Iterator[tuple[str, str, Any]]:
        """Yield every fact as its topic's stored name, its key and its value."""
        for name, facts in self._by_name.items():
            for key, value in facts.values.items():
                yield name, key, value

    def load(self, rows: Iterable[tuple[str, str, Any]]) -> None:
        """Take in facts that are already stored, in the form that `rows` gives."""
        for stored_name, key, value in rows:
            self._by_name[stored_name].load(key, value)
