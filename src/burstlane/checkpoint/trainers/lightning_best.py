"""This module keeps Lightning's ModelCheckpoint callbacks on the track that they were on."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from burstlane.checkpoint.trainers import best_model

# They decide whether the next hook saves, and are not in the callback's state dict.
_UNSAVED = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


def save(trainer: Any) -> dict[str, Any]:
    """Return what each ModelCheckpoint leaves out of its state, with its best model's files."""
    return {
        key: {
            "attributes": {name: vars(tracker)[name] for name in _UNSAVED if name in vars(tracker)},
            "best": best_model.files_of(tracker.best_model_path)
            if tracker.monitor and trainer.is_global_zero
            else [],
        }
        for key, tracker in _trackers(trainer).items()
    }


def settle_folders(trainer: Any, checkpoint: dict[str, Any], existing: list[str]) -> None:
    """Keep Lightning from forgetting its best models, as it does when their folder has changed.

    By default it has, as the logger starts a new `version_N` with each run. The callback goes
    back to the saved folder if that is among the `existing`, and otherwise the paths are moved.
    """
    for key, tracker in _trackers(trainer).items():
        state = checkpoint["callbacks"].get(key)
        if state and state["dirpath"] in existing:
            tracker.dirpath = state["dirpath"]
        elif state and state["dirpath"]:
            checkpoint["callbacks"][key] = _moved(state, state["dirpath"], str(tracker.dirpath))


def existing_folders(trainer: Any, checkpoint: dict[str, Any]) -> list[str]:
    states = (checkpoint["callbacks"].get(key, {}) for key in _trackers(trainer))
    folders = [state["dirpath"] for state in states if state.get("dirpath")]
    return [folder for folder in folders if "://" in folder or Path(folder).is_dir()]


def put_back_files(trainer: Any, saved: dict[str, Any]) -> None:
    for key, tracker in _trackers(trainer).items():
        if key in saved:
            best_model.put_back(saved[key]["best"], str(Path(tracker.best_model_path).parent))


def load(trainer: Any, saved: dict[str, Any]) -> None:
    for key, tracker in _trackers(trainer).items():
        vars(tracker).update(saved.get(key, {}).get("attributes", {}))


def _trackers(trainer: Any) -> dict[str, Any]:
    callbacks = trainer.checkpoint_callbacks
    return {
        callback.state_key: callback for callback in callbacks if hasattr(callback, "best_k_models")
    }


def _moved(value: Any, old: str, new: str) -> Any:
    """Return `value` with every path under the folder `old` moved to the folder `new`."""
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    if isinstance(value, str) and f"{value}/".startswith(f"{old}/"):
        return new + value.removeprefix(old)
    return value
