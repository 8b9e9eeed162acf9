"""An attempt reports its use of GPUs, CPUs and memory, and what its server or worker has done."""

import json
import math
import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil

from burstlane.model.wire.nodes import MeasuringSpec
from burstlane.model.wire.readings import (
    SMI_COMMAND,
    EngineReader,
    dcgm_memory,
    dcgm_utilisation,
    smi_memory,
    smi_utilisation,
)
from burstlane.supervisor.network.reports import Reporter
from burstlane.system import http

TASKS_FILE = "BURSTLANE_TASKS_FILE"

_SAMPLE_S = 5
# The kernel walks all of a process's pages to share them out, so that is asked for seldom.
_SHARE_OUT_EVERY_S = 25
_TIMEOUT_S = 3
_MAX_BYTES = 5_000_000


class UsageMonitor:
    """Samples a member's use of its resources, and sends readings to the server."""

    def __init__(
        self,
        spec: MeasuringSpec,
        reporter: Reporter,
        env: dict[str, str],
        metrics: Callable[[], str | None],
    ) -> None:
        """`env` is the command's. With no CUDA_VISIBLE_DEVICES, every GPU in sight is its own."""
        self._spec, self._reporter = spec, reporter
        self._tasks_file, self._exporter = Path(env[TASKS_FILE]), env.get("DCGM_EXPORTER_URL")
        devices = env.get("CUDA_VISIBLE_DEVICES")
        self._devices = devices.split(",") if devices else None
        self._metrics, self._engine = metrics, EngineReader()
        self._cpu_s = 0.0
        self._memory, self._memory_at = 0, -math.inf
        self._halted = threading.Event()

    def start(
        self,
        find: Callable[[], list[psutil.Process]],
        on_use: Callable[[float, float], None] = lambda gpu, cores: None,
    ) -> None:
        """Begin to sample. `on_use` hears each reading's share of the GPUs, and its cores."""
        self._on_use = on_use
        threading.Thread(target=self._watch, args=[find], daemon=True).start()

    def finish(self) -> None:
        """Stop sampling, and report the last count of tasks durably, as it goes into the books."""
        self._halted.set()
        if done := self._tasks():
            self._reporter.report("reading", **done)

    def _watch(self, find: Callable[[], list[psutil.Process]]) -> None:
        """Sample the GPUs every few seconds, and send a reading whenever one is due."""
        since, due_s = time.monotonic(), 0.0
        shares: list[float] = []
        sizes: list[tuple[int, int]] = []
        while not self._halted.wait(_SAMPLE_S):
            share, size = self._gpu_use() if self._spec["gpus"] else (None, None)
            shares += [] if share is None else [share]
            sizes += [size] if size else []
            if (seconds := time.monotonic() - since) < due_s:
                continue
            reading = {"gpu": fmean(shares) if shares else None, **self._machine(find(), seconds)}
            if sizes:
                reading["gpu_memory"], reading["gpu_memory_total"] = max(sizes)
            if text := self._metrics():
                engine = self._engine.read(text)
                reading |= {"waiting": engine["waiting"], "running": engine["running"]}
                reading["p95_s"] = engine["p95_s"]
            known = {
                name: value
                for name, value in reading.items()
                if value is not None and _is_valid(value)
            }
            if self._halted.is_set():  # Its processes may have gone while they were counted.
                return
            self._on_use(known.get("gpu", 0), known.get("cpus", 0))
            busy = Path(f"{self._tasks_file}.busy").exists()
            self._reporter.mention("reading", seconds=seconds, busy=busy, **known, **self._tasks())
            since, shares, sizes, due_s = since + seconds, [], [], self._spec["every_s"]

    def _machine(self, running: list[psutil.Process], seconds: float) -> dict[str, float | None]:
        """Return the member's use of CPUs and memory in the last `seconds`, also as shares."""
        before_s, self._cpu_s, resident = self._cpu_s, 0, 0
        for process in running:
            with suppress(psutil.Error):
                # The time of a process that has ended moves to its parent, so only the sum counts.
                self._cpu_s += sum(process.cpu_times()[:4])
                resident += process.memory_info().rss
        if time.monotonic() - self._memory_at >= _SHARE_OUT_EVERY_S:
            self._memory, self._memory_at = sum(map(_own_memory, running)), time.monotonic()
        cores = max(self._cpu_s - before_s, 0) / seconds
        cpus, memory = self._spec["millicpus"] / 1000, self._spec["memory"]
        return {
            "cpus": cores,
            "memory_bytes": self._memory,
            "cpu": min(cores / cpus, 1) if cpus else None,
            "memory": min(resident / memory, 1) if memory else None,
        }

    def _gpu_use(self) -> tuple[float | None, tuple[int, int] | None]:
        """Return the utilisation and memory of its GPUs, from DCGM's exporter or nvidia-smi."""
        if self._exporter:
            # It numbers the whole node's GPUs, whichever of them Slurm lets the job see.
            on_node = os.environ.get("SLURM_JOB_GPUS")
            devices = on_node.split(",") if on_node else self._devices
            page = _exported(self._exporter)
            return dcgm_utilisation(page, devices), dcgm_memory(page, devices)
        try:
            done = subprocess.run(SMI_COMMAND, capture_output=True, text=True, timeout=_TIMEOUT_S)
        except (OSError, subprocess.SubprocessError):
            return None, None
        # A cluster that hides the other GPUs numbers ours from 0.
        alone = len(done.stdout.strip().splitlines()) == self._spec["gpus"]
        devices = None if alone else self._devices
        return smi_utilisation(done.stdout, devices), smi_memory(done.stdout, devices)

    def _tasks(self) -> dict[str, float]:
        """Return the counts that a worker has written of its finished tasks, if it has."""
        with suppress(OSError, ValueError, KeyError, TypeError, OverflowError):
            with self._tasks_file.open("rb") as file:
                counts = json.loads(file.read(1000))
            tasks, seconds = int(counts["tasks"]), float(counts["seconds"])
            if _is_valid(tasks) and _is_valid(seconds):
                return {"tasks": tasks, "task_seconds": seconds}
        return {}


def _own_memory(process: psutil.Process) -> int:
    """Return a process's bytes in memory. Pages that data loaders share with it count once."""
    with suppress(psutil.Error, AttributeError):  # Only Linux shares them out.
        return process.memory_full_info().pss
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def _is_valid(value: float) -> bool:
    """Say whether a number can be reported. The server refuses a whole batch for a bad one."""
    return math.isfinite(value) and 0 <= value < 2**53


def _exported(url: str) -> str:
    try:
        page = http.fetch(url, timeout_s=_TIMEOUT_S, max_bytes=_MAX_BYTES, use_proxy=False)
        return page.decode(errors="replace")
    except (*http.REQUEST_ERRORS, ValueError):
        return ""
