"""Holds batch work back from a shared link while a service on it misses its SLO."""

from burstlane.policy.scheduler.links import batch_rate
from burstlane.policy.state import topics
from burstlane.policy.state.records import Workload
from burstlane.policy.state.replicas import family_of, scaling_of, staying
from burstlane.policy.state.state import State
from burstlane.policy.transitions import tickets
from burstlane.policy.transitions.workloads import request_stop

# A hold outlasts the last missed look by this long. For each such time that the SLO stays missed,
# one piece of running batch work is stopped.
HOLD_S = 60


def hold_back_batch(state: State, service: Workload, at: float) -> None:
    """Begin or extend a hold on each link that a service uses, as it has missed its SLO."""
    config, job = state.fleet.config, service.job
    if not config.links:
        return
    pools = {
        replica.attempt.pool
        for replica in staying(state, *family_of(state, service))
        if replica.attempt
    }
    pools |= {replica.pool for replica in scaling_of(service).own or ()}
    for name in config.links.keys() & (config.links if job.spec.links is None else job.spec.links):
        if pools.isdisjoint(config.pools_on(name)):
            continue
        hold = state.facts[topics.LINK_HOLDS].get(name)
        stopped_at = hold[1] if hold else at
        if hold is None:
            message = f"{job.name} misses its SLO, so batch work on link {name} is held back"
            state.log.audit(at, "hold", message, team=job.team, workload=job.id)
            _withdraw_tickets(state, name)
        elif at - stopped_at >= HOLD_S:
            _stop_heaviest(state, name, at)
            stopped_at = at
        state.facts[topics.LINK_HOLDS].set(name, (at + HOLD_S, stopped_at))


def review_holds(state: State, now: float) -> None:
    """Lift the holds that have run out."""
    for name, (until, _) in list(state.facts[topics.LINK_HOLDS].values.items()):
        if until <= now:
            state.facts[topics.LINK_HOLDS].forget(name)
            state.log.audit(now, "hold", f"batch work may use link {name} again")


def _withdraw_tickets(state: State, name: str) -> None:
    """Withdraw the tickets of batch work on the link, which a cluster could start at any time."""
    for task, ticket in list(state.tickets.items()):
        scheduling_class, request = (
            state.workloads.scheduling_classes.get(task.partition(".")[0]),
            ticket.request,
        )
        batch = scheduling_class is not None and not scheduling_class.traits.serves
        if (
            scheduling_class
            and batch
            and batch_rate(
                state.fleet.config, name, scheduling_class, request.pool, request.stagings
            )
        ):
            tickets.withdraw(state, task)


def _stop_heaviest(state: State, name: str, at: float) -> None:
    """Stop the link's heaviest user among the batch work that loses nothing by a stop."""
    stoppable = [
        (batch_rate(state.fleet.config, name, scheduling_class, attempt.pool, ()), attempt.id)
        for attempt in state.attempts.values()
        if attempt.phase == "running" and not attempt.stop_reason
        for scheduling_class in [state.workloads.scheduling_classes[attempt.workload]]
        if scheduling_class.io
        and (scheduling_class.checkpoints or scheduling_class.traits.consumes_queue)
    ]
    rate, attempt = max(stoppable, default=(0, ""))
    if rate:
        request_stop(state, state.attempts[attempt], "held-back", at)
