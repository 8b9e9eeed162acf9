"""A job can stop in the middle of a validation, which may last longer than a notice.

What is saved then is the state from just before it, and the validation is run again on resuming. To
copy all of that state each time would stall training, and a validation leaves the weights and the
optimiser as they are. So only the small things are copied, and the weights are spot-checked.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from burstlane.checkpoint.state import rng, statefuls, tensors
from burstlane.checkpoint.state.array_types import UnsupportedError
from burstlane.checkpoint.trainers.fits import FitCheckpointer

_SMALL_ELEMENTS = 2**16
_CHECKED_PARAMETERS = 16
_CHECKED_ELEMENTS = 64


def copied(value: Any, whole: bool = False) -> Any:
    """Copy a state's containers and small tensors, or with `whole` all that it holds."""
    if whole and statefuls.is_stateful(value):
        value = statefuls.state_of(value)
    if isinstance(value, torch.Tensor):
        if whole and not tensors.is_distributed(value):
            return value.detach().to("cpu", copy=True)
        return value.detach().clone() if whole or value.numel() <= _SMALL_ELEMENTS else value
    if isinstance(value, dict):
        mapping = copy.copy(value)  # A module's state dict has an attribute too.
        for key, item in value.items():
            mapping[key] = copied(item, whole)
        return mapping
    if type(value) in (list, tuple):
        return type(value)(copied(item, whole) for item in value)
    return value


class SavedBuffers:
    """Remembers a model's small buffers, such as counters and running means."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._values = {name: copied(buffer) for name, buffer in model.named_buffers()}

    def put_back(self) -> None:
        for name, buffer in self._model.named_buffers():
            if name in self._values and buffer.shape == self._values[name].shape:
                buffer.data.copy_(self._values[name])


class ValidationGuard:
    """Holds the state from before a validation, and saves it if a notice comes meanwhile."""

    def __init__(self, checkpoints: FitCheckpointer) -> None:
        self._checkpoints = checkpoints
        self._state: Any = None
        self._already_saved = False
        # Weight averaging, for one, swaps other weights in. After that is seen, all is copied.
        self.changes_weights = False

    def hold(self, step: int, model: Any, state: Callable[[], Any]) -> None:
        """Note the state, as a validation is about to begin."""
        self._step, self._rng = step, rng.global_state()
        self._state = copied(state(), whole=self.changes_weights)
        self._buffers = SavedBuffers(model)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._parameters = trained[:: max(1, len(trained) // _CHECKED_PARAMETERS)]
        self._samples = None if self.changes_weights else self._sampled()
        self._checked = False

    def already_saved(self) -> None:
        """Note that a validation is about to begin with nothing new to save, as on resuming."""
        self._already_saved = True

    def release(self) -> None:
        self._state, self._already_saved = None, False

    def stop_if_told(self) -> None:
        """Save and stop if a notice has come. Every rank calls this after each validation batch.

        After `release` it does nothing.
        """
        if self._already_saved and self._checkpoints.told_to_stop():
            self._checkpoints.stop_without_saving()
        if self._state is None:
            return
        if not self._checked and not self._weights_are_intact():
            self.changes_weights = True
            self.release()  # A notice has to wait for the end of this one validation.
            return
        self._checked = True
        if self._checkpoints.told_to_stop():
            self._buffers.put_back()
            rng.restore_global(self._rng)
            self._checkpoints.save(self._step, self._state)

    def _weights_are_intact(self) -> bool:
        intact = self._samples is None or self._samples == self._sampled()
        return all(self._checkpoints.from_each_rank(intact))

    def _sampled(self) -> str:
        """Return a sample of the weights as text, in which NaN equals itself."""
        blocks = (tensors.describe(parameter)[1] for parameter in self._parameters)
        try:
            return repr([block.flatten()[:_CHECKED_ELEMENTS].tolist() for block in blocks])
        except UnsupportedError as error:  # Such as a shard that has been freed.
            return str(error)
