"""Books what native jobs use, and sums up what enforcing would have done with those that waited."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from burstlane.model import events
from burstlane.model.calendar import month_of
from burstlane.model.money import charge, to_micros
from burstlane.model.native import (
    USER_PREFIX,
    NativeUseBooked,
    ObservedRun,
    ObservedSum,
    WouldBurst,
)
from burstlane.model.reasons import Decision
from burstlane.model.units import format_duration
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.money import metering
from burstlane.policy.scheduler.admission import dry_run
from burstlane.policy.state import topics
from burstlane.policy.state.journal import LedgerEntry
from burstlane.policy.state.state import State

# After a failure on a rented node, jobs of that name may burst again once this long has passed.
KEPT_HOME_S = 7 * metering.DAY_S


def usage_seen(state: State, event: events.UsageSeen) -> None:
    """Keep what the team's native jobs hold, which counts towards its quota."""
    key, usage = f"{event.pool}/{event.team}", state.facts[topics.USAGE]
    if event.gpus:
        usage.set(key, (event.at, event.gpus, event.millicpus))
    else:
        usage.forget(key)


def use_booked(state: State, event: NativeUseBooked) -> None:
    """Charge each user's native jobs at the pool's rates. Every period is booked exactly once."""
    config, marks = state.fleet.config, state.facts[topics.NATIVE_BOOKED_UNTIL]
    if event.pool not in config.pools or marks.get(event.pool) not in (None, event.since):
        return
    marks.set(event.pool, event.until)
    month = month_of(event.since, config.time_zone)[0]
    gpu_price = metering.home_price(config, event.pool, 1, 0)
    cpu_price = metering.home_price(config, event.pool, 0, 1000)
    for team, user, gpu_s, cpu_s in event.sums:
        entry = LedgerEntry(
            *(event.at, month, "owned", team, event.pool, "owned"),
            amount=charge(gpu_price, gpu_s) + charge(cpu_price, cpu_s),
            seconds=event.until - event.since,
            workload=USER_PREFIX + user if user else None,
            part="observed",
            start=event.since,
            gpu_s=gpu_s,
            cpu_s=cpu_s,
        )
        metering.book(state, entry)
    for run in event.observed:
        _count_observed(state, f"{event.pool}/{run.job}", month, run)
    kept = state.facts[topics.KEPT_HOME]
    for key in [key for key, (at, _) in kept.values.items() if event.at - at > KEPT_HOME_S]:
        kept.forget(key)


def job_waited(state: State, event: events.JobWaited) -> None:
    """Record, once, what burstlane would have done with a job that has waited."""
    job = event.job
    assert job.adopted
    if state.facts[topics.OBSERVED].get(job.id) or job.team not in state.fleet.config.team_names:
        return
    state.facts[topics.OBSERVED].set(job.id, True)
    pool, name = job.adopted
    decision = dry_run(state, job, event.at, queued_in=pool)
    waited = format_duration(event.at - job.submitted_at)
    message = f"{job.name} (job {name}) has waited {waited}. If enforced: {decision.summary}"
    state.log.audit(
        event.at, "observe", message, team=job.team, pool=pool, details=asdict(decision)
    )
    if burst := _would_burst(state, event, decision):
        state.facts[topics.WOULD_BURST].set(f"{pool}/{name}", burst)


def _would_burst(state: State, event: events.JobWaited, decision: Decision) -> WouldBurst | None:
    """Return the price and the start of the nodes that the decision would have rented, if any."""
    job = event.job
    chosen = [
        (option.pool, option.market, option.type, option.zone)
        for option in decision.options
        if option.verdict == "chosen"
    ]
    for fit in state.rules.eligibility(scheduling_class_of(job)).fits:
        offer = fit.offer
        if (offer.pool, offer.market, offer.type, offer.zone) in chosen:
            price = (offer.price + offer.disk_price) * job.spec.nodes
            return WouldBurst(job.team, price, offer.boot_s, event.at + offer.boot_s)
    return None


def _count_observed(state: State, key: str, month: str, run: ObservedRun) -> None:
    """Add a job's real time at home to what it would have cost and saved on rented nodes."""
    bursts, sums = state.facts[topics.WOULD_BURST], state.facts[topics.OBSERVED_SUMS]
    if (burst := bursts.get(key)) is None:
        return
    total = sums.get(f"{burst.team}/{month}") or ObservedSum()
    team = state.fleet.config.teams.get(burst.team)
    budget = None if team is None or team.alerts_only else team.budget
    if not burst.counted and budget is not None and total.cost >= to_micros(budget):
        sums.set(f"{burst.team}/{month}", total._replace(over_budget=total.over_budget + 1))
        bursts.forget(key)
        return
    # A job that started at home before its nodes would have been up would have stayed there.
    saved_s = run.started_at - burst.starts_at
    cost = charge(burst.price, run.seconds) if saved_s > 0 else 0
    if not burst.counted:
        cost += (
            charge(burst.price, burst.boot_s + min(saved_s, 0)) if saved_s > -burst.boot_s else 0
        )
        jobs, wait_saved_s = total.jobs + (saved_s > 0), total.wait_saved_s + max(saved_s, 0)
        total = total._replace(jobs=jobs, wait_saved_s=wait_saved_s)
    sums.set(f"{burst.team}/{month}", total._replace(cost=total.cost + cost))
    if run.ended:
        bursts.forget(key)
    else:
        bursts.set(key, burst._replace(counted=True))


HANDLERS: dict[type, Callable[[State, Any], None]] = {
    events.UsageSeen: usage_seen,
    events.JobWaited: job_waited,
    NativeUseBooked: use_booked,
}
