"""This module raises the limit on how many files and sockets a process may have open."""

import resource
from contextlib import suppress


def allow_open_files(wanted: int) -> int:
    """Raise the soft limit as far towards `wanted` as the hard one allows, and return how far."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with suppress(ValueError, OSError):  # macOS has a lower limit that it does not show.
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        return raised
    return soft
