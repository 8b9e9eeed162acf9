"""This module tells a member where its inputs are: earlier stages' outputs, buckets and hubs."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from sqlalchemy import Connection

from burstlane.control.runs import Placement
from burstlane.db import expiries, queries
from burstlane.model import keys
from burstlane.model.config.config import Config
from burstlane.model.config.retention import Retention
from burstlane.model.events import Submission
from burstlane.model.plan import Staging
from burstlane.model.wire.nodes import InputSpec, MemberSpec, RemoteInputSpec
from burstlane.model.workload.remote import HUB_SCHEME, TEAM_KEYS
from burstlane.model.workload.spec import variable_suffix
from burstlane.policy.eligibility.remote_data import inputs_fetched_in
from burstlane.policy.state.records import Attempt


def input_from(
    connection: Connection, workload: str, retention: Retention, now: float
) -> InputSpec:
    """Describe an earlier stage's outputs. Raises NotFoundError if they have expired."""
    earlier = queries.find_workload(connection, workload)
    job = earlier.job
    # This raises only if they expired in the moment in which the later job was being accepted.
    expiries.require(connection, job, "outputs")
    overdue = expiries.why_gone(connection, earlier, "outputs", retention, now) is not None
    attempts = queries.attempts_with_kept(connection, job)
    succeeded = [attempt for attempt in attempts if attempt.outcome == "succeeded"]
    many = job.spec.task_count > 1
    return InputSpec(
        name=job.name,
        variable=f"BURSTLANE_INPUT_{variable_suffix(job.name)}",
        outputs={
            str(keys.task_index(attempt.task)) if many else "": keys.outputs_key(attempt.id)
            for attempt in succeeded
        },
        not_empty=[
            keys.outputs_key(attempt.id)
            for attempt in succeeded
            if _left_files(attempt, if_unknown=overdue)
        ],
    )


def remote_inputs(
    config: Config, job: Submission, pool: str, stagings: Sequence[Staging] = ()
) -> list[RemoteInputSpec]:
    """Return what a node of the pool fetches from buckets and hubs, given these datasets."""
    given, wanted = [staging.given for staging in stagings], list[RemoteInputSpec]()
    for found in inputs_fetched_in(config, job.inputs, pool, given):
        # A view goes by the name of the dataset that was asked for.
        asked = [staging.asked for staging in stagings if staging.given == found.name]
        wanted += (
            RemoteInputSpec(
                name=name,
                variable=f"BURSTLANE_{'DATASET' if found.is_dataset else 'INPUT'}_"
                + variable_suffix(name),
                is_dataset=found.is_dataset,
                place=asdict(found.place),
                commit=found.version if found.place.scheme == HUB_SCHEME else None,
            )
            for name in (asked if found.is_dataset else [found.name])
        )
    return wanted


def add_remote_data(
    member: MemberSpec, config: Config, job: Submission, placement: Placement
) -> None:
    """Add what the member fetches from buckets and hubs, and where it sends its outputs."""
    if not (job.inputs or job.destination):
        return
    member["secrets"] = [*member["secrets"], TEAM_KEYS]
    member["remote_inputs"] = remote_inputs(config, job, placement.pool, placement.stagings)
    if place := job.destination:
        task = f"/{keys.task_index(placement.task)}" if job.spec.task_count > 1 else ""
        member["destination"] = asdict(replace(place, url=place.url + task))


def _left_files(attempt: Attempt, *, if_unknown: bool) -> bool:
    """Return whether it stored any outputs, or `if_unknown` where a member did not say."""
    counts = [result.output_files for result in attempt.exits.values()]
    return any(counts) or (if_unknown and None in counts)
