"""The shared endpoint routes by model, and calling keys are held to their services and rates."""

import json
import random
import tracemalloc

import pytest

from burstlane.gateway import spool
from burstlane.gateway.model_finder import FormModelFinder, JsonModelFinder
from burstlane.model.wire.gateway import token_digest
from tests.support.gateways import TOKEN, read_all, reply_on, until

KEY = {"Authorization": "Bearer the-key"}
PATH = "/v1/chat/completions"


def add_key(control, per_minute=None):
    key = {"name": "app:1", "team": "nlp", "services": ["chat"], "per_minute": per_minute}
    control.callers[token_digest("the-key")] = {"teams": [], "expires": None, "key": key}


def asking(model, text=""):
    return json.dumps({"messages": [{"content": text}], "model": model})


@pytest.fixture
def two_models(gateway, control, replica):
    add_key(control)
    gateway.serve(replica("a"), models=["lab/small"], public=False)
    gateway.serve(replica("b"), name="coder", models=["large"], public=False)
    return gateway


def found_in(finder, body, size):
    parts = (body[start : start + size] for start in range(0, len(body), size))
    return next((model for part in parts if (model := finder.feed(part)) is not None), None)


def test_only_the_requests_own_model_is_found_however_the_body_is_cut():
    draw = random.Random(0)
    words = ['"model": "text"', "\\", '"', "{", "}", "é", "\n", "x" * 700]
    for _ in range(60):
        decoys = [{"model": "inner", "text": "".join(draw.choices(words, k=9))} for _ in range(4)]
        members = [("model", "lab/small"), ("messages", decoys), ('a"model', "b"), ("c", "model")]
        draw.shuffle(members)
        body = json.dumps(dict(members), indent=draw.choice([None, 1])).replace("/", "\\/").encode()
        for size in (7, 1000, len(body)):
            assert found_in(JsonModelFinder(), body, size) == "lab/small"
    assert found_in(JsonModelFinder(), b'{"tools": [{"model": "x"}], "model": null}', 1) is None


@pytest.mark.parametrize("size", [1, 10_000])
def test_a_forms_model_is_found_after_a_file_that_looks_like_one(size):
    field = b'Content-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    decoy = b"\r\n" + field % (b"model", b"decoy")
    body = b"--b\r\n%b--b\r\n%b--b--" % (field % (b"file", decoy), field % (b"model", b"whisper"))
    assert found_in(FormModelFinder(b"b"), body, size) == "whisper"


def test_openais_client_reaches_each_model_that_its_key_may_use(two_models):
    from openai import AuthenticationError, NotFoundError, OpenAI

    def client(key):
        return OpenAI(base_url=f"{two_models.url}/v1", api_key=key, max_retries=0)

    member, app = client(TOKEN), client("the-key")
    assert [model.id for model in member.models.list()] == ["lab/small", "large"]
    assert [model.id for model in app.models.list()] == ["lab/small"]
    assert app.models.retrieve("lab/small").owned_by == "nlp"
    told = member.chat.completions.create(model="large", messages=[])
    assert (told.replica, told.path) == ("b", PATH) and "Authorization" not in told.headers
    sound = ("a.wav", b"sound" * 100_000)
    assert app.audio.transcriptions.create(model="lab/small", file=sound).replica == "a"
    with pytest.raises(NotFoundError, match="no model 'large' that you may use"):
        app.chat.completions.create(model="large", messages=[])
    with pytest.raises(AuthenticationError):
        client("wrong").chat.completions.create(model="large", messages=[])


def test_a_key_can_do_nothing_else_at_the_gateway(two_models, replica):
    two_models.serve(replica("c"), team="other", public=False, models=["lab/small"])
    for path in ("/coder/", "/-/metrics", "/chat/"):
        assert two_models.ask("GET", path, headers=KEY).status == 403
    assert two_models.ask("POST", PATH, asking("lab/small"), KEY).status == 404
    assert two_models.ask("GET", "/v1/models").status == 401


def test_a_request_with_no_model_is_told_so(two_models):
    for body in (None, "{}", "not json"):
        assert two_models.ask("POST", PATH, body, KEY).json["error"]["code"] == "no-model"
    assert two_models.ask("GET", "/v1/realtime?model=lab/small", headers=KEY).json["replica"] == "a"


def test_a_key_is_held_to_its_rate_and_its_use_is_counted(two_models, control):
    add_key(control, per_minute=2)
    two_models.catch_up()
    replies = [two_models.ask("POST", PATH, asking("lab/small"), KEY) for _ in range(3)]
    assert [reply.status for reply in replies] == [200, 200, 429]
    assert 1 <= int(replies[2].getheader("Retry-After")) <= 30
    assert two_models.ask("GET", "/chat/", headers=KEY).status == 429
    until(lambda: control.used("requests") == 2)
    assert {line["key"] for batch in control.usage.values() for line in batch["lines"]} == {"app:1"}
    assert control.used("busy_s") > 0


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_with_its_model_last_arrives_whole_in_little_memory(
    either_loop, replica, chunked
):
    target = replica(script=lambda request: request.reply(200, b"{}"))
    either_loop.serve(target, models=["small"])
    body = asking("small", random.Random(0).randbytes(4_000_000).hex()).encode()
    tracemalloc.start()
    try:
        length = {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": len(body)}
        connection = either_loop.send("POST", PATH, None, length)
        connection.send(b"%x\r\n" % len(body) if chunked else b"")
        connection.send(memoryview(body)[:-30])
        until(lambda: either_loop.gateway.proxy.spool_space.used > len(body) - 300_000)
        assert tracemalloc.get_traced_memory()[1] < len(body) / 2
    finally:
        tracemalloc.stop()
    connection.send(body[-30:] + (b"\r\n0\r\n\r\n" if chunked else b""))
    assert reply_on(connection).status == 200 and target.seen[0].body == body
    assert either_loop.gateway.proxy.spool_space.used == 0


def test_a_body_past_the_limits_is_refused(gateway, replica, monkeypatch):
    gateway.serve(replica(), models=["small"], max_body_bytes=2_000_000)
    head = b"POST /v1/x HTTP/1.1\r\nContent-Length: %d\r\n\r\n"
    assert read_all(gateway.raw(head % 2_000_001)).startswith(b"HTTP/1.1 413")
    monkeypatch.setattr(spool, "MAX_SPOOLED_BYTES", 0)
    assert read_all(gateway.raw(head % 10**6 + b" " * 600_000)).startswith(b"HTTP/1.1 503")


def test_a_session_keeps_its_replica_while_that_has_room(gateway, replica):
    def asked(session, path="/chat/"):
        return gateway.send("GET", path, headers={"X-Session-Id": session})

    replicas = {name: replica(name) for name in "abc"}
    gateway.serve(*replicas.values(), concurrency=1)
    homes = {f"s{n}": reply_on(asked(f"s{n}")).json["replica"] for n in range(20)}
    assert set(homes.values()) == set("abc")
    gateway.serve(*replicas.values(), replica("d"), concurrency=1)
    assert {session: reply_on(asked(session)).json["replica"] for session in homes} == homes
    held = asked("s0", "/chat/held")
    until(lambda: gateway.service().meter.in_flight)
    assert reply_on(asked("s0")).json["replica"] != homes["s0"]
    replicas[homes["s0"]].go.set()
    assert reply_on(held).json["headers"]["X-Session-Id"] == "s0"


def test_a_session_leaves_a_replica_that_has_all_it_can_carry(gateway, replica):
    """The scaler has found that a replica carries one request, though it accepts more."""

    def hold_one_more():
        held.append(gateway.send("GET", "/chat/held", headers={"X-Session-Id": "one"}))
        until(lambda: len(first.seen) + len(second.seen) == len(held))
        return len(first.seen), len(second.seen)

    first, second, held = replica("a"), replica("b", home=False), []
    gateway.serve(first, second, concurrency=8, fill=1)
    assert [hold_one_more() for _ in range(3)] == [(1, 0), (1, 1), (1, 2)]
    first.go.set()
    second.go.set()
    assert {reply_on(connection).status for connection in held} == {200}


@pytest.mark.parametrize("headers", [KEY, {}])
@pytest.mark.parametrize("end", ["leaves", "times out", "fails"])
def test_a_request_that_does_not_succeed_is_charged_its_time(gateway, replica, end, headers):
    add_key(gateway.control)
    only = replica(script=(lambda request: request.reply(500, b"")) if end == "fails" else None)
    gateway.serve(only, timeout_s=0.01 if end == "times out" else 600)
    connection = gateway.send("POST", "/chat/held", b"", headers)
    until(lambda: only.seen)
    if end == "leaves":
        connection.close()
    else:
        assert reply_on(connection).status >= 500
    until(lambda: not gateway.service().meter.in_flight)
    gateway.close()
    [line] = [line for batch in gateway.control.usage.values() for line in batch["lines"]]
    assert (line["key"], line["requests"]) == ("app:1" if headers else "", 0) and line["busy_s"] > 0
