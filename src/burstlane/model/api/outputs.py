"""These are the API's replies about a workload's outputs."""

from typing import TypedDict


class TaskOutputsView(TypedDict):
    """This describes one task's part of an archive of outputs."""

    task: int
    # What the names of its files begin with.
    folder: str
    # How its last attempt ended, or `running`.
    state: str
    # The first of the files that it could not keep.
    left: list[str]


class OutputsHeader(TypedDict):
    """This is the first line of an archive of outputs."""

    tasks: list[TaskOutputsView]
    # Each entry's name, size, mode, time in nanoseconds and link target, and whether it's a folder.
    files: list[tuple[str, int, int, int, str | None, bool]]
