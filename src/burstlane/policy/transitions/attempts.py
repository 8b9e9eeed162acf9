"""An attempt's life: waiting, starting, running, stopping, ended."""

from burstlane.model.events import AttemptWarned, Checkpointed, MemberExited, MemberStarted
from burstlane.model.plan import Start, Stop
from burstlane.model.units import format_duration, format_size
from burstlane.policy.eligibility.data_paths import copy_key, is_read_in_place, sends_home
from burstlane.policy.money import metering
from burstlane.policy.money.estimates import checkpoint_egress
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.records import Attempt, Exit, Outcome, Task, Workload
from burstlane.policy.transitions import replicas, tickets, transfers
from burstlane.policy.transitions.workloads import (
    end_task,
    record_decision,
    refresh,
    request_stop,
    warn,
)

# A task that takes its node or supervisor down this often, with nothing saved, is the cause.
MAX_BARREN_LOSSES = 10
TIMEOUT_EXIT_CODE = 124
_FOR_GOOD_S = 365 * 86400
_LEAST_SHARE_MEASURED = 0.02

_CHECKPOINTS_SHOWN = 40
_INTERRUPTIONS = (
    "reclaimed",
    "lease",
    "lost",
    "preempted",
    "moved",
    "residency",
    "retired",
    "held-back",
    "displaced",
)
_LEASE_RAN_OUT = (
    "Its node's lease ran out with nothing saved: the budget was spent, or the server was away."
)
_NOTHING_SAVED = (
    "It says that it checkpoints, but saved nothing. "
    "Save to $BURSTLANE_CHECKPOINT_DIR, or name the script's own folder in `checkpoint_dir`."
)


def start(state: ClusterState, action: Start, at: float, ticket: str | None = None) -> None:
    task = state.tasks[action.task]
    workload, slots = state.workloads[task.workload], action.slots
    if action.market == "owned":
        each = metering.home_price(
            state.fleet.config, action.pool, len(slots[0].devices), slots[0].millicpus
        )
    else:
        each = metering.share_of_price(state.nodes[slots[0].node].offer, slots[0])
    attempt = Attempt(
        f"{task.id}.{task.attempts + 1}",
        task.id,
        task.workload,
        task.attempts + 1,
        action.pool,
        action.market,
        slots,
        each * len(slots),
        action.expected_end,
        state.duration(workload) is not None,
        action.stagings,
        sum(staging.cost for staging in action.stagings)
        + checkpoint_egress(state.fleet.config, workload, task, action.pool),
        action.egress_cost,
        action.decision.summary if action.decision else None,
        ticket=ticket,
    )
    if task.role == "baseline" and workload.job.spec.kind == "service":
        # Nothing should wait at home for it to end.
        attempt.expected_end, attempt.estimated = at + _FOR_GOOD_S, True
    if state.predecessor(attempt):
        attempt.decision = action.decision
    else:
        state.queue.remove(task)
    state.attempts[attempt.id] = state.journal.attempts[attempt.id] = attempt
    state.index_attempt(attempt)
    if action.decision and not attempt.decision:
        record_decision(state, workload, action.decision)
    launch_if_ready(state, attempt, at)
    refresh(state, workload)


def launch_if_ready(state: ClusterState, attempt: Attempt, at: float) -> None:
    rented = attempt.market != "owned"
    if rented and any(state.nodes[slot.node].phase != "ready" for slot in attempt.slots):
        return
    task, job = state.tasks[attempt.task], state.workloads[attempt.workload].job
    if attempt.decision:
        record_decision(state, state.workloads[job.id], attempt.decision)
        attempt.decision, state.journal.attempts[attempt.id] = None, attempt
    if running := state.predecessor(attempt):
        request_stop(state, running, "moved", at)
        return
    if state.shared and tickets.holds_back(state, attempt, at):
        return
    attempt.phase, attempt.started_at, task.attempts = "starting", at, attempt.number
    state.stop_waiting(attempt)
    state.journal.attempts[attempt.id], state.journal.tasks[task.id] = attempt, task
    metering.attempt_launched(state, attempt, at)
    if state.audited:
        nodes = ", ".join(slot.node for slot in attempt.slots if slot.node) or attempt.pool
        _audit(state, attempt, at, "allocate", f"starts on {nodes} ({attempt.market})")
    attempt.ingress_cost = 0
    for staging in attempt.stagings:
        if staging.given not in task.datasets_seen:
            task.datasets_seen += (staging.given,)
        if staging.source is None:
            continue
        copy = copy_key(state.fleet.config, attempt.pool, staging.given)
        in_place = is_read_in_place(state.fleet.config, staging.given)
        if in_place or copy not in state.copies.values:
            metering.book_transfer(state, attempt, at, "dataset", staging.size, staging.cost)
            moved = f"{staging.given} ({format_size(staging.size)}) from {staging.source}"
            words = f"reads {moved} in place" if in_place else f"copies {moved} to {attempt.pool}"
            _audit(state, attempt, at, "transfer", words)
        if not in_place:
            state.copies.set(copy, at)


def stop(state: ClusterState, action: Stop, at: float) -> None:
    attempt = state.attempts[action.attempt]
    request_stop(state, attempt, action.reason, at)
    if attempt.phase != "waiting":
        attempt.phase, attempt.grace_s = "stopping", action.grace_s
        state.doomed.pop(attempt.id, None)
        state.journal.attempts[attempt.id] = attempt


def member_started(state: ClusterState, event: MemberStarted) -> None:
    attempt = _launched(state, event.attempt)
    if attempt and attempt.running_at is None:
        attempt.running_at = event.at
        if attempt.phase == "starting":
            attempt.phase = "running"
        if state.demands[attempt.workload].kind == "worker":
            replicas.mark_ready(state, attempt, event.at)
        if _needs_reviews(state, attempt):
            state.review_attempt(attempt, event.at)
        state.journal.attempts[attempt.id] = attempt
        refresh(state, state.workloads[attempt.workload])


def _needs_reviews(state: ClusterState, attempt: Attempt) -> bool:
    if state.workloads[attempt.workload].job.spec.deadline is not None:
        return True
    demand, node = state.demands[attempt.workload], state.nodes.get(attempt.slots[0].node)
    if node is None or not demand.checkpoints:
        return False
    return any(fit.offer.price < node.offer.price for fit in state.route(demand).fits)


def checkpointed(state: ClusterState, event: Checkpointed) -> None:
    attempt = _launched(state, event.attempt)
    if attempt is None or event.at < (attempt.checkpointed_at or 0):
        return
    workload = state.workloads[attempt.workload]
    task = state.journal.tasks[attempt.task] = state.tasks[attempt.task]
    unsaved_s = event.at - (attempt.checkpointed_at or event.at)
    task.longest_unsaved_s = max(task.longest_unsaved_s, unsaved_s)
    if state.audited and event.at != attempt.checkpointed_at:
        kept = attempt.checkpoints[:: 1 + (len(attempt.checkpoints) >= _CHECKPOINTS_SHOWN)]
        attempt.checkpoints = (*kept, (event.at, event.step))
    attempt.checkpointed_at = event.at
    task.last_pool, task.saves_nothing = attempt.pool, False
    if event.step is not None:
        attempt.step, attempt.total_steps = event.step, event.total_steps
        _measure_pace(task, attempt, event.step, event.at)
    if event.stall_s is not None:
        workload.checkpoint_stall_s = event.stall_s
    workload.checkpoint_size = max(workload.checkpoint_size or 0, event.size or 0)
    if workload.checkpoint_size:
        metering.hold_fare_home(state, attempt)
    state.journal.attempts[attempt.id] = attempt
    state.journal.workloads[attempt.workload] = workload


def _measure_pace(task: Task, attempt: Attempt, step: int, at: float) -> None:
    """Between checkpoints of one attempt, so that start-up does not count."""
    attempt.first_checkpoint = first_at, first_step = attempt.first_checkpoint or (at, step)
    total = attempt.total_steps
    task.steps_left = total - step if total and step <= total else None
    if total and step - first_step >= max(total * _LEAST_SHARE_MEASURED, 1) and at > first_at:
        task.step_s = (at - first_at) / (step - first_step)


def warned(state: ClusterState, event: AttemptWarned) -> None:
    if attempt := _launched(state, event.attempt):
        warn(state, state.workloads[attempt.workload], event.message, event.at)


def member_exited(state: ClusterState, event: MemberExited) -> Attempt | None:
    """Returns the attempt if the event was news."""
    attempt = _launched(state, event.attempt)
    if not attempt or event.rank in attempt.exits or not 0 <= event.rank < len(attempt.slots):
        return None
    # A cluster stops an attempt with a bare signal, so its supervisor can't know that we asked.
    stopped = (event.stopped == "preempted" and attempt.stop_reason) or event.stopped
    result = Exit(event.code, stopped, event.error, event.output_files)
    attempt.exits[event.rank] = result
    state.journal.attempts[attempt.id] = attempt
    transfers.book_outputs(state, attempt, event)
    if len(attempt.exits) == len(attempt.slots):
        _end(state, attempt, event.at)
    elif not result.clean:
        request_stop(state, attempt, "peer", event.at)
    return attempt


def _launched(state: ClusterState, name: str) -> Attempt | None:
    attempt = state.attempts.get(name)
    return attempt if attempt and attempt.phase != "waiting" else None


def _end(state: ClusterState, attempt: Attempt, at: float) -> None:
    task, workload = state.tasks[attempt.task], state.workloads[attempt.workload]
    started_at = attempt.started_at or 0
    at = max(at, started_at)
    outcome = _outcome(attempt, workload)
    successor = state.successor(attempt)
    if successor and outcome not in _INTERRUPTIONS:
        request_stop(state, successor, "cancelled", at)
        successor = None
    state.drop_attempt(attempt, at)
    attempt.phase, attempt.ended_at, attempt.outcome = "ended", at, outcome
    metering.book_use(state, attempt, started_at, at)
    _audit(state, attempt, at, "release", f"ends: {outcome}")
    state.journal.tasks[task.id] = task
    if workload.scaling:
        cause = failure(workload, task, attempt) if outcome == "failed" else None
        replicas.ended(state, attempt, cause, at)
    elif outcome == "succeeded":
        _succeed(state, workload, task, attempt, at)
    elif outcome == "cancelled":
        end_task(state, task, "cancelled", at)
    elif _may_restart(state, workload, task, attempt, at):
        if successor:
            launch_if_ready(state, successor, at)
        else:
            state.enqueue(task)
        refresh(state, workload)
    else:
        if successor:
            request_stop(state, successor, "cancelled", at)
        end_task(state, task, "failed", at)


def _outcome(attempt: Attempt, workload: Workload) -> Outcome:
    exits = attempt.exits.values()
    if all(result.clean for result in exits):
        return "succeeded"
    if workload.cancelling or any(result.stopped == "cancelled" for result in exits):
        return "cancelled"
    # When a node dies, its peers often crash before anyone has noticed. The node is the cause.
    for result in exits:
        if result.stopped in _INTERRUPTIONS:
            return result.stopped
    if all(result.stopped != "timeout" for result in exits):
        return "failed"
    # A time limit that is only the cluster's does not end work that is getting on.
    getting_on = workload.job.spec.timeout is None and attempt.checkpointed_at is not None
    return "preempted" if getting_on else "timeout"


def _succeed(
    state: ClusterState, workload: Workload, task: Task, attempt: Attempt, at: float
) -> None:
    job = workload.job
    # Only if no supervisor has said what it stored, and the server has not counted it.
    if attempt.egress_cost and not sends_home(state.fleet.config, attempt.pool):
        size = job.spec.output_size
        metering.book_transfer(state, attempt, at, "outputs", size, attempt.egress_cost)
    if job.spec.duration is None and attempt.running_at is not None:
        took, key = task.saved_s + max(at - attempt.running_at, 0.01), f"{job.team}/{job.name}"
        state.durations.set(key, ((state.durations.get(key) or took) + took) / 2)
    if job.spec.checkpoint != "none" and workload.checkpoint_size is None and not job.adopted:
        warn(state, workload, _NOTHING_SAVED, at)
    end_task(state, task, "succeeded", at)


def _may_restart(
    state: ClusterState, workload: Workload, task: Task, attempt: Attempt, at: float
) -> bool:
    spec = workload.job.spec
    saved = attempt.checkpointed_at is not None
    if attempt.checkpointed_at is not None and attempt.running_at is not None:
        task.saved_s += max(attempt.checkpointed_at - attempt.running_at, 0)
    if saved:
        task.barren_reclaims = task.barren_losses = 0
    if attempt.outcome == "moved":
        task.moves, task.saves_nothing = task.moves + 1, not saved
    if attempt.outcome in ("failed", "timeout"):
        task.failures += 1
        if task.failures > spec.retries and workload.message is None:
            workload.exit_code, workload.message = failure(workload, task, attempt)
        return task.failures <= spec.retries
    if saved:
        return True
    task.barren_losses += attempt.outcome in ("lost", "preempted", "lease")
    if attempt.outcome == "lease":
        warn(state, workload, _LEASE_RAN_OUT, at)
    if attempt.market == "spot" and attempt.outcome in ("reclaimed", "lost"):
        task.barren_reclaims += 1
        should_save = spec.checkpoint != "none" and not workload.job.adopted
        if should_save and attempt.running_at is not None and not task.saved_s:
            warn(state, workload, _NOTHING_SAVED, at)
        if state.demand(task).off_spot:
            left = f"It leaves spot after {task.barren_reclaims} reclaims without progress."
            warn(state, workload, left, at)
    if task.barren_losses < MAX_BARREN_LOSSES:
        return True
    errors = (result.error for result in attempt.exits.values() if result.error)
    cause = next(errors, "check its node's memory and disk, and the pool's lease")
    workload.message = f"it was lost {MAX_BARREN_LOSSES} times in a row with nothing saved; {cause}"
    return False


def failure(workload: Workload, task: Task, attempt: Attempt) -> tuple[int, str]:
    spec = workload.job.spec
    which = f"task {task.index} " if spec.task_count > 1 else ""
    if attempt.outcome == "timeout":
        own = spec.timeout and f"its timeout of {format_duration(spec.timeout)}"
        return TIMEOUT_EXIT_CODE, f"{which}ran past {own or 'the time limit of its cluster'}"
    failed = [it for it in attempt.exits.values() if not it.clean]
    first = next((it for it in failed if it.stopped is None), failed[0])
    return first.code or 1, which + (first.error or f"exited with code {first.code}")


def _audit(state: ClusterState, attempt: Attempt, at: float, action: str, what: str) -> None:
    if not state.audited:
        return
    job, index = state.workloads[attempt.workload].job, state.tasks[attempt.task].index
    name = f"{job.name}[{index}]" if job.spec.task_count > 1 or job.spec.kind != "job" else job.name
    state.audit(
        at,
        action,
        f"{name} attempt {attempt.number} {what}",
        team=job.team,
        workload=job.id,
        pool=attempt.pool,
        node=attempt.slots[0].node,
        details={"attempt": attempt.id, "gpus": attempt.gpus, "market": attempt.market},
    )
