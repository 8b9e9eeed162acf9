"""This module runs real Redis, and moto for SQS, with a producer's view of one new queue on
each.
"""

import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.programs import free_port, serving

REDIS_PASSWORD = "queue-password"
AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextmanager
def redis_server(host="127.0.0.1"):
    port = free_port()
    options = ["--bind", *{"127.0.0.1", host}, "--port", port, "--requirepass", REDIS_PASSWORD]
    with serving(["redis-server", *options, "--save", ""], port):
        yield f"redis://{host}:{port}/0"


@pytest.fixture(scope="session")
def redis_url():
    with redis_server() as url:
        yield url


@pytest.fixture(scope="session")
def sqs_url():
    port = free_port()
    moto = [sys.executable, "-P", Path(__file__).with_name("moto_sqs.py")]
    with serving([*moto, "-H", "127.0.0.1", "-p", port], port):
        yield f"http://127.0.0.1:{port}"


class RedisProducer:
    """This producer sends to a new queue in Redis."""

    secret = REDIS_PASSWORD

    def __init__(self, url, kind):
        import redis

        self.redis = redis.Redis.from_url(url, password=REDIS_PASSWORD)
        self.kind, self.key = kind, f"tasks-{uuid.uuid4().hex}"
        self.spec = {"url": url, kind: self.key, "secret": "QUEUE_PASSWORD"}

    def send(self, *bodies):
        with self.redis.pipeline() as batch:
            for body in bodies:
                if self.kind == "stream":
                    batch.xadd(self.key, {"body": body})
                else:
                    batch.rpush(self.key, body)
            batch.execute()

    def dead_letters(self):
        if self.kind == "stream":
            return [fields[b"body"] for _, fields in self.redis.xrange(f"{self.key}:dead")]
        return self.redis.lrange(f"{self.key}:dead", 0, -1)


class SqsProducer:
    """This producer sends to a new queue in SQS."""

    secret = None

    def __init__(self, url):
        import boto3

        self.sqs = boto3.Session().client("sqs", "eu-west-2", endpoint_url=url)
        self.name = f"tasks-{uuid.uuid4().hex}"
        self.url = self.sqs.create_queue(QueueName=self.name)["QueueUrl"]
        assert self.url.startswith(url)
        self.spec = {"url": self.url, "region": "eu-west-2"}

    def send(self, *bodies):
        for start in range(0, len(bodies), 10):
            batch = enumerate(bodies[start : start + 10])
            entries = [{"Id": str(index), "MessageBody": body} for index, body in batch]
            assert not self.sqs.send_message_batch(QueueUrl=self.url, Entries=entries).get("Failed")

    def dead_letters(self, suffix="-dead"):
        urls = self.sqs.list_queues(QueueNamePrefix=self.name + suffix).get("QueueUrls", ())
        replies = [
            self.sqs.receive_message(QueueUrl=url, VisibilityTimeout=0, MaxNumberOfMessages=10)
            for url in urls
        ]
        return [
            message["Body"].encode() for reply in replies for message in reply.get("Messages", ())
        ]


@pytest.fixture(params=["stream", "list", "sqs"])
def producer(request, monkeypatch):
    for name, value in (AWS_ENVIRONMENT | {"QUEUE_PASSWORD": REDIS_PASSWORD}).items():
        monkeypatch.setenv(name, value)
    if request.param == "sqs":
        return SqsProducer(request.getfixturevalue("sqs_url"))
    return RedisProducer(request.getfixturevalue("redis_url"), request.param)
