"""A workload's folder is one archive. Equal folders give equal bytes, so each is sent once."""

import gzip
import hashlib
import io
import os
import tarfile
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

from burstlane.model.errors import InputError
from burstlane.model.keys import code_key
from burstlane.model.limits import MAX_CODE_BYTES, MAX_CODE_FILES
from burstlane.model.units import format_size
from burstlane.storage.software.code_selection import CodeSelection
from burstlane.storage.store import Store
from burstlane.storage.trees.tree import path_inside, write_file

_BLOCK_BYTES = 2**20


def pack(folder: Path, private: Collection[Path] = ()) -> bytes:
    return pack_files(folder.resolve(), CodeSelection(folder, private))


def pack_files(folder: Path, selected: Iterable[Path]) -> bytes:
    """Return a gzipped tar of the selected files, or refuse a folder that is over the limit."""
    files, total = [], 0
    for path in selected:
        files.append((path, path.lstat().st_size))
        total += files[-1][1]
        if total > MAX_CODE_BYTES or len(files) > MAX_CODE_FILES:
            largest, size = max(files, key=lambda file: file[1])
            raise InputError(
                f"{folder} is over the limit for code: {format_size(MAX_CODE_BYTES)} in "
                f"{MAX_CODE_FILES:,} files. The largest so far is {largest.relative_to(folder)} "
                f"({format_size(size)}). List what the job does not need in .burstlaneignore "
                "or .gitignore, and declare data as a dataset."
            )
    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as archive,
    ):
        for path, _ in files:
            _add(archive, path, str(path.relative_to(folder)))
    return packed.getvalue()


def fetch(store: Store, key: str) -> bytes:
    """Return an object after checking it against its key, since jobs may write to the store."""
    data = store.get(key)
    if key != code_key(hashlib.sha256(data).hexdigest()):
        raise InputError(f"{key} in the store has been altered. Delete it, and submit again.")
    return data


def unpack(data: bytes, folder: Path) -> None:
    """Extract an archive inside `folder`. Links come last, so no file is written through one."""
    links, total = [], 0
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:gz") as archive:
        for count, member in enumerate(archive):
            total += member.size
            if total > MAX_CODE_BYTES or count >= MAX_CODE_FILES:
                raise InputError("The code archive is over its limit. Submit with `burstlane`.")
            if member.issym():
                links.append(member)
            elif member.isdir():
                path_inside(folder, member.name).mkdir(exist_ok=True)
            elif member.isfile() and (content := archive.extractfile(member)):
                blocks = iter(partial(content.read, _BLOCK_BYTES), b"")
                write_file(path_inside(folder, member.name), blocks, member.mode)
    for member in links:
        path_inside(folder, member.name).symlink_to(member.linkname)


def _add(archive: tarfile.TarFile, path: Path, name: str) -> None:
    member = tarfile.TarInfo(name)
    if path.is_symlink():
        member.type, member.linkname = tarfile.SYMTYPE, str(path.readlink())
        archive.addfile(member)
    elif path.is_dir():
        member.type, member.mode = tarfile.DIRTYPE, 0o755
        archive.addfile(member)
    else:
        data = path.read_bytes()
        member.size, member.mode = len(data), 0o755 if os.access(path, os.X_OK) else 0o644
        archive.addfile(member, io.BytesIO(data))
