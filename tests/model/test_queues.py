"""These tests cover the `queue` section of a worker's file."""

import json

import pytest

from burstlane.model.errors import InputError
from burstlane.model.workload.queue_address import QueueAddress
from burstlane.model.workload.queues import QueueSpec
from burstlane.model.yaml.documents import only_tree, validate

SQS = "https://sqs.eu-west-2.amazonaws.com/123456789012/tasks"


def parse(data):
    return validate(QueueSpec, only_tree(json.dumps(data), "queue.yaml"), None)


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (SQS, "sqs"),
        ({"url": "rediss://cache:6380/2", "list": "jobs"}, "redis"),
        ({"url": "http://prometheus:9090/", "query": "sum(depth)"}, "prometheus"),
    ],
)
def test_the_type_follows_from_the_keys_and_survives_storage(data, kind):
    spec = parse(data)
    assert QueueSpec.model_validate_json(spec.model_dump_json()) == spec
    assert QueueAddress.from_json(spec.address().as_json()) == spec.address()
    assert spec.address().type == kind


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"url": "redis://:hunter2@cache", "list": "a"}, "can't hold a password. Use `secret`"),
        ({"url": "redis://cache"}, "either `stream` or `list`"),
        ({"url": "redis://cache", "list": "a", "query": "up"}, "for prometheus, not redis"),
        ({"url": "redis://cache", "list": "a", "dead_letter": "a"}, "the queue itself"),
        ({"url": "redis://cache?db=1", "list": "a"}, "not a queue's URL"),
        ({"url": "http://prometheus:9090"}, "add `query`"),
        ({"url": "unix://socket", "type": "redis", "list": "a"}, "begin it with redis://"),
        ({"url": SQS, "visibility": "13h"}, "from 1s to 12h"),
        ({"url": SQS, "dead_letter": "dead"}, "ACCOUNT/NAME"),
    ],
)
def test_mistakes_name_their_fix(data, message):
    with pytest.raises(InputError, match=message) as error:
        parse(data)
    assert "hunter2" not in str(error.value)


def test_an_allowed_url_covers_only_what_lies_below_it():
    spec = parse(SQS)
    assert spec.within([SQS]) and spec.within([SQS.removesuffix("tasks")])
    assert not spec.within([SQS.removesuffix("ks"), "https://sqs.eu-west-2.amazonaws.co"])
