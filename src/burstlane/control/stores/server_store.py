"""This module opens the server's store, and says who may write where if a cluster shares it."""

import os
import pwd
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.locations import open_store
from burstlane.storage.store import Data, MissingObjectError, Store, check_key

_CODE = "code/"


class SharedFolder(FolderStore):
    """Jobs own folders in this store. The server may be root, so it follows no links."""

    def put(self, key: str, data: Data) -> None:
        super().put(key, data)
        if key.startswith(_CODE):  # Every user may read a digest that they know, and list none.
            self._let_through(self.root / _CODE)
            (self.root / key).chmod(0o644)

    def create(self, key: str, data: Data) -> bool:
        if created := super().create(key, data):
            with suppress(MissingObjectError), self._opened(key) as file:
                if os.fstat(file.fileno()).st_nlink == 1:
                    os.fchmod(file.fileno(), 0o644)
        return created

    def copy(self, source_key: str, target_key: str) -> None:
        """Write it anew, since a hard link would keep the first job's owner and permissions."""
        self.put(target_key, self.get(source_key))

    def get(self, key: str) -> bytes:
        with self._opened(key) as file:
            return file.read()

    def read_into(self, key: str, offset: int, targets: Sequence[memoryview]) -> None:
        with self._opened(key) as file:
            file.seek(offset)
            for target in targets:
                if (data := file.read(len(target))) and len(data) == len(target):
                    target[:] = data
                elif target:
                    raise MissingObjectError(f"{self.root / key} is cut short.")

    def hand_over(self, keys: Iterable[str], owner: str | None, others: Sequence[int]) -> None:
        """Make folders for the Unix user `owner` and for the pods' uids, closed to all else."""
        uids = {os.getuid(), *others}
        uid = -1
        with suppress(KeyError):  # The engine refuses a user who does not exist.
            uid = pwd.getpwnam(owner or "").pw_uid
            uids.add(uid)
        for key in keys:
            folder = self.root / check_key(key)
            with self._explained("make", key):
                self._let_through(folder.parent)
                folder.mkdir(0o700, exist_ok=True)
                folder.chmod(0o2770 if others else 0o700)
                _let_in(folder, uids, group=bool(others))
                if os.getuid() == 0:
                    os.chown(folder, uid, -1)

    def hand_over_contents(self, key: str) -> None:
        """Give all that the server has written in a folder to those who may use that folder."""
        top = self.root / key
        with self._explained("hand over", key):
            status = top.stat()
            for path in top.rglob("*"):
                path.chmod(status.st_mode & (0o2770 if path.is_dir() else 0o660))
                if os.getuid() == 0:
                    os.chown(path, status.st_uid, -1)

    def _let_through(self, folder: Path) -> None:
        """Let anybody pass through the folder and the store itself, whatever the server's umask."""
        folder.mkdir(parents=True, exist_ok=True)
        for path in (self.root, folder):
            if (mode := path.stat().st_mode & 0o7777) & 0o011 != 0o011:
                with suppress(PermissionError):  # Then it is the operator's, and so is its mode.
                    path.chmod(mode | 0o011)

    @contextmanager
    def _opened(self, key: str) -> Iterator[IO[bytes]]:
        """Open a key for reading, one folder at a time, without following any link."""
        with self._reading(key):
            descriptor = os.open(self.root, os.O_RDONLY)
            for part in key.split("/"):
                try:
                    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                    inner = os.open(part, flags, dir_fd=descriptor)
                finally:
                    os.close(descriptor)
                descriptor = inner
            try:
                with os.fdopen(descriptor, "rb", closefd=False) as file:
                    yield file
            finally:
                os.close(descriptor)


def store_url(config: Config, home: AppFolder) -> str:
    return (config.server and config.server.store) or str(home.store)


def store_of(config: Config, home: AppFolder) -> Store:
    store = open_store(store_url(config, home))
    shared = any(pool.shared for pool in config.pools.values())
    return SharedFolder(store.root) if shared and isinstance(store, FolderStore) else store


def _let_in(folder: Path, uids: Iterable[int], *, group: bool) -> None:
    """Give these users the folder by a POSIX ACL, if its disk has them.

    All below inherits the ACL, whatever its writer's umask.
    """
    nobody = 2**32 - 1
    # The tags are those of <linux/posix_acl.h>: owner, named users, group, mask, others.
    entries = [(1, 7, nobody), *((2, 7, uid) for uid in sorted(uids))]
    entries += [(4, 7 * group, nobody), (16, 7, nobody), (32, 0, nobody)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    with suppress(OSError, AttributeError):
        for which in ("access", "default"):
            os.setxattr(folder, f"system.posix_acl_{which}", acl)
