"""This module's callback gives the Hugging Face Trainer burstlane's checkpoints."""

from __future__ import annotations

import os
from typing import Any

from transformers import TrainerCallback

from burstlane.checkpoint.trainers.fits import FitCheckpointer
from burstlane.checkpoint.trainers.transformers_fit import TransformersFit
from burstlane.model.errors import InputError

__all__ = ["CheckpointCallback"]


class CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    """Saves and resumes a Trainer: call `CheckpointCallback().train(trainer)` to train.

    It takes the arguments of `Checkpointer`. The Trainer tells a callback nothing of an exception,
    and decides where to start before calling any, so this one starts the training itself.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None, **options: Any) -> None:
        FitCheckpointer(location, **options)  # Refuse bad settings now.
        self._location, self._options = location, options
        self._fit: TransformersFit | None = None

    def train(self, trainer: Any, **options: Any) -> Any:
        """Resume if there is a checkpoint, and return what `trainer.train(**options)` does."""
        if trainer.is_deepspeed_enabled:
            raise InputError(
                "CheckpointCallback can't save DeepSpeed's state. Use the Trainer's own "
                "checkpoints with `checkpoint_dir`, as the manual's page on trainers shows."
            )
        # It goes last, to restore what the other callbacks reset at the start of training.
        callbacks = trainer.callback_handler.callbacks
        callbacks[:] = [*(other for other in callbacks if other is not self), self]
        self._fit = TransformersFit(trainer, FitCheckpointer(self._location, **self._options))
        try:
            return self._fit.train(options)
        finally:
            self._fit = None
            callbacks.remove(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit is None:
            raise InputError(
                "This callback can't resume a run that it did not start. "
                "Call callback.train(trainer) in place of trainer.train()."
            )
        self._fit.training_begins()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit:
            self._fit.epoch_begins()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit:
            self._fit.epoch_ends()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit:
            self._fit.evaluation_batch_ended()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit:
            self._fit.training_ends()
