"""This module puts Lightning's training data back at the batch where it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from burstlane.checkpoint.data import ResumableBatches
from burstlane.checkpoint.state import statefuls
from burstlane.checkpoint.trainers.epoch_data import EpochData
from burstlane.checkpoint.trainers.hooks import replaced


def loaders_of(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return list(combined.flattened) if combined is not None else []


def contents(trainer: Any) -> list[Any]:
    """Return what the loaders read, by which fits are told apart."""
    return [
        [getattr(loader, "dataset", loader), getattr(getattr(loader, "sampler", 0), "indices", 0)]
        for loader in loaders_of(trainer)
    ]


def save_their_own_place(trainer: Any) -> bool:
    return all(map(statefuls.is_stateful, loaders_of(trainer)))


def rescale_progress(trainer: Any, saved_ranks: int) -> None:
    """Recount the finished batches, as another number of ranks makes another number of them."""
    progress, batches = trainer.fit_loop.epoch_loop.batch_progress, trainer.num_training_batches
    loader = loaders_of(trainer)[0]
    if progress.is_last_batch and batches != float("inf"):
        done = batches
    elif isinstance(loader, ResumableBatches):
        done = len(loader) - len(loader._starts(loader.position))
    else:
        done = min(progress.current.ready * saved_ranks // trainer.world_size, batches - 1)
        done -= done % trainer.accumulate_grad_batches
    for counter in vars(progress.current):
        setattr(progress.current, counter, done)


def go_to_batch(trainer: Any, data: EpochData) -> None:
    """Make the epoch's iterator again, and move it past the batches that were trained on."""
    fetcher = trainer.fit_loop._data_fetcher
    done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    loaders = loaders_of(trainer)
    if save_their_own_place(trainer):
        iter(fetcher)
    else:
        with ExitStack() as stack:
            to_load = done
            if done > 1 and not data.replay_is_cheap and _can_skip_indices(loaders):
                batches = loaders[0].batch_sampler
                rest = _Rest(batches.sampler, (done - 1) * batches.batch_size)
                stack.enter_context(replaced(batches, "sampler", rest))
                to_load = 1  # A sampler draws its order only when it is first asked.
            data.wind_back("opened")
            iter(fetcher)
            data.wind_back("first")
            for left in range(to_load, 0, -1):
                if left == 1 and to_load > 1:
                    data.wind_back("latest")
                _discard_batch(fetcher)
    fetcher.fetched = done + len(getattr(fetcher, "batches", ()))


def _discard_batch(fetcher: Any) -> None:
    with suppress(StopIteration):
        fetched = next(fetcher)
        if isinstance(fetched, Iterator):  # For a training_step that takes `dataloader_iter`.
            next(fetched)


def _can_skip_indices(loaders: list[Any]) -> bool:
    return (
        len(loaders) == 1
        and type(getattr(loaders[0], "batch_sampler", None)) is BatchSampler
        and not isinstance(loaders[0].dataset, IterableDataset)
    )


class _Rest:
    """Wraps a sampler and skips its first indices. It keeps its length, which is the epoch's."""

    def __init__(self, sampler: Any, skipped: int) -> None:
        self._sampler, self._skipped = sampler, skipped

    def __iter__(self) -> Iterator[Any]:
        return islice(self._sampler, self._skipped, None)

    def __len__(self) -> int:
        return len(self._sampler)
