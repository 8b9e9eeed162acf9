"""This module reads the GPUs that a cluster gives out by dynamic resource allocation (DRA).

A driver lists each node's devices in ResourceSlices, and pods get them through ResourceClaims.
Neither a node's capacity nor a pod's requests need show them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from burstlane.engines.kubernetes.api import Json, KubernetesApi
from burstlane.engines.kubernetes.objects import KubernetesNode, Pod, quantity
from burstlane.engines.kubernetes.watch import Watch
from burstlane.model.gpus import Gpus, memory_as_sold, named_gpus

_API = "resource.k8s.io/v1"


class DeviceList(NamedTuple):
    """This is one ResourceSlice of the GPU driver. It has each device's kind, by name."""

    node: str | None
    pool: str
    generation: int
    devices: dict[str, Gpus]


class DeviceClaim(NamedTuple):
    """This is a ResourceClaim, or a template for such claims."""

    namespace: str
    name: str
    # It asks for this many whole GPUs.
    wanted: int
    # These are the pool and the name of each GPU device that it was given.
    given: tuple[tuple[str, str], ...] = ()
    # These are the uids of the pods that use it.
    pods: tuple[str, ...] = ()


class DeviceWatches:
    """These watches follow one driver's devices and claims. A cluster without DRA has none."""

    def __init__(self, api: KubernetesApi, driver: str) -> None:
        watch, read_claim = partial(Watch, api, optional=True), partial(read_device_claim, driver)
        of_driver = {"fieldSelector": f"spec.driver={driver}"}
        self._lists = Watch(
            api, _path("resourceslices"), of_driver, read_device_list, optional=True
        )
        self._claims = watch(_path("resourceclaims"), {}, read_claim)
        self._templates = watch(_path("resourceclaimtemplates"), {}, read_claim)

    def lists(self) -> list[DeviceList]:
        return self._lists.items()

    def claims(self) -> list[DeviceClaim]:
        """Return the claims and the templates."""
        return [*self._claims.items(), *self._templates.items()]

    def close(self) -> None:
        for watch in (self._lists, self._claims, self._templates):
            watch.close()


def read_device_list(body: Json) -> DeviceList:
    spec = body["spec"]
    kinds = {device["name"]: _kind_of(device) for device in spec.get("devices") or ()}
    devices = {name: kind for name, kind in kinds.items() if kind}
    return DeviceList(
        spec.get("nodeName"), spec["pool"]["name"], spec["pool"]["generation"], devices
    )


def read_device_claim(driver: str, body: Json) -> DeviceClaim:
    spec, status = body["spec"].get("spec", body["spec"]), body.get("status", {})
    # Of alternatives, the first is the one that is wanted.
    requests = [
        request.get("exactly") or request["firstAvailable"][0]
        for request in spec.get("devices", {}).get("requests") or ()
    ]
    results = status.get("allocation", {}).get("devices", {}).get("results") or ()
    return DeviceClaim(
        body["metadata"]["namespace"],
        body["metadata"]["name"],
        sum(
            request.get("count", 1) for request in requests if request["deviceClassName"] == driver
        ),
        # Access for administration, as a monitor has, takes a device from nobody.
        tuple(
            (result["pool"], result["device"])
            for result in results
            if result["driver"] == driver and not result.get("adminAccess")
        ),
        tuple(user["uid"] for user in status.get("reservedFor") or ()),
    )


def with_devices(
    nodes: Iterable[KubernetesNode],
    pods: Iterable[Pod],
    lists: Sequence[DeviceList],
    claims: Sequence[DeviceClaim],
) -> tuple[list[KubernetesNode], list[Pod]]:
    """Return the nodes with their devices as GPUs, and the pods with those that they were given."""
    newest: dict[str, int] = {}
    for listed in lists:
        newest[listed.pool] = max(listed.generation, newest.get(listed.pool, 0))
    kinds: dict[tuple[str, str], Gpus] = {}
    whole = defaultdict[str | None, list[Gpus]](list)
    for listed in lists:
        if listed.generation == newest[listed.pool]:
            kinds |= {(listed.pool, name): kind for name, kind in listed.devices.items()}
            whole[listed.node] += [kind for kind in listed.devices.values() if kind.share == 1]
    users = defaultdict[tuple[str, str], list[str]](list)
    for claim in claims:
        for device in kinds.keys() & claim.given:
            users[device] += claim.pods
    shares, held = defaultdict[str, float](float), Counter[str]()
    for device, uids in users.items():
        for uid in uids:
            shares[uid] += kinds[device].share / len(uids)
        # A GPU that pods share is taken once.
        held.update(uids[:1] if kinds[device].share == 1 else ())
    return (
        [_with_gpus(node, whole[node.name]) for node in nodes],
        [
            _holding(pod, held[pod.uid], shares[pod.uid]) if pod.uid in shares else pod
            for pod in pods
        ],
    )


def claim_template(driver: str, gpus: int) -> Json:
    """Return the template from which each of our pods gets a claim for that many whole GPUs."""
    request = {"name": "gpus", "exactly": {"deviceClassName": driver, "count": gpus}}
    return {
        "apiVersion": _API,
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": claim_template_name(gpus)},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }


def claim_template_name(gpus: int) -> str:
    return f"burstlane-gpus-{gpus}"


def claim_templates_path(namespace: str) -> str:
    return _path(f"namespaces/{namespace}/resourceclaimtemplates")


def device_paths() -> list[str]:
    return [*map(_path, ("resourceslices", "resourceclaims", "resourceclaimtemplates"))]


def _path(plural: str) -> str:
    return f"/apis/{_API}/{plural}"


def _kind_of(device: Json) -> Gpus | None:
    """Return what kind of GPU a device is, or None if it is something else."""

    def entry(table: str, name: str, field: str) -> str:
        found = (device.get(table) or {}).items()
        return next(
            (str(about.get(field, "")) for key, about in found if key.rpartition("/")[2] == name),
            "",
        )

    kind, product, profile = (
        entry("attributes", name, "string") for name in ("type", "productName", "profile")
    )
    if kind == "mig":
        return named_gpus(f"{product} {profile}", 1)
    if kind not in ("gpu", ""):
        return None
    gpus, mebibytes = (
        named_gpus(product, 1),
        int(quantity(entry("capacity", "memory", "value") or None)) // 2**20,
    )
    return gpus._replace(memory_gb=memory_as_sold(mebibytes) // 2**30) if mebibytes else gpus


def _with_gpus(node: KubernetesNode, devices: Sequence[Gpus]) -> KubernetesNode:
    if node.allocatable.gpus or not devices:  # A device plug-in lists the same GPUs.
        return node
    allocatable = node.allocatable._replace(gpus=len(devices))
    return replace(node, allocatable=allocatable, gpus=len(devices), claimable=devices[0])


def _holding(pod: Pod, gpus: int, share: float) -> Pod:
    """A pod that asks by the extended resource may be given a claim for those very GPUs."""
    requests = pod.requests._replace(gpus=max(gpus, pod.requests.gpus))
    return replace(pod, requests=requests, claimed_gpus=share)
