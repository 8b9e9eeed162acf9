"""These records say how a job goes on from an earlier one, by `retry` or `resume_from`."""

from dataclasses import dataclass

from burstlane.model.keys import task_index


@dataclass(frozen=True, slots=True)
class Continuation:
    """A continuation lists what a job takes over from earlier jobs, each named by its id."""

    # The job whose checkpoints are copied for it before it is queued.
    checkpoints_of: str | None = None
    # The job that its `resume_from` meant, to which `retry --fresh` goes back.
    resume_from: str | None = None
    retry_of: str | None = None
    # The job with which a chain of retries from checkpoints began. They all have its paths.
    first_job: str | None = None
    # Attempts of earlier jobs that succeeded, and stand for tasks that `retry --failed` left out.
    kept_attempts: tuple[str, ...] = ()
    # The pools whose own stores may hold some of those checkpoints and outputs.
    pools: tuple[str, ...] = ()

    @property
    def kept_by_task(self) -> dict[int, str]:
        """Return the kept attempts, by the index of the task that each stands for."""
        return {task_index(attempt): attempt for attempt in self.kept_attempts}

    @property
    def kept_jobs(self) -> set[str]:
        """Return the ids of the jobs that the kept attempts belong to."""
        return {attempt.partition(".")[0] for attempt in self.kept_attempts}


@dataclass(frozen=True, slots=True)
class Origin:
    """An origin says where a job's code and workload file were on the submitter's machine."""

    folder: str
    file: str | None = None


@dataclass(frozen=True, slots=True)
class GitState:
    """This is the commit that a job's folder was at, as the submitter's machine reported it."""

    commit: str
    branch: str | None = None
    # Whether the folder differed from the commit.
    dirty: bool = False


@dataclass(frozen=True, slots=True)
class CopiedTask:
    """The task with this index takes over this progress from an earlier task."""

    index: int
    # Its own attempts count on from here, so that the copied fences shut none of them out.
    attempts: int
    saved_s: float = 0
    last_pool: str | None = None


@dataclass(frozen=True, slots=True)
class CheckpointsCopied:
    """A job's tasks have been given the earlier checkpoints. Those not listed had none."""

    at: float
    workload: str
    tasks: tuple[CopiedTask, ...]
    checkpoint_size: int | None = None
    checkpoint_stall_s: float | None = None
    warning: str | None = None


@dataclass(frozen=True, slots=True)
class CheckpointsUnavailable:
    """A job can't be given the checkpoints that it was to start from, and so fails."""

    at: float
    workload: str
    problem: str


ContinuationEvent = CheckpointsCopied | CheckpointsUnavailable
