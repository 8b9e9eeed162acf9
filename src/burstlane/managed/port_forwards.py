"""Home reaches a node's link pod with a port-forward, as `kubectl port-forward` does.

That is a WebSocket to the API server, so it takes only the kubeconfig. Each message begins with a
byte that names its channel, and each channel's first message only repeats the port.
"""

import select
import socket
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from http import HTTPStatus
from itertools import count
from typing import Any

import httpx2 as httpx
from wsproto.connection import Connection, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Event, Ping
from wsproto.utilities import generate_nonce

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import KubernetesApi, path_of
from burstlane.engines.kubernetes.credentials import sign_in
from burstlane.managed import claims
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.gateway import LinkPodAddress
from burstlane.supervisor.network.multiplexer import Dial, Multiplexer

_DATA_CHANNEL = b"\0"
_PORT_BYTES = 2
_CHUNK_BYTES = 2**17
_TIMEOUT_S = 30
# Each holds one of an HTTP client's 100 connections for as long as it lasts.
_FORWARDS_PER_CLIENT = 80


def open_link(address: LinkPodAddress, port: int, dial: Dial | None = None) -> Multiplexer:
    """Connect to a port of a node's link pod. Raises BurstlaneError unless the pod answers."""
    with ExitStack() as until_forwarding:
        api = until_forwarding.enter_context(_client_with_room(address))
        stream = until_forwarding.enter_context(_upgraded_to(api, address, port))
        opened = until_forwarding.pop_all()
    forward, (ours, theirs) = _PortForward(stream), socket.socketpair()
    threading.Thread(target=forward.run, args=(theirs, opened), daemon=True).start()
    link = Multiplexer(ours, dial)
    link.heard.wait()
    if link.closed.is_set():
        raise BurstlaneError(forward.problem or "its link pod does not answer")
    return link


def _upgraded_to(
    api: "_UpgradingApi", address: LinkPodAddress, port: int
) -> AbstractContextManager[Any]:
    """Find a node's link pod, and return the WebSocket that leads to one of its ports."""
    namespace = address["namespace"]
    selector = f"{claims.LINK}={marks.dns_label(address['node'])}"
    pods = api.items(path_of("pods", namespace), {"labelSelector": selector})
    if not pods:
        raise BurstlaneError("its link pod is gone")
    path = f"{path_of('pods', namespace, pods[0]['metadata']['name'])}/portforward"
    headers = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": generate_nonce().decode(),
        "Sec-WebSocket-Protocol": "v4.channel.k8s.io",
    }
    return api.upgraded(f"{path}?ports={port}", headers)


class _UpgradingApi(KubernetesApi):
    """This client can also turn a request into a stream of bytes."""

    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        super().__init__(partial(sign_in, kubeconfig, context))
        self.room = threading.Semaphore(_FORWARDS_PER_CLIENT)

    @contextmanager
    def upgraded(self, path: str, headers: dict[str, str]) -> Iterator[Any]:
        try:
            with self._client(None) as client, client.stream("GET", path, headers=headers) as reply:
                if reply.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
                    words = reply.read().decode(errors="replace")[:400]
                    raise BurstlaneError(f"Kubernetes refused the port-forward: {words}")
                yield reply.extensions["network_stream"]
        except httpx.HTTPError as error:
            raise BurstlaneError(f"The Kubernetes API does not answer: {error}") from None


@contextmanager
def _client_with_room(address: LinkPodAddress) -> Iterator[_UpgradingApi]:
    """Lend out a client for one port-forward. They are shared, as signing in may run a program."""
    clients = (_client_of(address["kubeconfig"], address["context"], number) for number in count())
    api = next(client for client in clients if client.room.acquire(blocking=False))
    try:
        yield api
    finally:
        api.room.release()


@cache
def _client_of(kubeconfig: str | None, context: str | None, _number: int) -> _UpgradingApi:
    return _UpgradingApi(kubeconfig, context)


class _PortForward:
    """This copies between a WebSocket and a plain socket.

    One thread does both directions, because a TLS connection is not safe to share.
    """

    def __init__(self, stream: Any) -> None:
        self._stream, self._websocket = stream, Connection(ConnectionType.CLIENT)
        self._message = bytearray()
        self._greeted: set[bytes] = set()
        self.problem = ""

    def run(self, near: socket.socket, opened: ExitStack) -> None:
        """Copy until either side ends, and then close both."""
        far = self._stream.get_extra_info("socket")
        # Whatever went wrong, the link is down, and whoever holds it opens another.
        with suppress(Exception), near, opened:
            # The HTTP client may hold the first bytes, which no poll of the socket would show.
            self._receive(near)
            for ready in _readable(far, near):
                if ready is far:
                    self._receive(near)
                elif data := near.recv(_CHUNK_BYTES):
                    self._send(BytesMessage(_DATA_CHANNEL + data))
                else:
                    return

    def _receive(self, near: socket.socket) -> None:
        self._websocket.receive_data(self._stream.read(_CHUNK_BYTES, _TIMEOUT_S) or None)
        for event in self._websocket.events():
            if isinstance(event, CloseConnection):
                raise EOFError
            if isinstance(event, Ping):
                self._send(event.response())
            elif isinstance(event, BytesMessage):
                self._message += event.data
                if event.message_finished:
                    self._take(bytes(self._message[:1]), self._message[1:], near)
                    self._message = bytearray()

    def _take(self, channel: bytes, data: bytearray, near: socket.socket) -> None:
        if channel not in self._greeted:
            self._greeted.add(channel)
            data = data[_PORT_BYTES:]
        if channel == _DATA_CHANNEL:
            near.sendall(data)
        elif data:
            self.problem = data.decode(errors="replace")[:300]
            raise EOFError

    def _send(self, event: Event) -> None:
        self._stream.write(self._websocket.send(event), _TIMEOUT_S)


def _readable(far: Any, near: socket.socket) -> Iterator[object]:
    """Yield each of the two sockets whenever it has something to read."""
    poll, by_descriptor = select.poll(), {end.fileno(): end for end in (far, near)}
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    while True:
        while hasattr(far, "pending") and far.pending():
            yield far
        yield from (by_descriptor[descriptor] for descriptor, _ in poll.poll())
