"""This module chooses which native jobs become workloads, and says why the others do not."""

import secrets
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from burstlane.control.observe.native_packing import packed
from burstlane.control.observe.native_records import KnownJobs
from burstlane.control.observe.native_submissions import as_submission, request_of
from burstlane.model import events
from burstlane.model.errors import InputError
from burstlane.model.events import Event, Submission
from burstlane.model.fleet import Fleet
from burstlane.model.limits import MAX_TASKS
from burstlane.model.native import NativeTasksSeen, TaskStanding
from burstlane.model.survey import NativeJob
from burstlane.model.workload.spec import plain_name
from burstlane.policy.eligibility.pools import eligibility_for
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.scheduler.admission import admit
from burstlane.policy.transitions.native_jobs import name_key

# A long queue is taken a part at a time. These many of one user's like jobs may wait as workloads
# at once, and these many of a team's.
MAX_WAITING_ALIKE, MAX_WAITING_PER_TEAM = 100, 1000
_MAX_PER_LOOK = 100


class Adopter:
    """The adopter takes on marked jobs, and ordinary ones for which nodes could be rented."""

    def __init__(self, pool: str) -> None:
        self._pool = pool
        self._basis: object = None
        # For each job as it was last seen, this has its request, and for each request, why no such
        # job is adopted, or None if it may be.
        self._requests: dict[str, tuple[NativeJob, str]] = {}
        self._problems: dict[str, str | None] = {}
        # This says what the owner of each job that was not adopted should be told.
        self.notes: dict[str, str] = {}

    def request_of(self, job: NativeJob) -> str:
        known = self._requests.get(job.id)
        if known is None or known[0] is not job:
            known = self._requests[job.id] = job, request_of(job)
        return known[1]

    def adopt(
        self, jobs: Sequence[NativeJob], fleet: Fleet, known: KnownJobs, now: float
    ) -> Iterator[Event]:
        """Yield the events that adopt jobs or refuse their marks."""
        self._forget_the_past(jobs, fleet)
        self.notes, chosen = {}, dict[Hashable, NativeJob]()
        waiting, refused = self._waiting_workloads(jobs, known), set[str]()
        for job in jobs:
            is_marked = job.state == "held" and job.keys is not None and job.judged
            if (
                not (is_marked or self._is_plain(job, fleet))
                or known.adoptions.get(job.id) is not None
            ):
                continue
            request = self.request_of(job)
            if words := self._problem(job, request, fleet, known, marked=is_marked):
                self.notes[job.id] = words
                is_first = (job.group or job.id) not in refused
                refused.add(job.group or job.id)
                if is_marked and is_first and job.id not in known.adoptions:
                    reason = words.removeprefix("It stays held: ")[:2000]
                    yield events.AdoptionRefused(now, self._pool, job.id, reason)
            elif len(chosen) < _MAX_PER_LOOK and (job.group or job.id, request) not in chosen:
                is_crowded = waiting[job.user, request] >= MAX_WAITING_ALIKE
                if is_marked or not (is_crowded or waiting[job.team] >= MAX_WAITING_PER_TEAM):
                    waiting.update([(job.user, request), job.team])
                    chosen[job.group or job.id, request] = job
        for tasks in self._with_their_arrays(list(chosen.values()), jobs, known):
            yield from self._adopt(tasks, fleet, now)

    def _is_plain(self, job: NativeJob, fleet: Fleet) -> bool:
        """Return whether it is an ordinary job that is opted in, and that Slurm has judged."""
        terms = job.terms
        if terms is None or terms.held or terms.tier is None or job.state != "queued":
            return False
        return job.judged and fleet.config.enforces(job.team)

    def _problem(
        self, job: NativeJob, request: str, fleet: Fleet, known: KnownJobs, *, marked: bool
    ) -> str | None:
        """Return the words for why the job is not adopted, or None if it may be."""
        if not marked:
            name = known.kept_home and name_key(self._pool, job.user, plain_name(job.name))
            if words := job.stays_home or (name and known.kept_home.get(name)):
                return staying_home(words)
        key = f"{request} {job.refusal} {job.packings}"
        if key not in self._problems:
            try:
                submission = self.submission([job], fleet, "")
                if marked:
                    admit(fleet, submission)
                self._problems[key] = None if marked else _why_never_rented(fleet, submission)
            except InputError as error:
                start = "It stays held" if marked else "It stays at home: its comment is wrong"
                self._problems[key] = f"{start}: {error}"
        return self._problems[key]

    def _waiting_workloads(self, jobs: Sequence[NativeJob], known: KnownJobs) -> Counter[Hashable]:
        """Count the workloads that could burst, for each team and for each user's like jobs."""
        first = {
            task.workload: (job, task.request)
            for job in (jobs if known.tasks else ())
            if (task := known.tasks.get(job.id)) and job.state == "queued" and not task.stays_home
        }
        keys = (key for job, request in first.values() for key in ((job.user, request), job.team))
        return Counter(keys)

    def _with_their_arrays(
        self, chosen: list[NativeJob], jobs: Sequence[NativeJob], known: KnownJobs
    ) -> Iterator[list[NativeJob]]:
        """Yield each chosen job together with the other tasks of its array that are like it."""
        groups = {job.group for job in chosen} - {None}
        tasks = defaultdict(list)
        for job in jobs if groups else ():
            if job.group in groups and known.adoptions.get(job.id) is None:
                tasks[job.group].append(job)
        for first in chosen:
            request = self.request_of(first)
            alike = [
                job
                for job in tasks[first.group]
                if job is not first and (job.state == "running" or self.request_of(job) == request)
            ]
            tasks[first.group] = [job for job in tasks[first.group] if job.state != "running"]
            yield [first, *alike[: MAX_TASKS - 1]]

    def _adopt(self, tasks: list[NativeJob], fleet: Fleet, now: float) -> Iterator[Event]:
        job = self.submission(tasks, fleet, secrets.token_hex(6))
        is_held = job.native is None or job.native.terms.held
        yield events.Adopted(now, replace(job, warnings=admit(fleet, job)) if is_held else job)
        if job.native:
            standings = (
                TaskStanding(f"{job.id}.{index}", task.stays_home, runs_at_home(task))
                for index, task in enumerate(tasks)
                if task.judged
            )
            yield NativeTasksSeen(now, tuple(standings))

    def submission(self, tasks: list[NativeJob], fleet: Fleet, identity: str) -> Submission:
        """Return one job, or like tasks of an array, as a submission in its best packing."""
        first = packed(self._pool, tasks[0], fleet)
        return as_submission(self._pool, [first, *tasks[1:]], fleet.config, identity)

    def _forget_the_past(self, jobs: Sequence[NativeJob], fleet: Fleet) -> None:
        """Drop what was worked out for jobs that have gone, or under another config or fleet."""
        shapes = Counter(node.shape for node in fleet.owned.get(self._pool, ()))
        basis = (id(fleet.config), fleet.offers, shapes)
        if basis != self._basis or len(self._problems) > 2 * len(jobs):
            self._basis, self._problems = basis, {}
        if len(self._requests) > 2 * len(jobs):
            self._requests = {}


def runs_at_home(job: NativeJob) -> bool:
    """Return whether the cluster has started the job by itself, and not as a run of ours."""
    return job.state == "running" and job.run is None


def staying_home(words: str) -> str:
    return f"Nothing is rented for it, because {words}."


def _why_never_rented(fleet: Fleet, job: Submission) -> str | None:
    """Return why an ordinary job could not burst however long it waited, or None if it could."""
    assert job.native
    if job.native.leases_limit and job.native.time_limit_s is None:
        return staying_home("it has no time limit to lease nodes for; give it a --time")
    eligibility = eligibility_for(fleet, scheduling_class_of(job))
    if eligibility.fits:
        return None
    refusals = (option for option in eligibility.refusals if option.market == "on-demand")
    causes = "; ".join(f"in {option.pool}, {option.detail}" for option in refusals)
    return f"Nothing is rented for it: {causes or 'there is no on-demand offer'}."
