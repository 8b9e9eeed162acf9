"""Forecasts where a workload stands in the queue and when it should start, for `why`.

The work ahead of it is laid out on each pool's GPUs in the queue's order, by the estimates. A
pool's GPUs are taken as interchangeable, and work that has yet to be submitted can't be foreseen.
"""

import math
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from typing import Literal, NamedTuple

from burstlane.model.calendar import month_of
from burstlane.model.plan import Slot
from burstlane.policy.eligibility.pools import Eligibility
from burstlane.policy.eligibility.scheduling_class import Resources
from burstlane.policy.money.estimates import work_left
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.openings import soonest_opening
from burstlane.policy.scheduler.patience import weigh
from burstlane.policy.scheduler.queue_order import visiting_order
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.selection import select
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.queue import QueueEntry, SubQueue
from burstlane.policy.state.records import Attempt, Task
from burstlane.policy.state.view import StateView

Basis = Literal["estimates", "guess", "cluster", "budget", "unknown"]
# At most this many tasks are laid out. Beyond that, the place is given as at least this.
MAX_AHEAD = 20_000
_UNLIMITED = 10**12

# A start is a time, a pool, and what the time rests on.
_Start = tuple[float, str | None, Basis]
_NEVER: _Start = (math.inf, None, "unknown")


class QueueForecast(NamedTuple):
    """A workload's place in the queue, and when and where it should start."""

    place: int
    """This counts from 1, among the `waiting` tasks."""
    waiting: int
    """How many queued tasks could use any of its pools."""
    start_at: float | None
    pool: str | None
    basis: Basis


def forecast_start(state: StateView, workload: str, now: float) -> QueueForecast | None:
    """Return the forecast for the workload's first queued task, or None if it has none."""
    record = state.workloads.get(workload)
    tasks = state.tasks.of(record) if record else ()
    task = next((task for task in tasks if task.id in state.queue), None)
    if record is None or task is None:
        return None
    snapshot, own = Snapshot(state, now), state.queue.sub_queue_of(task.id)
    request = Request(
        record, task, own.scheduling_class, own.eligibility, work_left(state, record, task)
    )
    candidates = select(snapshot, request, thorough=True).candidates

    # Its own sub-queue shares a pool with none if a reload has left it no pool at all.
    pools = _pools(request.eligibility)
    rivals = [
        sub_queue
        for sub_queue in state.queue.sub_queues.values()
        if sub_queue is own or _pools(sub_queue.eligibility) & pools
    ]
    ahead = list(_tasks_ahead(Snapshot(state, now), rivals, workload))
    layout = _Layout(snapshot, request)
    for entry, sub_queue in ahead:
        layout.add(entry, sub_queue)

    starts = (layout.start_on(candidate) for candidate in candidates)
    start_at, pool, basis = min(starts, key=lambda start: start[0], default=_NEVER)
    place, waiting = len(ahead) + 1, sum(len(sub_queue.entries) for sub_queue in rivals)
    if start_at == math.inf:
        is_shared = any(candidate.pool in state.rules.shared_pools for candidate in candidates)
        return QueueForecast(place, waiting, None, None, "cluster" if is_shared else "unknown")
    return QueueForecast(place, waiting, max(start_at, now), pool, basis)


class _Timeline:
    """Records when each part of some capacity comes free."""

    def __init__(self, total: int, ends: Iterable[tuple[float, int]], now: float) -> None:
        self._free = [(max(end, now), amount) for end, amount in ends if amount]
        in_use = sum(amount for _, amount in self._free)
        # More than the total may be in use after a reload. That excess never comes free.
        excess = max(in_use - total, 0)
        self._free.append((now, total + excess - in_use))
        heapify(self._free)
        self.book(excess, math.inf)

    def opening(self, amount: int) -> float:
        """Return the earliest time at which this much is free."""
        for at, free in sorted(self._free):
            if (amount := amount - free) <= 0:
                return at
        return math.inf

    def book(self, amount: int, seconds: float, latest: float = math.inf) -> float:
        """Return the earliest start for this much, and book it unless that is after `latest`."""
        taken, lacking = [], amount
        while lacking > 0 and self._free:
            taken.append(heappop(self._free))
            lacking -= taken[-1][1]
        start = math.inf if lacking > 0 else taken[-1][0] if taken else 0
        if start > latest or start == math.inf:
            given_back = taken
        else:
            given_back = [(start + seconds, amount), (start, -lacking)]
        for at, free in given_back:
            if free:
                heappush(self._free, (at, free))
        return start


class _Layout:
    """Home, the team's quota and the burst pools' caps, as the work ahead would leave them.

    Capacity is counted in GPUs, or in millicpus if the request needs no GPU.
    """

    def __init__(self, snapshot: Snapshot, request: Request) -> None:
        self._snapshot, self._request = snapshot, request
        self._by_gpus = any(choice.number for choice in request.scheduling_class.gpus)
        self._is_guess = False  # This is set once any work without a sound estimate is laid out.
        self._pools = {pool: self._pool_timeline(pool) for pool in _pools(request.eligibility)}
        self._quota = self._quota_timeline()

    def add(self, entry: QueueEntry, sub_queue: SubQueue) -> None:
        """Lay out a task that is ahead: at home if that opens within its wait, or else rented."""
        state, scheduling_class, eligibility = (
            self._snapshot.state,
            sub_queue.scheduling_class,
            sub_queue.eligibility,
        )
        task, nodes = state.tasks[entry.task], scheduling_class.nodes
        work = work_left(state, state.workloads[task.workload], task)
        seconds = math.inf if scheduling_class.traits.never_ends else work.seconds
        self._is_guess |= not work.known and seconds < math.inf
        wait_ends_at = max(self._wait_ends_at(task, eligibility), self._snapshot.now)
        latest_at_home = wait_ends_at if eligibility.fits else math.inf
        options = [(home.pool, home.resources, latest_at_home) for home in eligibility.homes]
        options += [(fit.offer.pool, fit.resources, math.inf) for fit in eligibility.fits[:1]]
        for pool, resources, latest in options:
            timeline, amount = self._pools.get(pool), self._amount(resources) * nodes
            if timeline is None or timeline.book(amount, seconds, latest) <= latest:
                if scheduling_class.team == self._request.team:
                    self._quota.book(resources.gpus * nodes, seconds)
                return

    def start_on(self, candidate: Candidate) -> _Start:
        """Return when the request itself should start on this candidate, after the work ahead."""
        snapshot, request, pool = self._snapshot, self._request, candidate.pool
        if candidate.obstacle and not candidate.has_effect("foreseeable"):
            return _NEVER
        basis: Basis = "guess" if self._is_guess else "estimates"
        gpus = candidate.gpus_each * request.nodes
        at = self._quota.opening(gpus) if gpus else snapshot.now

        if home := candidate.home:
            enough_free_at = self._pools[pool].opening(self._amount(home.resources) * request.nodes)
            # Free GPUs may lie on the wrong nodes.
            at = max(at, enough_free_at, soonest_opening(snapshot, [home], request.nodes))
            if candidate.obstacle is obstacles.PREEMPTING:
                at = snapshot.now
            if pool in snapshot.state.rules.shared_pools:
                basis = "cluster"
        elif candidate.fit:
            wait_ends_at = self._wait_ends_at(request.task, request.eligibility)
            at = max(at, self._pools[pool].opening(gpus) if gpus else 0)
            if at <= max(snapshot.now, wait_ends_at):
                basis = "estimates"  # No other work is in its way, so no guess plays a part.
            at = max(at, wait_ends_at if request.eligibility.homes else 0, snapshot.now)
            at += candidate.fit.offer.boot_s

        if shortfall := candidate.shortfall:
            if shortfall.limit.scope.workload or shortfall.needs > shortfall.limit.amount:
                return _NEVER  # A new month would not help.
            at, basis = max(at, month_of(snapshot.now, snapshot.config.time_zone)[1]), "budget"
        return at, pool, basis

    def _wait_ends_at(self, task: Task, eligibility: Eligibility) -> float:
        if weighing := weigh(self._snapshot, task.id):
            return weighing.until
        ready_at = self._snapshot.state.workloads[task.workload].ready_at
        return (ready_at or 0) + eligibility.lane.max_wait

    def _pool_timeline(self, name: str) -> _Timeline:
        """Return an owned pool's capacity, or a rented pool's cap, with what runs there booked."""
        state, pool = self._snapshot.state, self._snapshot.config.pools[name]
        nodes = [node for node in state.fleet.owned.get(name, ()) if node.up]
        if not pool.owned:
            total = pool.max_gpus if self._by_gpus else _UNLIMITED
        elif self._by_gpus:
            total = sum(len(node.devices) - node.others.gpus for node in nodes)
        else:
            total = sum(node.shape.millicpus - node.others.millicpus for node in nodes)
        ends = [
            (self._end(attempt), self._amount_in(attempt.slots))
            for attempt in state.attempts.values()
            if attempt.pool == name
        ]
        return _Timeline(total, ends, self._snapshot.now)

    def _quota_timeline(self) -> _Timeline:
        """Return the team's quota, with its running work booked."""
        snapshot, request = self._snapshot, self._request
        team = snapshot.config.teams.get(request.team)
        if team is None or team.gpu_quota is None:
            return _Timeline(_UNLIMITED, (), snapshot.now)
        ends = [
            (self._end(attempt), attempt.gpus) for attempt in snapshot.attempts_of(request.team)
        ]
        # A task that is larger than the quota runs on borrowed GPUs.
        needs = request.nodes * request.scheduling_class.least_gpus
        return _Timeline(max(team.gpu_quota, needs), ends, snapshot.now)

    def _end(self, attempt: Attempt) -> float:
        if self._snapshot.state.workloads.scheduling_classes[attempt.workload].traits.never_ends:
            return math.inf
        self._is_guess |= not attempt.estimated or attempt.expected_end < self._snapshot.now
        return attempt.expected_end

    def _amount(self, resources: Resources) -> int:
        return resources.gpus if self._by_gpus else resources.millicpus

    def _amount_in(self, slots: tuple[Slot, ...]) -> int:
        return len(slots) * (len(slots[0].devices) if self._by_gpus else slots[0].millicpus)


def _tasks_ahead(
    snapshot: Snapshot, sub_queues: list[SubQueue], workload: str
) -> Iterator[tuple[QueueEntry, SubQueue]]:
    """Yield the queued tasks that would be visited before the workload's first one."""
    first_heads = [(sub_queue.entries[0], 0, sub_queue) for sub_queue in sub_queues]
    heads, pop, push = visiting_order(snapshot, first_heads)
    for _ in range(MAX_AHEAD):
        entry, position, sub_queue = pop(heads)
        if snapshot.state.tasks[entry.task].workload == workload:
            return
        yield entry, sub_queue
        # Count it as started, since that moves its team down the fair-share order.
        scheduling_class = sub_queue.scheduling_class
        slot = Slot("", tuple(range(scheduling_class.least_gpus)), 0, 0, 0)
        snapshot.count_gpus(scheduling_class.team, (slot,) * scheduling_class.nodes)
        if position + 1 < len(sub_queue.entries):
            push(heads, (sub_queue.entries[position + 1], position + 1, sub_queue))


def _pools(eligibility: Eligibility) -> set[str]:
    owned = {home.pool for home in eligibility.homes}
    return owned | {fit.offer.pool for fit in eligibility.fits}
