"""The supervisor asks for a save by making a file, when the job is about to be paused."""

from __future__ import annotations

from pathlib import Path

# Steps may be very short, so the file is looked for only this often.
_LOOK_EVERY_S = 1.0


class SaveRequest:
    """Watches for the file, which lies beside the progress file and ends in `.asked`."""

    def __init__(self, progress_file: str | None) -> None:
        self._file = Path(progress_file).with_suffix(".asked") if progress_file else None
        self._looked_at = float("-inf")

    def take(self, now: float) -> bool:
        """Return whether a save has been asked for since the last time that this said so."""
        if self._file is None or now - self._looked_at < _LOOK_EVERY_S:
            return False
        self._looked_at = now
        try:
            self._file.unlink()
        except OSError:
            return False
        return True
