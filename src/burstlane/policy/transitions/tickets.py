"""Issues and withdraws tickets, which are places in a cluster's own queue.

A task has at most one. It keeps it while it waits and while rented nodes boot, and gives it up
only when another place is ready. It becomes an attempt, and is booked, once the engine starts it.
"""

from dataclasses import replace

from burstlane.model.plan import Enqueue, Slot
from burstlane.policy.state.records import Attempt, Ticket
from burstlane.policy.state.state import State


def issue(state: State, action: Enqueue) -> Ticket:
    """Give the task a new ticket, with a key that has never been used."""
    task = state.tasks[action.task]
    job, number = state.workloads[task.workload].job, task.attempts + 1
    key = f"{task.id}.{number}-{state.facts.count('tickets')}"
    ticket = Ticket(key, number, job.team, job.native_id(task.id), action)
    state.tickets.save(ticket)
    return ticket


def enqueue(state: State, action: Enqueue) -> None:
    """Issue a ticket, unless the task has one or the same plan has started it elsewhere."""
    task = state.tasks[action.task]
    begun = f"{task.id}.{task.attempts}" in state.attempts
    if not begun and task.id not in state.tickets:
        issue(state, action)


def withdraw(state: State, task: str) -> None:
    """Mark the task's ticket, if it has one, to be taken out of the cluster's queue."""
    if (ticket := state.tickets.get(task)) and not ticket.withdrawing:
        state.tickets.save(replace(ticket, withdrawing=True))


def holds_back(state: State, attempt: Attempt, at: float) -> bool:
    """Return whether an attempt whose place is ready has to wait, for its engine or a withdrawal.

    This also issues the ticket, or begins the withdrawal, that the attempt then waits for.
    """
    ticket, pool = state.tickets.get(attempt.task), state.fleet.config.pools[attempt.pool]
    if ticket and (ticket.withdrawing or ticket.request.pool != attempt.pool):
        withdraw(state, attempt.task)
        return True
    if attempt.ticket or not pool.shared:
        return False
    if ticket is None:
        slots = tuple(
            Slot("", tuple(range(len(slot.devices))), *slot[2:]) for slot in attempt.slots
        )
        seconds = max(attempt.expected_end - at, 0)
        costs = attempt.stagings, attempt.egress_cost
        like = attempt.slots[0].node
        ticket = issue(state, Enqueue(attempt.task, attempt.pool, slots, like, seconds, *costs))
    state.tickets.save(
        replace(
            ticket,
            due_at=ticket.due_at or at + state.fleet.config.owned_pool(attempt.pool).start_within,
        )
    )
    return True
