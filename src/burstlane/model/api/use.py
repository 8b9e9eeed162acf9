"""These are the API's replies about what work really uses. A figure that is unknown is null."""

from typing_extensions import TypedDict


class UsePoint(TypedDict):
    """This is the use of one node's part of an attempt, in the period that ends `at`."""

    at: str | None
    gpu: float | None  # the share of the time in which its GPUs worked, from 0 to 1
    gpu_memory: int | None  # in bytes, over all its GPUs
    cpus: float | None  # in cores
    memory: int | None  # in bytes


class Allocation(TypedDict):
    """This is what one node's part of an attempt holds, in the units of `UsePoint`."""

    gpus: int
    gpu_memory: int | None
    cpus: float | None
    memory: int | None


class MemberUseView(TypedDict):
    """This sets the use of one node's part of an attempt beside what it holds."""

    workload: str
    name: str
    team: str
    pool: str
    node: str
    task: int
    attempt: int
    rank: int
    live: bool
    allocated: Allocation
    latest: UsePoint | None  # null before its first reading, and while its readings are overdue
    mean_gpu: float | None  # over all the time that was measured


class UseView(TypedDict):
    """This is a workload's use over time.

    The points of `history` are `step_s` apart. Each is the mean over the members that ran then, so
    it compares with one member's `allocated`. Where nothing was measured, its figures are null.
    """

    id: str
    name: str
    step_s: float
    history: list[UsePoint]
    members: list[MemberUseView]  # the newest 1,000, oldest first
    measured_gpu_hours: float
    busy_gpu_hours: float


class GpuHoursView(TypedDict):
    """This compares the GPU-hours that a team held with those in which its GPUs worked.

    `busy` is a part of `measured`, and `measured` of `allocated`. The rest may have been either.
    """

    allocated: float
    measured: float
    busy: float
