"""Datasets and earlier stages' outputs are put where the command can read them."""

from pathlib import Path

from burstlane.model.errors import InputError
from burstlane.model.wire.nodes import DatasetSpec, InputSpec
from burstlane.storage.store import Store
from burstlane.storage.trees.outputs import list_outputs
from burstlane.storage.trees.tree import restore
from burstlane.supervisor.preparation.dataset_copy import DatasetCopy


def stage_dataset(dataset: DatasetSpec) -> str:
    """Return where the job finds it. The node's copy is shared, and made equal to the source."""
    name, source = dataset["name"], Path(dataset["source"])
    if "://" in dataset["source"] and not dataset.get("stored"):
        return dataset["source"]
    if dataset.get("empty_if_missing") and source.is_dir() and not any(source.iterdir()):
        raise InputError(
            f"dataset {name!r} has no files at {source}. Correct its `copies` in the "
            "config, or the pool's `volumes`."
        )
    if dataset["cache"] is None:
        return str(source)
    if not dataset.get("stored") and not source.exists():
        raise InputError(
            f"dataset {name!r} is not at {source}. Correct its `copies` in the config."
        )
    with DatasetCopy(Path(dataset["cache"])) as copy:
        return str(copy.fetch(name) if dataset.get("stored") else copy.mirror(source))


def stage_input(store: Store, earlier: InputSpec, inputs: Path) -> Path:
    """Download an earlier stage's outputs into a folder under `inputs`, and return it."""
    folder = inputs / earlier["name"]
    not_empty = set(earlier.get("not_empty", ()))
    for below, key in earlier["outputs"].items():
        (folder / below).mkdir(parents=True, exist_ok=True)
        listing = list_outputs(store, key)
        if not listing and key in not_empty:
            raise InputError(
                f"the outputs of {earlier['name']} are no longer in the store. Run it again, and "
                "then this one."
            )
        restore(store, listing, folder / below)
    return folder
