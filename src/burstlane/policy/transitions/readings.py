"""Lists a scaler's latest signals beside the levels at which they add replicas, for display."""

from burstlane.model.workload.queues import QueueSpec
from burstlane.policy.scaling import pressure
from burstlane.policy.scaling.terms import Memory, Rules, Signals
from burstlane.policy.scaling.workers import PRESSED, WorkerMemory, WorkerSignals
from burstlane.policy.state.replica_records import Reading


def of_service(rules: Rules, signals: Signals, memory: Memory, slots: float) -> tuple[Reading, ...]:
    """Return the readings of a service whose replicas each take `slots` requests at a time."""
    unknown = signals.queue is None and signals.engine_waiting is None
    waiting = None if unknown else pressure.waiting_in(signals)
    limit = pressure.queue_limit(rules, signals, slots, memory.service_s) if signals.ready else 0
    return (
        Reading("Requests waiting", "", waiting, limit),
        Reading("p95 latency", "s", signals.p95_s, pressure.p95_limit(rules)),
        Reading("GPU use", "%", signals.gpu_util, rules.gpu_util or pressure.BUSY_GPU),
        Reading("Requests a second", "", signals.arrival_rps),
    )


def of_worker(
    queue: QueueSpec, signals: WorkerSignals, memory: WorkerMemory
) -> tuple[Reading, ...]:
    """Return the readings of a worker and its queue."""
    reading = signals.reading
    return (
        Reading("Messages waiting", "", reading.waiting if reading else None),
        Reading("In flight", "", reading.in_flight if reading else None),
        Reading("Oldest message", "s", reading.oldest_s if reading else None, queue.max_age),
        Reading("Time per task", "s", memory.task_s),
        Reading("CPU use", "%", signals.cpu, PRESSED),
        Reading("Memory use", "%", signals.memory, PRESSED),
    )
