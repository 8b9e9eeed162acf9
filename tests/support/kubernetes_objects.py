"""These builders make what the Kubernetes API returns, and what the engine is told."""

from collections import defaultdict

from burstlane.engines.engine import Order, Run
from burstlane.engines.kubernetes.cluster import KubernetesListing
from burstlane.engines.kubernetes.marks import NODE, Marks
from burstlane.engines.kubernetes.native.objects import read_native
from burstlane.engines.kubernetes.objects import read_node, read_pod
from burstlane.model.config.config import Config
from burstlane.model.config.kubernetes_kinds import BUILT_IN_KINDS
from burstlane.model.fleet import Shape

GPU = "nvidia.com/gpu"
OURS = Marks("abc123", "home")


def config(pool=None, **settings):
    settings.setdefault("supervisor_image", "burstlane:1")
    home = {"engine": "kubernetes", "kubernetes": settings} | (pool or {})
    teams = {"default": {}, "vision": {}}
    return Config.model_validate(
        {"server": {"store": "/store"}, "pools": {"home": home}, "teams": teams}
    )


def order(key="train.0.1", size=1, nodes=(), adopted=None, team="default", gpus=1, **more):
    members = [] if adopted else [{"env": {"BURSTLANE_POOL": "home"}}] * size
    needs = more.pop("needs", Shape(gpus, None, 0, 100, 2**28, 0))
    return Order(Run(key, team, size, nodes, adopted), "train", needs, members, **more)


def metadata(name, **more):
    made = {"name": name, "namespace": "burstlane-default", "uid": f"uid-{name}"}
    return made | {"creationTimestamp": "2026-01-01T00:00:00Z"} | more


def conditions(**statuses):
    return [{"type": kind, "status": str(status)} for kind, status in statuses.items()]


def node(name, labels=None, ready=True, gpus=2, healthy=None, **spec):
    allocatable = {"cpu": "8", "memory": "64Gi", GPU: str(gpus if healthy is None else healthy)}
    status = {"allocatable": allocatable, "capacity": {GPU: str(gpus)}}
    status["conditions"] = conditions(Ready=ready)
    whole = {"metadata": metadata(name, labels=labels or {}), "spec": spec, "status": status}
    return read_node(whole, GPU)


def container(**requests):
    return {
        "resources": {
            "requests": {GPU if k == "gpu" else k: amount for k, amount in requests.items()}
        }
    }


def pod(name="p", on="a", run=None, rank=0, status=None, made_by=None, deleting=False, **asks):
    about = metadata(name, labels=OURS.of_run(run) if run else {})
    about["annotations"] = {"batch.kubernetes.io/job-completion-index": str(rank)}
    if made_by:
        kind, maker = made_by.split("/")
        about["ownerReferences"] = [
            {"kind": kind, "name": maker, "uid": f"uid-{maker}", "controller": True}
        ]
    if deleting:
        about["deletionTimestamp"] = about["creationTimestamp"]
    spec = {"nodeName": on, "nodeSelector": asks.pop("selector", {})}
    spec["containers"] = [container(**asks)]
    return read_pod(
        {"metadata": about, "spec": spec, "status": status or {"phase": "Running"}}, GPU
    )


def job(name="j", status=None, pod_spec=None, annotations=None, label="true", **spec):
    template = {"spec": {"containers": [container(gpu="1")]} | (pod_spec or {})}
    about = metadata(name, labels={"burstlane/adopt": label}, annotations=annotations or {})
    spec["template"] = template
    body = {"metadata": about, "spec": spec, "status": status or {}}
    return read_native("Job", BUILT_IN_KINDS["Job"], body)


def snapshot(nodes=(), pods=(), marked=()):
    by_run = defaultdict(list)
    for one_pod in pods:
        by_run[one_pod.run].append(one_pod)
    rented = {node.labels[NODE]: node for node in nodes if NODE in node.labels}
    by_name = {node.name: node for node in nodes}
    return KubernetesListing(
        by_name, list(pods), {}, by_run, {job.id: job for job in marked}, rented
    )
