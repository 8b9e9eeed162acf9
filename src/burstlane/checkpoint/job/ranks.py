"""The ranks of a job agree through these channels. A lone process is a job of one rank."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from burstlane.checkpoint.errors import CheckpointError, DamagedCheckpointError
from burstlane.model.errors import InputError
from burstlane.storage.manifests import SupersededError

# A rank that dies is noticed at once. This bounds the wait for one that hangs, or for an upload.
TIMEOUT = timedelta(hours=2)
_RELAYED = (SupersededError, DamagedCheckpointError, InputError, CheckpointError)


class Ranks:
    """Connects the ranks, for one thread. Every rank makes the same calls in the same order.

    This base class is the channel of a process that is alone.
    """

    rank = 0
    size = 1

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether any rank has it set."""
        return list(flags)

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        """Return every rank's result, which must be JSON. If one rank fails, all raise."""
        return [work()]

    def from_leader(self, work: Callable[[], Any]) -> Any:
        """Run `work` on rank 0 alone, and return its result on every rank."""
        return self.gather(work if self.rank == 0 else lambda: None)[0]

    def close(self) -> None:
        pass


class TorchRanks(Ranks):
    """Uses a Gloo group of its own, which never waits for a GPU or mixes with training."""

    def __init__(self) -> None:
        import torch

        self._torch, self._distributed = torch, torch.distributed
        self.rank, self.size = self._distributed.get_rank(), self._distributed.get_world_size()
        with _contact():
            self._group = self._distributed.new_group(backend="gloo", timeout=TIMEOUT)

    def any(self, *flags: bool) -> list[bool]:
        votes = self._torch.tensor(flags, dtype=self._torch.int32, device="cpu")
        with _contact():
            self._distributed.all_reduce(votes, group=self._group)
        return [count > 0 for count in votes.tolist()]

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        """Exchange results or errors, so that no rank is left waiting for one that failed."""
        try:
            message = json.dumps({"result": work()})
        except Exception as error:
            kind = next((i for i, known in enumerate(_RELAYED) if isinstance(error, known)), -1)
            with suppress(CheckpointError):
                self._exchange(json.dumps({"kind": kind, "error": str(error) or repr(error)}))
            raise
        replies = self._exchange(message)
        for rank, reply in enumerate(replies):
            if "error" in reply:
                raise _RELAYED[reply["kind"]](f"On rank {rank}: {reply['error']}")
        return [reply["result"] for reply in replies]

    def close(self) -> None:
        with suppress(ValueError, RuntimeError, AssertionError):  # Gone with the default group.
            self._distributed.destroy_process_group(self._group)

    def _exchange(self, message: str) -> list[Any]:
        sizes = self._all_gather(self._torch.tensor([len(message)], device="cpu"))
        padded = bytearray(message.ljust(int(max(sizes))), "ascii")
        replies = self._all_gather(self._torch.frombuffer(padded, dtype=self._torch.uint8))
        return [json.loads(reply.numpy().tobytes()) for reply in replies]

    def _all_gather(self, mine: Any) -> list[Any]:
        everyones = [self._torch.empty_like(mine) for _ in range(self.size)]
        with _contact():
            self._distributed.all_gather(everyones, mine, group=self._group)
        return everyones


def connect(distributed: bool) -> Ranks:
    """Open a channel to the other ranks, or refuse a rank that has no process group."""
    if not distributed:
        return Ranks()
    if place_in_group()[1] > 1:
        return TorchRanks()
    if os.environ.get("RANK", "0") not in ("", "0"):
        raise InputError(
            f"This is rank {os.environ['RANK']}, but there is no process group, so the ranks would "
            "overwrite each other's checkpoints. Call torch.distributed.init_process_group first, "
            "or pass distributed=False with a location for each rank."
        )
    return Ranks()


def place_in_group() -> tuple[int, int]:
    """Return this process's rank and the number of ranks, without importing PyTorch."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return 0, 1


@contextmanager
def _contact() -> Iterator[None]:
    """Turn a failed collective call into an error that names the likely cause."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise CheckpointError(
            f"Lost contact with another rank: {error}. Every rank must make the same checkpoint "
            "calls, and leave the `with` block before the process group is destroyed."
        ) from error
