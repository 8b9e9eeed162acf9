"""When the records can't be relied on: the emergency stop, and life after a lost database.

Both go by the clouds' tags and the store alone.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from burstlane.clouds.cloud import ANY_INSTALLATION, Machine
from burstlane.control.act.job_copies import JobCopy, read_copies
from burstlane.control.adapters import cloud_of
from burstlane.control.observe.reconciler import history_of
from burstlane.model import keys
from burstlane.model.api.rescue import FoundJob, FoundNode, RecoverView, ReleaseView
from burstlane.model.config.config import Config
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.events import (
    AttemptsFound,
    Event,
    SpendFound,
    Submission,
    Submitted,
    TasksRecovered,
)
from burstlane.model.fleet import Fleet
from burstlane.policy.scheduler.admission import admit
from burstlane.storage.manifests import ManifestLog
from burstlane.storage.store import Store


def delete_everything(config: Config, home: Path, installation: str) -> ReleaseView:
    """One pool or machine that fails does not save the others."""
    view = ReleaseView(released=[], errors={})
    for pool in _burst_pools(config):
        with _noted(view["errors"], pool):
            cloud = cloud_of(config, pool, home, installation)
            for machine in [it for it in cloud.machines() if it.ended_at is None]:
                with _noted(view["errors"], machine.node):
                    cloud.terminate(machine.id)
                    view["released"].append(machine.node)
    return view


@dataclass
class Recovery:
    """An installation is taken to be our lost self if its jobs are in our store, or it is named."""

    fleet: Fleet
    home: Path
    store: Store
    is_known: Callable[[str], bool]  # whether the database has a workload of that id
    record: Callable[[list[Event]], object]
    _errors: dict[str, str] = field(default_factory=dict)

    def run(self, *, dry_run: bool, named: Collection[str], gone_too: bool) -> RecoverView:
        copies, damaged = read_copies(self.store)
        self._errors = dict.fromkeys(damaged, "This copy of a job can't be read.")
        lost = {*named, *(it.installation for it in copies.values())} - {self.fleet.installation}
        copies = {name: it for name, it in copies.items() if not self.is_known(name)}
        machines = self._machines()
        ours = [(pool, it) for pool, it in machines if it.tags["installation"] in lost]
        # First, so that no old attempt runs on beside the new one.
        deleted = set() if dry_run else self._delete(ours)
        nodes = [
            FoundNode(
                id=it.node,
                pool=pool,
                installation=it.tags["installation"],
                team=it.tags.get("team"),
                job=it.tags.get("job"),
                checkpoint=it.tags.get("checkpoint"),
                state=_state(it, it.tags["installation"] in lost, it.id in deleted),
            )
            for pool, it in machines
            if it.ended_at is None or it.tags["installation"] in lost
        ]
        numbers = _numbers_used(self.store) if copies else {}
        jobs = self._jobs(copies, [it for _, it in ours], numbers, dry_run, gone_too)
        return RecoverView(nodes=nodes, jobs=jobs, errors=self._errors)

    def _machines(self) -> list[tuple[str, Machine]]:
        config, found = self.fleet.config, []
        for pool in _burst_pools(config):
            with _noted(self._errors, pool):
                listed = cloud_of(config, pool, self.home, ANY_INSTALLATION).machines()
                found += [(pool, it) for it in listed]
        return [it for it in found if it[1].tags["installation"] != self.fleet.installation]

    def _delete(self, machines: list[tuple[str, Machine]]) -> set[str]:
        """They can't be taken over: they prove themselves with a secret that was lost too."""
        deleted, by_owner = set(), defaultdict(list)
        for pool, machine in machines:
            by_owner[pool, machine.tags["installation"]].append(machine)
        for (pool, installation), its in by_owner.items():
            cloud = cloud_of(self.fleet.config, pool, self.home, installation)
            for it in its:
                with _noted(self._errors, it.node):
                    if it.ended_at is None:
                        cloud.terminate(it.id)
                        deleted.add(it.id)
                    about = (pool, it.id, it.tags.get("team", "unknown"), it.price, it.started_at)
                    self.record([SpendFound(it.ended_at or time.time(), *about)])
            with _noted(self._errors, pool):
                for leftover in cloud.leftovers():
                    cloud.remove(leftover)
        return deleted

    def _jobs(
        self,
        copies: dict[str, JobCopy],
        machines: list[Machine],
        numbers: dict[str, int],
        dry_run: bool,
        gone_too: bool,
    ) -> list[FoundJob]:
        views: dict[str, FoundJob] = {}
        for copy in sorted(copies.values(), key=lambda it: (it.job.submitted_at, len(it.earlier))):
            # The stages before it come back as records: what had finished does not run again.
            unseen = [it for it in copy.earlier if it.id not in views and not self.is_known(it.id)]
            traces = [_Trace.of(self.store, it, numbers) for it in (*unseen, copy.job)]
            its = [it for it in machines if any(trace.ran_on(it) for trace in traces)]
            before = [views[it.id] for it in copy.earlier if it.id in views]
            why: str | None
            if left := [it["name"] for it in before if it["state"] == "left"]:
                why = f"it comes after {left[0]}, which was left"
            elif not (its or gone_too or len(unseen) < len(copy.earlier)):
                why = "none of its nodes is listed any more; add --gone-too"
            elif not dry_run and any(it.node in self._errors for it in its):
                why = "one of its nodes could not be deleted"
            else:
                why = next(filter(None, (self._objection(it.job) for it in traces)), None)
            for it in traces[-1:] if why else traces:
                job = it.job
                views[job.id] = FoundJob(
                    id=job.id,
                    name=job.name,
                    team=job.team,
                    checkpoints=it.checkpoints,
                    state="left" if why else "recoverable" if dry_run else "resubmitted",
                    why=why,
                )
                if not (why or dry_run):
                    # Under its old id, which is where its checkpoints and logs are.
                    found = TasksRecovered(time.time(), job.id, it.history, it.numbers)
                    self.record([Submitted(found.at, job), found])
        return list(views.values())

    def _objection(self, job: Submission) -> str | None:
        if job.team not in self.fleet.config.team_names:
            return f"the config has no team {job.team!r}; add it"
        try:
            admit(self.fleet, job, 0)
        except InputError as error:
            return str(error)
        return None


@dataclass(frozen=True)
class _Trace:
    """What a workload has left in the store."""

    job: Submission
    history: tuple[AttemptsFound, ...]
    numbers: dict[str, int]  # of each task's last attempt
    checkpoints: dict[str, str]

    @classmethod
    def of(cls, store: Store, job: Submission, numbers: dict[str, int]) -> "_Trace":
        try:
            history = [
                it for it in history_of(store, job.id, time.time()) if isinstance(it, AttemptsFound)
            ]
        except (ValueError, KeyError, TypeError):  # A job can write to its own results.
            history = []
        used = {task: it for task, it in numbers.items() if task.startswith(f"{job.id}.")}
        if job.spec.kind != "job":
            used |= {it.task: max(it.attempts[-1].number, used.get(it.task, 0)) for it in history}
            return cls(job, tuple(history), used, {})
        tasks, checkpoints = {f"{job.id}.{index}" for index in range(job.spec.task_count)}, {}
        for task in sorted({f"{job.id}.0", *used, *(it.task for it in history)} & tasks):
            key = keys.checkpoints_key(task)
            used[task] = max(used.get(task, 0), ManifestLog(store, key).newest_attempt())
            if store.list(key):
                checkpoints[task] = f"{store.url}/{key}"
        return cls(job, tuple(history), used, checkpoints)

    def ran_on(self, machine: Machine) -> bool:
        nodes = (node for it in self.history for attempt in it.attempts for node in attempt.nodes)
        return machine.tags.get("job_id") == self.job.id or machine.node in nodes


def _numbers_used(store: Store) -> dict[str, int]:
    """A number that is used again would find its run on a cluster settled already."""
    found: dict[str, int] = {}
    for entry in store.list("runs"):
        if run := re.match(r"runs/(\w+\.\d+)\.(\d{1,9})\b", entry.key):
            found[run[1]] = max(found.get(run[1], 0), int(run[2]))
    return found


def _state(machine: Machine, ours: bool, deleted: bool) -> str:
    if not ours:
        return "not ours"
    return "deleted" if deleted else "running" if machine.ended_at is None else "ended"


def _burst_pools(config: Config) -> list[str]:
    return [name for name, pool in config.pools.items() if not pool.owned]


@contextmanager
def _noted(errors: dict[str, str], what: str) -> Iterator[None]:
    try:
        yield
    except (BurstlaneError, OSError) as error:
        errors[what] = str(error)
