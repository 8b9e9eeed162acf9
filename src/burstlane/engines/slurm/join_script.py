"""This module writes the script with which a rented machine becomes a Slurm node."""

import base64
import shlex
from pathlib import Path

from burstlane.engines.slurm.isolation import PROLOG, prolog_script
from burstlane.engines.slurm.listing import SlurmScope
from burstlane.engines.slurm.nodes import JOINING
from burstlane.engines.slurm.scripts import USABLE_MEMORY, whole_cpus
from burstlane.formats.sbatch.slurm_syntax import MIB
from burstlane.model.errors import InputError
from burstlane.model.fleet import Shape

_MAX_KEY_BYTES = 1024  # MUNGE's own limit
_MUNGE_SOCKET = "/run/munge/munge.socket.2"

# The release has to be one that the controller accepts. `bridge.setup` can install another first.
_INSTALL = """\
if ! command -v slurmd >/dev/null; then
    apt="apt-get -qqy -o DPkg::Lock::Timeout=300 --no-install-recommends"
    # At first boot the image's own updates often hold apt's lists, whose lock has no timeout.
    for pause in 3 10 30; do $apt update && break || sleep $pause; done
    DEBIAN_FRONTEND=noninteractive $apt install slurmd slurm-client munge nftables
fi
"""
# This replaces the daemon that the package may have started, with a key of its own.
_MUNGE = """\
[ ! -d /run/systemd/system ] || systemctl stop munge || true
install -d -m 700 /run/burstlane-munge
echo {key} | base64 -d | install -m 400 /dev/stdin /run/burstlane-munge/key
mkdir -p /run/munge
munged --force --socket=/run/munge/munge.socket.2 --key-file=/run/burstlane-munge/key \\
    --pid-file=/run/burstlane-munge/pid --seed-file=/run/burstlane-munge/seed \\
    --log-file=/run/burstlane-munge/log
"""
# Once it has its config, slurmd says nothing more on its output.
_WITH_ITS_LOG = " -L /var/log/slurmd.log || { tail -n 5 /var/log/slurmd.log; exit 1; }"


def join_script(node: str, shape: Shape, scope: SlurmScope, *, bare: bool) -> str:
    """Return a script that starts slurmd, and registers the node as drained.

    slurmd counts its GPUs, and Slurm refuses the node if any are missing. A `bare` machine gets its
    script when it enrols, so that script may hold the cluster's key.
    """
    settings = scope.settings
    facts = [
        f"CPUs={whole_cpus(shape)}",
        f"RealMemory={int(shape.memory * USABLE_MEMORY) // MIB}",
        f"Feature={settings.burst_partition},{scope.node_feature}",
        *([f"Gres=gpu:{shape.gpus}"] if shape.gpus else []),
        f"State=DRAIN Reason={JOINING}",
    ]
    source = ["--conf-server", settings.controller] if settings.controller else []
    script = '#!/bin/sh\nset -e\nPATH="$PATH:/usr/sbin:/usr/local/sbin"\n'
    if bare:
        script += _INSTALL
    if bare and settings.munge_key:
        script += _MUNGE.format(key=_read_key(settings.munge_key))
        # It has to be in both places, as slurmd uses the usual one until it has fetched its config.
        if (socket := settings.munge_socket) and not socket.endswith(_MUNGE_SOCKET):
            script += shlex.join(["mkdir", "-p", str(Path(socket).parent)]) + "\n"
            script += shlex.join(["ln", "-sf", _MUNGE_SOCKET, socket]) + "\n"
    if settings.isolated_networks:
        prolog = prolog_script(settings.isolated_networks)
        script += f"install -D -m 755 /dev/stdin {PROLOG} <<'PROLOG'\n{prolog}PROLOG\n"
    command = ["slurmd", "-Z", "-N", node, *source, "--conf", " ".join(facts)]
    return script + shlex.join(command) + (_WITH_ITS_LOG if bare else "") + "\n"


def _read_key(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            key = file.read(_MAX_KEY_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"The server can't read `slurm.munge_key`, {path}: {error.strerror}. "
            "Give it a copy that its own user can read."
        ) from None
    if not 32 <= len(key) <= _MAX_KEY_BYTES:
        raise InputError(f"{path} is not a MUNGE key, which has 32 to {_MAX_KEY_BYTES} bytes.")
    return base64.b64encode(key).decode()
