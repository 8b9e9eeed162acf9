"""The part of the state that holds the rented nodes and their free capacity."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from typing import Any

from burstlane.model.config.config import Config
from burstlane.policy.eligibility.capacity import CapacityIndex
from burstlane.policy.eligibility.payers import Payer, rented_capacity_key
from burstlane.policy.state.editors import NodeEditor
from burstlane.policy.state.phases import NODE_LIFECYCLE, NodePhase
from burstlane.policy.state.records import Attempt, Node
from burstlane.policy.state.table import RecordTable


def payer_of_node(node: Node) -> Payer:
    """Return whose budgets the node's cost counts against."""
    return Payer(node.team, node.serves, node.capped)


class Nodes(RecordTable[Node]):
    """The rented nodes that are not yet gone, by id."""

    def reindex(self, config: Config) -> None:
        """Index the nodes as if they were empty. `book` then has to follow for each attempt."""
        self.by_team: defaultdict[str, dict[str, Node]] = defaultdict(dict)
        self.attempts_on: dict[str, dict[str, Attempt]] = {}
        """The attempts that hold a slot on each node, by the node's id and then their own."""
        self.capacity: dict[tuple[str, str], CapacityIndex] = {}
        """The free capacity on the nodes that take work, by `capacity_key`."""
        self.idle: dict[str, Node] = {}
        """The nodes that take work and have none."""
        self.reviews: list[tuple[float, str]] = []
        """When a node next needs a renewal, a drain or a release, and its id, soonest first."""
        self.gpus_by_pool: Counter[str] = Counter()
        self.cpu_nodes_by_pool: Counter[str] = Counter()
        """How many nodes without GPUs each pool has."""
        self._config = config
        self._review_times: dict[str, float] = {}
        for node in self.values():
            self._index(node)

    def capacity_key(self, node: Node) -> tuple[str, str]:
        """Return the tenant and the offer that this node shares with interchangeable ones."""
        return rented_capacity_key(self._config, payer_of_node(node), node.offer.key)

    def add(self, node: Node) -> None:
        self._put(node.id, node)
        self._writable(node)
        self._index(node)

    def edit(self, node: Node) -> NodeEditor:
        """Journal the node, and return it with its fields open to assignment."""
        self._recorder.journal.nodes[node.id] = node
        return node  # type: ignore[return-value]

    def set_phase(self, node: Node, phase: NodePhase) -> None:
        NODE_LIFECYCLE.check(node.id, node.phase, phase)
        self._writable(node).phase = phase

    def close(self, node: Node, reason: str) -> None:
        """Keep new work off the node. A node that is already leaving keeps its first reason."""
        if not node.closed:
            key = self.capacity_key(node)
            capacity = self.capacity[key]
            capacity.remove(node.id)
            if node.capped and not capacity.free:
                del self.capacity[key]
        if not node.leaving:
            self._writable(node).closed = reason

    def remove(self, node: Node) -> None:
        """Remove a node that is closed and gone."""
        self._writable(node)
        self._cancel_review(node)
        self._count(node, -1)
        self._delete(node.id)
        del self.attempts_on[node.id], self.by_team[node.team][node.id]

    def book(self, attempt: Attempt) -> None:
        """Give the attempt its slots, on those of its nodes that are not gone."""
        for slot in attempt.slots:
            if node := self.get(slot.node):
                self.attempts_on[node.id][attempt.id] = attempt
                if not node.closed:
                    self.capacity[self.capacity_key(node)].book(slot)
                self.schedule_review(node)

    def unbook(self, attempt: Attempt, at: float) -> None:
        """Free the attempt's slots, on those of its nodes that are not gone."""
        for slot in attempt.slots:
            if node := self.get(slot.node):
                del self.attempts_on[node.id][attempt.id]
                if not node.closed:
                    self.capacity[self.capacity_key(node)].unbook(slot)
                self.edit(node).idle_since = max(node.idle_since, at)
                self.schedule_review(node)

    def schedule_review(self, node: Node) -> None:
        """Work out afresh whether the node is idle, and when the scheduler has to look at it."""
        self._cancel_review(node)
        if not node.closed and not self.attempts_on[node.id]:
            self.idle[node.id] = node
        if (due := self._review_time(node)) is not None:
            self._review_times[node.id] = due
            insort(self.reviews, (due, node.id))

    def _writable(self, node: Node) -> Any:
        """Journal the node, and return it with every field open to assignment."""
        self._recorder.journal.nodes[node.id] = node
        return node

    def _index(self, node: Node) -> None:
        self.attempts_on[node.id] = {}
        self.by_team[node.team][node.id] = node
        self._count(node, 1)
        if not node.closed:
            key = self.capacity_key(node)
            self.capacity.setdefault(key, CapacityIndex(node.offer.shape)).add(node.id)
        self.schedule_review(node)

    def _count(self, node: Node, sign: int) -> None:
        self.gpus_by_pool[node.offer.pool] += sign * node.offer.shape.gpus
        self.cpu_nodes_by_pool[node.offer.pool] += sign * (not node.offer.shape.gpus)

    def _cancel_review(self, node: Node) -> None:
        self.idle.pop(node.id, None)
        if (due := self._review_times.pop(node.id, None)) is not None:
            del self.reviews[bisect_left(self.reviews, (due, node.id))]

    def _review_time(self, node: Node) -> float | None:
        """Return when the node next needs a renewal, a drain or a release."""
        busy = bool(self.attempts_on[node.id])
        if node.leaving or (node.closed and not busy):
            return None
        if busy:
            # A launch is retried identically, so its lease stands until the outcome is known.
            return node.drain_at if node.phase == "launching" else min(node.renew_at, node.drain_at)
        if node.phase != "ready" or node.capped:  # No other workload could use it.
            return node.idle_since
        idle_timeout = self._config.burst_pool(node.offer.pool).idle_timeout
        return min(node.idle_since + idle_timeout, node.drain_at)
