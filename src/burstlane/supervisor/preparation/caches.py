"""A node builds environments, `requirements`, inputs and `setup` once, and keeps them."""

import fcntl
import hashlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from burstlane.model.errors import BurstlaneError

# Of each kind, the node keeps this many that no attempt is using.
MAX_UNUSED = 8
# A build may be reused by one that comes later: the next shard, or a service's next replica.
_KEPT_AT_LEAST_S = 600

_in_use: set[Path] = set()


def own_folder(path: Path) -> Path:
    """Make a private folder. Refuse one that somebody else made, as anybody may in /var/tmp."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if path.lstat().st_uid != os.getuid():
        raise BurstlaneError(
            f"{path} belongs to another user. Remove it, or set the pool's `cache`."
        )
    return path


def digest_of(inputs: object) -> str:
    """Return a folder's name for a build that has these inputs."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]


def built_once(
    folder: Path, build: Callable[[Path], None], describe: Callable[[Path], str] = lambda _: ""
) -> Path:
    """Return a folder that `build` has filled, and keep it for as long as this process lives.

    It is built in place, since environments hold their own path, and a build that was cut short
    is done again. If a job has changed what `describe` says of it, another is built beside it.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    for generation in itertools.count():
        candidate = folder.with_name(f"{folder.name}-{generation}") if generation else folder
        done = candidate.with_suffix(".done")
        with candidate.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            is_new = not (done.exists() and candidate.exists())
            if is_new:
                done.unlink(missing_ok=True)
                shutil.rmtree(candidate, ignore_errors=True)
                candidate.mkdir()
                build(candidate)
                done.write_text(describe(candidate))
            elif done.read_text() != describe(candidate):
                continue
            done.touch()
            # The descriptor is left open: its lock tells other attempts that the folder is in use.
            if candidate not in _in_use:
                _in_use.add(candidate)
                fcntl.flock(os.open(done, os.O_RDWR), fcntl.LOCK_SH)
        if is_new:
            remove_unused(folder.parent)
        break
    return candidate


def remove_unused(parent: Path, until: Callable[[], bool] | None = None) -> None:
    """Remove all but the most recently used builds, sparing those that an attempt is using.

    With `until`, even recent ones go, the oldest first, for as long as it returns False.
    """
    last_used = {}
    for done in parent.glob("*.done"):
        with suppress(FileNotFoundError):
            last_used[done] = done.stat().st_mtime
    for done in sorted(last_used, key=last_used.__getitem__)[: None if until else -MAX_UNUSED]:
        if until() if until else last_used[done] > time.time() - _KEPT_AT_LEAST_S:
            return
        with suppress(OSError), done.with_suffix(".lock").open("w") as lock, done.open("r+") as use:
            for file in (lock, use):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            done.unlink()
            shutil.rmtree(done.with_suffix(""), ignore_errors=True)
