"""The two records that the scheduler works with: a task's request, and a candidate place for it."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field

from burstlane.model.fleet import Market
from burstlane.model.plan import Slot
from burstlane.model.units import HOUR
from burstlane.policy.eligibility.payers import Payer, payer_of
from burstlane.policy.eligibility.pools import Eligibility, OfferFit, OwnedFit
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.money.estimates import RemainingWork, Transfer, work_left
from burstlane.policy.money.funds import Shortfall, TimedRate
from burstlane.policy.scheduler.obstacles import Effect, Obstacle
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.queue import QueueEntry, SubQueue
from burstlane.policy.state.records import Task, Workload

# Shards and trials up to this long go to spot even with no checkpoint: little is lost with one.
SHORT_TASK_S = HOUR
# In a queue entry that is used as a search key, this sorts after every real number of its field.
LAST = 2**62


@dataclass(slots=True)
class Request:
    """One task that needs a place, with everything that is known about it."""

    workload: Workload
    task: Task
    scheduling_class: SchedulingClass
    eligibility: Eligibility
    work: RemainingWork
    backlog: int = 1
    """How many tasks wait in its sub-queue, from this one onwards."""
    bursting: int = 1
    """How many of those have waited long enough to burst."""
    own_gpus: int = 0
    """The GPUs that already count against the team's quota for this task, as for its ticket."""
    passed_over_by: str | None = None
    """A shared pool whose engine has left it waiting, although there seemed to be capacity."""
    payer: Payer = field(init=False)

    def __post_init__(self) -> None:
        self.payer = payer_of(self.workload.job)

    @property
    def nodes(self) -> int:
        return self.scheduling_class.nodes

    @property
    def team(self) -> str:
        return self.scheduling_class.team

    @property
    def has_deadline(self) -> bool:
        return self.workload.job.spec.deadline is not None

    @property
    def deadline_at(self) -> float:
        """Return when the workload has to be finished, which is infinite if it has no deadline."""
        job = self.workload.job
        return job.submitted_at + (job.spec.deadline or math.inf)


@dataclass(slots=True)
class Candidate:
    """One place where a task could run, with its expected cost and any obstacle in the way."""

    pool: str
    market: Market
    transfer: Transfer
    expected_end: float
    cost: int
    """What choosing it should add to the bill."""
    fixed_cost: int
    """What a budget has to cover beside the nodes' time: transfers, and the egress reserve."""
    obstacle: Obstacle | None = None
    slots: tuple[Slot, ...] = ()
    """Its slots on nodes that exist. There are none if nodes would have to be rented."""
    home: OwnedFit | None = None
    """The owned nodes that it would use. A candidate has either this or `fit`."""
    fit: OfferFit | None = None
    """The offer that it would use."""
    rates: tuple[TimedRate, ...] = ()
    """The nodes' time that a budget has to cover, if one applies."""
    shortfall: Shortfall | None = None
    """What that budget lacks."""
    egress_reserve: int = 0
    """The part of `fixed_cost` that is only held, in case its checkpoint has to go home."""

    @property
    def is_prepaid(self) -> bool:
        return self.fit is not None and self.fit.offer.prepaid is not None

    @property
    def is_at_hand(self) -> bool:
        """Return whether it is rented or reserved already. Such places go before new rentals."""
        return bool(self.slots) or self.is_prepaid

    @property
    def gpus_each(self) -> int:
        """Return how many GPUs the task would use on each of its nodes."""
        place = self.home or self.fit
        return place.resources.gpus if place else 0

    def has_effect(self, effect: Effect) -> bool:
        """Return whether it has an obstacle, and the table gives that obstacle this effect."""
        return self.obstacle is not None and effect in self.obstacle.effects


def request_at(snapshot: Snapshot, sub_queue: SubQueue, position: int) -> Request:
    """Return the request of the task at this position of the sub-queue."""
    state, entries, eligibility = snapshot.state, sub_queue.entries, sub_queue.eligibility
    entry = entries[position]
    task = state.tasks[entry.task]
    workload = state.workloads[task.workload]
    # Entries sort by age, so those that have waited long enough to burst lie together.
    waited_since = max(snapshot.now - eligibility.lane.max_wait, entry.ready_at)
    end_of_bursting = bisect_right(entries, QueueEntry(entry.lateness, waited_since, LAST, 0, ""))
    request = Request(
        workload,
        task,
        sub_queue.scheduling_class,
        eligibility,
        work_left(state, workload, task),
        backlog=len(entries) - position,
        bursting=end_of_bursting - position,
    )
    if ticket := state.tickets.get(task.id):
        request.own_gpus = sum(len(slot.devices) for slot in ticket.request.slots)
    return request


def request_of_queued(snapshot: Snapshot, task: str) -> Request:
    queue = snapshot.state.queue
    return request_at(snapshot, queue.sub_queue_of(task), queue.position_of(task))


def may_use_spot(scheduling_class: SchedulingClass, work: RemainingWork) -> bool:
    """Return whether a reclaim would cost the task little, or its owner has accepted the risk."""
    is_short_task = scheduling_class.one_of_many and work.seconds <= SHORT_TASK_S
    return scheduling_class.checkpoints or is_short_task or scheduling_class.market == "spot"
