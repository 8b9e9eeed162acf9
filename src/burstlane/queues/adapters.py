"""This module finds the adapter for a queue's address."""

import os
from importlib.metadata import EntryPoint, entry_points

from burstlane.model.errors import InputError, near_miss
from burstlane.model.workload.queue_address import QueueAddress
from burstlane.queues.queue import Queue

_GROUP = "burstlane.queues"
# A job that is only lent burstlane's source has none of its entry points.
_BUILT_IN = {
    "prometheus": "burstlane.queues.prometheus:PrometheusQueue",
    "redis": "burstlane.queues.redis:redis_queue",
    "sqs": "burstlane.queues.sqs:SqsQueue",
}
_CLIENTS = {"sqs": ("boto3", "aws"), "redis": ("redis", "redis")}


def open_queue(address: QueueAddress, secret: str | None = None) -> Queue:
    """Return a queue's adapter. It makes no call, so it can check that a client is installed."""
    known = {name: EntryPoint(name, value, _GROUP) for name, value in _BUILT_IN.items()}
    known |= {entry.name: entry for entry in entry_points(group=_GROUP)}
    if address.type not in known:
        raise InputError(
            f"No queue type {address.type!r} is installed. {near_miss(address.type, known)}"
        )
    try:
        adapter = known[address.type].load()
    except ImportError as error:
        package, extra = _CLIENTS.get(address.type, (error.name, None))
        fix = f"Install burstlane with its `{extra}` extra." if extra else "Install it."
        if "BURSTLANE_QUEUE" in os.environ:
            fix = "Add it to the workload's `requirements`."
        raise InputError(f"A {address.type} queue needs `{package}`. {fix}") from None
    queue: Queue = adapter(address, secret)
    return queue
