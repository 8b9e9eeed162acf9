"""This module keeps other people's jobs off the rented nodes.

Their partition rests in Slurm's DRAIN state, in which it runs what is queued in it and accepts
nothing more, not even from root. RootOnly would not do: Slurm checks it again when it schedules,
against the job's owner, so our own jobs would never start.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from burstlane.engines.slurm.commands import SlurmCommands
from burstlane.engines.slurm.jobs import SlurmJob, change_job, list_jobs
from burstlane.engines.slurm.listing import SlurmListing, SlurmScope

# Pools on one cluster may share the partition.
_LOCKS: dict[tuple[str | None, str], threading.RLock] = {}

_FIRST_TIER = 65533

log = logging.getLogger(__name__)


class Gate:
    """The gate opens the burst partition for one submission at a time."""

    def __init__(self, commands: SlurmCommands, scope: SlurmScope) -> None:
        self._commands, self._installation = commands, scope.installation
        self._partition = scope.settings.burst_partition
        self.lock = _LOCKS.setdefault((scope.settings.conf, self._partition), threading.RLock())

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Let jobs enter. None starts until those that are not ours have been stopped."""
        with self.lock:
            # Slurm's quick passes look only at the head of the queue, which goes by this tier.
            self._set("DOWN", f"PriorityTier={_FIRST_TIER}")
            try:
                yield
            finally:
                self._shut()

    def guard(self, listing: SlurmListing) -> None:
        """Shut the gate if a crash, or a slurm.conf with another state, has left it open."""
        partition = listing.partitions.get(self._partition)
        inside = (job for job in listing.jobs if self._partition in job.partition)
        if partition and (partition.state != "DRAIN" or any(map(self._intrudes, inside))):
            with self.lock:
                self._shut()

    def _shut(self) -> None:
        """Stop new jobs from entering, hold or cancel those that are not ours, and let ours run."""
        self._set("INACTIVE")
        for job in list_jobs(self._commands, f"--partition={self._partition}"):
            if not self._intrudes(job):
                continue
            log.warning("Job %s of %s is not ours, and may not use rented nodes.", job.id, job.user)
            if job.waiting:
                change_job(self._commands, "hold", job.id)
            else:
                self._commands.run("scancel", job.id)
        self._set("DRAIN")

    def _intrudes(self, job: SlurmJob) -> bool:
        if self._partition not in job.partitions or job.ended or job.state == "COMPLETING":
            return False
        mark, barred = job.mark, job.held and job.reason == "JobHeldAdmin"
        return not barred and not (mark and mark.installation == self._installation)

    def _set(self, state: str, *more: str) -> None:
        self._commands.run(
            "scontrol", "update", f"PartitionName={self._partition}", f"State={state}", *more
        )
