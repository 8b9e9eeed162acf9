"""This module has the supervisor copied into a pod without the wait for an init container.

A kubelet notices an init container's end only at its next look, up to a second later. Ordinary
containers it starts one straight after the other, and it waits for each one's `postStart` hook.
It also goes on past one whose image it can't pull, so this is only for nodes that have the image.
"""

from burstlane.engines.kubernetes.api import Json
from burstlane.engines.kubernetes.manifests import IN_IMAGE, IN_POD

_COPIED = f"{IN_POD}/.copied"
_COPY = (
    # If the hook can't be run, the kubelet signals this container and waits for its end.
    "trap '' TERM",
    # Should the copy fail, the main container is still started, and must find nothing to run.
    f"cp -R {IN_IMAGE} {IN_POD}/.partial",
    f"mv {IN_POD}/.partial/* {IN_POD}",
    f"mkdir {_COPIED}",
    # A hook that outlasts its container is reported as failed, although no harm is done.
    "sleep 1",
)
_AWAIT_COPY = f"until [ -e {_COPIED} ]; do sleep 0.01; done"
# It has its pod's whole share of the CPU, since nothing else runs there meanwhile.
_REQUESTS = {"cpu": 10, "memory": 64 * 2**20}


def as_first_container(copier: Json) -> Json:
    """Return the copying init container as an ordinary one, which holds up the next."""
    shell = copier["command"][0]
    return copier | {
        "command": [shell, "-c", " && ".join(_COPY)],
        "lifecycle": {"postStart": {"exec": {"command": [shell, "-c", _AWAIT_COPY]}}},
    }


def copiers_part(requests: dict[str, int]) -> dict[str, int]:
    """Return how much of a pod's requests goes to its copier, as the containers' are added up."""
    return {name: min(amount, requests[name] // 2) for name, amount in _REQUESTS.items()}
