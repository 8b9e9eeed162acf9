"""Deciding who waits in a cluster's own queue."""

from collections import Counter
from collections.abc import Callable

from burstlane.model.plan import Enqueue, Slot, Start, Stop
from burstlane.policy.eligibility.payers import payer_of
from burstlane.policy.scheduler.candidates import Request, home_candidates
from burstlane.policy.scheduler.queue_order import turns
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.queue import SubQueue


def give_up_on_overdue(draft: Snapshot) -> None:
    """Work that the engine has not started, though there seemed to be room, may go elsewhere."""
    state = draft.state
    for ticket in state.tickets.values():
        attempt = state.attempts.get(ticket.attempt)
        if ticket.due_at is None or attempt is None or attempt.pool != ticket.request.pool:
            continue
        if draft.now < ticket.due_at:
            draft.wake(ticket.due_at)
        elif not ticket.withdrawing:
            draft.plan.actions.append(Stop(attempt.id, "moved", 0))


def hand_out_tickets(draft: Snapshot, ask_of: Callable[[Snapshot, SubQueue, int], Request]) -> None:
    """To the first in the queue, even if this plan rents for them: home may yet be quicker."""
    state, pools = draft.state, draft.config.pools
    starts = {it.task: it for it in draft.plan.actions if isinstance(it, Start)}
    queued = Counter(draft.queued_at_engines())
    first = [
        (line.places[0], 0, line)
        for line in state.queue.lines.values()
        if any(pools[home.pool].shared for home in line.route.homes)
    ]
    heads, pop, push = turns(draft, first)
    while heads:
        place, position, line = pop(heads)
        start = starts.get(place.task)
        if place.task not in state.tickets and (start is None or _has_to_boot(draft, start)):
            if not (request := _request(draft, ask_of(draft, line, position), queued, start)):
                continue
            queued[request.pool] += 1
            draft.plan.actions.append(request)
            if start is None:
                draft.count_gpus(line.demand.team, request.slots)
                cost = request.egress_cost + sum(it.cost for it in request.stagings)
                draft.reserve(payer_of(state.workloads[state.tasks[place.task].workload].job), cost)
        if position + 1 < len(line.places):
            push(heads, (line.places[position + 1], position + 1, line))


def _has_to_boot(draft: Snapshot, start: Start) -> bool:
    nodes = (draft.state.nodes.get(slot.node) for slot in start.slots)
    return start.market != "owned" and any(not it or it.phase != "ready" for it in nodes)


def _request(
    draft: Snapshot, ask: Request, queued: Counter[str], start: Start | None
) -> Enqueue | None:
    """For the cluster with the fewest of our tickets for its size."""
    pools = draft.config.pools
    if start:  # Its GPUs count against the team's quota already.
        ask.own_gpus = sum(len(slot.devices) for slot in start.slots)
    choices = [
        (it, it.home)
        for it in home_candidates(draft, ask)
        if it.home and it.obstacle == "queued" and queued[it.pool] < pools[it.pool].max_queued
    ]
    if not choices:
        return None
    it, home = min(choices, key=lambda it: (it[0].cost, (queued[it[0].pool] + 1) / it[1].at_once))
    slots = (Slot("", tuple(range(home.resources.gpus)), *home.resources[1:]),) * ask.demand.nodes
    like = next(node.id for node in draft.state.fleet.owned[it.pool] if node.shape == home.shape)
    costs = it.transfer.stagings, it.transfer.egress_cost
    return Enqueue(ask.task.id, it.pool, slots, like, it.expected_end - draft.now, *costs)
