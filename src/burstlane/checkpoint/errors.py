"""This module has the checkpoint library's exceptions, and the logger that it warns through."""

import logging
import signal

from burstlane.model.errors import BurstlaneError

# With logging left unconfigured, warnings reach standard error.
logger = logging.getLogger("burstlane.checkpoint")


class CheckpointError(BurstlaneError):
    """A save or a restore failed. What was committed before is unharmed."""


class DamagedCheckpointError(CheckpointError):
    """Stored data is missing, or does not match its checksum."""


class Interrupted(SystemExit):
    """The job was told to stop, and what it saved is durable. Uncaught, it exits with 143."""

    def __init__(self, step: int | None) -> None:
        super().__init__(128 + signal.SIGTERM)
        self.step = step
