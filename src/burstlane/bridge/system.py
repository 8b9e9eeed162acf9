"""This module runs the system's own tools, as root."""

import os
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from burstlane.model.errors import BurstlaneError

_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/local/sbin:/usr/sbin:/sbin"
# Each program's package, for apt and for dnf.
_PACKAGES = {
    "apparmor_parser": ("apparmor", "apparmor-parser"),
    "docker": ("docker.io", "docker"),
    "ip": ("iproute2", "iproute"),
    "mdadm": ("mdadm", "mdadm"),
    "mount.nfs4": ("nfs-common", "nfs-utils"),
    "nft": ("nftables", "nftables"),
    "nvidia-container-runtime-hook": ("nvidia-container-toolkit", "nvidia-container-toolkit"),
    "wg": ("wireguard-tools", "wireguard-tools"),
    "wireguard-go": ("wireguard-go", "wireguard-go"),
}
_INSTALL_S = 600
# apt takes no turns at its lists.
_installing = threading.Lock()


def has(program: str) -> bool:
    return shutil.which(program, path=_PATH) is not None


def run(*words: str, text: str = "", timeout_s: float = 60) -> str:
    """Run a program, and return its output.

    `text` goes to its input, which is the place for keys.
    """
    if not has(words[0]):
        package = _PACKAGES.get(words[0], words)[0]
        raise BurstlaneError(f"There is no `{words[0]}` on this machine. Install {package}.")
    # After an installation, Ubuntu would restart services beside the work that is running.
    env = os.environ | {"PATH": _PATH, "DEBIAN_FRONTEND": "noninteractive"}
    env["NEEDRESTART_SUSPEND"] = "1"
    try:
        done = subprocess.run(
            words, input=text, capture_output=True, errors="replace", env=env, timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        raise BurstlaneError(f"`{words[0]}` did not finish in {timeout_s:g} s.") from None
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())[-400:]
        raise BurstlaneError(f"`{' '.join(words[:3])}` failed: {said}")
    return done.stdout.strip()


@contextmanager
def power_button_ignored() -> Iterator[None]:
    """Make systemd ignore the power button inside the block. `poweroff` still works.

    The lock goes with this process, however that ends.
    """
    if not has("systemd-inhibit"):
        yield
        return
    words = ["systemd-inhibit", "--what=handle-power-key", "--mode=block", "--who=burstlane"]
    words += ["--why=Work has to save before this machine ends", "cat"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, env=os.environ | {"PATH": _PATH}):
        yield


def stop_automatic_updates() -> None:
    """Keep Ubuntu from upgrading its packages, which it begins within an hour of its first boot.

    New NVIDIA libraries don't work with the driver that is loaded, and a new Docker ends every
    container. An upgrade that is under way is left to finish.
    """
    with suppress(BurstlaneError):  # Other systems have no such timers.
        run("systemctl", "stop", "apt-daily-upgrade.timer", "apt-daily.timer")


def install(*programs: str) -> None:
    """Install the programs that a node's image lacks, from its own package sources."""
    lacking = [program for program in programs if not has(program)]
    for tries_left in (2, 1, 0) if lacking else ():
        try:
            with _installing:
                _install(lacking)
            return
        except BurstlaneError as error:
            if not tries_left:
                raise BurstlaneError(
                    f"The image lacks {', '.join(lacking)}, and installing failed: {error} "
                    "Use an image that has them, or let nodes reach their package mirror."
                ) from None
            time.sleep(3)  # At first boot the image's own updates often hold apt's lists.


def _install(programs: list[str]) -> None:
    if not has("apt-get"):
        run(
            "dnf",
            "-qy",
            "install",
            *(_PACKAGES[program][1] for program in programs),
            timeout_s=_INSTALL_S,
        )
        return
    apt = ("apt-get", "-qqy", "-o", "DPkg::Lock::Timeout=300", "--no-install-recommends")
    run(*apt, "update", timeout_s=_INSTALL_S)
    run(*apt, "install", *(_PACKAGES[program][0] for program in programs), timeout_s=_INSTALL_S)
