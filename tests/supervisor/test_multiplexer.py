"""Many streams share one link, and none can hold up, corrupt or exhaust another."""

import os
import socket
import struct
import threading
from contextlib import suppress
from queue import SimpleQueue

import pytest

from burstlane.supervisor.network.multiplexer import WINDOW_BYTES, Multiplexer
from tests.support.live import until


class Link:
    """This joins two multiplexers, and hands out both ends of each stream."""

    def __init__(self):
        self._dialled = SimpleQueue()
        one, other = socket.socketpair()
        self.opener, self.dialler = Multiplexer(one), Multiplexer(other, self._dial)

    def call(self, target="home"):
        ours, theirs = socket.socketpair()
        ours.settimeout(60)
        self.opener.carry(theirs, target)
        return ours

    def stream(self):
        return self.call(), self._dialled.get(timeout=60)

    def _dial(self, target):
        if target != "home":
            raise ConnectionRefusedError
        ours, theirs = socket.socketpair()
        ours.settimeout(60)
        self._dialled.put(ours)
        return theirs


@pytest.fixture
def link():
    yield (made := Link())
    made.opener.close()


def send_in_background(connection, data):
    def send():
        with suppress(OSError):
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()


def test_a_stream_that_nobody_reads_holds_up_no_other_and_loses_nothing(link):
    data = os.urandom(5 * WINDOW_BYTES + 1)
    (stalled, unread), (caller, server) = link.stream(), link.stream()
    send_in_background(stalled, data)

    send_in_background(caller, data[::-1])
    assert server.makefile("rb").read() == data[::-1]
    server.sendall(b"answered after its caller's end")
    server.close()
    assert caller.makefile("rb").read() == b"answered after its caller's end"

    assert unread.makefile("rb").read() == data
    for end in (stalled, unread, caller):
        end.close()
    until(lambda: link.opener.is_idle and link.dialler.is_idle)


def test_a_stream_ends_when_its_target_refuses_its_reader_leaves_or_the_link_does(link):
    assert link.call("elsewhere").recv(1) == b""

    caller, server = link.stream()
    caller.close()
    with pytest.raises(ConnectionError):
        while True:
            server.sendall(bytes(2**16))

    caller, server = link.stream()
    link.dialler.close()
    assert caller.recv(1) == server.recv(1) == b""
    assert link.call().recv(1) == b""
    until(lambda: link.opener.is_idle and link.dialler.is_idle)


def test_an_end_that_sends_more_than_it_has_room_for_is_cut_off():
    (theirs, ours), (unread, dialled) = socket.socketpair(), socket.socketpair()
    home = Multiplexer(ours, lambda _: dialled)
    with theirs, unread, pytest.raises(ConnectionError):
        theirs.sendall(struct.pack("!IBI", 1, 1, 0))
        for _ in range(3 * WINDOW_BYTES // 2**16):
            theirs.sendall(struct.pack("!IBI", 1, 2, 2**16) + bytes(2**16))
    assert home.closed.wait(60)
