"""These are the shapes in which the API shows the jobs of a Slurm cluster."""

from typing_extensions import TypedDict

from burstlane.model.api.workloads import DecisionView

# This is a job's id, or that of one task of an array. A workload's id is longer.
SLURM_ID = r"^\d{1,10}(_\d{1,10})?$"


def proof_text(method: str, path: str) -> str:
    """Return what a MUNGE credential has to hold, so that it is good for this request alone."""
    return f"burstlane {method} {path}"


class ClusterJobView(TypedDict):
    """This is a Slurm job, or a whole array, with what burstlane is doing about it."""

    id: str
    name: str
    user: str
    # This counts its tasks in each of Slurm's states. It is empty once Slurm has forgotten the job.
    states: dict[str, int]
    # This is the id of the workload that stands for it, if it has been adopted.
    workload: str | None
    decision: DecisionView


class MungeView(TypedDict):
    """This says how a cluster's user proves who they are."""

    # This is MUNGE's socket, "" for its usual one, or None if no pool takes such proof.
    socket: str | None
