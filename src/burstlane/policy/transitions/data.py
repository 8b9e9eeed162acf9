"""Applies what has been found out about buckets, data paths and the copies of datasets."""

from collections.abc import Callable
from typing import Any

from burstlane.model.config.stores import BucketLocation
from burstlane.model.events import CopyDeleted, PathChecked, StoresLocated
from burstlane.policy.eligibility.data_paths import data_path_refusal, misplaced_bucket
from burstlane.policy.eligibility.residency import tiers_of
from burstlane.policy.state import topics
from burstlane.policy.state.state import State
from burstlane.policy.transitions import clusters, workloads


def _located(state: State, event: StoresLocated) -> None:
    """Store where each bucket is, and reconsider the live work if that is news."""
    changed = False
    for key, place in event.places.items():
        known = state.facts[topics.STORE_PLACES].get(key)
        # A bucket does not move while its cloud is out of reach.
        if known and (
            BucketLocation(*known) == place
            or (place.problem and not BucketLocation(*known).problem)
        ):
            continue
        changed = True
        state.facts[topics.STORE_PLACES].set(key, list(place))
        state.log.audit(event.at, "check", f"the store {key.split()[0]} is {place}")
    if changed:
        _reconsider(state, event.at)


def _checked(state: State, event: PathChecked) -> None:
    """Store the result of a data path's check, and reconsider the live work if it has changed."""
    changed = False
    for pool in event.pools:
        key = f"{pool}/{event.check}"
        if state.facts[topics.FAILED_CHECKS].get(key) == event.failure:
            continue
        changed = True
        if event.failure is None:
            state.facts[topics.FAILED_CHECKS].forget(key)
            message = f"the {event.check} check passes again"
        else:
            state.facts[topics.FAILED_CHECKS].set(key, event.failure)
            message = f"the {event.check} check has failed: {event.failure}"
        state.log.audit(event.at, "check", message, pool=pool, actor=event.actor)
    if changed:
        _reconsider(state, event.at)


def _reconsider(state: State, at: float) -> None:
    """Work out eligibility afresh, and stop the attempts that may not be where they are.

    Work that runs has its data already, so it is stopped only if it would write out of bounds.
    """
    state.reindex()
    fleet = state.fleet
    for attempt in list(state.attempts.values()):
        given = tuple(staging.given for staging in attempt.stagings)
        tiers = tiers_of(fleet.config, state.scheduling_class(state.tasks[attempt.task]), given)
        find_refusal = data_path_refusal if attempt.phase == "waiting" else misplaced_bucket
        if tiers and find_refusal(fleet, tiers, attempt.pool):
            workloads.request_stop(state, attempt, "residency", at)
    clusters.withdraw_strays(state)


def _deleted(state: State, event: CopyDeleted) -> None:
    key = f"{event.pool}/{event.dataset}"
    if key in state.facts[topics.COPIES].values:
        state.facts[topics.COPIES].forget(key)
        message = f"the copy of {event.dataset} in {event.pool} is deleted: {event.why}"
        state.log.audit(event.at, "transfer", message, pool=event.pool)


HANDLERS: dict[type, Callable[[State, Any], None]] = {
    StoresLocated: _located,
    PathChecked: _checked,
    CopyDeleted: _deleted,
}
