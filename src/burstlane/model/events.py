"""What happens to an installation. Each may arrive twice, or late, and is then harmless."""

from dataclasses import dataclass
from typing import Literal

from burstlane.model.cloud_events import CloudEvent
from burstlane.model.continuation import Continuation, ContinuationEvent, Origin
from burstlane.model.data_events import DataEvent
from burstlane.model.fleet import Fleet, OwnedNode
from burstlane.model.price_events import NodePriced
from burstlane.model.recovery import RecoveryEvent
from burstlane.model.replica_events import ReplicaEvent
from burstlane.model.wire import StopReason
from burstlane.model.workload import WorkloadSpec

RefusalCause = Literal["no-capacity", "quota", "credentials", "expired", "error"]
NodeEnd = Literal["released", "reclaimed", "lease", "lost"]


@dataclass(frozen=True, slots=True)
class Job:
    """A workload as it was accepted."""

    id: str
    name: str
    team: str
    spec: WorkloadSpec
    submitted_at: float
    code: str | None = None
    after: tuple[str, ...] = ()  # ids
    # What binds the files that it is given: the tiers and datasets of the jobs that made them.
    inherited_tiers: tuple[str, ...] = ()
    inherited_datasets: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    user: str | None = None  # the submitter's Unix user
    environment: str | None = None  # the digest of a packed one
    adopted: tuple[str, str] | None = None  # its pool, and its id there
    actor: str | None = None  # who handed it in, as the audit log names them
    trusted: bool = True  # whether that was an admin of the installation
    probe: str | None = None  # the pool that `doctor` tests with it
    continues: Continuation = Continuation()  # noqa: RUF009  It is frozen.
    origin: Origin | None = None
    # Whether its scripts stop at their first failure. Batch scripts and older work go on.
    strict_shell: bool = False


@dataclass(frozen=True, slots=True)
class Configured:
    at: float
    fleet: Fleet


@dataclass(frozen=True, slots=True)
class Submitted:
    at: float
    job: Job
    # How those of `job.after` that are over have ended. The loop fills this in.
    ended: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, slots=True)
class CancelRequested:
    at: float
    workload: str
    actor: str | None = None


@dataclass(frozen=True, slots=True)
class MemberStarted:
    at: float
    attempt: str
    rank: int = 0


@dataclass(frozen=True, slots=True)
class Checkpointed:
    """The library gives the details; a snapshot of a folder knows only its size."""

    at: float
    attempt: str
    step: int | None = None
    total_steps: int | None = None
    stall_s: float | None = None
    size: int | None = None


@dataclass(frozen=True, slots=True)
class AttemptWarned:
    at: float
    attempt: str
    message: str


@dataclass(frozen=True, slots=True)
class MemberExited:
    at: float
    attempt: str
    rank: int = 0
    code: int | None = None
    stopped: StopReason | None = None
    error: str | None = None
    # What it stored as outputs, if its supervisor has said.
    output_bytes: int | None = None
    output_files: int | None = None  # how many files it has left as outputs


@dataclass(frozen=True, slots=True)
class NodeLaunched:
    """The cloud has accepted the launch, and bills from `at`."""

    at: float
    node: str
    machine: str


@dataclass(frozen=True, slots=True)
class LaunchRefused:
    """The cloud has said no, and made nothing."""

    at: float
    nodes: tuple[str, ...]
    cause: RefusalCause
    detail: str = ""


@dataclass(frozen=True, slots=True)
class NodeJoined:
    at: float
    node: str


@dataclass(frozen=True, slots=True)
class NodeNeverJoined:
    at: float
    node: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class NodeFailed:
    """It had joined, and its cluster has not had it ready for some time."""

    at: float
    node: str


@dataclass(frozen=True, slots=True)
class NodeDraining:
    """The node has had a reclaim notice, or its lease is running out."""

    at: float
    node: str
    reason: Literal["reclaimed", "lease"]


@dataclass(frozen=True, slots=True)
class NodeGone:
    """The cloud stopped billing for it at `at`."""

    at: float
    node: str
    reason: NodeEnd


@dataclass(frozen=True, slots=True)
class OrphanRemoved:
    """The sweep ended a machine with our tags and no record."""

    at: float
    pool: str
    machine: str
    team: str
    cost: int


@dataclass(frozen=True, slots=True)
class Surveyed:
    """A shared pool's nodes have changed, or it answers again."""

    at: float
    pool: str
    nodes: tuple[OwnedNode, ...]


@dataclass(frozen=True, slots=True)
class SurveyFailed:
    at: float
    pool: str
    error: str


@dataclass(frozen=True, slots=True)
class TicketWaits:
    at: float
    task: str
    key: str
    detail: str


@dataclass(frozen=True, slots=True)
class TicketWithdrawn:
    """It never began, and now never will."""

    at: float
    task: str
    key: str


@dataclass(frozen=True, slots=True)
class AttemptPlaced:
    """A shared pool's engine has given it these nodes, by rank. None, if they are not known yet."""

    at: float
    attempt: str
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Adopted:
    at: float
    job: Job


@dataclass(frozen=True, slots=True)
class AdoptionRefused:
    at: float
    pool: str
    job: str
    reason: str


@dataclass(frozen=True, slots=True)
class AdoptionEnded:
    """The job has left the cluster, or its owner has taken it back."""

    at: float
    pool: str
    job: str


@dataclass(frozen=True, slots=True)
class UsageSeen:
    """What an observed team's jobs hold. The CPUs are those of jobs without GPUs."""

    at: float
    pool: str
    team: str
    gpus: int
    millicpus: int


@dataclass(frozen=True, slots=True)
class JobWaited:
    """An observed job has been in its cluster's queue for longer than its lane's wait."""

    at: float
    job: Job


Event = (
    Configured
    | Submitted
    | CancelRequested
    | MemberStarted
    | Checkpointed
    | AttemptWarned
    | MemberExited
    | NodeLaunched
    | LaunchRefused
    | NodeJoined
    | NodeNeverJoined
    | NodeFailed
    | NodeDraining
    | NodeGone
    | NodePriced
    | OrphanRemoved
    | CloudEvent
    | ContinuationEvent
    | DataEvent
    | RecoveryEvent
    | ReplicaEvent
    | Surveyed
    | SurveyFailed
    | TicketWaits
    | TicketWithdrawn
    | AttemptPlaced
    | Adopted
    | AdoptionRefused
    | AdoptionEnded
    | UsageSeen
    | JobWaited
)
