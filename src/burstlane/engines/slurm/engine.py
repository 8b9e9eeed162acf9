"""This module implements the engine Protocol for Slurm."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from burstlane.engines.engine import WIND_DOWN_S, Order, OrderRefusedError, Run
from burstlane.engines.slurm import adoption
from burstlane.engines.slurm.commands import SILENCE, SlurmCommands, SlurmError
from burstlane.engines.slurm.defaults import keep_defaults
from burstlane.engines.slurm.gate import Gate
from burstlane.engines.slurm.handover import Handovers
from burstlane.engines.slurm.history import uses_between
from burstlane.engines.slurm.jobs import (
    Ending,
    JobLister,
    Mark,
    SlurmJob,
    find_job,
    list_jobs,
    past_endings,
)
from burstlane.engines.slurm.joining.joiner import Joiner
from burstlane.engines.slurm.listing import SlurmListing, SlurmScope
from burstlane.engines.slurm.native import NativeReader
from burstlane.engines.slurm.nodes import list_nodes, list_partitions
from burstlane.engines.slurm.notes import outdated_notes, write_notes
from burstlane.engines.slurm.rights import check_rights
from burstlane.engines.slurm.scripts import STOP_SIGNAL
from burstlane.engines.slurm.submission import submit, unix_user
from burstlane.model.api.doctor import CheckView
from burstlane.model.config.config import Config
from burstlane.model.config.slurm import SlurmPool, share_a_cluster
from burstlane.model.fleet import Offer
from burstlane.model.native import NativeEnding, NativeUse
from burstlane.model.survey import Survey
from burstlane.model.wire.nodes import StopReason

# A slow controller is kept answering us for at most this share of the time.
_MAX_BUSY_SHARE = 0.25
# The notes on a long queue take up at most this share.
_MAX_TELLING_SHARE = 0.1
_IDS_PER_COMMAND = 1000

log = logging.getLogger(__name__)


class SlurmEngine:
    """This engine keeps all that matters in Slurm, and its memory only saves calls.

    `Engine` describes its methods.
    """

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        own = config.pool_as(pool, SlurmPool)
        self._settings = own.slurm
        cluster = [
            other.slurm
            for other in config.pools_of(SlurmPool).values()
            if share_a_cluster(own, other)
        ]
        self._scope = SlurmScope(
            installation,
            pool,
            self._settings,
            tuple(config.team_names),
            frozenset(filter(config.enforces, config.team_names)),
            frozenset(name for settings in cluster for name in settings.partitions),
            own.gpu_memory,
        )
        self._commands = SlurmCommands(self._settings)
        self._gate = Gate(self._commands, self._scope)
        self._lister = JobLister(self._commands)
        self._natives = NativeReader(self._commands, self._scope)
        self._handovers = Handovers(
            self._commands, self._gate, self._settings.burst_partition, self._keep_defaults
        )
        # Where plain jobs may burst, the handovers alone open rented nodes.
        self._takes_turns = any(settings.burst for settings in cluster)
        self._bursts = any(
            not other.owned and config.engine_pool(name) == pool
            for name, other in config.pools.items()
        )
        self._joiner = Joiner(self._commands, self._scope, config, rests=self._takes_turns)
        self._enforces = config.enforces_any
        self._last: SlurmListing | None = None
        self._fresh_until = self._tell_after = 0.0
        self._has_told = False  # Whether notes were written since the last listing.
        self._submitted: dict[str, str] = {}  # job ids by key, since the last listing
        self._kill_at: dict[str, float] = {}  # by key
        self._owners: dict[str, str] = {}  # Unix users by key
        self._strays: set[str] = set()
        # These jobs have hints in their comments, and have been seen to wait with no hold.
        self._waited_freely: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    def survey(self, runs: Collection[Run]) -> Survey:
        listing = self._listing() if time.monotonic() < self._fresh_until else self._list_again()
        adopted = (run.adopted for run in runs if run.adopted)
        forgotten = [name for name in adopted if name not in listing.by_id]
        past = past_endings(self._commands, forgotten) if forgotten else {}
        self._explain_obstacles(listing)
        jobs, uses = self._natives.read(listing)
        return replace(listing.survey(runs, past, self._handovers.runs), jobs=jobs, uses=uses)

    def start(self, order: Order) -> None:
        run = order.run
        if not run.held:
            self._handovers.runs.setdefault(run.key, run)  # The next `tidy` gives it its turn.
            return None
        if run.adopted:
            return self._release(run, run.adopted)
        self._listing()
        self._owners[run.key] = unix_user(order.user, self._settings).pw_name
        if self._id_of(run) is None:
            with self._changing(), self._gate_to(run.nodes):
                self._submitted[run.key] = submit(self._commands, self._listing(), order)
        return None

    def withdraw(self, run: Run) -> bool:
        self._handovers.runs.pop(run.key, None)
        job = self._job_of(run)
        if job is None or not job.waiting:
            return job is None or (job.ended and not job.node_list)
        with self._changing():
            if not run.held:
                self._put_back(job, forget=not job.requeued)
                return self._job_of(run) is None
            # Slurm has no "cancel unless started". A held job can't start, so hold it, then check.
            adoption.hold(self._commands, job)
            job = find_job(self._commands, job.id) or job
            if not job.waiting:
                with suppress(SlurmError):  # The hold does a running job no harm.
                    adoption.release(self._commands, job)
                return False
            if run.adopted:
                adoption.put_back(self._commands, job, forget=not job.requeued)
            else:
                self._cancel([job.id])
        return not job.requeued

    def stop(self, run: Run, reason: StopReason, grace_s: float) -> None:
        self._handovers.runs.pop(run.key, None)
        # An adopted job that is cancelled goes even if it was never released.
        whole = run.adopted if reason == "cancelled" else None
        job = find_job(self._commands, whole) if whole else self._job_of(run)
        if job is None or job.ended or job.state == "COMPLETING":
            return
        with self._changing():
            if run.adopted and reason != "cancelled":
                self._take_back(job, reason)
            elif run.adopted or job.state != "RUNNING":
                self._cancel([job.id])
            else:
                kill_at = time.monotonic() + grace_s + WIND_DOWN_S
                self._kill_at[run.key] = min(kill_at, self._kill_at.get(run.key, kill_at))
                self._ask_to_stop([job])

    def join(self, node: str, offer: Offer) -> str:
        return self._joiner.script(node, offer)

    def check_join(self, offer: Offer) -> list[CheckView]:
        return self._joiner.check(offer)

    def examine(self) -> list[CheckView]:
        needed = check_rights(self._commands, self._scope.pool, self._settings)
        return [*needed] if self._enforces else []

    def remove(self, node: str) -> None:
        if node not in self._listing().rented_nodes:
            return
        with self._changing():
            # DOWN ends its jobs at once, as a node's failure. Slurm would wait minutes to notice.
            self._update_node(node, "State=DOWN", "Reason=returned by burstlane")
            # One that has to wait stays in the survey, and is removed again. Before 22.05.9,
            # deleting a node that the backfill scheduler has plans for crashes the controller.
            now = list_nodes(self._commands).get(node)
            if now and "PLANNED" not in now.states and self._free_jobs_from(node):
                self._commands.run("scontrol", "delete", f"NodeName={node}", unless=["busy"])

    def tidy(self, runs: Collection[Run]) -> None:
        listing, wanted, now = self._listing(), {run.key for run in runs}, time.monotonic()
        live = {key: job for key, (job, *_) in listing.ours.items() if not job.ended}
        self._kill_at = {key: at for key, at in self._kill_at.items() if key in live}
        strays = {job.id for key, job in live.items() if key not in wanted}
        for first, *twins in listing.ours.values():
            strays |= {twin.id for twin in twins if not twin.ended and twin.user == first.user}
        to_cancel, self._strays = strays & self._strays, strays
        to_cancel |= {live[key].id for key, at in self._kill_at.items() if at <= now}
        for job in live.values():
            if job.mark and job.mark.origin:
                self._tidy_adopted(job, stray=job.id in to_cancel)
                to_cancel.discard(job.id)
        self._cancel(sorted(to_cancel))
        # A supervisor that was still starting has missed the signal.
        self._ask_to_stop([live[key] for key in self._kill_at if live[key].state == "RUNNING"])
        if self._bursts or listing.rented_nodes:
            self._gate.guard(listing)
        self._handovers.keep_only(wanted)
        if self._handovers.runs or (self._takes_turns and self._handovers.is_due(listing)):
            with self._changing():
                self._handovers.advance(listing)

    def tell(self, notes: Mapping[str, str]) -> None:
        # Notes can wait for the next listing that is due, which spares a slow controller.
        if (began := time.monotonic()) < self._tell_after or self._has_told:
            return
        if changed := outdated_notes(self._listing(), notes):
            with self._gate.lock:
                write_notes(self._commands, changed, self._waited_freely)
            self._has_told = True
        self._tell_after = began + (time.monotonic() - began) / _MAX_TELLING_SHARE

    def endings(self, jobs: Collection[str]) -> Mapping[str, NativeEnding]:
        listed = self._listing().by_id
        found = {
            name: listed[name].ending for name in jobs if name in listed and listed[name].ended
        }
        forgotten = [name for name in jobs if name not in listed]
        for first in range(0, len(forgotten), _IDS_PER_COMMAND):
            found |= past_endings(self._commands, forgotten[first : first + _IDS_PER_COMMAND])
        return {name: _native_ending(ending) for name, ending in found.items()}

    def history(self, since: float, until: float) -> Sequence[NativeUse] | None:
        accounts = self._natives.accounts()
        if accounts is None:
            raise SlurmError("Slurm's accounts can't be read. Check that slurmdbd is running.")
        if not accounts.counts_gpus:
            return None
        period = (since, until)
        return list(uses_between(self._commands, self._listing(), period, self._natives.team_of))

    def cancel_jobs(self, jobs: Collection[str]) -> None:
        names = sorted(jobs)
        with self._changing():
            for first in range(0, len(names), _IDS_PER_COMMAND):
                self._cancel(names[first : first + _IDS_PER_COMMAND])

    def hand_back(self, job: str) -> None:
        found = find_job(self._commands, job)
        if found and found.waiting and found.is_marked:
            with self._changing():
                adoption.hand_back(self._commands, found)

    def release_held(self) -> Sequence[str]:
        listing, released, burst = self._list_again(), [], self._settings.burst_partition
        for job in listing.jobs:
            at_home = listing.home_partitions.intersection(job.origin.partitions.split(","))
            if not job.waiting or not at_home:
                continue
            if job.admin.plain and job.mark:
                with self._changing():
                    adoption.narrow(self._commands, job, burst, forget=True)
            elif job.is_marked and (job.held_for_us or job.partition != job.origin.partitions):
                with self._changing():
                    adoption.hand_back(self._commands, job)
                released.append(job.id)
        return released

    def close(self) -> None:
        """It keeps no connection."""

    def _listing(self) -> SlurmListing:
        """Return the last listing, or make one if there is none."""
        return self._last or self._list_again()

    def _list_again(self) -> SlurmListing:
        """List the cluster's partitions, nodes and jobs afresh."""
        self._last, began, commands = None, time.monotonic(), self._commands
        nodes = list_nodes(commands)
        jobs = self._with_owners_holds(self._own_marks_only(self._lister.list()))
        # Partitions come last, so that no job is sized by defaults that are older than it is.
        listing = SlurmListing(self._scope, list_partitions(commands), nodes, jobs)
        self._fresh_until = began + max(
            self._settings.poll, (time.monotonic() - began) / _MAX_BUSY_SHARE
        )
        self._last, self._submitted, self._has_told = listing, {}, False
        return listing

    def _with_owners_holds(self, jobs: list[SlurmJob]) -> list[SlurmJob]:
        """Return the jobs, with any that was held only after it had queued shown as plain.

        Such a job looks just like a marked one, until a note on it says otherwise.
        """
        hinted = [
            job
            for job in jobs
            if job.comment and job.waiting and not (job.admin.plain or job.mark or job.keys is None)
        ]
        before = self._waited_freely
        self._waited_freely = {job.id for job in hinted if not job.held or job.id in before}
        plain = {
            job.id: replace(job, admin_comment=str(job.admin._replace(plain=True)))
            for job in hinted
            if job.held and job.id in before
        }
        return [plain.get(job.id, job) for job in jobs] if plain else jobs

    def _own_marks_only(self, jobs: list[SlurmJob]) -> list[SlurmJob]:
        """Return the jobs, with a run's mark removed from any that are another user's.

        Anybody can copy a comment.
        """
        keys = {
            job.id: key
            for job in jobs
            if (job.comment or job.admin_comment) and (key := self._scope.key_of(job))
        }
        users: dict[str, set[str]] = {}
        for job in jobs if keys else ():
            if job.id in keys:
                users.setdefault(keys[job.id], set()).add(job.user)
        sole = {key: min(names) for key, names in users.items() if len(names) == 1}
        owners = self._owners = sole | {
            key: owner for key, owner in self._owners.items() if key in users
        }
        return [
            replace(job, comment="")
            if job.id in keys and owners.get(keys[job.id], job.user) != job.user
            else job
            for job in jobs
        ]

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Wrap a change to the cluster, after which the last listing is out of date.

        After a failure the listing is dropped altogether, since nobody knows what has changed.
        """
        try:
            yield
        except SlurmError:
            self._last = None
            raise
        finally:
            self._fresh_until = 0

    def _id_of(self, run: Run) -> str | None:
        known = self._listing().ours.get(run.key)
        return known[0].id if known else self._submitted.get(run.key)

    def _job_of(self, run: Run) -> SlurmJob | None:
        """Return the run's job as Slurm has it now, or None if it has none."""
        name = run.adopted or self._id_of(run)
        job = find_job(self._commands, name) if name else None
        return job if job and self._scope.key_of(job) == run.key else None

    @contextmanager
    def _gate_to(self, nodes: Sequence[str]) -> Iterator[None]:
        """Open the burst partition and these rented nodes while a job is sent to them."""
        listing = self._listing()
        if not listing.rented_nodes.keys() >= set(nodes):
            listing = self._list_again()
        for name in nodes:
            node = listing.rented_nodes.get(name)
            if problem := listing.obstacle(node) if node else "it has not joined.":
                raise SlurmError(f"Node {name} can't take work: {problem}")
        with self._gate.opened() if nodes else nullcontext():
            for name in () if self._takes_turns else nodes:
                if listing.rented_nodes[name].resting:
                    self._update_node(name, "State=UNDRAIN")
            yield

    def _release(self, run: Run, name: str) -> None:
        """Mark an adopted job as this run and let it start. Repeating it does nothing."""
        job = find_job(self._commands, name)
        if job and self._scope.key_of(job) == run.key and (job.requeued or not job.held_for_us):
            return
        if job is None or job.ended:
            how = f"ended as {job.state}" if job else "gone"
            raise OrderRefusedError(f"Slurm's job {name} has {how}, and can't be run again.")
        if job.user == "root":
            raise OrderRefusedError(
                "burstlane runs nothing as root. Submit it as an ordinary user."
            )
        if not job.waiting:
            raise SlurmError(f"Job {name} has yet to leave its nodes.")
        if job.held and not job.held_for_us:
            raise SlurmError(f"Job {name} is on a hold that is not burstlane's to lift.")
        mark = Mark(self._scope.installation, self._scope.pool, run.key)
        with self._changing(), self._gate.lock:
            if run.nodes:
                self._keep_defaults(job)
            with self._gate_to(run.nodes):
                adoption.aim(self._commands, job, mark, self._settings.burst_partition, run.nodes)
            # An administrator may have held it meanwhile.
            if (job := find_job(self._commands, name)) and job.held_for_us:
                adoption.release(self._commands, job)

    def _keep_defaults(self, job: SlurmJob) -> None:
        """Make sure that the job gets the same CPUs and memory on a rented node as at home."""
        listing = self._listing()
        at_home, when_rented = (
            self._natives.defaults_in(partition, listing)
            for partition in (listing.home_of(job), self._settings.burst_partition)
        )
        keep_defaults(self._commands, job, at_home, when_rented)

    def _free_jobs_from(self, node: str) -> bool:
        """Put back the adopted jobs that name a node, and return whether none still does.

        From 23.02 on, Slurm refuses every change to a job that names a node which has been deleted.
        """
        jobs = list_jobs(self._commands, f"--partition={self._settings.burst_partition}")
        naming = [
            job for job in jobs if job.admin.mark and not job.ended and node in job.named_nodes
        ]
        for job in naming:
            if job.waiting:
                adoption.put_back(self._commands, job, forget=False)
        return all(job.waiting for job in naming)

    def _take_back(self, job: SlurmJob, reason: StopReason) -> None:
        """Send an adopted job back to waiting: held if it is marked, and at home if it is plain."""
        if job.waiting:
            self._put_back(job, forget=not job.requeued)
            job = find_job(self._commands, job.id) or job  # Slurm may have been quicker.
        if job.waiting or job.ended or job.runs_where_it_queued:
            return
        adoption.claim_next_hold(self._commands, job)
        try:
            self._commands.run("scontrol", "requeue" if job.admin.plain else "requeuehold", job.id)
        except SlurmError as error:
            if "disabled" not in str(error):
                raise
            # Its owner said --no-requeue. It is left to finish, unless it may not go on here.
            if reason != "moved":
                self._cancel([job.id])

    def _put_back(self, job: SlurmJob, *, forget: bool) -> None:
        if job.admin.plain:
            adoption.narrow(self._commands, job, self._settings.burst_partition, forget=forget)
        else:
            adoption.put_back(self._commands, job, forget=forget)

    def _tidy_adopted(self, job: SlurmJob, *, stray: bool) -> None:
        """Put back an adopted job that is stray or that Slurm has requeued.

        One that runs is left to finish, since it is its owner's work.
        """
        if not job.waiting:
            return
        if job.admin.plain:
            is_back = self._settings.burst_partition not in job.partitions
        else:
            is_back = adoption.is_back(job)
            # Under another's hold it keeps our mark, which is what says that the hold is not ours.
            stray = stray and not (is_back and not job.held_for_us)
        if stray or (job.requeued and not is_back):
            with self._changing():
                now = find_job(self._commands, job.id)
                if now and now.waiting and now.mark == job.mark:
                    self._put_back(now, forget=stray)

    def _ask_to_stop(self, jobs: Sequence[SlurmJob]) -> None:
        """Send the stop signal to the jobs' supervisors.

        A gang's supervisors are a step. One alone is in the batch step, which takes `--full`.
        """
        signal = f"--signal={STOP_SIGNAL}"
        self._cancel([job.id for job in jobs if job.size > 1], signal)
        self._cancel([job.id for job in jobs if job.size == 1], signal, "--full")

    def _cancel(self, jobs: Sequence[str], *options: str) -> None:
        if jobs:
            # Of a job that has just ended, scancel may say nothing, and fail all the same.
            over = ("Invalid job id", "already completing", SILENCE)
            self._commands.run("scancel", *options, *jobs, unless=over)

    def _update_node(self, node: str, *changes: str) -> None:
        already = ("Invalid node name", "Invalid node state")
        self._commands.run("scontrol", "update", f"NodeName={node}", *changes, unless=already)

    def _explain_obstacles(self, listing: SlurmListing) -> None:
        """Log, once for each cause, why a rented node can't take work."""
        found = {
            (name, problem)
            for name, node in listing.rented_nodes.items()
            if "DOWN" not in node.states and (problem := listing.obstacle(node))
        }
        for name, problem in found - self._warned:
            log.warning("Rented node %s can't take work: %s", name, problem)
        self._warned = found


def _native_ending(ending: Ending) -> NativeEnding:
    seconds = ending.end - ending.start if ending.start and ending.end else 0
    if ending.state == "COMPLETED":
        return NativeEnding("succeeded", 0, seconds)
    if ending.state == "CANCELLED":
        return NativeEnding("cancelled")
    return NativeEnding("failed", ending.code or 1, seconds)
