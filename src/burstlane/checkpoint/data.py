"""These iterators keep their position in the data, so that it can be part of the saved state."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from burstlane.checkpoint.job.ranks import place_in_group
from burstlane.checkpoint.job.settings import whole_number
from burstlane.checkpoint.signals import start_shielded_worker
from burstlane.checkpoint.state.optional_numpy import np
from burstlane.model.errors import InputError

MAX_SAMPLES = 2**32


class ResumableBatches:
    """Yields batches of indices below `samples`. Iterating gives the rest of the epoch.

        for epoch in range(batches.epoch, epochs):
            for indices in batches: ...

    The order depends only on `seed` and the epoch. With a process group each rank gets its own
    `batch_size` indices of every step, and a last step with fewer samples than ranks repeats some.
    """

    def __init__(
        self,
        samples: int,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.samples = whole_number("The number of samples", samples, 1, MAX_SAMPLES)
        self.batch_size = whole_number("batch_size", batch_size, 1, MAX_SAMPLES)
        self.seed = whole_number("seed", seed, 0, 2**64 - 1)
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.epoch = 0
        self.position = 0  # Samples handed out this epoch, on all ranks, however many there are.

    def __len__(self) -> int:
        """Return the number of steps in a whole epoch."""
        return len(self._starts(0))

    def __iter__(self) -> Iterator[Any]:
        yield from self._counted(indices for _, indices in self._remaining())

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless this is already in it."""
        if epoch != self.epoch:
            self.epoch, self.position = epoch, 0

    def state_dict(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("samples", "seed", "epoch", "position")}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state["samples"] != self.samples:
            raise InputError(
                f"The position was saved in {state['samples']} samples, but there are now "
                f"{self.samples}. Use the same data, or start at a new location"
            )
        self.seed, self.epoch, self.position = state["seed"], state["epoch"], state["position"]

    def _step_size(self) -> int:
        return self.batch_size * place_in_group()[1]

    def _starts(self, position: int) -> range:
        """Return the position at which each step starts, from `position` to the epoch's end."""
        size = self._step_size()
        return range(position, self.samples - (size - 1 if self.drop_last else 0), size)

    def _remaining(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yield, for each remaining step, a seed that is unique to it and this rank's indices."""
        epoch, size, (rank, ranks) = self.epoch, self._step_size(), place_in_group()
        order = np.arange(self.samples)
        if self.shuffle:
            # Of NumPy's generators, only this one's stream is the same in every release.
            np.random.RandomState([*divmod(self.seed, 2**32), epoch]).shuffle(order)
        for start in self._starts(self.position):
            step = order[start : start + size]
            indices = np.resize(step, max(len(step), ranks))[rank::ranks]
            yield [self.seed, epoch, start, rank], indices.tolist()

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches, and move the position on as the loop takes each one."""
        # The epoch ends when the loop asks for more, not at its last batch, so that whatever the
        # loop does between epochs is also done after resuming from a save at that batch.
        for batch in batches:
            self.position = min(self.position + self._step_size(), self.samples)
            yield batch
        self.set_epoch(self.epoch + 1)


class ResumableLoader(ResumableBatches):
    """Wraps a PyTorch DataLoader over a map-style dataset, and resumes in mid-epoch.

    It counts the batches that the loop took, not those that workers fetched ahead. Workers are
    seeded for each batch, so random augmentation repeats too. Other options go to the DataLoader.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        **options: Any,
    ) -> None:
        import torch
        from torch.utils import data

        if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
            raise InputError(
                "ResumableLoader needs a dataset with a length and indices. For a stream, put an "
                "object with state_dict and load_state_dict in the state."
            )
        if taken := sorted(options.keys() & {"sampler", "batch_sampler", "generator", "in_order"}):
            raise InputError(f"ResumableLoader sets the order itself. Leave out `{taken[0]}`.")
        super().__init__(len(dataset), batch_size, shuffle=shuffle, seed=seed, drop_last=drop_last)
        self.dataset = dataset
        self._loader = data.DataLoader(
            _Batched(dataset, collate_fn or data.default_collate),
            batch_size=None,
            sampler=_Repeatable(self._remaining),
            collate_fn=_unchanged,
            worker_init_fn=partial(start_shielded_worker, worker_init_fn),
            generator=torch.Generator(),  # Or each new iterator would draw on the global one.
            **options,
        )

    @property
    def sampler(self) -> ResumableBatches:
        """Return this loader, because trainers look for `set_epoch` on a loader's sampler."""
        return self

    def __iter__(self) -> Iterator[Any]:
        yield from self._counted(iter(self._loader))


class _Repeatable:
    """Serves as a sampler that calls `start` for a new iterator each time it is iterated."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()


class _Batched:
    """Serves as a dataset whose items are whole batches."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset = dataset
        self._collate = collate

    def __getitem__(self, step: tuple[list[int], list[int]]) -> Any:
        """Load one step's batch. In a worker, seed the generators for that step first."""
        import torch

        entropy, indices = step
        if torch.utils.data.get_worker_info():  # The main process's generators are in the state.
            seeds = np.random.SeedSequence(entropy).generate_state(3).tolist()
            random.seed(seeds[0])
            np.random.seed(seeds[1])
            torch.default_generator.manual_seed(seeds[2])
        fetch_all = getattr(self._dataset, "__getitems__", None)
        return self._collate(
            fetch_all(indices) if fetch_all else [self._dataset[i] for i in indices]
        )


def _unchanged(batch: Any) -> Any:
    return batch
