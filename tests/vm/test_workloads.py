"""What runs on direct nodes. All share the two machines that the first test rents."""

import json
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from burstlane.cli import embedded
from burstlane.client._api import Api
from burstlane.model.app_folder import AppFolder
from tests.support.llama import Callers, running_llama, small_model
from tests.support.researchers_day import services_beside, spend_a_day
from tests.support.vm import registry
from tests.support.vm.home import laptop_beside
from tests.support.vm.lab import INDEX_URL, running_lab
from tests.support.vm.network import INTERNET, STRANGER

pytestmark = [pytest.mark.vm, pytest.mark.vm_long, pytest.mark.timeout(3600)]

SERVER = """
import http.server, os

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(os.environ["BURSTLANE_NODE"].encode())

address = os.environ["BURSTLANE_HOST"], int(os.environ["PORT"])
http.server.ThreadingHTTPServer(address, Handler).serve_forever()
"""

CHAT_SERVER = r"""
import http.server, json, os

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        delta = {"content": "Paris, says " + os.environ["BURSTLANE_NODE"]}
        choice = {"index": 0, "delta": delta, "finish_reason": "stop"}
        event = json.dumps({"choices": [choice], "usage": {"prompt_tokens": 7}})
        self.wfile.write(f"data: {event}\n\ndata: [DONE]\n\n".encode())

address = os.environ["BURSTLANE_HOST"], int(os.environ["PORT"])
http.server.ThreadingHTTPServer(address, Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def laptop(weights):  # The weights come first, since the lab has no way to a hub.
    with running_lab() as lab, laptop_beside(lab, "aws") as laptop:
        laptop.connect_aws(max_gpus=2, idle_timeout="1h")
        with (laptop.folder / "burstlane.yaml").open("a") as config:
            config.write("server: {country: GB}\n")
        laptop.up()
        yield laptop


def test_torchrun_trains_across_two_nodes(laptop):
    files = {"fit.py": Path(__file__).with_name("jobs").joinpath("fit_together.py").read_text()}
    files["requirements.txt"] = f"--index-url {INDEX_URL}\ntorch\n"
    laptop.submit(
        "gang", "torchrun fit.py", files, gpus=1, nodes=2, requirements="requirements.txt"
    )
    (attempt,) = laptop.wait("gang")["attempts"]
    assert len(set(attempt["nodes"])) == 2
    for rank in range(2):
        assert f"rank {rank} of 2: y = 3.00x + 2.00" in laptop.log("gang")


def test_a_job_runs_in_its_image_from_a_private_registry(laptop):
    image = registry.serve_image(laptop.lab)
    run = 'echo "$MADE_BY $(id -u) $(ls /etc/debian_version 2>&1)" > $BURSTLANE_OUTPUT_DIR/seen'
    laptop.submit("no-login", run, gpus=1, image=image)
    assert "REGISTRY_PASSWORD" in laptop.wait("no-login", "failed")["message"]

    laptop.set_secret("REGISTRY_USER", registry.USER)
    laptop.set_secret("REGISTRY_PASSWORD", registry.PASSWORD)
    laptop.submit("login", run, gpus=1, image=image, secrets=["REGISTRY_USER", "REGISTRY_PASSWORD"])
    laptop.wait("login")
    made_by, user_id, hosts_file = laptop.output("login", "seen").split(maxsplit=2)
    assert made_by == "the-image" and int(user_id) != 0 and "No such file" in hosts_file


def test_a_service_answers_through_the_gateway_even_while_the_server_is_dead(laptop):
    def ask():
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
        with urllib.request.urlopen(request, timeout=900) as reply:
            return reply.read().decode()

    laptop.submit("echo", "python3 server.py", {"server.py": SERVER}, kind="service", gpus=1)
    url, token = laptop.client.workload("echo")["url"], (laptop.home / "token").read_text().strip()
    node = ask()
    assert node in laptop.cloud.account.nodes()
    laptop.kill_server()
    laptop.wait_until(lambda: not embedded.is_up(AppFolder(str(laptop.home))))
    assert ask() == node
    laptop.up()
    assert ask() == node
    laptop.client.cancel("echo")
    assert len(laptop.wait("echo", "cancelled")["attempts"]) == 1


def test_openais_client_overflows_from_a_real_model_at_home_to_a_direct_node(laptop, weights):
    """The baseline is llama.cpp on the laptop. A guest is too small for it, and answers by rote."""

    def nodes_heard_from():
        return {reply.split()[-1] for reply in callers.replies} & set(laptop.cloud.account.nodes())

    with running_llama(weights) as own_url:
        keys = {"kind": "service", "model": "smollm2", "gpus": 1, "concurrency": 1}
        keys |= {"baseline": {"urls": [own_url]}, "replicas": {"max": 2}, "max_wait": "15m"}
        laptop.submit("llm", "python3 server.py", {"server.py": CHAT_SERVER}, **keys)
        url = laptop.client.workload("llm")["url"].removesuffix("/llm")
        calls = {"team": "default", "services": ["llm"]}
        key = Api(laptop.client).post("/tokens", {"name": "app", "calls": calls})["token"]
        # They never pause. One replica could carry bursts with gaps, and then none is rented.
        callers = Callers(url, key, 4)
        try:
            laptop.wait_until(lambda: callers.errors or nodes_heard_from())
        finally:
            callers.stop()
        assert not callers.errors and all("Paris" in reply for reply in callers.replies)
        assert any(not reply.startswith("Paris, says") for reply in callers.replies)
        laptop.client.cancel("llm")
        laptop.wait("llm", "cancelled")


def test_shards_run_each_with_its_sidecar(laptop):
    run = "until [ -s told ]; do sleep 1; done; cp told $BURSTLANE_OUTPUT_DIR"
    sidecar = {"run": "echo shard $BURSTLANE_SHARD > told; sleep 3000"}
    laptop.submit("shards", run, gpus=1, shards=2, sidecars=[sidecar])
    laptop.wait("shards")
    told = [laptop.output("shards", f"{shard}/told") for shard in range(2)]
    assert told == ["shard 0\n", "shard 1\n"]


def test_a_worker_drains_a_queue_with_the_library_that_the_node_brings(laptop):
    internet = laptop.lab.network.internet
    laptop.lab.serve("redis-server", "--bind", "127.0.0.1", "--protected-mode", "no", "--save", "")
    laptop.wait_until(lambda: internet.reaches("127.0.0.1", 6379))
    internet.run("redis-cli", "rpush", "tasks", "hello")
    program = "from burstlane.queues import work\nwork(lambda task: print(task.body.upper()))"
    queue = {"url": f"redis://{INTERNET}:6379/0", "list": "tasks"}
    keys = {"kind": "worker", "queue": queue, "replicas": {"max": 1}, "gpus": 1}
    laptop.submit("shout", "python -u worker.py", {"worker.py": program}, **keys)
    laptop.wait_for_log("shout", "HELLO")
    laptop.client.cancel("shout")
    laptop.wait("shout", "cancelled")


def test_a_researchers_day(laptop):
    file = laptop.folder / "burstlane.yaml"
    with ExitStack() as stack:
        # They listen on the internet's loopback, which home and the nodes reach as INTERNET.
        with laptop.lab.network.internet.entered():
            port = urlsplit(laptop.lab.s3_url).port
            services = stack.enter_context(services_beside(laptop.lab.folder, port, INTERNET))
        with file.open("a") as config:
            config.writelines(
                f"{key}: {json.dumps(value)}\n" for key, value in services.config.items()
            )
        laptop.up()
        spend_a_day(laptop, services, timeout=900, gpus=1)
    assert {attempt["market"] for attempt in laptop.attempts("day")} <= {"spot", "on-demand"}


def test_a_sealed_job_reaches_no_stranger_and_still_stores_its_results(laptop):
    run = f"""
        curl --silent --output /dev/null http://{STRANGER}/ && result=reached || result=refused
        echo $result > $BURSTLANE_OUTPUT_DIR/result
    """
    for name, tier, expected in (("open", "open", "reached"), ("sealed", "uk-only", "refused")):
        laptop.submit(name, run, gpus=1, tier=tier)
        laptop.wait(name)
        assert laptop.output(name, "result").strip() == expected
