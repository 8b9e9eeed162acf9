"""This module reads the server's copy of the MUNGE key, and tests it against the cluster's."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from burstlane.model.errors import InputError

_KEY_BYTES = range(32, 1025)  # These are MUNGE's own limits.
_ANSWER_WITHIN_S = 10
_INVALID_CREDENTIAL = 14


def read_key(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            key = file.read(_KEY_BYTES.stop)
    except OSError as error:
        raise InputError(
            f"The server can't read `slurm.munge_key`, {path}: {error.strerror}."
        ) from None
    if len(key) not in _KEY_BYTES:
        raise InputError(f"{path} is not a MUNGE key, which has 32 to 1,024 bytes.")
    return key


def is_in_use(key: bytes, socket: str | None) -> bool | None:
    """Return whether this machine's munged has this key, or None if that can't be found out.

    No munged shows its key, so a second one makes a credential, which the first has to accept.
    """
    munged = shutil.which("munged", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin")
    if munged is None:
        return None
    with tempfile.TemporaryDirectory(prefix="munge-") as folder:
        Path(folder, "key").touch(0o600)
        Path(folder, "key").write_bytes(key)
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        words = [munged, "--foreground", "--force", f"--socket={folder}/socket", *files]
        with subprocess.Popen(words, stderr=subprocess.DEVNULL) as daemon:
            try:
                credential = _credential(daemon, f"{folder}/socket")
                verdict = _run(["unmunge", *([f"--socket={socket}"] if socket else [])], credential)
            except (OSError, subprocess.SubprocessError):
                return None
            finally:
                daemon.kill()
    return {0: True, _INVALID_CREDENTIAL: False}.get(verdict.returncode)


def _credential(daemon: subprocess.Popen[bytes], socket: str) -> bytes:
    """Return a credential from a munged that is still starting."""
    deadline = time.monotonic() + _ANSWER_WITHIN_S
    while (made := _run(["munge", "--no-input", f"--socket={socket}"])).returncode:
        if daemon.poll() is not None or time.monotonic() > deadline:
            made.check_returncode()
        time.sleep(0.05)
    return made.stdout


def _run(words: list[str], given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(words, input=given, capture_output=True, timeout=_ANSWER_WITHIN_S)
