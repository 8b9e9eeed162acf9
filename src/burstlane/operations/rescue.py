"""This module is for when the records can't be relied on: an emergency stop, and recovery.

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
    """Delete every live machine of the installation. A failure is noted, and the rest go on."""
    view = ReleaseView(released=[], errors={})
    for pool in _burst_pools(config):
        with _noted(view["errors"], pool):
            cloud = cloud_of(config, pool, home, installation)
            for machine in [listed for listed in cloud.machines() if listed.ended_at is None]:
                with _noted(view["errors"], machine.node):
                    cloud.terminate(machine.id)
                    view["released"].append(machine.node)
    return view


@dataclass
class Recovery:
    """A recovery deletes the machines of a lost database, and submits its jobs again.

    An installation is taken to be our lost self if its jobs are in our store, or it is named.
    """

    fleet: Fleet
    home: Path
    store: Store
    is_known: Callable[[str], bool]  # whether the database has a workload of that id
    record: Callable[[list[Event]], object]
    _errors: dict[str, str] = field(default_factory=dict)

    def run(self, *, dry_run: bool, named: Collection[str], gone_too: bool) -> RecoverView:
        """Recover, or with `dry_run` only look, and return what was found.

        With `gone_too`, jobs are submitted again even if no cloud lists their nodes any more.
        """
        copies, damaged = read_copies(self.store)
        self._errors = dict.fromkeys(damaged, "This copy of a job can't be read.")
        lost = {*named, *(copy.installation for copy in copies.values())} - {
            self.fleet.installation
        }
        copies = {name: copy for name, copy in copies.items() if not self.is_known(name)}
        machines = self._machines()
        ours = [
            (pool, machine) for pool, machine in machines if machine.tags["installation"] in lost
        ]
        # The machines go first, so that no old attempt runs on beside the new one.
        deleted = set() if dry_run else self._delete(ours)
        nodes = [
            FoundNode(
                id=machine.node,
                pool=pool,
                installation=machine.tags["installation"],
                team=machine.tags.get("team"),
                job=machine.tags.get("job"),
                checkpoint=machine.tags.get("checkpoint"),
                state=_state(machine, machine.tags["installation"] in lost, machine.id in deleted),
            )
            for pool, machine in machines
            if machine.ended_at is None or machine.tags["installation"] in lost
        ]
        numbers = _numbers_used(self.store) if copies else {}
        jobs = self._jobs(copies, [machine for _, machine in ours], numbers, dry_run, gone_too)
        return RecoverView(nodes=nodes, jobs=jobs, errors=self._errors)

    def _machines(self) -> list[tuple[str, Machine]]:
        """Return every other installation's machines in our pools, each with its pool."""
        config, found = self.fleet.config, []
        for pool in _burst_pools(config):
            with _noted(self._errors, pool):
                listed = cloud_of(config, pool, self.home, ANY_INSTALLATION).machines()
                found += [(pool, machine) for machine in listed]
        return [pair for pair in found if pair[1].tags["installation"] != self.fleet.installation]

    def _delete(self, machines: list[tuple[str, Machine]]) -> set[str]:
        """Delete these machines, book their cost, and return the ids of those that were running.

        They can't be taken over, since they prove themselves with a secret that was lost too.
        """
        deleted, by_owner = set(), defaultdict(list)
        for pool, machine in machines:
            by_owner[pool, machine.tags["installation"]].append(machine)
        for (pool, installation), owned in by_owner.items():
            cloud = cloud_of(self.fleet.config, pool, self.home, installation)
            for machine in owned:
                with _noted(self._errors, machine.node):
                    if machine.ended_at is None:
                        cloud.terminate(machine.id)
                        deleted.add(machine.id)
                    about = (
                        pool,
                        machine.id,
                        machine.tags.get("team", "unknown"),
                        machine.price,
                        machine.started_at,
                    )
                    self.record([SpendFound(machine.ended_at or time.time(), *about)])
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
        """Submit each copied job again if that is safe, and return what became of each."""
        views: dict[str, FoundJob] = {}
        for copy in sorted(
            copies.values(), key=lambda copy: (copy.job.submitted_at, len(copy.earlier))
        ):
            # The stages before it come back as records: what had finished does not run again.
            unseen = [
                stage
                for stage in copy.earlier
                if stage.id not in views and not self.is_known(stage.id)
            ]
            traces = [_Trace.of(self.store, stage, numbers) for stage in (*unseen, copy.job)]
            its_machines = [
                machine for machine in machines if any(trace.ran_on(machine) for trace in traces)
            ]
            before = [views[stage.id] for stage in copy.earlier if stage.id in views]
            why: str | None
            if left := [view["name"] for view in before if view["state"] == "left"]:
                why = f"it comes after {left[0]}, which was left"
            elif not (its_machines or gone_too or len(unseen) < len(copy.earlier)):
                why = "none of its nodes is listed any more; add --gone-too"
            elif not dry_run and any(machine.node in self._errors for machine in its_machines):
                why = "one of its nodes could not be deleted"
            else:
                why = next(filter(None, (self._objection(trace.job) for trace in traces)), None)
            for trace in traces[-1:] if why else traces:
                job = trace.job
                views[job.id] = FoundJob(
                    id=job.id,
                    name=job.name,
                    team=job.team,
                    checkpoints=trace.checkpoints,
                    state="left" if why else "recoverable" if dry_run else "resubmitted",
                    why=why,
                )
                if not (why or dry_run):
                    # It keeps its old id, which is where its checkpoints and logs are.
                    found = TasksRecovered(time.time(), job.id, trace.history, trace.numbers)
                    self.record([Submitted(found.at, job), found])
        return list(views.values())

    def _objection(self, job: Submission) -> str | None:
        """Return why the present config would refuse the job, or None if it would not."""
        if job.team not in self.fleet.config.team_names:
            return f"the config has no team {job.team!r}; add it"
        try:
            admit(self.fleet, job, 0)
        except InputError as error:
            return str(error)
        return None


@dataclass(frozen=True)
class _Trace:
    """A trace is what a workload has left in the store."""

    job: Submission
    history: tuple[AttemptsFound, ...]
    numbers: dict[str, int]  # of each task's last attempt
    checkpoints: dict[str, str]

    @classmethod
    def of(cls, store: Store, job: Submission, numbers: dict[str, int]) -> "_Trace":
        """Read a job's results, its checkpoints and the attempt numbers that it has used."""
        try:
            history = [
                event
                for event in history_of(store, job.id, time.time())
                if isinstance(event, AttemptsFound)
            ]
        except (ValueError, KeyError, TypeError):  # A job can write to its own results.
            history = []
        used = {task: number for task, number in numbers.items() if task.startswith(f"{job.id}.")}
        if job.spec.kind != "job":
            used |= {
                found.task: max(found.attempts[-1].number, used.get(found.task, 0))
                for found in history
            }
            return cls(job, tuple(history), used, {})
        tasks, checkpoints = {f"{job.id}.{index}" for index in range(job.spec.task_count)}, {}
        for task in sorted({f"{job.id}.0", *used, *(found.task for found in history)} & tasks):
            key = keys.checkpoints_key(task)
            used[task] = max(used.get(task, 0), ManifestLog(store, key).newest_attempt())
            if store.list(key):
                checkpoints[task] = f"{store.url}/{key}"
        return cls(job, tuple(history), used, checkpoints)

    def ran_on(self, machine: Machine) -> bool:
        nodes = (
            node for found in self.history for attempt in found.attempts for node in attempt.nodes
        )
        return machine.tags.get("job_id") == self.job.id or machine.node in nodes


def _numbers_used(store: Store) -> dict[str, int]:
    """Return the highest attempt number of each task that has a run in the store.

    A number that is used again would find its run on a cluster settled already.
    """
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
    """Note an error under the name `what`, instead of raising it."""
    try:
        yield
    except (BurstlaneError, OSError) as error:
        errors[what] = str(error)
