"""This module saves one call of the Hugging Face Trainer's `train`, and resumes it exactly.

It is saved at one of three places: after a step, or after an epoch, each time just before the
Trainer logs, evaluates and writes its own checkpoint; and at the end.
"""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers.trainer
from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from burstlane.checkpoint.errors import DamagedCheckpointError
from burstlane.checkpoint.restoring import Restored
from burstlane.checkpoint.state import rng, statefuls
from burstlane.checkpoint.trainers import best_model, sharding
from burstlane.checkpoint.trainers.epoch_data import EpochData
from burstlane.checkpoint.trainers.fits import FitCheckpointer, current_run
from burstlane.checkpoint.trainers.hooks import around, replaced, skipped
from burstlane.checkpoint.trainers.traits import traits_of
from burstlane.checkpoint.trainers.validation import ValidationGuard
from burstlane.model.errors import InputError

_OURS = "burstlane"
_SETTINGS = (
    *("learning_rate", "weight_decay", "warmup_steps", "max_grad_norm", "label_smoothing_factor"),
    *("adam_beta1", "adam_beta2", "optim", "lr_scheduler_type", "seed", "data_seed"),
    "per_device_train_batch_size",
)
# The Trainer's running sums, of which its reports are made.
_TALLIES = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")
# Release 0.1.0 saved after a step, and had no entry of its own in the state.
_OURS_IN_FIRST_RELEASE: dict[str, Any] = {
    "place": "step",
    "limits": None,
    "after_step": {},
    "tallies": {},
    "validation_changes_weights": False,
    "data": {"moments": {}, "cheap": False},
    "best": [],
}
_NOT_THE_MODEL = ("optimizer", "rng_state", "scheduler", "scaler")

Method = Callable[..., Any]


class TransformersFit:
    """Hooks into one call of `train`, to save at exact points and to resume from them."""

    def __init__(self, trainer: Any, checkpoints: FitCheckpointer) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints
        self._data = EpochData(list)  # The Trainer's sampler goes by the seed and the epoch.
        self._guard = ValidationGuard(checkpoints)
        self._hooks = ExitStack()
        self._found: Restored | None = None
        self._place = "step"
        self._after_step: dict[str, Any] = {}
        self._new_epoch = self._rescaled = False
        self._to_discard = 0
        self._final_rng: dict[str, Any] | None = None

    def train(self, options: dict[str, Any]) -> Any:
        """Install the hooks, read this fit's newest checkpoint if any, and run the Trainer."""
        trainer = self._trainer
        self._options = options
        self._sharded = trainer.is_fsdp_enabled or sharding.is_sharded(trainer.model)
        with self._checkpoints, self._hooks:
            self._checkpoints.begin(current_run(), self._traits(), self._limits())
            self._hook("_maybe_log_save_evaluate", self._before_reporting)
            self._hook("get_batch_samples", self._fetch)
            # Shards can be read only once the Trainer has made the model that they go into.
            if self._sharded:
                self._found = self._checkpoints.restore_entry("trainer")
            else:
                self._found = self._checkpoints.restore(rng=False)
            if self._found:
                options = {**options, "resume_from_checkpoint": self._prepare(self._found.state)}
            return trainer.train(**options)

    def training_begins(self) -> None:
        if self._checkpoints.total_steps is None:
            self._checkpoints.total_steps = self._trainer.state.max_steps
        if self._found:
            self._resume(self._restore_shards(self._found) if self._sharded else self._found)

    def epoch_begins(self) -> None:
        self._place, self._new_epoch = "step", True

    def epoch_ends(self) -> None:
        self._place = "epoch"

    def evaluation_batch_ended(self) -> None:
        self._guard.stop_if_told()

    def training_ends(self) -> None:
        if self._final_rng:
            rng.restore_global(self._final_rng)
        self._checkpoints.finish(self._trainer.state.global_step, lambda: self._state("end"))

    def _hook(self, method: str, wrapper: Method) -> None:
        self._hooks.enter_context(around(self._trainer, method, wrapper))

    # The loop, as it runs.

    def _before_reporting(
        self, report: Method, loss: Any, grad_norm: Any, *rest: Any, **more: Any
    ) -> None:
        """Save if it is time, and guard the evaluation that the Trainer may run next."""
        trainer, step = self._trainer, self._trainer.state.global_step
        self._found = None  # Kept until now, as `auto_find_batch_size` may begin several times.
        self._after_step = {"loss": loss, "grad_norm": grad_norm, **more}
        if self._place == "step" or trainer.control.should_evaluate:
            self._checkpoints.maybe_save(step, lambda: self._state(self._place))
        if trainer.control.should_evaluate:
            self._guard.hold(step, trainer.model, lambda: self._state(self._place))
        report(loss, grad_norm, *rest, **more)
        self._guard.release()

    def _fetch(self, fetch: Method, batches: Any, *rest: Any, **more: Any) -> Any:
        if self._to_discard:
            self._discard_batches(batches)
        elif self._new_epoch:
            self._data.opening()
        self._new_epoch = False
        self._data.fetching()
        return fetch(batches, *rest, **more)

    # Saving.

    def _state(self, place: str) -> dict[str, Any]:
        """Return all that is saved: the model, the optimiser and the Trainer's progress."""
        trainer = self._trainer
        progress = dataclasses.replace(trainer.state, stateful_callbacks=self._exportable())
        if place == "end":  # The Trainer logs its summary, and adds the last loss, each time.
            history = progress.log_history
            progress.log_history = history[
                : -1 if history and "train_loss" in history[-1] else None
            ]
        best = progress.best_model_checkpoint if trainer.is_world_process_zero() else None
        after_step = {} if place == "end" else self._after_step
        ours = {
            "place": place,
            "limits": self._limits(),
            "after_step": {key: _number(value) for key, value in after_step.items()},
            "tallies": {
                name: getattr(trainer, name) for name in _TALLIES if hasattr(trainer, name)
            },
            "validation_changes_weights": self._guard.changes_weights,
            "data": self._data.save(),
            "best": best_model.files_of(best, _NOT_THE_MODEL),
        }
        small = {name: stateful.state_dict() for name, stateful in self._small_objects().items()}
        shape = {"samples_a_step": self._samples_a_step()}
        return {
            **self._large_objects(),
            **small,
            "trainer": {**dataclasses.asdict(progress), _OURS: shape},
            _OURS: ours,
        }

    def _large_objects(self) -> dict[str, Any]:
        model, optimizer = self._trainer.model_wrapped, self._trainer.optimizer
        optimizer = getattr(optimizer, "optimizer", optimizer)  # Inside Accelerate's wrapper.
        return {
            "model": sharding.model_state(model),
            "optimizer": sharding.optimizer_state(model, optimizer),
        }

    def _small_objects(self) -> dict[str, Any]:
        trainer = self._trainer
        objects = {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        return {name: value for name, value in objects.items() if value is not None}

    def _exportable(self) -> list[Any]:
        callbacks = [*self._trainer.callback_handler.callbacks, self._trainer.control]
        return [callback for callback in callbacks if isinstance(callback, ExportableState)]

    def _samples_a_step(self) -> int:
        args = self._trainer.args
        return int(args.train_batch_size * args.gradient_accumulation_steps * args.world_size)

    def _limits(self) -> list[float | None]:
        return [self._trainer.args.num_train_epochs, self._trainer.args.max_steps]

    def _traits(self) -> dict[str, str]:
        trainer = self._trainer
        settings = {name: getattr(trainer.args, name, None) for name in _SETTINGS}
        settings["folder"] = trainer.args.output_dir
        settings["pretrained"] = getattr(trainer.model, "name_or_path", None)
        return traits_of(trainer.model, trainer.train_dataset, settings)

    # Resuming.

    def _prepare(self, state: Any) -> str:
        """Return a folder with the least that the Trainer needs to know where to start."""
        if not isinstance(state, dict) or "trainer" not in state:
            raise InputError(
                f"{self._checkpoints.location} holds checkpoints that are not the Trainer's. "
                "Give the callback a `name`, or another location."
            )
        trainer, fields = self._trainer, dict(state["trainer"])
        samples_a_step = fields.pop(_OURS, {}).get("samples_a_step", self._samples_a_step())
        progress = TrainerState(**{**fields, "best_model_checkpoint": None})
        self._rescaled = samples_a_step != self._samples_a_step() and trainer.args.max_steps < 0
        if self._rescaled:
            # On another number of ranks an epoch has another number of steps.
            batches = len(trainer.get_train_dataloader())
            steps_an_epoch = math.ceil(batches / trainer.args.gradient_accumulation_steps)
            progress.global_step = math.floor(progress.epoch * steps_an_epoch + 1e-6)
        folder = self._hooks.enter_context(TemporaryDirectory(prefix="burstlane-resume-"))
        progress.save_to_json(str(Path(folder, "trainer_state.json")))
        self._hooks.enter_context(replaced(trainer.args, "eval_on_start", False))
        self._hooks.enter_context(replaced(trainer, "_load_from_checkpoint", self._load_weights))
        self._hooks.enter_context(
            around(transformers.trainer, "skip_first_batches", self._loader_for_rest_of_epoch)
        )
        return folder

    def _load_weights(self, *_: Any) -> None:
        if self._sharded or self._found is None:
            return
        model = statefuls.unwrapped(self._trainer.model)
        # Not strictly: quantised layers save entries that they don't expect back.
        missing = model.load_state_dict(self._found.state["model"], strict=False).missing_keys
        if missing:
            raise InputError(
                f"The checkpoint in {self._checkpoints.location} lacks {missing[0]!r} of this "
                "model. Build the model as it was, or give the callback a new `name`."
            )

    def _restore_shards(self, progress: Restored) -> Restored:
        """Read the sharded model and optimiser, which must be of the step that was prepared."""
        found = self._checkpoints.restore(self._large_objects(), rng=False)
        assert found
        if found.step != progress.step:
            self._checkpoints.save(found.step, found.state)
            raise DamagedCheckpointError(
                f"Step {progress.step} proved damaged after the Trainer had been set up for it. "
                f"Step {found.step} is now the newest: run the job again to resume from there."
            )
        return found

    def _resume(self, found: Restored) -> None:
        """Put the Trainer back as it was at the save, and do what it had still to do there."""
        trainer, state = self._trainer, found.state
        if not self._sharded:
            self._large_objects()["optimizer"].load_state_dict(state["optimizer"])
        self._load_scheduler_and_scaler(state)
        self._load_callbacks(state["trainer"]["stateful_callbacks"])
        ours = state.get(_OURS) or _OURS_IN_FIRST_RELEASE
        if best := state["trainer"]["best_model_checkpoint"]:
            folder = trainer.args.output_dir
            self._checkpoints.on_first_rank(lambda: best_model.put_back(ours["best"], folder))
            best = Path(folder, Path(best).name)
            trainer.state.best_model_checkpoint = str(best) if best.is_dir() else None
        for name, value in ours["tallies"].items():
            if self._rescaled and "step" in name:
                value = value * trainer.state.global_step // max(found.step, 1)
            setattr(trainer, name, value)
        self._data.load(ours["data"])
        self._guard.changes_weights = ours["validation_changes_weights"]
        if ours["limits"] != self._limits():
            trainer.control.should_training_stop = False
        if trainer.state.global_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = True
        found.restore_rng()
        if ours["place"] != "end":
            self._catch_up(ours["place"], dict(ours["after_step"]))
        if trainer.control.should_training_stop:
            self._skip_the_loop()

    def _load_scheduler_and_scaler(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        for name, stateful in self._small_objects().items():
            if name in state:
                stateful.load_state_dict(state[name])
        if self._rescaled and isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.LambdaLR):
            trainer.lr_scheduler.last_epoch = trainer.state.global_step - 1
            trainer.lr_scheduler.step()

    def _load_callbacks(self, saved: dict[str, Any]) -> None:
        """Restore the callbacks in place, whatever the Trainer's settings, for early stopping."""
        waiting = {
            name: list(entry) if isinstance(entry, list) else [entry]
            for name, entry in saved.items()
        }
        for callback in self._exportable():
            if states := waiting.get(type(callback).__name__):
                state = states.pop(0)
                vars(callback).update(state.get("attributes", {}))
                if callback is self._trainer.control:
                    vars(callback).update(state["args"])

    def _catch_up(self, place: str, after_step: dict[str, Any]) -> None:
        """Do what the Trainer had still to do after the saved step, as it starts at the next."""
        trainer, args = self._trainer, self._trainer.args
        loss = getattr(trainer, "_tr_loss", torch.zeros((), device=args.device))
        loss += after_step.pop("loss", 0)
        grad_norm = after_step.pop("grad_norm", None)
        epoch = max(math.ceil(trainer.state.epoch or 0) - 1, 0)

        def report() -> None:
            type(trainer)._maybe_log_save_evaluate(
                *(trainer, loss, grad_norm, trainer.model_wrapped),
                *(None, epoch, self._options.get("ignore_keys_for_eval"), time.time()),
                **after_step,
            )

        self._guard.already_saved()
        report()
        control = trainer.control
        at_end_of_epoch = float(trainer.state.epoch or 0).is_integer()
        if place == "step" and (at_end_of_epoch or control.should_training_stop):
            trainer.control = trainer.callback_handler.on_epoch_end(args, trainer.state, control)
            report()
        self._guard.release()

    def _skip_the_loop(self) -> None:
        """Make the loop do nothing, for a fit that had ended.

        The Trainer looks at `should_training_stop` only after it has taken a step.
        """
        trainer = self._trainer
        self._final_rng = rng.global_state()
        control = trainer.control
        control.should_log = control.should_evaluate = control.should_save = False
        for silenced in (
            skipped(trainer, "get_batch_samples", ([], None)),
            skipped(trainer, "_maybe_log_save_evaluate"),
            skipped(trainer.callback_handler, "on_epoch_begin", control),
            skipped(trainer.callback_handler, "on_epoch_end", control),
        ):
            self._hooks.enter_context(silenced)
        log = logging.getLogger("transformers.trainer")
        log.addFilter(_is_not_about_an_empty_epoch)
        self._hooks.callback(log.removeFilter, _is_not_about_an_empty_epoch)

    def _loader_for_rest_of_epoch(self, skip: Method, loader: Any, done: int) -> Any:
        """Return the loader to resume with, and note how many of its batches to discard.

        The last step's batches are always loaded again, with the one that was fetched ahead.
        """
        least = self._trainer.args.gradient_accumulation_steps + 1
        self._to_discard = done if self._data.replay_is_cheap else min(done, least)
        return loader if self._to_discard == done else skip(loader, done - self._to_discard)

    def _discard_batches(self, batches: Any) -> None:
        """Load and drop the batches that were trained on, with the generators as they then were."""
        now = rng.global_state()
        last = min(self._trainer.args.gradient_accumulation_steps, self._to_discard)
        for moment, count in (("first", self._to_discard - last), ("latest", last)):
            self._data.wind_back(moment)
            for _ in islice(batches, count):
                pass
        self._to_discard = 0
        rng.restore_global(now)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _is_not_about_an_empty_epoch(record: logging.LogRecord) -> bool:
    return "not to be a single sample" not in record.getMessage()
