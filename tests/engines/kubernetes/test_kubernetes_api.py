"""These tests cover credentials and watches, against a scripted server on loopback."""

import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from urllib.parse import parse_qsl, urlsplit

import pytest

from burstlane.engines.kubernetes.api import KubernetesApi
from burstlane.engines.kubernetes.credentials import sign_in
from burstlane.engines.kubernetes.watch import Watch
from burstlane.model.errors import BurstlaneError
from tests.support.live import until


def thing(name):
    return {"metadata": {"uid": name, "resourceVersion": "7"}}


class Handler(BaseHTTPRequestHandler):
    """This handler plays an API server, with the answers that the test has set."""

    def do_GET(self):
        server, query = self.server, dict(parse_qsl(urlsplit(self.path).query))
        server.tokens.append(self.headers["Authorization"])
        self.send_response(server.status)
        self.end_headers()
        if "watch" in query:
            while event := server.events.get():
                self.wfile.write(json.dumps(event, ensure_ascii=False).encode() + b"\n")
            return
        at = int(query.get("continue", 0))
        more = {"continue": str(at + 1)} if server.names[at + 1 :] else {}
        items = [thing(name) for name in server.names[at : at + 1]]
        page = {"metadata": {"resourceVersion": "5"} | more, "items": items}
        self.wfile.write(json.dumps(page).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.status, made.names, made.tokens, made.events = 200, ["a", "b"], [], SimpleQueue()
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.events.put(None)
        made.shutdown()


@pytest.fixture
def kubeconfig(server, tmp_path):
    def write(name="config", **user):
        whole = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
            "users": [{"name": "u", "user": user}],
        }
        (tmp_path / name).write_text(json.dumps(whole))
        return str(tmp_path / name)

    port = server.server_port
    return write


@pytest.fixture
def watch(kubeconfig):
    api = KubernetesApi(partial(sign_in, kubeconfig(token="t"), None))
    made = Watch(api, "/things", {}, lambda item: item["metadata"]["uid"])
    yield made
    made.close()
    api.close()


def plugin(script):
    version = "client.authentication.k8s.io/v1"
    return {"apiVersion": version, "command": "sh", "args": ["-c", script]}


def problem_of(watch):
    try:
        watch.items()
    except BurstlaneError as error:
        return str(error)


def test_a_watch_follows_pages_changes_and_an_expiry(server, watch):
    assert watch.items() == ["a", "b"]
    server.events.put({"type": "ADDED", "object": thing("line\u2028break")})
    server.events.put({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "8"}}})
    server.events.put({"type": "DELETED", "object": thing("a")})
    until(lambda: watch.items() == ["b", "line\u2028break"])
    server.names = ["c"]
    server.events.put({"type": "ERROR", "object": {"code": 410, "message": "too old"}})
    server.events.put(None)
    until(lambda: watch.items() == ["c"])


def test_an_outage_is_an_error_and_never_an_empty_cluster(server, watch):
    assert watch.items() == ["a", "b"]
    server.status = 503
    server.events.put(None)
    server.events.put(None)
    assert "503" in until(lambda: problem_of(watch))
    server.status, server.names = 200, ["c"]
    until(lambda: not problem_of(watch))
    assert watch.items() == ["c"]


@pytest.mark.parametrize(("year", "runs"), [(2001, 2), (2999, 1)])
def test_a_plugin_is_run_again_only_when_its_token_has_expired(
    kubeconfig, server, tmp_path, year, runs
):
    answer = json.dumps(
        {"status": {"token": "t", "expirationTimestamp": f"{year}-01-01T00:00:00Z"}}
    )
    script = f"""echo "$KUBERNETES_EXEC_INFO" >> {tmp_path}/asked; echo '{answer}'"""
    server.names = []
    api = KubernetesApi(partial(sign_in, kubeconfig(exec=plugin(script)), None))
    api.items("/things", {})
    api.items("/things", {})
    api.close()
    asked = [json.loads(line) for line in (tmp_path / "asked").read_text().splitlines()]
    assert [question["spec"]["interactive"] for question in asked] == [False] * runs
    assert server.tokens == ["Bearer t"] * 2


@pytest.mark.parametrize(
    ("how", "words"),
    [
        (plugin("echo session expired >&2; exit 4"), "code 4: session expired"),
        (plugin("echo '{}'"), "printed no token"),
        (plugin("") | {"command": "no-such-plugin", "installHint": "Get it."}, "run.*Get it"),
    ],
)
def test_a_plugins_failure_is_explained(kubeconfig, how, words):
    with pytest.raises(BurstlaneError, match=words):
        sign_in(kubeconfig(exec=how), None)


def test_the_context_is_looked_for_in_each_file_of_kubeconfig(kubeconfig, server, monkeypatch):
    files = ["/no/such/file", kubeconfig("one", token="1"), kubeconfig("two", token="2")]
    monkeypatch.setenv("KUBECONFIG", ":".join(files))
    for context in (None, "two"):
        with sign_in(None, context).client as client:
            client.get("/things")
    assert server.tokens == ["Bearer 1", "Bearer 2"]
    with pytest.raises(BurstlaneError, match="Did you mean `two`"):
        sign_in(None, "twoo")


@pytest.mark.parametrize("text", ["", "users: [token: hunter2: :", "clusters: 3", "\udcff"])
def test_a_broken_kubeconfig_is_named_and_not_quoted(tmp_path, text):
    (tmp_path / "config").write_text(text, errors="surrogateescape")
    with pytest.raises(BurstlaneError, match="not a whole kubeconfig") as caught:
        sign_in(str(tmp_path / "config"), None)
    assert "hunter2" not in str(caught.value)
