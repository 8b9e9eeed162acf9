"""This module packs the supervisor for a node that can't run the server's own Python, as when
home is a Mac.

The kit holds burstlane's source and the wheels that suit the node. From those the node packs the
same supervisor that it would otherwise have downloaded, around its image's Python.
"""

import platform
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import burstlane
from burstlane.bridge.archive import edition, owned_by_root
from burstlane.engines.kubernetes.runtime import PACKAGES
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.supervisor.preparation.caches import built_once
from burstlane.supervisor.toolkit import installed_program

_LEAST_PYTHON = (3, 11)
_DOWNLOAD_WITHIN_S = 240


def runs_our_python(machine: str) -> bool:
    """Return whether a Linux machine of this architecture can run the server's own Python."""
    is_glibc = platform.system() == "Linux" and platform.libc_ver()[0] == "glibc"
    return is_glibc and platform.machine() == machine


def kit_archive(cache: Path, machine: str, python: str) -> Path:
    """Return a gzipped tar of the folder `kit`, for a node whose `python3` has this version."""
    if not python or tuple(map(int, python.split("."))) < _LEAST_PYTHON:
        raise InputError(
            f"The server's own Python can't run on Linux for {machine}, so the node's image needs "
            f"python3 3.11 or newer, and has {python or 'none'}. Use one based on Ubuntu 24.04."
        )

    def build(folder: Path) -> None:
        kit = folder / "kit"
        _download_wheels(kit, machine, python)
        source = Path(burstlane.__file__).parent
        shutil.copytree(source, kit / "burstlane", ignore=shutil.ignore_patterns("__pycache__"))
        with tarfile.open(folder / "kit.tgz", "w:gz", compresslevel=1) as packed:
            packed.add(kit, "kit", filter=owned_by_root)
        shutil.rmtree(kit)

    return built_once(cache / "kits" / f"{edition()}-{machine}-{python}", build) / "kit.tgz"


def _download_wheels(folder: Path, machine: str, python: str) -> None:
    """Install the supervisor's packages into `folder`, for the node's architecture and Python."""
    try:
        pinned = [f"{name}=={version(name)}" for name in (*PACKAGES, "uv")]
    except PackageNotFoundError as error:
        raise BurstlaneError(f"{error.name} is not installed. Install the cloud's extra.") from None
    words = [str(installed_program("uv")), "pip", "install", "--quiet", "--no-deps"]
    words += ["--only-binary=:all:", f"--target={folder}", f"--python-version={python}"]
    words += [f"--python-platform={machine}-manylinux_2_28", f"--python={sys.executable}", *pinned]
    try:
        subprocess.run(
            words, check=True, capture_output=True, errors="replace", timeout=_DOWNLOAD_WITHIN_S
        )
    except subprocess.SubprocessError as error:
        said = " ".join(str(getattr(error, "stderr", None) or error).split())[-300:]
        raise BurstlaneError(f"The server can't download the node's packages: {said}") from None
