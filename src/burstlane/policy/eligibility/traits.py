"""Says how each kind of workload behaves, so that the policy tests a trait and never a kind.

A new kind of workload needs a row in `TRAITS`. If no trait says how it differs, add a trait.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from burstlane.model.workload.spec import Kind, WorkloadSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """The ways in which kinds of workload differ, as far as the policy is concerned."""

    runs_to_completion: bool
    """Each task has a fixed amount of work. A stop loses whatever it has not checkpointed."""
    long_running: bool
    """It runs as replicas whose number is scaled, and it lasts until somebody ends it."""
    serves: bool
    """It answers requests, so it goes before batch work and is drained before it is stopped."""
    never_ends: bool
    """No estimate says when an attempt will free its capacity, so nothing waits for that."""
    consumes_queue: bool
    """Its replicas take items from a queue, and any of them can do the work of another."""


TRAITS: Mapping[Kind, Traits] = {
    "job": Traits(
        runs_to_completion=True,
        long_running=False,
        serves=False,
        never_ends=False,
        consumes_queue=False,
    ),
    "service": Traits(
        runs_to_completion=False,
        long_running=True,
        serves=True,
        never_ends=True,
        consumes_queue=False,
    ),
    "worker": Traits(
        runs_to_completion=False,
        long_running=True,
        serves=False,
        never_ends=False,
        consumes_queue=True,
    ),
}


def traits_of(spec: WorkloadSpec) -> Traits:
    """Return the traits of the workload's kind."""
    return TRAITS[spec.kind]
