"""Books what attempts fetch from buckets and hubs, and remembers where restricted outputs go."""

from collections.abc import Sequence

from burstlane.model.events import Submission
from burstlane.model.plan import Slot, Staging
from burstlane.model.units import format_size
from burstlane.policy.eligibility.residency import tiers_of
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.money import metering
from burstlane.policy.money.remote_transfers import InputFetch, input_fetches
from burstlane.policy.state import topics
from burstlane.policy.state.records import Attempt
from burstlane.policy.state.state import State


def fetches_for(
    state: State, job: Submission, pool: str, slots: Sequence[Slot], stagings: Sequence[Staging]
) -> list[InputFetch]:
    """Return the downloads that an attempt in these slots has to make."""
    if not job.inputs:
        return []
    given, nodes = [staging.given for staging in stagings], [slot.node for slot in slots]
    return input_fetches(state, job.team, job.inputs, pool, given, nodes)


def book_inputs(state: State, attempt: Attempt, at: float) -> None:
    """Book and audit the downloads of an attempt that has been launched."""
    job = state.workloads[attempt.workload].job
    for fetch in fetches_for(state, job, attempt.pool, attempt.slots, attempt.stagings):
        size, url = fetch.found.size, fetch.found.place.url
        state.facts[topics.INPUT_COPIES].set(fetch.key, at)
        metering.book_transfer(state, attempt, at, "dataset", size, fetch.cost)
        state.log.audit(
            at,
            "transfer",
            f"{job.name} fetches {url} ({format_size(size)}) to {attempt.pool}",
            team=job.team,
            workload=job.id,
            pool=attempt.pool,
            details={"attempt": attempt.id, "what": "input", "source": url, "size": size},
        )


def note_destination(state: State, job: Submission, at: float) -> None:
    """Audit where a job's outputs will go, and have its tiers bind whoever reads them there."""
    if job.destination is None:
        return
    url = job.destination.url
    message = f"{job.name} will send its outputs to {url}"
    about = {"team": job.team, "workload": job.id, "actor": job.actor}
    state.log.audit(at, "transfer", message, details={"what": "outputs", "to": url}, **about)
    tiers = tiers_of(state.fleet.config, scheduling_class_of(job))
    datasets = (*(job.spec.datasets or ()), *job.inherited_datasets)
    if tiers or datasets:
        # All the runs of one name share a key, so that a job that recurs adds no more of them.
        sent, key = state.facts[topics.SENT_OUTPUTS], url.rpartition("/")[0]
        tiers_before, datasets_before = sent.get(key) or ([], [])
        sent.set(key, (sorted({*tiers_before, *tiers}), sorted({*datasets_before, *datasets})))
