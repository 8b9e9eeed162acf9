"""This module runs a job's supervisor as a cluster does, with no server, in a Python that has
nothing.
"""

import json
import os
import shutil
import subprocess
import sys
import venv
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import pytest

from burstlane.model.keys import code_key
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.logs import read_log
from burstlane.storage.software import code
from burstlane.supervisor import for_jobs
from burstlane.supervisor.attempt.results import read_results

OLDEST_PYTHON = "3.10"
PRELUDE = Path(for_jobs.__file__).with_name("strict.sh")


class Ended(NamedTuple):
    """This is how a job ended, with its log."""

    code: int | None
    error: str | None
    log: str

    @property
    def lines(self):
        """Return the log of a job that has to have succeeded."""
        assert (self.code, self.error) == (0, None), self.log
        return self.log.splitlines()


class Node:
    """Its PATH has a few tools and a bare `python3`, as a stock cloud image does."""

    def __init__(self, folder: Path):
        self.folder, self.store = folder, FolderStore(folder / "store")
        self.supervisor = [sys.executable]
        self.bin, self._jobs = folder / "bin", 0
        self.bin.mkdir(parents=True)
        for tool in ("bash", "sh", "cat", "cp", "env", "ldd", "ln", "ls", "mkdir", "rm", "tee"):
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.use_python(sys.executable)

    def use_python(self, python):
        """Make a bare environment of it the node's `python3`, and return that one's folder."""
        bare = self.folder / "bare"
        shutil.rmtree(bare, ignore_errors=True)
        if python == sys.executable:
            venv.create(bare, symlinks=True)
        else:
            subprocess.run([python, "-m", "venv", "--without-pip", bare], check=True)
        (self.bin / "python3").write_text(f'#!/bin/sh\nexec "{bare}/bin/python3" "$@"\n')
        (self.bin / "python3").chmod(0o755)
        return bare

    def run(self, run, files=None, env=None, wrapper=(), workload=None, **keys) -> Ended:
        self._jobs += 1
        number = self._jobs
        workload = workload or f"job{number}"
        spec = {
            **dict.fromkeys(("image", "environment", "setup", "timeout_s")),
            **dict.fromkeys(("checkpoint_dir", "checkpoint_due_s")),
            **{key: [] for key in ("secrets", "sidecars", "datasets", "inputs")},
            **{key: f"{key}/{number}" for key in ("logs", "outputs", "run_key", "checkpoints")},
            "attempt": f"{workload}.{number}.1",
            "number": 1,
            "rank": 0,
            "node": "",
            "run": run,
            "strict": True,
            "code": self._send(files or {}),
            "store": self.store.url,
            "cache": str(self.folder),
            "grace_s": 5,
            "contact": {"url": "http://127.0.0.1:1", "token": "", "address_file": None},
            "store_env": {},
            "env": {"BURSTLANE_TEAM": "vision", "BURSTLANE_TASK": str(number), **(env or {})},
        }
        order = json.dumps({"members": [spec | keys], "secrets": {}, "wrapper": list(wrapper)})
        own = {"PATH": str(self.bin), "HOME": str(self.folder), "BURSTLANE_NODE": "node"}
        # Neither this machine's package indexes nor a download of Python may come into it.
        own |= {"PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1", "UV_PYTHON_DOWNLOADS": "never"}
        own["BURSTLANE_SCRATCH"] = str(self.folder)
        words = [*self.supervisor, "-m", "burstlane.supervisor", "member", "-", "0"]
        with subprocess.Popen(words, env=own, stdin=subprocess.PIPE, text=True) as supervisor:
            supervisor.stdin.write(order)
            supervisor.stdin.close()
            # With no server to hear its last report, it would linger.
            while not (report := self._exit_report(workload, spec["attempt"])):
                try:
                    supervisor.wait(0.02)
                except subprocess.TimeoutExpired:
                    continue
                assert self._exit_report(workload, spec["attempt"]), "the supervisor died"
            supervisor.kill()
        log = read_log(self.store, spec["logs"], 0).decode()
        return Ended(report["code"], report["error"], log)

    def _exit_report(self, workload, attempt):
        reports = read_results(self.store, workload).get(attempt, {}).get(0, {}).get("reports", ())
        return next((report for report in reports if report["kind"] == "exit"), None)

    def _send(self, files):
        folder = self.folder / f"code{self._jobs}"
        folder.mkdir()
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        archive = code.pack(folder)
        self.store.put(key := code_key(sha256(archive).hexdigest()), archive)
        return key


def oldest_python():
    """Return the oldest Python that jobs may import burstlane with, from the PATH or from pyenv."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    installed = [*pyenv.glob(f"versions/{OLDEST_PYTHON}.*/bin/python")]
    for python in [*installed, shutil.which(f"python{OLDEST_PYTHON}")]:
        if python and subprocess.run([python, "-c", ""], capture_output=True).returncode == 0:
            return str(python)
    return pytest.skip(f"there is no Python {OLDEST_PYTHON} here")
