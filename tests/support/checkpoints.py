"""These helpers save, restore and damage checkpoints."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from burstlane.checkpoint import Checkpointer
from burstlane.checkpoint.readers.catalog import list_checkpoints
from burstlane.storage.locations import open_store
from tests.support.parts import REPOSITORY, missing

JOBS = REPOSITORY / "tests/checkpoint/jobs"
MB = 2**20


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def save(location, step, state, **options):
    with Checkpointer(location, **options) as checkpoints:
        checkpoints.save(step, state)
    return checkpoints.last_saved


def restore(location, into=None, **options):
    with Checkpointer(location) as checkpoints:
        return checkpoints.restore(into, **options)


def summaries(location):
    return [each.summary for each in list_checkpoints(open_store(location)) if each.summary]


def steps(location):
    return [summary.step for summary in summaries(location)]


def newest_only(location, suffix):
    """Return the largest file that the newest checkpoint does not share with an older one."""
    newest, *older = summaries(location)
    own = set(newest.objects).difference(*(summary.objects for summary in older))
    return Path(location, max((key for key in own if key.endswith(suffix)), key=newest.objects.get))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def unused_files(location):
    used = {key for summary in summaries(location) for key in summary.objects}
    files = (path for path in Path(location, "data").rglob("*") if path.is_file())
    return {str(path.relative_to(location)) for path in files} - used


def require(*modules):
    from importlib.util import find_spec

    for module in modules:
        if not find_spec(module):
            missing(module)


def start_job(name, *arguments, env=None, **options):
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        **(env or {}),
    }
    command = [sys.executable, JOBS / f"{name}.py", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, **options)


def finish(*processes, timeout=400):
    """Wait for the processes and return their exit codes. None of them outlives this."""
    try:
        return [process.wait(timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
