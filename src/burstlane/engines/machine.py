"""This module detects this machine's CPUs and GPUs."""

import logging
import os
import shutil
import subprocess
from collections import defaultdict
from typing import NamedTuple

from burstlane.model.errors import BurstlaneError
from burstlane.model.gpus import memory_as_sold, named_gpus

log = logging.getLogger(__name__)


class GpuKind(NamedTuple):
    """A kind is a GPU model with its memory in bytes."""

    model: str | None
    memory: int


def cpu_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def detect_gpus() -> dict[GpuKind, list[int]]:
    """Return the device indexes of each kind of GPU that CUDA_VISIBLE_DEVICES leaves visible."""
    rows = _query("index", "uuid", "memory.total", "name")
    # This is asked apart, since a driver that does not know a field refuses the whole query.
    modes = _query("index", "mig.mode.current") if rows else []
    if sliced := [index for index, mode in modes if mode == "Enabled"]:
        log.warning(
            "GPUs in MIG mode are not used, as work would get only one slice of each: %s. "
            "Turn MIG off, or hand the slices out through Slurm or Kubernetes.",
            ", ".join(sliced),
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    allowed = (
        None
        if visible is None
        else [entry.strip() for entry in visible.split(",") if entry.strip()]
    )
    found = defaultdict(list)
    for index, uuid, mebibytes, name in rows:
        if index in sliced:
            continue
        if allowed is None or any(
            entry == index or (len(entry) > 4 and uuid.startswith(entry)) for entry in allowed
        ):
            gpus = named_gpus(name, 1)
            memory = memory_as_sold(int(mebibytes)) if mebibytes.isdigit() else gpus.memory
            found[GpuKind(gpus.model, memory)].append(int(index))
    return dict(found)


def _query(*fields: str) -> list[list[str]]:
    """Ask nvidia-smi for these fields of each GPU. The first is its index."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    command = [program, f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        reply = subprocess.run(command, capture_output=True, text=True, timeout=20)
    except subprocess.TimeoutExpired:
        raise BurstlaneError("nvidia-smi hangs. Mend the driver, or declare `gpus`.") from None
    # With no driver or no card it fails, and the machine is then one without GPUs.
    lines = reply.stdout.splitlines() if reply.returncode == 0 else []
    rows = ([cell.strip() for cell in line.split(",", len(fields) - 1)] for line in lines)
    return [row for row in rows if len(row) == len(fields) and row[0].isdigit()]
