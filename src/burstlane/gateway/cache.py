"""Keeps on disk a gateway's last route table, and the usage that the server has not had."""

import hashlib
import json
import logging
import os
import tempfile
from pathlib import Path

from burstlane.model.errors import InputError
from burstlane.model.wire.gateway import RouteTable, Usage
from burstlane.model.wire.gateway_checks import checked_table, checked_usage

_FORMAT = 1

log = logging.getLogger(__name__)


class Cache:
    """The files that let a gateway restart while the server is away.

    Gateways may share a folder. A full disk loses the saved copy, but never fails a request.
    """

    def __init__(self, folder: Path, *, server: str, place: str) -> None:
        self._folder = folder / _short(server)
        # A table says what may pass through one place, so a gateway that moves must not use it.
        self._table = self._folder / f"table-{_short(place)}.json"
        self._complained = False

    def table(self) -> RouteTable | None:
        """Return the saved route table, or None if there is none that can be read."""
        try:
            return checked_table(self._read(self._table))
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            log.warning("Ignoring the saved routes in %s: %s", self._table, error)
            return None

    def save_table(self, table: RouteTable) -> None:
        self._write(self._table, table)

    def unsent(self) -> list[Usage]:
        """Return the saved batches of usage, oldest first."""
        found = []
        for file in self._folder.glob("usage-*.json"):
            try:
                found.append(checked_usage(self._read(file)))
            except FileNotFoundError:
                pass  # Another gateway has just sent it.
            except (OSError, ValueError) as error:
                log.warning("Ignoring the saved usage in %s: %s", file, error)
        return sorted(found, key=lambda usage: usage["at"])

    def save_usage(self, usage: Usage) -> None:
        self._write(self._usage_file(usage), usage)

    def forget_usage(self, usage: Usage) -> None:
        try:
            self._usage_file(usage).unlink(missing_ok=True)
        except OSError as error:
            self._complain(error)

    def _usage_file(self, usage: Usage) -> Path:
        return self._folder / f"usage-{_short(usage['key'])}.json"

    def _read(self, file: Path) -> object:
        saved = json.loads(file.read_bytes())
        if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
            raise InputError("it is not in a format that this version reads.")
        return saved.get("data")

    def _write(self, file: Path, data: object) -> None:
        """Replace a file whole and durably. A failure is logged, and not raised."""
        try:
            self._folder.parent.mkdir(mode=0o700, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            handle, unfinished = tempfile.mkstemp(dir=self._folder, prefix=".draft-")
            try:
                with os.fdopen(handle, "w") as stream:
                    json.dump({"format": _FORMAT, "data": data}, stream)
                    stream.flush()
                    os.fsync(handle)
                Path(unfinished).replace(file)
            finally:
                Path(unfinished).unlink(missing_ok=True)
            self._complained = False
        except OSError as error:
            self._complain(error)

    def _complain(self, error: OSError) -> None:
        """Log a failure to write, once until a write succeeds again."""
        if not self._complained:
            log.warning("Can't write in %s, so a restart needs the server: %s", self._folder, error)
        self._complained = True


def _short(text: str) -> str:
    """Return a digest of the text that is safe in a file's name."""
    return hashlib.sha256(text.encode()).hexdigest()[:24]
