"""This module finds datasets that lie inside others, since a copy of the outer holds them too."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

from burstlane.model.config.config import Config, is_url
from burstlane.model.errors import InputError
from burstlane.model.workload.remote import RemoteUrl, remote_url_or_none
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
    for outer, inner in _nested_by_url(config):
        inside[outer].add(inner)
    datasets = {
        name: dataset.model_copy(update={"contains": tuple(sorted(inside[name]))})
        for name, dataset in config.datasets.items()
    }
    return config.model_copy(update={"datasets": datasets})


def _nested_by_url(config: Config) -> Iterator[tuple[str, str]]:
    """Yield each outer and inner dataset that lie in one bucket or repository."""
    by_root = defaultdict[str, list[tuple[str, RemoteUrl]]](list)
    for name, dataset in config.datasets.items():
        for text in (dataset.url or "", *dataset.copies.values()):
            if url := remote_url_or_none(text):
                by_root[url.root.lower()].append((name, url))
    # Two `copies` are compared as paths are, so one of each pair here is a `url`.
    for name, dataset in config.datasets.items():
        if own := remote_url_or_none(dataset.url or ""):
            for other, url in by_root[own.root.lower()]:
                if other != name and own.holds(url):
                    yield name, other
                if other != name and url.holds(own):
                    yield other, name


def _spellings(copy: str) -> set[PurePosixPath]:
    """Return the path as it is written, and where it leads on this machine, for comparing."""
    written = {copy} if is_url(copy) else {os.path.normpath(copy), os.path.realpath(copy)}
    return set(map(PurePosixPath, written))


def _share(config: Config, one: str, other: str, copy: str) -> bool:
    """Return whether a path means the same files in both pools. Two sites may each have a /data."""
    sees = (config.runs_on_server(pool) or config.pools[pool].sees(copy) for pool in (one, other))
    return one == other or is_url(copy) or all(sees)
