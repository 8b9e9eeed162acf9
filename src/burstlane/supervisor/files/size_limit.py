"""There is a limit on what is kept of the working folder unless the workload names it."""

from collections.abc import Collection, Mapping

from burstlane.model import limits
from burstlane.model.units import format_size

_NAMED = 5


def beyond_the_limit(sizes: Mapping[str, int]) -> list[str]:
    """Return the files that have to be left, largest first, so that as many as possible stay."""
    excess_bytes = sum(sizes.values()) - limits.MAX_UNDECLARED_BYTES
    excess_files = len(sizes) - limits.MAX_UNDECLARED_FILES
    left: list[str] = []
    if excess_bytes > 0 or excess_files > 0:
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if excess_bytes <= 0 and len(left) >= excess_files:
                break
            left.append(name)
            excess_bytes -= sizes[name]
    return left


def the_limit() -> str:
    """Describe the limit, for a message."""
    size, files = format_size(limits.MAX_UNDECLARED_BYTES), limits.MAX_UNDECLARED_FILES
    return f"the limit of {size} in {files:,} files for what a job leaves in its folder"


def some_of(names: Collection[str]) -> str:
    """Name the first few of a task's files, for a message."""
    shown = [repr(name.partition("/")[2][-200:]) for name in list(names)[:_NAMED]]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")
