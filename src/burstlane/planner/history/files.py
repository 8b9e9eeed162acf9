"""Finds a history's files, and reads their bytes."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from burstlane.model.errors import InputError

MAX_FILE_BYTES = 512 * 2**20
MAX_FILES = 10_000
STANDARD_INPUT = Path("-")

_UNPACKERS: dict[bytes, Callable[[io.BytesIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_OTHER_FORMATS = {
    rb"PAR1": "is Parquet. Export it as CSV.",
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it, or use gzip.",
    rb"SQLite format 3": "is a database that is packed or piped. Give the path of the file itself.",
    rb"%PDF": "is a PDF. Export the data as CSV.",
    rb".{257}ustar": "is a tar archive. Unpack it and give the folder or its files.",
}
_NOT_DATA = re.compile(
    r"[.~].*|(?:readme|licen[cs]e|notice).*|.*\.(?:md|html|png|pdf|ya?ml|py|sh)", re.I
)


def files_in(folder: Path) -> tuple[list[Path], list[str]]:
    """Return the files in a folder that may be data, and the names of what else is in it."""
    entries = sorted(folder.iterdir())
    files = [entry for entry in entries if entry.is_file() and not _NOT_DATA.fullmatch(entry.name)]
    if not files:
        raise InputError(f"The folder {folder} holds no history. Name the files themselves.")
    chosen = set(files)
    return files, [entry.name for entry in entries if entry not in chosen and entry.name[0] != "."]


def check_count(files: Sequence[Path]) -> None:
    if not files:
        raise InputError("No history was given. Name a file, or try --example.")
    if len(files) > MAX_FILES:
        raise InputError(f"That is over {MAX_FILES:,} files. Join them, or plan a shorter period.")


def read_bytes(path: Path) -> bytes:
    """Return the file's content, unpacked if it is gzip, bzip2 or xz."""
    try:
        if path == STANDARD_INPUT:
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            _check_size(path, path.stat().st_size)
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    for magic, unpack in _UNPACKERS.items():
        if data.startswith(magic):
            try:
                with unpack(io.BytesIO(data)) as file:
                    data = file.read(MAX_FILE_BYTES + 1)
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise InputError(f"{path} can't be unpacked: {error}. Copy it again.") from None
    _check_size(path, len(data))
    for opening, problem in _OTHER_FORMATS.items():
        if re.match(opening, data, re.DOTALL):
            raise InputError(f"{path} {problem}")
    return data


def _check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} holds over {MAX_FILE_BYTES // 2**20} MiB. "
            "Export fewer columns, or split it by month and give all the parts."
        )
