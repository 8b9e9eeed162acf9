"""Takes an attempt through its phases: waiting, starting, running, stopping and ended."""

from burstlane.model.events import AttemptWarned, Checkpointed, MemberExited, MemberStarted
from burstlane.model.plan import Clearing, Room, Start, Stop
from burstlane.model.units import format_duration, format_size
from burstlane.policy.eligibility.data_paths import copy_key, is_read_in_place, sends_home
from burstlane.policy.eligibility.traits import traits_of
from burstlane.policy.money import metering
from burstlane.policy.money.estimates import checkpoint_egress
from burstlane.policy.money.kept_rooms import room_on
from burstlane.policy.state import topics
from burstlane.policy.state.records import Attempt, Exit, Outcome, Task, Workload
from burstlane.policy.state.state import State
from burstlane.policy.transitions import remote_data, replicas, tickets, transfers
from burstlane.policy.transitions.workloads import (
    end_task,
    record_decision,
    refresh,
    request_stop,
    warn,
)

# A task that takes its node or supervisor down this often, with nothing saved, is the cause.
MAX_LOSSES_WITHOUT_PROGRESS = 10
TIMEOUT_EXIT_CODE = 124
_FOR_GOOD_S = 365 * 86400
_LEAST_SHARE_MEASURED = 0.02
# A save that was on its way when it was asked for is fresh too, and a node's clock may be behind.
_FRESH_S = 30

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


def start(state: State, action: Start, at: float, ticket: str | None = None) -> None:
    """Make the task's next attempt, book its slots, and launch it if its nodes are ready."""
    task, config, slots = state.tasks[action.task], state.fleet.config, action.slots
    workload, number = state.workloads[task.workload], task.attempts + 1
    if action.market == "owned":
        price = metering.gang_price_at_home(config, workload.job, action.pool, slots)
    else:
        price = metering.share_of_price(state.nodes[slots[0].node].offer, slots[0]) * len(slots)
    expected_end, estimated = action.expected_end, state.duration(workload) is not None
    if task.role == "baseline" and traits_of(workload.job.spec).never_ends:
        expected_end, estimated = at + _FOR_GOOD_S, True  # Nothing should wait at home for its end.
    fetches = remote_data.fetches_for(state, workload.job, action.pool, slots, action.stagings)
    is_move = f"{task.id}.{task.attempts}" in state.attempts
    attempt = Attempt(
        id=f"{task.id}.{number}",
        task=task.id,
        workload=task.workload,
        number=number,
        pool=action.pool,
        market=action.market,
        slots=slots,
        price=price,
        expected_end=expected_end,
        estimated=estimated,
        stagings=action.stagings,
        ingress_cost=sum(staging.cost for staging in action.stagings)
        + sum(fetch.cost for fetch in fetches)
        + checkpoint_egress(config, workload, task, action.pool),
        egress_cost=action.egress_cost,
        reason=action.decision.summary if action.decision else None,
        decision=action.decision if is_move else None,
        ticket=ticket,
    )
    if not is_move:
        state.queue.remove(task)
    if task.kept_room:
        _follow_with_room(state, task, task.kept_room, action)
    state.add_attempt(attempt)
    if action.decision and not is_move:
        record_decision(state, workload, action.decision)
    launch_if_ready(state, attempt, at)
    refresh(state, workload)


def _follow_with_room(state: State, task: Task, room: Room, action: Start) -> None:
    """Give up a paused task's room at home, or move it to the other pool in which it starts."""
    if action.market == "owned":
        state.give_up_room(task)
    elif action.pool != room.pool:
        slot, nodes = action.slots[0], len(action.slots)
        moved = room_on(state.nodes[slot.node].offer, nodes, len(slot.devices), room.fixed_cost)
        state.keep_room(task, moved or room)


def launch_if_ready(state: State, attempt: Attempt, at: float) -> None:
    """Launch a waiting attempt, unless it waits for its nodes, its predecessor or its engine."""
    rented = attempt.market != "owned"
    if rented and any(state.nodes[slot.node].phase != "ready" for slot in attempt.slots):
        return
    if attempt.decision:
        record_decision(state, state.workloads[attempt.workload], attempt.decision)
        state.attempts.edit(attempt).decision = None
    if running := state.attempts.predecessor(attempt):
        request_stop(state, running, "moved", at)
        return
    if state.rules.shared_pools and tickets.holds_back(state, attempt, at):
        return
    state.attempts.set_phase(attempt, "starting")
    editor = state.attempts.edit(attempt)
    editor.started_at = at
    state.tasks.edit(state.tasks[attempt.task]).attempts = attempt.number
    metering.attempt_launched(state, attempt, at)
    if state.audited:
        nodes = ", ".join(slot.node for slot in attempt.slots if slot.node) or attempt.pool
        _audit(state, attempt, at, "allocate", f"starts on {nodes} ({attempt.market})")
    editor.ingress_cost = 0
    if attempt.stagings:
        _book_datasets(state, attempt, at)
    remote_data.book_inputs(state, attempt, at)


def _book_datasets(state: State, attempt: Attempt, at: float) -> None:
    """Note the datasets that a launched attempt reads, and book those that have to travel."""
    task, config, copies = state.tasks[attempt.task], state.fleet.config, state.facts[topics.COPIES]
    for staging in attempt.stagings:
        if staging.given not in task.datasets_seen:
            state.tasks.edit(task).datasets_seen += (staging.given,)
        if staging.source is None:
            continue
        copy = copy_key(config, attempt.pool, staging.given)
        in_place = is_read_in_place(config, staging.given)
        if in_place or copy not in copies.values:
            metering.book_transfer(state, attempt, at, "dataset", staging.size, staging.cost)
            moved = f"{staging.given} ({format_size(staging.size)}) from {staging.source}"
            words = f"reads {moved} in place" if in_place else f"copies {moved} to {attempt.pool}"
            _audit(state, attempt, at, "transfer", words)
        if not in_place:
            copies.set(copy, at)


def stop(state: State, action: Stop, at: float) -> None:
    """Tell a launched attempt to stop, or withdraw one that still waits."""
    attempt = state.attempts[action.attempt]
    request_stop(state, attempt, action.reason, at)
    if attempt.phase != "waiting":
        state.attempts.set_phase(attempt, "stopping")
        state.attempts.edit(attempt).grace_s = action.grace_s


def member_started(state: State, event: MemberStarted) -> None:
    """Count the attempt as running from the start of its first member."""
    attempt = _launched(state, event.attempt)
    if attempt is None or attempt.running_at is not None:
        return
    state.attempts.edit(attempt).running_at = event.at
    if attempt.phase == "starting":
        state.attempts.set_phase(attempt, "running")
    workload = state.workloads[attempt.workload]
    if workload.scaling:
        replicas.note_start_phases(state, attempt, event)
    if workload.scaling and traits_of(workload.job.spec).consumes_queue:
        replicas.mark_ready(state, attempt, event.at)
    if _needs_reviews(state, attempt):
        state.attempts.set_review(attempt, event.at)
    refresh(state, workload)


def _needs_reviews(state: State, attempt: Attempt) -> bool:
    """Return whether the attempt may have to move, for a deadline or to a cheaper offer."""
    if state.workloads[attempt.workload].job.spec.deadline is not None:
        return True
    scheduling_class = state.workloads.scheduling_classes[attempt.workload]
    node = state.nodes.get(attempt.slots[0].node)
    if node is None or not scheduling_class.checkpoints:
        return False
    fits = state.rules.eligibility(scheduling_class).fits
    return any(fit.offer.price < node.offer.price for fit in fits)


def checkpointed(state: State, event: Checkpointed) -> None:
    """Record a save, and what it shows of the task's pace and the checkpoint's size and cost."""
    attempt = _launched(state, event.attempt)
    if attempt is None or event.at < (attempt.checkpointed_at or 0):
        return
    task = state.tasks.edit(state.tasks[attempt.task])
    unsaved_s = event.at - (attempt.checkpointed_at or event.at)
    task.longest_unsaved_s = max(task.longest_unsaved_s, unsaved_s)
    task.last_pool, task.saves_nothing = attempt.pool, False

    editor = state.attempts.edit(attempt)
    if state.audited and event.at != attempt.checkpointed_at:
        # When the sample is full, every other checkpoint is dropped from it.
        kept = attempt.checkpoints[:: 1 + (len(attempt.checkpoints) >= _CHECKPOINTS_SHOWN)]
        editor.checkpoints = (*kept, (event.at, event.step))
    editor.checkpointed_at = event.at
    if attempt.save_asked_at is not None and event.at >= attempt.save_asked_at - _FRESH_S:
        editor.save_asked_at = None
    if event.step is not None:
        editor.step, editor.total_steps = event.step, event.total_steps
        _measure_restart(state, attempt, event.step, event.at)
        _measure_pace(state, attempt, event.step, event.at)

    workload = state.workloads.edit(state.workloads[attempt.workload])
    if event.stall_s is not None:
        workload.checkpoint_stall_s = event.stall_s
    workload.checkpoint_size = max(workload.checkpoint_size or 0, event.size or 0)
    if workload.checkpoint_size:
        metering.reserve_checkpoint_egress(state, attempt)


def _measure_restart(state: State, attempt: Attempt, step: int, at: float) -> None:
    """Take a resumed attempt's first save: the time that its steps don't explain is the restart."""
    task, total = state.tasks[attempt.task], attempt.total_steps
    if attempt.first_checkpoint or not total or not task.step_s or task.steps_left is None:
        return
    if (steps_done := task.steps_left - (total - step)) >= 0:
        unexplained_s = at - (attempt.started_at or at) - steps_done * task.step_s
        state.tasks.edit(task).restart_s = unexplained_s if unexplained_s > 0 else task.restart_s


def ask_to_save(state: State, clearing: Clearing, at: float) -> None:
    """Ask the attempts that are to be paused for a save. Their supervisors hear it as a reply."""
    for name in clearing.victims:
        attempt = state.attempts[name]
        state.attempts.edit(attempt).save_asked_at = at
        _audit(state, attempt, at, "pause", "is asked to save, as pausing it costs less than rent")


def _measure_pace(state: State, attempt: Attempt, step: int, at: float) -> None:
    """Measure the time per step between one attempt's checkpoints, so start-up does not count."""
    first_at, first_step = attempt.first_checkpoint or (at, step)
    state.attempts.edit(attempt).first_checkpoint = first_at, first_step
    task, total = state.tasks.edit(state.tasks[attempt.task]), attempt.total_steps
    task.steps_left = total - step if total and step <= total else None
    if total and step - first_step >= max(total * _LEAST_SHARE_MEASURED, 1) and at > first_at:
        task.step_s = (at - first_at) / (step - first_step)


def warned(state: State, event: AttemptWarned) -> None:
    if attempt := _launched(state, event.attempt):
        warn(state, state.workloads[attempt.workload], event.message, event.at)


def member_exited(state: State, event: MemberExited) -> Attempt | None:
    """Record a member's exit, and end the attempt with its last. Return it if this was news."""
    attempt = _launched(state, event.attempt)
    if not attempt or event.rank in attempt.exits or not 0 <= event.rank < len(attempt.slots):
        return None
    # A cluster stops an attempt with a bare signal, so its supervisor can't know that we asked.
    stopped = (event.stopped == "preempted" and attempt.stop_reason) or event.stopped
    result = Exit(event.code, stopped, event.error, event.output_files)
    state.attempts.edit(attempt).exits[event.rank] = result
    transfers.book_outputs(state, attempt, event)
    if len(attempt.exits) == len(attempt.slots):
        _end(state, attempt, event.at)
    elif not result.clean:
        request_stop(state, attempt, "peer", event.at)
    return attempt


def _launched(state: State, name: str) -> Attempt | None:
    """Return the attempt with this id, if it is live and has been launched."""
    attempt = state.attempts.get(name)
    return attempt if attempt and attempt.phase != "waiting" else None


def _end(state: State, attempt: Attempt, at: float) -> None:
    """End an attempt whose members have all exited, and then end or restart its task."""
    task, workload = state.tasks[attempt.task], state.workloads[attempt.workload]
    started_at = attempt.started_at or 0
    at = max(at, started_at)
    outcome = _outcome(attempt, workload)
    if task.cancelling and outcome != "succeeded":
        outcome = "cancelled"
    successor = state.attempts.successor(attempt)
    if successor and outcome not in _INTERRUPTIONS:
        request_stop(state, successor, "cancelled", at)
        successor = None
    state.end_attempt(attempt, outcome, at)
    metering.book_use(state, attempt, started_at, at)
    _audit(state, attempt, at, "release", f"ends: {outcome}")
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
    """Sum up the exits of all members as one outcome."""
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
    # A time limit that is only the cluster's does not end work that is making progress.
    progresses = workload.job.spec.timeout is None and attempt.checkpointed_at is not None
    return "preempted" if progresses else "timeout"


def _succeed(state: State, workload: Workload, task: Task, attempt: Attempt, at: float) -> None:
    """End the task as a success, book its outputs, and learn how long such a job takes."""
    job = workload.job
    # This is left only if no supervisor has said what it stored, and the server has not counted it.
    if attempt.egress_cost and not sends_home(state.fleet.config, attempt.pool):
        size = job.spec.output_size
        metering.book_transfer(state, attempt, at, "outputs", size, attempt.egress_cost)
    if job.spec.duration is None and attempt.running_at is not None:
        state.learn_from_run(job, task.saved_s + max(at - attempt.running_at, 0.01))
    if job.spec.checkpoint != "none" and workload.checkpoint_size is None and not job.adopted:
        warn(state, workload, _NOTHING_SAVED, at)
    end_task(state, task, "succeeded", at)


def _may_restart(state: State, workload: Workload, task: Task, attempt: Attempt, at: float) -> bool:
    """Add a failed or interrupted attempt to its task's history, and say if another may follow."""
    editor, retries = state.tasks.edit(task), workload.job.spec.retries
    saved = attempt.checkpointed_at is not None
    if attempt.checkpointed_at is not None and attempt.running_at is not None:
        editor.saved_s += max(attempt.checkpointed_at - attempt.running_at, 0)
    if saved:
        editor.reclaims_without_progress = editor.losses_without_progress = 0
    if attempt.outcome == "moved":
        editor.moves, editor.saves_nothing = task.moves + 1, not saved
    if attempt.outcome in ("failed", "timeout"):
        editor.failures += 1
        if task.failures > retries and workload.message is None:
            record_failure(state, workload, task, attempt)
        return task.failures <= retries
    return saved or _may_restart_without_progress(state, workload, task, attempt, at)


def _may_restart_without_progress(
    state: State, workload: Workload, task: Task, attempt: Attempt, at: float
) -> bool:
    """Count an interruption that left nothing saved, and say if another attempt may follow."""
    editor, job = state.tasks.edit(task), workload.job
    editor.losses_without_progress += attempt.outcome in ("lost", "preempted", "lease")
    if attempt.outcome == "lease":
        warn(state, workload, _LEASE_RAN_OUT, at)
    if attempt.market == "spot" and attempt.outcome in ("reclaimed", "lost"):
        editor.reclaims_without_progress += 1
        should_save = job.spec.checkpoint != "none" and not job.adopted
        if should_save and attempt.running_at is not None and not task.saved_s:
            warn(state, workload, _NOTHING_SAVED, at)
        if state.scheduling_class(task).off_spot:
            reclaims = task.reclaims_without_progress
            warn(state, workload, f"It leaves spot after {reclaims} reclaims without progress.", at)
    if task.losses_without_progress < MAX_LOSSES_WITHOUT_PROGRESS:
        return True
    errors = (result.error for result in attempt.exits.values() if result.error)
    cause = next(errors, "check its node's memory and disk, and the pool's lease")
    state.workloads.edit(
        workload
    ).message = (
        f"it was lost {MAX_LOSSES_WITHOUT_PROGRESS} times in a row with nothing saved; {cause}"
    )
    return False


def record_failure(state: State, workload: Workload, task: Task, attempt: Attempt) -> None:
    """Give the workload the exit code and the message of this failed attempt."""
    editor = state.workloads.edit(workload)
    editor.exit_code, editor.message = failure(workload, task, attempt)


def failure(workload: Workload, task: Task, attempt: Attempt) -> tuple[int, str]:
    """Return the exit code of a failed attempt, and the words that say what went wrong."""
    spec = workload.job.spec
    which = f"task {task.index} " if spec.task_count > 1 else ""
    if attempt.outcome == "timeout":
        own = spec.timeout and f"its timeout of {format_duration(spec.timeout)}"
        return TIMEOUT_EXIT_CODE, f"{which}ran past {own or 'the time limit of its cluster'}"
    failed = [result for result in attempt.exits.values() if not result.clean]
    first = next((result for result in failed if result.stopped is None), failed[0])
    return first.code or 1, which + (first.error or f"exited with code {first.code}")


def _audit(state: State, attempt: Attempt, at: float, action: str, what: str) -> None:
    """Write a row about the attempt to the audit log."""
    if not state.audited:  # The null log would drop it, but making the row would slow a replay.
        return
    workload, index = state.workloads[attempt.workload], state.tasks[attempt.task].index
    job = workload.job
    name = f"{job.name}[{index}]" if job.spec.task_count > 1 or workload.scaling else job.name
    state.log.audit(
        at,
        action,
        f"{name} attempt {attempt.number} {what}",
        team=job.team,
        workload=job.id,
        pool=attempt.pool,
        node=attempt.slots[0].node,
        details={"attempt": attempt.id, "gpus": attempt.gpus, "market": attempt.market},
    )
