"""SIGTERM tells a job to checkpoint and exit. This module catches it, and shields workers."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from types import FrameType
from typing import Any


class StopFlag:
    """Turns SIGTERM into a flag, which the loop reads at a point where its state is whole."""

    def __init__(self) -> None:
        self.pending = False
        self._previous: Any = None
        self._listener_pid: int | None = None
        shield_all_workers()

    def listen(self) -> None:
        shield_all_workers()  # PyTorch may have been imported since.
        if self._listener_pid is None and _in_main_thread():
            self._listener_pid = os.getpid()
            self._previous = signal.signal(signal.SIGTERM, self._on_signal) or signal.SIG_DFL

    def stop_listening(self) -> None:
        self._listener_pid = None
        if _in_main_thread() and signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, self._previous)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._listener_pid:
            # A forked child, or a handler that outlived its block: behave as if never installed.
            signal.signal(number, self._previous)
            signal.raise_signal(number)
            return
        self.pending = True
        if callable(self._previous):
            with suppress(SystemExit, KeyboardInterrupt):  # The exit comes after the save.
                self._previous(number, frame)


def shield_worker(_worker_id: int = 0) -> None:
    """Make a DataLoader's workers obey only their parent's SIGTERM. Pass it as `worker_init_fn`.

    A notice goes to the whole process group. A worker that dies of it makes PyTorch raise in the
    training process, before the save. Does nothing on macOS, which can't tell who sent a signal.
    """
    if not hasattr(signal, "sigwaitinfo"):
        return
    starter = multiprocessing.parent_process()  # Under a fork server, that is not the parent.
    parent = starter.pid if starter else os.getppid()

    def wait_for_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait_for_parent, daemon=True).start()


def start_shielded_worker(then: Callable[[int], None] | None, worker_id: int) -> None:
    """Run `shield_worker`, and then the `worker_init_fn` that the user gave."""
    shield_worker()
    if then:
        then(worker_id)


def shield_all_workers() -> None:
    """Shield the workers of every DataLoader, as trainers make loaders that users can't reach."""
    loaders = sys.modules.get("torch.utils.data.dataloader")
    if iterator_class := getattr(loaders, "_MultiProcessingDataLoaderIter", None):
        _shield_workers_of(iterator_class)


@cache
def _shield_workers_of(iterator_class: Any) -> None:
    """Patch PyTorch's iterator class, once, so that each worker it starts is shielded."""
    start_workers = iterator_class.__init__

    @wraps(start_workers)
    def start_shielded_workers(iterator: Any, loader: Any) -> None:
        given = loader.worker_init_fn
        loader.worker_init_fn = partial(start_shielded_worker, given)
        try:
            start_workers(iterator, loader)
        finally:
            loader.worker_init_fn = given

    iterator_class.__init__ = start_shielded_workers


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
