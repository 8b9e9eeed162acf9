"""The snapshot that one decision works on, and the holds that it keeps for waiting work."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from burstlane.model.fleet import Offer
from burstlane.model.plan import Enqueue, Plan, Release, Room, Slot, Start, Stop
from burstlane.policy.eligibility.capacity import CapacityIndex
from burstlane.policy.eligibility.payers import BudgetScope, Payer, rented_capacity_key
from burstlane.policy.eligibility.pools import OwnedFit, within_cap
from burstlane.policy.eligibility.scheduling_class import Resources, SchedulingClass
from burstlane.policy.money.funds import Funds, TimedRate, covered_until
from burstlane.policy.money.kept_rooms import KeptRooms
from burstlane.policy.state import topics
from burstlane.policy.state.owned import End
from burstlane.policy.state.records import Attempt, Node, Workload
from burstlane.policy.state.view import StateView


class Hold:
    """Part of a quota or a cap that is kept for a waiting task, and what may backfill it."""

    def __init__(self, task: str, find_opening: Callable[[], tuple[float, int]]) -> None:
        """`find_opening` returns when the task can start, and the GPUs to spare beside it.

        That is slow, so it is called only if later work could otherwise start.
        """
        self.task, self._find_opening = task, find_opening
        self.taken = 0  # This counts the spare GPUs that later work has taken.

    @cached_property
    def _opening(self) -> tuple[float, int]:
        return self._find_opening()

    @property
    def opens_at(self) -> float:
        return self._opening[0]

    def admits(self, gpus: int, end: float) -> bool:
        """Return whether later work ends before the hold is needed, or fits in what it spares."""
        opens_at, spare_gpus = self._opening
        return end <= opens_at or self.taken + gpus <= spare_gpus


@dataclass(slots=True)
class Victim:
    """A job that could be paused, and what that would cost. Money is in millionths."""

    attempt: Attempt
    team: str
    priority: int
    gpus: int
    per_s: float
    """What each second away from home would cost."""
    once: float
    """What its restart and its data's move would cost."""
    left_s: float


class Snapshot:
    """The state as it would be after the plan so far, together with that plan.

    The state itself is never changed: an index is copied when the plan first books something in
    it. A replay makes millions of snapshots, so what few decisions need is made on first use.
    """

    # This is False in a first pass over the queue, which serves teams within their own quotas.
    borrowing = True

    def __init__(self, state: StateView, now: float) -> None:
        self.state, self.now, self.config = state, now, state.fleet.config
        self.plan = Plan(now)
        # For each owned pool, this is the first task that has waited its turn and found it full:
        # the nodes that it could use, how many it needs, and its id.
        self.held_for: dict[str, tuple[OwnedFit, int, str]] = {}
        # For each of those pools, this is when that task should start, and on which nodes.
        self.node_holds: dict[str, tuple[float, Collection[str]]] = {}
        self.quota_holds: dict[str, Hold] = {}  # by team
        self.cap_holds: dict[str, Hold] = {}  # by pool
        # For each owned node whose work is being preempted, this is what waits to move in.
        self.claims: dict[str, list[Resources]] = {}
        # For each cap or quota, this is every queued workload's share of it and its length.
        self.queued_shares: dict[tuple[str, str], dict[str, tuple[float, float]]] = {}
        self.released: set[str] = set()
        # `patience` keeps these: the seconds of waiting work that count against each home, and
        # the delay that this meant for each task when it was weighed.
        self.backlogs: dict[tuple[str, bool], float] = {}
        self.backlog_s: dict[str, float] = {}
        # Owned nodes are being cleared for these tasks, and have been for those that move in.
        self.being_cleared: set[str] = set()
        self.moved_in: set[str] = set()
        self.next_looks: dict[tuple[str, str], float] = {}
        # Without this, `rooms` is empty and need not be made.
        self.keeps_rooms = bool(state.pauses.rooms or state.pauses.clearings)

        # The rest are the plan's own changes, which are read before the state's indexes.
        self._new_nodes_ready_at: dict[str, float] = {}
        self._home_capacity: dict[str, CapacityIndex] = {}
        self._rented_capacity: dict[tuple[str, str], CapacityIndex] = {}
        self._ends: dict[str, list[End]] = {}
        # Most plans never look at home again after a start, so those two follow only when read.
        self._home_bookings: list[tuple[OwnedFit, End]] = []
        self._covered_until: dict[str, float] = {}
        self._rented: dict[str, tuple[int, int]] = {}
        self._added_gpus: dict[str, int] = {}
        self._queued_at_engines: Counter[str] | None = None
        if state.rules.shared_pools:
            state.recount_shared_pools()
            # The engine may start a ticket at any moment, so it counts against the team's quota.
            for ticket in state.tickets.values():
                if ticket.attempt not in state.attempts:
                    self.count_gpus(ticket.team, ticket.request.slots)
            # So do the jobs that a team runs there without us.
            for key, (_, gpus, _) in state.facts[topics.USAGE].values.items():
                pool, _, team = key.partition("/")
                if pool in state.rules.shared_pools:
                    self._added_gpus[team] = self._added_gpus.get(team, 0) + gpus

    # What is made on first use.

    @cached_property
    def funds(self) -> Funds:
        return Funds(self.state, self.now, self.rooms.of_budget)

    @cached_property
    def rooms(self) -> KeptRooms:
        return KeptRooms(self.state, self.now)

    @cached_property
    def nodes_sharing(self) -> dict[tuple[BudgetScope, bool], int]:
        """Return a cache of how many nodes draw on a budget: all, or only those that serve."""
        return {}

    @cached_property
    def prepaid_nodes(self) -> Counter[str]:
        """Return how many nodes each reservation's offer has, with those that this plan rents."""
        offers = (node.offer for node in self.state.nodes.values())
        return Counter(offer.key for offer in offers if offer.prepaid)

    @cached_property
    def leaving(self) -> list[Attempt]:
        """Return the attempts that have been told to stop, with those that this plan preempts."""
        return [attempt for attempt in self.state.attempts.values() if attempt.stop_reason]

    @cached_property
    def preempted(self) -> set[str]:
        """Return the ids of the attempts that this plan preempts."""
        return set()

    @cached_property
    def victims(self) -> dict[str, list[tuple[Victim, Slot]]]:
        """A cache of the jobs that may be paused, on each owned node."""
        return {}

    @cached_property
    def asked_to_save(self) -> set[str]:
        """The ids of the attempts that have been asked to save for a pause."""
        clearings = self.state.pauses.clearings.values()
        return {name for clearing in clearings for name in clearing.victims}

    @cached_property
    def wanted_gpus(self) -> defaultdict[str, int]:
        """Return the GPUs for which each team's work waits. That much of its quota is not lent."""
        return defaultdict(int)

    @cached_property
    def _borrowed_gpus(self) -> int:
        return sum(
            max(self.team_gpus(name) - (team.gpu_quota or 0), 0)
            for name, team in self.config.teams.items()
            if team.borrow
        )

    @cached_property
    def _running_unpreemptible_gpus(self) -> dict[str, int]:
        return {}

    # Notes for the plan.

    def wake(self, at: float) -> None:
        """Ask for another decision no later than this. A time that has passed is ignored."""
        if self.now < at and (self.plan.wake_at is None or at < self.plan.wake_at):
            self.plan.wake_at = at

    def warn(self, workload: Workload, message: str) -> None:
        if message not in workload.warnings:
            self.plan.warnings.append((workload.job.id, message))

    def alert(self, key: str, kind: str, message: str, **about: str | None) -> None:
        """Raise an alert, unless one with this key has been raised already."""
        if self.state.audited and key not in self.state.facts[topics.ALERTED].values:
            self.plan.alerts += ((key, kind, message, about),)

    # Reading capacity and nodes.

    def home_capacity(self, home: OwnedFit) -> CapacityIndex:
        if self._home_bookings:
            self._enter_home_bookings()
        return self._home_capacity.get(home.group) or self.state.owned.capacity[home.group]

    def rented_capacity(self, payer: Payer, offer: Offer) -> CapacityIndex | None:
        """Return what is free on the rented nodes of this offer that the payer's work may share."""
        key = rented_capacity_key(self.config, payer, offer.key)
        return self._rented_capacity.get(key) or self.state.nodes.capacity.get(key)

    def ends(self, pool: str) -> Sequence[End]:
        """Return when each attempt in an owned pool should end, soonest first."""
        if self._home_bookings:
            self._enter_home_bookings()
        return self._ends.get(pool) or self.state.owned.ends[pool]

    def attempts_of(self, team: str) -> Iterable[Attempt]:
        return self.state.attempts.by_team[team].values()

    def stopped_attempts(self) -> set[str]:
        """Return the ids of the attempts that this plan stops, for whatever reason."""
        return {action.attempt for action in self.plan.actions if isinstance(action, Stop)}

    def started_tasks(self) -> set[str]:
        """Return the ids of the tasks that this plan starts or moves."""
        return {action.task for action in self.plan.actions if isinstance(action, Start)}

    def node_ready_at(self, name: str) -> float:
        """Return when a rented node should be able to start work."""
        if name in self._new_nodes_ready_at:
            return self._new_nodes_ready_at[name]
        node = self.state.nodes[name]
        return self.now if node.joined else max(self.now, node.rented_at + node.offer.boot_s)

    def most_per_hour(self, node: str, offer: Offer) -> int:
        """Return the node's price ceiling, or the offer's if this plan rents the node."""
        return (self.state.nodes[node].offer if node in self.state.nodes else offer).most_per_hour

    def covered_until(self, node: str) -> float:
        """Return the time until which money is reserved for the node."""
        return self._covered_until.get(node) or covered_until(self.state, self.state.nodes[node])

    def rented(self, pool: str) -> tuple[int, int]:
        """Return the GPUs, and the nodes without GPUs, that count against the pool's caps."""
        state = self.state
        return self._rented.get(pool) or (
            state.nodes.gpus_by_pool[pool],
            state.nodes.cpu_nodes_by_pool[pool],
        )

    def within_cap(self, offer: Offer, nodes: int) -> bool:
        """Return whether these nodes fit beside those rented, and those kept for paused jobs."""
        gpus, cpu_nodes = self.rented(offer.pool)
        if not self.keeps_rooms:
            return within_cap(self.config, offer, nodes, gpus, cpu_nodes)

        def fits_beside(kept: tuple[int, int]) -> bool:
            return within_cap(self.config, offer, nodes, gpus + kept[0], cpu_nodes + kept[1])

        return fits_beside(self.rooms.at_most) or fits_beside(self.rooms.under_cap(offer.pool))

    def queued_at_engines(self) -> Counter[str]:
        """Return how many tickets wait in each pool, leaving out those that are about to start."""
        if self._queued_at_engines is None:
            self._queued_at_engines = Counter(
                ticket.request.pool
                for ticket in self.state.tickets.values()
                if (ticket.due_at or 0) <= self.now
            )
        return self._queued_at_engines

    # Reading quotas.

    def team_gpus(self, team: str) -> int:
        """Return the team's GPUs, with those of its quota that are kept for its paused jobs."""
        gpus = self.state.attempts.gpus_by_team[team] + self._added_gpus.get(team, 0)
        settings = self.config.teams.get(team) if self.keeps_rooms else None
        return gpus + self.rooms.of_quota(team) if settings and settings.gpu_quota else gpus

    def within_quota(
        self, scheduling_class: SchedulingClass, gpus_per_node: int, own_gpus: int = 0
    ) -> bool:
        """Return whether the team may have one more task of this class.

        Beyond its quota, a team may borrow up to its `borrow`, from what other teams leave idle.
        `own_gpus` are those that are counted for this very task already.
        """
        name = scheduling_class.team
        team = self.config.teams.get(name)
        if team is None or team.gpu_quota is None or not gpus_per_node:
            return True
        quota, held = team.gpu_quota, self.team_gpus(name)
        more = gpus_per_node * scheduling_class.nodes - own_gpus
        if held + more <= quota:
            return True
        if not self.borrowing or held + more > quota + team.borrow:
            return False
        # A loan may be recalled, so work that can't be preempted has to fit in the quota itself.
        if not scheduling_class.resumable and self._unpreemptible_gpus(name) + more > quota:
            return False
        return held + more - max(held, quota) <= self.idle_quota(except_team=name)

    def idle_quota(self, except_team: str | None = None, *, counting_wanted: bool = True) -> int:
        """Return how many GPUs could still be borrowed. Below zero, some have to be given back."""
        offered = 0
        for name, team in self.config.teams.items():
            if team.gpu_quota and name != except_team:
                wanted = self.wanted_gpus[name] if counting_wanted else 0
                idle = max(team.gpu_quota - self.team_gpus(name) - wanted, 0)
                offered += idle if team.lend is None else min(idle, team.lend)
        return offered - self.borrowed_gpus()

    def borrowed_gpus(self) -> int:
        """Return how many GPUs all teams together hold beyond their quotas."""
        return self._borrowed_gpus

    def _unpreemptible_gpus(self, team: str) -> int:
        """Return the team's GPUs that no preemption could free: running, ticketed or planned."""
        state, running = self.state, self._running_unpreemptible_gpus
        if team not in running:
            running[team] = sum(
                attempt.gpus
                for attempt in self.attempts_of(team)
                if not state.workloads.scheduling_classes[attempt.workload].resumable
            )
        coming: list[Start | Enqueue] = [
            ticket.request
            for ticket in state.tickets.values()
            if ticket.attempt not in state.attempts
        ]
        coming += [action for action in self.plan.actions if isinstance(action, Start | Enqueue)]
        by_task = {}  # A task may have both a ticket and a start, but counts once.
        for action in coming:
            if task := state.tasks.get(action.task):
                scheduling_class = state.workloads.scheduling_classes[task.workload]
                if scheduling_class.team == team and not scheduling_class.resumable:
                    by_task[task.id] = len(action.slots) * len(action.slots[0].devices)
        return running[team] + sum(by_task.values())

    # Keeping room for paused jobs.

    def keep_room(self, task: str, room: Room) -> None:
        self.keeps_rooms = True
        self.rooms.keep(task, room)

    @contextmanager
    def rooms_lifted(self, tasks: Iterable[str]) -> Iterator[None]:
        """Let whatever is checked meanwhile use the room that is kept for these tasks."""
        with self.rooms.lifted(tasks):
            vars(self).pop("_borrowed_gpus", None)
            yield
        vars(self).pop("_borrowed_gpus", None)

    # Booking what the plan uses.

    def reserve(self, payer: Payer, amount: int) -> None:
        """Take a fixed cost from the payer's budgets."""
        if amount:
            self.funds.reserve(payer, (), amount)

    def cover(self, payer: Payer, node: str, price: int, until: float) -> None:
        """Reserve the money that keeps the node until this time, if it is not reserved already."""
        before = self.covered_until(node)
        if until > before:
            self._covered_until[node] = until
            if self.state.rules.limits(payer):
                self.funds.reserve(payer, [TimedRate(price, before, until)], 1)

    def book_home(self, team: str, home: OwnedFit, end: End) -> None:
        """Book a task's slots on owned nodes. `end` holds them, with when they should come free."""
        self._home_bookings.append((home, end))
        self.count_gpus(team, end[2])

    def book_rented(self, payer: Payer, offer: Offer, slots: tuple[Slot, ...]) -> None:
        key = rented_capacity_key(self.config, payer, offer.key)
        capacity = self._writable_capacity(key, offer)
        for slot in slots:
            capacity.book(slot)
        self.count_gpus(payer.team, slots)

    def add_nodes(self, payer: Payer, offer: Offer, count: int, until: float) -> tuple[str, ...]:
        """Count new nodes against the cap, reserve their cost until `until`, and name them."""
        first = (
            (self.state.facts[topics.COUNTERS].get("nodes") or 0)
            + len(self._new_nodes_ready_at)
            + 1
        )
        suffix = self.state.fleet.installation[:4]
        names = tuple(f"{offer.pool}-{first + index}-{suffix}" for index in range(count))
        key = rented_capacity_key(self.config, payer, offer.key)
        for name in names:
            self._writable_capacity(key, offer).add(name)
            self._new_nodes_ready_at[name] = self.now + offer.boot_s
            self._covered_until[name] = until
        if offer.prepaid:
            self.prepaid_nodes[offer.key] += count
        gpus, cpu_nodes = self.rented(offer.pool)
        gpus_each = offer.shape.gpus
        self._rented[offer.pool] = gpus + count * gpus_each, cpu_nodes + count * (not gpus_each)
        if self.state.rules.limits(payer):
            self.funds.reserve(payer, [TimedRate(offer.most_per_hour, self.now, until)] * count)
        return names

    def release(self, name: str, reason: str) -> None:
        """Plan to give a rented node back once it is empty."""
        self.keep_new_work_off(self.state.nodes[name])
        self.released.add(name)
        self.plan.actions.append(Release(name, reason))

    def keep_new_work_off(self, node: Node) -> None:
        """Leave the node's free capacity out of this plan."""
        if not node.closed:
            capacity = self._writable_capacity(self.state.nodes.capacity_key(node), node.offer)
            if node.id in capacity.free:
                capacity.remove(node.id)

    def count_gpus(self, team: str, slots: tuple[Slot, ...], sign: int = 1) -> None:
        """Count the slots' GPUs against the team's quota, or with `sign=-1` give them back."""
        gpus = sign * len(slots) * len(slots[0].devices)
        self._added_gpus[team] = self._added_gpus.get(team, 0) + gpus
        if self.state.rules.lending:
            vars(self).pop("_borrowed_gpus", None)  # The cached total is stale.

    def _writable_capacity(self, key: tuple[str, str], offer: Offer) -> CapacityIndex:
        """Return this plan's own copy of an index of rented capacity."""
        if key not in self._rented_capacity:
            capacity = self.state.nodes.capacity.get(key)
            self._rented_capacity[key] = capacity.copy() if capacity else CapacityIndex(offer.shape)
        return self._rented_capacity[key]

    def _enter_home_bookings(self) -> None:
        for home, end in self._home_bookings:
            if home.group not in self._home_capacity:
                self._home_capacity[home.group] = self.state.owned.capacity[home.group].copy()
            if home.pool not in self._ends:
                self._ends[home.pool] = list(self.state.owned.ends[home.pool])
            insort(self._ends[home.pool], end)
            for slot in end[2]:
                self._home_capacity[home.group].book(slot)
        self._home_bookings.clear()
