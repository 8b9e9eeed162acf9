"""This module adopts the Jobs that people create suspended, with our label.

They run as written, on the nodes that we choose. Kubernetes lets a suspended Job's scheduling
fields change while it has no start time.
"""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

from burstlane.engines.engine import Order, OrderRefusedError, Run
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import Json, path_of
from burstlane.engines.kubernetes.cluster import Cluster, KubernetesListing
from burstlane.engines.kubernetes.inventory import gpus_named, model_labels
from burstlane.engines.kubernetes.objects import KubernetesJob, condition, read_job, requests_of
from burstlane.engines.kubernetes.outcomes import Outcomes
from burstlane.engines.kubernetes.placement import REQUIRED, PodPlacement, narrowed
from burstlane.engines.kubernetes.volumes import innermost
from burstlane.model.config.config import Config
from burstlane.model.config.kubernetes import PREFIX, KubernetesPool
from burstlane.model.errors import BurstlaneError
from burstlane.model.survey import MemberState, NativeJob

_SCHEDULING = ("affinity", "nodeSelector", "tolerations")
_OUR_ANNOTATIONS = (marks.OWNER, marks.RUN, marks.ORIGINAL)
_PORTABLE_VOLUMES = {"emptyDir", "configMap", "secret", "projected", "downwardAPI", "image"}
_TRUE_OF_ANY_NODE = {"kubernetes.io/os": "linux"}
_SUSPENSION_S = 20


class Adoption:
    """This class finds one pool's marked Jobs, and resumes and suspends them."""

    def __init__(
        self,
        cluster: Cluster,
        config: Config,
        ours: marks.Marks,
        placement: PodPlacement,
        teams: Mapping[str, list[str]],
    ) -> None:
        self._cluster, self._marks, self._placement, self._teams = cluster, ours, placement, teams
        self._pool = config.pool_as(ours.pool, KubernetesPool)
        settings = self._settings = self._pool.kubernetes
        same_cluster = [
            name
            for name, pool in config.pools_of(KubernetesPool).items()
            if (pool.kubernetes.kubeconfig, pool.kubernetes.context)
            == (settings.kubeconfig, settings.context)
        ]
        self._label_values = {ours.pool, *(["true"] if same_cluster[0] == ours.pool else [])}

    def marked(self, seen: KubernetesListing) -> Iterator[KubernetesJob]:
        """Yield the unfinished Jobs in the teams' namespaces whose label addresses this pool."""
        for job in seen.marked.values():
            addressed = (
                job.labels[marks.ADOPT] in self._label_values and job.namespace in self._teams
            )
            if addressed and not (job.finished or job.deleting):
                yield job

    def describe(self, job: KubernetesJob) -> NativeJob:
        """Return a marked Job as a NativeJob, with workload keys taken from its annotations."""
        each = requests_of(job.pod_spec, self._settings.gpu_resource)
        original = _original(job)
        keys = self._placement_keys(job, original) | {
            name.removeprefix(PREFIX): value
            for name, value in job.annotations.items()
            if name.startswith(PREFIX) and name not in _OUR_ANNOTATIONS
        }
        # Anybody can write an annotation. The namespace says whose budget it is.
        teams, named = self._teams[job.namespace], keys.pop("team", None)
        width = job.spec.get("parallelism", 1)
        return NativeJob(
            id=job.id,
            name=job.name,
            state="held" if job.suspended else "running" if job.status.get("ready") else "queued",
            submitted_at=job.created_at,
            team=named if named in teams else teams[0],
            nodes=max(min(width, job.spec.get("completions") or width), 1),
            gpus=gpus_named(each.gpus, original["nodeSelector"] or {}, self._settings),
            millicpus=each.millicpus or 1,
            memory=each.memory,
            time_limit_s=job.spec.get("activeDeadlineSeconds"),
            keys=keys,
        )

    def find(self, job_id: str) -> KubernetesJob | None:
        """Return the Job with this id as the API server has it now, or None if it is gone."""
        namespace, name, _ = job_id.split("/")
        job = self._cluster.job_now(namespace, name)
        return job if job and job.id == job_id else None

    def states(self, run: Run, outcomes: Outcomes) -> tuple[MemberState, ...] | None:
        """Return the state of each member of an adopted run, or None if its Job is not this run.

        The Job keeps its own retries, so the run lasts as long as the Job and its nodes do.
        """
        assert run.adopted
        job = outcomes.seen.marked.get(run.adopted)
        if job is None or not self.is_released_as(job, run.key):
            job = self.find(run.adopted)
        pods = outcomes.seen.pods_by_run.get(run.key, [])
        live = [outcomes.of_pod(pod) for pod in pods if pod.live]
        running = [member for member in live if member.state == "running"]
        if job is None or job.deleting:
            whole = MemberState("ended", error="its Job was deleted")
        elif not self.is_released_as(job, run.key):
            return None
        elif job.finished:
            whole = _result(job, [outcomes.of_pod(pod) for pod in pods if pod.phase == "Failed"])
        elif job.suspended:
            whole = MemberState("ended", stopped="preempted")
        elif outcomes.lost_a_rented_node(run) or any(member.stopped == "lost" for member in live):
            return (MemberState("ended", stopped="lost"),) * run.size
        elif error := next((member for member in live if member.error), None):
            return (error,) * run.size
        elif running or any(pod.node for pod in pods):
            whole = MemberState("running")
        else:
            return (next(iter(live), None) or outcomes.without_pod(job),) * run.size
        return (*running, *[whole] * run.size)[: run.size]

    def is_released_as(self, job: KubernetesJob, key: str) -> bool:
        return self._marks.of_run(key).items() <= job.annotations.items()

    def release(self, order: Order, seen: KubernetesListing) -> None:
        """Resume an adopted Job on the nodes that the order allows. Repeating it does nothing."""
        run = order.run
        assert run.adopted
        job = self.find(run.adopted)
        if job and self.is_released_as(job, run.key):
            return
        if job is None or job.finished or job.deleting:
            raise OrderRefusedError("Its Job has ended or was deleted. Create it again.")
        if not job.suspended and marks.RUN not in job.annotations:
            raise OrderRefusedError("Its Job was resumed by hand, and runs without burstlane.")
        original = _original(job)
        wanted = dict(original)
        if run.nodes:
            # What picked out nodes at home would rule out the rented ones.
            affinity = {k: rules for k, rules in (original["affinity"] or {}).items() if "pod" in k}
            wanted |= {"affinity": affinity, "nodeSelector": None}
        requirements = self._placement.requirements(order, seen)
        annotations = self._marks.of_run(run.key) | {marks.ORIGINAL: json.dumps(original)}
        self._resume(job, self._confined(wanted, requirements, rented=bool(run.nodes)), annotations)

    def let_go(self, job: KubernetesJob) -> None:
        """Resume the Job on the pool's own nodes, and remove our marks from it for good."""
        self._resume(job, self._confined(_original(job), self._placement.at_home()), {})

    def hold(self, job: KubernetesJob) -> None:
        if not (job.suspended or job.finished):
            self._patch(job, {"metadata": {"uid": job.uid}, "spec": {"suspend": True}})

    def _confined(self, wanted: Json, requirements: list[Json], *, rented: bool = False) -> Json:
        """Return the scheduling fields, narrowed to nodes that meet the requirements."""
        theirs = wanted["tolerations"] or []
        added = [
            toleration
            for toleration in self._placement.tolerations(rented=rented)
            if toleration not in theirs
        ]
        affinity = narrowed(wanted["affinity"] or {}, requirements)
        return wanted | {"affinity": affinity, "tolerations": theirs + added}

    def _resume(self, job: KubernetesJob, scheduling: Json, annotations: dict[str, str]) -> None:
        """Resume the Job with these scheduling fields. With no annotations, it is let go."""
        if "startTime" in job.status or not job.suspended:
            job = self._rewind(job)
        template = {
            "metadata": {
                "labels": {label: annotations.get(label) for label in (marks.OWNER, marks.RUN)}
            },
            "spec": _merge_patch({key: job.pod_spec.get(key) for key in _SCHEDULING}, scheduling),
        }
        metadata: Json = {
            "uid": job.uid,
            "annotations": {name: annotations.get(name) for name in _OUR_ANNOTATIONS},
        }
        if not annotations:
            metadata["labels"] = {marks.ADOPT: None}
        self._patch(job, {"metadata": metadata, "spec": {"suspend": False, "template": template}})

    def hold_and_wait(self, job: KubernetesJob) -> KubernetesJob:
        """Suspend the Job, and return it once the Job controller has begun to end all its pods."""
        self.hold(job)
        deadline = time.monotonic() + _SUSPENSION_S
        while not (job.suspended and condition(job.status, "Suspended")) or job.status.get(
            "active"
        ):
            if time.monotonic() > deadline:
                raise BurstlaneError(f"The Job controller has not suspended {job.name} yet.")
            time.sleep(0.1)
            if (found := self.find(job.id)) is None or found.finished:
                raise OrderRefusedError("Its Job has ended or was deleted. Create it again.")
            job = found
        return job

    def _rewind(self, job: KubernetesJob) -> KubernetesJob:
        """Suspend a Job that has run and clear its start time, so that it can be moved."""
        job = self.hold_and_wait(job)
        path = f"{path_of('jobs', job.namespace, job.name)}/status"
        patched = self._cluster.api.patch(path, {"status": {"startTime": None}})
        return read_job(patched) if patched else job

    def _patch(self, job: KubernetesJob, changes: Json) -> None:
        self._cluster.api.patch(path_of("jobs", job.namespace, job.name), changes)

    def _placement_keys(self, job: KubernetesJob, original: Json) -> dict[str, str]:
        """Return the workload keys that keep a Job away from where its volumes or nodes are not."""
        settings, paths = self._settings, set()
        claims = {volume.claim: path for path, volume in settings.volumes.items()}
        known = {*model_labels(settings), *settings.node_selector}
        selector = (original["nodeSelector"] or {}).items() - _TRUE_OF_ANY_NODE.items()
        tied = any(key not in known for key, _ in selector) or "nodeName" in job.pod_spec
        tied |= REQUIRED in (original["affinity"] or {}).get("nodeAffinity", {})
        for volume in job.pod_spec.get("volumes", ()):
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            path = claims.get(claim) if claim else volume.get("hostPath", {}).get("path")
            if path and "," not in path and innermost(path, self._pool.mounts or ()):
                paths.add(path)
            elif not _PORTABLE_VOLUMES & volume.keys():
                tied = True
        keys = {"latency": "critical"} if tied else {}
        return keys | ({"paths": ",".join(sorted(paths))} if paths else {})


def is_on_rented_nodes(job: KubernetesJob) -> bool:
    return any(
        toleration.get("key") == marks.RENTED_TAINT
        for toleration in job.pod_spec.get("tolerations", ())
    )


def _original(job: KubernetesJob) -> Json:
    """Return the Job's scheduling fields as its owner wrote them.

    The owner can edit our annotation, so it counts only if it has the shape that we gave it.
    """
    with suppress(KeyError, ValueError, TypeError, AttributeError, RecursionError):
        saved = json.loads(job.annotations[marks.ORIGINAL])
        narrowed(saved["affinity"] or {}, [])
        texts = all(isinstance(value, str) for value in (saved["nodeSelector"] or {}).values())
        if texts and isinstance(saved["tolerations"], list | None):
            return {key: saved[key] for key in _SCHEDULING}
    return {key: job.pod_spec.get(key) for key in _SCHEDULING}


def _result(job: KubernetesJob, failures: list[MemberState]) -> MemberState:
    """Return how a finished Job ended, preferring a pod's own failure to the Job's message."""
    if (failed := condition(job.status, "Failed")) is None:
        return MemberState("ended", code=0)
    if failed.get("reason") == "DeadlineExceeded":
        return MemberState("ended", stopped="timeout")
    if own := next((member for member in failures if not member.stopped), None):
        return own
    return MemberState("ended", error=f"its Job failed: {failed.get('message', '')[:500]}")


def _merge_patch(old: Json, new: Json) -> Json:
    """Return the merge patch that turns `old` into `new`."""
    patch: Json = dict.fromkeys(old)
    for key, value in new.items():
        nested = isinstance(value, dict) and isinstance(old.get(key), dict)
        patch[key] = _merge_patch(old[key], value) if nested else value
    return patch
