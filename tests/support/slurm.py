"""This is a real Slurm, with accounting, for the tests marked `slurm`. slurm-lab.sh runs it."""

import os
import pwd
import random
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.live import Live, until
from tests.support.parts import REPOSITORY, missing

SCRIPT = Path(__file__).with_name("slurm-lab.sh")
APPTAINER = REPOSITORY / ".tools" / "apptainer" / "bin"
USER, OTHER_USER = "burstlane-a", "burstlane-b"
HOME_NODES = ("gpu1", "gpu2")


class SlurmLab:
    """The lab has two nodes, each with 2 A100s, 8 CPUs and 16 GiB, in partition `gpu`."""

    def __init__(self, folder, **settings):
        self.state = folder / "slurm"
        self.conf, self.munge_socket = self.state / "slurm.conf", self.state / "munge.sock"
        self.shared, self.home_only = self.state / "shared", self.state / "home-only"
        self._settings = {
            "LAB_DIR": str(folder),
            "LAB_PORT": str(_four_free_ports()),
            "LAB_ACCOUNTING": "1",
            "LAB_REVEAL": ":".join(folders_of_this_python()),
            **settings,
        }
        # Without SLURM_CONF, Slurm's commands would look for a controller in DNS.
        self._env = {"PATH": "/usr/bin:/usr/sbin", "SLURM_CONF": str(self.conf)}

    def lab(self, *words):
        return self.run("env", *self._assignments(), SCRIPT, *words)

    def shell_line(self, words):
        return f"{shlex.join(['env', *self._assignments(), str(SCRIPT)])} {words}"

    def run(self, *words, user=None, text=None, check=True):
        ids = {"user": user, "group": user, "extra_groups": []} if user else {}
        done = subprocess.run(
            list(map(str, words)),
            env=self._env,
            cwd="/",
            input=text or "",
            capture_output=True,
            text=True,
            **ids,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip() if check else done

    def sbatch(self, command, *options, user=USER):
        """Return the job's id."""
        words = ("sbatch", "--parsable", "--output=/dev/null", *options)
        return self.run(*words, user=user, text=f"#!/bin/bash\n{command}\n")

    def field(self, job, name):
        every = ("--all", "--noheader", "--states=all")
        return self.run("squeue", *every, f"--jobs={job}", f"--Format={name}:500")

    def live_jobs(self):
        return self.run("squeue", "--all", "--noheader", "--format=%F").split()

    def node_names(self):
        return set(self.run("sinfo", "--all", "--Node", "--noheader", "--format=%N").split())

    @property
    def release(self):
        return self.run("slurmd", "-V").split()[-1][:5]

    def kill_node(self, name):
        self.lab("kill-node", name)

    def controller_crashed(self):
        """A test that stops it on purpose leaves no pid file."""
        file = self.state / "pid" / "slurmctld"
        return file.exists() and not Path("/proc", file.read_text().split()[0]).exists()

    def up(self):
        self.lab("up")
        add = ("sacctmgr", "--immediate", "add")
        self.run(*add, "qos", "urgent")
        self.run(*add, "account", "general,vision,nlp-lab")
        accounts = ("account=general,vision,nlp-lab", "defaultaccount=general")
        self.run(*add, "user", USER, *accounts, "qos=normal,urgent", "defaultqos=normal")
        self.run(*add, "user", OTHER_USER, "account=general")
        self.reset()
        until(lambda: OTHER_USER in self.run("scontrol", "show", "assoc_mgr", "flags=assoc"))

    def reset(self):
        """Go back to two idle nodes and an empty queue, whatever the last test left."""
        pids = self.state / "pid"
        healthy = self.run("sinfo", "--Node", "--noheader", "--states=idle,mix,alloc", "-o%N %t")
        kept = {
            name
            for name in HOME_NODES
            if (pids / f"node-{name}").exists()
            and any(f"{name} {state}" in healthy.splitlines() for state in ("idle", "mix", "alloc"))
        }
        for file in pids.glob("node-*"):
            if (name := file.name.removeprefix("node-")) not in kept:
                self.kill_node(name)
        for name in self.node_names() - kept:
            self.run("scontrol", "update", f"NodeName={name}", "State=DOWN", "Reason=reset")
        if jobs := self.live_jobs():
            self.run("scancel", "--quiet", *jobs, check=False)
            until(lambda: not self.live_jobs())
        for name in self.node_names() - kept:
            self.run("scontrol", "delete", f"NodeName={name}")
        for name in sorted(set(HOME_NODES) - kept):
            self.lab("add-node", name)

    def _assignments(self):
        return [f"{name}={value}" for name, value in self._settings.items()]


class SlurmCluster:
    """This has what the engine contract suite needs.

    The tests submit as root, whose work runs as USER.
    """

    def __init__(self, lab, folder):
        self.lab, self.node_names, self.kill_node = lab, lab.node_names, lab.kill_node
        self.shared = Path(tempfile.mkdtemp(dir=lab.shared))
        self.shared.chmod(0o1777)
        slurm = {"conf": str(lab.conf), "user": USER, "scratch": str(lab.state / "scratch")}
        slurm["munge_socket"] = str(lab.munge_socket)
        self.home = {
            "engine": "slurm",
            "country": "GB",
            "on_prem": True,
            "mounts": [str(lab.shared), str(lab.home_only)],
            "cache": str(lab.state / "scratch" / self.shared.name),
            "slurm": slurm,
        }
        self.config = {"server": {"store": f"{self.shared}/store"}, "pools": {"home": self.home}}
        self.burst = {
            "boot_command": lab.shell_line(
                'boot "$BURSTLANE_NODE" "$BURSTLANE_GPUS" "$BURSTLANE_JOIN_SCRIPT"'
            ),
            "kill_command": lab.shell_line('kill-node "$BURSTLANE_NODE"'),
            "mounts": [str(lab.shared)],
            "cache": self.home["cache"],
        }
        self.live = Live(folder)
        self.live.env["PATH"] += f":{APPTAINER}"

    def occupy(self, gpus_per_node=2, nodes=2):
        """Start somebody else's job, and return a function that ends it."""
        options = (f"--gres=gpu:{gpus_per_node}", f"--nodes={nodes}")
        job = self.lab.sbatch("sleep 900", *options, user=OTHER_USER)
        until(lambda: self.lab.field(job, "State") == "RUNNING")
        return lambda: self.lab.run("scancel", job)

    def listing(self):
        """Return all that Slurm shows of jobs, even to root: the scripts and environments
        included.
        """
        jobs = self.lab.run("squeue", "--all", "--states=all", "--noheader", "-o%A").split()
        commands = [
            ("squeue", "--all", "--states=all", "--format=%all"),
            ("scontrol", "--all", "--details", "show", "jobs"),
            ("scontrol", "show", "steps"),
            ("sacct", "--allusers", "--parsable2", "--format=ALL"),
            ("sacct", "--allusers", "--batch-script", f"--jobs={','.join(jobs)}"),
            ("sacct", "--allusers", "--env-vars", f"--jobs={','.join(jobs)}"),
            *(("scontrol", "write", "batch_script", job, "-") for job in self.lab.live_jobs()),
            ("ps", "axww"),
        ]
        return "\n".join(self.lab.run(*words, check=False).stdout for words in commands)

    def submit_held(self, command, gpus=1, team=None, *options):
        comment = f"--comment=burstlane team={team}" if team else "--comment=burstlane"
        return self.lab.sbatch(command, "--hold", comment, f"--gres=gpu:{gpus}", *options)


class SmallLab(SlurmLab):
    """This lab has one node and no accounting, which start in a second or two."""

    def up(self):
        self._settings["LAB_ACCOUNTING"] = "0"
        self.lab("up")
        self.lab("add-node", HOME_NODES[0])


@contextmanager
def running_lab(kind=SlurmLab, **settings):
    # Not under pytest's own folder, which is closed to the users that jobs run as.
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
    folder.chmod(0o755)
    lab = kind(folder, **settings)
    try:
        lab.up()
        yield lab
    finally:
        lab.lab("down")
        shutil.rmtree(folder)


def require_slurm():
    users = {user.pw_name for user in pwd.getpwall()}
    if os.geteuid() or not Path("/usr/sbin/slurmdbd").exists() or OTHER_USER not in users:
        missing("Slurm (run scripts/install-slurm.sh, and the tests as root)")


@pytest.fixture(scope="session")
def slurm_lab():
    require_slurm()
    with running_lab() as lab:
        yield lab


@pytest.fixture
def slurm_cluster(slurm_lab, tmp_path):
    slurm_lab.reset()
    cluster = SlurmCluster(slurm_lab, tmp_path)
    yield cluster
    try:
        assert not slurm_lab.controller_crashed(), "slurmctld crashed"
    finally:
        slurm_lab.lab("start-controller")
        cluster.live.close()


def folders_of_this_python():
    folders = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, REPOSITORY)}
    return [str(folder) for folder in folders if not folders.intersection(folder.parents)]


def _four_free_ports():
    """Return ports below the ranges that gangs and the system draw from."""
    for first in random.sample(range(12_000, 16_000, 4), 100):
        with ExitStack() as stack:
            try:
                for port in range(first, first + 4):
                    stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            except OSError:
                continue
            return first
    raise RuntimeError("no free ports for Slurm")
