"""Keeps a restored installation paused until it has been reconciled and an operator resumes it.

Its facts are on the topic `RECOVERY`, under these keys:

    paused            when the backup was taken and restored
    resume            a request that waits for one more look at everything
    source/<name>     the last look at a burst pool, or at the store
    attempt/<id>      an attempt that began after the backup, and has not been seen to end
    machine/<id>      how far an unrecorded machine's bill has been booked, and for how much
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from burstlane.model.calendar import split_by_month
from burstlane.model.config.config import Config
from burstlane.model.events import (
    STORE,
    AttemptsFound,
    CancelRequested,
    FoundAttempt,
    MemberExited,
    OrphanRemoved,
    Reconciled,
    ResumeRequested,
    SpendFound,
)
from burstlane.model.money import charge
from burstlane.model.plan import Plan, Slot, Stop, Waiting
from burstlane.model.reasons import Decision
from burstlane.model.units import format_duration
from burstlane.policy.money import metering
from burstlane.policy.scheduler import leases
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state import topics
from burstlane.policy.state.journal import LedgerEntry
from burstlane.policy.state.records import Attempt, Exit, Outcome, Task
from burstlane.policy.state.state import State
from burstlane.policy.state.view import StateView
from burstlane.policy.transitions import attempts, nodes, workloads

PAUSED = "The installation was restored from a backup, and starts nothing until `burstlane resume`."


def is_paused(state: StateView) -> bool:
    """Return whether the installation was restored from a backup and has not been resumed."""
    return state.facts[topics.RECOVERY].get("paused") is not None


def sources(config: Config) -> list[str]:
    """Return what has to be reconciled after a restore: each burst pool, and the store."""
    return [*(name for name, pool in config.pools.items() if not pool.owned), STORE]


def decide_while_paused(state: StateView, now: float) -> Plan:
    """Renew leases, and stop what has been cancelled. Nothing is started, rented or returned."""
    snapshot = Snapshot(state, now)
    for name, attempt in sorted(state.attempts.to_stop.items()):
        grace_s = state.workloads[attempt.workload].job.spec.grace
        snapshot.plan.actions.append(Stop(name, attempt.stop_reason or "cancelled", grace_s))
    for node in state.nodes.values():
        if node.renew_at > now or node.leaving or node.phase == "launching":
            continue
        # A lease that has lapsed on our record may have been renewed after the backup.
        look = state.facts[topics.RECOVERY].get(f"source/{node.offer.pool}") or {}
        holds = now < node.drain_at or node.id in look.get("running", ())
        if holds and state.nodes.attempts_on[node.id]:
            leases.renew(snapshot, node)
    for sub_queue in state.queue.sub_queues.values():
        if sub_queue.unexplained:
            decisions = dict.fromkeys(sub_queue.unexplained, Decision(now, PAUSED, ()))
            snapshot.plan.waiting.append(Waiting(sub_queue.key, PAUSED, decisions))
    return snapshot.plan


def _resume_requested(state: State, event: ResumeRequested) -> None:
    if is_paused(state):
        state.facts[topics.RECOVERY].set("resume", {"request": event.request, "force": event.force})


def reconciled(state: State, event: Reconciled) -> None:
    """Record a look at one source, and resume once every source has been seen since the request."""
    if not is_paused(state):
        return
    facts, key = state.facts[topics.RECOVERY], f"source/{event.source}"
    before = facts.get(key) or {}
    look = {"at": event.at, "request": event.request, "error": event.error}
    facts.set(key, look | {"notes": list(event.notes), "running": list(event.running)})
    for note in event.notes:
        if note not in before.get("notes", ()):
            state.log.audit(event.at, "reconcile", f"{event.source}: {note}")
    state.facts.count(
        "nodes",
        max(event.highest_node_number - (state.facts[topics.COUNTERS].get("nodes") or 0), 0),
    )
    if (wish := facts.get("resume")) is None:
        return
    looks = {name: facts.get(f"source/{name}") or {} for name in sources(state.fleet.config)}
    if any(look.get("request") != wish["request"] for look in looks.values()):
        return
    facts.forget("resume")
    unseen = [name for name, look in looks.items() if look["error"]]
    if wish["force"] or not unseen:
        facts.forget("paused")
        for name in [name for name in facts.values if name.startswith("attempt/")]:
            facts.forget(name)
        waived = f", without having reconciled {', '.join(unseen)}" if unseen else ""
        state.log.audit(event.at, "resume", f"an operator resumed the installation{waived}")


def _spend_found(state: State, event: SpendFound) -> None:
    """Book the cost of a machine that has no record, since its last booking.

    It was rented after the backup, or it came after its launch had been given up.
    """
    key = f"machine/{event.machine}"
    since, booked = state.facts[topics.RECOVERY].get(key) or (event.started_at, 0)
    for month, seconds in split_by_month(since, event.at, state.fleet.config.time_zone):
        amount = charge(event.price, seconds)
        about = (event.team, event.pool, "unknown", amount)
        entry = LedgerEntry(event.at, month, "rental", *about, seconds=seconds, node=event.machine)
        metering.book(state, replace(entry, part="unknown"))
        booked += amount
        state.facts[topics.RECOVERY].set(key, (event.at, booked))
    if event.at > since and not is_paused(state):  # While paused, the comparison lists them.
        message = (
            f"{event.machine} was billed for {format_duration(event.at - since)} with no record"
        )
        about_it = {"team": event.team, "pool": event.pool, "node": event.machine}
        state.log.audit(event.at, "sweep", f"{message}, and is booked", **about_it)


def _orphan_removed(state: State, event: OrphanRemoved) -> None:
    """Book a removed machine's whole cost, less the part that has been booked since the restore."""
    key = f"machine/{event.machine}"
    if found := state.facts[topics.RECOVERY].get(key):
        state.facts[topics.RECOVERY].forget(key)
        event = replace(event, cost=event.cost - found[1])
    nodes.orphan_removed(state, event)


def _attempts_found(state: State, event: AttemptsFound) -> None:
    if is_paused(state):
        take_in(state, event)


def take_in(state: State, event: AttemptsFound) -> None:
    """Bring a task up to date with its attempts that were found in the store."""
    for found in event.attempts:
        task, name = state.tasks.get(event.task), f"{event.task}.{found.number}"
        if task is None:
            return
        if found.number > task.attempts:
            if name in state.attempts and found.ended_at is None:
                continue  # It waits on our record, and will run as soon as its nodes are seen.
            _supersede(state, task, found.started_at)
            if task.id not in state.tasks:
                return
            # A number that is used again would be fenced off from its own checkpoints.
            state.tasks.edit(task).attempts = found.number
            state.facts[topics.RECOVERY].set(f"attempt/{name}", True)
        if found.ended_at is not None and state.facts[topics.RECOVERY].get(f"attempt/{name}"):
            state.facts[topics.RECOVERY].forget(f"attempt/{name}")
            attempt = _record(state, task, found, found.ended_at)
            _conclude(state, task, attempt, found.ended_at, newest=found is event.attempts[-1])


def _supersede(state: State, task: Task, at: float) -> None:
    """End the task's attempts and ticket on our record, because a later attempt has begun."""
    if ticket := state.tickets.get(task.id):
        state.tickets.remove(ticket)
    for attempt in [
        other for other in state.attempts.of_workload(task.workload) if other.task == task.id
    ]:
        if attempt.phase == "waiting":
            workloads.request_stop(state, attempt, "lost", at)
        for rank in range(len(attempt.slots)):
            attempts.member_exited(state, MemberExited(at, attempt.id, rank, stopped="lost"))


def _record(state: State, task: Task, found: FoundAttempt, ended_at: float) -> Attempt:
    """Journal and book an attempt that began and ended after the backup."""
    config, spec = state.fleet.config, state.workloads[task.workload].job.spec
    millicpus, price = int((spec.cpus or 0) * 1000), 0
    if found.market == "owned" and found.pool in config.pools:
        price = metering.home_price(config, found.pool, found.gpus_each, millicpus)
    devices = tuple(range(found.gpus_each))
    exits = {rank: Exit(*result) for rank, result in enumerate(found.exits)}
    attempt = Attempt(
        id=f"{task.id}.{found.number}",
        task=task.id,
        workload=task.workload,
        number=found.number,
        pool=found.pool,
        market=found.market,
        slots=tuple(Slot(node, devices, millicpus, 0, 0) for node in found.nodes),
        price=price * len(found.nodes),
        expected_end=ended_at,
        estimated=False,
        reason="It ran after the backup was taken, and was found in the store.",
        phase="ended",
        started_at=found.started_at,
        running_at=found.started_at,
        ended_at=ended_at,
        exits=exits,
        outcome=_outcome(list(exits.values())),
    )
    state.attempts.record_past(attempt)
    metering.book_attempt(state, attempt, found.started_at, "allocate")
    metering.book_use(state, attempt, found.started_at, ended_at)
    return attempt


def _outcome(exits: list[Exit]) -> Outcome:
    if all(result.clean for result in exits):
        return "succeeded"
    return next(
        (result.stopped for result in exits if result.stopped and result.stopped != "peer"),
        "failed",
    )


def _conclude(state: State, task: Task, attempt: Attempt, at: float, *, newest: bool) -> None:
    """End the task, or count a failure, as the found attempt's outcome requires."""
    workload = state.workloads[task.workload]
    message = f"{workload.job.name} attempt {attempt.number} was found: {attempt.outcome}"
    state.log.audit(at, "reconcile", message, team=workload.job.team, workload=task.workload)
    if workload.blocked_on:
        return  # A stage before it has to run again, and then so has this one.
    if attempt.outcome == "succeeded":
        workloads.end_task(state, task, "succeeded", at)
    elif attempt.outcome == "cancelled" and newest:
        # One task can be cancelled alone. If all were, the store has a mark that says so.
        index = task.index if workload.job.spec.task_count > 1 else None
        workloads.cancel(state, CancelRequested(at, task.workload, task=index))
    elif attempt.outcome in ("failed", "timeout"):
        state.tasks.edit(task).failures += 1
        if task.failures > workload.job.spec.retries and newest:
            attempts.record_failure(state, workload, task, attempt)
            workloads.end_task(state, task, "failed", at)


HANDLERS: dict[type, Callable[[State, Any], None]] = {
    AttemptsFound: _attempts_found,
    SpendFound: _spend_found,
    ResumeRequested: _resume_requested,
    OrphanRemoved: _orphan_removed,
}
