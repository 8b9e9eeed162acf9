"""This module turns records and events into JSON and back.

A field is stored under its own name, or under its alias if it has one. So a field that is renamed
keeps what is stored with `Annotated[int, pydantic.Field(alias="old_name")]`.
"""

import json
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from burstlane.db.event_names import EVENT_TYPES
from burstlane.model.events import Event
from burstlane.policy.state.records import Workload
from burstlane.policy.state.topics import Topic

Record = TypeVar("Record")
Value = TypeVar("Value")

_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def encode(record: object) -> str:
    """Return the record as JSON. A workload's `job` is left out: it has a column of its own."""
    exclude = {"job"} if isinstance(record, Workload) else None
    return _adapter(type(record)).dump_json(record, exclude=exclude, by_alias=True).decode()


def decode(kind: type[Record], data: str) -> Record:
    record: Record = _adapter(kind).validate_json(data)
    return record


def encode_fact(topic: Topic[Value], value: Value) -> str:
    """Return a fact as JSON. Infinite numbers are kept, where pydantic would write null."""
    return json.dumps(_adapter(topic.value_type).dump_python(value, by_alias=True))


def decode_fact(topic: Topic[Value], data: str) -> Value:
    """Return a stored fact as a value of its topic's type."""
    value: Value = _adapter(topic.value_type).validate_python(json.loads(data))
    return value


def decode_workload(job: str, data: str) -> Workload:
    """Return a workload from its row's `job` and `data` columns."""
    return decode(Workload, f'{{"job":{job},{data[1:]}')


def decode_event(kind: str, data: str) -> Event:
    event: Event = decode(EVENT_TYPES[kind], data)
    return event
