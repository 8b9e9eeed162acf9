"""What findings about buckets, copies and paths do to the state."""

from collections.abc import Callable
from typing import Any

from burstlane.model.config.stores import BucketLocation
from burstlane.model.events import CopyDeleted, PathChecked, StoresLocated
from burstlane.policy.eligibility.data_paths import data_path_refusal, misplaced_bucket
from burstlane.policy.eligibility.residency import tiers_of
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.transitions import clusters, workloads


def _located(state: ClusterState, event: StoresLocated) -> None:
    changed = False
    for key, place in event.places.items():
        known = state.store_places.get(key)
        # A bucket does not move while its cloud is out of reach.
        if known and (
            BucketLocation(*known) == place
            or (place.problem and not BucketLocation(*known).problem)
        ):
            continue
        changed = True
        state.store_places.set(key, list(place))
        state.audit(event.at, "check", f"the store {key.split()[0]} is {place}")
    if changed:
        _reconsider(state, event.at)


def _checked(state: ClusterState, event: PathChecked) -> None:
    changed = False
    for pool in event.pools:
        key = f"{pool}/{event.check}"
        if state.failed_checks.get(key) == event.failure:
            continue
        changed = True
        if event.failure is None:
            state.failed_checks.forget(key)
            message = f"the {event.check} check passes again"
        else:
            state.failed_checks.set(key, event.failure)
            message = f"the {event.check} check has failed: {event.failure}"
        state.audit(event.at, "check", message, pool=pool, actor=event.actor)
    if changed:
        _reconsider(state, event.at)


def _reconsider(state: ClusterState, at: float) -> None:
    """Work that runs has its data already, and is stopped only if it would write out of bounds."""
    state.reindex()
    fleet = state.fleet
    for attempt in list(state.attempts.values()):
        given = tuple(staging.given for staging in attempt.stagings)
        tiers = tiers_of(fleet.config, state.demand(state.tasks[attempt.task]), given)
        objects = data_path_refusal if attempt.phase == "waiting" else misplaced_bucket
        if tiers and objects(fleet, tiers, attempt.pool):
            workloads.request_stop(state, attempt, "residency", at)
    clusters.withdraw_strays(state)


def _deleted(state: ClusterState, event: CopyDeleted) -> None:
    key = f"{event.pool}/{event.dataset}"
    if key in state.copies.values:
        state.copies.forget(key)
        message = f"the copy of {event.dataset} in {event.pool} is deleted: {event.why}"
        state.audit(event.at, "transfer", message, pool=event.pool)


HANDLERS: dict[type, Callable[[ClusterState, Any], None]] = {
    StoresLocated: _located,
    PathChecked: _checked,
    CopyDeleted: _deleted,
}
