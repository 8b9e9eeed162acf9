"""The part of a supervisor's orders that says where a task's files lie, and which are kept."""

from pathlib import PurePosixPath

from burstlane.model import keys
from burstlane.model.config import Config
from burstlane.model.events import Job
from burstlane.model.wire import MemberSpec


def with_files(
    member: MemberSpec, job: Job, config: Config, pool: str, installation: str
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
