"""The server and the gateways reach a direct node with OpenSSH's client."""

import atexit
import os
import shutil
import tempfile
import threading
from functools import cache
from pathlib import Path

from burstlane.model.wire.gateway import Destination

# What the command on the node prints first. It tells us that the connection is up.
GREETING = b"burstlane link\n"
NO_CLIENT = "Direct nodes are reached with `ssh`, and there is none here. Install OpenSSH's client."

_HOST_ALIAS = "node"
_OPTIONS = {
    "BatchMode": "yes",
    "IdentitiesOnly": "yes",
    "IdentityAgent": "none",
    "StrictHostKeyChecking": "yes",
    "HostKeyAlias": _HOST_ALIAS,
    "HostKeyAlgorithms": "ssh-ed25519",
    "GlobalKnownHostsFile": os.devnull,
    "UpdateHostKeys": "no",
    "ConnectTimeout": "15",
    "ServerAliveInterval": "5",
    "ServerAliveCountMax": "4",
    "ExitOnForwardFailure": "yes",
    "StreamLocalBindUnlink": "yes",
    "LogLevel": "ERROR",
}
_folder_lock = threading.Lock()


def has_client() -> bool:
    return shutil.which("ssh") is not None


def private_folder() -> Path:
    """Return this process's own folder for keys and sockets, which is made at the first call.

    It is not in burstlane's home, because a socket's path may have only about 100 bytes.
    """
    with _folder_lock:  # Two threads that call first at once must get the same folder.
        return _make_private_folder()


@cache
def _make_private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="burstlane-ssh-", dir="/tmp")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def ssh_command(folder: Path, destination: Destination, *arguments: str) -> list[str]:
    """Return the command that connects, after writing the keys that it needs into `folder`.

    The user's own SSH config and agent are left out, so nothing of theirs reaches a rented machine.
    """
    folder.mkdir(mode=0o700, exist_ok=True)
    key_file, known_hosts = folder / "key", folder / "known_hosts"
    key_file.touch(0o600)
    key_file.write_text(destination["key"])
    known_hosts.write_text("".join(f"{_HOST_ALIAS} {key}\n" for key in destination["host_keys"]))
    options = _OPTIONS | {"UserKnownHostsFile": str(known_hosts)}
    if proxy_command := destination["proxy_command"]:
        options["ProxyCommand"] = proxy_command
    words = ["ssh", "-F", "none", "-T", "-i", str(key_file), "-l", destination["user"]]
    words += [f"-o{name}={value}" for name, value in options.items()]
    return [*words, *arguments, "--", destination["address"]]
