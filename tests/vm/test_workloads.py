"""What runs on direct nodes. All share the two machines that the first test rents."""

import json
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from burstlane.cli import embedded
from burstlane.model.app_folder import AppFolder
from tests.support.hub import running_hub
from tests.support.llama import Callers, pack_release, running_llama, small_model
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


@contextmanager
def llama_published(laptop, weights):
    """Put the model on a hub and llama.cpp on a web server. Yield the keys that fetch both."""
    lab, site = laptop.lab, laptop.lab.folder / "releases"
    site.mkdir()
    pack_release(site / "llama.tar")
    lab.serve("busybox", "httpd", "-f", "-p", "127.0.0.1:8080", "-h", site)
    file = laptop.folder / "burstlane.yaml"
    config = file.read_text()
    with ExitStack() as stack:
        with lab.network.internet.entered():
            hub = stack.enter_context(running_hub())
        hub.url = hub.url.replace("127.0.0.1", INTERNET)
        hub.files_url = hub.files_url.replace("127.0.0.1", INTERNET)
        hub.push("lab/smollm2", {"model.gguf": weights.read_bytes()})
        file.write_text(f"{config}hub: {hub.url}\n")
        stack.callback(file.write_text, config)
        laptop.up()
        setup = f'curl -fsS http://{INTERNET}:8080/llama.tar | tar x -C "$BURSTLANE_SETUP_DIR"'
        yield {"inputs": {"weights": "hf://lab/smollm2/model.gguf"}, "setup": setup}


def test_openais_client_overflows_to_real_models_on_direct_nodes_through_an_update(laptop, weights):
    """Every replica is llama.cpp, and the alias in a reply tells which of them wrote it."""

    def submit(name, alias, **keys):
        # The release lacks the BLAS library's kernels, which only larger batches would load.
        run = f"""
            "$BURSTLANE_SETUP_DIR/bin/llama-server" --model "$BURSTLANE_INPUT_WEIGHTS" \\
                --alias {alias} --host "$BURSTLANE_HOST" --port "$PORT" --metrics \\
                --parallel 1 --ctx-size 512 --ubatch-size 16 --threads 1
        """
        return laptop.submit(name, run, kind="service", health="/health", **fetching, **keys)

    def submit_chat(alias):
        keys = {"model": "smollm2", "gpus": 1, "concurrency": 1, "baseline": {"urls": [own_url]}}
        # An emulated CPU takes seconds over a token. The cooldown outlasts the gaps between spikes.
        patience = {"max_wait": "15m", "drain": "15m", "scaling": {"cooldown": "1h"}}
        return submit("chat", alias, replicas={"max": 2}, **keys, **patience)

    def call(model, count, pause_s=0):
        everyone.append(Callers(url, key, count, model, pause_s))
        stack.callback(everyone[-1].stop)
        return everyone[-1]

    def wait_until(condition):
        def problems():
            listed = laptop.client.workloads(ended_too=True)
            failed = [one for one in listed if one["state"] == "failed" and one["replicas"]]
            return failed + [error for callers in everyone for error in callers.errors]

        laptop.wait_until(lambda: problems() or condition())
        assert not problems()

    def is_ready(version):
        workload = laptop.client.workload(version)
        assert not any(attempt["ended"] for attempt in workload["attempts"]), laptop.log(version)
        return workload["replicas"]["ready"] == 2

    def spike_until(condition):
        spike = call("smollm2", 4)
        wait_until(lambda: condition(spike.aliases))
        spike.stop()
        return spike.aliases

    def hand_over(old, new, alias):
        """Keep both versions' replicas at work while the one takes over from the other."""
        wait_until(lambda: is_ready(new))
        heard = spike_until(lambda heard: alias in heard and laptop.client.workload(old)["ended"])
        laptop.wait(old)
        assert "home" in heard
        assert spike_until(lambda heard: heard - {"home"}) == {"home", alias}

    everyone = []
    with ExitStack() as stack:
        own_url = stack.enter_context(running_llama(weights, "home"))
        fetching = stack.enter_context(llama_published(laptop, weights))
        submit("second", "second", model="other", cpus=1)
        first = submit_chat("first")
        url = laptop.client.workload("chat")["url"].removesuffix("/chat")
        key = laptop.command("token", "create", "app", "--calls", "chat,second").stdout.strip()
        other, steady = call("other", 1, pause_s=10), call("smollm2", 1, pause_s=10)

        assert spike_until(lambda _: laptop.attempts(first)) == {"home"}
        wait_until(lambda: is_ready(first))
        assert spike_until(lambda heard: heard - {"home"}) == {"home", "first"}
        updated = submit_chat("updated")
        hand_over(first, updated, "updated")
        restored = laptop.json("rollback", "chat")["id"]
        hand_over(updated, restored, "first")

        other.stop()
        steady.stop()
        assert other.aliases == {"second"} and steady.replies
        assert not [error for callers in everyone for error in callers.errors]
        assert all("Paris" in reply for callers in everyone for reply in callers.replies)
        for version in (first, updated, restored):
            [attempt] = laptop.attempts(version)
            assert set(attempt["nodes"]) <= laptop.lab.machines.keys() and attempt["nodes"]
        for name in ("chat", "second"):
            laptop.client.cancel(name)
            laptop.wait(name, "cancelled")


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
