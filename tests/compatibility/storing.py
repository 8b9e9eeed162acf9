"""Writes what this version stores into `stored/`, for every later version to open.

    python -m tests.compatibility.storing NAME

Run it when a stored format gains something. An archive that is there already is never rewritten.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from collections import OrderedDict, deque
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np

from burstlane.checkpoint import Checkpointer, FinishedItems
from burstlane.client._api import Api
from tests.support.live import Live, until
from tests.support.policy import burst, home

STORED = Path(__file__).with_name("stored")
# Each attempt adds its number to the checkpoint, and the first never ends.
COUNTING = """
import os, pathlib, time
from burstlane.checkpoint import Checkpointer

with Checkpointer() as checkpoints:
    found = checkpoints.restore()
    seen = [*(found.state if found else []), os.environ["BURSTLANE_ATTEMPT"]]
    checkpoints.save(len(seen), seen)
print("seen", *seen, "with a key of", len(os.environ["API_KEY"]), flush=True)
while os.environ["BURSTLANE_ATTEMPT"] == "1":
    time.sleep(0.1)
pathlib.Path(os.environ["BURSTLANE_OUTPUT_DIR"], "seen").write_text(" ".join(seen))
"""
# Process ids, addresses and links to packages mean something else wherever the archive is opened.
_LEFT_OUT = (
    *("nodes", "sandbox", "server.", "gateway", "start.lock", "config-path", "token"),
    "caches/home/home/toolkits",
)


def numpy_state(step):
    return {
        "frozen": np.arange(3000, dtype="<f4").reshape(3, 1000),
        "weights": np.full((2, 3), step, dtype=">i2"),
        "plain": [1.5, 2**80, "é", b"\xff", (None, True), {3}, Decimal("1.10"), range(3)],
        "rich": [OrderedDict(b=1, a=2), deque([1], 3), datetime(2026, 1, 2, tzinfo=UTC)],
    }


def torch_state(steps):
    import torch

    model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
    with torch.no_grad():
        model.weight.copy_(torch.arange(16.0).reshape(4, 4) * steps)
        model.bias.fill_(steps)
    return {"model": model, "optimiser": torch.optim.SGD(model.parameters(), lr=0.1 + steps)}


def write_checkpoints(folder):
    with Checkpointer(folder / "numpy") as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, numpy_state(step))
    with Checkpointer(folder / "torch") as checkpoints:
        checkpoints.save(3, torch_state(3))
    with FinishedItems(folder / "items") as finished:
        finished.add("a", {"label": "cat"})
        finished.add(7)


def write_installation(live):
    """Ended work of each sort, and a job, a service and a later stage caught by a power cut."""
    (live.folder / "claims.csv").write_text("rows")
    live.up(
        pools={"home": home(gpu_hour_cost=0.9), "london": burst(idle_timeout="1s")},
        teams={"vision": {"budget": 50}},
        datasets={"claims": {"tier": "uk-only", "size": "2GB", "copies": {"home": "claims.csv"}}},
    )
    Api(live.client).put("/secrets/vision/API_KEY", {"value": "twelve chars"})
    counting = {"gpus": 1, "checkpoint": "auto", "secrets": ["API_KEY"], "datasets": ["claims"]}
    counting |= {"run": "python count.py", "files": {"count.py": COUNTING}}
    serve = "exec python -m http.server --bind 127.0.0.1 $PORT 2>/dev/null"
    live.submit("chat", serve, kind="service", replicas={"min": 1, "max": 1})
    live.submit("caught", cpus=1, **counting)
    live.submit("burst", market="spot", **counting)
    for name in ("burst", "caught"):
        live.wait_for_log(name, "seen 1")
    live.reclaim("burst")
    live.wait("burst")
    live.wait(live.submit("sweep", "echo $BURSTLANE_SHARD", shards=2))
    live.wait(live.submit("failed", "echo oops; exit 3"), "failed")
    live.submit("report", "cat $BURSTLANE_INPUT_CAUGHT/seen", after=["caught"])
    until(lambda: not live.client.nodes())
    token = live.json("token", "create", "reports", "--role", "viewer", "--expires", "366d")
    ended = [workload for workload in live.client.workloads(ended_too=True) if workload["ended"]]
    expected = {
        "ended": ended,
        "token": token["token"],
        "logs": {workload["name"]: live.log(workload["name"]) for workload in ended},
        "burst": live.client.cost("all")["burst"],
        "head": live.command("audit", "head").stdout.strip(),
    }
    (live.folder / "audit.jsonl").write_text(live.command("audit", "export").stdout)
    (live.folder / "expected.json").write_text(json.dumps(expected, indent=1))
    live.command("backup", "backup.jsonl.gz")
    live.kill_server()


def _anonymous(member):
    if member.name.startswith(("./jobs", *(f"./home/{name}" for name in _LEFT_OUT))):
        return None
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    if (archive := STORED / f"{sys.argv[1]}.tar.xz").exists():
        raise SystemExit(f"{archive.name} is there already, and has to stay. Choose another name.")
    with tempfile.TemporaryDirectory() as scratch:
        live = Live(Path(scratch, "live"))
        live.folder.mkdir()
        try:
            write_checkpoints(live.folder / "checkpoints")
            write_installation(live)
            copy = shutil.copytree(live.folder, Path(scratch, "copy"), symlinks=True)
        finally:
            live.close()
        with tarfile.open(archive, "x:xz") as tar:
            tar.add(copy, ".", filter=_anonymous)
