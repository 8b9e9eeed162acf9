"""The scheduler's entry point, which works out what to start, stop, rent and release."""

import math

from burstlane.model.plan import Plan, Stop
from burstlane.policy.scheduler.cluster_queues import give_up_on_overdue, hand_out_tickets
from burstlane.policy.scheduler.idle_nodes import release_idle_nodes
from burstlane.policy.scheduler.leases import review_leases
from burstlane.policy.scheduler.lowered_caps import pools_over_caps, shed_nodes_over_caps
from burstlane.policy.scheduler.migration import (
    bring_home_before_the_queue,
    bring_running_work_home,
    cancel_pending_bursts,
    review_attempts,
)
from burstlane.policy.scheduler.pausing import follow_up_clearings, pause_for_others
from burstlane.policy.scheduler.preemption import recall_loans
from burstlane.policy.scheduler.queue_pass import (
    explain_waiting,
    place_paused_tasks,
    place_queued_tasks,
)
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.view import StateView


def decide(state: StateView, now: float, *, explained: bool = True) -> Plan:
    """Return the plan for this moment, without changing any record.

    Apply the plan, and decide again while `state.settled_until` is None. A replay that shows
    nobody the reasons can save the time that they take with `explained=False`.
    """
    if state.settled_until is not None and now < state.settled_until:
        return Plan(now, wake_at=state.settled_until if state.settled_until < math.inf else None)

    # A replay decides millions of times, so a step is called only if it has something to do.
    if not state.queue.sub_queues and (due_at := _nothing_due_until(state)) > now:
        return Plan(now, wake_at=due_at if due_at < math.inf else None)

    # 1. Take a snapshot. Each step sees the state as the steps before it would leave it.
    snapshot = Snapshot(state, now)

    # 2. Stop the attempts for which a stop has been requested.
    if state.attempts.to_stop:
        _send_requested_stops(snapshot)

    # 3. Renew the leases that are due, and shed nodes over a lowered cap. Work that is running
    #    has the first claim on a budget, so this comes before anything is placed.
    if state.nodes:
        review_leases(snapshot)
        shed_nodes_over_caps(snapshot)

    # 4. Place the queued tasks in order: at home if they fit, and otherwise on rented nodes.
    #    Where waiting has a price, cleared nodes and work that pays rent are seen to first.
    if state.pauses.clearings:
        follow_up_clearings(snapshot, explained)
    if state.rules.prices_waits and state.attempts.repatriation_candidates:
        bring_home_before_the_queue(snapshot, explained)
    blocked = place_queued_tasks(snapshot, explained) if state.queue.sub_queues else []
    if blocked and state.pauses.rooms:
        place_paused_tasks(snapshot, blocked, explained)

    # 5. Preempt borrowers, if the teams that lent them quota have started to use it.
    if state.rules.lending:
        recall_loans(snapshot)

    # 6. Put tasks that still wait into the own queues of shared clusters.
    if state.rules.shared_pools:
        hand_out_tickets(snapshot)
        give_up_on_overdue(snapshot)

    # 7. Offer what is left of home to rented work, pause jobs where that pays, and move running
    #    work to better nodes.
    if state.attempts.pending_bursts and not snapshot.released:
        cancel_pending_bursts(snapshot, explained)
    if state.attempts.repatriation_candidates and not snapshot.released:
        bring_running_work_home(snapshot, explained)
    if state.pauses.pausable:
        pause_for_others(snapshot)
    if state.attempts.reviews and state.attempts.reviews[0][0] <= now:
        review_attempts(snapshot, explained)

    # 8. Release the rented nodes that nothing has taken.
    if state.nodes.idle:
        release_idle_nodes(snapshot, blocked)

    # 9. Record why the rest of the queue waits, and when to decide again.
    if explained:
        for halt in blocked:
            explain_waiting(snapshot, halt)
    for _, review_at in snapshot.plan.reviews:
        snapshot.wake(review_at)
    if state.attempts.reviews:
        snapshot.wake(next((at for at, _ in state.attempts.reviews if at > now), now))
    return snapshot.plan


def _nothing_due_until(state: StateView) -> float:
    """With an empty queue, return until when no step has anything to do, which may be 0.

    A new step that acts without any queued work needs its condition here too.
    """
    attempts, nodes, rules = state.attempts, state.nodes, state.rules
    if attempts.to_stop or attempts.pending_bursts or attempts.repatriation_candidates:
        return 0
    if rules.lending or rules.shared_pools or state.pauses.clearings or attempts.reviews:
        return 0
    if nodes and pools_over_caps(state):
        return 0
    return nodes.reviews[0][0] if nodes.reviews else math.inf


def _send_requested_stops(snapshot: Snapshot) -> None:
    state = snapshot.state
    for name in sorted(state.attempts.to_stop):
        attempt = state.attempts[name]
        grace_s = state.workloads[attempt.workload].job.spec.grace
        snapshot.plan.actions.append(Stop(name, attempt.stop_reason or "cancelled", grace_s))
