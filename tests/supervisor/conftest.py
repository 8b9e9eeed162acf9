"""These fixtures run a member's supervisor as a cluster would, against a store in a folder."""

import json
import os
import subprocess
import sys

import pytest

from burstlane.storage.backends.folder import FolderStore
from burstlane.supervisor import processes, workspace


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path / "store")


@pytest.fixture
def member(tmp_path, store):
    """Starts a supervisor as a cluster does, with no server to report to."""
    children = []

    def start(run, number=1, wrapper=(), **changes):
        spec = {
            **dict.fromkeys(("code", "image", "environment", "setup", "timeout_s")),
            **dict.fromkeys(("checkpoint_dir", "checkpoint_due_s")),
            **{key: [] for key in ("secrets", "sidecars", "datasets", "inputs")},
            **{key: f"{key}/{number}" for key in ("logs", "outputs", "run_key")},
            "attempt": f"w.0.{number}",
            "number": number,
            "rank": 0,
            "node": "",
            "run": run,
            "store": store.url,
            "cache": str(tmp_path),
            "checkpoints": "saved",
            "grace_s": 20,
            "contact": {"url": "http://127.0.0.1:1", "token": "", "address_file": None},
            "store_env": {},
            "env": {"BURSTLANE_TEAM": "vision"},
        }
        file = tmp_path / f"order-{number}"
        file.write_text(
            json.dumps({"members": [spec | changes], "secrets": {}, "wrapper": wrapper})
        )
        env = os.environ | {"BURSTLANE_NODE": tmp_path.name, "BURSTLANE_SCRATCH": str(tmp_path)}
        words = [sys.executable, "-m", "burstlane.supervisor", "member", file, "0"]
        children.append(subprocess.Popen(words, env=env))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()
    processes.kill_all(tmp_path)
    workspace.sweep()
