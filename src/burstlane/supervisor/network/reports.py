"""Reports to the server are numbered, written to disk first, and sent until they are heard."""

import json
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from burstlane.model.wire.nodes import MemberSpec
from burstlane.storage.store import NO_ROOM
from burstlane.supervisor.folders import MemberFolder
from burstlane.supervisor.network.calls import call

MAX_BATCH = 100
_MAX_RETRY_S = 2


class Reporter:
    """Writes one member's reports to its spool file, and sends them in the background."""

    def __init__(
        self, folder: MemberFolder, spec: MemberSpec, save_request: Path | None = None
    ) -> None:
        """If the server asks for a save, the file `save_request` is made for the job to find."""
        self._save_request = save_request
        self._spool = folder.path / "reports"
        self._contact = spec["contact"]
        self._path = f"/v1/attempts/{spec['attempt']}/{spec['rank']}/reports"
        self._changed = threading.Condition()
        self._unheard: list[dict[str, Any]] = []
        self._unwritten = b""
        self._count = 0
        self.latest: dict[str, dict[str, Any]] = {}  # by kind
        threading.Thread(target=self._send, daemon=True).start()

    def report(self, kind: str, **values: object) -> None:
        with self._changed:
            self.send(self.spool(kind, **values))

    def mention(self, kind: str, **values: object) -> None:
        """Send a report that the next makes stale: it is not spooled, nor saved up in an outage."""
        with self._changed:
            if not self._unheard:
                self.send({"number": self._count, "at": time.time(), "kind": kind, **values})

    def spool(self, kind: str, **values: object) -> dict[str, Any]:
        """Number a report and write it to disk, without sending it."""
        with self._changed:
            self._count += 1
            report = {"number": self._count, "at": time.time(), "kind": kind, **values}
            self.latest = self.latest | {kind: report}
            self._unwritten += json.dumps(report).encode() + b"\n"
            self._write_down()
        return report

    def send(self, report: dict[str, Any]) -> None:
        with self._changed:
            self._unheard.append(report)
            self._changed.notify_all()

    def wait_until_heard(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unheard, timeout_s)

    def wait_until_safe(self) -> None:
        """Wait until every report is heard or on disk, or the attempt would be taken for lost."""
        with self._changed:
            while self._unheard and self._write_down() in NO_ROOM:
                self._changed.wait(_MAX_RETRY_S)

    def _write_down(self) -> int | None:
        """Append to the spool from where the last try stopped. Return the error number, if any."""
        try:
            with self._spool.open("ab", buffering=0) as spool:
                while self._unwritten:
                    self._unwritten = self._unwritten[spool.write(self._unwritten) :]
        except OSError as error:  # The server may still be told.
            return error.errno
        return None

    def _send(self) -> None:
        """Send the reports in batches, for ever, with growing pauses while no server answers."""
        pause_s = 0.1
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unheard)
                batch = self._unheard[:MAX_BATCH]
            if (reply := call(self._contact, self._path, batch)) is None:
                time.sleep(pause_s)
                pause_s = min(pause_s * 2, _MAX_RETRY_S)
                continue
            pause_s = 0.1
            if self._save_request and isinstance(reply, dict) and reply.get("save"):
                with suppress(OSError):  # The job is then left to run, as if it had not answered.
                    self._save_request.touch()
            with self._changed:
                del self._unheard[: len(batch)]
                self._changed.notify_all()
