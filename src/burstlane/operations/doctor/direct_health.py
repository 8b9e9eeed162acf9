"""This module checks whether the server could reach direct nodes. It changes and rents nothing."""

import shlex
import shutil
from collections.abc import Iterator

from burstlane.direct.admission import public_address
from burstlane.direct.ssh import NO_CLIENT, has_client
from burstlane.model.api.doctor import CheckView, finding
from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool
from burstlane.model.errors import BurstlaneError


def check_direct_pools(config: Config) -> Iterator[CheckView]:
    """Check each direct pool's SSH client, the server's public address, and its bucket."""
    for name, pool in config.pools_of(CloudPool).items():
        if not pool.direct:
            continue
        yield _ssh(name, pool)
        if pool.ssh_via == "public" and not pool.ssh.proxy_command:
            yield _address(name, pool)
        if not pool.store:
            detail = "It has no bucket, so its nodes can store nothing while the server is away."
            fix = f"Run `burstlane connect {pool.cloud} --region {pool.region} --pool {name}`."
            yield finding("store-access", name, "warning", detail, fix)


def _ssh(name: str, pool: CloudPool) -> CheckView:
    """Check that `ssh`, and the program of any proxy command, are installed."""
    if not has_client():
        cause, _, fix = NO_CLIENT.rpartition(". ")
        return finding("ssh", name, "failure", f"{cause}.", fix)
    if not pool.ssh.proxy_command:
        return finding(
            "ssh", name, "ok", f"`ssh` is installed, and uses the {pool.ssh_via} address."
        )
    try:
        words = shlex.split(pool.ssh.proxy_command)
    except ValueError as error:
        return finding("ssh", name, "failure", f"{error}.", "Correct `ssh.proxy_command`.")
    if words and shutil.which(words[0]):
        return finding("ssh", name, "ok", "`ssh` and the proxy command are installed.")
    detail = f"The proxy command's program, {' '.join(words[:1])}, is not on the server's PATH."
    return finding("ssh", name, "failure", detail, "Install it, or correct `ssh.proxy_command`.")


def _address(name: str, pool: CloudPool) -> CheckView:
    try:
        address = public_address(pool)
    except BurstlaneError as error:
        cause, _, fix = str(error).rpartition(". ")
        return finding(
            "address", name, "warning" if pool.ssh.sources else "failure", f"{cause}.", fix
        )
    return finding("address", name, "ok", f"Port 22 will admit the server's address, {address}.")
