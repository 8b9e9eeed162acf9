"""This library saves and restores a training job's state, with or without a server.

    with Checkpointer() as checkpoints:
        found = checkpoints.restore(into=state)
        for step in range(found.step if found else 0, steps):
            train_one_step()
            checkpoints.maybe_save(step + 1, state)

The callbacks are in `burstlane.checkpoint.lightning` and `burstlane.checkpoint.transformers`.
The modules that define public names lie at the top of the package, and keep their paths because a
user's pickle may hold them. The folders are internal.
"""

from burstlane.checkpoint.checkpointer import Checkpointer
from burstlane.checkpoint.data import ResumableBatches, ResumableLoader
from burstlane.checkpoint.errors import CheckpointError, DamagedCheckpointError, Interrupted
from burstlane.checkpoint.items import FinishedItems
from burstlane.checkpoint.restoring import Restored
from burstlane.checkpoint.signals import shield_worker
from burstlane.checkpoint.writer import Saved
from burstlane.storage.manifests import SupersededError

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "DamagedCheckpointError",
    "FinishedItems",
    "Interrupted",
    "Restored",
    "ResumableBatches",
    "ResumableLoader",
    "Saved",
    "SupersededError",
    "shield_worker",
]
