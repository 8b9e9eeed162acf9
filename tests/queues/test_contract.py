"""What every queue that hands out messages has to do, and what is special to each."""

import json
from contextlib import closing
from datetime import UTC, datetime

import pytest

from burstlane.model.workload.queues import QueueSpec
from burstlane.queues.adapters import open_queue
from burstlane.queues.queue import QueueError
from tests.support.live import until
from tests.support.programs import free_port

pytestmark = pytest.mark.queue


def only(*kinds):
    return pytest.mark.parametrize("producer", kinds, indirect=True)


def opened(producer, **changes):
    address = QueueSpec.model_validate(producer.spec | changes).address()
    return open_queue(address, producer.secret)


def counts(queue):
    reading = queue.read()
    return reading.waiting, reading.in_flight


def test_a_message_waits_then_flies_then_is_gone(producer):
    with closing(opened(producer)) as queue:
        assert counts(queue) == (0, 0)
        producer.send("first", "second é")
        assert counts(queue) == (2, 0)
        first = queue.take()
        assert (first.body, first.deliveries, counts(queue)) == (b"first", 1, (1, 1))
        second = queue.take()
        assert second.body.decode() == "second é"
        assert queue.take() is None
        queue.acknowledge(first)
        queue.acknowledge(second)
        assert counts(queue) == (0, 0)


def test_a_dead_workers_message_goes_to_another(producer):
    producer.send("task")
    assert opened(producer, visibility=1).take().deliveries == 1
    heir = opened(producer, visibility=1)
    assert sum(counts(heir)) == 1
    again = until(heir.take)
    assert (again.body, again.deliveries) == (b"task", 2)


def test_setting_aside_keeps_the_message_and_empties_the_queue(producer):
    producer.send("poison")
    queue = opened(producer)
    queue.set_aside(queue.take())
    assert (producer.dead_letters(), counts(queue)) == ([b"poison"], (0, 0))


@only("stream", "list")
def test_a_worker_that_lost_its_message_cannot_release_it(producer):
    producer.send("task")
    slow, heir = opened(producer), opened(producer)
    lost = slow.take()
    slow.hide(lost, 0)
    assert until(heir.take).deliveries == 2
    slow.hide(lost, 0)
    assert slow.take() is None


@only("stream")
def test_a_stream_with_no_lag_figure_is_counted(producer):
    queue = opened(producer)
    producer.send("a", "b", "c", "d")
    queue.acknowledge(queue.take())
    producer.redis.xdel(producer.key, producer.redis.xrange(producer.key)[2][0])
    assert producer.redis.xinfo_groups(producer.key)[0]["lag"] is None
    assert counts(queue) == (2, 0)


@only("stream")
def test_a_streams_age_is_its_oldest_undelivered_entrys(producer):
    now_ms = producer.redis.time()[0] * 1000
    for age_s in (9000, 3000):
        producer.redis.xadd(producer.key, {"task": "x"}, id=f"{now_ms - age_s * 1000}-0")
    queue = opened(producer)
    assert 9000 <= queue.read().oldest_s < 9600
    assert queue.take().fields == {"task": b"x"}
    assert 3000 <= queue.read().oldest_s < 3600


@only("stream")
def test_an_entry_deleted_in_flight_does_not_keep_workers_alive(producer):
    producer.send("task")
    queue = opened(producer)
    message = queue.take()
    producer.redis.xdel(producer.key, message.id)
    queue.hide(message, 0)
    assert (queue.take(), counts(queue)) == (None, (0, 0))


@only("list")
def test_a_list_counts_what_other_consumers_have_in_flight(producer):
    producer.send("a", "b")
    producer.redis.lmove(producer.key, f"{producer.key}:busy")
    assert counts(opened(producer, processing_list=f"{producer.key}:busy")) == (1, 1)


@only("list")
def test_what_cannot_be_read_is_an_error_and_not_zero(producer):
    producer.send("a")
    with pytest.raises(QueueError, match=r"is no stream\. Check `stream` or `list`"):
        opened(producer, list=None, stream=producer.key).read()
    with pytest.raises(QueueError, match=r"Redis at redis://127\.0\.0\.1"):
        opened(producer, url=f"redis://127.0.0.1:{free_port()}").read()
    producer.secret = "wrong-password"
    with pytest.raises(QueueError, match="password") as refusal:
        opened(producer).read()
    assert producer.secret not in str(refusal.value)


@only("sqs")
def test_sqs_takes_the_age_from_cloudwatch_and_follows_a_redrive_policy(producer, sqs_url):
    import boto3

    boto3.Session().client("cloudwatch", "eu-west-2", endpoint_url=sqs_url).put_metric_data(
        Namespace="AWS/SQS",
        MetricData=[
            {
                "MetricName": "ApproximateAgeOfOldestMessage",
                "Dimensions": [{"Name": "QueueName", "Value": producer.name}],
                "Timestamp": datetime.now(UTC),
                "Value": 420,
            }
        ],
    )
    producer.sqs.create_queue(QueueName=f"{producer.name}-theirs")
    target = f"arn:aws:sqs:eu-west-2:123456789012:{producer.name}-theirs"
    policy = json.dumps({"deadLetterTargetArn": target, "maxReceiveCount": 9})
    producer.sqs.set_queue_attributes(QueueUrl=producer.url, Attributes={"RedrivePolicy": policy})
    producer.send("poison")
    queue = opened(producer)
    assert queue.read().oldest_s == 420
    queue.set_aside(queue.take())
    assert producer.dead_letters("-theirs") == [b"poison"]
    with pytest.raises(QueueError, match="does not exist"):
        opened(producer, url=f"{producer.url}-typo").read()


@only("sqs")
def test_sqs_is_asked_with_the_teams_own_keys_if_it_has_a_secret(producer):
    producer.send("a")
    producer.secret, signed = "TEAMKEY:team-secret:team-token\n", []
    queue = opened(producer, secret="SQS_KEYS")
    assert counts(queue) == (1, 0)
    events = queue._clients["sqs"].meta.events
    events.register("before-send", lambda request, **_: signed.append(request.headers))
    assert queue.take().body == b"a"
    assert b"Credential=TEAMKEY/" in signed[0]["Authorization"]
    assert signed[0]["X-Amz-Security-Token"] == b"team-token"
    producer.secret = "only-half"
    with pytest.raises(QueueError, match="SQS_KEYS has to hold ACCESS_KEY_ID:") as refusal:
        opened(producer, secret="SQS_KEYS")
    assert producer.secret not in str(refusal.value)
