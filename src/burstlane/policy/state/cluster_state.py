"""The live records and their indexes. Only the transitions in this package change them."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from burstlane.model.fleet import Fleet
from burstlane.model.plan import Slot
from burstlane.policy.eligibility.capacity import CapacityIndex, group_of
from burstlane.policy.eligibility.data_paths import with_findings
from burstlane.policy.eligibility.payers import Limit, Payer, budgets_in, limits_of, tenant_of
from burstlane.policy.eligibility.pools import Eligibility, OwnedFit, eligibility_for
from burstlane.policy.eligibility.scheduling_class import SchedulingClass, scheduling_class_of
from burstlane.policy.spot.market import SpotMarket
from burstlane.policy.state.moved_devices import is_in_use, moved_devices
from burstlane.policy.state.queue import TaskQueue
from burstlane.policy.state.records import Attempt, Node, Task, Ticket, Workload
from burstlane.policy.state.shared_pools import as_last_seen, held_by_others, rooms_left
from burstlane.policy.state.stored_facts import StoredFacts

# A job leaves spot after this many reclaims in a row with nothing new saved. One that has saved
# before gets longer: a few reclaims between two checkpoints are only bad luck.
BARREN_RECLAIMS, _BARREN_RECLAIMS_ONCE_SAVED = 2, 6
# The scope in `set_aside` that holds for every offer. Neither a restart nor a reload clears it.
EVERY_OFFER = "*"
_MAX_ROUTES = 10_000

# When an attempt at home should end (0 if nobody knows), its task, and what it then frees.
End = tuple[float, str, tuple[Slot, ...]]


class Need(NamedTuple):
    """The room that work would take at home. Far fewer of these differ than demands do."""

    homes: tuple[OwnedFit, ...]
    nodes: int


class ClusterState(StoredFacts):
    def __init__(self, fleet: Fleet, *, audited: bool = True) -> None:
        """Not `audited`, it decides alike, but journals too little to be restored from."""
        super().__init__(audited=audited)
        self.fleet = fleet

        self.workloads: dict[str, Workload] = {}
        self.tasks: dict[str, Task] = {}
        self.attempts: dict[str, Attempt] = {}
        self.nodes: dict[str, Node] = {}

        self.spot_markets: dict[str, SpotMarket] = {}  # read from `spot_history` on first use
        self.reindex()

    def reindex(self) -> None:
        """Derive every index from the records and the fleet."""
        self.settled_until: float | None = None  # nothing to decide before then
        self.fleet = as_last_seen(self.fleet, self.surveys.values, self.outages.values)
        self.fleet = with_findings(self.fleet, self.store_places.values, self.failed_checks.values)
        self.shared = {name for name, pool in self.fleet.config.pools.items() if pool.shared}
        self.stale_rooms = set(self.shared)
        config = self.fleet.config
        self.budgets = budgets_in(config)
        self.lending = any(team.borrow for team in config.teams.values())
        self.fair = config.fair_share.enabled and len(config.teams) > 1
        self.watch_at = self.month_ends_at = 0.0  # see policy.upkeep
        self.tickets = {
            task: Ticket.from_json(it) for task, it in self.saved_tickets.values.items()
        }
        self.queue = TaskQueue()
        self.demands: dict[str, SchedulingClass] = {}
        self.standing: dict[str, Workload] = {}  # services and workers
        self.dependants: defaultdict[str, list[str]] = defaultdict(list)
        self.awaiting_checkpoints: dict[str, Workload] = {}
        self.attempts_of: dict[str, dict[str, Attempt]] = {}  # by workload
        self.attempts_on: dict[str, dict[str, Attempt]] = {}  # by rented node
        self.unlaunched: dict[str, Attempt] = {}
        self.homeward: dict[Need, set[str]] = {}  # those of them that a home could run
        # Rented attempts that checkpoint, and that a home could run.
        self.away: dict[Need, dict[str, Attempt]] = {}
        self.attempt_reviews: list[tuple[float, str]] = []
        self.spot_rates: dict[str, tuple[float, dict[str, float]]] = {}  # by pool, then zone
        self.doomed: dict[str, Attempt] = {}  # have to stop, and have not been told
        self.ends: defaultdict[str, list[End]] = defaultdict(list)  # by owned pool
        self.home_rooms: dict[str, CapacityIndex] = {}  # by group
        self.rented_rooms: dict[
            tuple[str, str], CapacityIndex
        ] = {}  # open nodes, by tenant and offer
        self.nodes_of: defaultdict[str, dict[str, Node]] = defaultdict(dict)  # by team
        self.idle_nodes: dict[str, Node] = {}
        self.reviews: list[tuple[float, str]] = []
        self.rented_gpus: Counter[str] = Counter()  # by pool
        self.rented_cpu_nodes: Counter[str] = Counter()
        self.team_attempts: defaultdict[str, dict[str, Attempt]] = defaultdict(dict)
        self.team_gpus: Counter[str] = Counter()
        self.owing: dict[str, Attempt] = {}  # those that came with transfers to pay for
        self._limits: dict[Payer, tuple[Limit, ...]] = {}
        self._routes: dict[SchedulingClass, Eligibility] = {}
        self._review_of: dict[str, float] = {}
        self._owned: dict[str, tuple[CapacityIndex, tuple[int, ...]]] = {}

        self._moved_devices = moved_devices(self.fleet, self.attempts.values())
        withheld = {
            (slot.node, *slot.devices) for slots in self._moved_devices.values() for slot in slots
        }
        for pool, owned_nodes in self.fleet.owned.items():
            for owned in () if pool in self.shared else owned_nodes:
                rooms = self.home_rooms.setdefault(
                    group_of(pool, owned.shape), CapacityIndex(owned.shape)
                )
                devices = tuple(
                    device for device in owned.devices if (owned.id, device) not in withheld
                )
                rooms.add(owned.id, devices)
                self._owned[owned.id] = rooms, devices
        for workload in self.workloads.values():
            self.index_workload(workload)
        for node in self.nodes.values():
            self.index_node(node)
        for attempt in self.attempts.values():
            self.index_attempt(attempt)
        busy = {attempt.task for attempt in self.attempts.values()}
        for task in self.tasks.values():
            if task.id not in busy and not self.workloads[task.workload].blocked:
                self.enqueue(task)

    def count_shared_rooms(self) -> None:
        """These indexes are made again when they are needed, as any survey may upset them."""
        while self.stale_rooms:
            pool = self.stale_rooms.pop()
            nodes = self.fleet.owned.get(pool, ())
            ours = [attempt for attempt in self.attempts.values() if attempt.pool == pool]
            self.home_rooms |= rooms_left(pool, nodes, ours)
            # Other people's work could end at any moment.
            others: list[End] = [(0, "", slots)] if (slots := held_by_others(nodes)) else []
            self.ends[pool] = others + sorted(map(end_of, ours))

    # Reading

    def route(self, demand: SchedulingClass) -> Eligibility:
        if (route := self._routes.get(demand)) is None:
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            route = self._routes[demand] = eligibility_for(self.fleet, demand)
        return route

    def limits(self, payer: Payer) -> tuple[Limit, ...]:
        if payer.capped:
            return limits_of(self.fleet.config, payer)
        if (limits := self._limits.get(payer)) is None:
            limits = self._limits[payer] = limits_of(self.fleet.config, payer)
        return limits

    def group_of_node(self, node: Node) -> tuple[str, str]:
        apart = node.serves or node.capped
        tenant = tenant_of(self.fleet.config, payer_of_node(node)) if apart else node.team
        return tenant, node.offer.key

    def demand(self, task: Task) -> SchedulingClass:
        demand = self.demands[task.workload]
        if task.role:
            return demand._replace(baseline=task.role == "baseline", stager=task.role == "stager")
        if task.datasets_seen and demand.accept_views:
            demand = demand._replace(datasets_seen=task.datasets_seen)
        insists = demand.market == "spot" and not demand.checkpoints
        limit = _BARREN_RECLAIMS_ONCE_SAVED if task.saved_s else BARREN_RECLAIMS
        if task.barren_reclaims >= limit and not insists:
            elsewhere = demand._replace(off_spot=True)
            route = self.route(elsewhere)
            if route.homes or any(fit.offer.market != "spot" for fit in route.fits):
                return elsewhere
        return demand

    def duration(self, workload: Workload) -> float | None:
        job = workload.job
        return job.spec.duration or self.durations.get(f"{job.team}/{job.name}")

    def successor(self, attempt: Attempt) -> Attempt | None:
        """The attempt that waits to take over from this one."""
        return self.attempts.get(f"{attempt.task}.{attempt.number + 1}")

    def predecessor(self, attempt: Attempt) -> Attempt | None:
        return self.attempts.get(f"{attempt.task}.{attempt.number - 1}")

    def tasks_of(self, workload: Workload) -> Iterable[Task]:
        """Those that have not ended."""
        if workload.scaling:
            return [self.tasks[task] for task in workload.scaling.tasks]
        ids = (f"{workload.job.id}.{index}" for index in range(workload.job.spec.task_count))
        return [self.tasks[task] for task in ids if task in self.tasks]

    # Writing

    def enqueue(self, task: Task) -> None:
        demand = self.demand(task)
        self.queue.add(self.workloads[task.workload], task, demand, self.route(demand))

    def save_ticket(self, ticket: Ticket) -> None:
        self.tickets[ticket.request.task] = ticket
        self.saved_tickets.set(ticket.request.task, ticket.as_json())

    def drop_ticket(self, ticket: Ticket) -> None:
        del self.tickets[ticket.request.task]
        self.saved_tickets.forget(ticket.request.task)

    def index_workload(self, workload: Workload) -> None:
        self.demands[workload.job.id] = scheduling_class_of(workload.job)
        self.attempts_of[workload.job.id] = {}
        if workload.scaling:
            self.standing[workload.job.id] = workload
        if workload.awaits_checkpoints:
            self.awaiting_checkpoints[workload.job.id] = workload
        for earlier in workload.blocked_on:
            self.dependants[earlier].append(workload.job.id)

    def drop_workload(self, workload: Workload) -> None:
        name = workload.job.id
        del self.workloads[name], self.demands[name], self.attempts_of[name]
        self.standing.pop(name, None)
        self.awaiting_checkpoints.pop(name, None)

    def index_attempt(self, attempt: Attempt) -> None:
        self.attempts_of[attempt.workload][attempt.id] = attempt
        self._tally_attempt(attempt, 1)
        if attempt.phase == "waiting":
            self.unlaunched[attempt.id] = attempt
            if attempt.market != "owned":
                need = self._need(self.demand(self.tasks[attempt.task]))
                if need.homes:
                    self.homeward.setdefault(need, set()).add(attempt.id)
        elif attempt.stop_reason and attempt.phase != "stopping":
            self.doomed[attempt.id] = attempt
        if attempt.review_at is not None:
            insort(self.attempt_reviews, (attempt.review_at, attempt.id))
        if attempt.market == "owned":
            insort(self.ends[attempt.pool], end_of(attempt))
        elif (demand := self.demands[attempt.workload]).checkpoints and self.route(demand).homes:
            self.away.setdefault(self._need(demand), {})[attempt.id] = attempt
        for slot in () if attempt.pool in self.shared else attempt.slots:
            if slot.node in self._owned:
                self._owned[slot.node][0].book(slot)
            elif node := self.nodes.get(slot.node):
                self.attempts_on[node.id][attempt.id] = attempt
                if not node.closed:
                    self.rented_rooms[self.group_of_node(node)].book(slot)
                self.schedule_review(node)

    def drop_attempt(self, attempt: Attempt, at: float) -> None:
        del self.attempts[attempt.id], self.attempts_of[attempt.workload][attempt.id]
        self._tally_attempt(attempt, -1)
        self.stop_waiting(attempt)
        self.doomed.pop(attempt.id, None)
        if attempt.market == "owned":
            ends = self.ends[attempt.pool]
            del ends[bisect_left(ends, end_of(attempt))]
        elif self.away and (
            away := self.away.get(need := self._need(self.demands[attempt.workload]))
        ):
            away.pop(attempt.id, None)
            if not away:
                del self.away[need]
        if attempt.review_at is not None:
            self.review_attempt(attempt, None)
        for slot in () if attempt.pool in self.shared else attempt.slots:
            if slot.node in self._owned:
                rooms, devices = self._owned[slot.node]
                rooms.unbook(slot, devices)
            elif node := self.nodes.get(slot.node):
                del self.attempts_on[node.id][attempt.id]
                if not node.closed:
                    self.rented_rooms[self.group_of_node(node)].unbook(slot)
                node.idle_since = max(node.idle_since, at)
                self.touch_node(node)
        if self._moved_devices:
            self._hand_over_moved_devices(attempt)

    def _hand_over_moved_devices(self, ended: Attempt) -> None:
        """Let the nodes that a reload gave this attempt's GPUs to use them from now on."""
        for moved in self._moved_devices.pop(ended.id, ()):
            if any(moved in slots for slots in self._moved_devices.values()):
                continue
            rooms, devices = self._owned[moved.node]
            self._owned[moved.node] = rooms, devices + moved.devices
            if not is_in_use(moved, self.attempts.values()):
                rooms.unbook(moved)

    def review_attempt(self, attempt: Attempt, at: float | None) -> None:
        reviews = self.attempt_reviews
        if attempt.review_at is not None:
            del reviews[bisect_left(reviews, (attempt.review_at, attempt.id))]
        if at is not None:
            insort(reviews, (at, attempt.id))
        attempt.review_at = at

    def _need(self, demand: SchedulingClass) -> Need:
        return Need(tuple(self.route(demand).homes), demand.nodes)

    def stop_waiting(self, attempt: Attempt) -> None:
        if self.unlaunched.pop(attempt.id, None) and attempt.market != "owned":
            for need, names in self.homeward.items():
                if attempt.id in names:
                    names.remove(attempt.id)
                    if not names:
                        del self.homeward[need]
                    return

    def _tally_attempt(self, attempt: Attempt, sign: int) -> None:
        team = self.demands[attempt.workload].team
        self.team_gpus[team] += sign * attempt.gpus
        if attempt.pool in self.shared:
            self.stale_rooms.add(attempt.pool)
        if sign < 0:
            del self.team_attempts[team][attempt.id]
            self.owing.pop(attempt.id, None)
            return
        self.team_attempts[team][attempt.id] = attempt
        if attempt.ingress_cost or attempt.egress_cost:
            self.owing[attempt.id] = attempt

    def index_node(self, node: Node) -> None:
        self.attempts_on[node.id] = {}
        self.nodes_of[node.team][node.id] = node
        self._tally_node(node, 1)
        if not node.closed:
            group = self.group_of_node(node)
            self.rented_rooms.setdefault(group, CapacityIndex(node.offer.shape)).add(node.id)
        self.schedule_review(node)

    def close_node(self, node: Node, reason: str) -> None:
        if not node.closed:
            rooms = self.rented_rooms[group := self.group_of_node(node)]
            rooms.remove(node.id)
            if node.capped and not rooms.free:
                del self.rented_rooms[group]
        if not node.leaving:
            node.closed = reason

    def drop_node(self, node: Node) -> None:
        self.journal.nodes[node.id] = node
        self._cancel_review(node)
        self._tally_node(node, -1)
        del self.nodes[node.id], self.attempts_on[node.id], self.nodes_of[node.team][node.id]

    def _tally_node(self, node: Node, sign: int) -> None:
        self.rented_gpus[node.offer.pool] += sign * node.offer.shape.gpus
        self.rented_cpu_nodes[node.offer.pool] += sign * (not node.offer.shape.gpus)

    def touch_node(self, node: Node) -> None:
        self.journal.nodes[node.id] = node
        self.schedule_review(node)

    def _cancel_review(self, node: Node) -> None:
        self.idle_nodes.pop(node.id, None)
        if (old := self._review_of.pop(node.id, None)) is not None:
            del self.reviews[bisect_left(self.reviews, (old, node.id))]

    def schedule_review(self, node: Node) -> None:
        self._cancel_review(node)
        if not node.closed and not self.attempts_on[node.id]:
            self.idle_nodes[node.id] = node
        if (due := self.review_time(node)) is not None:
            self._review_of[node.id] = due
            insort(self.reviews, (due, node.id))

    def review_time(self, node: Node) -> float | None:
        """When the node next needs a renewal, a drain or a release."""
        if node.leaving or (node.closed and not self.attempts_on[node.id]):
            return None
        if self.attempts_on[node.id]:
            # A launch is retried identically, so its lease stands until the outcome is known.
            return node.drain_at if node.phase == "launching" else min(node.renew_at, node.drain_at)
        if node.phase != "ready" or node.capped:  # No other workload could use it.
            return node.idle_since
        idle_timeout = self.fleet.config.pools[node.offer.pool].idle_timeout
        return min(node.idle_since + idle_timeout, node.drain_at)


def payer_of_node(node: Node) -> Payer:
    return Payer(node.team, node.serves, node.capped)


def end_of(attempt: Attempt) -> End:
    return attempt.expected_end if attempt.estimated else 0, attempt.task, attempt.slots
