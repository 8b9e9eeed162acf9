"""Whatever can be stored has an explicit name, which `test_surface.py` then holds still."""

import dataclasses
import typing
from typing import Annotated

from pydantic import Field

from burstlane.db.codec import decode, encode
from burstlane.db.event_names import EVENT_TYPES, STORED_NAMES
from burstlane.model.events import Event
from burstlane.policy.state import topics


def test_every_kind_of_event_has_one_stored_name():
    assert set(STORED_NAMES) == set(typing.get_args(Event)), "name it in db/event_names.py"
    assert len(EVENT_TYPES) == len(STORED_NAMES)


def test_no_two_topics_share_a_stored_name():
    declared = [value for value in vars(topics).values() if isinstance(value, topics.Topic)]

    assert declared == list(topics.BY_STORED_NAME.values())


def test_a_renamed_field_is_read_and_written_under_its_stored_name():
    @dataclasses.dataclass(slots=True)
    class Record:
        fruitless_interruptions: Annotated[int, Field(alias="barren_reclaims")] = 0

    record = decode(Record, '{"barren_reclaims":3}')

    assert record.fruitless_interruptions == 3
    assert encode(record) == '{"barren_reclaims":3}'
