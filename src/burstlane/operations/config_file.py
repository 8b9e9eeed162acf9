"""This module reads `burstlane.yaml` from the disk, and checks it against this machine."""

from collections.abc import Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from importlib.metadata import entry_points
from pathlib import Path

from burstlane.clouds.registry import pool_type_of
from burstlane.model.config.config import Config, config_from
from burstlane.model.config.kubernetes import KubernetesPool
from burstlane.model.config.pools import CloudPool, PricedPool
from burstlane.model.errors import InputError, near_miss
from burstlane.model.providers.managed import ManagedPool
from burstlane.model.providers.sandbox import SandboxPool
from burstlane.model.yaml.documents import only_tree
from burstlane.model.yaml.tree import KeyPath, Tree
from burstlane.operations.nested_datasets import with_nesting
from burstlane.storage.locations import open_store
from burstlane.storage.text_files import read_text
from burstlane.system.entry_points import find_entry_point


def read_config(file: Path | None) -> Config:
    """Return the config in a file, with its paths made absolute, or the default for no file.

    Raises InputError if it is not valid, or names an engine or cloud that is not installed.
    """
    return Config() if file is None else check_config(read_text(file), file)


def check_config(text: str, file: Path) -> Config:
    """Do as `read_config` would if `file` held this text."""
    tree, folder = only_tree(text, str(file)), file.absolute().parent
    _check_installed(tree)
    config = config_with_plug_ins(tree)
    pools = dict(config.pools)
    for name, pool in config.pools.items():
        if pool.shared and config.enforces_any and not (config.server and config.server.store):
            problem = "a cluster needs `server: {store: ...}`, a shared folder or a bucket. Add it."
            raise InputError(tree.error(("pools", name, "engine"), problem))
        if isinstance(pool, KubernetesPool | ManagedPool) and (
            kubeconfig := pool.kubernetes.kubeconfig
        ):
            anchored = pool.kubernetes.model_copy(
                update={"kubeconfig": _anchored(kubeconfig, folder)}
            )
            pools[name] = pool.model_copy(update={"kubernetes": anchored})
        if isinstance(pool, SandboxPool) and (trace := pool.spot_trace):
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


def config_with_plug_ins(tree: Tree) -> Config:
    """Validate a parsed config with the descriptors of the installed clouds that it names."""
    clouds = {}
    for path, cloud in _written_names(tree, "cloud"):
        try:
            pool_type = pool_type_of(cloud)
        except InputError as error:
            raise InputError(tree.error(path, str(error))) from None
        if pool_type is not CloudPool:
            clouds[cloud] = pool_type
    return config_from(tree, clouds)


def _check_installed(tree: Tree) -> None:
    """Raise InputError if a pool names an engine or a cloud that is not installed.

    This comes before validation, because with a misspelt name the pool's other keys seem wrong.
    """
    for key in ("engine", "cloud"):
        group = f"burstlane.{key}s"
        for path, wanted in _written_names(tree, key):
            if not find_entry_point(group, wanted):
                known = entry_points(group=group).names
                problem = f"no {key} named {wanted[:80]!r} is installed. {near_miss(wanted, known)}"
                raise InputError(tree.error(path, problem))


def _written_names(tree: Tree, key: str) -> Iterator[tuple[KeyPath, str]]:
    """Yield the path and the value of each pool's `engine` or `cloud`, as yet unvalidated."""
    pools = tree.data.get("pools") if isinstance(tree.data, dict) else None
    for name, keys in pools.items() if isinstance(pools, dict) else ():
        value = keys.get(key) if isinstance(keys, dict) else None
        if value is not None and not isinstance(value, dict | list):
            yield ("pools", name, key), str(value)


def _check_types(config: Config, tree: Tree) -> None:
    """Raise InputError if a pattern in a pool's `types` matches no known instance type.

    A slip would leave the pool with nothing to rent, which shows only when it is needed.
    """
    for name, pool in config.pools_of(PricedPool).items():
        if pool.provider.price_tables and pool.types:
            from burstlane.clouds.catalog.book import PriceBook

            known = PriceBook(config.prices, Path()).types(pool.vendor)
            for pattern in pool.types:
                if not any(fnmatchcase(name, pattern) for name in known):
                    hint = next(iter(get_close_matches(pattern, known)), None)
                    fix = f"Did you mean {hint!r}?" if hint else "See `burstlane offers`."
                    problem = f"{pattern!r} matches no type of {pool.vendor} that is known. {fix}"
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
