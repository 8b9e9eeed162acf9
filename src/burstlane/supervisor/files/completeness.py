"""These tests tell from a file's own bytes, and never from its name, whether it is whole."""

import json
import os
from typing import BinaryIO

_ZIP_END_WITHIN = 22 + 2**16
_MAX_PARSED_BYTES = 16 * 2**20
_SAMPLE_BYTES = 4096
_FRAMED_PICKLES = (b"\x80\x04\x95", b"\x80\x05\x95")


def is_whole(path: str) -> bool | None:
    """Say whether a file reaches its end, or return None if its format marks no end."""
    try:
        with _opened(path) as file:
            size, head = os.fstat(file.fileno()).st_size, file.read(16)
            if head.startswith(b"PK\x03\x04"):  # torch.save, .npz, .keras
                file.seek(max(size - _ZIP_END_WITHIN, 0))
                return b"PK\x05\x06" in file.read()
            if head.startswith(_FRAMED_PICKLES):
                file.seek(size - 1)
                # One byte is too little to prove that it is whole.
                return None if file.read() == b"." else False
            if head[4:10] == b'\0\0\0\0{"':
                return _is_whole_safetensors(file, int.from_bytes(head[:8], "little"), size)
            if head.lstrip().startswith(b"{") and size <= _MAX_PARSED_BYTES:
                return _is_whole_json((head + file.read()).decode().strip())
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        pass
    return None


def is_lines_of_text(path: str) -> bool:
    """Say whether it reads as a log or a list of results does, while that is being written."""
    try:
        with _opened(path) as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(size - _SAMPLE_BYTES, 0))
            end = file.read(_SAMPLE_BYTES)
    except OSError:
        return False
    if b"\0" in end or end.decode(errors="replace").count("\ufffd") > 6:
        return False
    # A full buffer is written out wherever in a line it ends.
    ending = end if size >= _SAMPLE_BYTES else end[-1:]
    return not end or b"\n" in ending or b"\r" in ending


def is_part_of_a_database(path: str) -> bool:
    """Say whether it is an SQLite database or its journal, which are whole at any moment."""
    for suffix in ("-wal", "-shm", "-journal"):
        path = path.removesuffix(suffix)
    try:
        with _opened(path) as file:
            return file.read(16) == b"SQLite format 3\0"
    except OSError:
        return False


def _opened(path: str) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb")


def _is_whole_safetensors(file: BinaryIO, header_bytes: int, size: int) -> bool:
    if size < 8 + header_bytes:
        return False
    file.seek(8)
    tensors = json.loads(file.read(min(header_bytes, _MAX_PARSED_BYTES))).values()
    end = max(tensor["data_offsets"][1] for tensor in tensors if "data_offsets" in tensor)
    return bool(size >= 8 + header_bytes + end)


def _is_whole_json(text: str) -> bool | None:
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        ran_out = error.pos == len(text) or error.msg.startswith("Unterminated string")
        return False if ran_out else None
    # One line may be the first of many.
    return True if end == len(text) and "\n" in text else None
