"""Each limit in docs/reference/limits.md is refused before the work that it would cause."""

import json
from contextlib import closing, contextmanager

import pytest

from burstlane.client import Client, InputError
from burstlane.control.credentials import scoped_token
from burstlane.db.database import Database
from burstlane.model import limits
from burstlane.storage.software import code
from tests.support.access import call, new_token
from tests.support.live import until
from tests.support.policy import home
from tests.support.sockets import head, refusal_on, sent

DIGITS = list(range(10))


@contextmanager
def limited(server, **values):
    def load(**config):
        file = server.folder / "burstlane.yaml"
        file.write_text(json.dumps({"pools": {"home": home(gpus=0)}, **config}))
        server.client.reload()

    load(limits=values)
    try:
        yield
    finally:
        load()


def first_refusal(url, status=200, **options):
    replies = (call(url, **options) for _ in range(500))
    return next(reply for reply in replies if reply.status != status)


@pytest.mark.parametrize(
    ("line", "length", "limit"),
    [
        ("POST /v1/workloads", 6_010_001, "6.01 MB"),
        (f"PUT /v1/code/{'0' * 64}", 120_480_001, "120 MB"),
        ("POST /v1/sign-in/token", 4097, "4.1 kB"),
    ],
)
def test_a_body_is_refused_before_any_of_it_is_sent(server, line, length, limit):
    refusal = refusal_on(sent(server, head(server, line, length)))
    assert refusal == (413, f"The body is over the limit of {limit}.")


def test_a_body_has_to_say_how_long_it_is(server):
    chunked = head(server, "POST /v1/workloads").replace(
        b"Content-Length: 0", b"Transfer-Encoding: chunked"
    )
    assert refusal_on(sent(server, chunked))[0] == 411


def test_headers_are_refused_before_their_end(server):
    status, message = refusal_on(sent(server, b"GET / HTTP/1.1\r\nA: ".ljust(65_536, b"a")))
    assert status == 431 and "65,536 bytes" in message
    assert call(f"{server.url}/v1/server", token=server.token, A="a" * 65_000).status == 200


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"shards": 10_001}, "shards: .* 10000"),
        ({"shards": 1001, "sweep": {"a": DIGITS}}, "10,010 tasks; the limit is 10,000"),
        ({"sweep": {f"k{n}": DIGITS for n in range(32)}}, "tasks; the limit is 10,000"),
        ({"sweep": {f"k{n}": 1 for n in range(33)}}, "sweep: .* 32"),
        ({"nodes": 1025}, "nodes: .* 1024"),
        ({"retries": 101}, "retries: .* 100"),
        ({"sidecars": [{"run": "a"}] * 17}, "sidecars: .* 16"),
        ({"paths": [f"/{n}" for n in range(101)]}, "paths: .* 100"),
        ({"env": {f"k{n}": 1 for n in range(1001)}}, "env: .* 1000"),
        ({"run": "a" * 100_001}, "run: .* 100,000 bytes"),
        ({"name": "a" * 64}, "name: .* 63"),
        ({"timeout": "367d"}, "timeout: .* 366d"),
        ({"run": "a" * 1_000_001}, "limit of 1 MB"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_a_workload_over_a_limit_is_refused_whole(server, keys, message):
    with pytest.raises(InputError, match=message):
        server.client.submit({"run": "true"} | keys)
    assert server.client.workloads(ended_too=True) == []


@pytest.mark.parametrize(
    ("count", "shards", "message"), [(101, 1, "100 workloads"), (2, 5001, "10,000 tasks")]
)
def test_a_files_workloads_count_together(server, count, shards, message):
    text = "---\n".join(f"name: j{n}\nrun: a\nshards: {shards}\n" for n in range(count))
    reply = call(f"{server.url}/v1/workloads", "POST", server.token, {"text": text})
    assert reply.status == 422 and message in reply.text


def test_a_folder_is_refused_before_it_is_read(server, monkeypatch):
    file = server.write("large", {"a": "", "b": ""}, run="true")
    monkeypatch.setattr(code, "_add", None)
    with (file.parent / "weights").open("wb") as weights:
        weights.truncate(limits.MAX_CODE_BYTES)
    with pytest.raises(InputError, match=r"100 MB in 20,000 files\. The largest so far is weights"):
        server.client.submit(file)
    monkeypatch.setattr(code, "MAX_CODE_FILES", 1)
    with pytest.raises(InputError, match=r"in 1 files\. The largest so far is a "):
        server.client.submit(file)


def test_a_page_has_a_limit(server):
    reply = call(f"{server.url}/v1/workloads?limit=1001", token=server.token)
    assert reply.status == 422 and "1000" in reply.text


def test_an_empty_filter_filters_nothing(server):
    reply = call(f"{server.url}/nodes?pool=", token=server.token)
    assert reply.status == 200 and "home" in reply.text


def test_a_caller_over_the_rate_is_told_to_wait_and_holds_up_nobody_else(server):
    url, token = f"{server.url}/v1/server", new_token(server.client, "eager", default="viewer")
    with closing(Database(server.home / "burstlane.db")) as database:
        nodes = scoped_token(database.secret, "node/n")
    with limited(server, requests_per_second=1), Client(server.url, token) as client:
        reply = first_refusal(url, token=token)
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
        assert "limits.requests_per_second" in reply.text
        page = first_refusal(url, token=token, Accept="text/html")
        assert (page.status, page.headers["Retry-After"]) == (429, "1") and "<html" in page.text
        assert client.server()["url"] == server.url  # It waits its turn.

        assert call(url, token=server.token).status == call(f"{server.url}/healthz").status == 200
        syncs = [call(f"{server.url}/v1/nodes/n/sync", "POST", nodes, {}) for _ in range(15)]
        assert {reply.status for reply in syncs} == {200}


def test_after_failed_sign_ins_an_address_can_not_try_the_root_token(server):
    url, token = f"{server.url}/v1/server", new_token(server.client, "calm", default="viewer")
    there = {"source": "127.0.0.7"}
    with limited(server, failed_sign_ins_per_minute=1):
        reply = first_refusal(url, 401, token="wrong", **there)
        assert reply.status == 429 and "failed from 127.0.0.7" in reply.text
        assert call(url, token=server.token, **there).status == 429
        assert call(url, token=token, **there).status == 200

        # From where it has worked before, it goes on working.
        assert first_refusal(url, 401, token="wrong").status == 429
        assert call(url, token=server.token).status == 200


def test_one_callers_uploads_have_a_limit_together(server):
    upload = head(server, f"PUT /v1/code/{'0' * 64}", 120_000_000)
    url = f"{server.url}/v1/code/{'0' * 64}"
    with sent(server, upload), sent(server, upload):
        call(f"{server.url}/v1/server", token=server.token)  # By now it has seen both.
        status, message = refusal_on(sent(server, upload))
        assert status == 429 and "250 MB of uploads at once" in message
    assert until(lambda: call(url, "PUT", server.token, "a" * 10_000_001).status == 422)
