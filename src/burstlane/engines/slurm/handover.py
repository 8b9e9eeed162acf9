"""This module lets ordinary jobs onto the nodes that were rented for them, and onto no others.

Such a job is never held or moved. The burst partition is added to its own, so Slurm may still start
it at home, and it loses nothing if we stop. But Slurm could then give it any node of that
partition. So rented nodes rest drained, and while one job waits there, only its nodes are open.
"""

import time
from collections.abc import Callable, Collection

from burstlane.engines.engine import Run
from burstlane.engines.slurm import adoption
from burstlane.engines.slurm.commands import SlurmCommands
from burstlane.engines.slurm.gate import Gate
from burstlane.engines.slurm.jobs import Mark, SlurmJob, find_job, list_jobs
from burstlane.engines.slurm.listing import SlurmListing
from burstlane.engines.slurm.needs import what_it_waits_for
from burstlane.engines.slurm.nodes import RESTING, list_nodes

# A job keeps the others waiting for this long, which outlasts one of Slurm's full passes.
_TURN_S = 75


class Handovers:
    """This holds the runs that wait for their turn. Whose turn it is can be read from Slurm."""

    def __init__(
        self,
        commands: SlurmCommands,
        gate: Gate,
        partition: str,
        keep_defaults: Callable[[SlurmJob], None],
    ) -> None:
        self._keep_defaults = keep_defaults
        self._commands, self._gate, self._partition = commands, gate, partition
        self.runs: dict[str, Run] = {}
        self._open_since: dict[str, float] = {}  # by job
        self._unwanted: set[str] = set()

    def keep_only(self, wanted: Collection[str]) -> None:
        """Forget the runs that were not wanted at the last call either."""
        unwanted = self.runs.keys() - set(wanted)
        for key in unwanted & self._unwanted:
            del self.runs[key]
        self._unwanted = unwanted

    def is_due(self, listing: SlurmListing) -> bool:
        """Return whether a job waits for rented nodes, or one of ours is open."""
        is_open = any(node.up for node in listing.rented_nodes.values())
        return bool(self.runs or is_open or listing.waiting_in(self._partition))

    def advance(self, listing: SlurmListing) -> None:
        """Give the next job its turn if the last has had its own, and open only what is needed."""
        with self._gate.lock:
            jobs = list_jobs(self._commands, f"--partition={self._partition}")
            waiting = [job for job in jobs if job.waiting and job.mark]
            now, since = time.monotonic(), self._open_since
            widened = [job for job in waiting if job.admin.plain]
            if widened and self.runs.keys() - {_key(job) for job in widened}:
                widened = [job for job in widened if not self._end_overdue_turn(job, now)]
            pinned = [job for job in waiting if not job.admin.plain and not job.held]
            # Jobs that name their nodes can't stray, so they all take one turn together.
            have_turn = widened or [job for job in pinned if now - since.get(job.id, now) < _TURN_S]
            kept = {job.id: since[job.id] for job in pinned if job.id in since}
            self._open_since = kept | {job.id: since.get(job.id, now) for job in have_turn}
            if widened:
                nodes = set.intersection(*(set(_nodes_of(job)) for job in widened))
            elif have_turn or not (first := self._next(listing)):
                self._open_only({name for job in pinned for name in job.named_nodes}, listing)
                return
            else:
                nodes = set(first.nodes)
            self._open_only(nodes if widened else (), listing)
            entered = {_key(job) for job in widened}
            for run in list(self.runs.values()):
                if set(run.nodes) == nodes and run.key not in entered:
                    self._widen(run, listing)
            self._open_only(nodes, listing)

    def _next(self, listing: SlurmListing) -> Run | None:
        """Return the first run whose job still waits and whose nodes are ready."""
        for run in list(self.runs.values()):
            job = listing.by_id.get(run.adopted or "")
            nodes = [listing.rented_nodes.get(name) for name in run.nodes]
            if job is None or not job.waiting or (job.requeued and _key(job) == run.key):
                del self.runs[run.key]
            elif not what_it_waits_for(job) and all(
                node and not listing.obstacle(node) for node in nodes
            ):
                return run
        return None

    def _widen(self, run: Run, listing: SlurmListing) -> None:
        job = find_job(self._commands, run.adopted or "")
        if job is None or not job.waiting or (job.requeued and _key(job) == run.key):
            del self.runs[run.key]
        elif not what_it_waits_for(job):
            mark = Mark(listing.scope.installation, listing.scope.pool, run.key)
            self._keep_defaults(job)
            with self._gate.opened():
                adoption.widen(self._commands, job, mark, self._partition, run.nodes)

    def _end_overdue_turn(self, job: SlurmJob, now: float) -> bool:
        """Send a job that Slurm has not started to the back of the line, and say if it was."""
        key = _key(job)
        if now - self._open_since.get(job.id, now) < _TURN_S or key not in self.runs:
            return False
        adoption.narrow(self._commands, job, self._partition, forget=False)
        self.runs[key] = self.runs.pop(key)
        return True

    def _open_only(self, wanted: Collection[str], listing: SlurmListing) -> None:
        """Drain every other node of the burst partition, and then open these."""
        nodes = [
            node for node in list_nodes(self._commands).values() if self._partition in node.features
        ]
        to_close = [node.name for node in nodes if not node.drained and node.name not in wanted]
        to_open = [
            node.name
            for node in nodes
            if node.resting and node.name in wanted and not listing.obstacle(node)
        ]
        for names, *change in (
            (to_close, "State=DRAIN", f"Reason={RESTING}"),
            (to_open, "State=UNDRAIN"),
        ):
            if names:
                self._commands.run("scontrol", "update", f"NodeName={','.join(names)}", *change)


def _key(job: SlurmJob) -> str:
    return job.mark.key if job.mark else ""


def _nodes_of(job: SlurmJob) -> tuple[str, ...]:
    """Return the nodes that a widened job may take. One that was requeued has had its run."""
    return () if job.requeued else job.admin.nodes
