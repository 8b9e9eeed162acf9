"""Tickets: places in a cluster's own queue.

A task has at most one. It keeps it while it waits and while rented nodes boot, and gives it up
only when another place is ready. It becomes an attempt, and is booked, once the engine starts it.
"""

from burstlane.model.plan import Enqueue, Slot
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.records import Attempt, Ticket


def issue(state: ClusterState, action: Enqueue) -> Ticket:
    task = state.tasks[action.task]
    job, number = state.workloads[task.workload].job, task.attempts + 1
    key = f"{task.id}.{number}-{state.count('tickets')}"
    ticket = Ticket(key, number, job.team, job.adopted and job.adopted[1], action)
    state.save_ticket(ticket)
    return ticket


def enqueue(state: ClusterState, action: Enqueue) -> None:
    """The same plan may have started the task elsewhere."""
    task = state.tasks[action.task]
    begun = f"{task.id}.{task.attempts}" in state.attempts
    if not begun and task.id not in state.tickets:
        issue(state, action)


def withdraw(state: ClusterState, task: str) -> None:
    if (ticket := state.tickets.get(task)) and not ticket.withdrawing:
        ticket.withdrawing = True
        state.save_ticket(ticket)


def holds_back(state: ClusterState, attempt: Attempt, at: float) -> bool:
    """Whether an attempt whose place is ready has to wait, for its engine or for a withdrawal."""
    ticket, pool = state.tickets.get(attempt.task), state.fleet.config.pools[attempt.pool]
    if ticket and (ticket.withdrawing or ticket.request.pool != attempt.pool):
        withdraw(state, attempt.task)
        return True
    if attempt.ticket or not pool.shared:
        return False
    if ticket is None:
        slots = tuple(Slot("", tuple(range(len(it.devices))), *it[2:]) for it in attempt.slots)
        seconds = max(attempt.expected_end - at, 0)
        costs = attempt.stagings, attempt.egress_cost
        like = attempt.slots[0].node
        ticket = issue(state, Enqueue(attempt.task, attempt.pool, slots, like, seconds, *costs))
    ticket.due_at = ticket.due_at or at + pool.start_within
    state.save_ticket(ticket)
    return True
