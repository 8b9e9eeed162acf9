"""A save works from a copy of the state, so that training can go on."""

import ctypes
import mmap
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from burstlane.checkpoint.errors import CheckpointError
from burstlane.checkpoint.state import arrays
from burstlane.checkpoint.state.array_types import Bytes
from burstlane.checkpoint.state.optional_numpy import np
from burstlane.checkpoint.threads import cpu_threads, for_each
from burstlane.model.units import format_size

_SLICE_BYTES = 32 * 2**20
_BYTES_PER_THREAD = 4 * 2**20
_MADV_POPULATE_WRITE = 23  # Linux 5.14 and later. The mmap module has no name for it.


class StagingBuffer:
    """Holds the copy, and is reused: fresh memory costs several times the copy itself."""

    def __init__(self) -> None:
        self._memory: Bytes | None = None
        self.allocation_s = 0.0  # Of the last `fill`.
        self._unpin: Callable[[], object] | None = None
        self._pin_tried = False

    @property
    def memory(self) -> memoryview:
        return memoryview(b"") if self._memory is None else self._memory.data

    def fill(self, blocks: dict[str, Any]) -> dict[str, range]:
        """Copy the arrays in, and say where in `memory` each one lies."""
        if not blocks:
            return {}
        spans, end = {}, 0
        for name, block in blocks.items():
            # No more padding than PyTorch insists on: a pack with no gaps is sent without a copy.
            start = end + -end % (block.itemsize if arrays.is_tensor(block) else 1)
            end = start + block.nbytes
            spans[name] = range(start, end)
        gpus = {block.device for block in blocks.values() if getattr(block, "is_cuda", False)}
        started = time.monotonic()
        memory = self._reserve(end, pinned=bool(gpus))
        self.allocation_s = time.monotonic() - started

        if gpus:  # Work on other streams may still be writing the state.
            arrays.tensors().synchronize(gpus)
        copies = []
        for name, block in blocks.items():
            target = memory[spans[name].start : spans[name].stop]
            source = arrays.host_bytes(block)
            if source is None:
                arrays.copy_out(block, target)
            else:
                copies += [(target[piece], source[piece]) for piece in _slices(len(target))]
        threads = min(cpu_threads(), 1 + end // _BYTES_PER_THREAD)
        for_each(lambda copy: np.copyto(*copy), copies, threads)
        if gpus:
            arrays.tensors().synchronize(gpus)
        return spans

    def release(self) -> None:
        if self._unpin:
            self._unpin()
        self._memory, self._unpin, self._pin_tried = None, None, False

    def _reserve(self, size: int, pinned: bool) -> Bytes:
        """Return the buffer, grown to `size` if need be, and pinned if GPUs will write to it."""
        if self._memory is None or size > len(self._memory):
            self.release()
            # The margin is for a history that grows. No system can map zero bytes.
            self._memory = _allocate(max(size + size // 128, 1))
        if pinned and not self._pin_tried:
            self._pin_tried = True
            if unpin := arrays.tensors().pin(self._memory):
                # Also when the checkpointer is dropped unclosed, before the pages are unmapped.
                self._unpin = finalizer = weakref.finalize(self, unpin)
                finalizer.atexit = False
        return self._memory


def _allocate(size: int) -> Bytes:
    """Map `size` bytes of private memory, with every page already present."""
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise CheckpointError(
            f"There is no memory for a copy of the state ({format_size(size)}). "
            "Ask for more memory, or save less."
        ) from error
    # Without DONTFORK, each new data loader worker would make the next save fault on every page.
    _advise(pages, "MADV_DONTFORK")
    memory = np.frombuffer(pages, np.uint8)
    for_each(lambda piece: _populate(memory[piece]), _slices(size), cpu_threads())
    # Only now, for the kernel to merge the pages at leisure. To find huge pages at once it may
    # have to compact memory, or fetch it from a hypervisor, which takes several times as long.
    _advise(pages, "MADV_HUGEPAGE")
    return memory


def _advise(pages: mmap.mmap, advice: str) -> None:
    with suppress(AttributeError, OSError):
        pages.madvise(getattr(mmap, advice))


def _populate(memory: Bytes) -> None:
    """Get the pages with one call if possible, which costs less than a fault for each."""
    # Through ctypes, as `mmap.madvise` holds the GIL.
    address, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory))
    if sys.platform != "linux" or ctypes.CDLL(None).madvise(address, size, _MADV_POPULATE_WRITE):
        memory[:: mmap.PAGESIZE].fill(0)


def _slices(size: int) -> list[slice]:
    return [slice(start, start + _SLICE_BYTES) for start in range(0, size, _SLICE_BYTES)]
