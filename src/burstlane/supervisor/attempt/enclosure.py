"""On an isolated pool, an attempt runs under bubblewrap, in two layers.

The supervisor sees only this attempt's files, so a link that the job leaves leads it nowhere else.
The commands see less again, and have processes and a network of their own.
"""

import json
import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import Enclosure
from burstlane.storage.backends.signed import without_loopback
from burstlane.supervisor import processes
from burstlane.supervisor.attempt.supervisor import AttemptSupervisor
from burstlane.supervisor.folders import MemberFolder
from burstlane.supervisor.inside.streams import Streams
from burstlane.supervisor.network.relay import Relay
from burstlane.supervisor.preparation import commands

# Until the supervisor runs, secrets are kept here: one named LD_PRELOAD must not load a library.
SECRETS_VARIABLE = "BURSTLANE_SECRETS"

_NAME_SERVER = b"nameserver 10.0.2.3\n"  # slirp4netns's
_MOST_CONNECTIONS = 4096


def enter(folder: Path, enclosure: Enclosure) -> NoReturn:
    """Start the supervisor again, in the outer layer. It keeps the folder's lock."""
    again = [sys.executable, "-P", "-m", "burstlane.supervisor", "enclosed", str(folder)]
    bwrap = enclosure["bwrap"]
    os.execv(bwrap, [bwrap, *enclosure["outer"], "--chdir", str(folder), "--", *again])


class EnclosedSupervisor(AttemptSupervisor):
    """Supervises an attempt from the outer layer, and runs its commands in the inner one."""

    def __init__(self, folder: MemberFolder) -> None:
        secrets = json.loads(os.environ.pop(SECRETS_VARIABLE, "{}"))
        # For the helpers, which run outside the inner layer and take nothing from the job.
        self._plain = dict(os.environ)
        os.environ.update(secrets)
        super().__init__(folder)
        # The store and the log have taken what they need, and `_env` has the commands' copy.
        os.environ.clear()
        os.environ.update(self._plain)
        self._enclosure = self._spec["enclosure"]
        self._network: _Network | None = None

    def _make_socket(self, family: socket.AddressFamily) -> socket.socket:
        return self._network.make_socket(family) if self._network else socket.socket(family)

    def _popen(
        self, run: str, env: dict[str, str], streams: Streams | None = None
    ) -> subprocess.Popen[bytes]:
        """Start a script in the inner layer, with the attempt's own network if it has one."""
        env, enclosure = self._env | env, self._enclosure
        options, descriptors, entering = list(enclosure["inner"]), [], list[str]()
        for path in (self._preparation.cache(), *self._claim.places):
            options += ["--bind", str(path), str(path)]
        if enclosure["own_network"]:
            self._network = self._network or _Network(self._plain)
            entering = self._network.entering
            env |= without_loopback(env)
            if self._spec.get("serving") and "PORT" in env:
                self._network.publish(int(env["PORT"]))
            descriptors.append(_in_memory(_NAME_SERVER))
            options += ["--ro-bind-data", str(descriptors[0]), "/etc/resolv.conf"]
        else:
            options += ["--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
        # In a file: bubblewrap itself must not run with the job's variables, nor `ps` show them.
        options += [word for pair in env.items() for word in ("--setenv", *pair)]
        options += ["--chdir", str(self._workspace.work)]
        descriptors.append(_in_memory(b"".join(os.fsencode(option) + b"\0" for option in options)))
        marks = (processes.MEMBER_VARIABLE, processes.SIDECAR_VARIABLE)
        words = [*entering, enclosure["bwrap"], "--args", str(descriptors[-1])]
        try:
            return subprocess.Popen(
                [*words, "--", *commands.in_an_enclosure(run)],
                env=self._plain | {name: env[name] for name in marks if name in env},
                pass_fds=descriptors,
                **(streams or Streams.to_log(self._log.pipe)).popen_options(),
            )
        finally:
            for descriptor in descriptors:
                os.close(descriptor)


class _Network:
    """Gives an attempt's commands one network, which leads out but not to the machine's loopback.

    Its helpers end when the supervisor does: they wait on a pipe that only the supervisor holds.
    """

    def __init__(self, env: dict[str, str]) -> None:
        self._env, self._published = env, False
        self._socket_maker: socket.socket | None = None
        self._making_a_socket = threading.Lock()
        self._alive, _ = os.pipe()
        keep = ["/bin/sh", "-c", "echo; exec cat"]
        holder = self._start(["unshare", "--map-current-user", "--net", *keep])
        if holder.stdout and (said := holder.stdout.readline()) != b"\n":
            _fail(said)
        pid = str(holder.pid)
        self.entering = ["nsenter", "--target", pid, "--user", "--net", "--preserve-credentials"]
        ready, told = os.pipe()
        options = ["--configure", "--mtu=65520", "--disable-host-loopback", "--exit-fd=0"]
        slirp = self._start(["slirp4netns", *options, f"--ready-fd={told}", pid, "tap0"], told)
        os.close(told)
        with os.fdopen(ready, "rb") as signal:
            if not signal.read(1):
                _fail(slirp.communicate()[0])

    def publish(self, port: int) -> None:
        """Offer a replica's port on this machine's loopback, for the gateway and for no job."""
        if not self._published:
            with socket.socket() as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(("127.0.0.1", port))
                relay = [sys.executable, "-P", "-m", "burstlane.supervisor", "relay"]
                self._start([*self.entering, *relay, str(listener.fileno())], listener.fileno())
            self._published = True

    def make_socket(self, family: socket.AddressFamily) -> socket.socket:
        """Return a socket in this network. Only a process in it can make one, so a helper does."""
        with self._making_a_socket:
            if self._socket_maker is None:
                self._socket_maker, theirs = socket.socketpair()
                maker = [sys.executable, "-P", "-m", "burstlane.supervisor", "sockets"]
                with theirs:
                    self._start([*self.entering, *maker, str(theirs.fileno())], theirs.fileno())
            self._socket_maker.sendall(bytes([family]))
            if not (descriptors := socket.recv_fds(self._socket_maker, 1, 1)[1]):
                raise OSError("its network makes no such socket")
        return socket.socket(fileno=descriptors[0])

    def _start(self, words: list[str], *descriptors: int) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            words,
            env=self._env,
            stdin=self._alive,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            pass_fds=descriptors,
        )


def _fail(said: bytes) -> NoReturn:
    words = " ".join(said.decode(errors="replace").split())[-300:]
    raise BurstlaneError(
        f"it got no network of its own ({words}). The pool's `isolation` needs user namespaces, "
        "and a /dev/net/tun that the server's user may open"
    )


def relay(descriptor: int) -> None:
    """Pass connections from the machine's socket to a replica, once the replica listens.

    This runs in the attempt's network.
    """
    listener = socket.socket(fileno=descriptor)
    replica = listener.getsockname()
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        with suppress(OSError):
            socket.create_connection(replica).close()
            listener.listen(_MOST_CONNECTIONS)
            Relay(listener, lambda: socket.create_connection(replica), _MOST_CONNECTIONS)
            sys.stdin.read()


def make_sockets(descriptor: int) -> None:
    """Send the supervisor a new socket of each family that it asks for, until it ends.

    This runs in the attempt's network.
    """
    supervisor = socket.socket(fileno=descriptor)
    while family := supervisor.recv(1):
        try:
            with socket.socket(family[0]) as made:
                socket.send_fds(supervisor, [family], [made.fileno()])
        except OSError:
            supervisor.sendall(family)


def _in_memory(content: bytes) -> int:
    descriptor = os.memfd_create("burstlane")
    os.pwrite(descriptor, content, 0)
    return descriptor
