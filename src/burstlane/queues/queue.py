"""What burstlane needs from a queue. Every call is brief, and fails with QueueError."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from burstlane.model.errors import BurstlaneError
from burstlane.model.workload.queue_address import QueueAddress, QueueReading

TIMEOUT_S = 5


class QueueError(BurstlaneError):
    """The queue could not be reached, or its answer made no sense."""


@dataclass(frozen=True)
class Message:
    """`fields` are a stream entry's, or SQS's message attributes. `deliveries` counts this one."""

    id: str
    body: bytes
    fields: Mapping[str, bytes]
    deliveries: int
    _receipt: Any = field(default=None, repr=False)


class Queue(Protocol):
    """Registered under the entry point group `burstlane.queues`."""

    def __init__(self, address: QueueAddress, secret: str | None) -> None: ...

    def read(self) -> QueueReading:
        """Changes nothing. Raises rather than guess zero."""

    def close(self) -> None: ...


@runtime_checkable
class Mailbox(Protocol):
    """A queue that also hands out its messages, each at least once."""

    def take(self) -> Message | None:
        """Waits for about a second. The message is hidden from others for `visibility`."""

    def hide(self, message: Message, seconds: float) -> None:
        """From now, and for at most `visibility`. Then it is delivered again."""

    def acknowledge(self, message: Message) -> None: ...

    def set_aside(self, message: Message) -> None:
        """Moves it to the dead letters."""
