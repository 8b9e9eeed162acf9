"""This module proves to the server which Unix user submits, as Slurm's own commands do."""

import subprocess
from typing import Any

from burstlane.model.keys import submission_digest


def credential(socket: str, body: dict[str, Any]) -> str | None:
    """Return MUNGE's credential for this submission, or None on a machine outside the cluster."""
    return munge(socket, submission_digest(body))


def munge(socket: str, text: str) -> str | None:
    """Return a credential that holds this text, or None if MUNGE does not answer here."""
    words = ["munge", f"--string={text}", *([f"-S{socket}"] if socket else [])]
    try:
        done = subprocess.run(words, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
