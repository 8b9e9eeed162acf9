"""A conda or virtual environment is sent as a gzipped tar, and made to work at another path."""

import ast
import gzip
import hashlib
import json
import os
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.keys import code_key
from burstlane.model.limits import MAX_ENVIRONMENT_BYTES, MAX_ENVIRONMENT_FILES
from burstlane.model.units import format_size
from burstlane.storage.software.code import fetch
from burstlane.storage.store import Store

_PIECE_BYTES = 32 * 2**20


def kind_of(prefix: Path) -> str:
    if (prefix / "conda-meta").is_dir():
        return "conda"
    if (prefix / "pyvenv.cfg").is_file():
        return "venv"
    raise InputError(
        f"{prefix} is neither a conda environment nor a virtual one. "
        "Set `environment` to the folder that holds its `bin`."
    )


def fingerprint(prefix: Path) -> str:
    """Return a digest that changes when a file does, without reading any. Enforce the limits."""
    digest, total = hashlib.sha256(os.fsencode(f"{kind_of(prefix)} {prefix}")), 0
    for count, path in enumerate(files_in(prefix), 1):
        status = path.lstat()
        total += status.st_size
        if total > MAX_ENVIRONMENT_BYTES or count > MAX_ENVIRONMENT_FILES:
            raise InputError(
                f"{prefix} is over the limit for an environment: "
                f"{format_size(MAX_ENVIRONMENT_BYTES)} in {MAX_ENVIRONMENT_FILES:,} files. "
                "Use an `image` instead."
            )
        digest.update(os.fsencode(f"{path}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return digest.hexdigest()


def pack(prefix: Path, upload: Callable[[bytes], str]) -> str:
    """Upload an environment in pieces, and return the digest of a last piece that lists them.

    `upload` stores one piece and returns its digest.
    """
    kind = kind_of(prefix)
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "environment.tar.gz")
        (_pack_conda if kind == "conda" else _pack_venv)(prefix, archive)
        with archive.open("rb") as file:
            pieces = [upload(piece) for piece in iter(lambda: file.read(_PIECE_BYTES), b"")]
    return upload(json.dumps({"kind": kind, "prefix": str(prefix), "pieces": pieces}).encode())


def unpack(store: Store, digest: str, prefix: Path) -> None:
    listing = json.loads(fetch(store, code_key(digest)))
    with tempfile.TemporaryFile(dir=prefix.parent) as file:
        for piece in listing["pieces"]:
            file.write(fetch(store, code_key(piece)))
        file.seek(0)
        _extract(file, prefix)
    (_mend_conda if listing["kind"] == "conda" else _mend_venv)(prefix, listing["prefix"])


def activation(prefix: Path) -> dict[str, str]:
    return {"CONDA_PREFIX" if kind_of(prefix) == "conda" else "VIRTUAL_ENV": str(prefix)}


def editable_sources(prefix: Path) -> list[Path]:
    """Return the folders from which the environment's editable installs are imported."""
    found: list[Path] = []
    for file in sorted(prefix.glob("lib/*/site-packages/*.pth")):
        found += [Path(line) for line in file.read_text(errors="replace").splitlines()]
    # setuptools may instead write a module with a mapping from each package to its folder.
    for file in sorted(prefix.glob("lib/*/site-packages/__editable___*_finder.py")):
        if mapping := re.search(r"^MAPPING\b.*?= (\{.*\})$", file.read_text(), re.MULTILINE):
            found += [Path(path).parent for path in ast.literal_eval(mapping[1]).values()]
    return [path for path in dict.fromkeys(found) if path.is_absolute()]


def files_in(prefix: Path) -> Iterator[Path]:
    """Yield the files and links, but no bytecode, which changes when an environment is used."""
    for path in sorted(prefix.iterdir()):
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir() and path.name != "__pycache__":
            yield from files_in(path)


def _pack_venv(prefix: Path, target: Path) -> None:
    """Archive a virtual environment, with the links inside it made relative."""
    with (
        gzip.GzipFile(target, "wb", compresslevel=1, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as archive,
    ):
        for path in files_in(prefix):
            member = archive.gettarinfo(path, str(path.relative_to(prefix)))
            if member.issym() and not (real := path.resolve()).is_relative_to(prefix):
                # Past any link in a home folder, to the interpreter itself.
                member.linkname = str(real)
            elif member.issym():
                member.linkname = os.path.relpath(real, path.parent)
            if member.isfile():
                with path.open("rb") as content:
                    archive.addfile(member, content)
            else:
                archive.addfile(member)


def _pack_conda(prefix: Path, target: Path) -> None:
    """Archive a conda environment with conda-pack."""
    try:
        import conda_pack
    except ImportError:
        raise InputError(
            "Packing a conda environment needs an extra. In burstlane's source folder, run "
            "`pip install '.[conda]'`."
        ) from None
    try:
        conda_pack.pack(
            prefix=str(prefix), output=str(target), compress_level=1, ignore_missing_files=True
        )
    except conda_pack.CondaPackException as error:
        raise InputError(f"{prefix} can't be packed: {error}") from None


def _extract(file: IO[bytes], prefix: Path) -> None:
    """Extract an archive. This has only the job's own rights, so tar's own guard is enough."""
    with tarfile.open(fileobj=file, mode="r:gz") as archive:
        if tar_filter := getattr(tarfile, "tar_filter", None):
            archive.extraction_filter = tar_filter
        archive.extractall(prefix)


def _mend_venv(prefix: Path, was: str) -> None:
    """Rewrite the environment's old path in its scripts."""
    python = prefix / "bin/python"
    if python.is_symlink() and not python.exists():
        raise BurstlaneError(
            f"the virtual environment was made with {python.resolve()}, which this node lacks. "
            "Install that Python here, or use a conda environment, which brings its own."
        )
    for path in (prefix / "pyvenv.cfg", *prefix.glob("bin/*")):
        if path.is_file() and not path.is_symlink():
            text = path.read_bytes()
            if b"\0" not in text and os.fsencode(was) in text:
                path.write_bytes(text.replace(os.fsencode(was), os.fsencode(prefix)))


def _mend_conda(prefix: Path, was: str) -> None:
    python, script = prefix / "bin/python", prefix / "bin/conda-unpack"
    if not python.exists():
        raise BurstlaneError(f"the conda environment {was} has no Python. Install one into it.")
    done = subprocess.run([python, script], capture_output=True, text=True)
    if done.returncode:
        raise BurstlaneError(f"the conda environment does not work here: {done.stderr[-500:]}")
