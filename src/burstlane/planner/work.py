"""Turns a history into the work to plan for: groups of whole-GPU jobs, each at its submission."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from burstlane.model.errors import InputError, near_miss
from burstlane.model.units import HOUR
from burstlane.planner.assumptions import REQUESTS, Assumptions, Profile
from burstlane.planner.history import Curve, History
from burstlane.planner.history.curve import Floats, Texts
from burstlane.planner.settings import MAX_GPUS

Ints = NDArray[np.int64]

MAX_JOBS = 2_000_000
EVERYONE = "all work"
# Up to this many, a series is cut into slices of one GPU, which pack perfectly.
_FINE_SLICES = 50_000
# With more jobs than this, a replay takes so long that the searches make do with fewer.
_LONG_HISTORY_JOBS = 10_000


@dataclass(frozen=True, eq=False)
class Group:
    """A team, or a type of workload."""

    name: str
    profile: Profile
    recorded_wait_s: float | None = None  # This is the 95th percentile of its real waits.


@dataclass(frozen=True, eq=False)
class JobColumns:
    """The jobs to plan for, in order of submission, with an array for each of their properties."""

    submit: Floats
    duration: Floats
    gpus: Ints  # This counts all of a job's nodes.
    nodes: Ints
    time_limit: Floats  # It is NaN where there is none.
    name: Texts  # Like `user`, it is empty where the history does not say.
    user: Texts
    group: Ints  # Each is a position in `groups`.
    groups: tuple[Group, ...]  # The largest comes first.
    window: tuple[float, float]
    gpus_per_node: int
    sliced: bool = False  # Some of these jobs stand for sampled demand.
    has_real_jobs: bool = True

    def __len__(self) -> int:
        return len(self.submit)

    @property
    def is_long(self) -> bool:
        return len(self) > _LONG_HISTORY_JOBS

    @property
    def everyone(self) -> frozenset[int]:
        return frozenset(range(len(self.groups)))

    @cached_property
    def gpu_hours(self) -> Floats:
        return self.gpus * self.duration / HOUR

    @cached_property
    def demand(self) -> Curve:
        return self.demand_of(self.everyone)

    def demand_of(self, groups: Collection[int]) -> Curve:
        """Return the GPUs that those groups would hold over time if no job waited."""
        picked = self.jobs_of(groups)
        starts = self.submit[picked]
        held = self.gpus[picked].astype(float)
        return Curve.of_intervals(starts, starts + self.duration[picked], held).between(
            *self.window
        )

    def least_fleet(self, groups: Collection[int]) -> int:
        """Return the fewest GPUs that fit any job of those groups. A gang needs whole nodes."""
        needs = np.where(self.nodes > 1, self.nodes * self.gpus_per_node, self.gpus)
        return int(needs[self.jobs_of(groups)].max(initial=0))

    def jobs_of(self, groups: Collection[int]) -> NDArray[np.bool_]:
        """Return a mask that picks those groups' jobs."""
        return np.isin(self.group, list(groups))


@dataclass(frozen=True, eq=False)
class _Part:
    """The jobs of one group, before all the groups are merged."""

    group: Group
    submit: Floats
    duration: Floats
    gpus: Ints
    time_limit: Floats
    name: Texts
    user: Texts


def work_of(history: History, given: Assumptions) -> JobColumns:
    """Return the jobs to replay. Sampled demand is cut into jobs that add up to it."""
    if history.demand.hours <= 0:
        reasons = " ".join(history.warnings) or "No GPU was held. Check the period of the export."
        raise InputError(f"There is no GPU demand to plan for. {reasons}")
    if history.demand.peak > MAX_GPUS:
        raise InputError(
            f"Demand peaks at {history.demand.peak:,.0f} GPUs, and the limit is {MAX_GPUS:,}. "
            "See what was read with --summary: the column may not be a count of GPUs."
        )
    sampled = [_slice(name, curve, given) for name, curve in _sampled(history) if curve.hours > 0]
    parts = [*_job_parts(history, given), *sampled]
    parts.sort(key=lambda part: -float(part.gpus @ part.duration))
    _refuse_past_limit(sum(len(part.submit) for part in parts))
    names = [part.group.name for part in parts]
    for name in given.profiles.keys() - set(names):
        raise InputError(f"The history has no {given.by} {name!r}. {near_miss(name, names)}")

    submit, duration, gpus, time_limit, job_name, user = (
        np.concatenate([getattr(part, column) for part in parts])
        for column in ("submit", "duration", "gpus", "time_limit", "name", "user")
    )
    # On the fewest nodes, each with the same share, as a gang has.
    nodes = -(-gpus // given.gpus_per_node)
    gpus = -(-gpus // nodes) * nodes
    group = np.repeat(np.arange(len(parts)), [len(part.submit) for part in parts])
    order = np.argsort(submit, kind="stable")
    window = float(submit.min()), float((submit + duration).max())
    if history.jobs is None:
        window = history.demand.start, history.demand.end
    return JobColumns(
        submit=submit[order],
        duration=duration[order],
        gpus=gpus[order],
        nodes=nodes[order],
        time_limit=time_limit[order],
        name=job_name[order],
        user=user[order],
        group=group[order],
        groups=tuple(part.group for part in parts),
        window=window,
        gpus_per_node=given.gpus_per_node,
        sliced=bool(sampled),
        has_real_jobs=bool(history.jobs),
    )


def _group(name: str, given: Assumptions, recorded_wait_s: float | None = None) -> Group:
    return Group(name, given.profiles.get(name, given.profile), recorded_wait_s)


def _job_parts(history: History, given: Assumptions) -> Iterator[_Part]:
    """Yield the history's real jobs by group, each rounded up to whole GPUs."""
    if not (jobs := history.jobs):
        return
    labels = (jobs.team if given.by == "team" else jobs.workload_type).tolist()
    members: dict[str, list[int]] = {}
    for position, label in enumerate(labels):
        members.setdefault(label, []).append(position)
    for label, positions in members.items():
        own = jobs.take(np.array(positions))
        name = label or (EVERYONE if len(members) == 1 else f"no {given.by}")
        waits = (own.start - own.submit).clip(min=0)
        waited = float(np.percentile(waits, 95)) if history.has_starts else None
        whole = np.ceil(np.round(own.gpus, 6)).clip(min=1).astype(np.int64)
        group = _group(name, given, waited)
        yield _Part(group, own.submit, own.duration, whole, own.time_limit, own.name, own.user)


def _sampled(history: History) -> Iterator[tuple[str, Curve]]:
    """Yield, by name, the parts of demand that are levels over time and not jobs."""
    if history.jobs is None and (series := history.series):
        by_team = series.by_team if any(series.by_team) else {}
        adds_up = np.isclose(sum(curve.hours for curve in by_team.values()), series.demand.hours)
        yield from by_team.items() if adds_up else [(EVERYONE, series.demand)]
    if history.traffic and history.requests_per_gpu:
        yield REQUESTS, history.traffic.rate.scaled(1 / history.requests_per_gpu)


def _slice(name: str, curve: Curve, given: Assumptions) -> _Part:
    """Cut a curve into jobs. Each level is one job for as long as demand stays at or above it."""
    steps = np.diff(np.ceil(np.round(curve.levels, 6)).astype(np.int64), prepend=0, append=0)
    rises = int(steps[steps > 0].sum())
    widest = 1 if rises <= _FINE_SLICES else given.gpus_per_node
    _refuse_past_limit(rises // widest)
    changed = steps != 0
    slices: list[tuple[float, float, int]] = []
    # This is a stack of the GPUs held: since when, and how many.
    held: list[tuple[float, int]] = []
    for moment, step in zip(curve.edges[changed].tolist(), steps[changed].tolist(), strict=True):
        if step > 0:
            held.append((moment, step))
        while step < 0:
            since, gpus = held.pop()
            ending = min(gpus, -step)
            if ending < gpus:
                held.append((since, gpus - ending))
            slices += [(since, moment - since, width) for width in _widths(ending, widest)]
            step += ending
    # Of slices that start together the longest goes first, and so is the one that runs at home.
    submit, duration, widths = np.array(slices[::-1]).reshape(-1, 3).T
    group = _group(name or "no team", given)
    no_limit, blank = np.full(len(submit), np.nan), np.full(len(submit), "", object)
    return _Part(group, submit, duration, widths.astype(np.int64), no_limit, blank, blank)


def _widths(gpus: int, widest: int) -> list[int]:
    """Split GPUs into whole nodes and then powers of two, which are rented with none to spare."""
    full, rest = divmod(gpus, widest)
    return [widest] * full + [1 << bit for bit in range(rest.bit_length()) if rest >> bit & 1]


def _refuse_past_limit(jobs: int) -> None:
    if jobs > MAX_JOBS:
        raise InputError(
            f"This history makes {jobs:,} jobs to replay, and the limit is {MAX_JOBS:,}. "
            "Export a shorter period, or plan one cluster at a time."
        )
