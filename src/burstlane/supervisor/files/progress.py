"""The checkpoint library leaves the supervisor one line in a file for each save."""

import json
from contextlib import suppress
from pathlib import Path

# The report's field, the line's key, and the type.
_FIELDS = (
    ("step", "step", int),
    ("total_steps", "total_steps", int),
    ("stall_s", "stall_s", float),
    ("size", "bytes", int),
)


class Progress:
    """Reads the progress file from where it last stopped."""

    def __init__(self, file: Path) -> None:
        self._file, self._read_bytes = file, 0

    def newest_save(self) -> dict[str, float] | None:
        """Return the fields of a report on the newest save, if there is one not yet returned."""
        with suppress(OSError, ValueError, TypeError, AttributeError):
            with self._file.open("rb") as file:
                file.seek(self._read_bytes)
                whole, newline, _ = file.read().rpartition(b"\n")
            self._read_bytes += len(whole) + len(newline)
            line = json.loads(whole.rpartition(b"\n")[2])
            return {
                name: kind(line[key])
                for name, key, kind in _FIELDS
                if line.get(key) is not None and 0 <= line[key] < 2**62
            }
        return None
