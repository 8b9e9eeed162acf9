"""Attempts and tickets, as their engines know them."""

from typing import NamedTuple

from burstlane.engines.engine import Run
from burstlane.model.events import Submission
from burstlane.model.fleet import Market
from burstlane.model.plan import Slot, Staging
from burstlane.policy.state.records import Attempt, Ticket


class Placement(NamedTuple):
    """What an order is made from. It never changes, so any thread may read it."""

    run: Run
    attempt: str
    task: str
    number: int
    pool: str
    market: Market
    slots: tuple[Slot, ...]
    stagings: tuple[Staging, ...]
    # For a ticket: a node of the kind that it needs.
    like: str | None = None


def run_of(attempt: Attempt, job: Submission) -> Run:
    nodes = () if attempt.ticket else tuple(slot.node for slot in attempt.slots)
    adopted = job.adopted[1] if job.adopted else None
    return Run(attempt.ticket or attempt.id, job.team, len(attempt.slots), nodes, adopted)


def run_of_ticket(ticket: Ticket) -> Run:
    return Run(ticket.key, ticket.team, len(ticket.request.slots), (), ticket.adopted)


def placement_of(it: Attempt, job: Submission) -> Placement:
    where = (it.pool, it.market, it.slots, it.stagings)
    return Placement(run_of(it, job), it.id, it.task, it.number, *where)


def placement_of_ticket(ticket: Ticket) -> Placement:
    it, run = ticket.request, run_of_ticket(ticket)
    return Placement(
        run,
        ticket.attempt,
        it.task,
        ticket.number,
        it.pool,
        "owned",
        it.slots,
        it.stagings,
        it.like,
    )
