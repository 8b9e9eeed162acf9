"""This module reads the jobs that people submit with `sbatch`: whose they are, and their terms."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from burstlane.engines.slurm.accounts import Accounts, read_accounts
from burstlane.engines.slurm.commands import SlurmCommands, SlurmError
from burstlane.engines.slurm.defaults import Defaults, held_on_each_node
from burstlane.engines.slurm.jobs import OPT_OUT, SlurmJob
from burstlane.engines.slurm.labels import GpuNames
from burstlane.engines.slurm.limits import Headroom
from burstlane.engines.slurm.listing import SlurmListing, SlurmScope
from burstlane.engines.slurm.needs import StaysHomeError, rented_needs, what_it_waits_for
from burstlane.model.gpus import Gpus, named_gpus
from burstlane.model.native import BurstTerms, NativeUse, RentedNeeds
from burstlane.model.survey import NativeJob

# The accounts are read again after this long, and for a new job after the shorter time.
_ACCOUNTS_FRESH_S, _ACCOUNTS_NEW_S = 60, 1
# Reading them takes at most this share of the time.
_MAX_BUSY_SHARE = 0.05
# Slurm gets this long to start a new job, or to give a reason, before home's GPUs are counted.
_REASON_S = 2


class _Cluster(NamedTuple):
    """This is all that a job's reading depends on, beside its own line."""

    accounts: Accounts | None
    names: GpuNames
    gpus_by_partition: dict[str, set[Gpus]]
    defaults_by_partition: dict[str, Defaults]


class _Reading:
    """This is what was made of one line of squeue. It is kept for as long as the line stands."""

    __slots__ = ("job", "limited", "may_burst", "native", "use")

    def __init__(self, job: SlurmJob, native: NativeJob | None, use: NativeUse | None) -> None:
        self.job, self.native, self.use = job, native, use
        self.may_burst = bool(native and native.terms and job.waiting and not native.stays_home)
        # This is the job as it was last reported while a limit stood in its way.
        self.limited: NativeJob | None = None


class NativeReader:
    """The reader turns each listing into native jobs and their use, working only on what is new."""

    def __init__(self, commands: SlurmCommands, scope: SlurmScope) -> None:
        self._commands, self._scope = commands, scope
        self._headroom = Headroom(commands)
        self._accounts: Accounts | None = None
        self._asked_at = self._took_s = -float(_ACCOUNTS_FRESH_S)
        self._cluster: _Cluster | None = None
        self._readings: dict[str, _Reading] = {}
        self._members: dict[str, set[str]] = {}
        self._teams: dict[tuple[str, str], str | None] = {}
        self._needs: dict[tuple[object, ...], RentedNeeds | str] = {}

    def read(self, listing: SlurmListing) -> tuple[tuple[NativeJob, ...], tuple[NativeUse, ...]]:
        """Return the pool's unfinished native jobs, and the use of all that squeue lists."""
        before = self._readings
        news = any(job.id not in before and not job.mark for job in listing.jobs)
        accounts = self.accounts(news=news)
        watched = listing.watched_partitions & listing.partitions.keys()
        defaults = {name: self.defaults_in(name, listing) for name in watched}
        cluster = _Cluster(accounts, listing.gpu_names, listing.gpus_by_partition, defaults)
        if cluster != self._cluster:
            self._cluster, before, self._members, self._teams = cluster, {}, {}, {}
        self._needs, readings = {}, {}
        for job in listing.jobs:
            reading = before.get(job.id)
            if reading is None or reading.job is not job:
                reading = _Reading(job, self._native(job, listing), self._use(job, listing))
            readings[job.id] = reading
        self._readings = readings
        uses = tuple(reading.use for reading in readings.values() if reading.use)
        return tuple(self._within_limits(listing)), uses

    def accounts(self, *, news: bool = False) -> Accounts | None:
        """Return the accounts as they were last read, or None if slurmdbd has never answered."""
        began = time.monotonic()
        fresh_s = _ACCOUNTS_NEW_S if news or self._accounts is None else _ACCOUNTS_FRESH_S
        if began - self._asked_at >= max(fresh_s, self._took_s / _MAX_BUSY_SHARE):
            with suppress(SlurmError):  # Slurm runs jobs without its database, and so do we.
                found = read_accounts(self._commands)
                self._accounts = self._accounts if found == self._accounts else found
            self._asked_at, self._took_s = began, time.monotonic() - began
        return self._accounts

    def defaults_in(self, partition: str, listing: SlurmListing) -> Defaults:
        """Return a partition's defaults, with the cluster's for any that it lacks."""
        sources = (self._accounts, listing.partitions.get(partition))
        settings = ",".join(source.job_defaults for source in sources if source)
        return Defaults.parse(settings, listing.owned_node_sizes)

    def team_of(self, account: str, user: str) -> str | None:
        """Return the team of a job's account, or else the first that lists its user."""
        if (account, user) not in self._teams:
            settings, accounts = self._scope.settings, self._accounts or Accounts()
            by_account = accounts.team_of(account, settings, self._scope.teams) if account else None
            self._teams[account, user] = by_account or settings.team_listing(user)
        return self._teams[account, user]

    def _members_of(self, team: str) -> set[str]:
        if team not in self._members:
            accounts, scope = self._accounts or Accounts(), self._scope
            self._members[team] = accounts.users_of(team, scope.settings, scope.teams)
        return self._members[team]

    def _within_limits(self, listing: SlurmListing) -> Iterator[NativeJob]:
        """Yield the native jobs, each with what Slurm's limits and its silence mean for it now."""
        readings, now = self._readings.values(), time.time()
        waiting = [reading.job for reading in readings if reading.may_burst]
        running = (job for job in listing.jobs if not job.waiting and not job.ended)
        accounts = self._accounts or Accounts()
        blocked = self._headroom.blocked(waiting, running, accounts, listing.partitions)
        for reading in readings:
            if (native := reading.native) is None:
                continue
            if blocked and (words := blocked.get(native.id)):
                if not reading.limited or reading.limited.stays_home != words:
                    reading.limited = replace(native, stays_home=words, judged=True)
                yield reading.limited
                continue
            is_unexplained = not native.judged and reading.may_burst
            if is_unexplained and now - native.submitted_at > _REASON_S:
                # In a long queue Slurm may not reach the job for a minute.
                free = max(map(listing.most_free_gpus.__getitem__, reading.job.partitions))
                if free < native.gpus.number:
                    native = reading.native = replace(native, judged=True)
            yield native

    def _native(self, job: SlurmJob, listing: SlurmListing) -> NativeJob | None:
        """Return the job as a survey has it, or None if it is no concern of this pool's."""
        mark, scope = job.mark, self._scope
        if job.ended or (mark and not (mark.origin and mark.installation == scope.installation)):
            return None
        # A job that lists the partitions of several pools belongs to that of the first.
        if listing.home_of(job) not in listing.home_partitions:
            return None
        homes = job.origin.partitions.split(",")
        each, keys = held_on_each_node(job, self._defaults(homes)), job.keys
        team, refusal = self._team_for(job, homes)
        native = NativeJob(
            id=job.id,
            name=job.name,
            state=_state(job),
            submitted_at=job.waits_since,
            user=job.user,
            team=team or job.account or None,
            nodes=job.size,
            gpus=self._gpus_at_home(job, each.gpus, listing),
            millicpus=each.millicpus,
            memory=each.memory,
            time_limit_s=job.time_limit_s,
            keys=None if keys is None or OPT_OUT in keys else keys,
            group=job.array or None,
            run=None if not mark or job.runs_where_it_queued else mark.key,
            refusal=refusal if job.is_marked and OPT_OUT not in (keys or ()) else None,
        )
        if self._accounts is None:  # Its team and its limits can't be known.
            return replace(native, refusal=None, judged=False, keys=None)
        return self._with_terms(native, job, homes) if team and not refusal else native

    def _defaults(self, homes: list[str]) -> Defaults:
        """Return the defaults of the first of these partitions that is a pool's."""
        assert self._cluster
        defaults = self._cluster.defaults_by_partition
        return next(defaults[name] for name in homes if name in defaults)

    def _with_terms(self, native: NativeJob, job: SlurmJob, homes: list[str]) -> NativeJob:
        """Add the terms on which the job may burst, if it is marked, opted in, or observed."""
        team, scope, marked = native.team or "", self._scope, job.is_marked
        rules = (rule for rule in scope.settings.burst if rule.matches(team, homes, job.qos))
        rule, observed = next(rules, None), team not in scope.enforced
        if OPT_OUT in (job.keys or ()) or not (rule or marked or observed):
            return native
        needs = self._needs_of(job, homes, marked=marked)
        stays_home = what_it_waits_for(job) if job.waiting else None
        if isinstance(needs, str):
            stays_home, needs = stays_home or needs, RentedNeeds()
        elif observed and not rule:  # Nobody has said yet what rented nodes would mount.
            needs = needs._replace(paths=())
        terms = BurstTerms(needs, marked, rule.tier if rule else None, job.requeue != "0")
        judged = job.reason != "None" or not job.waiting or stays_home is not None
        if marked and job.waiting and job.dependency:
            # Once released, it would take up its team's quota while the job that it needs waits.
            judged = job.mark is not None
        is_foreign_hold = job.held and not job.held_for_us
        return replace(
            native,
            state="queued" if is_foreign_hold else native.state,
            terms=terms,
            stays_home=stays_home,
            judged=judged,
        )

    def _needs_of(self, job: SlurmJob, homes: list[str], *, marked: bool) -> RentedNeeds | str:
        """Return what the job needs of a rented node, or why none would do."""
        assert self._cluster
        request = (job.request, marked, *homes)
        if request not in self._needs:
            by_partition = self._cluster.gpus_by_partition
            gpus = {kind for name in homes for kind in by_partition.get(name, ())}
            try:
                defaults, names = self._defaults(homes), self._cluster.names
                self._needs[request] = rented_needs(job, defaults, names, gpus, marked=marked)
            except StaysHomeError as error:
                self._needs[request] = str(error)
        return self._needs[request]

    def _team_for(self, job: SlurmJob, homes: list[str]) -> tuple[str | None, str | None]:
        """Return the job's team, or else why it has none. Nobody can name another's team."""
        if team := self.team_of(job.account, job.user):
            accounts = self._accounts
            if accounts and accounts.members and not accounts.checks_members:
                members = self._members_of(team)
                if members and job.user not in members:
                    return None, _not_in_team(job.user, team)
            return team, None
        teams, named = self._scope.teams, (job.keys or {}).get("team")
        if len(teams) == 1 and named in (None, teams[0]) and not self._members_of(teams[0]):
            # The only team, if it has no members of its own, is everybody's.
            rules = self._scope.settings.burst
            if job.is_marked or any(rule.matches(teams[0], homes, job.qos) for rule in rules):
                return teams[0], None
        if named in teams and job.user in self._members_of(named):
            return named, None
        if named:
            return None, _not_in_team(job.user, named)
        whose = f"account {job.account}" if job.account else f"user {job.user}"
        return None, f"{whose} belongs to no team. An operator can add it in `slurm.teams`."

    def _gpus_at_home(self, job: SlurmJob, number: int, listing: SlurmListing) -> Gpus:
        """Return the job's GPUs. The type is left out unless some node is counted as having it."""
        if (name := job.gpu_type) and number:
            kind = named_gpus(self._scope.settings.gpu_types.get(name, name), number)
            kinds = (own for found in listing.gpus_by_partition.values() for own in found)
            if any(own.model == kind.model for own in kinds):
                return kind
        return Gpus(number)

    def _use(self, job: SlurmJob, listing: SlurmListing) -> NativeUse | None:
        """Return what a job has held of the pool's nodes, unless an attempt is charged for it."""
        if job.waiting or not job.start_time.isdecimal() or (job.ended and not job.node_list):
            return None
        if job.partitions[0] not in listing.home_partitions or self._scope.is_attempt(job):
            return None
        each, is_over = job.each_node, job.ended or job.state == "COMPLETING"
        return NativeUse(
            job.id,
            self.team_of(job.account, job.user) or job.account or None,
            job.user,
            each.gpus * job.size * listing.share_held(job.gpu_type, job.node_list),
            each.millicpus * job.size,
            float(job.start_time),
            float(job.end_time) if is_over and job.end_time.isdecimal() else None,
        )


def _not_in_team(user: str, team: str) -> str:
    return (
        f"{user} is not in team {team[:60]!r}. An operator can add them to one of its accounts, "
        "or to its `users` in `slurm.teams`."
    )


def _state(job: SlurmJob) -> Literal["held", "queued", "running"]:
    if not job.waiting:
        return "running"
    # A marked job that Slurm has requeued is about to be held again.
    return "held" if job.held or (job.requeued and job.is_marked) else "queued"
