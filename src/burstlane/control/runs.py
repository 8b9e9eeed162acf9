"""This module describes attempts and tickets as their engines know them."""

from typing import NamedTuple

from burstlane.engines.engine import Run
from burstlane.model.events import Submission
from burstlane.model.fleet import Market
from burstlane.model.plan import Slot, Staging
from burstlane.policy.state.records import Attempt, Ticket


class Placement(NamedTuple):
    """A placement is what an order is made from. It never changes, so any thread may read it."""

    run: Run
    attempt: str
    task: str
    number: int
    pool: str
    market: Market
    slots: tuple[Slot, ...]
    stagings: tuple[Staging, ...]
    # For a ticket, this is a node of the kind that it needs.
    like: str | None = None


def run_of(attempt: Attempt, job: Submission) -> Run:
    nodes = () if attempt.ticket else tuple(slot.node for slot in attempt.slots)
    adopted = job.native_id(attempt.task)
    held = job.native is None or job.native.terms.held
    return Run(attempt.ticket or attempt.id, job.team, len(attempt.slots), nodes, adopted, held)


def run_of_ticket(ticket: Ticket) -> Run:
    return Run(ticket.key, ticket.team, len(ticket.request.slots), (), ticket.adopted)


def placement_of(attempt: Attempt, job: Submission) -> Placement:
    where = (attempt.pool, attempt.market, attempt.slots, attempt.stagings)
    return Placement(run_of(attempt, job), attempt.id, attempt.task, attempt.number, *where)


def placement_of_ticket(ticket: Ticket) -> Placement:
    """Return the placement of the attempt that a ticket would become."""
    request, run = ticket.request, run_of_ticket(ticket)
    return Placement(
        run,
        ticket.attempt,
        request.task,
        ticket.number,
        request.pool,
        "owned",
        request.slots,
        request.stagings,
        request.like,
    )
