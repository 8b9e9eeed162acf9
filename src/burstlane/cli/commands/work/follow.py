"""This module shows a workload's log and its moves as they happen."""

from __future__ import annotations

import fcntl
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from burstlane.cli.output import note, plain
from burstlane.client import Client, ServerAwayError
from burstlane.client._api import Api
from burstlane.client._transport import own_home

if TYPE_CHECKING:
    from burstlane.client._logs import LogChunk, LogReader
    from burstlane.model.api.workloads import WorkloadView


class LogPrinter:
    """This prints a log as it grows. With several tasks or nodes, each line says whose it is.

    With `marks`, a line on standard error says where each of a task's several attempts begins.
    """

    def __init__(
        self,
        client: Client,
        out: BinaryIO,
        task: int | None = None,
        *,
        attempt: int | None = None,
        tail: int | None = None,
        times: bool = False,
        marks: bool = False,
    ) -> None:
        self._api, self._out, self._task, self._attempt = Api(client), out, task, attempt
        self._tail, self._times, self._marks = tail, times, marks
        self._seen: dict[str, int] = {}
        self._marked: set[tuple[int, int]] = set()
        # By task and rank: the attempt that left a line unfinished, and that line with its label.
        self._unfinished: dict[tuple[int, int], tuple[int, bytes]] = {}
        self._workload: WorkloadView | None = None
        self._reader: LogReader | None = None

    def print_new(self, workload: WorkloadView) -> None:
        """Print what the log has gained. A labelled line is held back until it is complete."""
        if self._reader is None:
            self._workload = workload
            self._reader = self._api.log_reader(workload["id"], self._task, self._attempt)
            _record_saved_log(workload)
        many = workload["tasks"] > 1 and self._task is None
        gang = any(len(attempt["nodes"]) > 1 for attempt in workload["attempts"])
        for offset, chunk in self._reader.read(self._seen, self._tail):
            self._begin_attempt(workload, chunk)
            whose = [f"task {chunk.task}"] * many + [f"rank {chunk.rank}"] * gang
            if whose or self._times:
                label = f"[{', '.join(whose)}] " if whose else ""
                self._print_lines(chunk, offset, label.encode(), self._reader)
            else:
                self._out.write(chunk.data)
        self._tail = None
        self._out.flush()

    def _begin_attempt(self, workload: WorkloadView, chunk: LogChunk) -> None:
        """End any line that an earlier attempt left unfinished, and mark a new one's start."""
        member = (chunk.task, chunk.rank)
        if member in self._unfinished and self._unfinished[member][0] != chunk.attempt:
            self._out.write(self._unfinished.pop(member)[1] + b"\n")
        if self._marks and (chunk.task, chunk.attempt) not in self._marked:
            self._marked.add((chunk.task, chunk.attempt))
            if mark := _mark(workload, chunk.task, chunk.attempt):
                self._out.flush()
                note(plain(mark))

    def _print_lines(self, chunk: LogChunk, offset: int, label: bytes, reader: LogReader) -> None:
        member, pieces = (chunk.task, chunk.rank), chunk.data.split(b"\n")
        _, line = self._unfinished.pop(member, (0, b""))
        time_of = reader.times(chunk) if self._times else None
        for number, piece in enumerate(pieces, 1):
            is_whole = number < len(pieces)
            if not line and (piece or is_whole):
                line = (_stamp(time_of(offset)) if time_of else b"") + label
            line, offset = line + piece, offset + len(piece) + 1
            if is_whole:
                self._out.write(line + b"\n")
                line = b""
        if line:
            self._unfinished[member] = (chunk.attempt, line)

    def finish(self) -> None:
        """Print the last lines, which have no newline."""
        self._out.writelines(line + b"\n" for _, line in self._unfinished.values())
        self._out.flush()
        if self._workload:  # Its content is whole now, so copies of it can be recognised.
            _record_saved_log(self._workload)


def _mark(workload: WorkloadView, task: int, number: int) -> str | None:
    """Return the line that goes before an attempt's log, if its task has had several."""
    own = {each["number"]: each for each in workload["attempts"] if each["task"] == task}
    if number == 1 and len(own) < 2:
        return None
    title = f"task {task}, " * (workload["tasks"] > 1) + f"attempt {number}"
    if not (attempt := own.get(number)):
        return f"--- {title} ---"
    code = f" with code {attempt['exit_code']}" if attempt["state"] == "failed" else ""
    ending = attempt["state"] + (code if attempt["exit_code"] else "")
    return f"--- {title} on {attempt['node']}, started {attempt['started']}: {ending} ---"


def _stamp(moment: int | None) -> bytes:
    """Return a line's time, or a dash of the same width for a log that has no times."""
    if moment is None:
        return b"-".ljust(20)
    return time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(moment)).encode()


def _record_saved_log(workload: WorkloadView) -> None:
    """If standard output goes to a file, have the workload's tiers bind that file."""
    if not (workload.get("tiers") or workload.get("datasets")):
        return
    if sys.platform == "darwin":
        try:
            path = os.fsdecode(fcntl.fcntl(1, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        except OSError:
            return
    else:
        path = os.path.realpath("/proc/self/fd/1")
    if Path(path).is_file():
        from burstlane.storage.downloads import Downloads, provenance_of

        Downloads(own_home().path).record([Path(path)], provenance_of(workload))


def follow(client: Client, name: str, printer: LogPrinter, already_shown: set[str]) -> WorkloadView:
    """Print a workload's log and news until it ends, and return its final state.

    News that is in `already_shown` is skipped, and the rest is added to it.
    """
    for workload in client.watch(name):
        for news in _news(workload):
            if news not in already_shown:
                already_shown.add(news)
                note(plain(news))
        try:
            printer.print_new(workload)
        except ServerAwayError:
            if workload["ended"]:
                raise
    printer.finish()
    return workload


def _news(workload: WorkloadView) -> list[str]:
    """Return all that has happened to a workload so far, as lines to show to the user."""
    name, news = workload["name"], []
    if (
        workload["state"] in ("queued", "starting")
        and workload["message"]
        and not workload["attempts"]
    ):
        news.append(f"{name}: {workload['message']}")
    for attempt in workload["attempts"]:
        again = f"attempt {attempt['number']}: " if attempt["number"] > 1 else ""
        news.append(f"{name}: {again}{attempt['reason']}")
        if attempt["ended"] and attempt["state"] not in ("succeeded", "failed", "cancelled"):
            which = f"attempt {attempt['number']} on {attempt['node']}"
            news.append(f"{name}: {which} ended: {attempt['state']}.")
    return news + [f"warning: {name}: {warning}" for warning in workload["warnings"]]


def ending(workload: WorkloadView) -> str:
    """Return the sentence that says how a workload ended."""
    why = f": {workload['message']}" if workload["message"] else ""
    return plain(f"{workload['name']} {workload['state']}{why}.")


def standard_output(json: bool) -> BinaryIO:
    """Return the stream for a workload's log. With --json, standard output is for JSON alone."""
    return sys.stderr.buffer if json else sys.stdout.buffer
