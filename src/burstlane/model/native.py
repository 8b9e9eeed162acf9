"""These records describe the jobs that people submit straight to a cluster, and their news."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from burstlane.model.fleet import Shape
from burstlane.model.gpus import memory_as_sold

# A cluster gets this long to start a job on rented nodes that are ready for it.
HANDOVER_S = 300
# In the ledger, this and a user's name stand in place of a workload for that user's native jobs.
USER_PREFIX = "@"

# The models of each group are about as fast at training, and the groups go from slow to fast.
_BY_SPEED = (
    ("K80",),
    ("P100",),
    ("T4",),
    ("V100", "A10G", "3090", "L4", "A10"),
    ("A30", "A40", "A6000", "4090", "L40"),
    ("L40S", "5090", "PRO4500"),
    ("A100", "PRO6000"),
    ("H100", "H200", "GH200"),
    ("B200", "B300"),
)
_SPEED = {model: speed for speed, models in enumerate(_BY_SPEED) for model in models}


def gigabytes(memory: int) -> int:
    """Return the size on a GPU's box, whether its memory was given in GB or in GiB."""
    return memory_as_sold(memory // 2**20) // 2**30


def is_same_model(wanted: str, offered: str) -> bool:
    """Return whether a GPU is of the wanted model. A slice such as `1g.10gb` may be of any GPU."""
    return offered == wanted or (wanted.startswith("MIG") and offered.endswith(wanted))


class GpuChoice(NamedTuple):
    """This is one kind of GPU that a native job accepts on a rented node."""

    model: str
    least_gb: int = 0
    # From this size on, the cluster knows the model by another name.
    below_gb: int | None = None
    or_better: bool = False

    def accepts(self, shape: Shape) -> bool:
        model, size = shape.gpu_model or "", gigabytes(shape.gpu_memory)
        if size < self.least_gb or (self.below_gb is not None and size >= self.below_gb):
            return False
        if is_same_model(self.model, model):
            return True
        if not self.or_better or model not in _SPEED:
            return False
        whole, is_slice, _ = self.model.partition("MIG")
        if is_slice and not whole:
            whole = "A30"  # This is the slowest GPU that can be sliced.
        return whole in _SPEED and _SPEED[model] >= _SPEED[whole]

    def __str__(self) -> str:
        size = f" with {self.least_gb} GB" if self.least_gb else ""
        return f"{self.model}{size}{' or better' if self.or_better else ''}"


class RentedNeeds(NamedTuple):
    """This is what a native job needs of a rented node. At home its cluster judges that."""

    # It accepts any of these GPUs, or any at all if there are none.
    gpus: tuple[GpuChoice, ...] = ()
    memory: int = 0
    whole_node: bool = False
    paths: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class BurstTerms:
    """These are the terms on which a cluster's engine lets a native job use rented nodes."""

    needs: RentedNeeds = RentedNeeds()  # noqa: RUF009  It is frozen.
    # A job that is not held stays in its cluster's queue, and only the cluster starts it at home.
    held: bool = True
    # The operator has put the job in this tier.
    tier: str | None = None
    # Whether its cluster would start it again after the loss of its node.
    restartable: bool = True


@dataclass(frozen=True, slots=True)
class NativeOrigin:
    """This ties a workload to the cluster's own jobs that it stands for."""

    terms: BurstTerms
    # This has the cluster's id for each task.
    ids: tuple[str, ...]
    time_limit_s: float | None = None
    # Whether its nodes are leased for the whole time limit before it starts.
    leases_limit: bool = False
    # This is a digest of what the job asked for, which its owner may change while it waits.
    request: str = ""


@dataclass(frozen=True, slots=True)
class NativeUse:
    """This is one stretch for which work that burstlane did not start has held owned resources.

    The resources are totals, and a part of a GPU counts as that fraction.
    """

    id: str
    # This is the team that its account or namespace maps to, or else that account or namespace.
    team: str | None
    user: str | None
    gpus: float
    millicpus: int
    start: float
    end: float | None = None


class NativeEnding(NamedTuple):
    """This says how a native job ended, and for how long it had run."""

    ending: Literal["succeeded", "failed", "cancelled"]
    code: int | None = None
    seconds: float = 0


class UseSum(NamedTuple):
    """This is what one user's native jobs used in some period. CPUs count only without GPUs."""

    team: str
    user: str
    gpu_s: float
    cpu_s: float


class ObservedRun(NamedTuple):
    """This is the time for which a job that would have burst has run at home in some period."""

    job: str
    started_at: float
    seconds: float
    ended: bool


class WouldBurst(NamedTuple):
    """This is how an observed job would have burst. The price is for an hour of the whole job."""

    team: str
    price: int
    boot_s: float
    starts_at: float
    counted: bool = False


class ObservedSum(NamedTuple):
    """This sums up what enforcing would have done for one team in one month."""

    jobs: int = 0
    cost: int = 0
    wait_saved_s: float = 0
    # These jobs would have stayed at home, because the team's budget was spent.
    over_budget: int = 0


class TaskStanding(NamedTuple):
    """This is where one task of a native workload stands in its cluster."""

    task: str
    # This says why nothing may be rented for it just now.
    stays_home: str | None
    runs_at_home: bool


@dataclass(frozen=True, slots=True)
class NativeUseBooked:
    """Native jobs have used this much of a pool between two moments."""

    at: float
    pool: str
    since: float
    until: float
    sums: tuple[UseSum, ...] = ()
    observed: tuple[ObservedRun, ...] = ()


@dataclass(frozen=True, slots=True)
class NativeTasksSeen:
    """These tasks of native workloads stand differently in their cluster."""

    at: float
    standings: tuple[TaskStanding, ...]


@dataclass(frozen=True, slots=True)
class NativeJobLeft:
    """A task's job has ended in its cluster or, with no `ending`, is to be followed no longer."""

    at: float
    pool: str
    job: str
    task: str
    ending: NativeEnding | None = None


NativeEvent = NativeUseBooked | NativeTasksSeen | NativeJobLeft
