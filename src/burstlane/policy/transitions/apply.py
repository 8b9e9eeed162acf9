"""The one state. It changes only through `apply`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from burstlane.model import events
from burstlane.model.events import BytesSentHome, NodePriced, Reconciled, ReplicaReady
from burstlane.model.fleet import Fleet
from burstlane.model.plan import Enqueue, Plan, Release, Rent, Start, Stop
from burstlane.policy.eligibility.data_paths import misplaced_bucket
from burstlane.policy.eligibility.permissions import access_refusal
from burstlane.policy.eligibility.residency import breaks_a_tier, tiers_of
from burstlane.policy.money import learning, metering
from burstlane.policy.state.cluster_state import EVERY_OFFER, ClusterState
from burstlane.policy.state.records import Attempt, Node, Task, Workload
from burstlane.policy.state.replicas import scaling_of
from burstlane.policy.transitions import attempts as attempt_changes
from burstlane.policy.transitions import (
    clouds,
    clusters,
    data,
    native_jobs,
    recovery,
    replicas,
    retries,
    scaling,
    tickets,
    updates,
    upkeep,
)
from burstlane.policy.transitions import nodes as node_changes
from burstlane.policy.transitions import workloads as workload_changes
from burstlane.policy.transitions.transfers import bytes_sent_home

_OF_AN_ATTEMPT = (
    events.MemberStarted,
    events.Checkpointed,
    events.AttemptWarned,
    events.MemberExited,
    ReplicaReady,
)


class State(ClusterState):
    def apply(self, event: events.Event | scaling.Sighting | Plan) -> None:
        self.settled_until = None
        if self.tickets and isinstance(event, _OF_AN_ATTEMPT):
            clusters.redeem(self, event.attempt, event.at)
        _HANDLERS[type(event)](self, event)

    @classmethod
    def restore(
        cls,
        fleet: Fleet,
        workloads: Iterable[Workload],
        tasks: Iterable[Task],
        attempts: Iterable[Attempt],
        nodes: Iterable[Node],
        facts: Iterable[tuple[str, str, Any]],
    ) -> "State":
        """From the live rows that its journals left."""
        state = cls(fleet)
        state.workloads = {workload.job.id: workload for workload in workloads}
        state.tasks = {task.id: task for task in tasks}
        state.attempts = {attempt.id: attempt for attempt in attempts}
        state.nodes = {node.id: node for node in nodes}
        topics = state.facts
        for topic, key, value in facts:
            topics[topic].values[key] = value
        state.reindex()
        return state


def _carry_out(state: State, plan: Plan) -> None:
    for renewal in plan.renewals:
        node_changes.renew(state, renewal, plan.at)
    for name, message in plan.warnings:
        workload_changes.warn(state, state.workloads[name], message, plan.at)
    for name, at in plan.reviews:
        state.review_attempt(state.attempts[name], at)
        state.journal.attempts[name] = state.attempts[name]
    for action in plan.actions:
        if isinstance(action, Start):
            attempt_changes.start(state, action, plan.at)
        elif isinstance(action, Rent):
            node_changes.rent(state, action, plan.at)
        elif isinstance(action, Stop):
            attempt_changes.stop(state, action, plan.at)
        elif isinstance(action, Enqueue):
            tickets.enqueue(state, action)
        elif isinstance(action, Release):
            node_changes.close(state, state.nodes[action.node], action.reason, plan.at)
    for waiting in plan.waiting:
        if line := state.queue.lines.get(waiting.line):
            line.verdicts = waiting.verdicts
            line.unexplained.clear()
        for name, decision in waiting.decisions.items():
            workload_changes.record_decision(state, state.workloads[name], decision)
    if state.audited:
        learning.count_gpus_in_use(state, plan.at)
    upkeep_at = upkeep.after_plan(state, plan) if state.audited or state.fair else math.inf
    # An action may change the outlook of work that the plan had passed over before taking it.
    if not (
        plan.kept_for or (plan.actions and (state.queue.lines or state.doomed or state.tickets))
    ):
        review_at = state.reviews[0][0] if state.reviews else math.inf
        state.settled_until = min(review_at, plan.wake_at or math.inf, upkeep_at)


def _submitted(state: State, event: events.Submitted) -> None:
    known = event.job.id in state.workloads
    workload_changes.submit(state, event)
    if not known and (workload := state.standing.get(event.job.id)):
        updates.begin(state, workload, event.at)


def _cancel(state: State, event: events.CancelRequested) -> None:
    workload_changes.cancel(state, event)
    if (workload := state.standing.get(event.workload)) and not scaling_of(workload).ending:
        replicas.cancel(state, workload, event.at)


def _reconciled(state: State, event: Reconciled) -> None:
    was_paused = recovery.is_paused(state)
    recovery.HANDLERS[Reconciled](state, event)
    if was_paused and not recovery.is_paused(state):
        replicas.skip_lost_ids(state, event.at)


def _member_exited(state: State, event: events.MemberExited) -> None:
    attempt = attempt_changes.member_exited(state, event)
    if attempt is None or attempt.market == "owned":
        return
    node = state.nodes.get(attempt.slots[event.rank].node)
    # The attempt's report may overtake the node's own, and nothing must restart on that node.
    if node and event.stopped == "lost":
        node_changes.close(state, node, "lost", event.at)
    elif node and event.stopped in ("reclaimed", "lease") and attempt.stop_reason != event.stopped:
        node_changes.close(state, node, event.stopped, event.at, event.stopped)
    for slot in attempt.slots:
        if node := state.nodes.get(slot.node):
            if attempt.outcome == "moved" and not state.attempts_on[node.id]:
                node_changes.close(state, node, "its work has moved", event.at)
            node_changes.release_if_empty(state, node)


def _configure(state: State, event: events.Configured) -> None:
    state.fleet = event.fleet
    config = event.fleet.config
    for facts in (state.set_aside, state.join_failures, state.spot_alerts):
        for key in sorted(facts.values.keys() - {EVERY_OFFER}):
            facts.forget(key)
    for seen in (state.surveys, state.outages):
        for pool in seen.values.keys() - config.pools.keys():
            seen.forget(pool)
    state.reindex()
    for attempt in list(state.attempts.values()):
        given = tuple(staging.given for staging in attempt.stagings)
        demand, pool = state.demand(state.tasks[attempt.task]), attempt.pool
        tiers = tiers_of(config, demand, given)
        outside = breaks_a_tier(config, tiers, pool) or misplaced_bucket(state.fleet, tiers, pool)
        if outside or access_refusal(config, demand, pool, given):
            workload_changes.request_stop(state, attempt, "residency", event.at)
    clusters.withdraw_strays(state)
    # The new config may have a place for the marked jobs that the old one left alone.
    for key, workload in list(state.adoptions.values.items()):
        if workload == native_jobs.LEFT_ALONE:
            state.adoptions.forget(key)
    for node in state.nodes.values():
        # A budget may have been raised, so leases that were cut short get another look.
        node.renew_at = min(node.renew_at, event.at)
        state.touch_node(node)
    state.audit(event.at, "configure", "the config was loaded")
    upkeep.configured(state, event.at)


_HANDLERS: dict[type, Callable[[State, Any], None]] = {
    Plan: _carry_out,
    events.Configured: _configure,
    events.Submitted: _submitted,
    events.CancelRequested: _cancel,
    events.MemberStarted: attempt_changes.member_started,
    events.Checkpointed: attempt_changes.checkpointed,
    events.AttemptWarned: attempt_changes.warned,
    events.MemberExited: _member_exited,
    events.NodeLaunched: node_changes.launched,
    events.LaunchRefused: node_changes.refused,
    events.NodeJoined: node_changes.joined,
    events.NodeNeverJoined: node_changes.never_joined,
    events.NodeFailed: node_changes.failed,
    events.NodeDraining: node_changes.draining,
    events.NodeGone: node_changes.gone,
    BytesSentHome: bytes_sent_home,
    NodePriced: metering.node_priced,
    **clouds.HANDLERS,
    **retries.HANDLERS,
    **data.HANDLERS,
    **recovery.HANDLERS,
    Reconciled: _reconciled,
    **scaling.HANDLERS,
    events.Surveyed: clusters.surveyed,
    events.SurveyFailed: clusters.survey_failed,
    events.TicketWaits: clusters.ticket_waits,
    events.TicketWithdrawn: clusters.ticket_withdrawn,
    events.AttemptPlaced: clusters.placed,
    events.Adopted: native_jobs.adopted,
    events.AdoptionRefused: native_jobs.adoption_refused,
    events.AdoptionEnded: native_jobs.adoption_ended,
    events.UsageSeen: native_jobs.usage_seen,
    events.JobWaited: native_jobs.job_waited,
}
