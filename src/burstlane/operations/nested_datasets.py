"""This module finds datasets that lie inside others, since a copy of the outer holds them too."""

import os
from collections import defaultdict
from pathlib import PurePosixPath

from burstlane.model.config.config import Config, is_url
from burstlane.model.errors import InputError
from burstlane.model.yaml.tree import Tree


def with_nesting(config: Config, tree: Tree) -> Config:
    """Return the config with each dataset's `contains` filled in. Its paths have to be absolute."""
    holders = defaultdict[PurePosixPath, list[tuple[str, str]]](list)
    for name, dataset in config.datasets.items():
        for pool, copy in dataset.copies.items():
            for path in _spellings(copy):
                holders[path].append((name, pool))

    def around(copy: str) -> list[tuple[str, str]]:
        paths = (above for path in _spellings(copy) for above in (path, *path.parents))
        return [holder for path in paths for holder in holders.get(path, ())]

    store = config.server.store if config.server else None
    for outer, _ in around(store) if store else ():
        problem = f"the store {store} is inside this dataset, with every job's files. Move one."
        raise InputError(tree.error(("datasets", outer, "copies"), problem))
    inside = {name: set(dataset.contains) for name, dataset in config.datasets.items()}
    for name, dataset in config.datasets.items():
        for pool, copy in dataset.copies.items():
            for outer, outer_pool in around(copy):
                if outer != name and _share(config, pool, outer_pool, copy):
                    inside[outer].add(name)
    datasets = {
        name: dataset.model_copy(update={"contains": tuple(sorted(inside[name]))})
        for name, dataset in config.datasets.items()
    }
    return config.model_copy(update={"datasets": datasets})


def _spellings(copy: str) -> set[PurePosixPath]:
    """Return the path as it is written, and where it leads on this machine, for comparing."""
    written = {copy} if is_url(copy) else {os.path.normpath(copy), os.path.realpath(copy)}
    return set(map(PurePosixPath, written))


def _share(config: Config, one: str, other: str, copy: str) -> bool:
    """Return whether a path means the same files in both pools. Two sites may each have a /data."""
    sees = (config.runs_on_server(pool) or config.pools[pool].sees(copy) for pool in (one, other))
    return one == other or is_url(copy) or all(sees)
