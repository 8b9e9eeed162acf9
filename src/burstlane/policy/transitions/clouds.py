"""Applies the news from the clouds that is not about one node, and the emergency stop."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from burstlane.model import events
from burstlane.model.units import HOUR
from burstlane.policy.state import topics
from burstlane.policy.state.state import State
from burstlane.policy.state.topics import EVERY_OFFER
from burstlane.policy.transitions import nodes, recovery
from burstlane.policy.transitions.workloads import warn

_UNTIL_LIFTED_S = 100 * 365 * 24 * HOUR


def _delayed(state: State, event: events.LaunchDelayed) -> None:
    """Warn the workloads that wait for a launch which has to be sent again."""
    node = state.nodes.get(event.nodes[0])
    if node is None or node.phase != "launching":
        return
    message = f"The launch in {node.offer.pool} is being sent again: {event.detail}"
    for attempt in state.nodes.attempts_on[node.id].values():
        warn(state, state.workloads[attempt.workload], message, event.at)


def _offers_changed(state: State, event: events.OffersChanged) -> None:
    if event.pool in state.fleet.offers:
        state.reindex(replace(state.fleet, offers=state.fleet.offers | {event.pool: event.offers}))


def _tasks_recovered(state: State, event: events.TasksRecovered) -> None:
    """Take in the attempts of a workload that the store knows of and the database does not."""
    long_running = state.workloads.long_running.get(event.workload)
    if long_running:
        # Its old replicas are over, and have left their names in the store.
        indexes = (name.split(".")[-1] for name in event.numbers)
        made = [int(index) + 1 for index in indexes if index.isdecimal()]
        scaling = state.workloads.edit_scaling(long_running)
        scaling.tasks_made = max([scaling.tasks_made, *made])
    for found in () if long_running else event.history:
        recovery.take_in(state, found)
    for name in [
        key
        for key in state.facts[topics.RECOVERY].values
        if key.startswith(f"attempt/{event.workload}.")
    ]:
        state.facts[topics.RECOVERY].forget(name)
    for name, number in event.numbers.items():
        if (task := state.tasks.get(name)) and number > task.attempts:
            state.tasks.edit(task).attempts = number


def _leftover_removed(state: State, event: events.LeftoverRemoved) -> None:
    message = f"{event.kind} {event.id} had outlived node {event.node}, and was deleted"
    state.log.audit(event.at, "sweep", message, pool=event.pool, node=event.node)


def _release(state: State, event: events.ReleaseRequested) -> None:
    """Release the named nodes. With none named, release them all and stop renting."""
    by = f" by {event.by}" if event.by else ""
    if not event.nodes:
        words = f"renting was stopped{by}; `burstlane nodes resume` allows it again"
        state.facts[topics.UNAVAILABLE_OFFERS].set(
            EVERY_OFFER, (event.at + _UNTIL_LIFTED_S, "halted", words)
        )
        state.log.audit(event.at, "release", f"emergency stop: {words}")
    for node in [
        state.nodes[name] for name in event.nodes or list(state.nodes) if name in state.nodes
    ]:
        if event.nodes:
            about = {"team": node.team, "pool": node.offer.pool, "node": node.id}
            state.log.audit(event.at, "release", f"node {node.id} was released{by}", **about)
        nodes.close(state, node, "released", event.at, "preempted")
        if event.at_once:
            nodes.release_at_once(state, node)


def _resume(state: State, event: events.RentingResumed) -> None:
    """Lift the emergency stop."""
    if state.facts[topics.UNAVAILABLE_OFFERS].get(EVERY_OFFER):
        state.facts[topics.UNAVAILABLE_OFFERS].forget(EVERY_OFFER)
        by = f" by {event.by}" if event.by else ""
        state.log.audit(event.at, "resume", f"renting was allowed again{by}")


HANDLERS: dict[type, Callable[[Any, Any], None]] = {
    events.LaunchDelayed: _delayed,
    events.OffersChanged: _offers_changed,
    events.TasksRecovered: _tasks_recovered,
    events.LeftoverRemoved: _leftover_removed,
    events.ReleaseRequested: _release,
    events.RentingResumed: _resume,
}
