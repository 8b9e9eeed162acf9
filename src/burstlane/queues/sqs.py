"""This adapter reads Amazon SQS, with the keys in the queue's secret or the SDK's usual ones."""

import json
import math
import re
import time
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from burstlane.model.workload.queue_address import QueueAddress, QueueReading
from burstlane.queues.queue import TIMEOUT_S, Message, QueueError

_WAITING, _IN_FLIGHT = "ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"
_AWS_HOST = re.compile(r"(?:.*\.)?sqs(?:-fips)?\.([a-z0-9-]+)\.(?:vpce\.)?amazonaws\.com(?:\.cn)?")
# CloudWatch has one value a minute, and charges for each call.
_AGE_EVERY_S = 60
_DEAD_LETTERS_KEPT_S = 14 * 24 * 3600
_CONFIG = Config(
    connect_timeout=TIMEOUT_S, read_timeout=TIMEOUT_S, retries={"total_max_attempts": 2}
)


class SqsQueue:
    """Measures an SQS queue and hands out its messages."""

    def __init__(self, address: QueueAddress, secret: str | None) -> None:
        url = urlsplit(address.url)
        on_aws = _AWS_HOST.fullmatch(url.hostname or "")
        self._address, self._name = address, url.path.rpartition("/")[2]
        self._region = address.region or (on_aws[1] if on_aws else None)
        origin = f"{url.scheme}://{url.netloc}"
        # A server that is not Amazon's is the only one asked, for the age too.
        self._endpoints = {"sqs": origin, "cloudwatch": None if on_aws else origin}
        self._keys = _keys_in(secret, address)
        self._clients: dict[str, Any] = {}
        self._age: float | None = None
        self._age_due = 0.0

    def read(self) -> QueueReading:
        counts = self._attributes(_WAITING, _IN_FLIGHT)
        try:
            waiting, in_flight = int(counts[_WAITING]), int(counts[_IN_FLIGHT])
        except (KeyError, ValueError):
            raise QueueError(f"{self._address.url} gave no counts. Check the URL.") from None
        if not waiting:
            self._age = None
        elif time.monotonic() >= self._age_due:
            self._age, self._age_due = self._oldest_s(), time.monotonic() + _AGE_EVERY_S
        return QueueReading(waiting, in_flight, self._age)

    def take(self) -> Message | None:
        """Wait a second for a message, and hide it from others for `visibility`."""
        reply = self._call_queue(
            "receive_message",
            WaitTimeSeconds=1,
            VisibilityTimeout=math.ceil(self._address.visibility),
            AttributeNames=["All"],
            MessageAttributeNames=["All"],
        )
        for received in reply.get("Messages", ()):
            fields = {
                name: value.get("BinaryValue") or value.get("StringValue", "").encode()
                for name, value in received.get("MessageAttributes", {}).items()
            }
            deliveries = int(received["Attributes"]["ApproximateReceiveCount"])
            return Message(
                received["MessageId"], received["Body"].encode(), fields, deliveries, received
            )
        return None

    def hide(self, message: Message, seconds: float) -> None:
        receipt, timeout = message._receipt["ReceiptHandle"], math.ceil(seconds)
        self._call_queue(
            "change_message_visibility", ReceiptHandle=receipt, VisibilityTimeout=timeout
        )

    def acknowledge(self, message: Message) -> None:
        self._call_queue("delete_message", ReceiptHandle=message._receipt["ReceiptHandle"])

    def set_aside(self, message: Message) -> None:
        original = message._receipt
        copy = {"MessageBody": original["Body"]}
        if attributes := original.get("MessageAttributes"):
            copy["MessageAttributes"] = attributes
        if self._name.endswith(".fifo"):
            copy["MessageGroupId"] = original["Attributes"]["MessageGroupId"]
            copy["MessageDeduplicationId"] = message.id
        self._call("sqs", "send_message", QueueUrl=self._dead_letter_url(), **copy)
        self.acknowledge(message)

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def _dead_letter_url(self) -> str:
        """Return the dead-letter queue that is given, or the redrive policy's, or else make one."""
        if self._address.dead_letter:
            return self._address.dead_letter
        beside = self._address.url.rpartition("/")[0]
        if policy := self._attributes("RedrivePolicy").get("RedrivePolicy"):
            return f"{beside}/{json.loads(policy)['deadLetterTargetArn'].rpartition(':')[2]}"
        stem, dot, fifo = self._name.partition(".")
        name = f"{stem[:70]}-dead{dot}{fifo}"
        settings = {"MessageRetentionPeriod": str(_DEAD_LETTERS_KEPT_S)}
        if fifo:
            settings["FifoQueue"] = "true"
        with suppress(QueueError):  # It may exist already. If it does not, sending says so.
            self._call("sqs", "create_queue", QueueName=name, Attributes=settings)
        return f"{beside}/{name}"

    def _oldest_s(self) -> float | None:
        """Ask CloudWatch for the oldest message's age. Scaling works without, so None is fine."""
        now = datetime.now(timezone.utc)
        try:
            points = self._call(
                "cloudwatch",
                "get_metric_statistics",
                Namespace="AWS/SQS",
                MetricName="ApproximateAgeOfOldestMessage",
                Dimensions=[{"Name": "QueueName", "Value": self._name}],
                StartTime=now - timedelta(minutes=5),
                EndTime=now + timedelta(minutes=1),
                Period=60,
                Statistics=["Maximum"],
            ).get("Datapoints")
        except QueueError:
            return None
        return (
            float(max(points, key=lambda point: point["Timestamp"])["Maximum"]) if points else None
        )

    def _attributes(self, *names: str) -> dict[str, str]:
        return dict(
            self._call_queue("get_queue_attributes", AttributeNames=names).get("Attributes", {})
        )

    def _call_queue(self, operation: str, **arguments: Any) -> Any:
        return self._call("sqs", operation, QueueUrl=self._address.url, **arguments)

    def _call(self, service: str, operation: str, **arguments: Any) -> Any:
        try:
            if service not in self._clients:
                self._clients[service] = boto3.Session(**self._keys).client(
                    service, self._region, endpoint_url=self._endpoints[service], config=_CONFIG
                )
            return getattr(self._clients[service], operation)(**arguments)
        except (BotoCoreError, ClientError) as error:
            raise QueueError(f"SQS queue {self._address.url}: {str(error)[:300]}") from None


def _keys_in(secret: str | None, address: QueueAddress) -> dict[str, str]:
    if secret is None:
        return {}
    parts = secret.strip().split(":")
    if len(parts) not in (2, 3) or not all(re.fullmatch(r"[!-~]+", part) for part in parts):
        raise QueueError(
            f"The secret {address.secret} has to hold ACCESS_KEY_ID:SECRET_ACCESS_KEY, "
            "and then :SESSION_TOKEN if there is one."
        )
    names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
    return dict(zip(names, parts, strict=False))
