"""This is a researcher's day, which goes the same way on every engine and kind of node."""

import json
import socket
import uuid
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

from burstlane.client._api import Api
from burstlane.storage.backends.bucket import BucketStore
from burstlane.supervisor.network.ports import free_port
from burstlane.supervisor.network.relay import Relay
from tests.support.hub import running_hub
from tests.support.inside import echoed
from tests.support.live import until
from tests.support.s3 import BUCKET, s3_environment
from tests.support.wheels import Index

# Trial 0 waits to be looked at, and trial 1 meets a mistake. Its loss is the lowest once mended.
TRAIN = """
import json, os, pathlib, socket
import scoring

model, rows = (pathlib.Path(os.environ[f"BURSTLANE_INPUT_{name}"]) for name in ("MODEL", "ROWS"))
rate = int(os.environ["rate"])
if rate == 1:
    with socket.create_server(("127.0.0.1", int(os.environ["BOARD_PORT"]))) as board:
        print("listening")
        with board.accept()[0] as visitor:
            visitor.sendall(visitor.makefile("rb").read().upper())
assert rate == 1, "a mistake"
loss = scoring.loss((model / "weights").read_bytes(), (rows / "train.csv").read_text(), rate)
pathlib.Path("metrics.json").write_text(json.dumps({"loss": loss}))
pathlib.Path("tuned").write_text(f"rate {rate}")
"""
SCORING = "def loss(weights, rows, rate): return len(weights) / len(rows.split()) / rate\n"


class Services:
    """These are a hub, a package index and a prefix of a bucket, as the nodes are to name them."""

    def __init__(self, hub, index_url, s3_url, bucket):
        self.index_url, self.bucket = index_url, bucket
        buckets = [{"url": f"s3://{BUCKET}", "endpoint": s3_url, "country": "GB"}]
        self.config = {"hub": hub.url, "buckets": buckets}


@contextmanager
def services_beside(folder, s3_port, host="127.0.0.1", *, relay=False):
    """Start the servers on loopback. Nodes call them at `host`, through a relay if asked."""
    with ExitStack() as stack:

        def as_named(url):
            address = ("127.0.0.1", urlsplit(url).port)
            if relay:
                listener = socket.create_server((host, 0))
                stack.enter_context(
                    closing(Relay(listener, lambda: socket.create_connection(address), 99))
                )
            return f"http://{host}:{listener.getsockname()[1] if relay else address[1]}"

        hub = stack.enter_context(running_hub())
        hub.url, hub.files_url = as_named(hub.url), as_named(hub.files_url)
        hub.push("lab/model", {"config.json": b"{}", "weights": b"w" * 1200}, token="hf_team")
        index = stack.enter_context(closing(Index(folder / "index")))
        index.add("scoring", "1.0", source=SCORING)
        env = s3_environment(s3_port)
        options = {name.lower(): env[name] for name in env if name != "AWS_EC2_METADATA_DISABLED"}
        options["allow_http"] = options.pop("aws_allow_http")
        bucket = BucketStore("s3", BUCKET, uuid.uuid4().hex, **options)
        bucket.put("rows/train.csv", b"a b c")
        yield Services(hub, as_named(index.url), as_named(env["AWS_ENDPOINT_URL"]), bucket)


def spend_a_day(live, services, timeout=120, **keys):
    """Submit, look inside, forward a port, fail, mend, retry and fetch the best trial.

    The server has `services.config`. `keys` are added to the workload.
    """
    secrets = s3_environment(0) | {"HF_TOKEN": "hf_team"}
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN"):
        Api(live.client).put(f"/secrets/default/{name}", {"value": secrets[name]})
    port = free_port("127.0.0.1")
    file = live.write(
        "day",
        {"train.py": TRAIN, "requirements.txt": f"--index-url {services.index_url}\nscoring\n"},
        run="python train.py",
        requirements="requirements.txt",
        inputs={"model": "hf://lab/model", "rows": f"{services.bucket.url}/rows"},
        outputs=f"{services.bucket.url}/runs",
        trials=[{"rate": 1}, {"rate": 4}],
        max_parallel=1,
        **keys,
    )
    live.command("submit", file, "--env", f"BOARD_PORT={port}")

    def is_listening():
        workload, log = live.client.workload("day"), live.log("day")
        assert not any(attempt["ended"] for attempt in workload["attempts"]), (workload, log)
        return workload["state"] == "running" and "listening" in log

    until(is_listening, timeout, every=0.2)
    script = 'echo $rate; ls "$BURSTLANE_INPUT_MODEL"; python -c "import scoring"'
    seen = live.command("exec", "day", "--task", 0, "--", "sh", "-c", script).stdout
    assert seen.split() == ["1", "config.json", "weights"]
    with live.client.forward("day", port, task=0) as forward:
        assert echoed(forward.port, b"loss curve") == b"LOSS CURVE"

    assert "task 1 exited with code 1" in live.wait("day", "failed")["message"]
    assert "a mistake" in live.log("day")
    file.with_name("train.py").write_text(TRAIN.replace('assert rate == 1, "a mistake"', ""))
    live.command("retry", "day", "--failed")
    mended = live.wait("day")
    assert [attempt["task"] for attempt in mended["attempts"]] == [1]

    rows = live.client.trials("day")["trials"]
    assert [(row["state"], row["metrics"]["loss"]) for row in rows] == [
        ("succeeded", 400),
        ("succeeded", 100),
    ]
    live.command("outputs", "day", "best", "--lowest", "loss")
    assert (live.folder / "best/tuned").read_text() == "rate 4"
    assert json.loads(services.bucket.get(f"runs/day/{mended['id']}/1/metrics.json")) == {
        "loss": 100
    }
