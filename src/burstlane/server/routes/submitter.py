"""This module finds out which Unix user submitted a workload.

Slurm runs the workload as that user, so their own word may not be enough.
"""

import pwd
import re
import subprocess
from typing import Any

from burstlane.model.config.config import Config
from burstlane.model.config.slurm import SlurmPool
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.keys import submission_digest

# unmunge's exit code for a credential that it has seen before. Each is good for one submission,
# which has an idempotency key, so that is only a retry.
_REPLAYED = 17


def munge_socket(config: Config) -> str | None:
    """Return MUNGE's socket, "" for its usual one, or None if no pool asks for proof."""
    pools = (pool.slurm for pool in config.pools_of(SlurmPool).values())
    return next((slurm.munge_socket or "" for slurm in pools if slurm.identity == "munge"), None)


def submitter(config: Config, body: dict[str, Any]) -> str | None:
    """Return the submitter's Unix user: as MUNGE proves it, or as given if no proof is needed."""
    socket = munge_socket(config)
    if socket is None:
        return body["user"] and str(body["user"])
    if body["credential"] is None:
        return None
    try:
        done = subprocess.run(
            ["unmunge", "--keys=UID", *([f"-S{socket}"] if socket else [])],
            input=body["credential"],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=20,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BurstlaneError(f"The server can't ask MUNGE who you are: {error}") from None
    found = re.fullmatch(r"UID:[^\n]*\((\d+)\)\n\n(.*)", done.stdout, re.DOTALL)
    accepted = (0, _REPLAYED) if body["idempotency_key"] else (0,)
    if done.returncode not in accepted or not found or found[2] != submission_digest(body):
        why = done.stderr.strip()[-200:] or "it is not for this submission"
        raise InputError(
            f"MUNGE did not accept your credential: {why}. Submit from one of the cluster's hosts."
        )
    try:
        return pwd.getpwuid(int(found[1])).pw_name
    except KeyError:
        raise InputError(f"The server's host has no user with uid {found[1]}. Add it.") from None
