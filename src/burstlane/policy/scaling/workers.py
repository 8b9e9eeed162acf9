"""Works out how many workers a queue needs. docs/tasks/run/workers.md describes the method."""

import math
from dataclasses import dataclass, replace

from burstlane.model.workload.queue_address import QueueReading
from burstlane.model.workload.queues import QueueSpec

# Workers that use more than this share of their CPU or memory are overloaded.
PRESSED = 0.85
_BUSY = 0.3
_SMOOTHING_S = 60
# Old messages shorten the time allowed for the backlog, but not below this share of `max_age`.
_MOST_HURRY = 0.25
_TASKS_REMEMBERED = 200
_REPORT_LAG_S = 10


@dataclass(frozen=True)
class WorkerSignals:
    """What is known of the queue and its workers at one moment."""

    reading: QueueReading | None  # This is None if the queue could not be read.
    wanted: int  # This is the count that was last decided.
    ready: int
    startup_s: float = 0
    # These are totals over all of the workload's attempts, as the helper measured them.
    tasks: int = 0
    task_seconds: float = 0
    # These are the workers' mean use of what they were given, from 0 to 1.
    cpu: float | None = None
    memory: float | None = None


@dataclass(frozen=True)
class WorkerMemory:
    """What `scale_workers` keeps between calls. It is stored, so its fields keep their names."""

    read_at: float | None = None
    outstanding: int = 0
    tasks: int = 0
    task_seconds: float = 0
    task_s: float | None = None
    stalled_since: float | None = None
    """Since when tasks have been in hand without any being finished."""
    arrivals_per_s: float = 0
    raised_at: float = 0
    # These say since when fewer workers would have done, and the most that were needed since.
    spare_since: float | None = None
    most_needed: int = 0


def scale_workers(
    queue: QueueSpec, memory: WorkerMemory, signals: WorkerSignals, low: int, high: int, now: float
) -> tuple[int, str, WorkerMemory]:
    """Return the count from `low` to `high`, the reason in words, and the memory for next time.

    The count rises at once. It falls after the cooldown, to the most that was needed during that.
    """
    current, reading = min(max(signals.wanted, low), high), signals.reading
    if reading is None:
        memory = replace(memory, read_at=None, spare_since=None)
        return current, "the queue can't be read, so nothing changes", memory
    learnt = _learn(memory, signals, reading, now)
    needed, reason = _needed(queue, memory, learnt, signals, reading, now)
    if needed > high:
        reason += f"; `replicas.max` is {high}"
    needed = min(max(needed, low), high)
    if needed >= current:
        raised_at = now if needed > current else learnt.raised_at
        return needed, reason, replace(learnt, spare_since=None, raised_at=raised_at)
    if learnt.spare_since is None:
        since, most = now, needed
    else:
        since, most = learnt.spare_since, max(needed, learnt.most_needed)
    if now - since < queue.cooldown:
        return (
            current,
            f"{reason}; cooling down",
            replace(learnt, spare_since=since, most_needed=most),
        )
    return (
        most,
        reason,
        replace(learnt, spare_since=now if needed < most else None, most_needed=needed),
    )


def _learn(
    memory: WorkerMemory, signals: WorkerSignals, reading: QueueReading, now: float
) -> WorkerMemory:
    """Update the estimates of how long a task takes and of how fast tasks arrive."""
    done, task_s = max(signals.tasks - memory.tasks, 0), memory.task_s
    if done:
        latest = max(signals.task_seconds - memory.task_seconds, 0) / done
        weight = done / (done + min(memory.tasks, _TASKS_REMEMBERED))
        task_s = latest if task_s is None else task_s + weight * (latest - task_s)
    outstanding, rate = reading.waiting + (reading.in_flight or 0), memory.arrivals_per_s
    if memory.read_at is not None and (elapsed := now - memory.read_at) > 0:
        # Not clipped at zero: reports lag the queue, and the errors have to cancel.
        arrived = outstanding - memory.outstanding + done
        rate += -math.expm1(-elapsed / _SMOOTHING_S) * (arrived / elapsed - rate)
    stalled_since = now if memory.stalled_since is None else memory.stalled_since
    return replace(
        memory,
        stalled_since=stalled_since if signals.ready and reading.in_flight and not done else None,
        read_at=now,
        outstanding=outstanding,
        tasks=signals.tasks,
        task_seconds=signals.task_seconds,
        task_s=task_s,
        arrivals_per_s=rate,
    )


def _needed(
    queue: QueueSpec,
    before: WorkerMemory,
    memory: WorkerMemory,
    signals: WorkerSignals,
    reading: QueueReading,
    now: float,
) -> tuple[int, str]:
    """Return how many workers the queue needs now, whatever the bounds, and the reason in words."""
    if memory.outstanding == 0:
        if reading.in_flight is None and signals.ready and (signals.cpu or 0) > _BUSY:
            return signals.wanted, "nothing waits, but the workers' CPUs are still busy"
        return 0, "nothing waits and nothing is in flight"
    reason = f"{reading.waiting:,} waiting, {reading.in_flight or 0:,} in flight"
    if reading.oldest_s is not None:
        reason += f", the oldest for {reading.oldest_s:.0f} s"
    # The last step up has had time to show its effect.
    settled = signals.ready >= signals.wanted and now - memory.raised_at >= (
        signals.startup_s + queue.max_age * _MOST_HURRY
    )
    task_s = queue.task_time if memory.task_s is None else memory.task_s
    if memory.task_s is not None and memory.stalled_since is not None:
        # A task is timed only at its end. Those in hand have already taken this long.
        so_far_s = now - memory.stalled_since - _REPORT_LAG_S
        task_s = max(memory.task_s, so_far_s) if so_far_s > queue.max_age else task_s
    if task_s is None:
        needed = max(signals.wanted, 1)
        if settled and _falling_behind(queue, memory, reading):
            needed, reason = 2 * signals.wanted or 1, f"{reason}, and falling behind"
    else:
        needed = _by_task_time(queue, memory, signals, reading, task_s)
        reason += f", {task_s:.3g} s a task"
    if reading.waiting and max(signals.cpu or 0, signals.memory or 0) > PRESSED:
        growing = settled and memory.outstanding > before.outstanding
        needed = max(needed, signals.wanted + growing)
        reason += ", and CPU or memory is nearly used up"
    busy = math.ceil((reading.in_flight or 0) / queue.concurrency)
    needed = max(needed, min(busy, signals.wanted), 1)
    # More workers than messages would only idle. Where flight is unknown, all may hold one.
    unseen = signals.wanted if reading.in_flight is None else 0
    return min(needed, math.ceil(memory.outstanding / queue.concurrency) + unseen), reason


def _falling_behind(queue: QueueSpec, memory: WorkerMemory, reading: QueueReading) -> bool:
    """Return whether the backlog will not clear within `max_age`, where no task has been timed.

    With no task reports, the arrival rate is the rate at which the queue grows.
    """
    if reading.waiting <= -memory.arrivals_per_s * queue.max_age:
        return False
    return reading.oldest_s is None or reading.oldest_s > queue.max_age * _MOST_HURRY


def _by_task_time(
    queue: QueueSpec,
    memory: WorkerMemory,
    signals: WorkerSignals,
    reading: QueueReading,
    task_s: float,
) -> int:
    """Return enough workers for what arrives, and for the backlog left when new ones are up."""
    worker_s = task_s / queue.concurrency
    steady = max(memory.arrivals_per_s, 0) * worker_s
    backlog_s = reading.waiting * worker_s
    allowed_s = max(queue.max_age - (reading.oldest_s or 0), queue.max_age * _MOST_HURRY)
    needed = steady + backlog_s / allowed_s
    if needed > signals.ready:
        left_s = backlog_s - (signals.ready - steady) * signals.startup_s
        # Nobody is started for less work than starting takes.
        later = steady + max(left_s, 0) / max(allowed_s, signals.startup_s)
        needed = max(signals.ready, min(needed, later))
    return math.ceil(needed - 1e-9)
