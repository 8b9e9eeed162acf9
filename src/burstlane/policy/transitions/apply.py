"""Applies an event or a plan to the state, by handing it to the transition for its type."""

import math
from collections.abc import Callable
from typing import Any

from burstlane.model import events
from burstlane.model.plan import Enqueue, Plan, Release, Rent, Start, Stop
from burstlane.policy.eligibility.data_paths import misplaced_bucket
from burstlane.policy.eligibility.permissions import access_refusal
from burstlane.policy.eligibility.remote_data import misplaced_destination
from burstlane.policy.eligibility.residency import breaks_a_tier, tiers_of
from burstlane.policy.money import metering
from burstlane.policy.state import topics
from burstlane.policy.state.records import CLOSED_AS_LOST, CLOSED_BY_LEASE, CLOSED_BY_RECLAIM
from burstlane.policy.state.state import State
from burstlane.policy.transitions import (
    attempts,
    clouds,
    clusters,
    data,
    native_jobs,
    native_use,
    nodes,
    recovery,
    replicas,
    retries,
    scaling,
    schedules,
    tickets,
    transfers,
    updates,
    upkeep,
    usage,
    workloads,
)

_ATTEMPT_EVENTS = (
    events.MemberStarted,
    events.Checkpointed,
    events.AttemptWarned,
    events.MemberExited,
    events.ReplicaReady,
)


def apply(state: State, event: events.Event | scaling.Observation | Plan) -> None:
    """Change the state as the event or the plan requires. The changes are left in its journal."""
    state.settled_until = None
    if state.tickets and isinstance(event, _ATTEMPT_EVENTS):
        clusters.redeem(state, event.attempt, event.at)
    _HANDLERS[type(event)](state, event)


def _carry_out(state: State, plan: Plan) -> None:
    """Record all that the plan has decided, and work out when there is next anything to decide."""
    state.queue.newcomers.clear()
    for renewal in plan.renewals:
        nodes.renew(state, renewal, plan.at)
    for name, message in plan.warnings:
        workloads.warn(state, state.workloads[name], message, plan.at)
    for name, at in plan.reviews:
        state.attempts.set_review(state.attempts[name], at)
    if state.rules.prices_waits:
        state.pauses.follow(plan)
        for clearing in plan.clearings:
            attempts.ask_to_save(state, clearing, plan.at)
        for task, room in plan.paused:
            state.keep_room(state.tasks[task], room)
    for action in plan.actions:
        if isinstance(action, Start):
            attempts.start(state, action, plan.at)
        elif isinstance(action, Rent):
            nodes.rent(state, action, plan.at)
        elif isinstance(action, Stop):
            attempts.stop(state, action, plan.at)
        elif isinstance(action, Enqueue):
            tickets.enqueue(state, action)
        elif isinstance(action, Release):
            nodes.close(state, state.nodes[action.node], action.reason, plan.at)
    for waiting in plan.waiting:
        state.queue.mark_explained(waiting.line, waiting.verdicts)
        for name, decision in waiting.decisions.items():
            workloads.record_decision(state, state.workloads[name], decision)
    upkeep_at = upkeep.after_plan(state, plan)
    # An action may change the prospects of work that the plan had passed over before taking it.
    work_remains = state.queue.sub_queues or state.attempts.to_stop or state.tickets
    if not (plan.kept_for or plan.clearings or (plan.actions and work_remains)):
        review_at = state.nodes.reviews[0][0] if state.nodes.reviews else math.inf
        state.settled_until = min(review_at, plan.wake_at or math.inf, upkeep_at)


def _submitted(state: State, event: events.Submitted) -> None:
    known = event.job.id in state.workloads
    workloads.submit(state, event)
    if not known and (workload := state.workloads.long_running.get(event.job.id)):
        updates.begin(state, workload, event.at)


def _cancel_requested(state: State, event: events.CancelRequested) -> None:
    native_jobs.note_cancellation(state, event)
    workload = state.workloads.long_running.get(event.workload)
    if workload and event.task is None:
        replicas.cancel(state, workload, event)
    else:
        workloads.cancel(state, event)


def _reconciled(state: State, event: events.Reconciled) -> None:
    was_paused = recovery.is_paused(state)
    recovery.reconciled(state, event)
    if was_paused and not recovery.is_paused(state):
        replicas.skip_lost_ids(state, event.at)


def _member_exited(state: State, event: events.MemberExited) -> None:
    """Record the exit, and close or release the rented nodes that it says something about."""
    event = native_jobs.before_exit(state, event)
    attempt = attempts.member_exited(state, event)
    if attempt is None or attempt.market == "owned":
        return
    node, reason = state.nodes.get(attempt.slots[event.rank].node), event.stopped
    # The attempt's report may overtake the node's own, and nothing must restart on that node.
    if node and reason == "lost":
        nodes.close(state, node, CLOSED_AS_LOST, event.at)
    elif node and reason in (CLOSED_BY_RECLAIM, CLOSED_BY_LEASE) and attempt.stop_reason != reason:
        nodes.close(state, node, reason, event.at, reason)
    for slot in attempt.slots:
        if node := state.nodes.get(slot.node):
            if attempt.outcome == "moved" and not state.nodes.attempts_on[node.id]:
                nodes.close(state, node, "its work has moved", event.at)
            nodes.release_if_empty(state, node)


def _configured(state: State, event: events.Configured) -> None:
    """Put a new config in force, for the work that already runs too."""
    _forget_what_a_reload_resets(state, event)
    state.reindex(event.fleet)
    _stop_forbidden_attempts(state, event.at)
    clusters.withdraw_strays(state)
    for node in state.nodes.values():
        # A budget may have been raised, so leases that were cut short get another look.
        state.nodes.edit(node).renew_at = min(node.renew_at, event.at)
        state.nodes.schedule_review(node)
    state.log.audit(event.at, "configure", "the config was loaded")
    upkeep.configured(state, event.at)


def _forget_what_a_reload_resets(state: State, event: events.Configured) -> None:
    """Forget the refusals and failures that the new config may have mended, and removed pools."""
    for facts in (
        state.facts[topics.UNAVAILABLE_OFFERS],
        state.facts[topics.JOIN_FAILURES],
        state.facts[topics.SPOT_ALERTS],
    ):
        for key in sorted(facts.values.keys() - {topics.EVERY_OFFER}):
            facts.forget(key)
    for by_pool in (state.facts[topics.SURVEYS], state.facts[topics.OUTAGES]):
        for pool in by_pool.values.keys() - event.fleet.config.pools.keys():
            by_pool.forget(pool)
    # The new config may have a place for the marked jobs that the old one left alone.
    adoptions = state.facts[topics.ADOPTIONS]
    for key, workload in list(adoptions.values.items()):
        if workload == native_jobs.LEFT_ALONE:
            adoptions.forget(key)


def _stop_forbidden_attempts(state: State, at: float) -> None:
    """Stop the attempts whose pool the tiers or the access rules do not allow."""
    config = state.fleet.config
    for attempt in list(state.attempts.values()):
        datasets = tuple(staging.given for staging in attempt.stagings)
        scheduling_class, pool = state.scheduling_class(state.tasks[attempt.task]), attempt.pool
        tiers = tiers_of(config, scheduling_class, datasets)
        outside = breaks_a_tier(config, tiers, pool) or misplaced_bucket(state.fleet, tiers, pool)
        outside = outside or misplaced_destination(config, scheduling_class.destination, tiers)
        if outside or access_refusal(config, scheduling_class, pool, datasets):
            workloads.request_stop(state, attempt, "residency", at)


_HANDLERS: dict[type, Callable[[State, Any], None]] = {
    Plan: _carry_out,
    events.Configured: _configured,
    events.Submitted: _submitted,
    events.CancelRequested: _cancel_requested,
    events.MemberStarted: attempts.member_started,
    events.Checkpointed: attempts.checkpointed,
    events.AttemptWarned: attempts.warned,
    events.MemberExited: _member_exited,
    events.NodeLaunched: nodes.launched,
    events.LaunchRefused: nodes.refused,
    events.NodeJoined: nodes.joined,
    events.NodeNeverJoined: nodes.never_joined,
    events.NodeFailed: nodes.failed,
    events.NodeDraining: nodes.draining,
    events.NodeGone: nodes.gone,
    events.BytesSentHome: transfers.bytes_sent_home,
    events.NodePriced: metering.node_priced,
    events.Reconciled: _reconciled,
    events.Surveyed: clusters.surveyed,
    events.SurveyFailed: clusters.survey_failed,
    events.TicketWaits: clusters.ticket_waits,
    events.TicketWithdrawn: clusters.ticket_withdrawn,
    events.AttemptPlaced: clusters.placed,
    events.PodsSeen: clusters.pods_seen,
    events.NativeGpusMeasured: usage.native_gpus_measured,
    **native_jobs.HANDLERS,
    **native_use.HANDLERS,
    **clouds.HANDLERS,
    **retries.HANDLERS,
    **schedules.HANDLERS,
    **data.HANDLERS,
    **recovery.HANDLERS,
    **scaling.HANDLERS,
}
