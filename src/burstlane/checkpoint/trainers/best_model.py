"""The files of a trainer's best model are saved as part of the state.

The job's folder is not enough to bring them back. They may lie outside it, and it may come back
newer than the checkpoint, with the files that the checkpoint calls the best already deleted.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

_COMPARED_BYTES = 16 * 2**20


def files_of(best: str | None, leave_out: Collection[str] = ()) -> list[dict[str, Any]]:
    """Map a file into memory, or a folder's files except those that start with `leave_out`."""
    if not best or not Path(best).exists():  # Or it is a bucket's URL, and needs no help.
        return []
    top = Path(best)
    return [
        {
            "name": path.relative_to(top.parent).as_posix(),
            "modified_ns": path.stat().st_mtime_ns,
            "data": _mapped(path),
        }
        for path in ([top] if top.is_file() else sorted(top.rglob("*")))
        if path.is_file()
        if path == top or not path.relative_to(top).parts[0].startswith(tuple(leave_out))
    ]


def put_back(files: list[dict[str, Any]], folder: str) -> None:
    """Write into `folder` those of the files that are missing there, or have changed."""
    for saved in files:
        path = Path(folder, saved["name"])
        if not _holds(path, saved["data"]):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(saved["data"].data)
            # Trainers choose by age which of their checkpoints to delete.
            for made in {path, path.parent} - {Path(folder)}:
                os.utime(made, ns=(saved["modified_ns"], saved["modified_ns"]))


def _mapped(path: Path) -> Any:
    return np.memmap(path, np.uint8, "r") if path.stat().st_size else np.empty(0, np.uint8)


def _holds(path: Path, data: Any) -> bool:
    if not path.is_file() or path.stat().st_size != len(data):
        return False
    present = _mapped(path)
    pieces = (slice(at, at + _COMPARED_BYTES) for at in range(0, len(data), _COMPARED_BYTES))
    return all(np.array_equal(present[piece], data[piece]) for piece in pieces)
