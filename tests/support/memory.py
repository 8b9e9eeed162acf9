"""This module reads what Linux says that a process has used."""

import re
from pathlib import Path


def peak_bytes(status):
    """Return a process's peak memory, from /proc/PID/status or a copy of it."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(status).read_text())[1]) * 1024
