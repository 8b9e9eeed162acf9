"""A node's GPUs are checked before it gets work, so that no job is blamed for a bad machine."""

import re
import time
from contextlib import suppress
from pathlib import Path

from burstlane.bridge.system import has, run
from burstlane.model.errors import BurstlaneError

_QUERY = (
    "--query-gpu=index,uuid,driver_version,ecc.errors.uncorrected.volatile.total",
    "--format=csv,noheader,nounits",
)
# The driver, and on large machines the fabric manager, may still be starting.
_READY_WITHIN_S = 120
_RETRY_S = 5
# NVIDIA's codes for faults of the GPU itself, which only a reset or another machine mends.
_FATAL_XIDS = {48, 62, 64, 74, 79, 95, 119, 120, 140}
_XID = re.compile(r"NVRM: Xid \([^)]*\): (\d+)")
_BROKEN = re.compile(r"ERR!|requires reset|unknown error|is lost", re.IGNORECASE)
# The image's own Python, since only its C library is sure to suit the driver's.
_START_CUDA = """
import ctypes
try:
    print(ctypes.CDLL("libcuda.so.1").cuInit(0))
except OSError:
    print(0)
"""


class BadGpuError(BurstlaneError):
    """A GPU has a fault that waiting would not mend."""


def prove(expected: int) -> None:
    """Raise BurstlaneError unless the machine has this many working GPUs."""
    if expected == 0 or (Path("/dev/kfd").exists() and not has("nvidia-smi")):
        return None  # Only NVIDIA's can be asked.
    if not has("nvidia-smi"):
        raise BadGpuError("The image has no NVIDIA driver. Give the pool an `image` that has one.")
    deadline = time.monotonic() + _READY_WITHIN_S
    while True:
        try:
            check_listing(run("nvidia-smi", *_QUERY), expected)
            check_kernel_log(_kernel_log())
            return _start_cuda()
        except BurstlaneError as error:
            if isinstance(error, BadGpuError) or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_S)


def check_listing(listing: str, expected: int) -> None:
    """Judge what nvidia-smi printed."""
    if broken := next(filter(_BROKEN.search, listing.splitlines()), None):
        raise BadGpuError(f"nvidia-smi reports a broken GPU: {broken.strip()[:200]}")
    rows = [[cell.strip() for cell in line.split(",")] for line in listing.splitlines()]
    gpus = [row for row in rows if len(row) == 4 and row[0].isdecimal()]
    if len(gpus) < expected:
        raise BadGpuError(f"It shows {len(gpus)} of its {expected} GPUs.")
    for index, _, _, errors in gpus:
        if errors.isdecimal() and int(errors):  # A GPU with no ECC says "[N/A]".
            raise BadGpuError(f"GPU {index} has had {errors} uncorrected memory errors.")


def check_kernel_log(kernel_log: str) -> None:
    for code in _XID.findall(kernel_log):
        if int(code) in _FATAL_XIDS:
            raise BadGpuError(f"The driver has logged the fatal error Xid {code}.")


def _kernel_log() -> str:
    with suppress(BurstlaneError):  # A machine is not bad for having a log that can't be read.
        return run("dmesg")
    return ""


def _start_cuda() -> None:
    if has("python3") and (code := run("python3", "-IS", "-c", _START_CUDA)) != "0":
        raise BurstlaneError(f"CUDA does not start: cuInit returns error {code}.")
