"""This is a user's laptop in the VM lab: the commands and the server run there, and not as root."""

import os
import pwd
import signal
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from burstlane.client import Client
from tests.support.live import Live, until
from tests.support.parts import REPOSITORY
from tests.support.vm.clouds import cloud_of_machines
from tests.support.vm.network import METADATA_URL

_USER = pwd.getpwnam("nobody")
# What the clouds' stand-ins set in this process for their SDKs.
_CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "NO_GCE_", "AZURE_", "MSI_", "REQUESTS_CA_")
_PATIENCE_S = 1800


class Laptop(Live):
    """This installation runs as an ordinary user, in home's network."""

    def __init__(self, cloud, environment):
        """`environment` is the virtual environment in which burstlane is installed."""
        self.cloud, self.lab = cloud, cloud.lab
        self.folder = self.lab.folder / f"laptop-{cloud.name}"
        self.folder.mkdir()
        os.chown(self.folder, _USER.pw_uid, _USER.pw_gid)
        self.home = self.folder / "home"
        self.client = Client(home=self.home)
        self.env = {key: os.environ[key] for key in os.environ if key.startswith(_CLOUD_VARIABLES)}
        self.env |= {
            "PATH": f"{environment}/bin:/usr/bin",
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "OMP_NUM_THREADS": "1",
            "BURSTLANE_HOME": str(self.home),
            "BURSTLANE_ADDRESS_URL": self.lab.address_url,
        }

    def start(self, *words, folder=None, **options):
        """Start any program as the user. `options` are those of Popen."""
        entering = ["nsenter", f"--net={self.lab.network.home.path}"]
        as_user = [
            "setpriv",
            f"--reuid={_USER.pw_uid}",
            f"--regid={_USER.pw_gid}",
            "--clear-groups",
        ]
        command = [*entering, *_revealing_this_python(), *as_user, *map(str, words)]
        return subprocess.Popen(command, cwd=folder or self.folder, env=self.env, **options)

    def run(self, *words, expect=0, folder=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with self.start(*words, folder=folder, stdin=subprocess.DEVNULL, **pipes) as process:
            stdout, stderr = process.communicate()
        assert expect in (None, process.returncode), stdout + stderr + self.account_of_events()
        return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)

    def command(self, *words, expect=0, folder=None):
        return self.run("burstlane", *words, expect=expect, folder=folder)

    def connect_aws(self, **pool_keys):
        """Run `connect`, with the keys that say where the lab has AWS's other services."""
        store = {"store.endpoint": self.lab.s3_url, "store.country": "GB"}
        keys = {"metadata_url": METADATA_URL, **store, **pool_keys}
        settings = [f"--set={key}={value}" for key, value in keys.items()]
        self.command("connect", "aws", "--region=eu-west-2", "--budget=100", "--yes", *settings)

    def set_secret(self, name, value):
        self.run("sh", "-c", 'printf %s "$1" | burstlane secret set "$0"', name, value)

    def wait_until(self, condition, timeout=_PATIENCE_S):
        """The limit is long, as an emulated machine on a busy one takes minutes to boot."""
        try:
            return until(condition, timeout, every=0.5)
        except AssertionError as error:
            error.add_note(self.account_of_events())
            raise

    def wait(self, name, state="succeeded"):
        workload = self.client.wait(name, timeout=_PATIENCE_S)
        assert workload["state"] == state, (workload, self.log(name), self.account_of_events())
        return workload

    def wait_for_log(self, name, text):
        def has_logged():
            has_ended = self.client.workload(name)["state"] in ("succeeded", "failed", "cancelled")
            found = text in self.log(name)
            assert found or not has_ended, self.log(name)
            return found

        self.wait_until(has_logged)

    def output(self, name, file):
        """Return the text of one of the workload's outputs."""
        self.client.outputs(name, self.folder / "outputs" / name)
        return (self.folder / "outputs" / name / file).read_text()

    def account_of_events(self):
        """Return what helps to explain a failure: the ends of the server's log and of the
        nodes'.
        """
        files = [self.home / "server.log", *self.home.glob("boot-logs/*")]
        logs = {file.name: file.read_text(errors="replace") for file in files if file.exists()}
        logs |= {name: machine.console() for name, machine in self.lab.machines.items()}
        return "".join(f"\n--- {name}\n{log[-2000:]}" for name, log in logs.items())

    @contextmanager
    def asleep(self):
        """Close the lid: every process stands still, and the network is gone."""
        with self.lab.network.home_cut_off():
            self._signal_all(signal.SIGSTOP)
            try:
                yield
            finally:
                self._signal_all(signal.SIGCONT)

    def close(self):
        self._signal_all(signal.SIGKILL)
        log = self.home / "server.log"
        assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()

    def _signal_all(self, number):
        """Reach only what `start` started: the user's processes in this lab's own network."""
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                network = str(Path(f"/proc/{process.pid}/ns/net").readlink())
                if network == self.lab.network.home.name and process.uids().real == _USER.pw_uid:
                    process.send_signal(number)


@contextmanager
def laptop_beside(lab, cloud_name, environment=sys.prefix):
    """Yield a laptop with an account on that cloud. This thread is in its network meanwhile."""
    with (
        cloud_of_machines(lab, cloud_name) as cloud,
        closing(Laptop(cloud, environment)) as laptop,
    ):
        yield laptop


def _revealing_this_python():
    """Return the words that let another user run a Python or a checkout that lies under /root."""
    folders = sorted(
        {Path(folder).resolve() for folder in (sys.base_prefix, sys.prefix, REPOSITORY)}
    )
    closed = {
        parent for folder in folders for parent in folder.parents if not parent.stat().st_mode & 1
    }
    words = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"]
    for parent in sorted(closed):
        words += ["--tmpfs", str(parent)]
    for folder in folders:
        words += ["--dir", str(folder), "--ro-bind", str(folder), str(folder)]
    return words
