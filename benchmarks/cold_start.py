"""A replica's start with an image, packages and weights: side by side, and in turn.

    python -m benchmarks.cold_start [--seconds 8]

The supervisor, uv and the fetching ahead are the real ones, called in the order in which a direct
node calls them. The hub and the index are on loopback, and take `--seconds` over their large file.
No Docker runs: the pull is a wait of the same length, and the supervisor starts after it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

from burstlane.model.workload.remote import RemotePlace
from burstlane.storage.backends.folder import FolderStore
from tests.support.buckets import listening
from tests.support.hub import running_hub
from tests.support.wheels import make_wheel

TARGET = 0.6
_STEPS = 40


def slow_index(folder, seconds):
    """Return a handler that sends each wheel at an even pace, and its metadata at once."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            [wheel] = folder.iterdir()
            if self.path.endswith(".whl"):
                self.send(wheel.read_bytes(), seconds)
            elif self.path.endswith(".metadata"):
                self.send(b"Metadata-Version: 2.1\nName: scoring\nVersion: 1.0\n")
            else:
                self.send(f'<a href="/{wheel.name}" data-core-metadata="true">x</a>'.encode())

        def send(self, data, over_s=0):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Cache-Control", "max-age=365000000, immutable")  # As PyPI's files.
            self.end_headers()
            for step in range(_STEPS):
                time.sleep(over_s / _STEPS)
                self.wfile.write(
                    data[len(data) * step // _STEPS : len(data) * (step + 1) // _STEPS]
                )

        def log_message(self, *_):
            pass

    return Handler


def seconds_to_start(scratch, needs, pull_s=0, ahead=False):
    """Start a member on a node with empty caches, and return how soon its command ran."""
    node = Path(tempfile.mkdtemp(dir=scratch))
    spec = {
        **dict.fromkeys(("code", "image", "environment", "setup", "timeout_s")),
        **dict.fromkeys(("checkpoint_dir", "checkpoint_due_s")),
        **{key: [] for key in ("secrets", "sidecars", "datasets", "inputs")},
        **{key: key for key in ("logs", "outputs", "run_key", "checkpoints")},
        "attempt": f"{node.name}.0.1",
        "number": 1,
        "rank": 0,
        "node": "",
        "grace_s": 20,
        "store": FolderStore(node / "store").url,
        "store_env": {},
        "cache": str(node),
        "contact": {"url": needs["contact"], "token": "", "address_file": None},
        "env": {"BURSTLANE_TEAM": "lab"},
        "run": f"touch {node}/started",
    } | {key: value for key, value in needs.items() if key != "contact"}
    (node / "order").write_text(json.dumps({"members": [spec], "secrets": {}, "wrapper": []}))
    cache = f"{node}/burstlane-{os.getuid()}-lab"
    orders = {"cache": cache, "team": "lab", "inputs": needs.get("remote_inputs", []), "keys": {}}
    (node / "ahead").write_text(json.dumps({"orders": orders, "spec": spec, "variables": {}}))
    began, python = time.time(), [sys.executable, "-m"]
    with (node / "ahead").open() as given:
        module = "burstlane.supervisor.preparation.ahead"
        fetching = subprocess.Popen([*python, module], stdin=given) if ahead else None
    time.sleep(pull_s)
    env = os.environ | {"BURSTLANE_SCRATCH": str(node)}
    subprocess.run([*python, "burstlane.supervisor", "member", node / "order", "0"], env=env)
    if fetching and fetching.wait():
        sys.exit("Fetching ahead failed, so the figures mean nothing.")
    return (node / "started").stat().st_mtime - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=8, help="that each of the three takes")
    seconds, load = parser.parse_args().seconds, os.getloadavg()[0]

    class SlowFiles(dict):
        """The hub takes its time over each of these."""

        def __getitem__(self, digest):
            time.sleep(seconds)
            return super().__getitem__(digest)

    with (
        tempfile.TemporaryDirectory() as scratch,
        running_hub() as hub,
        listening(slow_index(Path(scratch, "wheels"), seconds)) as index,
    ):
        make_wheel(Path(scratch, "wheels"), "scoring", "1.0", source="#" * 5_000_000)
        model = {"name": "model", "variable": "BURSTLANE_INPUT_MODEL", "is_dataset": False}
        model["commit"] = hub.push("lab/model", {"weights": os.urandom(5_000_000)})
        model["place"] = asdict(RemotePlace("hf://lab/model", hub.url))
        hub.large_files = SlowFiles(hub.large_files)
        bare = {"contact": index}  # It refuses the supervisor's reports, which nobody needs.
        weights = bare | {"remote_inputs": [model]}
        packages = bare | {"requirements": [f"--index-url {index}", "scoring"]}
        start_s = seconds_to_start(scratch, bare)
        weights_s = seconds_to_start(scratch, weights) - start_s
        packages_s = seconds_to_start(scratch, packages) - start_s
        together_s = seconds_to_start(scratch, weights | packages, seconds, ahead=True)
    in_turn_s = start_s + seconds + weights_s + packages_s
    print(f"Image {seconds:.1f} s, packages {packages_s:.1f} s, weights {weights_s:.1f} s.")
    print(f"In turn {in_turn_s:.1f} s, side by side {together_s:.1f} s; load {load:.1f}.")
    ratio = together_s / in_turn_s
    print(
        f"Ratio {ratio:.2f}: the target of {TARGET} is {'met' if ratio <= TARGET else 'NOT met'}."
    )


if __name__ == "__main__":
    main()
