"""This module tells a stage where to find the outputs of the stages before it."""

from sqlalchemy import Connection

from burstlane.db import expiries, queries
from burstlane.model import keys
from burstlane.model.config.retention import Retention
from burstlane.model.wire.nodes import InputSpec
from burstlane.model.workload.spec import variable_suffix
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


def _left_files(attempt: Attempt, *, if_unknown: bool) -> bool:
    """Return whether it stored any outputs, or `if_unknown` where a member did not say."""
    counts = [result.output_files for result in attempt.exits.values()]
    return any(counts) or (if_unknown and None in counts)
