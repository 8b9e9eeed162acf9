"""A queue's adapter implements these Protocols. Every call is brief, and fails with QueueError."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from burstlane.model.errors import BurstlaneError
from burstlane.model.workload.queue_address import QueueAddress, QueueReading

# A plug-in imports all that it needs from here, because the model's modules may move.
__all__ = ["Mailbox", "Message", "Queue", "QueueAddress", "QueueError", "QueueReading"]

TIMEOUT_S = 5


class QueueError(BurstlaneError):
    """The queue could not be reached, or its answer made no sense."""


@dataclass(frozen=True)
class Message:
    """Holds one message of a queue.

    `fields` are a stream entry's fields, or SQS's message attributes. `deliveries` counts this
    delivery too.
    """

    id: str
    body: bytes
    fields: Mapping[str, bytes]
    deliveries: int
    _receipt: Any = field(default=None, repr=False)


class Queue(Protocol):
    """Measures a queue. Adapters register under the entry point group `burstlane.queues`."""

    def __init__(self, address: QueueAddress, secret: str | None) -> None: ...

    def read(self) -> QueueReading:
        """Return the queue's depth, and change nothing. Raise rather than guess zero."""

    def close(self) -> None: ...


@runtime_checkable
class Mailbox(Protocol):
    """Hands out a queue's messages, each at least once. An adapter may implement this too."""

    def take(self) -> Message | None:
        """Wait about a second for a message, and hide it from others for `visibility`."""

    def hide(self, message: Message, seconds: float) -> None:
        """Have a message delivered again after `seconds` from now, at most `visibility`."""

    def acknowledge(self, message: Message) -> None: ...

    def set_aside(self, message: Message) -> None:
        """Move a message to the dead-letter queue."""
