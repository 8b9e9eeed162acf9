"""A scaler's latest signals beside the levels at which they add replicas, kept to be shown."""

from burstlane.model.workload.queues import QueueSpec
from burstlane.policy.scaling import pressure
from burstlane.policy.scaling.terms import Memory, Rules, Signals
from burstlane.policy.scaling.workers import PRESSED, WorkerMemory, WorkerSignals
from burstlane.policy.state.replica_records import Reading


def of_service(rules: Rules, signals: Signals, memory: Memory, slots: float) -> tuple[Reading, ...]:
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
    it = signals.reading
    return (
        Reading("Messages waiting", "", it.waiting if it else None),
        Reading("In flight", "", it.in_flight if it else None),
        Reading("Oldest message", "s", it.oldest_s if it else None, queue.max_age),
        Reading("Time per task", "s", memory.task_s),
        Reading("CPU use", "%", signals.cpu, PRESSED),
        Reading("Memory use", "%", signals.memory, PRESSED),
    )
