"""How Kubernetes adds up what a pod's containers request."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

Container = TypeVar("Container", bound=Mapping[str, Any])
Amount = TypeVar("Amount")


def requests_by_phase(
    containers: Iterable[Container],
    init_containers: Iterable[Container],
    request_of: Callable[[Container], Amount],
    add_up: Callable[[list[Amount]], Amount],
) -> list[Amount]:
    """Return what the pod needs in each phase of its life. Kubernetes reserves the largest.

    Init containers run one at a time, and then the others run together. An init container that
    always restarts is a sidecar, which keeps running beside all that start after it.
    """
    sidecars, phases = add_up([]), []
    for container in init_containers:
        phases.append(add_up([sidecars, request_of(container)]))
        if container.get("restartPolicy") == "Always":
            sidecars = phases[-1]
    return [*phases, add_up([sidecars, *map(request_of, containers)])]
