"""Child processes that outlive their parent, and the file locks that show them to be alive."""

import fcntl
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

# A function that starts a process in a folder. It is also given the descriptor of the lock that
# the process has to keep open, and that of the file for its errors.
Launch = Callable[[Path, int, int], None]

_children: list[subprocess.Popen[bytes]] = []


def start_detached(
    words: Sequence[str],
    folder: Path,
    lock: int,
    errors: int,
    *,
    env: Mapping[str, str] | None = None,
    stdin: int = subprocess.DEVNULL,
) -> None:
    """Start a command in a session of its own, so that it outlives this process."""
    child = subprocess.Popen(
        words,
        stdin=stdin,
        stdout=errors,
        stderr=errors,
        cwd=folder,
        env=env,
        pass_fds=[lock],
        start_new_session=True,
    )
    _children.append(child)


def python_module(module: Sequence[str], env: Mapping[str, str] | None = None) -> Launch:
    """Return a function that starts `python -m module... folder`, detached."""

    def launch(folder: Path, lock: int, errors: int) -> None:
        words = [sys.executable, "-P", "-m", *module, str(folder)]
        start_detached(words, folder, lock, errors, env=env)

    return launch


def reap_children() -> None:
    """Collect the detached children that have exited, so that none stays a zombie."""
    for child in list(_children):
        if child.poll() is not None:
            with suppress(ValueError):
                _children.remove(child)


def try_lock(descriptor: int) -> bool:
    """Take the exclusive lock on an open file if it is free, and return whether it was."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(path: Path) -> bool:
    """Return whether some process holds the exclusive lock on the file."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False
