"""The part of a supervisor's orders that is for services and workers, and for measuring use."""

from pathlib import PurePosixPath

from burstlane.model import keys
from burstlane.model.config.config import Config
from burstlane.model.events import Submission
from burstlane.model.plan import Slot
from burstlane.model.wire.nodes import MeasuringSpec, MemberSpec, ServingSpec
from burstlane.model.workload.spec import WorkloadSpec

# A scaler needs fresher readings than the books do.
_FOR_SCALING_S, _FOR_BOOKS_S = 5, 60


def with_duties(member: MemberSpec, spec: WorkloadSpec, slot: Slot) -> MemberSpec:
    if spec.kind != "job" or slot.devices:
        member["measuring"] = MeasuringSpec(
            every_s=_FOR_BOOKS_S if spec.kind == "job" else _FOR_SCALING_S,
            gpus=len(slot.devices),
            millicpus=slot.millicpus,
            memory=slot.memory,
        )
    if spec.kind == "service":
        member["serving"] = ServingSpec(
            health=spec.health,
            metrics=spec.metrics,
            start_timeout_s=spec.start_timeout,
            drain_s=spec.drain,
        )
    if spec.queue:
        member["env"]["BURSTLANE_QUEUE"] = spec.queue.address().as_json()
    return member


# The part of a supervisor's orders that says where a task's files lie, and which are kept.


def with_files(
    member: MemberSpec, job: Submission, config: Config, pool: str, installation: str
) -> MemberSpec:
    spec = job.spec
    # A retry has the paths of the job that it runs again.
    task = f"{job.continues.first_job or job.id}.{keys.task_index(member['attempt'])}"
    member["workspace"] = keys.workspace_name(installation, task)
    member["resumes"] = spec.checkpoint != "none"
    member["kept"] = None if spec.kept is None else list(spec.kept)
    # Every dataset counts, declared or not: a link must not make one's rows into outputs.
    pools = {pool, config.home_of(pool)}
    mounts = [path for name in pools for path in config.pools[name].mounts or ()]
    copies = [
        path
        for dataset in config.datasets.values()
        for name, path in dataset.copies.items()
        if name in pools and path.startswith("/")
    ]
    member["mounts"] = sorted({*spec.paths, *mounts, *copies})
    for dataset in member["datasets"]:
        first_copy = next(iter(config.datasets[dataset["name"]].copies.values()))
        dataset["last_name"] = PurePosixPath(first_copy).name
    return member


# The part of a supervisor's orders that says how a workload's scripts are started.


def with_start(member: MemberSpec, job: Submission, engine: str | None) -> MemberSpec:
    member["strict"] = job.strict_shell
    member["requirements"] = list(job.spec.requirements)
    member["paths"] = list(job.spec.paths)
    # A pod with no `image` runs in its pool's.
    member["in_an_image"] = job.spec.image is not None or engine == "kubernetes"
    if job.environment and job.origin and job.origin.folder:
        member["sent_from"] = job.origin.folder
    return member
