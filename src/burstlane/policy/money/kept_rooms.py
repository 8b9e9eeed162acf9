"""Adds up how much of each cap, quota and budget is kept for paused jobs.

A pause must not make a job pass its lane's `max_wait`, and home may stay full for longer than that.
So from the moment that a job is asked to save until it is home again, other work leaves room for
it to finish on on-demand nodes.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

from burstlane.model.fleet import Offer
from burstlane.model.money import charge
from burstlane.model.plan import Room
from burstlane.policy.eligibility.payers import BudgetScope, payer_of
from burstlane.policy.money.estimates import RemainingWork, work_left, work_left_now
from burstlane.policy.state.records import Attempt
from burstlane.policy.state.view import StateView


def room_on(offer: Offer, nodes: int, gpus_each: int, fixed_cost: int) -> Room | None:
    """Return the room for a task on this offer, or None if such nodes can't be counted on."""
    if offer.market == "spot" or offer.prepaid:
        return None
    return Room(
        pool=offer.pool,
        gpus=offer.shape.gpus * nodes,
        cpu_nodes=0 if offer.shape.gpus else nodes,
        quota_gpus=gpus_each * nodes,
        price=offer.most_per_hour * nodes,
        fixed_cost=fixed_cost,
    )


def money_for(room: Room, work: RemainingWork, paid_price: int = 0) -> int:
    """Return what finishing in the room would cost, beyond a price that is earmarked already."""
    if paid_price >= room.price:
        return 0
    return room.fixed_cost + charge(room.price - paid_price, work.seconds + work.margin_s)


class KeptRooms:
    """The rooms that are kept while one plan is made. Each total is counted on first use."""

    def __init__(self, state: StateView, now: float) -> None:
        self._state, self._now, self._rooms = state, now, dict(state.pauses.rooms)
        for clearing in state.pauses.clearings.values():
            self._rooms.update(pair for pair in clearing.rooms if pair[0] in state.tasks)
        self._planned: dict[str, list[Offer]] = {}  # The plan rents these nodes for these tasks.
        self._under_caps: dict[str, tuple[int, int]] = {}
        self._of_quotas: dict[str, int] = {}
        self._of_budgets: dict[BudgetScope, int] = {}

    def __contains__(self, task: str) -> bool:
        return task in self._rooms

    def __iter__(self) -> Iterator[str]:
        return iter(self._rooms)

    # What is kept.

    @cached_property
    def at_most(self) -> tuple[int, int]:
        """Return a bound on `under_cap` for any pool, which is far quicker to find."""
        rooms = self._rooms.values()
        return sum(room.gpus for room in rooms), sum(room.cpu_nodes for room in rooms)

    def under_cap(self, pool: str) -> tuple[int, int]:
        """Return the GPUs, and the nodes without GPUs, that are kept under the pool's caps."""
        if pool not in self._under_caps:
            rooms = [
                room
                for task, room in self._rooms.items()
                if room.pool == pool and all(offer.pool != pool for offer in self._nodes(task))
            ]
            gpus, cpu_nodes = (room.gpus for room in rooms), (room.cpu_nodes for room in rooms)
            self._under_caps[pool] = sum(gpus), sum(cpu_nodes)
        return self._under_caps[pool]

    def of_quota(self, team: str) -> int:
        """Return the GPUs that are kept of the team's quota. A task that runs counts already."""
        state = self._state
        if team not in self._of_quotas:
            self._of_quotas[team] = sum(
                room.quota_gpus
                for task, room in self._rooms.items()
                if task in state.queue and task not in self._planned
                if state.queue.sub_queue_of(task).scheduling_class.team == team
            )
        return self._of_quotas[team]

    def of_budget(self, scope: BudgetScope) -> int:
        """Return the money that is kept of a budget. It counts in each month."""
        if scope not in self._of_budgets:
            self._of_budgets[scope] = sum(self._money(task, scope) for task in self._rooms)
        return self._of_budgets[scope]

    def _money(self, name: str, scope: BudgetScope) -> int:
        state, task, attempt = self._state, self._state.tasks[name], self._attempt(name)
        workload = state.workloads[task.workload]
        if not scope.includes(payer_of(workload.job)):
            return 0
        work = work_left_now(state, attempt, self._now) if attempt else None
        work = work or work_left(state, workload, task)
        paid_price = sum(offer.most_per_hour for offer in self._nodes(name))
        return money_for(self._rooms[name], work, paid_price)

    def _attempt(self, task: str) -> Attempt | None:
        """Return the task's launched attempt, or else the one that waits for its nodes."""
        attempts, number = self._state.attempts, self._state.tasks[task].attempts
        return attempts.get(f"{task}.{number}") or attempts.get(f"{task}.{number + 1}")

    def _nodes(self, task: str) -> list[Offer]:
        """Return the offer of each rented node that the task has, unless it is losing them."""
        if task in self._planned:
            return self._planned[task]
        attempt = self._attempt(task)
        if not attempt or attempt.stop_reason:
            return []
        nodes = [self._state.nodes.get(slot.node) for slot in attempt.slots]
        offers = [node.offer for node in nodes if node and not node.leaving]
        return offers if len(offers) == len(nodes) else []

    # What the plan changes.

    def keep(self, task: str, room: Room) -> None:
        self._rooms[task] = room
        self._recount()

    def give_up(self, task: str) -> None:
        self._rooms.pop(task, None)
        self._recount()

    def note_rented(self, task: str, offer: Offer, nodes: int) -> None:
        self._planned[task] = [offer] * nodes
        self._recount()

    @contextmanager
    def lifted(self, tasks: Iterable[str]) -> Iterator[None]:
        """Keep nothing for these tasks for a moment, so that their room can be used."""
        rooms = {task: self._rooms.pop(task) for task in list(tasks)}
        self._recount()
        yield
        self._rooms |= rooms
        self._recount()

    def _recount(self) -> None:
        vars(self).pop("at_most", None)
        for totals in (self._under_caps, self._of_quotas, self._of_budgets):
            totals.clear()
