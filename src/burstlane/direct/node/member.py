"""This is the entry to a member's supervisor on a direct node. It runs as the job user.

With a socket's descriptor as its argument, it forks for each member that it is sent, so that none
waits for Python to start. With none, it is the one member of a container, named on its input.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import burstlane.storage.backends.layered
import burstlane.storage.backends.signed  # noqa: F401  Every member needs both, so they are loaded ahead.
from burstlane.supervisor.attempt.supervisor import supervise_attempt


def supervise(orders_descriptor: int) -> None:
    with os.fdopen(orders_descriptor) as file:
        orders = json.load(file)
    os.environ.update(orders["variables"])
    os.chdir(orders["folder"])
    supervise_attempt(Path(orders["folder"]))


def fork_for_each_member(channel: socket.socket) -> None:
    """Fork a supervisor for each set of descriptors that arrives, until the socket closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system reaps them.
    while descriptors := socket.recv_fds(channel, 1, 3)[1]:
        orders, lock, errors = descriptors
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            channel.close()
            os.setsid()
            for output in (sys.stdout, sys.stderr):
                os.dup2(errors, output.fileno())
            os.set_inheritable(lock, False)  # It stays open, which shows that this member lives.
            return supervise(orders)
        for descriptor in descriptors:
            os.close(descriptor)
    return None


if __name__ == "__main__":
    if len(sys.argv) > 1:
        fork_for_each_member(socket.socket(fileno=int(sys.argv[1])))
    else:
        supervise(os.dup(sys.stdin.fileno()))
