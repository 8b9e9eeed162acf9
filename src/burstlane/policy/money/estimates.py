"""Estimates how long a task should take, and what moving its data costs."""

import math
from functools import lru_cache
from typing import NamedTuple

from burstlane.economics.interruptions import (
    best_interval,
    overhead_factor,
    time_without_checkpoints,
)
from burstlane.model.config.config import Config
from burstlane.model.money import MICROS
from burstlane.model.plan import Staging
from burstlane.model.providers.egress import egress_per_gb
from burstlane.model.units import GB, HOUR
from burstlane.policy.eligibility.data_paths import copy_key, sends_home
from burstlane.policy.eligibility.pools import Eligibility, must_travel, sources_of
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.money.remote_transfers import cost_of_sending, input_fetches
from burstlane.policy.state import topics
from burstlane.policy.state.durations import ASSUMED_DURATION_S, assumed_reload_s
from burstlane.policy.state.records import Attempt, Task, Workload
from burstlane.policy.state.view import StateView

# A save is assumed to take this long until the checkpoint library has measured it.
# Work shorter than an hour is taken to have proportionally less state.
_ASSUMED_STALL_S = 90
# Work that has outlived its estimate is still taken to have this share of it left.
_LEAST_SHARE_LEFT = 0.1
# A deadline is planned for an error of this share: of the whole estimate, or, once the task's
# pace has been measured, of what is left.
_ESTIMATE_MARGIN, _MEASURED_MARGIN = 0.1, 0.05


class RemainingWork(NamedTuple):
    """How much of a task is left, and how long it takes to save and to reload."""

    seconds: float
    known: bool
    stall_s: float
    reload_s: float
    margin_s: float = 0
    overdue: bool = False  # It could end at any moment.


class Transfer(NamedTuple):
    """The data that has to move for a task to run in a pool, with its cost and its times."""

    stagings: tuple[Staging, ...] = ()
    egress_cost: int = 0
    cost: int = 0  # This is the cost in and out together.
    in_s: float = 0
    out_s: float = 0
    inputs_cost: int = 0  # This part of `cost` is for what its nodes fetch from buckets and hubs.


NO_TRANSFER = Transfer()


def work_left(
    state: StateView, workload: Workload, task: Task, unsaved_s: float = 0
) -> RemainingWork:
    """Estimate what is left of a task from its measured pace, or else from its duration.

    `unsaved_s` is work that counts as done although no checkpoint holds it yet.
    """
    known = state.duration(workload)
    duration = known or ASSUMED_DURATION_S
    if (native := workload.job.native) and native.time_limit_s:
        duration = min(duration, native.time_limit_s)
    scale = min(duration / HOUR, 1)
    stall_s = workload.checkpoint_stall_s
    costs = _ASSUMED_STALL_S * scale if stall_s is None else stall_s, assumed_reload_s(duration)
    if task.step_s and task.steps_left is not None:
        left = max(task.step_s * task.steps_left - unsaved_s, task.step_s)
        return RemainingWork(left, True, *costs, left * _MEASURED_MARGIN)
    done_s = task.saved_s + unsaved_s
    if known is None:
        # Lengths are heavy-tailed: work that has run for ten hours has about ten more to go.
        return RemainingWork(
            max(duration - done_s, done_s), False, *costs, duration * _ESTIMATE_MARGIN
        )
    left, least = duration - done_s, duration * _LEAST_SHARE_LEFT
    if -left > least:
        # Well past its estimate, it is taken to have as long again to go as it has overrun.
        return RemainingWork(-left, True, *costs)
    # The least that is taken to be left is itself a margin, so the two are not added up.
    margin_s = max(duration * _ESTIMATE_MARGIN - max(least - left, 0), 0)
    return RemainingWork(max(left, least), True, *costs, margin_s, left < least)


def work_left_now(state: StateView, attempt: Attempt, now: float) -> RemainingWork:
    """Estimate what would be left of a running attempt's task if it stopped and saved now."""
    task = state.tasks[attempt.task]
    since = (task.step_s and attempt.checkpointed_at) or attempt.running_at or now
    return work_left(state, state.workloads[attempt.workload], task, max(now - since, 0))


def checkpoint_egress(config: Config, workload: Workload, task: Task, pool: str) -> int:
    """Return what it costs to bring the task's last checkpoint to this pool."""
    if not workload.checkpoint_size or task.last_pool not in config.pools:
        return 0
    return _move(config, workload.checkpoint_size, lies_in(config, task.last_pool), pool)[0]


def lies_in(config: Config, pool: str) -> str:
    """Return the pool that holds what was saved in `pool`."""
    return config.home_of(pool) if pool in config.pools and sends_home(config, pool) else pool


def cost_of_sending_home(config: Config, size: int, pool: str) -> int:
    return _move(config, size, pool, config.home_of(pool))[0]


def expected_saves(
    scheduling_class: SchedulingClass, task: Task, work: RemainingWork, node_rate: float
) -> int:
    """Return how many checkpoints the rest of the work should make, the last one included."""
    interval_s = (
        scheduling_class.checkpoint if isinstance(scheduling_class.checkpoint, float) else None
    )
    interval_s = interval_s or task.longest_unsaved_s
    interval_s = interval_s or min(
        best_interval(node_rate * scheduling_class.nodes, work.stall_s), HOUR
    )
    return math.ceil(work.seconds / max(interval_s, 1))


def seconds_on_spot(
    scheduling_class: SchedulingClass, work: RemainingWork, node_rate: float, boot_s: float
) -> float:
    """Return the expected paid time on spot, including checkpoints, lost work and restarts."""
    rate, restart_s = node_rate * scheduling_class.nodes, boot_s + work.reload_s
    unprotected = time_without_checkpoints(rate, work.seconds, restart_s)
    if not scheduling_class.checkpoints:
        return unprotected
    interval = (
        scheduling_class.checkpoint if isinstance(scheduling_class.checkpoint, float) else None
    )
    return min(unprotected, work.seconds * _factor(rate, interval, work.stall_s, restart_s))


@lru_cache(maxsize=4096)
def _factor(rate: float, interval_s: float | None, stall_s: float, restart_s: float) -> float:
    """Return by how much checkpoints and interruptions multiply the running time."""
    interval_s = interval_s or best_interval(rate, stall_s)
    return overhead_factor(rate, interval_s, stall_s, restart_s) if interval_s < math.inf else 1


def transfer_to(
    state: StateView, scheduling_class: SchedulingClass, eligibility: Eligibility, pool: str
) -> Transfer:
    """Return the transfers for a run in this pool: the data that it lacks, and the outputs."""
    if not (scheduling_class.datasets or scheduling_class.output_size or scheduling_class.inputs):
        return NO_TRANSFER
    config, stagings = state.fleet.config, []
    for asked, given in zip(scheduling_class.datasets or (), eligibility.given[pool], strict=True):
        if not must_travel(config, given, pool):
            stagings.append(Staging(asked, given, None))
            continue
        dataset = config.datasets[given]
        copied = (
            copy_key(config, pool, given) in state.facts[topics.COPIES].values
            and not dataset.in_place
        )
        size = 0 if copied else dataset.size
        sources = sources_of(config, given, pool) or (config.home_of(pool),)
        cost, seconds, source = min(
            (*_move(config, size, source, pool), source) for source in sources
        )
        stagings.append(Staging(asked, given, source, size, cost, seconds))
    egress_cost, out_s = _move(config, scheduling_class.output_size, pool, config.home_of(pool))
    destination, nodes = scheduling_class.destination, scheduling_class.nodes
    egress_cost += cost_of_sending(config, destination, pool, scheduling_class.output_size)
    team, inputs = scheduling_class.team, scheduling_class.inputs
    fetches = input_fetches(state, team, inputs, pool, eligibility.given[pool], [""])
    inputs_cost = sum(fetch.cost for fetch in fetches) * (1 if config.pools[pool].owned else nodes)
    cost = egress_cost + inputs_cost + sum(staging.cost for staging in stagings)
    in_s = sum(staging.seconds for staging in stagings) + sum(fetch.seconds for fetch in fetches)
    return Transfer(tuple(stagings), egress_cost, cost, in_s, out_s, inputs_cost)


def _move(config: Config, size: int, source: str, destination: str) -> tuple[int, float]:
    """Return the cost and the seconds of moving this many bytes between two pools."""
    if source == destination:
        return 0, 0
    start, end = config.pools[source], config.pools[destination]
    cost = (egress_per_gb(config, source, destination) + end.ingress_per_gb) * size * MICROS / GB
    return int(cost), size / min(start.bandwidth, end.bandwidth)
