"""The examples run as they are, with the config that `init` writes."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.live import Live, until
from tests.support.parts import REPOSITORY
from tests.support.programs import free_port, serving

pytestmark = pytest.mark.slow
EXAMPLES = REPOSITORY / "examples"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    live = Live(tmp_path_factory.mktemp("examples"))
    live.command("init")
    yield live.up()
    live.close()


def outputs(live, name, pattern):
    live.command("outputs", name)
    return sorted((live.folder / "outputs" / name).rglob(pattern))


def test_sweep(live):
    live.command("run", EXAMPLES / "sweep/job.yaml")
    results = [json.loads(file.read_text()) for file in outputs(live, "search", "metrics.json")]
    best = min(results, key=lambda outcome: outcome["error"])
    assert (len(results), best["degree"], best["penalty"]) == (6, 7, 0.001)


# These two leave out `requirements`, which would download a second PyTorch.
@pytest.mark.torch
def test_lora(live):
    less = ("--set=requirements=", "--set=trials=[{LORA_RANK: 4, LR: 3e-3}]", "--env=STEPS=3")
    live.command("run", EXAMPLES / "lora/job.yaml", *less)
    [trial] = live.client.trials("lora")["trials"]
    assert trial["metrics"]["loss"] < trial["metrics"]["loss_before"]
    assert outputs(live, "lora", "adapter_model.safetensors")


@pytest.mark.torch
def test_torchrun(live):
    printed = live.command("run", EXAMPLES / "torchrun/job.yaml", "--set=requirements=").stdout
    first, second = re.findall(r"rank \d of 2: loss (\S+)", printed)
    assert first == second and float(first) < 0.01


def test_pipeline(live):
    printed = live.command("run", EXAMPLES / "pipeline/job.yaml").stdout
    assert float(re.search(r"accuracy (\S+)", printed)[1]) > 0.9


@pytest.mark.torch
def test_batch_inference(live):
    live.command("run", EXAMPLES / "batch-inference/job.yaml")
    files = outputs(live, "embed", "vectors.jsonl")
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    texts = (EXAMPLES / "batch-inference/texts.txt").read_text().splitlines()
    assert sorted(row["text"] for row in rows) == sorted(texts)
    assert {len(row["vector"]) for row in rows} == {384}


@pytest.mark.torch
def test_finetuning_on_spot_resumes_after_a_reclaim(live):
    file = shutil.copytree(EXAMPLES / "finetune-on-spot", live.folder / "finetune") / "job.yaml"
    # However quick the machine, the first attempt must not end before its node is taken.
    endless = "run: test $BURSTLANE_ATTEMPT = 1 && STEPS=100000; "
    file.write_text(file.read_text().replace("run: ", endless))
    live.command("submit", file)
    until(lambda: "step 2:" in live.log("finetune"), timeout=300)
    live.reclaim("finetune")
    live.command("wait", "finetune")
    log = live.log("finetune")
    first, second = map(int, re.findall(r"starting after step (\d+)", log))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", log)]
    assert first == 0 < second and losses[-1] < losses[0] / 2
    assert outputs(live, "finetune", "model.safetensors")


class _Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        said = {"content": f"<{asked['messages'][0]['content']}>"}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": said}]}).encode())


@pytest.mark.queue
def test_agent_workers(live):
    import redis

    port, file = free_port(), live.folder / "agents/worker.yaml"
    shutil.copytree(EXAMPLES / "agent-workers", file.parent)
    with (
        serving(["redis-server", "--bind", "127.0.0.1", "--port", port], port),
        ThreadingHTTPServer(("127.0.0.1", 0), _Echo) as model,
    ):
        threading.Thread(target=model.serve_forever, daemon=True).start()
        ports = {":6379": f":{port}", ":8000": f":{model.server_port}"}
        file.write_text(re.sub(":6379|:8000", lambda match: ports[match[0]], file.read_text()))
        live.command("submit", file)
        queue = redis.Redis("127.0.0.1", port)
        queue.xadd("questions", {"body": "Why?", "reply_to": "answers"})
        assert until(lambda: queue.lpop("answers")) == b"<Say this more briefly: <Why?>>"
        live.command("cancel", "agents")
        live.wait("agents", "cancelled")
        model.shutdown()
