"""This module decides what an attempt sees on a local pool with `isolation`.

It sees the system's programs and its own files, and everything is left out unless it is listed
here. The supervisor builds the enclosure from these lists.
"""

import json
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import burstlane
from burstlane.engines.engine import Order, OrderRefusedError
from burstlane.model import keys
from burstlane.model.config.config import Config
from burstlane.model.wire.nodes import DatasetSpec, Enclosure, MemberSpec
from burstlane.storage.locations import open_store
from burstlane.storage.software.code import fetch
from burstlane.supervisor.attempt.enclosure import SECRETS_VARIABLE
from burstlane.supervisor.attempt.results import result_key

_PACKAGES = {"bwrap": "bubblewrap", "slirp4netns": "slirp4netns", "nsenter": "util-linux"}
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys")
# Only these parts of /etc are shown, since a server keeps its config and keys there.
_OF_ETC = ["alternatives", "group", "hosts", "ld.so.*", "localtime", "mime.types", "nsswitch.conf"]
_OF_ETC += ["os-release", "passwd", "protocols", "services", "python3*", "OpenCL", "vulkan"]
_OF_ETC += ["ssl/certs", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem"]
_DEVICES = ("nvidia*", "dri", "kfd")
# Only these of the server's variables are passed on, since others may hold cloud credentials.
_KEPT = ("PATH", "LANG", "LC_ALL", "TZ", "CUDA_DEVICE_ORDER")


def environment(whole: dict[str, str], order: Order) -> dict[str, str]:
    """Return the supervisor's variables, with only harmless ones kept from the server's own."""
    kept = {name: whole[name] for name in _KEPT if name in whole and name not in order.secrets}
    kept.setdefault("PATH", "/usr/local/bin:/usr/bin:/bin")
    secrets = {SECRETS_VARIABLE: json.dumps(dict(order.secrets))}
    return kept | {"HOME": "/tmp"} | order.members[0]["store_env"] | secrets


def enclosed(
    config: Config, home: Path, order: Order, spec: MemberSpec, folder: Path
) -> MemberSpec:
    """Return the member's orders with its bubblewrap arguments added.

    The outer layer holds the supervisor, and the inner one the user's commands. Raises
    OrderRefusedError if a program is missing, or if the job asks for a path that it may not see.
    """
    for program, package in _PACKAGES.items():
        if not shutil.which(program):
            raise OrderRefusedError(f"The pool's `isolation` needs {program}. Install {package}.")
    pool = config.pools[spec["env"]["BURSTLANE_POOL"]]
    cache = Path(spec["cache"] or folder, f"team-{order.run.team}")
    sources = [dataset["source"] for dataset in spec["datasets"]]
    ours = {spec["store"], pool.cache, *sources}
    paths = [
        _checked_path(mount.path, pool.mounts, home)
        for mount in order.mounts
        if mount.path not in ours
    ]
    written, read = _in_the_store(spec)
    for path in (cache, folder, folder / "scratch", *written):
        path.mkdir(0o700, parents=True, exist_ok=True)
    both = [*_system(home), *_bound("--bind", [*paths, *written[:1]])]
    # The workspace is made in /var/tmp, so its files stay on the disk of the member's folder.
    outer = ["--bind", str(folder / "scratch"), "/var/tmp", *both]
    outer += ["--bind", "/proc", "/proc", *_bound("--dev-bind-try", ["/dev/net/tun"])]
    outer += _bound("--ro-bind-try", [*sources, *read, "/etc/resolv.conf", home / "server.json"])
    outer += _bound("--ro-bind-try", [folder.parent / "draining"])
    outer += _bound("--bind", [cache, folder, *written[1:]])
    inner = ["--tmpfs", "/var/tmp", *both]
    inner += ["--unshare-pid", "--proc", "/proc", "--unshare-ipc", "--cap-drop", "ALL"]
    inner += _bound(
        "--ro-bind-try", [dataset["source"] for dataset in spec["datasets"] if not dataset["cache"]]
    )
    enclosure = Enclosure(
        bwrap=shutil.which("bwrap") or "",
        outer=outer,
        inner=inner,
        # A gang's members meet on this machine's loopback, on ports of their own choosing.
        own_network=order.run.size == 1,
    )
    datasets = [*map(_copied_for_the_team, spec["datasets"])]
    return spec | {"enclosure": enclosure, "cache": str(cache), "datasets": datasets}


def _system(home: Path) -> Iterator[str]:
    """Yield the arguments that show system programs and GPUs, and hide the server's folder."""
    yield from ("--unshare-user", "--dev", "/dev", "--tmpfs", "/tmp")
    python = {sys.prefix, sys.base_prefix, str(Path(burstlane.__file__).parent)}
    etc = [path for pattern in _OF_ETC for path in Path("/etc").glob(pattern)]
    shown = [*map(Path, (*_SYSTEM, *sorted(python))), *etc]
    yield from _bound("--ro-bind-try", shown)
    yield from _bound(
        "--dev-bind", [device for name in _DEVICES for device in Path("/dev").glob(name)]
    )
    if any(home.is_relative_to(path) for path in shown):
        yield from ("--tmpfs", str(home))


def _bound(option: str, paths: Iterable[Path | str]) -> list[str]:
    return [word for path in paths for word in (option, str(path), str(path))]


def _checked_path(path: str, mounts: tuple[str, ...] | None, home: Path) -> Path:
    """Return one of a workload's `paths`, or raise OrderRefusedError if it may not be shown.

    Where it leads is what counts, since another job may have made it a link.
    """
    real = Path(path).resolve()
    inside = any(real.is_relative_to(Path(mount).resolve()) for mount in mounts or ())
    if not inside or not real.exists():
        raise OrderRefusedError(
            f"{path} is not in the pool's `mounts`, and with `isolation` work sees nothing else. "
            "Ask the operator to add it, or to make it a dataset."
        )
    if real.is_relative_to(home) or home.is_relative_to(real):
        raise OrderRefusedError(f"{path} would show the server's own files. Name a narrower path.")
    return Path(path)


def _in_the_store(spec: MemberSpec) -> tuple[list[Path], list[Path]]:
    """Return the store's paths that the attempt writes, checkpoints first, and those it reads.

    Both lists are empty if the store is a bucket.
    """
    pieces = _pieces_of_environment(spec)
    if not spec["store"].startswith("/"):
        return [], []
    root = Path(spec["store"])
    results = result_key(spec["attempt"], spec["rank"]).rpartition("/")[0]
    written = [spec["checkpoints"], spec["logs"], spec["outputs"], results]
    read = [key for stage in spec["inputs"] for key in stage["outputs"].values()]
    read += [spec["code"]] if spec["code"] else []
    read += pieces
    return [root / key for key in written], [root / key for key in read]


def _pieces_of_environment(spec: MemberSpec) -> list[str]:
    """Return the store keys of the attempt's packed environment: its listing and its pieces."""
    if not (digest := spec["environment"]):
        return []
    try:
        listing = json.loads(fetch(open_store(spec["store"]), keys.code_key(digest)))
        kind, pieces = listing["kind"], [piece for piece in listing["pieces"] if piece.isalnum()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise OrderRefusedError(f"Its packed environment can't be read: {error}") from None
    if kind != "venv":
        # Unpacking one runs its own Python, which would be outside the commands' layer.
        raise OrderRefusedError(
            "A pool with `isolation` can't unpack a conda environment. Use a virtual environment, "
            "or make the conda one in `setup`."
        )
    return [keys.code_key(name) for name in (digest, *pieces)]


def _copied_for_the_team(dataset: DatasetSpec) -> DatasetSpec:
    """Return the dataset with its copy in the team's cache, which the attempt may write."""
    return dataset | {"cache": dataset["cache"] and f"datasets/{dataset['name']}"}
