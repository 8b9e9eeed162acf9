"""This module opens the data files that describe a market."""

from pathlib import Path

from burstlane.model.errors import InputError

MAX_FILE_BYTES = 64 * 2**20


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 64 MiB. Keep only the regions that you use.")
    return data
