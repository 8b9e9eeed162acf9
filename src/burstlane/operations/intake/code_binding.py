"""What binds a job for the sake of its own files: they may lie in a dataset, or be downloads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.tiers import OPEN
from burstlane.policy.eligibility.residency import with_those_inside


class DownloadedFile(BaseModel):
    """A file among those sent that came from an earlier workload, and what bound that one."""

    model_config = ConfigDict(extra="forbid")

    file: str = Field(pattern=r"^[ -~]{1,200}$")
    workload: str = Field(pattern=r"^[ -~]{1,200}$")
    tiers: list[str] = Field(max_length=1000)
    datasets: list[str] = Field(max_length=1000)


@dataclass(frozen=True)
class CodeBinding:
    tiers: frozenset[str] = frozenset()
    datasets: frozenset[str] = frozenset()
    # For the user: which file binds the job, and how to free it.
    notes: tuple[str, ...] = ()


def binding_of(
    config: Config, folders: Iterable[str], downloads: Sequence[DownloadedFile], store: str
) -> CodeBinding:
    """`folders` are those that are sent. None may lie in the `store`."""
    tiers, datasets, notes = set[str](), set[str](), []
    for folder in map(Path, folders):
        if _lies_in(folder, store):
            raise InputError(
                f"{folder} is inside the store {store}, which holds other jobs' files. "
                "Submit from a folder outside it."
            )
        for name, dataset in config.datasets.items():
            if any(_lies_in(folder, path) for path in dataset.copies.values()):
                datasets.add(name)
                tiers.add(dataset.tier)
    for download in downloads:
        # A dataset that has left the config still binds by the tier that it had.
        known = with_those_inside(config, set(download.datasets) & config.datasets.keys())
        bound = {*download.tiers, *(config.datasets[name].tier for name in known)} - {OPEN}
        datasets.update(known)
        tiers.update(bound)
        if bound:
            names = ", ".join(sorted(bound))
            notes.append(
                f"{download.file} came from {download.workload}, so tier {names} binds this job "
                "too. If it does not need that file, list it in .burstlaneignore."
            )
    return CodeBinding(frozenset(tiers - {OPEN}), frozenset(datasets), tuple(notes))


def _lies_in(folder: Path, path: str) -> bool:
    return path.startswith("/") and folder.is_relative_to(Path(path).resolve())
