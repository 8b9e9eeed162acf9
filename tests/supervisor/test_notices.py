import json
import threading
import time
from datetime import UTC, datetime
from email.utils import formatdate

import pytest

from burstlane.model.errors import InputError
from burstlane.supervisor.notices import watch_notices
from tests.support.metadata import aws_service, metadata_service, orders_on


def watch(cloud, url):
    notices, warnings, stop = [], [], threading.Event()
    give_up = threading.Timer(30, stop.set)
    give_up.start()
    watch_notices(orders_on(cloud), url, notices.append, warnings.append, stop, poll_s=0.001)
    give_up.cancel()
    return notices, warnings


def in_turn(*replies):
    waiting = list(replies)
    return lambda *_: waiting.pop(0)


def test_k6_repeated_401s_are_survived_with_a_warning():
    with aws_service(refusals=5) as (url, log):
        notices, warnings = watch("aws", url)
    assert notices == [pytest.approx(120, abs=30)]
    assert len(warnings) == 1
    assert "401" in warnings[0]
    assert log == [401] * 5 + [200]


def test_aws_keeps_its_token_and_renews_an_expired_one_quietly():
    notice = json.dumps({"action": "stop", "time": datetime(2020, 1, 1, tzinfo=UTC).isoformat()})
    reply = in_turn((200, "a"), (404, ""), (404, ""), (401, ""), (200, "b"), (200, notice))
    tokens = []

    def answer(method, path, headers):
        if "/maintenance/" in path:
            return 200, "[]"
        tokens.append(headers.get("X-aws-ec2-metadata-token", method))
        return reply()

    with metadata_service(answer) as url:
        assert watch("aws", url) == ([0], [])
    assert tokens == ["PUT", "a", "a", "a", "PUT", "b"]


def test_aws_notice_with_an_unreadable_time_still_counts():
    replies = [(200, "t"), (200, "[]"), (200, "{}"), (200, '{"action": "terminate", "time": "x"}')]
    with metadata_service(in_turn(*replies)) as url:
        notices, warnings = watch("aws", url)
    assert notices == [120]
    assert "not a JSON object" in warnings[0]


def test_gcp_warns_once_for_each_spell_of_trouble():
    reply = in_turn(None, (503, ""), (200, "FALSE"), (200, "<html>"), (200, "TRUE\n"))

    def answer(method, path, headers):
        if path.endswith("/maintenance-event"):
            return 200, "NONE"
        right = path.endswith("/instance/preempted") and headers["Metadata-Flavor"] == "Google"
        return reply() if right else (403, "")

    with metadata_service(answer) as url:
        notices, warnings = watch("gcp", url)
    assert notices == [30]
    assert len(warnings) == 2


@pytest.mark.parametrize("ahead_s", [1000, 0])
def test_azure_heeds_only_this_machines_eviction(ahead_s):
    def events(kind, name, start):
        event = {"EventType": kind, "Resources": [name], "NotBefore": start}
        return 200, json.dumps({"Events": [event]})

    far = formatdate(time.time() + 5000, usegmt=True)
    ours = formatdate(time.time() + ahead_s, usegmt=True) if ahead_s else ""
    reply = in_turn(
        (200, '{"Events": []}'),
        events("Freeze", "vm-1", far),
        events("Preempt", "vm-10", far),
        events("Preempt", "VM-1", ours),
    )

    def answer(method, path, headers):
        if headers["Metadata"] != "true":
            return 400, ""
        return (200, "vm-1") if "/compute/name" in path else reply()

    with metadata_service(answer) as url:
        assert watch("azure", url) == ([pytest.approx(ahead_s, abs=30)], [])


def scheduled_on_aws(ahead_s, state="active"):
    start = time.strftime("%d %b %Y %H:%M:%S GMT", time.gmtime(time.time() + ahead_s))
    return json.dumps([{"Code": "instance-retirement", "NotBefore": start, "State": state}])


def scheduled_on_azure(ahead_s, kind, name="vm-1"):
    start = formatdate(time.time() + ahead_s, usegmt=True)
    return json.dumps({"Events": [{"EventType": kind, "Resources": [name], "NotBefore": start}]})


@pytest.mark.parametrize("cloud", ["aws", "gcp", "azure"])
def test_maintenance_that_stops_this_machine_drains_it_once_it_is_near(cloud):
    replies = {
        "aws": [
            "[]",
            scheduled_on_aws(14 * 86400),
            scheduled_on_aws(60, "canceled"),
            scheduled_on_aws(890),
        ],
        "gcp": ["NONE", "MIGRATE_ON_HOST_MAINTENANCE", "TERMINATE_ON_HOST_MAINTENANCE"],
        "azure": [
            scheduled_on_azure(60, "Freeze"),
            scheduled_on_azure(60, "Reboot", "vm-2"),
            scheduled_on_azure(7 * 86400, "Redeploy"),
            scheduled_on_azure(890, "Redeploy"),
        ],
    }[cloud]

    def answer(method, path, headers):
        if "maintenance" in path or "scheduledevents" in path:
            return 200, replies.pop(0)
        if "instance-action" in path:
            return 404, ""
        return 200, "FALSE" if "preempted" in path else "vm-1"

    with metadata_service(answer) as url:
        assert watch(cloud, url) == ([pytest.approx(870, abs=30)], [])
    assert replies == []


def test_it_ends_when_told_to():
    stop, notices = threading.Event(), []

    def answer(*_):
        stop.set()
        return 200, "FALSE"

    with metadata_service(answer) as url:
        watch_notices(orders_on("gcp"), url, notices.append, notices.append, stop, poll_s=3600)
    assert notices == []


@pytest.mark.parametrize(
    ("cloud", "url", "poll_s"),
    [("aws", "", 1), ("aws", None, 1), ("aws", "127.0.0.1", 1), ("aws", "", 0)],
)
def test_bad_settings_are_refused(cloud, url, poll_s):
    stop = threading.Event()
    stop.set()
    with pytest.raises(InputError):
        watch_notices(orders_on(cloud), url, print, print, stop, poll_s)
