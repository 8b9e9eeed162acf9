"""This module knows which releases of slurmd a controller accepts, and which one a node will have.

The rule is SchedMD's, from https://slurm.schedmd.com/upgrades.html.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from burstlane.model.config.pools import CloudPool
from burstlane.model.config.slurm_nodes import RentedNodeSettings

# An older slurmd can't register by itself. From 23.11 there is a release each May and November.
_EARLY_RELEASES = ("22.05", "23.02", "23.11")
_FIRST_TO_ACCEPT_THREE = "24.11"
_IN_UBUNTU = {"22.04": "21.08", "24.04": "23.11"}
_SLURMD_PACKAGE = re.compile(r"slurmd[_-](\d\d\.\d\d)")


def accepted_by(controller: str) -> list[str]:
    """Return the releases of slurmd that can join a controller of this release, oldest first."""
    years = range(24, int(controller[:2]) + 1)
    releases = [*_EARLY_RELEASES, *(f"{year}.{month}" for year in years for month in ("05", "11"))]
    earlier = [release for release in releases if release < controller]
    return [*earlier[-3 if controller >= _FIRST_TO_ACCEPT_THREE else -2 :], controller]


def release_on_node(
    pool: CloudPool, gpu_model: str | None, rented: RentedNodeSettings
) -> str | None:
    """Return the release of slurmd that a machine of this pool will have, if that is known."""
    for file in package_files(rented.packages):
        if found := _SLURMD_PACKAGE.search(file.name):
            return found[1]
    return rented.release or _IN_UBUNTU.get(pool.stock_ubuntu(gpu_model) or "")


def package_files(packages: Iterable[str]) -> list[Path]:
    """Return the files that the paths among these packages match on this machine."""
    patterns = [package.lstrip("/") for package in packages if package.startswith("/")]
    return [file for pattern in patterns for file in sorted(Path("/").glob(pattern or "."))]
