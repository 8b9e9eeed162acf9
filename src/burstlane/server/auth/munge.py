"""This module asks MUNGE which of a Slurm cluster's users has made a credential."""

import pwd
import re
import subprocess
from collections.abc import Collection

from burstlane.engines.slurm.lookup import JobLookup
from burstlane.model.config.config import Config
from burstlane.model.config.slurm import SlurmPool
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.roles import Caller, ForbiddenError, NotSignedInError


class NotVouchedForError(Exception):
    """MUNGE did not accept a credential, or it was made for something else."""


def munge_socket(config: Config) -> str | None:
    """Return MUNGE's socket, "" for its usual one, or None if no pool asks for proof."""
    pools = (pool.slurm for pool in config.pools_of(SlurmPool).values())
    return next((slurm.munge_socket or "" for slurm in pools if slurm.identity == "munge"), None)


def vouched_user(socket: str, credential: str, text: str, accepted: Collection[int] = (0,)) -> str:
    """Return the user who made a credential that holds `text`, given unmunge's good exit codes."""
    try:
        done = subprocess.run(
            ["unmunge", "--keys=UID", *([f"-S{socket}"] if socket else [])],
            input=credential,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=20,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BurstlaneError(f"The server can't ask MUNGE who you are: {error}") from None
    found = re.fullmatch(r"UID:[^\n]*\((\d+)\)\n\n(.*)", done.stdout, re.DOTALL)
    if done.returncode not in accepted or not found or found[2] != text:
        raise NotVouchedForError(done.stderr.strip()[-200:] or "it is not for this request")
    try:
        return pwd.getpwuid(int(found[1])).pw_name
    except KeyError:
        raise InputError(f"The server's host has no user with uid {found[1]}. Add it.") from None


def cluster_user(config: Config, credential: str, text: str, address: str) -> Caller:
    """Return the caller behind a credential, who has no role and may see only their own jobs."""
    socket = munge_socket(config)
    if socket is None:
        raise NotSignedInError("No pool here takes MUNGE's word, so this needs a token.")
    try:
        user = vouched_user(socket, credential, text)
    except NotVouchedForError as error:
        raise NotSignedInError(
            f"MUNGE did not accept your credential: {error}. Run this on a cluster's host."
        ) from None
    # A rented node has the cluster's key, so whoever is root there can pose as anybody.
    for pool in config.pools_of(SlurmPool).values():
        if address in JobLookup(pool.slurm).rented_addresses():
            raise ForbiddenError("A rented node may call only about itself and its attempts.")
    return Caller(f"unix:{user}", unix_user=user)
