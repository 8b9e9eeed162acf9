"""This module runs a real server in a home of its own, driven as a user would."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from burstlane.client import Client
from burstlane.clouds.sandbox.account import SandboxAccount
from burstlane.supervisor import processes
from tests.support.policy import burst, home


def until(condition, timeout=60, every=0.05):
    """Return the first true value of `condition()`.

    The limit is only there to end a test that hangs. In a long wait it asks less often, since
    each answer takes the cores from what is waited for.
    """
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, "it never happened"
        time.sleep(max(every, min(waited / 25, 0.15)))
    return value


class Live:
    """This is one installation, with its commands and its client."""

    def __init__(self, folder: Path):
        self.folder, self.home = folder, folder / "home"
        self.client = Client(home=self.home)
        self.env = os.environ | {"BURSTLANE_HOME": str(self.home)}
        self.env["PATH"] = f"{Path(sys.executable).parent}:{self.env['PATH']}"

    def command(self, *words, expect=0):
        done = subprocess.run(
            [sys.executable, "-m", "burstlane", *map(str, words)],
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
        )
        assert expect in (None, done.returncode), done.stdout + done.stderr
        return done

    def json(self, *words):
        return json.loads(self.command(*words, "--json").stdout)

    def up(self, **config):
        """Start or reload the server.

        By default it has one GPU at home, and a sandbox pool, london.
        """
        file = self.folder / "burstlane.yaml"
        if config or not file.exists():
            config.setdefault("pools", {"home": home(), "london": burst()})
            file.write_text(json.dumps(config))
        self.pid = self.json("up", "-c", file)["pid"]
        return self

    def kill_server(self):
        os.kill(self.pid, signal.SIGKILL)

    def write(self, name, files=None, **spec):
        """Write a workload file in a folder of its own, with `files` beside it."""
        folder = self.folder / "jobs" / name
        for path, text in {"job.yaml": json.dumps({"name": name} | spec), **(files or {})}.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        return folder / "job.yaml"

    def submit(self, name, run, files=None, **spec):
        return self.client.submit(self.write(name, files, run=run, **spec))["id"]

    def wait(self, name, state="succeeded"):
        workload = self.client.wait(name, timeout=120)
        assert workload["state"] == state, (workload, self.log(name))
        return workload

    def log(self, name):
        return b"".join(chunk.data for chunk in self.client.logs(name)).decode()

    def wait_for_log(self, name, text):
        try:
            until(lambda: text in self.log(name))
        except AssertionError as error:
            error.add_note(f"{self.client.workload(name)}\n{self.log(name)}")
            raise

    def attempts(self, name):
        return self.client.workload(name)["attempts"]

    def reclaim(self, name, rank=0):
        """Take away the node on which the workload runs."""
        SandboxAccount(self.home).reclaim(self.attempts(name)[-1]["nodes"][rank])

    def bill(self):
        return SandboxAccount(self.home).bill()

    def close(self):
        with suppress(Exception):
            self.command("down", "--cancel")
        for machine in SandboxAccount(self.home).machines():
            machine.power_off("released")
        processes.kill_all(self.home / "nodes")
        log = self.home / "server.log"
        assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()
