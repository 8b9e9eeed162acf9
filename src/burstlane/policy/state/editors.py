"""The fields of each record that a transition may assign to.

A table's `edit` method journals a record and returns it as one of these types. A field is left out
if it never changes, or if a table has to check the change or keep an index in step with it. Such a
field has a method on its table, as `phase` has `set_phase`. The records say what each field means.
"""

from typing import Protocol

from burstlane.model.plan import Room
from burstlane.model.reasons import Decision
from burstlane.policy.scaling.terms import Memory
from burstlane.policy.scaling.workers import WorkerMemory
from burstlane.policy.state.meters import Meter
from burstlane.policy.state.phases import Ending
from burstlane.policy.state.records import Exit
from burstlane.policy.state.replica_records import OwnReplica, Reading, Role


class WorkloadEditor(Protocol):
    """A workload that has been journalled, and so may be changed."""

    blocked_on: tuple[str, ...]
    ready_at: float | None
    cancelling: bool
    ended_tasks: dict[Ending, int]
    exit_code: int | None
    message: str | None
    warnings: tuple[str, ...]
    cost: int
    checkpoint_stall_s: float | None
    checkpoint_size: int | None
    first_held_task: int | None
    dropped_trials: int
    tasks_at_home: int
    decision: Decision | None


class ScalingEditor(Protocol):
    """The scaling of a workload that has been journalled, and so may be changed."""

    lineage: str
    wanted: int
    reason: str
    scaled_at: float
    memory: Memory
    worker_memory: WorkerMemory
    fill: int | None
    busy_at: float
    tasks_done: int
    task_seconds: float
    readings: tuple[Reading, ...]
    alerts: dict[str, str]
    tasks: list[str]
    tasks_made: int
    own: tuple[OwnReplica, ...] | None
    loads_s: tuple[float, ...]
    reclaimed_at: float | None
    repatriated_at: float
    proven: bool
    failures: int
    failed_at: float
    retry_at: float
    stable_when_capacity_was_freed: int | None
    ending: Ending | None


class TaskEditor(Protocol):
    """A task that has been journalled, and so may be changed."""

    attempts: int
    failures: int
    saved_s: float
    reclaims_without_progress: int
    losses_without_progress: int
    outran_a_lease: bool
    stays_home: str | None
    runs_at_home: bool
    datasets_seen: tuple[str, ...]
    last_pool: str | None
    step_s: float | None
    steps_left: int | None
    longest_unsaved_s: float
    restart_s: float | None
    moves: int
    saves_nothing: bool
    kept_room: Room | None
    role: Role | None
    retired_at: float | None
    cancelling: bool


class AttemptEditor(Protocol):
    """An attempt that has been journalled, and so may be changed."""

    price: int
    ingress_cost: int
    egress_cost: int
    started_at: float | None
    running_at: float | None
    node_gone_at: float | None
    checkpointed_at: float | None
    save_asked_at: float | None
    step: int | None
    total_steps: int | None
    pods: tuple[str, ...]
    first_checkpoint: tuple[float, int] | None
    checkpoints: tuple[tuple[float, int | None], ...]
    decision: Decision | None
    grace_s: float
    exits: dict[int, Exit]
    meters: tuple[Meter, ...]
    node_cost: int | None
    booked_until: float
    ready_at: float | None
    start_phases: tuple[tuple[str, float], ...]
    url: str | None
    gated: bool
    leaving: bool
    busy: bool
    tasks_done: int
    task_seconds: float


class NodeEditor(Protocol):
    """A node that has been journalled. If a time changes, `Nodes.schedule_review` has to follow."""

    lease_end: float
    drain_s: float
    renew_at: float
    booked_until: float
    idle_since: float
    machine: str | None
    joined: bool
    watched: bool
    meter: Meter | None
    ended_at: float | None
    cost: int
