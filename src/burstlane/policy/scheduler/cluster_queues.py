"""Decides which tasks wait in the own queue of a cluster that other people use too.

Such a cluster serves its own queue first, so a task that waited only in ours might never start. A
ticket is a task's place in that queue.
"""

from collections import Counter

from burstlane.model.plan import Enqueue, Start, Stop
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.candidates import home_candidates
from burstlane.policy.scheduler.queue_order import visiting_order
from burstlane.policy.scheduler.request import Request, request_at
from burstlane.policy.scheduler.snapshot import Snapshot


def hand_out_tickets(snapshot: Snapshot) -> None:
    """Give tickets to the first tasks of the queue, up to each cluster's `max_queued`.

    A task gets one even if this plan rents nodes for it, as home may yet be quicker.
    """
    state, pools = snapshot.state, snapshot.config.pools
    starts = {action.task: action for action in snapshot.plan.actions if isinstance(action, Start)}
    queued = Counter(snapshot.queued_at_engines())
    first_heads = [
        (sub_queue.entries[0], 0, sub_queue)
        for sub_queue in state.queue.sub_queues.values()
        if any(pools[home.pool].shared for home in sub_queue.eligibility.homes)
    ]
    heads, pop, push = visiting_order(snapshot, first_heads)
    while heads:
        entry, position, sub_queue = pop(heads)
        start = starts.get(entry.task)
        if entry.task not in state.tickets and (start is None or _has_to_boot(snapshot, start)):
            request = request_at(snapshot, sub_queue, position)
            if start:  # Its GPUs count against the team's quota already.
                request.own_gpus = sum(len(slot.devices) for slot in start.slots)
            enqueue = _ticket_for(snapshot, request, queued)
            if enqueue is None:
                continue  # Those behind it in its sub-queue would get none either.
            queued[enqueue.pool] += 1
            snapshot.plan.actions.append(enqueue)
            if start is None:
                snapshot.count_gpus(request.team, enqueue.slots)
                cost = enqueue.egress_cost + sum(staging.cost for staging in enqueue.stagings)
                snapshot.reserve(request.payer, cost)
        if position + 1 < len(sub_queue.entries):
            push(heads, (sub_queue.entries[position + 1], position + 1, sub_queue))


def give_up_on_overdue(snapshot: Snapshot) -> None:
    """Stop attempts that a cluster has not started in time, so that they may go elsewhere."""
    state = snapshot.state
    for ticket in state.tickets.values():
        attempt = state.attempts.get(ticket.attempt)
        if ticket.due_at is None or attempt is None or attempt.pool != ticket.request.pool:
            continue
        if snapshot.now < ticket.due_at:
            snapshot.wake(ticket.due_at)
        elif not ticket.withdrawing:
            snapshot.plan.actions.append(Stop(attempt.id, "moved", 0))


def _has_to_boot(snapshot: Snapshot, start: Start) -> bool:
    nodes = (snapshot.state.nodes.get(slot.node) for slot in start.slots)
    return start.market != "owned" and any(not node or node.phase != "ready" for node in nodes)


def _ticket_for(snapshot: Snapshot, request: Request, queued: Counter[str]) -> Enqueue | None:
    """Return a ticket for the cheapest cluster. A tie goes to the shortest queue for its size."""
    choices = [
        (candidate, candidate.home)
        for candidate in home_candidates(snapshot, request)
        if candidate.home and candidate.obstacle is obstacles.CLUSTER_QUEUE
        if queued[candidate.pool] < snapshot.config.owned_pool(candidate.pool).max_queued
    ]
    if not choices:
        return None
    candidate, home = min(
        choices, key=lambda pair: (pair[0].cost, (queued[pair[0].pool] + 1) / pair[1].at_once)
    )
    owned = snapshot.state.fleet.owned[home.pool]
    return Enqueue(
        task=request.task.id,
        pool=home.pool,
        slots=(home.resources.on_empty_node(""),) * request.nodes,
        like=next(node.id for node in owned if node.shape == home.shape),
        seconds=candidate.expected_end - snapshot.now,
        stagings=candidate.transfer.stagings,
        egress_cost=candidate.transfer.egress_cost,
    )
