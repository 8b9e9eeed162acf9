"""Records what workloads do with their GPUs: the work that they finish, and how busy they are."""

from typing import Any, TypedDict

from burstlane.model.events import MemberMeasured, NativeGpusMeasured
from burstlane.model.measurement import Measurement
from burstlane.model.served import Served
from burstlane.model.units import format_duration
from burstlane.policy.state import topics
from burstlane.policy.state.records import Attempt
from burstlane.policy.state.state import State
from burstlane.policy.transitions.workloads import request_stop, warn

# These are levels of the mean utilisation over one report, from 0 to 1.
IDLE_BELOW = 0.02
STARVED_BELOW, CPUS_FULL_ABOVE = 0.6, 0.85
# One report is capped, as users' own servers count the tokens and must not overflow a sum.
_MAX_COUNT = 10**10


class Utilisation(TypedDict):
    """How one attempt has used its GPUs since they were first reported idle or starved.

    The times are the mean over its nodes.
    """

    workload: str
    name: str
    team: str
    pool: str
    gpus: int
    millicpus: int
    price: int
    at: float
    measured_s: float
    idle_s: float
    starved_s: float
    starved_busy_s: float  # This is the part of `starved_s` in which the GPUs worked.
    # This holds each rank's last report, and for how long it has been idle without a break.
    ranks: dict[str, Any]


def served(
    state: State,
    workload: str,
    pool: str,
    at: float,
    requests: int = 0,
    tokens: int = 0,
    tasks: int = 0,
    key: str = "",
    busy_s: float = 0,
) -> None:
    """Record the requests, tokens or queue items that a workload has handled in one pool."""
    requests, tokens, tasks = (min(max(n, 0), _MAX_COUNT) for n in (requests, tokens, tasks))
    if requests or tokens or tasks or busy_s:
        state.log.served(Served(at, workload, pool, requests, tokens, tasks, key, busy_s))


def add_to_history(state: State, attempt: Attempt, event: MemberMeasured) -> None:
    """Record a member's reading for `top` and the books."""
    # A job can send reports too, so none may cover more time than its attempt has had.
    seconds = min(event.seconds, event.at - (attempt.started_at or 0))
    if seconds > 0 and 0 <= event.rank < len(attempt.slots):
        gpus = len(attempt.slots[event.rank].devices)
        state.log.measured(
            Measurement(
                at=event.at,
                seconds=seconds,
                team=state.workloads[attempt.workload].job.team,
                pool=attempt.pool,
                gpus=gpus,
                gpu=event.gpu if gpus else None,
                attempt=attempt.id,
                rank=event.rank,
                gpu_memory=event.gpu_memory,
                gpu_memory_total=event.gpu_memory_total,
                cpus=event.cpus,
                memory=event.memory_bytes,
            )
        )


def native_gpus_measured(state: State, event: NativeGpusMeasured) -> None:
    """Record how busy each team's native jobs have kept their GPUs."""
    for team, gpus, share in event.teams:
        state.log.measured(Measurement(event.at, event.seconds, team, event.pool, gpus, share))


def measured(
    state: State,
    attempt_id: str,
    rank: int,
    at: float,
    seconds: float,
    gpu: float | None,
    cpu: float | None,
) -> None:
    """Add a member's report to its attempt's utilisation, and stop a job that idles too long.

    Only measured time counts, so an outage or an unreadable GPU never looks like idleness.
    """
    attempt = state.attempts.get(attempt_id)
    if not attempt or not attempt.gpus or gpu is None or not 0 <= rank < len(attempt.slots):
        return
    idle = gpu < IDLE_BELOW
    starved = not idle and gpu < STARVED_BELOW and (cpu or 0) > CPUS_FULL_ABOVE
    seen: Utilisation | None = state.facts[topics.UTILISATION].get(attempt_id)
    if seen is None and not (idle or starved):
        return
    seen = seen or _first_sight(state, attempt)
    last_at, streak_s = seen["ranks"].get(str(rank)) or (None, 0.0)
    if last_at is not None and at <= last_at:
        return  # The report has come twice.
    seen["ranks"][str(rank)] = [at, streak_s + seconds if idle else 0.0]
    share_s = seconds / len(attempt.slots)
    seen["at"] = max(seen["at"], at)
    seen["measured_s"] += share_s
    seen["idle_s"] += share_s * idle
    seen["starved_s"] += share_s * starved
    seen["starved_busy_s"] += share_s * starved * gpu
    state.facts[topics.UTILISATION].set(attempt_id, seen)
    if idle and len(seen["ranks"]) == len(attempt.slots):
        _stop_if_idle(state, attempt, min(streak for _, streak in seen["ranks"].values()), at)


def _first_sight(state: State, attempt: Attempt) -> Utilisation:
    """Return an attempt's utilisation before anything has been measured."""
    job = state.workloads[attempt.workload].job
    return Utilisation(
        workload=job.id,
        name=job.name,
        team=job.team,
        pool=attempt.pool,
        gpus=attempt.gpus,
        millicpus=sum(slot.millicpus for slot in attempt.slots),
        price=attempt.price,
        at=0,
        measured_s=0,
        idle_s=0,
        starved_s=0,
        starved_busy_s=0,
        ranks={},
    )


def _stop_if_idle(state: State, attempt: Attempt, idle_s: float, at: float) -> None:
    """Stop a job whose GPUs have all been idle for longer than the config allows."""
    config, workload = state.fleet.config, state.workloads[attempt.workload]
    limit_s = config.books.stop_idle_gpus_after
    # Services and workers wait for work by design, and their scaler sizes them.
    if limit_s is None or idle_s < limit_s or workload.scaling or attempt.stop_reason:
        return
    state.workloads.edit(
        workload
    ).message = (
        f"its GPUs were idle for {format_duration(idle_s)}, over `books.stop_idle_gpus_after`"
    )
    warn(state, workload, f"It was stopped: {workload.message}.", at)
    request_stop(state, attempt, "cancelled", at)
