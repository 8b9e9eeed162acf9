"""A task's commands work in a workspace, which has one absolute path on every node.

The path is a real folder in /var/tmp, so that even `getcwd` gives the same answer in each attempt.
Its supervisor holds a lock on it. One that nobody holds was left by a supervisor that was killed.
"""

import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from burstlane.model.errors import BurstlaneError
from burstlane.model.keys import workspace_name
from burstlane.model.wire.nodes import MemberSpec
from burstlane.storage.trees.snapshots import CHECKPOINT, OUTPUTS, WORK
from burstlane.storage.trees.tree import remove
from burstlane.supervisor import processes
from burstlane.system.json_files import read_json, write_json

BASE = Path("/var/tmp")
_PREFIX = "burstlane-task-"
_UNNAMED, _DISCARDED = f"{_PREFIX}new-", f"{_PREFIX}gone-"
_OWNER_FILE = ".owner"
# With less than this free in /var/tmp, a disk that has more is worth a link.
_LITTLE_SPACE_BYTES = 10 * 10**9
_MAX_LOST_RACES = 10


class Owner(TypedDict):
    """Names the attempt that holds a workspace. It is stored in a file there."""

    task: str
    attempt: int
    # The folder by which its processes are found.
    member: str


@dataclass(frozen=True)
class Workspace:
    """Names the folders and files in one member's workspace."""

    root: Path

    @classmethod
    def of(cls, spec: MemberSpec, rank: int) -> "Workspace":
        """Return a rank's workspace. Each has its own path, since ranks may share a machine."""
        name = spec.get("workspace") or workspace_name(spec["store"], spec["checkpoints"])
        return cls(BASE / f"{_PREFIX}{name}-{rank}")

    @property
    def work(self) -> Path:
        """Return the working folder, into which the code is unpacked."""
        return self.root / WORK

    @property
    def outputs(self) -> Path:
        return self.root / OUTPUTS

    @property
    def checkpoint(self) -> Path:
        """Return the checkpoint folder of a workload that names none."""
        return self.root / CHECKPOINT

    @property
    def inputs(self) -> Path:
        return self.root / "inputs"

    @property
    def progress(self) -> Path:
        return self.root / "progress"

    @property
    def socket(self) -> Path:
        return self.root / "files.sock"

    def link_to(self, target: Path, name: str, last_name: str | None = None) -> str:
        """Return a path to `target` that does not depend on where the node has it.

        The link leads to the folder above where it can, since `find`, `tar` and `cp` do not follow
        a link that is a path's last part.
        """
        link = self.root / "links" / name
        link.parent.mkdir(exist_ok=True)
        if last_name == target.name:
            link.symlink_to(target.parent)
            return f"{link}/{last_name}"
        if last_name:
            link.mkdir()
            link /= last_name
        link.symlink_to(target)
        return f"{link}/" if last_name and target.is_dir() else str(link)


class WorkspaceClaim:
    """Makes an attempt's workspace, holds the lock on it, and removes it at the end."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._root = self._place = workspace.root
        self._descriptor: int | None = None
        self._links: list[Path] = []

    @property
    def places(self) -> list[Path]:
        """Return where the files really are and, if it differs, where the job sees them."""
        return [*dict.fromkeys([self._place, self._root])]

    def begin(self, owner: Owner, disk: Path, *, chosen: bool) -> None:
        """Make the workspace, empty. It lies on `disk` if that is `chosen`, or /var/tmp is full."""
        if _is_better(disk, chosen=chosen):
            self._place = disk / self._root.name
        for base in {BASE, self._place.parent}:
            threading.Thread(target=sweep, args=[base], daemon=True).start()
        unnamed = Path(tempfile.mkdtemp(prefix=_UNNAMED, dir=self._place.parent))
        self._descriptor = os.open(unnamed, os.O_RDONLY)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        write_json(unnamed / _OWNER_FILE, owner)
        try:
            self._move_in(unnamed, owner)
        finally:
            remove(unnamed)

    def is_held(self) -> bool:
        """Say whether the workspace is still this attempt's, and not a later one's."""
        return self._descriptor is not None and _is_at(self._descriptor, self._place)

    def stand_in_for(self, roots: Iterable[Path]) -> None:
        """Make other workspaces' paths lead here, where they are free."""
        for root in roots:
            if root.parent == BASE and root.name.startswith(_PREFIX):
                with suppress(OSError):
                    root.symlink_to(self._root)
                    self._links.append(root)

    def end(self) -> None:
        """Remove the workspace and its links, unless a later attempt has taken it over."""
        with suppress(OSError), _inspected(self._place) as descriptor:
            if descriptor is not None and self.is_held():
                for link in self._links:
                    if link.is_symlink() and link.readlink() in self.places:
                        link.unlink()
                remove(_rename_for_removal(self._place))

    def _move_in(self, unnamed: Path, owner: Owner) -> None:
        """Give the new folder the workspace's name, after clearing whatever has that name."""
        for _ in range(_MAX_LOST_RACES):
            for path in self.places:
                _evict(path, owner)
            with suppress(OSError):
                unnamed.rename(self._place)
                break
        else:
            raise BurstlaneError(f"{self._place} is in the way. Remove it.")
        if self._place != self._root:
            self._root.symlink_to(self._place)
            self._links.append(self._root)


def sweep(disk: Path = BASE) -> None:
    """Remove what this user's supervisors left behind when they were killed."""
    for path in disk.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if path.lstat().st_uid != os.getuid():
                continue
            if path.name.startswith(_DISCARDED) or not path.exists():
                remove(path)
                continue
            # One that has no name yet may not have its lock yet either.
            if path.name.startswith(_UNNAMED) and not (path / _OWNER_FILE).exists():
                continue
            with _inspected(path) as descriptor:
                if descriptor is not None and not _is_locked(descriptor):
                    remove(_rename_for_removal(path))


def _is_better(disk: Path, *, chosen: bool) -> bool:
    if disk.stat().st_dev == BASE.stat().st_dev:
        return False
    free, free_there = shutil.disk_usage(BASE).free, shutil.disk_usage(disk).free
    return chosen or free < min(_LITTLE_SPACE_BYTES, free_there)


def _evict(path: Path, newcomer: Owner) -> None:
    """Clear the path of a link, of remains, or of an earlier attempt that was given up for lost."""
    try:
        if path.lstat().st_uid != os.getuid():
            raise BurstlaneError(f"{path} belongs to another user. Have it removed, and run again.")
        if path.is_symlink():
            path.unlink()
    except FileNotFoundError:
        return
    with _inspected(path) as descriptor:
        if descriptor is None:
            return
        owner: Owner | None = read_json(path / _OWNER_FILE)
        if owner and _is_locked(descriptor) and owner["attempt"] >= newcomer["attempt"]:
            raise BurstlaneError(
                f"{owner['task']} runs on this machine in the same folders, {path}. Cancel one of "
                "the two, or use `resume_from`, which gives a job folders of its own."
            )
        if owner:
            # Its commands would go on writing to the same absolute paths.
            processes.kill_all(Path(owner["member"]))
        remove(_rename_for_removal(path))


@contextmanager
def _inspected(path: Path) -> Iterator[int | None]:
    """Yield a descriptor of the workspace at `path`, which nobody else moves meanwhile."""
    with ExitStack() as stack:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            turn = os.open(_OWNER_FILE, os.O_RDWR | os.O_CREAT, 0o600, dir_fd=descriptor)
            stack.callback(os.close, turn)
            fcntl.flock(turn, fcntl.LOCK_EX)
        except OSError:
            yield None
        else:
            yield descriptor if _is_at(descriptor, path) else None


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except OSError:
        return False


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _rename_for_removal(path: Path) -> Path:
    return path.rename(path.with_name(_DISCARDED + os.urandom(8).hex()))
