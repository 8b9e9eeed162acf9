"""A plan in the making: the state as it would be after the actions so far, without touching it."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from burstlane.model.fleet import Offer
from burstlane.model.plan import Enqueue, Plan, Release, Slot, Start
from burstlane.policy.eligibility.capacity import CapacityIndex
from burstlane.policy.eligibility.payers import BudgetScope, Payer, tenant_of
from burstlane.policy.eligibility.pools import OwnedFit, within_cap
from burstlane.policy.eligibility.scheduling_class import Resources, SchedulingClass
from burstlane.policy.money.funds import Funds, TimedRate, covered_until
from burstlane.policy.state.cluster_state import ClusterState, End
from burstlane.policy.state.records import Attempt, Node, Workload


def can_be_recalled(demand: SchedulingClass) -> bool:
    return demand.kind == "job" and demand.checkpoints


class Hold:
    """Of a quota or a cap, for earlier work. It is worked out only if later work could start."""

    def __init__(self, task: str, reckon: Callable[[], tuple[float, int]]) -> None:
        """`reckon` gives when the earlier work can start, and the GPUs to spare beside it."""
        self.task, self._reckon, self.taken = task, reckon, 0

    @cached_property
    def _reckoned(self) -> tuple[float, int]:
        return self._reckon()

    @property
    def opens_at(self) -> float:
        return self._reckoned[0]

    def admits(self, gpus: int, end: float) -> bool:
        return end <= self.opens_at or self.taken + gpus <= self._reckoned[1]


class Snapshot:
    # False in a first pass over the queue, which serves teams within their own quotas.
    borrowing = True

    def __init__(self, state: ClusterState, now: float) -> None:
        self.state, self.now, self.config = state, now, state.fleet.config
        self.plan = Plan(now)
        # For each owned pool, the first demand that can go nowhere else and is being overtaken.
        self.blockers: dict[str, tuple[OwnedFit, int, str]] = {}
        self.holds: dict[str, tuple[float, Collection[str]]] = {}
        self.quota_holds: dict[str, Hold] = {}  # by team
        self.cap_holds: dict[str, Hold] = {}  # by pool
        # For each owned node that is being cleared, what is waiting to move in.
        self.claims: dict[str, list[Resources]] = {}
        # For each cap or quota, each queued workload's share of it and length. Filled on demand.
        self.crowds: dict[tuple[str, str], dict[str, tuple[float, float]]] = {}
        self.released: set[str] = set()
        self.ready_at: dict[str, float] = {}  # of the nodes that this plan rents
        self._home_rooms: dict[str, CapacityIndex] = {}
        self._rented_rooms: dict[tuple[str, str], CapacityIndex] = {}
        self._ends: dict[str, list[End]] = {}
        self._covered: dict[str, float] = {}
        self._rented: dict[str, tuple[int, int]] = {}
        self._team_gpus: dict[str, int] = {}
        self._queued: Counter[str] | None = None
        if state.shared:
            state.count_shared_rooms()
            # The engine may start a ticket at any moment, so it counts against the team's quota.
            for ticket in state.tickets.values():
                if ticket.attempt not in state.attempts:
                    self.count_gpus(ticket.team, ticket.request.slots)

    @cached_property
    def funds(self) -> Funds:
        return Funds(self.state, self.now)

    @cached_property
    def sharers(self) -> dict[tuple[BudgetScope, bool], int]:
        """How many nodes draw on a limit: all of them, or those that serve."""
        return {}

    @cached_property
    def prepaid_nodes(self) -> Counter[str]:
        """By offer, the nodes on reservations, with those that this plan rents."""
        offers = (node.offer for node in self.state.nodes.values())
        return Counter(offer.key for offer in offers if offer.prepaid)

    @cached_property
    def leaving(self) -> list[Attempt]:
        """Those that have been told to stop, by this plan too."""
        return [it for it in self.state.attempts.values() if it.stop_reason]

    @cached_property
    def _borrowed(self) -> int:
        return sum(
            max(self.team_gpus(name) - (team.gpu_quota or 0), 0)
            for name, team in self.config.teams.items()
            if team.borrow
        )

    @cached_property
    def _firm(self) -> dict[str, int]:
        return {}

    @cached_property
    def displaced(self) -> set[str]:
        return set()

    @cached_property
    def wanted(self) -> defaultdict[str, int]:
        """By team, the GPUs for which its work waits."""
        return defaultdict(int)

    def wake(self, at: float) -> None:
        if self.now < at and (self.plan.wake_at is None or at < self.plan.wake_at):
            self.plan.wake_at = at

    def warn(self, workload: Workload, message: str) -> None:
        if message not in workload.warnings:
            self.plan.warnings.append((workload.job.id, message))

    def alert(self, key: str, kind: str, message: str, **about: str | None) -> None:
        if self.state.audited and key not in self.state.alerted.values:
            self.plan.alerts += ((key, kind, message, about),)

    # Reading

    def home_rooms(self, home: OwnedFit) -> CapacityIndex:
        return self._home_rooms.get(home.group) or self.state.home_rooms[home.group]

    def rented_rooms(self, payer: Payer, offer: Offer) -> CapacityIndex | None:
        group = self._group(payer, offer)
        return self._rented_rooms.get(group) or self.state.rented_rooms.get(group)

    def ends(self, pool: str) -> list[End]:
        return self._ends.get(pool) or self.state.ends[pool]

    def attempts_of(self, team: str) -> Iterable[Attempt]:
        return self.state.team_attempts[team].values()

    def most_per_hour(self, node: str, offer: Offer) -> int:
        return (self.state.nodes[node].offer if node in self.state.nodes else offer).most_per_hour

    def covered_until(self, node: str) -> float:
        return self._covered.get(node) or covered_until(self.state, self.state.nodes[node])

    def rented(self, pool: str) -> tuple[int, int]:
        """The GPUs, and the nodes without GPUs, that count against the pool's caps."""
        state = self.state
        return self._rented.get(pool) or (state.rented_gpus[pool], state.rented_cpu_nodes[pool])

    def within_cap(self, offer: Offer, nodes: int) -> bool:
        return within_cap(self.config, offer, nodes, *self.rented(offer.pool))

    def team_gpus(self, team: str) -> int:
        return self.state.team_gpus[team] + self._team_gpus.get(team, 0)

    def queued_at_engines(self) -> Counter[str]:
        """By pool, the tickets that are not about to start."""
        if self._queued is None:
            waiting = (it for it in self.state.tickets.values() if (it.due_at or 0) <= self.now)
            self._queued = Counter(ticket.request.pool for ticket in waiting)
        return self._queued

    def within_quota(self, demand: SchedulingClass, gpus_per_node: int, own_gpus: int = 0) -> bool:
        """`own_gpus` are counted for this very task already."""
        team = self.config.teams.get(demand.team)
        if team is None or team.gpu_quota is None or not gpus_per_node:
            return True
        more = gpus_per_node * demand.nodes - own_gpus
        held = self.team_gpus(demand.team)
        if held + more <= team.gpu_quota:
            return True
        if not self.borrowing or held + more > team.gpu_quota + team.borrow:
            return False
        # What can't be recalled by checkpoint has to fit in the team's own quota.
        if not can_be_recalled(demand) and self._firm_gpus(demand.team) + more > team.gpu_quota:
            return False
        return held + more - max(held, team.gpu_quota) <= self.idle_quota(but=demand.team)

    def _firm_gpus(self, team: str) -> int:
        state = self.state
        if team not in self._firm:
            ours = self.attempts_of(team)
            firm = (it for it in ours if not can_be_recalled(state.demands[it.workload]))
            self._firm[team] = sum(it.gpus for it in firm)
        tickets = (it.request for it in state.tickets.values() if it.attempt not in state.attempts)
        planned = (it for it in self.plan.actions if isinstance(it, Start | Enqueue))
        gpus = {
            it.task: len(it.slots) * len(it.slots[0].devices)
            for it in (*tickets, *planned)
            if it.task in state.tasks
            and (demand := state.demands[state.tasks[it.task].workload]).team == team
            and not can_be_recalled(demand)
        }
        return self._firm[team] + sum(gpus.values())

    def idle_quota(self, but: str | None = None, *, counting_wants: bool = True) -> int:
        """What could still be borrowed. Below zero, some has to be given back."""
        offered = 0
        for name, team in self.config.teams.items():
            if team.gpu_quota and name != but:
                wanted = self.wanted[name] if counting_wants else 0
                idle = max(team.gpu_quota - self.team_gpus(name) - wanted, 0)
                offered += idle if team.lend is None else min(idle, team.lend)
        return offered - self.borrowed_gpus()

    def borrowed_gpus(self) -> int:
        return self._borrowed

    # Writing

    def reserve(self, payer: Payer, amount: int) -> None:
        if amount:
            self.funds.take(payer, (), amount)

    def cover(self, payer: Payer, node: str, price: int, until: float) -> None:
        before = self.covered_until(node)
        if until > before:
            self._covered[node] = until
            if self.state.limits(payer):
                self.funds.take(payer, [TimedRate(price, before, until)], 1)

    def book_home(self, team: str, home: OwnedFit, end: End) -> None:
        group = home.group
        if group not in self._home_rooms:
            self._home_rooms[group] = self.state.home_rooms[group].copy()
        if home.pool not in self._ends:
            self._ends[home.pool] = self.state.ends[home.pool].copy()
        insort(self._ends[home.pool], end)
        self._book(team, self._home_rooms[group], end[2])

    def book_rented(self, payer: Payer, offer: Offer, slots: tuple[Slot, ...]) -> None:
        self._book(payer.team, self._own_rented_rooms(self._group(payer, offer), offer), slots)

    def add_nodes(self, payer: Payer, offer: Offer, count: int, until: float) -> tuple[str, ...]:
        first = (self.state.counters.get("nodes") or 0) + len(self.ready_at) + 1
        suffix = self.state.fleet.installation[:4]
        names = tuple(f"{offer.pool}-{first + index}-{suffix}" for index in range(count))
        for name in names:
            self._own_rented_rooms(self._group(payer, offer), offer).add(name)
            self.ready_at[name], self._covered[name] = self.now + offer.boot_s, until
        if offer.prepaid:
            self.prepaid_nodes[offer.key] += count
        gpus, cpu_nodes = self.rented(offer.pool)
        each = offer.shape.gpus
        self._rented[offer.pool] = gpus + count * each, cpu_nodes + count * (not each)
        if self.state.limits(payer):
            self.funds.take(payer, [TimedRate(offer.most_per_hour, self.now, until)] * count)
        return names

    def release(self, name: str, reason: str) -> None:
        self.keep_new_work_off(self.state.nodes[name])
        self.released.add(name)
        self.plan.actions.append(Release(name, reason))

    def keep_new_work_off(self, node: Node) -> None:
        """Leave the node's free room out of this plan."""
        if not node.closed:
            rooms = self._own_rented_rooms(self.state.group_of_node(node), node.offer)
            if node.id in rooms.free:
                rooms.remove(node.id)

    def _group(self, payer: Payer, offer: Offer) -> tuple[str, str]:
        apart = payer.serves or payer.capped
        return tenant_of(self.config, payer) if apart else payer.team, offer.key

    def _own_rented_rooms(self, group: tuple[str, str], offer: Offer) -> CapacityIndex:
        if group not in self._rented_rooms:
            rooms = self.state.rented_rooms.get(group)
            self._rented_rooms[group] = rooms.copy() if rooms else CapacityIndex(offer.shape)
        return self._rented_rooms[group]

    def _book(self, team: str, rooms: CapacityIndex, slots: tuple[Slot, ...]) -> None:
        for slot in slots:
            rooms.book(slot)
        self.count_gpus(team, slots)

    def count_gpus(self, team: str, slots: tuple[Slot, ...], sign: int = 1) -> None:
        gpus = sign * len(slots) * len(slots[0].devices)
        self._team_gpus[team] = self._team_gpus.get(team, 0) + gpus
        vars(self).pop("_borrowed", None)
