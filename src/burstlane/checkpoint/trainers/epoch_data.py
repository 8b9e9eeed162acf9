"""This module finds the place in an epoch again, for a loader that can't save its own."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from burstlane.checkpoint.state import rng

# Loading the batches again also repeats what the loader's workers drew, but takes time. In an
# epoch that had run for longer than this, they are skipped without being loaded.
MAX_REPLAY_S = 120


class EpochData:
    """Keeps the states of the generators at the moments that decide an epoch's batches.

    `opened` is when its iterator is made, `first` when its first batch is fetched, and `latest`
    when the last was, which matters for a loader that has fetched ahead.
    """

    def __init__(self, loaders: Callable[[], Iterable[Any]]) -> None:
        self._loaders = loaders
        self._moments: dict[str, Any] = {}
        self._began = time.monotonic()

    @property
    def replay_is_cheap(self) -> bool:
        return time.monotonic() - self._began <= MAX_REPLAY_S

    def opening(self) -> None:
        self._moments = {"opened": self._now()}
        self._began = time.monotonic()

    def fetching(self) -> None:
        self._moments["latest"] = self._now()
        self._moments.setdefault("first", self._moments["latest"])

    def wind_back(self, moment: str) -> None:
        """Set the generators to the states that they had at a moment, if it was recorded."""
        if saved := self._moments.get(moment):
            rng.restore_global(saved["global"])
            self.set_own_generators(saved["own"])

    def own_generators(self) -> list[Any]:
        """Return the states of the generators that were given to the loaders or samplers."""
        return [generator.get_state() for generator in self._generators()]

    def set_own_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators(), states, strict=False):
            generator.set_state(state)

    def save(self) -> dict[str, Any]:
        return {
            "moments": dict(self._moments),
            "cheap": self.replay_is_cheap,
            "own": self.own_generators(),
        }

    def load(self, saved: dict[str, Any]) -> None:
        self._moments = dict(saved["moments"])
        self._began = time.monotonic() - (0 if saved["cheap"] else MAX_REPLAY_S + 1)

    def _now(self) -> dict[str, Any]:
        return {"global": rng.global_state(), "own": self.own_generators()}

    def _generators(self) -> list[Any]:
        owners = [
            owner
            for loader in self._loaders()
            for owner in (loader, getattr(getattr(loader, "batch_sampler", None), "sampler", None))
        ]
        found = (getattr(owner, "generator", None) for owner in owners)
        return [generator for generator in found if isinstance(generator, torch.Generator)]
