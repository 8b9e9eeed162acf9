"""This module saves one call of Lightning's `fit`, and puts its loops back where they were.

It is saved at one of three places: after a batch, before the validation that may follow it; before
an epoch; and at the end, before the `on_train_end` hooks.
"""

from __future__ import annotations

import signal
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import PurePath
from typing import Any

import torch

from burstlane.checkpoint.restoring import Restored
from burstlane.checkpoint.state import statefuls
from burstlane.checkpoint.trainers import (
    lightning_best,
    lightning_data,
    lightning_metrics,
    sharding,
)
from burstlane.checkpoint.trainers.epoch_data import EpochData
from burstlane.checkpoint.trainers.fits import FitCheckpointer
from burstlane.checkpoint.trainers.hooks import around, skipped
from burstlane.checkpoint.trainers.traits import traits_of
from burstlane.checkpoint.trainers.validation import SavedBuffers, ValidationGuard, copied
from burstlane.model.errors import InputError

_OURS = "burstlane"  # The entry that we add to Lightning's checkpoint dictionary.
# A constructor's arguments may be any object, and resuming does not use them.
_UNUSED = ("hyper_parameters", "hparams_name", "hparams_type")

Method = Callable[..., Any]


class LightningFit:
    """Hooks into the loops of one `fit`, to save at exact points and to resume from them."""

    def __init__(self, trainer: Any, checkpoints: FitCheckpointer, run: str) -> None:
        self._trainer, self._checkpoints, self._run = trainer, checkpoints, run
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._data = EpochData(lambda: lightning_data.loaders_of(trainer))
        self._guard = ValidationGuard(checkpoints)
        self._step_before_batch = 0
        self._has_progressed = False
        self._checks_left = 0.0
        self.hooks = ExitStack()
        # Called just before the first iterator is made, which may be before the fit starts.
        self._hook(self._loop, "_load_combined_loader_states", self._open_first_epoch)

    def start(self) -> None:
        """Install the hooks, once the strategy is set up and the tuners have had their trials."""
        self.hooks.enter_context(self._checkpoints)
        self._guard.already_saved()  # For the sanity check, which comes before any training.
        self._hook(self._trainer._signal_connector, "register_signal_handlers", _keep_sigterm)
        self._hook(self._loop, "run", self._run_loop)
        self._hook(self._loop, "on_advance_start", self._before_epoch)
        self._hook(self._loop, "on_run_end", self._at_end)
        self._hook(self._epoch_loop, "on_run_start", self._open_epoch)
        self._hook(self._epoch_loop, "advance", self._before_batch)
        self._hook(self._epoch_loop, "on_advance_end", self._after_batch)

    def validation_begins(self) -> None:
        # The ranks ask each other after a batch, so only for as many as all of them have.
        batches = sum(self._epoch_loop.val_loop.max_batches)
        if batches == float("inf") and self._trainer.world_size > 1:
            batches = 1
        self._checks_left = min(self._checkpoints.from_each_rank(batches))

    def validation_batch_ended(self) -> None:
        self._checks_left -= 1
        if self._checks_left >= 0:
            self._guard.stop_if_told()

    def _hook(self, owner: Any, method: str, wrapper: Method) -> None:
        self.hooks.enter_context(around(owner, method, wrapper))

    # The loops, as they run.

    def _run_loop(self, run: Method) -> None:
        """Run Lightning's fit loop, from this fit's newest checkpoint if it has one."""
        trainer = self._trainer
        self._guard.release()
        self._loop.setup_data()
        self._sharded = sharding.is_sharded(trainer.strategy.model)
        exists = self._checkpoints.begin(self._run, self._traits(), self._limits())
        steps = trainer.estimated_stepping_batches
        if self._checkpoints.total_steps is None and 0 <= steps < float("inf"):
            self._checkpoints.total_steps = int(steps)
        into = self._shards() if self._sharded and exists else None
        found = self._checkpoints.restore(into, rng=False)
        if found is None:
            run()
        elif not isinstance(found.state, dict) or "loops" not in found.state:
            raise InputError(
                f"{self._checkpoints.location} holds checkpoints that are not Lightning's. "
                "Give the callback a `name`, or another location."
            )
        elif _OURS not in found.state:
            self._resume_as_lightning_does(found, run)
        else:
            self._resume(found)
            del found
            self._run_the_rest(run)

    def _open_first_epoch(self, load_states: Method) -> None:
        load_states()
        self._data.opening()

    def _before_epoch(self, start_epoch: Method) -> None:
        if self._has_progressed:
            self._maybe_save("epoch")
        start_epoch()

    def _open_epoch(self, open_epoch: Method, fetcher: Any) -> None:
        if self._trainer.current_epoch > 0:  # The first epoch's iterator is already made.
            self._data.opening()
        open_epoch(fetcher)

    def _before_batch(self, advance: Method, fetcher: Any) -> None:
        self._step_before_batch = self._trainer.global_step
        self._data.fetching()
        advance(fetcher)

    def _after_batch(self, finish_batch: Method, fetcher: Any) -> None:
        """Save if it is time, and guard the validation that may follow the batch."""
        trainer = self._trainer
        stepped = trainer.global_step != self._step_before_batch
        if stepped:
            self._maybe_save("batch")
        if (stepped or not self._sharded) and self._validation_is_due(fetcher):
            model = trainer.lightning_module
            self._guard.hold(trainer.global_step, model, lambda: self._state("batch", not stepped))
        self._has_progressed = True
        finish_batch(fetcher)
        self._guard.release()

    def _validation_is_due(self, fetcher: Any) -> bool:
        due = bool(self._epoch_loop._should_check_val_fx(fetcher))
        if getattr(self._trainer, "_val_check_time_interval", None):  # Each rank has its own clock.
            return any(self._checkpoints.from_each_rank(due))
        return due

    def _at_end(self, end: Method) -> None:
        self._checkpoints.finish(self._trainer.global_step, lambda: self._state("end"))
        end()

    # Saving.

    def _maybe_save(self, place: str) -> None:
        self._checkpoints.maybe_save(self._trainer.global_step, lambda: self._state(place))

    def _state(self, place: str, with_gradients: bool = False) -> dict[str, Any]:
        """Return Lightning's checkpoint dictionary, with an entry for what it leaves out."""
        trainer = self._trainer
        with ExitStack() as stack:
            if self._sharded:  # The strategy would gather the shards.
                stack.enter_context(skipped(trainer.strategy, "lightning_module_state_dict", {}))
                stack.enter_context(skipped(trainer.strategy, "optimizer_state", {}))
            dumped = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        state = {key: value for key, value in dumped.items() if not str(key).endswith(_UNUSED)}
        if self._sharded:
            state.update(self._shards())
        parameters = trainer.lightning_module.named_parameters() if with_gradients else ()
        state[_OURS] = {
            "place": place,
            "ranks": trainer.world_size,
            "limits": self._limits(),
            "should_stop": bool(trainer.should_stop),
            "accumulation": trainer.accumulate_grad_batches,
            "data_loaded_in_epoch": self._loop._last_train_dl_reload_epoch,
            "validation_changes_weights": self._guard.changes_weights,
            "data": self._data.save(),
            "metrics": lightning_metrics.save(trainer),
            "best": lightning_best.save(trainer),
            "gradients": {
                name: tensor.grad for name, tensor in parameters if tensor.grad is not None
            },
        }
        return state

    def _shards(self) -> dict[str, Any]:
        model, optimizers = self._trainer.strategy.model, self._trainer.optimizers
        return {
            "state_dict": sharding.model_state(model),
            "optimizer_states": [
                sharding.optimizer_state(model, optimizer) for optimizer in optimizers
            ],
        }

    def _limits(self) -> list[float | None]:
        return [self._trainer.max_epochs, self._trainer.max_steps]

    def _traits(self) -> dict[str, str]:
        trainer, model = self._trainer, self._trainer.lightning_module
        settings = {**model.hparams, "folder": PurePath(trainer.default_root_dir).name}
        for number, optimizer in enumerate(trainer.optimizers):
            settings.update({f"{number}.{key}": value for key, value in optimizer.defaults.items()})
        return traits_of(model, lightning_data.contents(trainer), settings)

    # Resuming.

    def _resume(self, found: Restored) -> None:
        """Put everything back as it was at the save, and finish the epoch that it was in."""
        trainer, checkpoint = self._trainer, found.state
        ours = checkpoint.pop(_OURS)
        if self._sharded:  # Already filled in place. Hooks expect to find state dicts.
            checkpoint["state_dict"] = statefuls.state_of(checkpoint["state_dict"])
        self._settle_folders(checkpoint)
        self._load(checkpoint)
        self._checkpoints.on_first_rank(
            lambda: lightning_best.put_back_files(trainer, ours["best"])
        )
        if trainer.reload_dataloaders_every_n_epochs and ours["data_loaded_in_epoch"] > 0:
            self._loop._last_train_dl_reload_epoch = float("-inf")
            self._loop.setup_data()
        self._loop._last_train_dl_reload_epoch = ours["data_loaded_in_epoch"]

        # These hooks may set up things that no checkpoint holds, such as an epoch's loss weights.
        # What they do to things that it does hold has been done once already, so that is undone.
        buffers = SavedBuffers(trainer.lightning_module)
        torch.set_grad_enabled(True)
        self._loop.on_run_start()
        if ours["place"] == "batch":
            with skipped(self._loop, "setup_data"):
                type(self._loop).on_advance_start(self._loop)
        buffers.put_back()
        self._load(checkpoint)
        lightning_best.load(trainer, ours["best"])
        lightning_metrics.load(trainer, ours["metrics"])
        self._guard.changes_weights = ours["validation_changes_weights"]
        trainer.accumulate_grad_batches = ours["accumulation"]
        trainer.should_stop = ours["should_stop"] and ours["limits"] == self._limits()

        self._put_back_data(checkpoint, ours)
        found.restore_rng()
        for name, parameter in trainer.lightning_module.named_parameters():
            if name in ours["gradients"]:
                parameter.grad = ours["gradients"][name].to(parameter.device)
        place = ours["place"]
        checkpoint.clear()  # It is as large as the model and the optimiser.
        ours.clear()
        if place == "batch":
            self._finish_epoch()

    def _settle_folders(self, checkpoint: dict[str, Any]) -> None:
        existing = lightning_best.existing_folders(self._trainer, checkpoint)
        on_first_rank = self._checkpoints.from_each_rank(existing)[0]
        lightning_best.settle_folders(self._trainer, checkpoint, on_first_rank)

    def _hand_to_lightning(self, checkpoint: dict[str, Any]) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        connector._loaded_checkpoint = copied(checkpoint)  # A hook may take entries out.
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        for callback in trainer.callbacks:
            if hasattr(callback, "finetune_function"):  # It adds its groups to the optimisers here.
                callback.on_fit_start(trainer, trainer.lightning_module)
        connector.restore_training_state()
        connector._loaded_checkpoint = {}

    def _load(self, checkpoint: dict[str, Any]) -> None:
        self._hand_to_lightning(checkpoint)
        for loop in (self._loop, self._epoch_loop, self._epoch_loop.val_loop):
            # This switches off Lightning's own guesses at where it was.
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
        self._loop._combined_loader_states_to_load = []

    def _put_back_data(self, checkpoint: dict[str, Any], ours: dict[str, Any]) -> None:
        """Bring the training loaders and their generators back to where they were saved."""
        trainer = self._trainer
        states = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
        in_epoch = ours["place"] == "batch"
        if not in_epoch or lightning_data.save_their_own_place(trainer):
            self._loop._combined_loader._load_state_dicts(states)
        self._data.load(ours["data"])
        if in_epoch:
            if ours["ranks"] != trainer.world_size:
                lightning_data.rescale_progress(trainer, ours["ranks"])
            lightning_data.go_to_batch(trainer, self._data)
        elif states:  # Some loaders apply a state to their next iterator, which is a new epoch's.
            iter(self._loop._data_fetcher)
        self._data.set_own_generators(ours["data"]["own"])

    def _finish_epoch(self) -> None:
        """Run the rest of the epoch that was saved, beginning with any validation that was due."""
        epoch_loop, fetcher = self._epoch_loop, self._loop._data_fetcher
        self._trainer._logger_connector._first_loop_iter = False  # Or the epoch's sums are reset.
        self._has_progressed = True
        self._guard.already_saved()
        type(epoch_loop).on_advance_end(epoch_loop, fetcher)
        self._guard.release()
        with skipped(epoch_loop, "reset"), skipped(epoch_loop, "on_run_start"):
            self._loop.advance()
        self._loop.on_advance_end()

    def _run_the_rest(self, run: Method) -> None:
        if self._loop.done:
            self._loop.on_run_end()
            return
        with skipped(self._loop, "on_run_start"):
            run()

    def _resume_as_lightning_does(self, found: Restored, run: Method) -> None:
        """Resume a checkpoint of release 0.1.0, which holds only Lightning's dictionary."""
        self._settle_folders(found.state)
        self._hand_to_lightning(found.state)
        found.state.clear()
        self._loop._load_combined_loader_states()
        iter(self._loop._data_fetcher)
        found.restore_rng()
        if self._loop.done:
            self._at_end(lambda: None)  # So that the script's next fit does not take it up too.
        else:
            run()


def _keep_sigterm(register_handlers: Method) -> None:
    """Let Lightning register its signal handlers, and then put our SIGTERM handler back.

    Lightning's exits without saving, and starts a collective that may hang.
    """
    ours = signal.getsignal(signal.SIGTERM)
    register_handlers()
    if callable(ours) and signal.getsignal(signal.SIGTERM) != ours:
        signal.signal(signal.SIGTERM, ours)
