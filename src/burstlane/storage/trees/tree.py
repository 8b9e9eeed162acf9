"""A folder is stored as content-addressed chunks, and a listing of how they fit together.

A large file is cut into chunks. Small files share one, which is then called a pack.
"""

import os
import shutil
import stat
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NotRequired, TypedDict, TypeVar

from burstlane.model.errors import InputError
from burstlane.storage.store import Data, StorageError, Store, check_key
from burstlane.storage.trees.uploads import Uploads, digest_in, digest_of

CHUNK_BYTES = 16 * 2**20
PACKED_BELOW_BYTES = 2**20
_PACK_BYTES = 8 * 2**20
_READ_AHEAD = 8
_MAX_PATH_BYTES = 4096
_NOT_NAMES = {"", ".", ".."}

Made = TypeVar("Made")


class DamagedError(StorageError):
    """What was stored is not what comes back, so trying again will not help."""


class StoredFile(TypedDict):
    """Describes one file, link or folder of a listing."""

    size: int
    mode: int
    modified_ns: int
    chunks: list[str]  # keys in the store
    link: str | None
    # If its one chunk is a pack: where it begins there, and the digest of its own bytes.
    offset: NotRequired[int]
    digest: NotRequired[str]
    folder: NotRequired[bool]


Listing = dict[str, StoredFile]


def check_name(name: str) -> str:
    """Return a file's relative path, if it stays inside its folder."""
    if "\0" in name or not _NOT_NAMES.isdisjoint(name.split("/")):
        raise InputError(f"{name[:200]!r} is not a path inside a folder.")
    return name


def checked(listing: Any) -> Listing:
    """Return a listing that comes from a store, where jobs may write too, if it is well formed."""
    keys = set()
    try:
        for name, stored in listing.items():
            link, chunks = stored["link"], stored["chunks"]
            size, offset = stored["size"], stored.get("offset", 0)
            mode, modified_ns = stored["mode"], stored["modified_ns"]
            if not (
                type(size) is type(offset) is type(mode) is type(modified_ns) is int
                and 0 <= size < 2**63
                and 0 <= offset < 2**63
                and abs(modified_ns) < 2**63
                and (link is None or (0 < len(os.fsencode(link)) < 4096 and "\0" not in link))
                and isinstance(chunks, list)
                and ("offset" not in stored or len(chunks) == 1)
                and len(os.fsencode(check_name(name))) < _MAX_PATH_BYTES
            ):
                raise InputError(name)
            keys.update(chunks)
        for key in keys:
            os.fsencode(check_key(key))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DamagedError(f"A list of stored files is malformed ({error!r:.200}).") from None
    return dict(listing)


def chunks_of(listing: Listing) -> set[str]:
    return {key for stored in listing.values() for key in stored["chunks"]}


def scan(
    folder: Path | str, *, folders_too: bool = False, without: Collection[str] = ()
) -> dict[str, os.stat_result]:
    """Return the files and links at any depth, by relative path, less what vanishes meanwhile."""
    found: dict[str, os.stat_result] = {}
    pending = [""]
    while pending:
        below = pending.pop()
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(f"{folder}/{below}") as entries,
        ):
            for entry in entries:
                if without and below + entry.name in without:
                    continue
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                kind = stat.S_IFMT(status.st_mode)
                if kind == stat.S_IFDIR:
                    pending.append(f"{below}{entry.name}/")
                if kind in (stat.S_IFREG, stat.S_IFLNK) or (folders_too and kind == stat.S_IFDIR):
                    found[below + entry.name] = status
    return found


def entry_for(status: os.stat_result, link: str | None = None) -> StoredFile:
    """Return the entry of a folder or a link, or of a file whose content is still to be added."""
    mode, modified_ns = status.st_mode & 0o777, status.st_mtime_ns
    stored = StoredFile(size=0, mode=mode, modified_ns=modified_ns, chunks=[], link=link)
    if link is None and stat.S_ISDIR(status.st_mode):
        stored["folder"] = True
    return stored


class TreeWriter:
    """Reads files into chunks and packs. `listing` has each file whose chunks are all queued."""

    def __init__(self, uploads: Uploads) -> None:
        self.listing: Listing = {}
        self._uploads = uploads
        self._pack = bytearray()
        self._packed: Listing = {}

    def add(self, name: str, path: Path | str, status: os.stat_result) -> os.stat_result:
        """Add what `status` describes, up to its size, and return the status after the reading."""
        if not stat.S_ISREG(status.st_mode):
            # Path.readlink would tidy the target, as by dropping a last slash.
            link = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None  # noqa: PTH115
            self.listing[name] = entry_for(status, link)
            return status
        # Not blocking, in case a named pipe has taken the file's place.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if 0 < status.st_size < PACKED_BELOW_BYTES:
                self._add_to_pack(name, entry_for(status), os.read(descriptor, status.st_size))
            else:
                stored = entry_for(status)
                while data := os.read(
                    descriptor, min(CHUNK_BYTES, status.st_size - stored["size"])
                ):
                    stored["chunks"].append(self._uploads.add(data))
                    stored["size"] += len(data)
                self.listing[name] = stored
            return os.fstat(descriptor)
        finally:
            os.close(descriptor)

    def flush(self) -> None:
        """Queue the pack that is being filled."""
        if self._packed:
            key = self._uploads.add(self._pack)
            for stored in self._packed.values():
                stored["chunks"] = [key]
            self.listing |= self._packed
            self._pack, self._packed = bytearray(), {}

    def _add_to_pack(self, name: str, stored: StoredFile, data: bytes) -> None:
        stored["offset"], stored["size"] = len(self._pack), len(data)
        stored["digest"] = digest_of(data)
        self._pack += data
        self._packed[name] = stored
        if len(self._pack) >= _PACK_BYTES:
            self.flush()


def store_files(
    store: Store, prefix: str, files: Mapping[str, Path], present: Collection[str] = ()
) -> Listing:
    """Store files and links by name. `present` has the keys of chunks that need not be sent."""
    uploads = Uploads(store, f"{prefix}/", {digest_in(key): key for key in present})
    writer = TreeWriter(uploads)
    try:
        for name, path in files.items():
            writer.add(name, path, path.lstat())
        writer.flush()
        uploads.wait()
    finally:
        uploads.abandon()
    return writer.listing


def store_file(store: Store, prefix: str, path: Path) -> StoredFile:
    return store_files(store, prefix, {"": path})[""]


def read_chunk(store: Store, key: str) -> bytes:
    data = store.get(key)
    if digest_in(key) != digest_of(data):
        raise DamagedError(f"{key} in {store.url} is damaged.")
    return data


def in_stored_order(listing: Listing) -> list[tuple[str, StoredFile]]:
    """Return the entries so that the files of each pack follow one another."""
    return sorted(listing.items(), key=lambda item: item[1]["chunks"][:1])


def read_files(
    store: Store, files: Sequence[StoredFile], ahead: int = _READ_AHEAD
) -> Iterator[Iterator[bytes]]:
    """Yield each file's content in turn, fetching `ahead` chunks at once. Read each to its end."""
    wanted = [key for key, _ in groupby(key for stored in files for key in stored["chunks"])]
    fetched = zip(wanted, _fetched(store, wanted, ahead), strict=True)
    current = ("", b"")

    def content(stored: StoredFile) -> Iterator[bytes]:
        """Yield one file's bytes, and check that they add up to its size."""
        nonlocal current
        size = 0
        for key in stored["chunks"]:
            current = current if current[0] == key else next(fetched)
            data = current[1]
            if "offset" in stored:
                data = data[stored["offset"] : stored["offset"] + stored["size"]]
            size += len(data)
            if size <= stored["size"]:
                yield data
        if size != stored["size"]:
            raise DamagedError(f"A file in {store.url} is not of the size that is listed.")

    return map(content, files)


def read_file(store: Store, stored: StoredFile) -> Iterator[bytes]:
    return next(read_files(store, [stored], ahead=1))


def _fetched(store: Store, keys: Sequence[str], ahead: int) -> Iterator[bytes]:
    """Yield the chunks in order, each verified, with `ahead` of them under way at once."""

    def start(key: str) -> Future[bytes]:
        def fetch() -> None:
            try:
                future.set_result(read_chunk(store, key))
            except Exception as error:
                future.set_exception(error)

        future: Future[bytes] = Future()
        # Not a pool's thread, which would keep the process alive while a store is away.
        threading.Thread(target=fetch, daemon=True).start()
        return future

    if announce := getattr(store, "expect_reads", None):
        announce(keys)  # A store that signs its requests does that in batches.
    later, under_way = iter(keys), deque[Future[bytes]]()
    for _ in keys:
        under_way.extend(map(start, islice(later, ahead - len(under_way))))
        yield under_way.popleft().result()


def restore(store: Store, listing: Listing, folder: Path) -> None:
    entries = in_stored_order(listing)
    write_tree(folder, entries, read_files(store, [stored for _, stored in entries]))


def write_tree(
    folder: Path, entries: Sequence[tuple[str, StoredFile]], contents: Iterable[Iterable[Data]]
) -> None:
    """Write each entry with its content, in place of whatever has its name in `folder`."""
    checked_parents = set()
    for (name, stored), content in zip(entries, contents, strict=True):
        if (parent := check_name(name).rpartition("/")[0]) not in checked_parents:
            path_inside(folder, name)
            checked_parents.add(parent)
        path = f"{folder}/{name}"
        if stored.get("folder"):
            if not Path(path).is_dir():
                _replacing(path, os.mkdir)
        elif stored["link"] is None:
            _write_new(path, content, stored)
    # Links come after the files, so that no file is written through one.
    for name, stored in entries:
        if (link := stored["link"]) is not None:
            _replacing(str(path_inside(folder, name)), partial(os.symlink, link))
    for name, stored in entries:
        if stored.get("folder") and not (made := path_inside(folder, name)).is_symlink():
            made.chmod(stored["mode"] & 0o777 | 0o700)
            os.utime(made, ns=(stored["modified_ns"], stored["modified_ns"]))


def _write_new(path: str, content: Iterable[Data], stored: StoredFile) -> None:
    descriptor = _replacing(path, _create)
    try:
        for data in content:
            while data:
                data = data[os.write(descriptor, data) :]
        os.fchmod(descriptor, stored["mode"] & 0o777 | 0o600)
        # Scripts often pick their newest checkpoint by its time.
        os.utime(descriptor, ns=(stored["modified_ns"], stored["modified_ns"]))
    finally:
        os.close(descriptor)


def _create(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def _replacing(path: str, make: Callable[[str], Made]) -> Made:
    try:
        return make(path)
    except FileExistsError:
        remove(Path(path))
        return make(path)


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, read-only parts included, if it is there."""
    if path.is_symlink() or not path.is_dir():
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        return
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        make_readable(path)
        shutil.rmtree(path, ignore_errors=True)


def make_readable(folder: Path) -> None:
    """Give the owner back its rights to a folder and to the folders below it."""
    with suppress(OSError):
        folder.chmod(folder.stat().st_mode | 0o700)
    for parent, children, _ in os.walk(folder):
        for child in (Path(parent, name) for name in children):
            with suppress(OSError):
                if not child.is_symlink():
                    child.chmod(child.stat().st_mode | 0o700)


def write_file(path: Path, parts: Iterable[bytes], mode: int) -> None:
    with path.open("wb") as file:
        file.writelines(parts)
    path.chmod(mode & 0o777 | 0o600)


def path_inside(folder: Path, name: str) -> Path:
    """Return a name's path, after making the folders above it. Refuse one that leads out."""
    path = folder / check_name(name)
    if not path.parent.resolve().is_relative_to(folder.resolve()):
        raise DamagedError(f"{name!r} leads out of its folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
