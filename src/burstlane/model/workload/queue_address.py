"""These records describe a queue as plain data, which a worker can read without pydantic."""

import json
from dataclasses import asdict, dataclass, fields


@dataclass(frozen=True)
class QueueAddress:
    """An address says how to open a queue. Its fields mean what the workload's `queue` keys do."""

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
        """Parse an address. Unknown keys are ignored, as the server may be newer than a worker."""
        known = {field.name for field in fields(cls)}
        return cls(**{key: value for key, value in json.loads(text).items() if key in known})


@dataclass(frozen=True)
class QueueReading:
    """A reading says how full a queue is. None means that this type of queue does not tell."""

    waiting: int
    in_flight: int | None
    oldest_s: float | None
