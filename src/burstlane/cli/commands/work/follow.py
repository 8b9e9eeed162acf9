"""This module shows a workload's log and its moves as they happen."""

from __future__ import annotations

import fcntl
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from burstlane.cli.output import note, plain
from burstlane.client import Client, ServerAwayError
from burstlane.client._transport import own_home

if TYPE_CHECKING:
    from burstlane.model.api.workloads import WorkloadView


class LogPrinter:
    """This prints a log as it grows. With several tasks or nodes, each line says whose it is."""

    def __init__(self, client: Client, out: BinaryIO, task: int | None = None) -> None:
        self._client, self._out, self._task = client, out, task
        self._seen: dict[str, int] = {}
        self._unfinished: dict[bytes, bytes] = {}
        self._workload: WorkloadView | None = None

    def print_new(self, workload: WorkloadView) -> None:
        """Print what the log has gained. A labelled line is held back until it is complete."""
        if self._workload is None:
            self._workload = workload
            _record_saved_log(workload)
        many = workload["tasks"] > 1 and self._task is None
        gang = any(len(attempt["nodes"]) > 1 for attempt in workload["attempts"])
        for chunk in self._client.logs(workload["id"], self._seen):
            if self._task not in (None, chunk.task):
                continue
            whose = [f"task {chunk.task}"] * many + [f"rank {chunk.rank}"] * gang
            if not whose:
                self._out.write(chunk.data)
                continue
            label = f"[{', '.join(whose)}] ".encode()
            text = self._unfinished.get(label, b"") + chunk.data
            *lines, self._unfinished[label] = text.split(b"\n")
            self._out.writelines(label + line + b"\n" for line in lines)
        self._out.flush()

    def finish(self) -> None:
        """Print the last lines, which have no newline."""
        self._out.writelines(
            label + rest + b"\n" for label, rest in self._unfinished.items() if rest
        )
        self._out.flush()
        if self._workload:
            _record_saved_log(
                self._workload
            )  # Its content is whole now, so copies can be already_shown.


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
