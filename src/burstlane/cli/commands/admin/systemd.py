"""This module writes the systemd units that run this installation's server and its bridge."""

import getpass
import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from burstlane.cli.commands.admin.server import server_arguments
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError

# With these, the server finds the same cluster and the same programs as this shell does.
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER", "KUBECONFIG")

_SERVER = """\
[Unit]
Description=burstlane server
Wants=network-online.target
After=network-online.target remote-fs.target munge.service

[Service]
User={user}
WorkingDirectory={folder}
Environment={environment}
# Put the clouds' credentials here, unless the user has them in its own files.
EnvironmentFile=-/etc/burstlane/server.env
ExecStart={start}
ExecReload={reload}
Restart=always
RestartSec=5
# Work on this machine goes on while the server restarts.
KillMode=process
LimitNOFILE=65536

[Install]
WantedBy=multi-user.target
"""

_BRIDGE = """\
[Unit]
Description=burstlane bridge
Wants=network-online.target
After=network-online.target burstlane.service

[Service]
Environment={environment}
# Away from the server, put BURSTLANE_URL, BURSTLANE_TOKEN and BURSTLANE_CA_FILE here.
EnvironmentFile=-/etc/burstlane/bridge.env
ExecStart={start}
Restart=always
RestartSec=5
# wireguard-go keeps the nodes' tunnels up while the bridge restarts.
KillMode=process

[Install]
WantedBy=multi-user.target
"""


def systemd_units(
    config: Config, file: Path | None, home: Path, flags: Sequence[str]
) -> dict[str, str]:
    """Return each unit's text by its name. The server runs as this user, with these flags."""
    if file is None:
        raise InputError("There is no config for the server to run with. Name one with -c.")
    parser = ArgumentParser(prog="burstlane server", add_help=False)
    server_arguments(parser)
    parser.parse_args(flags)  # A mistake would otherwise show only in the journal.
    program, own_home = (sys.executable, "-m", "burstlane"), f"BURSTLANE_HOME={home.absolute()}"
    inherited = [f"{name}={os.environ[name]}" for name in _INHERITED if name in os.environ]
    named = ("--config", str(file.absolute()))
    units = {
        "burstlane.service": _SERVER.format(
            user=getpass.getuser(),
            folder=str(Path.cwd()).replace("%", "%%"),
            environment=_quoted([own_home, *inherited]),
            start=_command([*program, "server", *named, *flags]),
            reload=_command([*program, "up", *named]),
        )
    }
    if config.bridge.endpoint:
        units["burstlane-bridge.service"] = _BRIDGE.format(
            environment=_quoted([own_home]), start=_command([*program, "bridge"])
        )
    return units


def _command(words: Sequence[str]) -> str:
    return _quoted(words).replace("$", "$$")


def _quoted(words: Sequence[str]) -> str:
    """Join words as systemd reads them, which is not as a shell does."""
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "%": "%%"})
    escaped = (word.translate(escapes) for word in words)
    return " ".join(f'"{word}"' if set(word) & set(" \t'\\;") else word for word in escaped)
