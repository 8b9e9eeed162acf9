"""The base class of the parts of the state that hold records by id."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from burstlane.policy.state.journal import Recorder

Key = TypeVar("Key")
Row = TypeVar("Row")

if TYPE_CHECKING:
    # A table is a real dict, as look-ups are most of what a replay does. mypy is told that it is
    # only a mapping, so that no caller can add or remove a record behind the journal's back.
    class _ReadOnlyDict(Mapping[Key, Row]):
        def __getitem__(self, key: Key) -> Row: ...
        def __iter__(self) -> Iterator[Key]: ...
        def __len__(self) -> int: ...

else:
    _ReadOnlyDict = dict


class RecordTable(_ReadOnlyDict[str, Row]):
    """Live records by id. A subclass adds the indexes over them, and journals every change."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def load(self, rows: Mapping[str, Row]) -> None:
        """Take in records that are already stored. The caller has to rebuild the indexes."""
        for key, row in rows.items():
            self._put(key, row)

    if TYPE_CHECKING:

        def _put(self, key: str, row: Row) -> None: ...
        def _delete(self, key: str) -> None: ...

    else:
        _put, _delete = dict.__setitem__, dict.__delitem__
