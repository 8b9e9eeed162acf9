"""This module reads a config or workload file from the disk, up to the limit on its size."""

from pathlib import Path

from burstlane.model.errors import InputError
from burstlane.model.limits import MAX_FILE_BYTES
from burstlane.model.yaml.file_text import decode


def read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return decode(stream.read(MAX_FILE_BYTES + 1), str(file))
    except OSError as error:
        raise InputError(f"Can't read {file}: {error.strerror}. Check the path.") from None
