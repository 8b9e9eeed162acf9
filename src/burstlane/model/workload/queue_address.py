"""Where a queue is and what it holds, as plain data that a worker can read without pydantic."""

import json
from dataclasses import asdict, dataclass, fields


@dataclass(frozen=True)
class QueueAddress:
    """The fields mean what the workload's `queue` keys do."""

    type: str
    url: str
    stream: str | None = None
    group: str = "burstlane"
    list: str | None = None
    processing_list: str | None = None
    region: str | None = None
    query: str | None = None
    in_flight_query: str | None = None
    age_query: str | None = None
    secret: str | None = None
    visibility: float = 60
    max_deliveries: int = 5
    dead_letter: str | None = None

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "QueueAddress":
        """A worker's burstlane may be older than the server's, so unknown keys are passed over."""
        known = {it.name for it in fields(cls)}
        return cls(**{key: value for key, value in json.loads(text).items() if key in known})


@dataclass(frozen=True)
class QueueReading:
    """None means that this kind of queue does not tell."""

    waiting: int
    in_flight: int | None
    oldest_s: float | None
