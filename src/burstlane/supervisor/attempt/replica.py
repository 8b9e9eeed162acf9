"""A service's replica gets a port and health checks, and finishes its requests before it stops."""

import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import psutil

from burstlane.model.units import format_duration
from burstlane.model.wire.nodes import MemberSpec, ServingSpec
from burstlane.model.wire.replica_urls import url_of
from burstlane.supervisor.network.calls import call
from burstlane.supervisor.network.gate import ReplicaGate, gate_key
from burstlane.supervisor.network.ports import claim_port
from burstlane.supervisor.network.reports import Reporter
from burstlane.system import http
from burstlane.system.addresses import address_towards

# Only a gateway checks callers' keys, so a replica is to be out of everybody else's reach.
_HOST = "127.0.0.1"
_EXPOSED = (
    "Its replica listens beyond loopback, where others on the network may call it with no key. "
    "Have it listen on $BURSTLANE_HOST alone."
)
_FIRST_PAUSE_S, _PAUSE_S = 0.1, 2
_TIMEOUT_S = 10
# Gateways stop sending to it much sooner. A restart costs minutes, so it gets time to recover.
UNHEALTHY_S = 60
# No health check, ours or a gateway's, keeps its connection open for this long.
_REQUEST_S = _TIMEOUT_S + 1
_MAX_REPLY_BYTES = 5_000_000
# The part of a notice that is kept for the command to exit in.
_EXIT_SHARE = 0.25


class ReplicaSupervisor:
    """Watches the health of one replica, and tells the server when it is ready."""

    def __init__(
        self,
        spec: MemberSpec,
        serving: ServingSpec,
        reporter: Reporter,
        make_socket: Callable[[socket.AddressFamily], socket.socket] = socket.socket,
    ) -> None:
        """`make_socket` returns a socket in the network that the replica has."""
        self._make_socket = make_socket
        self._spec, self._serving, self._reporter = spec, serving, reporter
        self._port, self._claim = claim_port()
        self._metrics_port, self._metrics_claim = claim_port()
        self._url = url_of(_HOST, self._port)
        self._gate: ReplicaGate | None = None
        self._open_since: dict[object, float] = {}  # by the caller's address
        self._halted = threading.Event()
        self.ready = False
        self.problem: str | None = None

    @property
    def variables(self) -> dict[str, str]:
        ports = {"PORT": str(self._port), "BURSTLANE_METRICS_PORT": str(self._metrics_port)}
        return ports | {"BURSTLANE_HOST": _HOST}

    def start(self, give_up: Callable[[], None]) -> None:
        """Begin the checks. If they keep failing, set `problem` and call `give_up`."""
        if self._spec["rank"] == 0:
            self._url = self._open_gate() if self._spec.get("nodes") else self._url
            threading.Thread(target=self._watch, args=[give_up], daemon=True).start()

    def metrics(self) -> str | None:
        """Return the page of metrics, from their own port if the replica listens there."""
        if not self.ready:
            return None
        status, body = self._get(self._serving["metrics"], self._metrics_port)
        if status is None:
            status, body = self._get(self._serving["metrics"], self._port)
        return body if status == 200 else None

    def drain(self, notice_s: float, has_exited: Callable[[], bool]) -> float:
        """Wait until no gateway has a request here, and return what is left of the notice."""
        began, spec = time.monotonic(), self._spec
        limit_s = min(self._serving["drain_s"], notice_s * (1 - _EXIT_SHARE))
        # A gang's other members do the first one's work, so they wait with it.
        path = f"/v1/attempts/{spec['attempt']}/{spec['rank']}/drain"
        while (self.ready or spec["rank"]) and time.monotonic() - began < limit_s:
            if (call(spec["contact"], path, {}) or {}).get("drained") or has_exited():
                break
            time.sleep(0.25)
        return max(notice_s - (time.monotonic() - began), 0)

    def halt(self) -> None:
        self._halted.set()

    def _watch(self, give_up: Callable[[], None]) -> None:
        """Check the replica's health, often until it is ready and then at a steady pace."""
        good_at, pause_s = time.monotonic(), _FIRST_PAUSE_S
        while not self._halted.wait(pause_s):
            fault, now = self._fault(), time.monotonic()
            limit_s = UNHEALTHY_S if self.ready else self._serving["start_timeout_s"]
            if fault is None:
                if not self.ready:
                    self.ready = True
                    self._announce()
                good_at, pause_s = now, _PAUSE_S
            elif self.ready and self._is_working_on_a_request(now):
                good_at, pause_s = now, _PAUSE_S
            elif now - good_at >= limit_s:
                how = "was unhealthy for" if self.ready else "was not healthy after"
                self.problem = f"it {how} {format_duration(limit_s)}: {fault}"
                return give_up()
            else:
                pause_s = min(_FIRST_PAUSE_S + (now - good_at) / 50, _PAUSE_S)
        return None

    def _open_gate(self) -> str:
        """Let gateways in from the cluster's network, and return the URL at which they call."""
        contact = self._spec["contact"]
        address, key = _own_address(contact["url"]), gate_key(contact["token"])
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        port, claim = claim_port()
        with claim:
            listener = socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN)
        self._gate = ReplicaGate(listener, partial(self._dial, _HOST, self._port), key)
        return url_of(address, port)

    def _announce(self) -> None:
        """Report that the replica is ready, and warn if it can be called with no gateway."""
        if not self._serving.get("firewalled") and _listens_beyond_loopback(self._port):
            self._reporter.report("warning", message=_EXPOSED)
        self._reporter.report("ready", url=self._url, gated=self._gate is not None)

    def _is_working_on_a_request(self, now: float) -> bool:
        """Return whether some caller has been waiting for longer than any health check does.

        A server that takes one request at a time answers nothing else meanwhile. If it has hung,
        the gateway closes that connection after `request_timeout`.
        """
        callers = [found.raddr for found in _sockets_on(self._port, psutil.CONN_ESTABLISHED)]
        self._open_since = {caller: self._open_since.get(caller, now) for caller in callers}
        return now - min(self._open_since.values(), default=now) >= _REQUEST_S

    def _fault(self) -> str | None:
        """Return why the replica is not healthy, or None if it is."""
        path = self._serving["health"]
        status, words = self._get(path, self._port)
        if status is None:
            where = f"{_HOST}:{self._port}"
            return f"no answer at {where} ({words}); listen on $BURSTLANE_HOST and $PORT"
        return None if 200 <= status < 300 else f"{path} answers {status}"

    def _get(self, path: str | None, port: int) -> tuple[int | None, str]:
        """Return the status and body of a GET. With no path, a connection counts as a 200."""
        try:
            url = url_of(_HOST, port)
            dial = self._dial if port == self._metrics_port else None
            with closing(http.connect(url, _TIMEOUT_S, dial=dial)) as connection:
                if dial is None:
                    connection.connect()
                if path is None:
                    return 200, ""
                reply = http.exchange(connection, "GET", path, max_bytes=_MAX_REPLY_BYTES)
        except http.REQUEST_ERRORS as error:
            return None, getattr(error, "strerror", None) or type(error).__name__
        return reply.status, reply.text

    def _dial(self, host: str, port: int) -> socket.socket:
        """Connect from inside the replica's network, which shows only $PORT to the machine."""
        connection = self._make_socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        try:
            connection.settimeout(_TIMEOUT_S)
            connection.connect((host, port))
        except OSError:
            connection.close()
            raise
        return connection


def _sockets_on(port: int, status: str) -> list[Any]:
    """Return the machine's TCP sockets in this state on this port, or none if it does not tell."""
    with suppress(psutil.Error, OSError):
        return [
            found
            for found in psutil.net_connections("tcp")
            if found.status == status and found.laddr and found.laddr.port == port
        ]
    return []


def _listens_beyond_loopback(port: int) -> bool:
    # Java listens on an IPv4 address in its IPv6 form.
    hosts = (found.laddr.ip for found in _sockets_on(port, psutil.CONN_LISTEN))
    return not all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)


def _own_address(server: str) -> str:
    """Return the cluster's address for this node, or else the one that calls the server.

    A name is the last resort: nothing at home may know a rented node's.
    """
    given, url = os.environ.get("BURSTLANE_ADDRESS", ""), urlsplit(server)
    with suppress(ValueError):
        return str(ipaddress.ip_address(given))
    with suppress(OSError):
        return address_towards(url.hostname or "", socket.AF_UNSPEC)
    return given or socket.gethostname()
