"""This module reads an entry of a pool's `nfs`: an export at home that rented nodes mount."""

import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from burstlane.model.config.bridge import Target, parse_target
from burstlane.model.errors import InputError
from burstlane.model.yaml.fields import AbsolutePath, Text

_NFS_PORT = 2049
_EXPORT = re.compile(
    r"(?P<host>\w[\w.-]{0,252}):(?P<path>/[\w./+@=-]{0,1000})"
    r"(?: +(?P<options>\w[\w.,=:-]{0,500}))?",
    re.ASCII,
)
# An export over one of these would hide the system that mounts it, or burstlane's own files.
_OF_THE_SYSTEM = "/ /bin /dev /etc /lib /opt /proc /run /sbin /sys /usr /var"


class Export(NamedTuple):
    """An export is a folder on an NFS server, with the options with which it is mounted."""

    server: Target
    path: str
    options: tuple[str, ...]


def parse_export(text: str) -> Export:
    """Parse `host:/path`, which a space and mount options may follow."""
    if not (found := _EXPORT.fullmatch(text.strip())):
        raise InputError(
            f"{text[:80]!r} is not an NFS export. "
            "Write it like nfs1:/export/home, or with options like nfs1:/export/apps ro,vers=4.1."
        )
    options = tuple(filter(None, (found["options"] or "").split(",")))
    values = dict(option.partition("=")[::2] for option in options)
    if not (values.get("vers") or values.get("nfsvers") or "4").startswith("4"):
        raise InputError("only NFS 4 crosses the bridge, as it needs one port. Remove the version.")
    server = parse_target(f"{found['host']}:{values.get('port', _NFS_PORT)}")
    return Export(server, found["path"], options)


def _export(text: str) -> str:
    parse_export(text)
    return text.strip()


def _mount_point(path: str) -> str:
    if path in _OF_THE_SYSTEM.split():
        raise InputError(f"a node needs its own {path}. Mount a folder inside it.")
    return path


NfsExport = Annotated[Text, AfterValidator(_export)]
MountPoint = Annotated[AbsolutePath, AfterValidator(_mount_point)]
