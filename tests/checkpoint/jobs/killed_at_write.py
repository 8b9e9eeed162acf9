"""In folder N, saves steps 10 and 20, with SIGKILL at the second save's Nth file operation."""

import os
import signal
import sys
from itertools import count

import numpy as np

from burstlane.checkpoint import Checkpointer
from burstlane.checkpoint.format import packs

packs.PACK_BYTES = 10_000  # Several packs from little data.


def state(step):
    return {"frozen": np.arange(1000), "a": np.full(1000, step), "b": np.full(1000, -step)}


def train(fatal):
    operations = count()

    def deadly(function):
        def call(*arguments, **options):
            if next(operations) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    with Checkpointer(f"{sys.argv[1]}/{fatal:03}", keep=1) as checkpoints:
        checkpoints.save(10, state(10))
        checkpoints.wait()
        for name in ("fsync", "replace", "link", "unlink"):
            setattr(os, name, deadly(getattr(os, name)))
        checkpoints.save(20, state(20))


for fatal in count():
    if os.fork() == 0:
        train(fatal)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.wait()[1])
    if code != -signal.SIGKILL:
        sys.exit(code)
