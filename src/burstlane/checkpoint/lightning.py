"""This module's callback gives a Lightning Trainer burstlane's checkpoints."""

from __future__ import annotations

import os
from typing import Any

from burstlane.checkpoint.trainers.fits import FitCheckpointer, current_run
from burstlane.checkpoint.trainers.lightning_fit import LightningFit
from burstlane.model.errors import InputError

try:
    from lightning.pytorch import Callback
except ImportError:
    from pytorch_lightning import Callback

__all__ = ["CheckpointCallback"]

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"}
_REFUSED_STRATEGIES = {"DeepSpeedStrategy"}  # A subclass of DDPStrategy.


class CheckpointCallback(Callback):  # type: ignore[misc]
    """Makes `fit` save and resume by itself: `Trainer(callbacks=[CheckpointCallback()])`.

    It takes the arguments of `Checkpointer`. The state is Lightning's own checkpoint dictionary,
    with an entry for what that leaves out.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None, **options: Any) -> None:
        FitCheckpointer(location, **options)  # Refuse bad settings now.
        # Only plain values are kept between fits, as `ddp_spawn` pickles callbacks.
        self._location, self._options, self._run = location, options, current_run()
        self._fit: LightningFit | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Attach to a fit that is starting, or refuse a strategy whose state cannot be saved."""
        if stage != "fit":
            return
        kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
        if kinds & _REFUSED_STRATEGIES or not kinds & _STRATEGIES:
            raise InputError(
                f"CheckpointCallback works on one device, with DDP and with FSDP, but not with "
                f"{type(trainer.strategy).__name__}. Use Lightning's own checkpoints with "
                "`checkpoint_dir`, as the manual's page on trainers shows."
            )
        self._close()
        checkpoints = FitCheckpointer(self._location, **self._options)
        self._fit = LightningFit(trainer, checkpoints, self._run)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.start()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.validation_begins()

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self._fit:
            self._fit.validation_batch_ended()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()  # A tuner ends its fit with neither of the other two hooks.

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def _close(self, error: BaseException | None = None) -> None:
        fit, self._fit = self._fit, None
        if fit and error:
            fit.hooks.__exit__(type(error), error, error.__traceback__)
        elif fit:
            fit.hooks.close()
