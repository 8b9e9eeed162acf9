"""This module finds the tiers that bind a job because of the files that are sent with it.

They may lie inside a dataset, or be downloads from a restricted workload.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.tiers import OPEN
from burstlane.policy.eligibility.residency import with_those_inside


class DownloadedFile(BaseModel):
    """This is a sent file that came from an earlier workload, with what bound that one."""

    model_config = ConfigDict(extra="forbid")

    file: str = Field(pattern=r"^[ -~]{1,200}$")
    workload: str = Field(pattern=r"^[ -~]{1,200}$")
    tiers: list[str] = Field(max_length=1000)
    datasets: list[str] = Field(max_length=1000)


@dataclass(frozen=True)
class CodeBinding:
    """These are the tiers and datasets that a job takes on from its own files."""

    tiers: frozenset[str] = frozenset()
    datasets: frozenset[str] = frozenset()
    # These tell the user which file binds the job, and how to free it.
    notes: tuple[str, ...] = ()


def binding_of(
    config: Config, folders: Iterable[str], downloads: Sequence[DownloadedFile], store: str
) -> CodeBinding:
    """Return what binds a job that sends these folders. None of them may lie in the store."""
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
