"""This module has private networks, and machines in them that run a real boot script.

None has a route out.
"""

import ctypes
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from burstlane.supervisor.network.relay import Relay
from tests.support.live import until
from tests.support.parts import missing

MACHINE = Path(__file__).with_name("machine.sh")
# Each machine's own loopback has its stand-in for the metadata service here.
METADATA_PORT = 8169
METADATA_URL = f"http://127.0.0.1:{METADATA_PORT}"
PATH = "/usr/sbin:/usr/bin"
_CLONE_NEWNET = 0x40000000
_PRIVATE = ("unshare", "--mount-proc", "--uts", "--ipc", "--pid", "--fork", "--kill-child")
_libc = ctypes.CDLL(None, use_errno=True)


class Network:
    """This is a network namespace, which lasts until it is closed."""

    def __init__(self, descriptor):
        self._descriptor, self._cleanup = descriptor, ExitStack()
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.name = str(Path(self.path).readlink())

    @classmethod
    def current(cls):
        return cls(os.open("/proc/thread-self/ns/net", os.O_RDONLY))

    @classmethod
    def new(cls):
        def make():
            _check(_libc.unshare(_CLONE_NEWNET))
            return cls.current()

        with ThreadPoolExecutor(1) as thread:
            network = thread.submit(make).result()
        network.ip("link set lo up")
        return network

    @contextmanager
    def entered(self):
        """Move this thread into the network, with the threads and processes that it starts."""
        with Path("/proc/thread-self/ns/net").open() as before:
            _check(_libc.setns(self._descriptor, _CLONE_NEWNET))
            try:
                yield
            finally:
                _check(_libc.setns(before.fileno(), _CLONE_NEWNET))

    def run(self, *words, text=None, env=None):
        assert self.name != OUTSIDE.name, "this would change the test machine's own network"
        words = ["nsenter", f"--net={self.path}", *map(str, words)]
        return _run(words, text, env)

    def ip(self, *commands):
        self.run("ip", "-batch", "-", text="\n".join(commands))

    def cable(self, other, name, address, far_name, far_address):
        self.ip(f"link add {name} type veth peer name {far_name} netns {other.path}")
        for side, link, at in ((self, name, address), (other, far_name, far_address)):
            side.ip(*([f"address add {at} dev {link}"] if at else []), f"link set {link} up")

    def listen(self, address, port=0):
        with self.entered():
            return self._cleanup.enter_context(socket.create_server((address, port)))

    def forward(self, address, port, network, to_port):
        """Serve here what listens on the loopback of `network`. Returns the port."""
        listener = self.listen(address, port)

        def connect():
            with network.entered():
                return socket.create_connection(("127.0.0.1", to_port))

        self._cleanup.callback(Relay(listener, connect, 1000).close)
        return listener.getsockname()[1]

    def reaches(self, address, port, timeout=10):
        assert self.name != OUTSIDE.name
        with self.entered(), suppress(OSError), socket.create_connection((address, port), timeout):
            return True
        return False

    def close(self):
        self._cleanup.close()
        os.close(self._descriptor)


class Box:
    """This is a process tree in mount and PID namespaces of its own, inside a private network."""

    def __init__(self, network, log, *words, env=None):
        assert network.name != OUTSIDE.name
        self.network, self._log = network, log
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                ["nsenter", f"--net={network.path}", *_PRIVATE, "tini", "--", *map(str, words)],
                env=(env or {}) | {"PATH": PATH},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        started = psutil.Process(self._process.pid)
        self.init = until(lambda: self._process.poll() is not None or started.children())[0].pid

    @property
    def running(self):
        return self._process.poll() is None

    def run(self, command):
        """Run a command as root, in all its namespaces."""
        assert self.running, self.output()
        return _run(["nsenter", "--all", f"--target={self.init}", "sh", "-ec", command])

    def output(self):
        return self._log.read_text(errors="replace")

    def close(self):
        self._process.kill()
        self._process.wait()


class Machine:
    """`image` is a shell script that makes its disk differ, before the boot."""

    def __init__(self, folder, user_data, image=""):
        self.folder, self.network, self.init, self._box = folder, Network.new(), None, None
        folder.mkdir()
        outer = Path("/proc/self/ns/mnt").readlink()
        files = {"user-data": user_data, "image.sh": image}
        for name, text in (files | {"network": self.network.name, "outer-mounts": outer}).items():
            (folder / name).write_text(str(text))

    def serve_metadata(self, url, network):
        self.network.forward("127.0.0.1", METADATA_PORT, network, int(url.rpartition(":")[2]))

    def command(self, *paths):
        return [MACHINE, self.folder, *paths]

    def boot(self, *paths):
        self._box = Box(self.network, self.folder / "console", *self.command(*paths))
        self.init = self._box.init
        return self

    def run(self, command):
        assert (self.folder / "machine").exists() and not self.is_off, self.log()
        return _run(["nsenter", "--all", f"--target={self.init}", "sh", "-ec", command])

    @property
    def is_off(self):
        return (self.folder / "off").exists()

    def log(self):
        files = [self.folder / "console", self.folder / "burstlane.log"]
        if not self.is_off and (self.folder / "machine").exists():
            files.append(Path(f"/proc/{self.init}/root/var/log/burstlane.log"))
        return "".join(file.read_text(errors="replace") for file in files if file.exists())

    def close(self):
        if self._box:
            self._box.close()
        self.network.close()


def require_tools():
    programs = ("wg", "wireguard-go", "nft", "curl", "tini", "bwrap", "slirp4netns")
    if os.geteuid() or not all(shutil.which(program, path=PATH) for program in programs):
        missing("WireGuard and nftables (run scripts/install-bridge.sh, and the tests as root)")


@pytest.fixture
def cleanup():
    """`cleanup(thing)` returns it, and closes it after the test."""
    require_tools()
    with ExitStack() as stack:

        def keep(thing):
            stack.callback(thing.close)
            return thing

        keep.enter, keep.callback = stack.enter_context, stack.callback
        yield keep


def _run(words, text=None, env=None):
    env = (env or {}) | {"PATH": PATH}
    done = subprocess.run(words, input=text or "", capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


# The test machine's own network, on whose loopback the session's servers listen.
OUTSIDE = Network.current() if Path("/proc/thread-self").exists() else None
