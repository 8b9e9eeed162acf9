"""These are stand-ins for the controllers of JobSet, Kubeflow and KubeRay, and objects for them.

The API server, the Job controller and the pods are real. The stand-in signs in as a service
account, as those controllers do, so the chart's admission policies judge what it makes.
"""

import copy
import json
import threading
from contextlib import contextmanager, suppress

from burstlane.engines.kubernetes.api import ApiError, KubernetesApi, path_of
from burstlane.engines.kubernetes.credentials import sign_in
from burstlane.engines.kubernetes.native.objects import collection_path
from burstlane.engines.kubernetes.objects import condition
from burstlane.model.config.kubernetes_kinds import BUILT_IN_KINDS
from tests.support.kubernetes import BUSYBOX
from tests.support.kubernetes_schemas import definition, schema_of

NAMESPACE = "burstlane-vision"
KINDS = {name: kind for name, kind in BUILT_IN_KINDS.items() if name != "Job"}
_SET = "jobset.sigs.k8s.io/jobset-name"


def pod_template(command="exec sleep 1000", gpus=1, **spec):
    container = {"name": "node", "image": BUSYBOX, "command": ["sh", "-c", command]}
    container["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
    plain = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 0}
    return {"spec": plain | {"containers": [container]} | spec}


def _jobs(pod):
    job = {"parallelism": 2, "completions": 2, "completionMode": "Indexed", "template": pod}
    return [{"name": "node", "replicas": 1, "template": {"spec": job}}]


def marked(kind, pod, name=None):
    """Return a suspended object with the mark and two such pods. A TrainJob's are its runtime's."""
    replica = {"replicas": 1, "template": pod}
    workers = {"groupName": "gpu", "numOfHosts": 2}
    workers |= {"replicas": 0, "minReplicas": 1, "maxReplicas": 1}
    head = copy.deepcopy(pod)
    head["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "10m"}}
    spec = {
        "JobSet": {"suspend": True, "replicatedJobs": _jobs(pod)},
        "PyTorchJob": {
            "runPolicy": {"suspend": True},
            "pytorchReplicaSpecs": {"Master": replica, "Worker": replica},
        },
        "TrainJob": {"suspend": True, "runtimeRef": {"name": "torch"}, "trainer": {"numNodes": 2}},
        "RayJob": {
            "suspend": True,
            "shutdownAfterJobFinishes": True,
            "rayClusterSpec": {
                "headGroupSpec": {"template": head},
                "workerGroupSpecs": [workers | {"template": pod}],
            },
        },
    }[kind]
    metadata = {"name": name or kind.lower(), "namespace": NAMESPACE}
    metadata["labels"] = {"burstlane/adopt": "true"}
    return {"apiVersion": KINDS[kind].api, "kind": kind, "metadata": metadata, "spec": spec}


class Operators:
    """This one thread does what each kind's controller does about suspending and resuming."""

    def __init__(self, api, runtime_pod):
        self._api, self._runtime_pod = api, runtime_pod
        self.stopping = threading.Event()

    def run(self):
        steps = {"JobSet": self._jobset, "TrainJob": self._trainjob}
        steps |= {"PyTorchJob": self._pytorchjob, "RayJob": self._rayjob}
        while not self.stopping.wait(0.4):
            for name, step in steps.items():
                for body in self._api.items(collection_path(KINDS[name], NAMESPACE), {}):
                    if "deletionTimestamp" not in body["metadata"]:
                        with suppress(ApiError):  # Like the real ones, it tries again.
                            step(body)

    def _jobset(self, body):
        name, suspend = body["metadata"]["name"], body["spec"]["suspend"]
        (replicated,) = body["spec"]["replicatedJobs"]
        path, wanted = path_of("jobs", NAMESPACE), copy.deepcopy(replicated["template"]["spec"])
        pod = wanted["template"]
        pod.setdefault("metadata", {}).setdefault("labels", {})[_SET] = name
        job = self._api.get(f"{path}/{name}-0")
        if job is None:
            metadata = _child_of(body, f"{name}-0", {_SET: name})
            self._api.create(path, {"metadata": metadata, "spec": wanted | {"suspend": suspend}})
        elif suspend and not job["spec"]["suspend"]:
            self._api.patch(f"{path}/{name}-0", {"spec": {"suspend": True}})
        elif job["spec"]["suspend"] and not suspend:
            # JobSet adds these fields to those that the Job has, and changes no other.
            old = job["spec"]["template"]["spec"].get("tolerations", [])
            added = [entry for entry in pod["spec"].get("tolerations", []) if entry not in old]
            spec = {"nodeSelector": pod["spec"].get("nodeSelector", {}), "tolerations": old + added}
            self._api.patch(f"{path}/{name}-0/status", {"status": {"startTime": None}})
            template = {"metadata": pod["metadata"], "spec": spec}
            self._api.patch(f"{path}/{name}-0", {"spec": {"suspend": False, "template": template}})
        else:
            done = bool(condition(job["status"], "Complete"))
            held = bool(condition(job["status"], "Suspended"))
            self._report(body, _conditions(Suspended=held, Completed=done))

    def _trainjob(self, body):
        name, pod = body["metadata"]["name"], copy.deepcopy(self._runtime_pod)
        for patch in body["spec"].get("runtimePatches", ()):
            (job,) = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
            assert job["name"] == "node"
            given = job["template"]["spec"]["template"]
            pod = {"metadata": given["metadata"], "spec": pod["spec"] | given["spec"]}
        spec = {"suspend": body["spec"]["suspend"], "replicatedJobs": _jobs(pod)}
        path = collection_path(KINDS["JobSet"], NAMESPACE)
        if (made := self._api.get(f"{path}/{name}")) is None:
            kind = {"apiVersion": KINDS["JobSet"].api, "kind": "JobSet"}
            self._api.create(path, kind | {"metadata": _child_of(body, name, {}), "spec": spec})
        elif made["spec"] != spec:
            self._api.patch(f"{path}/{name}", {"spec": spec})
        else:
            held, done = (condition(made.get("status", {}), c) for c in ("Suspended", "Completed"))
            self._report(body, _conditions(Suspended=bool(held), Complete=bool(done)))

    def _pytorchjob(self, body):
        suspend, replicas = (
            body["spec"]["runPolicy"]["suspend"],
            body["spec"]["pytorchReplicaSpecs"],
        )
        templates = [] if suspend else [replica["template"] for replica in replicas.values()]
        phases = self._keep_pods(body, body["metadata"]["name"], templates)
        done, failed = phases == {"Succeeded"}, "Failed" in phases and not suspend
        self._report(body, _conditions(Suspended=suspend, Succeeded=done, Failed=failed))

    def _rayjob(self, body):
        suspend, cluster = body["spec"]["suspend"], body["spec"]["rayClusterSpec"]
        name = f"{body['metadata']['name']}-cluster"
        templates = [cluster["headGroupSpec"]["template"]]
        templates += [cluster["workerGroupSpecs"][0]["template"]] * 2
        phases = self._keep_pods(body, name, [] if suspend else templates)
        state = "Suspended" if suspend else "Complete" if phases == {"Succeeded"} else "Running"
        self._report(body, {"jobDeploymentStatus": state, "rayClusterName": name})

    def _keep_pods(self, body, name, templates):
        """Make a pod of each template or, with none, delete all. Return the pods' phases."""
        path, label = path_of("pods", NAMESPACE), KINDS[body["kind"]].pod_label
        pods = self._api.items(path, {"labelSelector": f"{label}={name}"})
        for pod in () if templates else pods:
            self._api.delete(f"{path}/{pod['metadata']['name']}", gracePeriodSeconds=0)
        for index, template in enumerate(templates if len(pods) < len(templates) else ()):
            labels = template.get("metadata", {}).get("labels", {}) | {label: name}
            metadata = _child_of(body, f"{name}-{index}", labels)
            self._api.create(path, {"metadata": metadata, "spec": template["spec"]})
        return {pod["status"]["phase"] for pod in pods}

    def _report(self, body, status):
        if body.get("status") != status:
            path = collection_path(KINDS[body["kind"]], NAMESPACE)
            self._api.patch(f"{path}/{body['metadata']['name']}/status", {"status": status})


def _conditions(**statuses):
    return {"conditions": [{"type": kind, "status": str(on)} for kind, on in statuses.items()]}


def _child_of(body, name, labels):
    owner = {key: body[key] for key in ("apiVersion", "kind")} | {"controller": True}
    owner |= {key: body["metadata"][key] for key in ("name", "uid")}
    return {"name": name, "labels": labels, "ownerReferences": [owner]}


@contextmanager
def running_operators(lab, folder, runtime_pod):
    """Install the kinds, run their stand-in, and afterwards delete their objects."""
    definitions = [definition(name, kind, schema_of(name)) for name, kind in KINDS.items()]
    account = {"kind": "ServiceAccount", "name": "operators", "namespace": "default"}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"}
    binding = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding"}
    binding |= {"metadata": {"name": "operators"}, "roleRef": role, "subjects": [account]}
    metadata = {"name": "operators", "namespace": "default"}
    made = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}
    listed = {"apiVersion": "v1", "kind": "List", "items": [*definitions, made, binding]}
    lab.kubectl("apply", "--server-side", "-f", "-", stdin=json.dumps(listed))
    lab.kubectl("wait", "--for=condition=Established", "crd", "--all")
    token = lab.kubectl("create", "token", "operators").strip()
    kubeconfig = lab.write_kubeconfig(folder / "operators.conf", token=token)
    api = KubernetesApi(lambda: sign_in(kubeconfig, None))
    operators = Operators(api, runtime_pod)
    thread = threading.Thread(target=operators.run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        operators.stopping.set()
        thread.join()
        for kind in KINDS.values():
            api.delete(collection_path(kind, NAMESPACE))
        api.close()
