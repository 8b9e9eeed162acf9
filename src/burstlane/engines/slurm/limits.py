"""This module works out how many waiting jobs Slurm's limits would let start.

Slurm names a limit as a job's reason only once it has been reached. While home is full, four jobs
under `MaxJobs=1` all wait for resources, although more nodes would start only one of them.
"""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from burstlane.engines.slurm.accounts import Accounts, Amounts, Association, amounts
from burstlane.engines.slurm.commands import SlurmCommands
from burstlane.engines.slurm.jobs import SlurmJob
from burstlane.engines.slurm.nodes import Partition

# An array's throttle takes a command of its own, so it is read again only after this long.
_THROTTLE_FRESH_S = 30
_MAX_THROTTLES_READ = 20


class JobLimit(NamedTuple):
    """This is one limit. The jobs that share its key count against it together."""

    key: Hashable
    most: Amounts
    words: str


class Headroom:
    """This hands out what the limits have left, to the jobs that had it before and then in turn."""

    def __init__(self, commands: SlurmCommands) -> None:
        self._commands = commands
        self._throttles: dict[str, tuple[float, int | None]] = {}
        self._admitted: set[str] = set()

    def blocked(
        self,
        waiting: Iterable[SlurmJob],
        running: Iterable[SlurmJob],
        accounts: Accounts,
        partitions: Mapping[str, Partition],
    ) -> dict[str, str]:
        """Return the waiting jobs that would pass a limit, each with the words for that limit."""
        waiting = list(waiting)
        self._read_throttles(dict.fromkeys(job.array for job in waiting if job.array))
        by_owner: dict[tuple[str, ...], list[JobLimit]] = {}

        def limits_on(job: SlurmJob) -> list[JobLimit]:
            owner = (job.user, job.account, job.qos, job.partition)
            if (found := by_owner.get(owner)) is None:
                home = job.origin.partitions.partition(",")[0]
                found = by_owner[owner] = list(_limits_of(accounts, job, home, partitions))
            return [*found, *self._throttle_on(job.array)] if job.array else found

        limited = [(job, found) for job in waiting if (found := limits_on(job)) or job.licenses]
        used: defaultdict[Hashable, Counter[str]] = defaultdict(Counter)
        for job in running if limited else ():
            for limit in limits_on(job):
                used[limit.key].update(_amounts_of(job))
        licenses = self._free_licenses() if any(job.licenses for job, _ in limited) else {}
        blocked, admitted = {}, set()
        for job, limits in sorted(limited, key=lambda pair: self._turn(pair[0])):
            needs = _amounts_of(job) | _licenses_of(job)
            limits = [*limits, *(licenses[name] for name in needs if name in licenses)]
            if passed := next((limit for limit in limits if _passes(limit, used, needs)), None):
                blocked[job.id] = passed.words
                continue
            admitted.add(job.id)
            for limit in limits:
                used[limit.key].update(needs)
        self._admitted = admitted
        return blocked

    def _turn(self, job: SlurmJob) -> tuple[bool, int, int, str]:
        # Nodes may be booting for a job that was admitted, so no other takes its turn.
        priority = int(job.priority) if job.priority.isdecimal() else 0
        return job.id not in self._admitted, -priority, len(job.id), job.id

    def _throttle_on(self, array: str) -> list[JobLimit]:
        if array not in self._throttles:
            return [JobLimit(array, {"jobs": 0}, "its array's throttle has yet to be read")]
        most = self._throttles[array][1]
        words = f"its array may run only {most} at a time"
        return [JobLimit(array, {"jobs": most}, words)] if most else []

    def _read_throttles(self, arrays: Mapping[str, None]) -> None:
        """Read the throttles that are unknown or stale, a few at each look."""
        now, known = time.monotonic(), self._throttles
        known = self._throttles = {name: known[name] for name in arrays if name in known}
        stale = [name for name, (at, _) in known.items() if now - at > _THROTTLE_FRESH_S]
        for array in [*(name for name in arrays if name not in known), *stale][
            :_MAX_THROTTLES_READ
        ]:
            words = ("scontrol", "--oneliner", "show", "job", array)
            shown = self._commands.run(*words, unless=["Invalid job id"])
            # The throttle comes before the job's name, which may hold anything.
            found = re.search(
                r"^JobId=\d+ ArrayJobId=\d+ \S+ ArrayTaskThrottle=(\d+)", shown, re.MULTILINE
            )
            known[array] = now, int(found[1]) if found else None

    def _free_licenses(self) -> dict[str, JobLimit]:
        shown = self._commands.run("scontrol", "--oneliner", "show", "licenses")
        return {
            key: JobLimit(key, {key: int(free)}, f"too few {name} licences are free")
            for name, free in re.findall(r"LicenseName=(\S+).*?Free=(\d+)", shown)
            if (key := f"license/{name}")
        }


def _limits_of(
    accounts: Accounts, job: SlurmJob, partition: str, partitions: Mapping[str, Partition]
) -> Iterator[JobLimit]:
    """Yield the limits of the job's QoS, its home partition's QoS, its user and its accounts."""
    if not accounts.enforces_limits:
        return
    qos_counts_jobs = False
    for name in {job.qos, partitions[partition].qos if partition in partitions else ""}:
        if qos := accounts.qos_limits.get(name):
            qos_counts_jobs |= "jobs" in qos.per_user
            for whose, most in zip(("", f"@{job.user}", job.account), qos, strict=True):
                if most:
                    yield JobLimit(
                        ("qos", name, whose), most, f"it would pass a limit of QoS {name}"
                    )
    own = Association(job.account, job.user, partition)
    own = own if own in accounts.group_limits else Association(job.account, job.user)
    if own in accounts.max_jobs and not qos_counts_jobs:
        most_jobs = accounts.max_jobs[own]
        words = f"Slurm lets {job.user} run only {most_jobs} at a time in account {job.account}"
        yield JobLimit((own, "jobs"), {"jobs": most_jobs}, words)
    for association in (own, *map(Association, accounts.lineage(job.account))):
        if group := accounts.group_limits.get(association):
            words = f"it would pass a limit of account {association.account}"
            yield JobLimit(association, group, words)


def _passes(limit: JobLimit, used: Mapping[Hashable, Counter[str]], needs: Amounts) -> bool:
    taken = used[limit.key]
    return any(
        taken[name] + needs[name] > most for name, most in limit.most.items() if name in needs
    )


def _amounts_of(job: SlurmJob) -> dict[str, int]:
    return amounts("1", job.tres)


def _licenses_of(job: SlurmJob) -> dict[str, int]:
    asked = re.findall(r"([^,;|:*]+)(?:[:*](\d{1,9}))?", job.licenses)
    return {f"license/{name}": int(count or 1) for name, count in asked}
