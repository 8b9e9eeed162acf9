"""Scratch space and caches go on the machine's local NVMe disks, where it has some."""

import json
import os
import pwd
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from burstlane.bridge.system import install, run
from burstlane.direct import layout
from burstlane.model.errors import BurstlaneError

_MOUNT = Path("/mnt/burstlane")
# AWS's Deep Learning images join and mount the disks by themselves, with this unit.
_IMAGE_MOUNT, _IMAGE_UNIT = Path("/opt/dlami/nvme"), "dlami-nvme.service"
# The three clouds show their network disks as NVMe too.
_NETWORK_DISK = re.compile(r"Elastic Block Store|nvme_card-pd|MSFT NVMe Accelerator")
_SLOW_S = 300


def use_local_disks(user: pwd.struct_passwd, say: Callable[[str], None]) -> None:
    """Move scratch and the user's home to local disks. If that fails, the boot disk serves."""
    try:
        if fast := _mount_local_disks():
            _move_onto(fast / "burstlane-scratch", layout.SCRATCH, 0, 0, 0o1777)
            _move_onto(fast / "burstlane-home", Path(user.pw_dir), user.pw_uid, user.pw_gid, 0o700)
            say(f"Scratch and caches are on local NVMe, at {fast}.")
    except (BurstlaneError, OSError) as error:
        say(f"Scratch stays on the boot disk: {error}")


def blank_local_disks(devices: list[dict[str, Any]]) -> dict[str, int]:
    """Return the sizes, by path, of the local NVMe disks in lsblk's listing that hold nothing."""
    return {
        device["path"]: int(device["size"])
        for device in devices
        if device["type"] == "disk" and device["name"].startswith("nvme")
        if not _NETWORK_DISK.search(device["model"] or "")
        if not any(map(device.get, ("children", "fstype", "pttype", "mountpoint")))
    }


def _mount_local_disks() -> Path | None:
    """Join, format and mount the blank local disks. Return where, or None if they won't do."""
    # Work is placed by the size of the boot disk, so a smaller disk would not hold all that fits.
    needed = shutil.disk_usage(layout.SCRATCH).free
    if _IMAGE_MOUNT.parent.is_dir():
        with suppress(BurstlaneError):
            run("systemctl", "start", _IMAGE_UNIT, timeout_s=_SLOW_S)
        if _IMAGE_MOUNT.is_mount():
            return _IMAGE_MOUNT if shutil.disk_usage(_IMAGE_MOUNT).total >= needed else None
    if not any(Path("/sys/block").glob("nvme*")):
        return None
    listing = run("lsblk", "-Jb", "-o", "NAME,PATH,TYPE,SIZE,MODEL,FSTYPE,PTTYPE,MOUNTPOINT")
    disks = blank_local_disks(json.loads(listing)["blockdevices"])
    if not disks or sum(disks.values()) < needed:
        return None
    device, *others = disks
    if others:
        install("mdadm")
        device = "/dev/md/burstlane"
        run("mdadm", "--create", device, "--run", "--level=0", f"-n{len(disks)}", *disks)
    # The disks are blank, so formatting need not wait to clear anything.
    options = ("-qF", "-m0", "-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1")
    run("mkfs.ext4", *options, device, timeout_s=_SLOW_S)
    _MOUNT.mkdir(parents=True, exist_ok=True)
    run("mount", "-o", "nosuid,nodev", device, str(_MOUNT))
    return _MOUNT


def _move_onto(folder: Path, place: Path, uid: int, gid: int, mode: int) -> None:
    folder.mkdir(exist_ok=True)
    os.chown(folder, uid, gid)
    folder.chmod(mode)
    run("mount", "--bind", str(folder), str(place))
