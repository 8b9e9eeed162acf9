"""This module works out what a job takes on from the one that it retries or resumes from."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from burstlane.control.stores.store_access import pools_used
from burstlane.db import expiries, queries
from burstlane.model.config.config import Config
from burstlane.model.config.retention import Part
from burstlane.model.errors import InputError, NotFoundError
from burstlane.model.events import Submission
from burstlane.model.limits import MAX_PAGE
from burstlane.model.workload.continuation import Continuation
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.model.yaml.documents import KeyProblem
from burstlane.policy.eligibility.residency import tiers_of
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.state.records import Workload

_KEY = ("resume_from",)


@dataclass(frozen=True)
class Inheritance:
    """These are the files that a job takes over, with the tiers and datasets that bind them."""

    continuation: Continuation = Continuation()  # noqa: RUF009  It is frozen.
    tiers: frozenset[str] = frozenset()
    datasets: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Retry:
    """This is a request to run an earlier job again."""

    earlier: Workload
    only_failed: bool = False
    fresh: bool = False
    # Unless its folder was sent again, it runs the earlier job's code.
    resent: bool = False


def require_retriable(retry: Retry) -> None:
    """Raise InputError unless the workload is a job of ours that has stopped, or is stopping."""
    earlier, job = retry.earlier, retry.earlier.job
    if job.spec.kind != "job":
        raise InputError(f"{job.name} is a {job.spec.kind}, which has no retry. Submit it again.")
    if job.adopted or job.probe:
        raise InputError(f"{job.name} was not submitted to burstlane by a user. Start it anew.")
    if earlier.ended_at is None and not earlier.cancelling:
        raise InputError(
            f"{job.name} is still {earlier.state}. Wait for it to end, or cancel it first."
        )
    if retry.only_failed and earlier.ended_at is None:
        raise InputError(
            f"{job.name} is still stopping, so it is not known which tasks fail. "
            f"Run `burstlane wait {job.id}` first."
        )
    if retry.only_failed and earlier.state == "succeeded":
        raise InputError(f"No task of {job.name} failed. To run them all again, drop --failed.")


@dataclass(frozen=True)
class Inheritor:
    """This class finds the earlier jobs that a submission names, and what it takes from them."""

    reading: Callable[[], AbstractContextManager[Connection]]
    config: Config
    now: float
    # The caller may see these teams' jobs. None stands for all.
    teams: Collection[str] | None
    retry: Retry | None = None

    def stage_before(self, name: str, team: str) -> Workload:
        """Return the job that a name in `after` means. Raises NotFoundError."""
        with self.reading() as connection:
            # What a retry keeps was made from the inputs that the earlier job had.
            if self.retry and (self.retry.only_failed or not self.retry.fresh):
                job = self.retry.earlier.job
                ids = dict(zip(dict.fromkeys(job.spec.after), job.after, strict=True))
                name = ids.get(name, name)
            found = queries.find_workload(connection, name, team, self.teams)
            if self.retry and found.state in ("failed", "cancelled"):  # It may have been retried.
                name, team = found.job.name, found.job.team
                found = queries.find_workload(connection, name, team, self.teams)
        if problem := self._why_gone(found.job.id, "outputs"):
            raise NotFoundError(problem)
        return found

    def inheritance(
        self, spec: WorkloadSpec, team: str, same_file: Mapping[str, Submission]
    ) -> Inheritance:
        """Return what a job takes over. Raises KeyProblem or InputError if it can't.

        `same_file` has the stages before it in its own file, by name.
        """
        if self.retry:
            return self._of_retry(self.retry, spec, team)
        if spec.resume_from is None:
            return Inheritance()
        if stage := same_file.get(spec.resume_from):
            return self._of_resuming(Workload(stage, 0), spec)
        return self._of_resuming(self._named(spec.resume_from, team), spec)

    def _named(self, name: str, team: str) -> Workload:
        try:
            with self.reading() as connection:
                return queries.find_workload(connection, name, team, self.teams)
        except NotFoundError as error:
            raise KeyProblem(_KEY, str(error)) from None

    def _of_resuming(self, earlier: Workload, spec: WorkloadSpec) -> Inheritance:
        """Return what a job takes from the one in its `resume_from`."""
        job = earlier.job
        if job.spec.kind != "job" or not _may_have_checkpoints(earlier):
            problem = f"{job.name} does not checkpoint. To read its outputs, name it in `after`."
            raise KeyProblem(_KEY, problem)
        if difference := _layout_difference(job.spec, spec, may_fork=True):
            problem = f"{job.name} has another `{difference}`, so its checkpoints would not fit."
            raise KeyProblem(_KEY, f"{problem} Use the same.")
        source = _checkpoint_holder(earlier)
        if problem_text := self._why_gone(source, "checkpoints"):
            raise KeyProblem(_KEY, problem_text)
        inherited = self._bound_by(earlier, Continuation(source, resume_from=job.id))
        if earlier.ended_at is None and not {job.name, job.id} & set(spec.after):
            waits = f"It starts once {job.name} has ended, from the last checkpoints of that job."
            return replace(inherited, warnings=(waits,))
        return inherited

    def _of_retry(self, retry: Retry, spec: WorkloadSpec, team: str) -> Inheritance:
        """Return what a retry takes: checkpoints, and any finished tasks that it keeps."""
        earlier, job = retry.earlier, retry.earlier.job
        takes_checkpoints = not retry.fresh and _may_have_checkpoints(earlier)
        if takes_checkpoints or retry.only_failed:
            self._require_same_layout(retry, spec)
        # The name may since have come to mean another job, such as this very one.
        unchanged = spec.resume_from in (None, job.spec.resume_from)
        base_id = job.continues.resume_from if unchanged else None
        base = Inheritance(Continuation(resume_from=base_id))
        if takes_checkpoints:
            source = _checkpoint_holder(earlier)
            if problem := self._why_gone(source, "checkpoints"):
                raise InputError(f"{problem} To start from the beginning, add --fresh.")
            first_job = job.continues.first_job or job.id
            self._require_no_live_retry(job, first_job)
            base = Inheritance(Continuation(source, resume_from=base_id, first_job=first_job))
        elif name := base_id or spec.resume_from:
            base = self._of_resuming(self._named(name, team), spec)
        kept = self._kept_attempts(earlier) if retry.only_failed else ()
        continuation = replace(base.continuation, retry_of=job.id, kept_attempts=kept)
        if retry.resent and not (takes_checkpoints or kept or job.environment):
            return replace(base, continuation=continuation)
        inherited = self._bound_by(earlier, continuation)
        return replace(
            inherited,
            tiers=inherited.tiers | base.tiers,
            datasets=inherited.datasets | base.datasets,
            warnings=base.warnings,
        )

    def _require_same_layout(self, retry: Retry, spec: WorkloadSpec) -> None:
        difference = _layout_difference(retry.earlier.job.spec, spec, may_fork=False)
        if difference and not (retry.fresh and difference == "checkpoint_dir"):
            raise KeyProblem(
                (difference,),
                f"this has changed since {retry.earlier.job.name} ran, so what it left would not "
                "fit. Put it back, or run all of it from the beginning with --fresh alone.",
            )

    def _require_no_live_retry(self, earlier: Submission, first_job: str) -> None:
        """Raise InputError if another retry of the job is live. Both would want the same paths."""
        with self.reading() as connection:
            live = queries.list_workloads(
                connection, False, MAX_PAGE, None, [earlier.team], search=earlier.name
            )
        for job in (workload.job for workload in live):
            if job.continues.first_job == first_job and job.id != earlier.id:
                raise InputError(
                    f"{earlier.name} is being retried already, as {job.id}. Cancel that, or submit "
                    f"a job with `--resume-from {earlier.id}` to run beside it."
                )

    def _kept_attempts(self, earlier: Workload) -> tuple[str, ...]:
        """Return the successful attempts that `retry --failed` keeps."""
        job = earlier.job
        with self.reading() as connection:
            attempts = queries.attempts_of(connection, [job.id])[job.id]
        succeeded = [attempt.id for attempt in attempts if attempt.outcome == "succeeded"]
        kept = (*job.continues.kept_attempts, *succeeded)
        # Those that it kept in turn are held for as long as its own outputs are.
        if kept and (problem := self._why_gone(job.id, "outputs")):
            raise InputError(f"{problem} To run every task again, drop --failed.")
        return kept

    def _why_gone(self, workload_id: str, part: Part) -> str | None:
        with self.reading() as connection:
            if not queries.workload_states(connection, [workload_id]):
                return None  # It is a stage of the same file.
            workload = queries.find_workload(connection, workload_id)
            return expiries.why_gone(connection, workload, part, self.config.retention, self.now)

    def _bound_by(self, earlier: Workload, continuation: Continuation) -> Inheritance:
        """Add what binds the earlier job's files, and the pools where they may lie."""
        job, config = earlier.job, self.config
        read = job.spec.datasets or ()
        if earlier.ended_at is None:
            pools = [name for name, pool in config.pools.items() if pool.store]
        else:
            with self.reading() as connection:
                pools = pools_used(connection, config, job)
                tasks = queries.tasks_of(connection, job.id)
            if job.spec.accept_views:  # Files that were made from a view alone may still travel.
                read = tuple({name for task in tasks for name in task.datasets_seen})
        return Inheritance(
            replace(continuation, pools=tuple(sorted({*continuation.pools, *pools}))),
            frozenset(tiers_of(config, scheduling_class_of(job), read)),
            frozenset((*read, *job.inherited_datasets)),
        )


def _may_have_checkpoints(workload: Workload) -> bool:
    return workload.job.spec.checkpoint != "none" or workload.checkpoint_size is not None


def _checkpoint_holder(workload: Workload) -> str:
    """Return the job itself or, if it ended before it had its copy, the one that it waited for."""
    job = workload.job
    stopped = workload.ended_at is not None or workload.cancelling
    source = job.continues.checkpoints_of if stopped and workload.awaits_checkpoints else None
    return source or job.id


def _layout_difference(earlier: WorkloadSpec, later: WorkloadSpec, *, may_fork: bool) -> str | None:
    """Return a key that gives the later job's tasks or folder another meaning, if there is one.

    With `may_fork`, each trial of a new sweep may start from a job that had no sweep.
    """
    if earlier.shards != later.shards:
        return "shards"
    same_trials = list(earlier.sweep.items()) == list(later.sweep.items())
    if (not same_trials or earlier.trials != later.trials) and (earlier.has_trials or not may_fork):
        return "trials" if same_trials else "sweep"
    return "checkpoint_dir" if earlier.checkpoint_dir != later.checkpoint_dir else None
