"""This module lets a job and its test wait for each other without home, through the cloud's own
network.
"""

import time
from contextlib import ExitStack, contextmanager

from tests.support.metadata import metadata_service
from tests.support.vm.network import NEIGHBOUR


class Gate:
    """A gate is a small server at which a job waits, and to which it can report."""

    def __init__(self):
        self.url, self.is_open = "", False
        self.heard_at = {}  # The monotonic time at which each word was first told.

    def wait(self):
        """Return the shell command that waits until the gate is open."""
        return f"until curl --silent --fail {self.url}/wait; do sleep 1; done"

    def tell(self, word):
        """Return the shell command that tells the word."""
        return f"curl --silent {self.url}/{word}"

    def answer(self, method, path, headers):
        self.heard_at.setdefault(path.removeprefix("/"), time.monotonic())
        return (200, "") if self.is_open else (503, "")


@contextmanager
def gate_in(lab):
    gate = Gate()
    with ExitStack() as cleanup:
        with lab.network.internet.entered():
            url = cleanup.enter_context(metadata_service(gate.answer))
        gate.url = url.replace("127.0.0.1", NEIGHBOUR)
        yield gate
