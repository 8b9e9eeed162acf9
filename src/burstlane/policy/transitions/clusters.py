"""What a shared cluster's answers change: its nodes, our tickets, and where attempts landed."""

from bisect import insort
from dataclasses import replace

from burstlane.model import events
from burstlane.model.plan import Start
from burstlane.model.reasons import Decision
from burstlane.policy.state.cluster_state import ClusterState, end_of
from burstlane.policy.state.records import Ticket
from burstlane.policy.state.shared_pools import as_last_seen, nodes_as_json
from burstlane.policy.transitions import attempts, tickets
from burstlane.policy.transitions.workloads import request_stop


def surveyed(state: ClusterState, event: events.Surveyed) -> None:
    pool, before = event.pool, state.fleet.owned.get(event.pool)
    if pool not in state.fleet.config.pools:
        return
    if state.outages.get(pool) is not None:
        state.outages.forget(pool)
        state.audit(event.at, "engine", f"pool {pool} answers again", pool=pool)
    state.surveys.set(pool, nodes_as_json(event.nodes))
    shapes = [(node.id, node.shape) for node in event.nodes]
    if before is None or shapes != [(node.id, node.shape) for node in before]:
        state.reindex()
        withdraw_strays(state)
    else:
        state.fleet = as_last_seen(state.fleet, state.surveys.values, state.outages.values)
        state.stale_rooms.add(pool)


def survey_failed(state: ClusterState, event: events.SurveyFailed) -> None:
    """What runs there is left as it is, and nothing new is sent or rented for it."""
    pool = event.pool
    if state.outages.get(pool) is None:
        state.audit(event.at, "engine", f"pool {pool} does not answer: {event.error}", pool=pool)
    state.outages.set(pool, event.error)
    state.fleet = as_last_seen(state.fleet, state.surveys.values, state.outages.values)


def withdraw_strays(state: ClusterState) -> None:
    """Tickets for pools that the config, or the pool's nodes, no longer allow."""
    for task, ticket in list(state.tickets.items()):
        if task in state.tasks and not _allowed(state, ticket):
            tickets.withdraw(state, task)
    for attempt in list(state.unlaunched.values()):
        homes = state.route(state.demand(state.tasks[attempt.task])).homes
        if attempt.market == "owned" and all(it.pool != attempt.pool for it in homes):
            request_stop(state, attempt, "moved", 0)


def ticket_waits(state: ClusterState, event: events.TicketWaits) -> None:
    ticket = state.tickets.get(event.task)
    if ticket and ticket.key == event.key:
        ticket.detail = event.detail
        state.save_ticket(ticket)
        if event.task in state.queue:
            workload = state.tasks[event.task].workload
            state.queue.line_of(event.task).unexplained[workload] = event.task


def ticket_withdrawn(state: ClusterState, event: events.TicketWithdrawn) -> None:
    ticket = state.tickets.get(event.task)
    if ticket and ticket.key == event.key:
        state.drop_ticket(ticket)
        if waiting := state.attempts.get(ticket.attempt):
            attempts.launch_if_ready(state, waiting, event.at)


def placed(state: ClusterState, event: events.AttemptPlaced) -> None:
    redeem(state, event.attempt, event.at, event.nodes)
    attempt = state.attempts.get(event.attempt)
    if not attempt or attempt.phase == "waiting" or len(event.nodes) != len(attempt.slots):
        return
    by_node = {slot.node: slot for slot in attempt.slots}
    if attempt.ticket:
        ends = state.ends[attempt.pool]
        ends.remove(end_of(attempt))
        attempt.slots = tuple(attempt.slots[0]._replace(node=node) for node in event.nodes)
        insort(ends, end_of(attempt))
        state.stale_rooms.add(attempt.pool)
    elif sorted(by_node) == sorted(event.nodes):  # The engine orders the ranks.
        attempt.slots = tuple(by_node[node] for node in event.nodes)
    state.journal.attempts[attempt.id] = attempt


def redeem(state: ClusterState, attempt: str, at: float, nodes: tuple[str, ...] = ()) -> None:
    """Any news of an attempt that is still a ticket means that the engine has started it."""
    ticket = state.tickets.get(attempt.rpartition(".")[0])
    if ticket is None or ticket.attempt != attempt:
        return
    request = ticket.request
    state.drop_ticket(ticket)
    if request.task not in state.tasks:
        return  # It was cancelled, and the engine is about to tidy it away.
    claim = state.attempts.get(attempt)
    if claim:
        request_stop(state, claim, "moved", at)
    slots = request.slots
    if len(nodes) == len(slots):
        slots = tuple(slots[0]._replace(node=node) for node in nodes)
    decision = _turn_came(state, ticket, at, expected=bool(claim and claim.pool == request.pool))
    rest = (at + request.seconds, request.stagings, request.egress_cost, decision)
    start = Start(request.task, request.pool, "owned", slots, *rest)
    attempts.start(state, start, at, ticket.key)
    if not _allowed(state, ticket):
        request_stop(state, state.attempts[attempt], "residency", at)


def _allowed(state: ClusterState, ticket: Ticket) -> bool:
    route = state.route(state.demand(state.tasks[ticket.request.task]))
    return any(home.pool == ticket.request.pool for home in route.homes)


def _turn_came(
    state: ClusterState, ticket: Ticket, at: float, *, expected: bool
) -> Decision | None:
    pool = ticket.request.pool
    before = state.workloads[state.tasks[ticket.request.task].workload].decision
    if expected or before is None:
        return before
    words = "its turn came in the cluster's queue"
    options = tuple(
        replace(it, verdict="chosen", reason="home-first", detail=words)
        if it.pool == pool
        else replace(it, verdict="possible", reason="home-first", detail=f"{pool} was quicker")
        if it.verdict != "refused"
        else it
        for it in before.options
    )
    return replace(before, at=at, summary=f"Runs at {pool}: {words}.", options=options)
