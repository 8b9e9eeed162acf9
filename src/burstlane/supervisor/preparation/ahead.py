"""A node fills its caches for an attempt that can't begin yet, as while its image is pulled.

The attempt takes each thing from the cache, or waits for it there. So a failure here costs nothing:
the attempt tries again, and reports it.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from burstlane.model.wire.nodes import FetchOrders, MemberSpec
from burstlane.storage.locations import open_store
from burstlane.storage.software.code import fetch, unpack
from burstlane.storage.software.requirements import read_requirements
from burstlane.supervisor.preparation.caches import own_folder
from burstlane.supervisor.preparation.remote_inputs import fetch_input
from burstlane.supervisor.preparation.requirements import Installer
from burstlane.supervisor.preparation.steps import provide_environment
from burstlane.supervisor.toolkit import Toolkit

_INDEX_VARIABLES = frozenset({"PIP_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX"})


def fetch_ahead(orders: FetchOrders, spec: MemberSpec | None) -> None:
    """Fetch the inputs and, if the member's orders have come, its environment and packages."""
    cache = own_folder(Path(orders["cache"]))
    steps: list[Callable[[], object]] = [partial(_fetch_inputs, orders, cache)]
    if spec and (digest := spec["environment"]):
        steps.append(partial(provide_environment, open_store(spec["store"]), digest, cache))
    if spec and spec.get("requirements"):
        steps.append(partial(_download_packages, spec, cache))
    with ThreadPoolExecutor(len(steps)) as threads:
        for done in [threads.submit(step) for step in steps]:
            done.result()


def _fetch_inputs(orders: FetchOrders, cache: Path) -> None:
    for wanted in orders["inputs"]:
        fetch_input(wanted, orders["team"], orders["keys"], cache)


def _download_packages(spec: MemberSpec, cache: Path) -> None:
    """Have uv cache the wheels that `requirements` names, if the workload names its index."""
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        (work := Path(scratch, "work")).mkdir()
        if spec["code"]:
            unpack(fetch(open_store(spec["store"]), spec["code"]), work)
        # The rest of the workload's variables are for its image, and may not suit this machine.
        wanted = read_requirements(spec["requirements"], work)
        written = " ".join([*wanted.lines, *wanted.texts.values()])
        env = dict(os.environ) | {
            name: value
            for name, value in spec["env"].items()
            if name.startswith(("PIP_", "UV_")) or "_proxy" in name.lower() or name in written
        }

        def run(script: str, variables: dict[str, str]) -> int:
            return subprocess.run(["sh", "-c", script], cwd=work, env=env | variables).returncode

        # The image may set a private index. Its packages' names must not be asked of another.
        if "--index-url" not in wanted.options and _INDEX_VARIABLES.isdisjoint(spec["env"]):
            return
        installer = Installer(wanted, False, Path(scratch), Toolkit(cache, spec), env, run)
        installer.download(cache, spec.get("python"))


if __name__ == "__main__":
    given = json.load(sys.stdin)
    os.environ.update(given["variables"])
    fetch_ahead(given["orders"], given["spec"])
