"""This module packs the supervisor as one download: its own Python and libraries, for an image
that has neither.
"""

import fcntl
import gzip
import hashlib
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import burstlane
from burstlane.model.errors import BurstlaneError
from burstlane.storage.software.code import pack_files
from burstlane.supervisor.preparation.caches import built_once, digest_of
from burstlane.supervisor.preparation.spare_packages import lend
from burstlane.supervisor.toolkit import installed_program

# In burstlane's own container image it has been packed already.
_IMAGE = Path("/opt/burstlane")
_PACK = ("-P", "-m", "burstlane.engines.kubernetes.runtime")


def supervisor_archive(cache: Path) -> Path:
    """Return the archive that nodes download.

    It is made at the first call, and after an upgrade.
    """
    cache.mkdir(parents=True, exist_ok=True)
    archive = cache / f"{edition()}.tgz"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            for old in cache.glob("*.tgz"):
                old.unlink()
            _build(cache / "packing", archive)
    return archive


def uv_archive(cache: Path) -> Path:
    """Return uv, gzipped. It is as large as all the rest, so only jobs that need it fetch it."""
    program = installed_program("uv")
    folder = cache / "uv" / digest_of([str(program), program.stat().st_mtime_ns])

    def compress(folder: Path) -> None:
        with program.open("rb") as plain, gzip.open(folder / "uv.gz", "wb", 1) as compressed:
            shutil.copyfileobj(plain, compressed)

    return built_once(folder, compress) / "uv.gz"


def clients_archive(cache: Path, queue_type: str) -> Path:
    """Return the client packages for a type of queue, as a gzipped tar."""

    def build(folder: Path) -> None:
        (packages := folder / "packages").mkdir()
        lend(queue_type, packages, by_link=False)
        (folder / "clients.tgz").write_bytes(pack_files(packages, sorted(packages.rglob("*"))))
        shutil.rmtree(packages)

    return built_once(cache / "clients" / f"{queue_type}-{edition()}", build) / "clients.tgz"


def edition() -> str:
    """Return a name that changes whenever burstlane or its Python is installed anew."""
    installed_at = Path(burstlane.__file__).stat().st_mtime_ns
    about = f"{burstlane.__version__} {installed_at} {sys.version} {sys.executable}"
    return hashlib.sha256(about.encode()).hexdigest()[:16]


def _build(scratch: Path, archive: Path) -> None:
    """Pack the supervisor, or take the one in burstlane's own image, and write it as an archive."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        folder = _IMAGE / "supervisor"
        if not (Path(sys.prefix).is_relative_to(_IMAGE) and folder.is_dir()):
            folder = scratch / "supervisor"
            # In a process of its own, so that the server stays small.
            words = [sys.executable, *_PACK, str(folder), "--no-shell"]
            if (done := subprocess.run(words, capture_output=True, text=True)).returncode:
                last = done.stderr.strip().rpartition("\n")[2]
                raise BurstlaneError(f"The server can't pack the supervisor for nodes: {last}")
        with tarfile.open(scratch / "archive", "w:gz", compresslevel=1) as packed:
            packed.add(folder, ".", filter=_for_a_node)
        (scratch / "archive").replace(archive)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _for_a_node(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name == "./uv" else owned_by_root(member)


def owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Make root a file's owner in an archive, because on the node the server's uid may be a
    user's.
    """
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    return member
