"""This module finds the jobs that are kept waiting past their lane's `max_wait` without cause.

A wait is measured by what really ran. A fault may leave a node or an attempt on the books for a
while, so a job is held to its limit only while the books and the world agree.
"""

from burstlane.model.limits import MAX_JOIN_FAILURES
from burstlane.policy.state import topics

# No seed's work can spend this much.
AMPLE_BUDGET = 50


def overdue_tasks(world, paused_attempts):
    """Yield each queued task that should have started by now, with the words that say why."""
    state, max_wait = world.server.state, world.given["lanes"][0]["max_wait"]
    for sub_queue in state.queue.sub_queues.values():
        for entry in sub_queue.entries:
            task = state.tasks[entry.task]
            workload = state.workloads[task.workload]
            waited_s = _waited_s(world, workload)
            if workload.scaling or waited_s <= max_wait:
                continue
            is_paused = f"{task.id}.{task.attempts}" in paused_attempts
            if cause := _needless_wait(world, workload, sub_queue, is_paused=is_paused):
                yield task.id, f"{task.id} has waited {waited_s:.0f}s of {max_wait}s, {cause}"


def _waited_s(world, workload):
    name, ran_s = workload.job.id, 0
    for execution in world.executions:
        if execution.task.startswith(f"{name}."):
            ends = [member.ended_at or world.now for member in execution.members]
            ran_s += max(ends) - execution.began_at
    if world.faults.struck["clock jumps"]:  # The server may then think that it ran for longer.
        ran_s = max(ran_s, sum(task.saved_s for task in world.server.state.tasks.of(workload)))
    return world.now - workload.ready_at - ran_s


def _needless_wait(world, workload, sub_queue, *, is_paused):
    """Return what shows that a task need not have waited, or None."""
    options = workload.decision.options if workload.decision else ()
    if workload.state == "queued" and any(option.reason == "max-wait" for option in options):
        return "by choice"
    if not _is_at_rest(world) or not _has_ample_money(world, workload):
        return None
    # A step that was timed across a jump of the clock can make the work seem too dear for anyone.
    if world.faults.struck["clock jumps"] and any(option.reason == "budget" for option in options):
        return None
    if is_paused:
        return "since it was paused"
    job, state = workload.job, world.server.state
    has_rivals = world.given["teams"][job.team]["gpu_quota"] or state.pauses.rooms
    if has_rivals or job.spec.deadline or sub_queue.scheduling_class.datasets:
        return None
    on_demand = {fit.offer.pool for fit in sub_queue.eligibility.fits if fit.offer.market != "spot"}
    empty = sorted(pool for pool in on_demand if not world.clouds[pool].live())
    return f"while nothing is rented in {empty[0]}" if empty else None


def _has_ample_money(world, workload):
    budget = world.given["teams"][workload.job.team]["budget"]
    return budget >= AMPLE_BUDGET and not (world.given["budget"] or workload.job.spec.max_cost)


def _is_at_rest(world):
    """Return whether all that is on the books really runs, and the clouds can be asked for more."""
    state, running = world.server.state, world.running()
    nodes = {member.node for each in running for member in each.members if member.alive}
    refusals = state.facts[topics.UNAVAILABLE_OFFERS].values.values()
    failed_joins = state.facts[topics.JOIN_FAILURES].values.values()
    return (
        nodes.issuperset(state.nodes)
        and {execution.attempt for execution in running}.issuperset(state.attempts)
        and not state.fleet.away
        and all(until <= world.now for until, _, _ in refusals)
        and all(count < MAX_JOIN_FAILURES for count in failed_joins)
    )
