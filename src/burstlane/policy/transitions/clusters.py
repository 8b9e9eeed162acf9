"""Applies a shared cluster's answers about its nodes, our tickets, and where attempts landed."""

from dataclasses import replace

from burstlane.model import events
from burstlane.model.plan import Start
from burstlane.model.reasons import Decision
from burstlane.policy.state import topics
from burstlane.policy.state.records import Ticket
from burstlane.policy.state.shared_pools import nodes_as_json
from burstlane.policy.state.state import State
from burstlane.policy.transitions import attempts, tickets
from burstlane.policy.transitions.workloads import request_stop


def surveyed(state: State, event: events.Surveyed) -> None:
    """Store the pool's nodes. If their ids or shapes have changed, rebuild every index."""
    pool, before = event.pool, state.fleet.owned.get(event.pool)
    if pool not in state.fleet.config.pools:
        return
    outages = state.facts[topics.OUTAGES]
    if outages.get(pool) is not None:
        outages.forget(pool)
        state.log.audit(event.at, "engine", f"pool {pool} answers again", pool=pool)
    state.facts[topics.SURVEYS].set(pool, nodes_as_json(event.nodes))
    shapes = [(node.id, node.shape) for node in event.nodes]
    if before is None or shapes != [(node.id, node.shape) for node in before]:
        state.reindex()
        withdraw_strays(state)
    else:
        state.follow_surveys()
        state.owned.mark_stale(pool)


def survey_failed(state: State, event: events.SurveyFailed) -> None:
    """Record an outage. What runs there is left alone, and nothing new is sent or rented for it."""
    pool, outages = event.pool, state.facts[topics.OUTAGES]
    if outages.get(pool) is None:
        message = f"pool {pool} does not answer: {event.error}"
        state.log.audit(event.at, "engine", message, pool=pool)
    outages.set(pool, event.error)
    state.follow_surveys()


def withdraw_strays(state: State) -> None:
    """Withdraw the tickets and waiting attempts for owned pools that are not eligible any more."""
    for task, ticket in list(state.tickets.items()):
        if task in state.tasks and not _is_eligible(state, task, ticket.request.pool):
            tickets.withdraw(state, task)
    for attempt in list(state.attempts.unlaunched.values()):
        if attempt.market == "owned" and not _is_eligible(state, attempt.task, attempt.pool):
            request_stop(state, attempt, "moved", 0)


def ticket_waits(state: State, event: events.TicketWaits) -> None:
    """Keep the engine's reason for the wait, and have the next plan pass it on to the user."""
    ticket = state.tickets.get(event.task)
    if ticket and ticket.key == event.key:
        state.tickets.save(replace(ticket, detail=event.detail))
        if event.task in state.queue:
            state.queue.mark_unexplained(state.tasks[event.task])


def ticket_withdrawn(state: State, event: events.TicketWithdrawn) -> None:
    """Drop the ticket, and launch the attempt that was waiting for it to be gone."""
    ticket = state.tickets.get(event.task)
    if ticket and ticket.key == event.key:
        state.tickets.remove(ticket)
        if waiting := state.attempts.get(ticket.attempt):
            attempts.launch_if_ready(state, waiting, event.at)


def placed(state: State, event: events.AttemptPlaced) -> None:
    """Record on which nodes the engine runs an attempt, and in which order it has ranked them."""
    redeem(state, event.attempt, event.at, event.nodes)
    attempt = state.attempts.get(event.attempt)
    if not attempt or attempt.phase == "waiting" or len(event.nodes) != len(attempt.slots):
        return
    if attempt.ticket:
        slots = tuple(attempt.slots[0]._replace(node=node) for node in event.nodes)
        state.place_attempt(attempt, slots)
    elif sorted({slot.node for slot in attempt.slots}) == sorted(event.nodes):
        state.reorder_ranks(attempt, event.nodes)


def pods_seen(state: State, event: events.PodsSeen) -> None:
    if attempt := state.attempts.get(event.attempt):
        state.attempts.edit(attempt).pods = event.pods


def redeem(state: State, attempt: str, at: float, nodes: tuple[str, ...] = ()) -> None:
    """Turn a ticket into its attempt. Any news of that attempt means the engine has started it."""
    ticket = state.tickets.get(attempt.rpartition(".")[0])
    if ticket is None or ticket.attempt != attempt:
        return
    request = ticket.request
    state.tickets.remove(ticket)
    if request.task not in state.tasks:
        return  # It was cancelled, and the engine is about to tidy it away.
    waiting = state.attempts.get(attempt)
    if waiting:
        request_stop(state, waiting, "moved", at)
    slots = request.slots
    if len(nodes) == len(slots):
        slots = tuple(slots[0]._replace(node=node) for node in nodes)
    expected = bool(waiting and waiting.pool == request.pool)
    decision = _decision_for_redeemed(state, ticket, at, expected=expected)
    rest = (at + request.seconds, request.stagings, request.egress_cost, decision)
    start = Start(request.task, request.pool, "owned", slots, *rest)
    attempts.start(state, start, at, ticket.key)
    if not _is_eligible(state, request.task, request.pool):
        request_stop(state, state.attempts[attempt], "residency", at)


def _is_eligible(state: State, task: str, pool: str) -> bool:
    """Return whether the task may run in this owned pool."""
    eligibility = state.rules.eligibility(state.scheduling_class(state.tasks[task]))
    return any(home.pool == pool for home in eligibility.homes)


def _decision_for_redeemed(
    state: State, ticket: Ticket, at: float, *, expected: bool
) -> Decision | None:
    """Return the workload's last decision, rewritten if the cluster's start came as a surprise."""
    pool = ticket.request.pool
    before = state.workloads[state.tasks[ticket.request.task].workload].decision
    if expected or before is None:
        return before
    words = "its turn came in the cluster's queue"
    options = list(before.options)
    for index, option in enumerate(options):
        if option.pool == pool:
            options[index] = replace(option, verdict="chosen", reason="home-first", detail=words)
        elif option.verdict != "refused":
            detail = f"{pool} was quicker"
            options[index] = replace(option, verdict="possible", reason="home-first", detail=detail)
    return replace(
        before, at=at, summary=f"It runs at {pool}, where {words}.", options=tuple(options)
    )
