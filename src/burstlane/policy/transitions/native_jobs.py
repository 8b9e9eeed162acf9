"""Adopts or observes the jobs that were submitted straight to a cluster."""

from dataclasses import asdict

from burstlane.model import events
from burstlane.model.units import format_duration
from burstlane.policy.money import metering
from burstlane.policy.scheduler.admission import dry_run
from burstlane.policy.state import topics
from burstlane.policy.state.state import State
from burstlane.policy.transitions import workloads

# Usage is booked at least this often. Of a longer gap, in which nobody looked, twice this counts.
METER_EVERY_S = 60
# This stands in place of a workload's id for a marked job that is not adopted.
LEFT_ALONE = ""


def adopted(state: State, event: events.Adopted) -> None:
    """Accept a cluster's own job as a workload, unless it has been adopted already."""
    job = event.job
    assert job.adopted
    if not state.facts[topics.ADOPTIONS].get(key := "/".join(job.adopted)):
        state.facts[topics.ADOPTIONS].set(key, job.id)
        workloads.submit(state, events.Submitted(event.at, job))
        message = f"{job.name} is job {job.adopted[1]} of {job.user or 'an unknown user'}"
        state.log.audit(
            event.at, "adopt", message, team=job.team, workload=job.id, pool=job.adopted[0]
        )


def adoption_refused(state: State, event: events.AdoptionRefused) -> None:
    """Record, once, why a marked job is not adopted."""
    if state.facts[topics.ADOPTIONS].get(key := f"{event.pool}/{event.job}") is None:
        state.facts[topics.ADOPTIONS].set(key, LEFT_ALONE)
        message = f"job {event.job} stays held: {event.reason}"
        state.log.audit(event.at, "adopt", message, pool=event.pool)


def adoption_ended(state: State, event: events.AdoptionEnded) -> None:
    """Cancel the workload of a job that its owner has ended or released in the cluster."""
    key = f"{event.pool}/{event.job}"
    if workload := state.workloads.get(state.facts[topics.ADOPTIONS].get(key) or ""):
        state.workloads.edit(workload).message = "its owner ended or released it in the cluster"
        workloads.cancel(state, events.CancelRequested(event.at, workload.job.id))
    state.facts[topics.ADOPTIONS].forget(key)


def usage_seen(state: State, event: events.UsageSeen) -> None:
    """Book what the team has held since the last look, at the pool's chargeback rates."""
    key, config = f"{event.pool}/{event.team}", state.fleet.config
    since, gpus, millicpus = state.facts[topics.USAGE].get(key) or (event.at, 0, 0)
    if event.at < since or event.pool not in config.pools:
        return
    metering.book_observed(
        state, event, gpus, millicpus, since, min(event.at, since + 2 * METER_EVERY_S)
    )
    if event.gpus or event.millicpus:
        state.facts[topics.USAGE].set(key, (event.at, event.gpus, event.millicpus))
    else:
        state.facts[topics.USAGE].forget(key)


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
