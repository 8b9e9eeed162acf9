"""Checksums are XXH3-128, from the `xxhash` package or, in a job that lacks it, its C library."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from burstlane.checkpoint.errors import CheckpointError
from burstlane.storage.store import Data

# The supervisor puts its own copy of the C code on a job's module path, under this name.
SPARE_LIBRARY = "burstlane-xxhash.so"


class _Digest(ctypes.Structure):
    """Mirrors the C library's 128-bit result."""

    _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))


def xxh3_128_hexdigest(data: Data) -> str:
    return _implementation()(data)


@cache
def _implementation() -> Callable[[Data], str]:
    with suppress(ImportError):
        from xxhash import xxh3_128_hexdigest as packaged

        return packaged
    spares = [path for entry in sys.path if (path := Path(entry, SPARE_LIBRARY)).exists()]
    for library in [*map(str, spares), "libxxhash.so.0"]:
        with suppress(OSError, AttributeError):
            return _through_ctypes(ctypes.CDLL(library))
    raise CheckpointError("Checkpoints need xxhash here. Add it to the workload's `requirements`.")


def _through_ctypes(library: ctypes.CDLL) -> Callable[[Data], str]:
    function = library.XXH3_128bits
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_size_t), _Digest

    def hexdigest(data: Data) -> str:
        view = memoryview(data)
        # ctypes gives the address only of `bytes`, and of memory that may be written.
        memory = bytes(data) if view.readonly else (ctypes.c_char * view.nbytes).from_buffer(view)
        digest = function(memory, view.nbytes)
        return f"{digest.high:016x}{digest.low:016x}"

    return hexdigest
