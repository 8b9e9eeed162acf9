"""This module builds an attempt's Job and Secret, which pass Pod Security's `restricted` level."""

import base64
import math

from burstlane.engines.engine import WIND_DOWN_S, Mount, Order, OrderRefusedError
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import Json
from burstlane.engines.kubernetes.cluster import KubernetesListing
from burstlane.engines.kubernetes.devices import claim_template_name
from burstlane.engines.kubernetes.inventory import daemon_requests
from burstlane.engines.kubernetes.objects import KubernetesJob, PodResources
from burstlane.engines.kubernetes.placement import HOSTNAME, REQUIRED, PodPlacement, narrowed
from burstlane.engines.kubernetes.volumes import Volumes
from burstlane.model.config.config import Config
from burstlane.model.config.kubernetes import POD_ROOT, PREFIX, KubernetesPool, KubernetesSettings
from burstlane.model.units import format_size

MAIN = "main"
COPIER = "supervisor"
# The supervisor is here in burstlane's image, and here in a pod that runs the user's.
IN_IMAGE, IN_POD = "/opt/burstlane/supervisor", f"{POD_ROOT}/supervisor"
MAX_ORDERS_BYTES = 2**20  # A Secret holds no more.

_ORDERS, _SCRATCH = f"{POD_ROOT}/orders", f"{POD_ROOT}/scratch"
_WORKSPACES = "/var/tmp"
_GPUS = "gpus"
UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_NODE_FAILURE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


def orders_of(order: Order) -> str:
    """Return the order's payload in base64. Raises OrderRefusedError if it is too large."""
    payload = order.payload().encode()
    if len(payload) > MAX_ORDERS_BYTES:
        raise OrderRefusedError(
            f"Its command, variables and secrets come to {format_size(len(payload))} over all its "
            "nodes, and a Kubernetes Secret holds 1 MiB. Move the largest into a file."
        )
    return base64.b64encode(payload).decode()


def secret_for(job: KubernetesJob, orders: str) -> Json:
    """Return the Secret with a Job's orders.

    The Job owns it, so it goes with the Job, and burstlane needs no right to read or delete it.
    """
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "uid": job.uid}
    return {
        "metadata": {"name": job.name, "ownerReferences": [owner]},
        "immutable": True,
        "data": {"orders.json": orders},
    }


def confinement(settings: KubernetesSettings) -> Json:
    """Return the fields that all of a pool's pods have: who they run as, and that they run once."""
    return {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": settings.user,
            "runAsGroup": settings.group,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        **_given(
            imagePullSecrets=[{"name": name} for name in settings.image_pull_secrets],
            serviceAccountName=settings.service_account,
            priorityClassName=settings.priority_class,
        ),
    }


class Manifests:
    """This class builds Jobs from one pool's settings."""

    def __init__(self, config: Config, ours: marks.Marks, placement: PodPlacement) -> None:
        self._config, self._marks, self._placement = config, ours, placement
        self._settings = config.pool_as(ours.pool, KubernetesPool).kubernetes

    def job(self, order: Order, seen: KubernetesListing) -> Json:
        """Return an indexed Job with one pod for each member, which Kubernetes never retries."""
        run, settings = order.run, self._settings
        ours = self._marks.of_run(run.key)
        metadata = {
            "labels": settings.labels | ours | {"app.kubernetes.io/managed-by": "burstlane"},
            "annotations": settings.annotations
            | {f"{PREFIX}workload": order.name, f"{PREFIX}team": run.team},
        }
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": self._marks.job_name(run.key)} | metadata,
            "spec": {
                "completionMode": "Indexed",
                "completions": run.size,
                "parallelism": run.size,
                "backoffLimit": 0,
                "template": {"metadata": metadata, "spec": self._pod(order, seen)},
            },
        }

    def claims_gpus(self, order: Order, seen: KubernetesListing) -> bool:
        """Return whether the order's nodes give out their GPUs only through resource claims."""
        if order.run.nodes:
            nodes = [seen.rented[name] for name in order.run.nodes if name in seen.rented]
        else:
            own = self._placement.own_nodes(seen)
            nodes = [node for node in own if node.name in order.among or not order.among]
        kinds = [node.claimable for node in nodes if node.gpus]
        return bool(order.needs.gpus and kinds and all(kinds))

    def _pod(self, order: Order, seen: KubernetesListing) -> Json:
        """Return the spec of an unprivileged pod that runs the supervisor in the user's image."""
        settings, volumes = self._settings, self._volumes(order)
        shm, gpus = settings.shm or order.needs.memory, order.needs.gpus
        own: dict[str, tuple[str, Json]] = {
            "orders": (_ORDERS, {"secret": {"secretName": self._marks.job_name(order.run.key)}}),
            "scratch": (_SCRATCH, {"emptyDir": {}}),
            "shm": ("/dev/shm", {"emptyDir": _given(medium="Memory", sizeLimit=shm and str(shm))}),
        }
        # The workspace has one path on every engine, which the image may not let this user write.
        if all(mount["mountPath"] != _WORKSPACES for mount in volumes.mounts):
            own["workspace"] = (_WORKSPACES, {"emptyDir": {}})
        if not settings.supervisor_path:
            own["supervisor"] = (IN_POD, {"emptyDir": {}})
        main = {
            "name": MAIN,
            "image": order.image or settings.image,
            "command": [f"{IN_POD}/shell/sh", f"{IN_POD}/start.sh"],
            "args": [f"{_ORDERS}/orders.json"],
            "env": self._variables(order, seen),
            "resources": self._resources(order, seen),
            "securityContext": UNPRIVILEGED,
            "volumeMounts": [{"name": name, "mountPath": volume[0]} for name, volume in own.items()]
            + volumes.mounts,
        }
        return confinement(settings) | {
            # The pause container is then process 1: it reaps orphans, and we get every signal.
            "shareProcessNamespace": True,
            "terminationGracePeriodSeconds": math.ceil(order.grace_s + WIND_DOWN_S),
            "containers": [main],
            "volumes": [{"name": name} | volume[1] for name, volume in own.items()]
            + volumes.sources,
            **self._scheduling(order, seen),
            **_given(
                initContainers=[] if settings.supervisor_path else [self._copier(order)],
                resourceClaims=self.claims_gpus(order, seen)
                and [{"name": _GPUS, "resourceClaimTemplateName": claim_template_name(gpus)}],
                runtimeClassName=settings.runtime_class,
            ),
        }

    def _copier(self, order: Order) -> Json:
        """Return the init container that copies the supervisor out of burstlane's image."""
        if not self._settings.supervisor_image:
            raise OrderRefusedError(
                f"Pool {self._marks.pool!r} does not say where pods get the supervisor. "
                "Set its `kubernetes.supervisor_image` to burstlane's image."
            )
        small = {"cpu": f"{min(order.needs.millicpus or 1000, 1000)}m", "memory": "64Mi"}
        return {
            "name": COPIER,
            "image": self._settings.supervisor_image,
            "command": [f"{IN_IMAGE}/shell/sh", "-c", f"cp -R {IN_IMAGE}/* {IN_POD}"],
            "resources": {"requests": small, "limits": {"memory": "256Mi"}},
            "securityContext": UNPRIVILEGED,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "supervisor", "mountPath": IN_POD}],
        }

    def _scheduling(self, order: Order, seen: KubernetesListing) -> Json:
        """Return the affinity and tolerations that give each member a suitable node of its own."""
        run, placement = order.run, self._placement
        affinity = narrowed({}, placement.requirements(order, seen))
        if run.size > 1:
            peers = {"matchLabels": self._marks.of_run(run.key)}
            apart = {"labelSelector": peers, "topologyKey": HOSTNAME}
            affinity["podAntiAffinity"] = {REQUIRED: [apart]}
        tolerated = {"operator": "Exists", "effect": "NoExecute"}
        seconds = {"tolerationSeconds": math.ceil(self._settings.node_timeout)}
        tolerations = placement.tolerations(rented=bool(run.nodes))
        tolerations += [{"key": key} | tolerated | seconds for key in _NODE_FAILURE_TAINTS]
        return {"affinity": affinity, "tolerations": tolerations}

    def _volumes(self, order: Order) -> Volumes:
        """Return the volumes for the order's paths, the supervisor and the team's cache."""
        config, settings = self._config, self._settings
        pools = [
            pool
            for name, pool in config.pools.items()
            if config.engine_pool(name) == self._marks.pool
        ]
        volumes = Volumes(settings, [path for pool in pools for path in pool.mounts or ()])
        for mount in order.mounts:
            volumes.add(mount)
        if settings.supervisor_path:
            volumes.add(Mount(settings.supervisor_path, writable=False), at=IN_POD)
        if cache := self._cache(order):
            # Every team's pods are one Unix user, so each team sees only a folder of its own.
            volumes.add(Mount(cache, writable=True), part=order.run.team)
        return volumes

    def _cache(self, order: Order) -> str | None:
        return self._config.pools[order.members[0]["env"]["BURSTLANE_POOL"]].cache

    def _variables(self, order: Order, seen: KubernetesListing) -> list[Json]:
        """Return the variables that tell the supervisor its folders, its node and its address."""
        rented = [(seen.rented[node].name, node) for node in order.run.nodes if node in seen.rented]
        echoed = {"all": True, "unrestricted": not order.restricted}.get(self._settings.pod_logs)
        plain = _given(
            BURSTLANE_ECHO_LOG="1" if echoed else None,
            BURSTLANE_SCRATCH=_SCRATCH,
            BURSTLANE_CACHE=self._cache(order) or f"{_SCRATCH}/cache",
            BURSTLANE_NODE_NAMES=" ".join(
                "=".join(names) for names in rented if names[0] != names[1]
            ),
            # CUDA images ask for every GPU, and NVIDIA's runtime obeys if the pod was given none.
            NVIDIA_VISIBLE_DEVICES=None if order.needs.gpus else "void",
        )
        fields = {"BURSTLANE_NODE": "spec.nodeName", "BURSTLANE_ADDRESS": "status.podIP"}
        return [{"name": name, "value": value} for name, value in plain.items()] + [
            {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
            for name, path in fields.items()
        ]

    def _resources(self, order: Order, seen: KubernetesListing) -> Json:
        """Return the container's requests and limits. Requests are cut to fit a rented node."""
        needs = order.needs
        asked = PodResources(needs.gpus, needs.millicpus, needs.memory)
        # A cloud states a machine's size, of which the kubelet and DaemonSets then keep a part.
        daemons = daemon_requests(seen) if order.run.nodes else {}
        for node in (seen.rented[name] for name in order.run.nodes if name in seen.rented):
            share = needs.gpus / node.gpus if needs.gpus and node.gpus else 1
            kept = daemons[node.name]
            cpus, memory = (
                int((node.allocatable[index] - kept[index]) * share) for index in (1, 2)
            )
            asked = PodResources(needs.gpus, min(asked.millicpus, cpus), min(asked.memory, memory))
        by_claim = self.claims_gpus(order, seen)
        gpus = {} if by_claim else {self._settings.gpu_resource: needs.gpus}
        requests = _given(
            cpu=asked.millicpus and f"{asked.millicpus}m",
            memory=asked.memory,
            **{"ephemeral-storage": needs.disk},
        )
        limits = _given(memory=needs.memory, **gpus)
        return {
            "requests": {name: str(amount) for name, amount in requests.items()},
            "limits": {name: str(amount) for name, amount in limits.items()},
            **_given(claims=by_claim and [{"name": _GPUS}]),
        }


def _given(**values: object) -> Json:
    """Return the arguments that are not empty."""
    return {name: value for name, value in values.items() if value}
