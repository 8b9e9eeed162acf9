"""The decorator that makes a record's fields read-only for mypy."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

Record = TypeVar("Record")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[Record]) -> type[Record]:
    """Make a dataclass that mypy treats as frozen, although it can change at run time.

    A record is changed in place, because copying it for every event would slow a replay down. The
    only way past mypy is the `edit` method of the record's table, which journals the record.
    """
    return dataclass(slots=True)(cls)
