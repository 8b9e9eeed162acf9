"""This module writes the script with which a stock machine joins a cluster that kubeadm made."""

import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from burstlane.engines.kubernetes.api import KubernetesApi
from burstlane.model.config.kubernetes import Kubeadm
from burstlane.model.errors import InputError
from burstlane.model.fleet import Offer

_MAX_COMMAND_BYTES = 4096
_COMMAND = re.compile(
    r"kubeadm join (?P<server>[\w.\[\]:-]+) --token (?P<token>[a-z0-9]{6}\.[a-z0-9]{16})"
    r" --discovery-token-ca-cert-hash (?P<ca_hash>sha256:[0-9a-f]{64})",
    re.ASCII,
)
# Vendors add their own name to the release, as in v1.34.1-eks-113cf36 and v1.34.1+k3s1.
_PLAIN_RELEASE = re.compile(r"v1\.(?P<minor>\d+)\.\d+(-(alpha|beta|rc)\.\d+)?")
_FIRST_MINOR_WITH_V1BETA4 = 31


class JoinCommand(NamedTuple):
    """These are the parts of what `kubeadm token create --print-join-command` prints."""

    server: str
    token: str
    ca_hash: str


def read_join_command(settings: Kubeadm) -> JoinCommand:
    """Read the operator's file. Raises InputError, which never quotes it, if it is of no use."""
    fix = "Write the output of `kubeadm token create --print-join-command` there."
    try:
        with Path(settings.command_file).expanduser().open("rb") as file:
            text = file.read(_MAX_COMMAND_BYTES).decode(errors="replace")
    except OSError as error:
        problem = f"`kubeadm.command_file` {settings.command_file} can't be read: {error.strerror}"
        raise InputError(f"{problem}. {fix}") from None
    if not (found := _COMMAND.search(" ".join(text.replace("\\", " ").split()))):
        raise InputError(f"{settings.command_file} holds no join command. {fix}")
    return JoinCommand(**found.groupdict())


def release_of(api: KubernetesApi) -> str:
    return str((api.get("/version") or {}).get("gitVersion", ""))


def kubeadm_script(settings: Kubeadm, release: str, node_name: str, offer: Offer) -> str:
    """Return the script for one machine. `release` is the API server's own, such as `v1.34.3`."""
    if not (plain := _PLAIN_RELEASE.fullmatch(release)):
        raise InputError(
            f"The cluster's release is {release[:60]!r}, so kubeadm did not make it and can't join "
            "it. Give `kubernetes.join` a script of your own, or remove the burst pool's `joins`."
        )
    command = read_join_command(settings)
    form = "v1beta4" if int(plain["minor"]) >= _FIRST_MINOR_WITH_V1BETA4 else "v1beta3"
    token = {"apiServerEndpoint": command.server, "token": command.token}
    configuration = {
        "apiVersion": f"kubeadm.k8s.io/{form}",
        "kind": "JoinConfiguration",
        "discovery": {"bootstrapToken": token | {"caCertHashes": [command.ca_hash]}},
        "nodeRegistration": {
            "name": node_name,
            "criSocket": "unix:///run/containerd/containerd.sock",
            # Older releases ask for these, though a node needs none of them.
            "ignorePreflightErrors": [
                f"FileExisting-{program}" for program in ("crictl", "conntrack", "socat")
            ],
        },
    }
    is_nvidia = offer.shape.gpus and not (offer.shape.gpu_model or "").startswith("MI")
    variables = {
        "VERSION": release,
        "DOWNLOADS": settings.downloads.rstrip("/"),
        "PAUSE_IMAGE": settings.pause_image,
        "NVIDIA": "yes" if is_nvidia else "no",
        "JOIN_CONFIGURATION": json.dumps(configuration),
    }
    lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return "\n".join([*lines, Path(__file__).with_name("kubeadm.sh").read_text()])
