"""This module reads `burstlane.yaml` from the disk, and checks it against this machine."""

from difflib import get_close_matches
from fnmatch import fnmatchcase
from importlib.metadata import entry_points
from pathlib import Path

from burstlane.model.config.config import Config, config_from
from burstlane.model.errors import InputError, near_miss
from burstlane.model.providers.regions import REGIONS
from burstlane.model.yaml.documents import only_tree
from burstlane.model.yaml.tree import Tree
from burstlane.operations.nested_datasets import with_nesting
from burstlane.storage.locations import open_store
from burstlane.storage.text_files import read_text


def read_config(file: Path | None) -> Config:
    """Return the config in a file, with its paths made absolute, or the default for no file.

    Raises InputError if it is not valid, or names an engine or cloud that is not installed.
    """
    return Config() if file is None else check_config(read_text(file), file)


def check_config(text: str, file: Path) -> Config:
    """Do as `read_config` would if `file` held this text."""
    tree, folder = only_tree(text, str(file)), file.absolute().parent
    config = config_from(tree)
    pools = dict(config.pools)
    for name, pool in config.pools.items():
        key, wanted = ("engine", pool.engine) if pool.owned else ("cloud", pool.cloud)
        known = entry_points(group=f"burstlane.{key}s").names
        if wanted not in known:
            problem = f"no {key} named {wanted!r} is installed. {near_miss(wanted or '', known)}"
            raise InputError(tree.error(("pools", name, key), problem))
        if pool.shared and config.enforces_any and not (config.server and config.server.store):
            problem = "a cluster needs `server: {store: ...}`, a shared folder or a bucket. Add it."
            raise InputError(tree.error(("pools", name, "engine"), problem))
        if kubeconfig := pool.kubernetes.kubeconfig:
            anchored = pool.kubernetes.model_copy(
                update={"kubeconfig": _anchored(kubeconfig, folder)}
            )
            pools[name] = pool.model_copy(update={"kubernetes": anchored})
        if trace := pool.spot_trace:
            path = _anchored(trace.path, folder)
            if not Path(path).exists():
                problem = f"there is no trace at {path}. Correct the path."
                raise InputError(tree.error(("pools", name, "spot_trace"), problem))
            pools[name] = pool.model_copy(
                update={"spot_trace": trace.model_copy(update={"path": path})}
            )
    datasets = {
        name: dataset.model_copy(
            update={
                "copies": {
                    pool: _anchored(_as_path(at), folder) for pool, at in dataset.copies.items()
                }
            }
        )
        for name, dataset in config.datasets.items()
    }
    if prices := config.prices.file:
        settings = config.prices.model_copy(update={"file": _anchored(prices, folder)})
        if not Path(settings.file or "").exists():
            raise InputError(
                tree.error(("prices",), f"there is no file {prices}. Correct the path.")
            )
        config = config.model_copy(update={"prices": settings})
    _check_types(config, tree)
    server = config.server
    if server and server.store:
        try:
            server = server.model_copy(
                update={"store": open_store(_anchored(server.store, folder)).url}
            )
        except InputError as error:
            raise InputError(tree.error(("server", "store"), str(error))) from None
    config = config.model_copy(update={"pools": pools, "datasets": datasets, "server": server})
    return with_nesting(config, tree)


def _check_types(config: Config, tree: Tree) -> None:
    """Raise InputError if a pattern in a pool's `types` matches no known instance type.

    A slip would leave the pool with nothing to rent, which shows only when it is needed.
    """
    for name, pool in config.pools.items():
        if pool.cloud in REGIONS and pool.types:
            from burstlane.clouds.catalog.book import PriceBook

            known = PriceBook(config.prices, Path()).types(pool.cloud)
            for pattern in pool.types:
                if not any(fnmatchcase(name, pattern) for name in known):
                    hint = next(iter(get_close_matches(pattern, known)), None)
                    fix = f"Did you mean {hint!r}?" if hint else "See `burstlane offers`."
                    problem = f"{pattern!r} matches no type of {pool.cloud} that is known. {fix}"
                    problem += " A new type can be described in `prices.file`."
                    raise InputError(tree.error(("pools", name, "types"), problem))


def _as_path(copy: str) -> str:
    return open_store(copy).url if copy.lower().startswith("file://") else copy


def _anchored(path: str, folder: Path) -> str:
    """Return a path made absolute from `folder`. A URL is returned as it is."""
    try:
        return path if "://" in path else str(folder / Path(path).expanduser())
    except RuntimeError:
        raise InputError(f"{path[:200]!r} starts with no user's home. Write it in full.") from None
