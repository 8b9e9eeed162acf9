"""This module defines `Client`, the public Python interface to a server."""

from __future__ import annotations

import io
import json
import os
import pwd
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast
from urllib.parse import quote, urlencode

from burstlane.client._logs import LogChunk as LogChunk
from burstlane.client._logs import LogReader
from burstlane.client._transport import CodeMissingError, ServerAwayError, Transport, own_home
from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import NotFoundError
from burstlane.model.limits import MAX_PAGE

if TYPE_CHECKING:
    from subprocess import CompletedProcess

    from burstlane.client._inside import Entrance, PortForward
    from burstlane.client._outputs import Download
    from burstlane.client._uploads import Upload
    from burstlane.model.api import workloads as views
    from burstlane.model.api.books import AuditView, CostView
    from burstlane.model.api.runs import RunRecordView, ScheduleView, TrialsView, TrialView
    from burstlane.model.api.use import MemberUseView, UseView

StrPath = str | os.PathLike[str]
Answer = TypeVar("Answer")

# Following a workload waits this long for a server that is restarting.
_OUTAGE_S = 120


class Client:
    """A client talks to `url`, else to BURSTLANE_URL, else to the server in BURSTLANE_HOME.

    A workload's `name` may also be its id. Where several share a name, it means the newest.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, home: StrPath | None = None
    ) -> None:
        if home is None:
            url, token = (
                url or os.environ.get("BURSTLANE_URL"),
                token or os.environ.get("BURSTLANE_TOKEN"),
            )
        self._home = own_home() if home is None else AppFolder(os.fspath(home))
        self._http = Transport(url, token, self._home)
        self._about: views.ServerView | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def submit(
        self,
        workload: StrPath | Mapping[str, Any],
        *,
        folder: StrPath | None = None,
        idempotency_key: str | None = None,
        resume_from: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> views.SubmissionView:
        """Submit a workload file, or a mapping of the same keys.

        A file runs in a copy of its folder. A mapping runs in a copy of `folder`, or else with no
        files. Submitting again with the same `idempotency_key` returns the first answer.
        `resume_from` sets the key of that name, and `overrides` any other keys. A file with `cron`
        sets a schedule, and starts nothing yet.
        """
        body = _submission(workload, resume_from, overrides)
        return self._send("/workloads", body, _folder_of(body, folder), idempotency_key)

    def retry(
        self,
        name: str,
        *,
        failed: bool = False,
        fresh: bool = False,
        idempotency_key: str | None = None,
    ) -> views.SubmissionView:
        """Run a job again as a new one, from its checkpoints unless `fresh`.

        If you submitted it, its folder and its file are sent as they are now. With `failed`, the
        tasks that succeeded are not run again, and their outputs count as the new job's.
        """
        origin: views.OriginView = self._get(f"{_path(name)}/origin")
        folder, file = origin["folder"], origin["file"]
        folder = folder if folder and Path(folder).is_dir() else None
        body = _submission(file) if folder and file and Path(file).is_file() else {"text": ""}
        body |= {"failed": failed, "fresh": fresh}
        route, overrides = f"{_path(origin['id'])}/retry", origin["overrides"]
        sent = _folder_of(body | {"overrides": overrides}, folder)
        return self._send(route, body, sent, idempotency_key, overrides if body["text"] else None)

    def _send(
        self,
        route: str,
        body: dict[str, Any],
        folder: StrPath | None,
        idempotency_key: str | None,
        kept_overrides: Mapping[str, Any] | None = None,
    ) -> views.SubmissionView:
        """Hand in a submission, and upload its folder and environments if the server lacks them."""
        key = os.urandom(16).hex() if idempotency_key is None else idempotency_key
        body = body | {"idempotency_key": key, "user": _unix_user()}
        sending = self._sending({"overrides": kept_overrides} | body, folder)
        if sending is None:
            return self._hand_in(body, route)
        body |= sending.fields()
        if packed := sending.pack():
            archive, body["code"] = packed

        def hand_in() -> views.SubmissionView:
            accepted = self._hand_in(body, route)
            accepted["warnings"] += sending.warnings
            return accepted

        with suppress(CodeMissingError):
            return hand_in()
        if packed:
            self._upload(archive)
            with suppress(CodeMissingError):
                return hand_in()
        if sending.environments:
            body["environments"] = sending.environments.send(self._upload)
        return hand_in()

    def _sending(self, body: dict[str, Any], folder: StrPath | None) -> Upload | None:
        """Return what goes with a submission from this machine, if anything may."""
        text, overrides = body["text"], body.get("overrides")
        if not (folder or overrides or "environment" in text or "requirements" in text):
            return None
        from burstlane.client._uploads import Upload

        private = {Path(path).resolve() for path in self.server()["private_paths"]}
        given = None if folder is None else Path(folder)
        return Upload(text, body.get("filename", ""), given, self._home.path, private, overrides)

    def _hand_in(self, body: dict[str, Any], route: str = "/workloads") -> views.SubmissionView:
        """Post a submission, with MUNGE's proof of the user if the server asks for that."""
        self._about = self._about or self.server()
        if (socket := self._about["munge_socket"]) is not None:
            from burstlane.client._munge import credential

            body = body | {"credential": credential(socket, body)}
        return cast("views.SubmissionView", self._http.json("POST", route, body))

    def _upload(self, data: bytes) -> str:
        import hashlib

        digest = hashlib.sha256(data).hexdigest()
        with self._http.open("PUT", f"/code/{digest}", data) as reply:
            reply.read()
        return digest

    def dry_run(
        self,
        workload: StrPath | Mapping[str, Any],
        *,
        folder: StrPath | None = None,
        resume_from: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> list[views.DecisionView]:
        """Return the options and their costs for each workload in the file, without submitting.

        Each job's `quote` has the cost of all its tasks.
        """
        body = _submission(workload, resume_from, overrides)
        if sending := self._sending(body, _folder_of(body, folder)):  # Its files may bind it.
            body |= sending.fields()
        return cast("list[views.DecisionView]", self._http.json("POST", "/dry-runs", body))

    def workloads(self, *, ended_too: bool = False) -> list[views.WorkloadView]:
        """Return the live workloads, or with `ended_too` all of them, oldest first."""
        found: list[views.WorkloadView] = []
        while True:
            page = self._get(
                "/workloads", all=ended_too, before=found[0]["sequence"] if found else None
            )
            found[:0] = page
            if len(page) < MAX_PAGE:
                return found

    def workload(self, name: str) -> views.WorkloadView:
        """Return one workload with its state and its attempts."""
        return cast("views.WorkloadView", self._get(_path(name)))

    def why(self, name: str) -> views.DecisionView:
        """Return the last decision on where a workload runs, or why it waits."""
        return cast("views.DecisionView", self._get(f"{_path(name)}/why"))

    def cancel(self, name: str) -> views.WorkloadView:
        """Cancel a workload and return at once. Running attempts have their grace period.

        A service's name stands for all its versions. The id of an update stops only that update.
        """
        return cast("views.WorkloadView", self._http.json("POST", f"{_path(name)}/cancel"))

    def rollback(self, name: str) -> views.SubmissionView:
        """Stop a service's update, or else roll its version before out again, and return at once.

        An id names the version to leave, and a name means the newest. Raises InputError if that has
        already stopped, or another has come after it. The reply's `id` is the version that stays.
        """
        return cast("views.SubmissionView", self._http.json("POST", f"{_path(name)}/rollback"))

    def cancel_task(self, name: str, task: int) -> TrialView:
        """Cancel one trial or shard of a job, and leave the others."""
        return cast("TrialView", self._http.json("POST", f"{_path(name)}/tasks/{task:d}/cancel"))

    def record(self, name: str) -> RunRecordView:
        """Return the command, variables, image, git commit and inputs that it was run with."""
        return cast("RunRecordView", self._get(f"{_path(name)}/record"))

    def trials(self, name: str) -> TrialsView:
        """Return each task's values, state and cost, and the numbers in its metrics.json."""
        table: TrialsView = self._get(f"{_path(name)}/trials")
        while (count := len(table["trials"])) < table["tasks"]:
            table["trials"] += self._get(f"{_path(table['id'])}/trials", first=count)["trials"]
        return table

    def schedules(self) -> list[ScheduleView]:
        """Return the schedules that files with `cron` have set."""
        return cast("list[ScheduleView]", self._get("/schedules"))

    def remove_schedule(self, name: str, *, team: str | None = None) -> ScheduleView:
        """Remove a schedule. A run that it has already submitted goes on."""
        query = urlencode({"team": team} if team else {})
        path = f"/schedules/{quote(name[:200], safe='', errors='replace')}?{query}"
        return cast("ScheduleView", self._http.json("DELETE", path))

    def watch(self, name: str, timeout: float | None = None) -> Iterator[views.WorkloadView]:
        """Yield the workload again and again until it has ended, or raise TimeoutError."""
        began, workload = time.monotonic(), self.workload(name)
        while True:
            yield workload
            if workload["ended"]:
                return
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                raise TimeoutError(
                    f"{workload['name']} is still {workload['state']} after {timeout:g}s."
                )
            time.sleep(min(0.05 + waited / 50, 1))
            workload = _retry_while_away(self.workload, workload["id"])

    def wait(self, name: str, timeout: float | None = None) -> views.WorkloadView:
        """Return the workload once it has ended in any way, or raise TimeoutError."""
        for workload in self.watch(name, timeout):
            if workload["ended"]:
                break
        return workload

    def logs(
        self,
        name: str,
        seen: dict[str, int] | None = None,
        *,
        task: int | None = None,
        attempt: int | None = None,
        tail: int | None = None,
    ) -> Iterator[LogChunk]:
        """Yield what a workload has printed. Pass the same `seen` again to get only what is new.

        `task` and `attempt` narrow it. With `tail`, it begins that many lines before the end of
        each task's and node's log.
        """
        reader = LogReader(self._http, _path(name), task, attempt)
        for _, chunk in reader.read({} if seen is None else seen, tail):
            yield chunk

    def exec(
        self,
        name: str,
        command: str | Sequence[str],
        *,
        task: int | None = None,
        node: int = 0,
        input: bytes = b"",
    ) -> CompletedProcess[bytes]:
        """Run a command in a running attempt, and return its exit code and its output.

        A string is a script for `sh`. This raises NotRunningError if the task has yet to run.
        """
        words, stdin = (
            ["sh", "-c", command] if isinstance(command, str) else command,
            io.BytesIO(input),
        )
        return self._entrance(name, task, node).run(words, lambda: stdin.read(2**16))

    def forward(
        self, name: str, port: int, local_port: int = 0, *, task: int | None = None, node: int = 0
    ) -> PortForward:
        """Offer a running attempt's port on this machine, until the result is closed.

        The result is a context manager. Its `port` is on 127.0.0.1, and by default any free one.
        """
        from burstlane.client._inside import PortForward

        entrance = self._entrance(name, task, node)
        entrance.check()
        return PortForward(entrance, port, local_port)

    def _entrance(self, name: str, task: int | None, node: int) -> Entrance:
        from burstlane.client._inside import Entrance

        workload, munge_socket = self.workload(name)["id"], self.server()["munge_socket"]
        return Entrance(self._http, workload, task, node, _unix_user(), munge_socket)

    def top(self) -> list[MemberUseView]:
        """Return the latest use of GPUs, CPUs and memory on each node of each running attempt."""
        return cast("list[MemberUseView]", self._get("/use"))

    def use(self, name: str, *, task: int | None = None, node: int | None = None) -> UseView:
        """Return a workload's use over time, or that of one task, or of one node of a gang."""
        return cast("UseView", self._get(f"{_path(name)}/use", task=task, rank=node))

    def outputs(self, name: str, folder: StrPath) -> list[str]:
        """Download its output files into `folder`, and return their names.

        Of a job that still runs, these are the files that it last saved. If `folder` holds another
        run's download, that is moved to a folder beside it.
        """
        return self.download(name, folder).files

    def download(self, name: str, folder: StrPath, *, task: int | None = None) -> Download:
        """Download as `outputs` does, and also return how each task ended and what was moved.

        With `task`, only that task's files are fetched, straight into `folder`.
        """
        from burstlane.client._outputs import CutShortError, download
        from burstlane.storage.downloads import Downloads, provenance_of

        workload, target = self.workload(name), Path(folder)
        origin = provenance_of(workload)

        def record(names: list[str]) -> None:
            Downloads(self._home.path).record((target / name for name in names), origin)

        def fetch() -> Download:
            query, which = ("", "") if task is None else (f"?task={task:d}", f".{task:d}")
            with self._http.open("GET", f"{_path(workload['id'])}/outputs-archive{query}") as reply:
                return download(reply, workload["id"] + which, origin, target, record)

        # A running job's saves replace the one that is being fetched.
        for _ in range(0 if workload["ended"] else 2):
            with suppress(CutShortError):
                return fetch()
        return fetch()

    def nodes(self, *, owned_too: bool = False) -> list[views.NodeView]:
        """Return the nodes that are rented now, and with `owned_too` the owned ones as well."""
        return cast("list[views.NodeView]", self._get("/nodes", all=owned_too))

    def cost(self, month: str | None = None) -> CostView:
        """Return who spent what in this month, in one like `2026-01`, or in `all`."""
        return cast("CostView", self._get("/cost", month=month))

    def spot(self) -> list[views.SpotView]:
        """Return the interruptions and availability in each spot market, with any drift alert."""
        return cast("list[views.SpotView]", self._get("/spot"))

    def audit(self, *, after: int = 0, workload: str | None = None) -> Iterator[AuditView]:
        """Yield the audit log's rows after the id `after`, oldest first."""
        while page := self._get("/audit", after=after, workload=workload):
            yield from page
            after = page[-1]["id"]

    def server(self) -> views.ServerView:
        """Return the server's version, URL and settings."""
        self._about = about = cast("views.ServerView", self._get("/server"))
        return about

    def servers(self) -> list[views.PeerView]:
        """Return the installation's servers with their roles."""
        return cast("list[views.PeerView]", self._get("/servers"))

    def recovery(self) -> views.RecoveryView:
        """Return whether the installation is paused after a restore, and what was reconciled."""
        return cast("views.RecoveryView", self._get("/recovery"))

    def resume(self, *, force: bool = False) -> views.RecoveryView:
        """End the pause after a restore. Unless forced, every cloud and the store have to
        answer.
        """
        reply = self._http.json("POST", "/recovery/resume", {"force": force})
        return cast("views.RecoveryView", reply)

    def reload(self, config_file: StrPath | None = None) -> views.ServerView:
        """Have the server read its config again, or another file on its machine."""
        body = {"config_file": config_file and str(Path(config_file).absolute())}
        return cast("views.ServerView", self._http.json("POST", "/server/reload", body))

    def stop_server(self, *, cancel: bool = False) -> dict[str, int]:
        """Stop the server, and return how many `workloads` and `nodes` go on without it."""
        return cast("dict[str, int]", self._http.json("POST", "/server/stop", {"cancel": cancel}))

    def _get(self, path: str, **query: object) -> Any:
        given = urlencode({key: value for key, value in query.items() if value is not None})
        return self._http.json("GET", f"{path}?{given}")


def _path(name: str) -> str:
    if not 0 < len(name) <= 200 or "/" in name or not name.isprintable():
        raise NotFoundError(f"There is no workload {name[:80]!r}. `burstlane ps --all` lists them.")
    return f"/workloads/{quote(name)}"


def _submission(
    workload: StrPath | Mapping[str, Any],
    resume_from: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the part of a request's body that holds the workload file."""
    options: dict[str, Any] = {} if resume_from is None else {"resume_from": resume_from}
    options |= {"overrides": dict(overrides)} if overrides else {}
    if isinstance(workload, Mapping):
        text = json.dumps(dict(workload), indent=1, ensure_ascii=False)
        return options | {"text": text, "filename": "job"}
    from burstlane.storage.text_files import read_text

    file = Path(workload)
    about = {"filename": os.fspath(workload), "file": str(file.parent.resolve() / file.name)}
    return options | about | {"text": read_text(file)}


def _folder_of(body: Mapping[str, Any], folder: StrPath | None) -> StrPath | None:
    """Return the folder to send: the one in `workdir`, else `folder`, else the file's own."""
    beside = Path(body["file"]).parent if "file" in body else None
    overrides = body.get("overrides") or {}
    if body["text"] and ("workdir" in body["text"] or "workdir" in overrides):
        from burstlane.client._uploads import workdir_in

        start = beside or Path(folder or ".")
        if named := workdir_in(body["text"], body["filename"], overrides, start):
            return named
    return beside if folder is None else folder


def _unix_user() -> str | None:
    with suppress(KeyError):  # A container's uid may have no name.
        return pwd.getpwuid(os.getuid()).pw_name
    return None


def _retry_while_away(fetch: Callable[[str], Answer], name: str) -> Answer:
    deadline = time.monotonic() + _OUTAGE_S
    while True:
        try:
            return fetch(name)
        except ServerAwayError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.25)
