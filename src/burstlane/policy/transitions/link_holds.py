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
    """The service has missed its SLO."""
    config, job = state.fleet.config, service.job
    if not config.links:
        return
    pools = {it.attempt.pool for it in staying(state, *family_of(state, service)) if it.attempt}
    pools |= {it.pool for it in scaling_of(service).own or ()}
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
    for name, (until, _) in list(state.facts[topics.LINK_HOLDS].values.items()):
        if until <= now:
            state.facts[topics.LINK_HOLDS].forget(name)
            state.log.audit(now, "hold", f"batch work may use link {name} again")


def _withdraw_tickets(state: State, name: str) -> None:
    """A cluster would start them whenever it had room."""
    for task, ticket in list(state.tickets.items()):
        demand, it = state.workloads.scheduling_classes.get(task.partition(".")[0]), ticket.request
        batch = demand is not None and not demand.traits.serves
        if demand and batch and batch_rate(state.fleet.config, name, demand, it.pool, it.stagings):
            tickets.withdraw(state, task)


def _stop_heaviest(state: State, name: str, at: float) -> None:
    """Only work that loses nothing by it."""
    stoppable = [
        (batch_rate(state.fleet.config, name, demand, it.pool, ()), it.id)
        for it in state.attempts.values()
        if it.phase == "running" and not it.stop_reason
        for demand in [state.workloads.scheduling_classes[it.workload]]
        if demand.io and (demand.checkpoints or demand.traits.consumes_queue)
    ]
    rate, attempt = max(stoppable, default=(0, ""))
    if rate:
        request_stop(state, state.attempts[attempt], "held-back", at)
