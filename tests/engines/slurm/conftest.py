"""These fixtures run the engine alone, on real Slurm.

In the supervisor's place is a script that runs the command.
"""

import os
import shutil

import pytest

from burstlane.engines.engine import Order, Run
from burstlane.engines.slurm.engine import SlurmEngine
from burstlane.model.config.config import Config
from burstlane.model.fleet import Offer, Shape
from tests.support.live import until
from tests.support.policy import burst
from tests.support.slurm import USER

GIB = 2**30
SUPERVISOR = """#!/usr/bin/python3 -S
import json, os, sys
os.execvp("bash", ["bash", "-c", json.load(sys.stdin)["members"][int(sys.argv[-1])]["run"]])
"""


class Driver:
    """The driver calls the engine as the controller would."""

    def __init__(self, cluster, folder):
        self.cluster, self.lab, self.shared = cluster, cluster.lab, cluster.shared
        self._folder, self._python = folder, cluster.shared / "python"
        self._python.write_text(SUPERVISOR)
        self._python.chmod(0o755)
        self.runs = []
        # Slurm still lists the jobs of earlier tests, so each is an installation of its own.
        self.installation = os.urandom(4).hex()
        self.restart()

    def restart(self, installation=None, **settings):
        """Make a new engine, which remembers nothing."""
        home = self.cluster.home
        slurm = home["slurm"] | {"python": str(self._python), "poll": 0} | settings
        pools = {"home": home | {"slurm": slurm}, "cloud": burst(**self.cluster.burst)}
        config = Config(**self.cluster.config | {"pools": pools})
        name = self.installation if installation is None else installation
        self.engine = SlurmEngine("home", config, self._folder, name)
        return self.engine

    def order(self, key, command="true", gpus=1, size=1, nodes=(), adopted=None, **more):
        run = Run(key, more.pop("team", "vision"), len(nodes) or size, nodes, adopted)
        members = [] if adopted else [{"run": command}] * run.size
        needs = Shape(gpus, None, 0, 2500, GIB, 0)
        return Order(run, "train", needs, members, **{"user": USER} | more)

    def start(self, *words, **more):
        order = self.order(*words, **more)
        self.engine.start(order)
        self.runs.append(order.run)
        return order.run

    def cycle(self):
        survey = self.engine.survey(self.runs)
        self.engine.tidy(self.runs)
        return survey

    def wait(self, run, state):
        def reached():
            members = self.cycle().runs.get(run.key)
            return members and members[0].state == state and members

        return until(reached)

    def job_of(self, run):
        mark = f"{self.installation}:home:{run.key}"
        listing = self.lab.run("squeue", "--all", "--states=all", "--noheader", "-o%A %k")
        return max((line.split()[0] for line in listing.splitlines() if mark in line), key=int)

    def rent(self, name, gpus=2, present=None, ready=True):
        offer = Offer("cloud", "a", "z", "spot", 1, Shape(gpus, "A100", 0, 8000, 8 * GIB, 0), 0)
        script = self._folder / "join.sh"
        script.write_text(self.engine.join(name, offer))
        self.lab.lab("boot", name, gpus if present is None else present, script)
        until(lambda: (node := self.cycle().rented.get(name)) and node.ready == ready)

    def give_back(self, name):
        self.lab.kill_node(name)
        until(lambda: self.engine.remove(name) or name not in self.cycle().rented)


@pytest.fixture
def slurm(slurm_cluster, tmp_path):
    return Driver(slurm_cluster, tmp_path)


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Record slurm's commands as the engine runs them, a line each."""
    log, folder = tmp_path / "calls", tmp_path / "bin"
    folder.mkdir()
    log.touch()
    for name in ("squeue", "scontrol", "sacct", "scancel"):
        real = shutil.which(name)
        (folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >>{log}\nexec {real} "$@"\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return lambda: log.read_text().splitlines()
