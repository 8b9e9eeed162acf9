"""An event is something that has happened to an installation. `State.apply` takes them in.

Any event may arrive twice or late, and is then harmless. Its `at` is when it happened, in seconds
since the epoch. Amounts of money are in millionths of the config's currency.

Events are stored. A new one needs a name in `db/event_names.py` and a place in `Event`, and a new
field needs a default.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from burstlane.model.config.stores import BucketLocation
from burstlane.model.fleet import Fleet, Market, Offer, OwnedNode
from burstlane.model.native import NativeEvent, NativeOrigin
from burstlane.model.wire.nodes import StopReason
from burstlane.model.workload.continuation import Continuation, ContinuationEvent, GitState, Origin
from burstlane.model.workload.remote import RemotePlace, ResolvedInput
from burstlane.model.workload.routine import ScheduleEvent
from burstlane.model.workload.spec import WorkloadSpec

# --- The config and users' requests ---


@dataclass(frozen=True, slots=True)
class Submission:
    """A submission is a workload of any kind as it was accepted. It never changes.

    The record `Workload` in `policy` adds its progress. Stored fields that hold a submission are
    called `job`.
    """

    id: str
    name: str
    team: str
    spec: WorkloadSpec
    submitted_at: float
    code: str | None = None
    after: tuple[str, ...] = ()  # ids
    # The tiers and datasets of the jobs whose files it is given bind it too.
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
    # Its `inputs` and its datasets that live in buckets, and the folder that its outputs go to.
    inputs: tuple[ResolvedInput, ...] = ()
    destination: RemotePlace | None = None
    # The keys that options set over those of its file. A retry sets them again.
    overrides: dict[str, Any] | None = None
    git: GitState | None = None
    schedule: str | None = None  # the name of the one that submitted it
    # An adopted job has this if its engine judges its jobs itself.
    native: NativeOrigin | None = None
    # An adopted object's pods hold this many GPUs, which may be fewer than its like nodes have.
    total_gpus: int | None = None

    def native_id(self, task: str) -> str | None:
        """Return the cluster's own id for a task's job, if the workload was adopted."""
        if self.native:
            return self.native.ids[int(task.rpartition(".")[2])]
        return self.adopted[1] if self.adopted else None


@dataclass(frozen=True, slots=True)
class Configured:
    """The config was loaded or reloaded, and this is the fleet that it describes."""

    at: float
    fleet: Fleet


@dataclass(frozen=True, slots=True)
class Submitted:
    """A workload was accepted."""

    at: float
    job: Submission
    # The loop fills in the id and final state of each workload in `job.after` that has ended.
    ended: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, slots=True)
class CancelRequested:
    """Someone has cancelled a workload, or only the task of a job that has this index."""

    at: float
    workload: str
    actor: str | None = None
    task: int | None = None
    # With `this`, an update ends alone and any other version takes the rest with it. With `update`,
    # nothing ends unless this version is still an update.
    versions: Literal["this", "all", "update"] = "this"


# --- Attempts, as their supervisors report them ---


@dataclass(frozen=True, slots=True)
class MemberStarted:
    """An attempt's command has started on the node with this rank."""

    at: float
    attempt: str
    rank: int = 0
    phases: tuple[tuple[str, float], ...] = ()  # the seconds of each step of its preparation


@dataclass(frozen=True, slots=True)
class Checkpointed:
    """An attempt has saved a checkpoint.

    The checkpoint library gives all the details. A snapshot of a folder gives only its size.
    """

    at: float
    attempt: str
    step: int | None = None
    total_steps: int | None = None
    stall_s: float | None = None
    size: int | None = None


@dataclass(frozen=True, slots=True)
class AttemptWarned:
    """An attempt's supervisor has a warning for the user."""

    at: float
    attempt: str
    message: str


@dataclass(frozen=True, slots=True)
class MemberExited:
    """An attempt's command has ended on the node with this rank."""

    at: float
    attempt: str
    rank: int = 0
    code: int | None = None
    stopped: StopReason | None = None
    error: str | None = None
    # What it stored as outputs, if its supervisor has said.
    output_bytes: int | None = None
    output_files: int | None = None  # how many files it has left as outputs


# --- The life of a rented node ---


RefusalCause = Literal["no-capacity", "quota", "credentials", "expired", "error"]


NodeEnd = Literal["released", "reclaimed", "lease", "lost"]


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
    # These other members were made and given back, and bill until the cloud has ended them.
    lingering: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class NodeJoined:
    """A rented node has joined its pool and can take work."""

    at: float
    node: str


@dataclass(frozen=True, slots=True)
class NodeNeverJoined:
    """A rented node did not join its pool in time."""

    at: float
    node: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class NodeFailed:
    """A rented node had joined, but its cluster has not seen it ready for some time."""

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
    """The cloud has ended a node, and stopped billing for it at `at`."""

    at: float
    node: str
    reason: NodeEnd


@dataclass(frozen=True, slots=True)
class NodePriced:
    """The cloud has said what a running node costs.

    `prices` pairs each moment since the launch at which the price changed with the new price per
    hour. The list is complete up to `at`.
    """

    at: float
    node: str
    prices: tuple[tuple[float, int], ...]


@dataclass(frozen=True, slots=True)
class OrphanRemoved:
    """The sweep ended a machine with our tags and no record."""

    at: float
    pool: str
    machine: str
    team: str
    cost: int


# --- What a restored installation learns about the time since its backup ---


# A restore compares each burst pool with the records, and also the store, under this name.
STORE = "(store)"


@dataclass(frozen=True, slots=True)
class FoundAttempt:
    """The store holds traces of this attempt, which the restored database may lack."""

    number: int
    pool: str
    market: Market
    nodes: tuple[str, ...]
    gpus_each: int
    started_at: float
    ended_at: float | None
    # Each member's code, stop reason and error, once all have ended.
    exits: tuple[tuple[int | None, StopReason | None, str | None], ...] = ()


@dataclass(frozen=True, slots=True)
class AttemptsFound:
    """The store holds these attempts of a task, oldest first."""

    at: float
    task: str
    attempts: tuple[FoundAttempt, ...]


@dataclass(frozen=True, slots=True)
class SpendFound:
    """A machine with our tags and no record has billed from `started_at` to `at`."""

    at: float
    pool: str
    machine: str
    team: str
    price: int
    started_at: float


@dataclass(frozen=True, slots=True)
class Reconciled:
    """A burst pool or the store was compared with the records, unless there is an `error`."""

    at: float
    source: str
    # This request to resume was pending when the comparison began.
    request: str | None
    error: str | None = None
    notes: tuple[str, ...] = ()
    running: tuple[str, ...] = ()  # recorded nodes that the cloud still runs
    highest_node_number: int = 0


@dataclass(frozen=True, slots=True)
class ResumeRequested:
    """The operator wants a restored installation to start deciding again."""

    at: float
    request: str
    force: bool = False


RecoveryEvent = AttemptsFound | SpendFound | Reconciled | ResumeRequested


# --- Clouds, apart from the life of any one node ---


@dataclass(frozen=True, slots=True)
class LaunchDelayed:
    """The launch's outcome is unknown, and it will be sent again."""

    at: float
    nodes: tuple[str, ...]
    detail: str


@dataclass(frozen=True, slots=True)
class OffersChanged:
    """A burst pool's offers or their prices have changed."""

    at: float
    pool: str
    offers: tuple[Offer, ...]


@dataclass(frozen=True, slots=True)
class TasksRecovered:
    """The store holds this history of a job whose database was lost.

    The event follows the job's new submission.
    """

    at: float
    workload: str
    history: tuple[AttemptsFound, ...]
    # By task, the highest number that an attempt has used, even one that left no result.
    numbers: dict[str, int]


@dataclass(frozen=True, slots=True)
class LeftoverRemoved:
    """The sweep deleted a cloud resource, such as a disk, that an ended node left behind."""

    at: float
    pool: str
    kind: str
    id: str
    node: str


@dataclass(frozen=True, slots=True)
class ReleaseRequested:
    """The operator wants these nodes gone. With none named, it is the emergency stop."""

    at: float
    nodes: tuple[str, ...] = ()
    # If true, their work is given no time to save and stop.
    at_once: bool = False
    by: str = ""


@dataclass(frozen=True, slots=True)
class RentingResumed:
    """The operator has lifted the emergency stop."""

    at: float
    by: str = ""


CloudEvent = (
    LaunchDelayed
    | OffersChanged
    | TasksRecovered
    | LeftoverRemoved
    | ReleaseRequested
    | RentingResumed
)


# --- Clusters that burstlane shares with other users ---


@dataclass(frozen=True, slots=True)
class Surveyed:
    """A shared pool's nodes have changed, or it answers again."""

    at: float
    pool: str
    nodes: tuple[OwnedNode, ...]


@dataclass(frozen=True, slots=True)
class SurveyFailed:
    """A shared pool's engine did not answer."""

    at: float
    pool: str
    error: str


@dataclass(frozen=True, slots=True)
class TicketWaits:
    """A task waits in a shared pool's own queue. `detail` is the engine's reason."""

    at: float
    task: str
    key: str
    detail: str


@dataclass(frozen=True, slots=True)
class TicketWithdrawn:
    """A task was taken out of a shared pool's own queue before it could begin there."""

    at: float
    task: str
    key: str


@dataclass(frozen=True, slots=True)
class AttemptPlaced:
    """A shared pool's engine has started an attempt.

    `nodes` lists its nodes by rank, and is empty if they are not known yet.
    """

    at: float
    attempt: str
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class PodsSeen:
    """An attempt runs in these pods, each written as `namespace/name`."""

    at: float
    attempt: str
    pods: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Adopted:
    """burstlane has taken over a job that was submitted straight to a cluster."""

    at: float
    job: Submission


@dataclass(frozen=True, slots=True)
class AdoptionRefused:
    """A cluster's job was marked for adoption, but burstlane can't take it over."""

    at: float
    pool: str
    job: str
    reason: str


@dataclass(frozen=True, slots=True)
class AdoptionEnded:
    """An adopted job has left the cluster, or its owner has taken it back."""

    at: float
    pool: str
    job: str


@dataclass(frozen=True, slots=True)
class UsageSeen:
    """A team's native jobs hold this many GPUs of a pool."""

    at: float
    pool: str
    team: str
    gpus: int
    millicpus: int


class TeamGpuUse(NamedTuple):
    """A team's jobs hold this many GPUs, which work for this share of the time."""

    team: str
    gpus: int
    share: float


@dataclass(frozen=True, slots=True)
class NativeGpusMeasured:
    """DCGM has said how busy native jobs keep their GPUs. It stands for the last `seconds`."""

    at: float
    pool: str
    seconds: float
    teams: tuple[TeamGpuUse, ...]


@dataclass(frozen=True, slots=True)
class JobWaited:
    """An observed job has been in its cluster's queue for longer than its lane's wait."""

    at: float
    job: Submission


# --- Buckets, copies of datasets and the paths that data takes ---


@dataclass(frozen=True)
class StoresLocated:
    """The clouds have said where the buckets are."""

    at: float
    places: dict[str, BucketLocation]  # by each store's key


@dataclass(frozen=True)
class PathChecked:
    """`doctor` has tested something on which data in these pools depends."""

    at: float
    check: str
    pools: tuple[str, ...]
    failure: str | None
    actor: str


@dataclass(frozen=True)
class CopyDeleted:
    """A copy of a dataset that burstlane had made in a pool was deleted."""

    at: float
    pool: str
    dataset: str
    why: str


SentPart = Literal["checkpoint", "outputs", "logs"]


@dataclass(frozen=True)
class BytesSentHome:
    """A rented node has sent bytes to the server's own store. Its attempt may have ended since."""

    at: float
    attempt: str
    team: str
    type: str
    pool: str
    market: Market
    part: SentPart
    size: int


DataEvent = StoresLocated | PathChecked | CopyDeleted | BytesSentHome


# --- Replicas and gateways ---


@dataclass(frozen=True, slots=True)
class ReplicaReady:
    """A replica has passed its health check."""

    at: float
    attempt: str
    url: str
    gated: bool = False  # whether the URL is that of a gate, which asks for a key


@dataclass(frozen=True, slots=True)
class ReplicaLeaving:
    """A replica was told to stop by its node or its cluster, and is finishing its requests."""

    at: float
    attempt: str


@dataclass(frozen=True, slots=True)
class MemberMeasured:
    """A member's supervisor has measured its use of resources.

    `gpu`, `cpu` and `memory` are means over the last `seconds`, as shares from 0 to 1 of what the
    member was given. None means unknown.
    """

    at: float
    attempt: str
    rank: int = 0
    seconds: float = 0
    gpu: float | None = None
    cpu: float | None = None
    memory: float | None = None
    # From a model server's own metrics.
    waiting: float | None = None
    running: float | None = None
    p95_s: float | None = None
    # A worker's totals for this attempt, and whether it has a task in hand.
    tasks: int = 0
    task_seconds: float = 0
    busy: bool = False
    # These are amounts and not shares, so they need no allocation: cores, and bytes.
    cpus: float | None = None
    memory_bytes: int | None = None
    gpu_memory: int | None = None
    gpu_memory_total: int | None = None


class ServedLine(NamedTuple):
    """One service has served this many requests and tokens from one pool."""

    workload: str
    pool: str
    requests: int
    tokens: int
    key: str = ""
    busy_s: float = 0


@dataclass(frozen=True, slots=True)
class RequestsServed:
    """A gateway has served requests. It resends each `key` until it is heard, so one may repeat."""

    at: float
    key: str
    lines: tuple[ServedLine, ...]


@dataclass(frozen=True, slots=True)
class GatewayHeard:
    """A gateway's report, in JSON, has reached a server other than the leader."""

    at: float
    report: str


ReplicaEvent = ReplicaReady | ReplicaLeaving | MemberMeasured | RequestsServed | GatewayHeard


# --- All events ---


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
    | ScheduleEvent
    | Surveyed
    | SurveyFailed
    | TicketWaits
    | TicketWithdrawn
    | AttemptPlaced
    | PodsSeen
    | Adopted
    | AdoptionRefused
    | AdoptionEnded
    | UsageSeen
    | NativeGpusMeasured
    | JobWaited
    | NativeEvent
)
