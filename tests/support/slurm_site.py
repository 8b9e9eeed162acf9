"""This is a Slurm site as an operator would run burstlane on it: with a server that is not root.

The server's user has only the manual's rights: an admin level in Slurm, and sudo for `sbatch`. The
sandbox's machines need root to boot, so the test stands in for the cloud, and boots them.
"""

import json
import os
import pwd
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from burstlane.client import Client
from tests.support.live import until
from tests.support.policy import burst, offer
from tests.support.slurm import OTHER_USER, USER, SlurmLab, folders_of_this_python

SERVER_USER = "daemon"
_SUDO_RULE = f"""{SERVER_USER} ALL=(ALL,!root) NOPASSWD: /usr/bin/sbatch
Defaults:{SERVER_USER} env_keep += "SLURM_CONF", !requiretty, !fqdn
"""
# Python may lie under a folder that only root may enter, so users get a view of it of their own.
_AS_USER = """
user=$1; shift
mount --bind "$SUDOERS" /etc/sudoers.d
while [ "$1" != -- ]; do
  held=$(mktemp -d -p "$HELD"); mount --rbind "$1" "$held"; parent=$1
  while parent=${parent%/*} && [ -n "$parent" ]; do
    if [[ -d $parent && $(stat -c %A "$parent") != *[xt] ]]; then
      mount -t tmpfs -o mode=755 tmpfs "$parent"
    fi
  done
  mkdir -p "$1"; mount --rbind "$held" "$1"; shift
done; shift
exec setpriv --reuid "$user" --regid "$user" --clear-groups "$@"
"""


class StrictLab(SlurmLab):
    """Its limits are enforced. Partition `other` has a node with a whole GPU and a slice."""

    more_settings, scheduler = "Licenses=solver:1\n", None

    def lab(self, *words):
        done = super().lab(*words)
        if words == ("up",):
            super().lab("stop-controller")
            text = self.conf.read_text().replace("associations,qos", "associations,qos,limits")
            if self.scheduler:
                text = re.sub(r"(?<=SchedulerParameters=).*", self.scheduler, text)
            self.conf.write_text(text + self.more_settings)
            super().lab("start-controller")
        return done

    def up(self):
        super().up()
        add = ("sacctmgr", "--immediate", "add")
        self.run(*add, "user", SERVER_USER, "account=general", "adminlevel=admin")
        self.run(*add, "account", "vision-3d", "parent=vision")
        self.run(*add, "user", USER, "account=vision-3d")
        self.run(*add, "account", "one-at-a-time", "parent=vision")
        self.run(*add, "user", USER, "account=one-at-a-time", "maxjobs=1")
        shown = ("scontrol", "show", "assoc_mgr", "flags=assoc")
        until(lambda: f"Account=one-at-a-time UserName={USER}" in self.run(*shown))

    def add_sliced_node(self, name):
        """Join a node with two whole A100s and one slice to partition `other`."""
        state, script = self.state, self.state / "sliced.sh"
        lines = (
            "Name=gpu Type=a100 File=/dev/nvidia[0-1]",
            "Name=gpu Type=1g.10gb File=/dev/nvidia2",
        )
        folder = state / "sliced"
        folder.mkdir(exist_ok=True)
        shutil.copy(self.conf, folder)
        for own in state.glob("cgroup.conf"):
            shutil.copy(own, folder)
        (folder / "gres.conf").write_text("\n".join(lines) + "\n")
        facts = "CPUs=8 RealMemory=16384 Feature=other Gres=gpu:a100:2,gpu:1g.10gb:1 State=DRAIN"
        script.write_text(f"SLURM_CONF={folder}/slurm.conf slurmd -Z -N {name} --conf '{facts}'\n")
        self.lab("boot", name, 3, script)
        until((state / "node" / name / "up").exists)
        self.run("scontrol", "update", f"NodeName={name}", "State=UNDRAIN")


class Site:
    """This is the lab, a server on it, and the commands that people type."""

    def __init__(self, lab, *, may_sudo=True):
        self.lab, self.folder = lab, lab.state.parent / "server"
        self.home, self.work = self.folder / "home", lab.shared
        self._requests, self._stopped = self.folder / "machines", threading.Event()
        for folder in (self.folder, self._requests):
            folder.mkdir()
            shutil.chown(folder, SERVER_USER)
        self._sudoers = self.folder / "sudoers.d"
        self._sudoers.mkdir()
        (self._sudoers / "burstlane").write_text(_SUDO_RULE if may_sudo else "")
        self.client = Client(home=self.home)
        self._cloud = threading.Thread(target=self._serve_machines)
        self._cloud.start()

    def config(self, offers=None, rules=None, london=None, split=False, **changes):
        """With `split`, partition `other` is a pool of its own."""
        lab, requests = self.lab, self._requests
        slurm = {
            "conf": str(lab.conf),
            "munge_socket": str(lab.munge_socket),
            "scratch": str(lab.state / "scratch"),
            "teams": {"language": {"account": "nlp-lab"}},
            "burst": [{"teams": ["vision", "language"], "tier": "open"}]
            if rules is None
            else rules,
        }
        home = {"engine": "slurm", "country": "GB", "on_prem": True, "gpu_hour_cost": 3600}
        home["max_queued"] = 8
        parts = {"home": ["gpu"], "other": ["other"]} if split else {"home": ["gpu", "other"]}
        owned = {name: home | {"slurm": slurm | {"partitions": own}} for name, own in parts.items()}
        ask = f'cp "$BURSTLANE_JOIN_SCRIPT" {requests}/"$BURSTLANE_NODE".sh; touch {requests}/'
        rented = burst(
            *(offers or [offer(type="t4", gpus="T4:1", on_demand=1, spot=0.1), offer()]),
            idle_timeout=1,
            mounts=[str(lab.shared)],
            boot_command=ask + '"$BURSTLANE_NODE.$BURSTLANE_GPUS".boot',
            kill_command=f'touch {requests}/"$BURSTLANE_NODE".0.kill',
        )
        return {
            "server": {"store": str(self.folder / "store"), "country": "GB", "on_prem": True},
            "pools": owned | {"london": rented | (london or {})},
            "teams": {"vision": {}, "language": {"budget": 20}},
        } | changes

    def up(self, config=None):
        """Start or reload the server."""
        file = self.folder / "burstlane.yaml"
        file.write_text(json.dumps(config or self.config()))
        self.pid = json.loads(self.command("up", "-c", file, "--json").stdout)["pid"]
        assert Path(f"/proc/{self.pid}").stat().st_uid == pwd.getpwnam(SERVER_USER).pw_uid
        self.url = self.client.server()["url"]
        until(lambda: self.client.nodes(owned_too=True))

    def kill_server(self):
        os.kill(self.pid, signal.SIGKILL)

    def command(self, *words, user=SERVER_USER, expect=0, folder=None, **variables):
        """Run burstlane as a user. Any but the server's own has its URL, and no token unasked."""
        env = {"PATH": "/usr/bin:/usr/sbin", "HELD": str(self.folder), "HOME": "/nonexistent"}
        env |= {"SLURM_CONF": str(self.lab.conf), "SUDOERS": str(self._sudoers), **variables}
        env |= (
            {"BURSTLANE_HOME": str(self.home)}
            if user == SERVER_USER
            else {"BURSTLANE_URL": self.url}
        )
        done = subprocess.run(
            [
                *("unshare", "--mount", "bash", "-ec", _AS_USER, "-", user),
                *(*folders_of_this_python(), "--", sys.executable, "-m", "burstlane"),
                *map(str, words),
            ],
            cwd=folder or self.folder,
            env=env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == expect, shlex.join(map(str, words)) + done.stdout + done.stderr
        return done

    def sbatch(self, command, *options, user=USER):
        """Submit one GPU's work for team vision, unless the options say otherwise."""
        usual = ("--gres=gpu:1", "--time=5", f"--chdir={self.work}")
        account = ("--account=vision",) if user == USER else ()
        return self.lab.sbatch(command, *usual, *account, *options, user=user)

    def fill_home(self):
        """Have somebody of no team take every GPU, and return their job."""
        job = self.lab.sbatch("sleep 900", "--gres=gpu:2", "--nodes=2", user=OTHER_USER)
        until(lambda: self.lab.field(job, "State") == "RUNNING")
        return job

    def wait_for_note(self, job, words):
        """Wait until `squeue` shows these words on the job."""
        try:
            until(lambda: words in self.lab.field(job, "admin_comment"), timeout=120, every=0.2)
        except AssertionError as error:
            error.add_note(self.lab.run("scontrol", "show", "job", job))
            raise

    def wait_for_state(self, job, state):
        """Wait for the job to be in this state, and return the nodes that it has or had."""
        try:
            until(lambda: self.lab.field(job, "State") == state, every=0.2)
        except AssertionError as error:
            log = (self.home / "server.log").read_text()
            error.add_note(f"{self.lab.run('scontrol', 'show', 'job', job)}\n{log}")
            raise
        return self.lab.field(job, "NodeList")

    def nodes_ever_rented(self):
        return len(list(self._requests.glob("*.sh")))

    def clear(self):
        """End every job, and wait until nothing is live or rented."""
        if jobs := self.lab.live_jobs():
            self.lab.run("scancel", "--quiet", *set(jobs), check=False)
        until(
            lambda: not (self.lab.live_jobs() or self.client.workloads() or self.client.nodes()),
            every=0.2,
        )
        for script in self._requests.glob("*.sh"):
            script.unlink()

    def close(self):
        with suppress(Exception):
            self.command("down", "--cancel")
        self._stopped.set()
        self._cloud.join()
        log = (self.home / "server.log").read_text()
        assert "Traceback" not in log, log

    def _serve_machines(self):
        while not self._stopped.wait(0.1):
            for request in [*self._requests.glob("*.boot"), *self._requests.glob("*.kill")]:
                node, gpus, verb = request.name.split(".")
                request.unlink()
                if verb == "boot":
                    self.lab.lab("boot", node, gpus, self._requests / f"{node}.sh")
                else:
                    self.lab.kill_node(node)
