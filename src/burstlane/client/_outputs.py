"""This module downloads a workload's outputs into a folder that never holds those of two runs."""

from __future__ import annotations

import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from burstlane.client._transport import ServerAwayError
from burstlane.model.api.outputs import OutputsHeader, TaskOutputsView
from burstlane.model.errors import InputError
from burstlane.storage.downloads import RECORD, Provenance
from burstlane.storage.trees.tree import StoredFile, check_name, path_inside, remove, write_tree
from burstlane.system.http import Response

# This note is put in the folder of each task whose files are not a whole result.
INCOMPLETE = "BURSTLANE_INCOMPLETE.txt"
_READ_BYTES = 2**20


class CutShortError(ServerAwayError):
    """The download ended before all of it had arrived."""


@dataclass(frozen=True)
class Download:
    """This lists the files that were downloaded, and how each task ended."""

    files: list[str]
    tasks: list[TaskOutputsView]
    # If the folder held another run's files, they were moved here.
    set_aside: Path | None


def download(
    reply: Response,
    workload: str,
    provenance: Provenance,
    folder: Path,
    record_provenance: Callable[[list[str]], None],
) -> Download:
    """Unpack an archive of outputs into `folder`. Nothing there changes until all has arrived.

    Another run's download is moved to a folder beside it. `record_provenance` gets the files' names
    even if unpacking fails, because some may be in place already and their tiers still bind them.
    """
    line = reply.readline()
    if not line.endswith(b"\n"):
        raise _cut_short("the list of outputs")
    header: OutputsHeader = json.loads(line)
    entries = [
        (name, StoredFile(size=size, mode=mode, modified_ns=at, chunks=[], link=to, folder=is_dir))
        for name, size, mode, at, to, is_dir in header["files"]
        if name != RECORD
    ]
    names = sorted(name for name, stored in entries if not stored["folder"])
    if not entries and not (folder / RECORD).exists():
        return Download([], header["tasks"], None)
    arriving = folder / f".burstlane-{os.urandom(6).hex()}.part"
    arriving.mkdir(parents=True)
    try:
        write_tree(arriving, entries, _contents(reply, header))
        notes = _mark_incomplete(arriving, header["tasks"])
        written = [name for name, _ in entries] + notes
        set_aside = _clear_earlier_download(folder, workload, {*written})
        record = {"id": workload, "names": written, "provenance": provenance}
        (folder / RECORD).write_text(json.dumps(record))
        _move_into(arriving, folder)
    finally:
        remove(arriving)
        record_provenance(names)
    return Download(names, header["tasks"], set_aside)


def describe(task: TaskOutputsView) -> str | None:
    """Return why a task's files are not a whole result, if they are not."""
    state = {"failed": "failed", "timeout": "timed out", "running": "is still running"}
    words = (
        []
        if task["state"] == "succeeded"
        else [state.get(task["state"], f"was stopped ({task['state']})")]
    )
    if task["left"]:
        words.append(f"could not keep {', '.join(map(repr, task['left'][:3]))}")
        words[-1] += " and more" if len(task["left"]) > 3 else ""
    return " and ".join(words) or None


def unused_name(folder: Path, suffix: str) -> Path:
    """Return a free path beside `folder`, named after it with `suffix`."""
    folder = folder.resolve()
    names = (f"{folder.name}.{suffix}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(path for path in map(folder.with_name, names) if not os.path.lexists(path))


def _contents(reply: Response, header: OutputsHeader) -> Iterator[Iterator[bytes]]:
    """Yield the content of each file in the archive, in pieces."""

    def content(name: str, size: int) -> Iterator[bytes]:
        while size:
            if not (data := reply.read(min(size, _READ_BYTES))):
                raise _cut_short(name)
            size -= len(data)
            yield data

    for name, size, *_ in header["files"]:
        if name == RECORD:  # The job fetched outputs itself.
            sum(map(len, content(name, size)))
        else:
            yield content(name, size)


def _cut_short(what: str) -> CutShortError:
    return CutShortError(
        f"The download of {what} was cut short. Try again; if the store is at fault, the server's "
        "log says how."
    )


def _mark_incomplete(folder: Path, tasks: Iterable[TaskOutputsView]) -> list[str]:
    """Put a note in the folder of each task whose files are not whole, and return their names."""
    notes = []
    for task in tasks:
        if (problem := describe(task)) and (folder / task["folder"]).is_dir():
            text = f"These files are not a whole result: the task {problem}.\n"
            text += "".join(f"Not kept: {name!r}\n" for name in task["left"])
            notes.append(task["folder"] + INCOMPLETE)
            remove(path := path_inside(folder, notes[-1]))
            path.write_text(text)
    return notes


def _clear_earlier_download(folder: Path, workload: str, arriving: set[str]) -> Path | None:
    """Move another run's files to a folder beside this one, or drop this run's stale ones."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        earlier, names = check_name(record["id"]), sorted(map(check_name, record["names"]))
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        return None
    aside = None if earlier == workload else unused_name(folder, earlier.replace("/", "-"))
    real = folder.resolve()
    stale = [*names, RECORD] if aside else [name for name in names if name not in arriving]
    for name in reversed(stale):
        path = real / name
        if path.parent.resolve() != path.parent or not os.path.lexists(path):
            continue
        if path.is_dir() and not path.is_symlink():
            continue
        if aside:
            shutil.move(path, path_inside(aside, name))
        else:
            path.unlink()
    folders = {path for name in stale for path in (Path(name), *Path(name).parents[:-1])}
    for above in sorted(folders, reverse=True):
        with suppress(OSError):  # Only an empty folder goes.
            (real / above).rmdir()
    return aside


def _move_into(source: Path, target: Path) -> None:
    """Move the entries of `source` into `target`, merging folders that are in both."""
    for new in list(source.iterdir()):
        old = target / new.name
        try:
            new.replace(old)
        except OSError as error:
            if not all(path.is_dir() and not path.is_symlink() for path in (new, old)):
                problem = f"{old} is in the way ({error.strerror}). Name an empty folder."
                raise InputError(problem) from None
            _move_into(new, old)
