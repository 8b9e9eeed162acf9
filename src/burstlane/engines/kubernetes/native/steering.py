"""This module suspends a native object, and resumes it with other scheduling fields.

Every kind lets those fields change only while it is suspended. Kueue's objects are never touched.
"""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from burstlane.engines.engine import OrderRefusedError
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import Json, KubernetesApi, path_of
from burstlane.engines.kubernetes.native.objects import NativeObject, PodGroup, read_native
from burstlane.engines.kubernetes.native.watches import NativeWatches
from burstlane.engines.kubernetes.placement import narrowed
from burstlane.model.errors import BurstlaneError

Found = TypeVar("Found")

GONE = "It has ended in the cluster, or was deleted. Create it again."
KUEUES = "Kueue decides when it runs, so burstlane only meters it."
SCHEDULING = ("affinity", "nodeSelector", "tolerations")
_RUN_MARKS = (marks.OWNER, marks.RUN)
_PATCH_MANAGER = "burstlane/placement"
_CONTROLLER_S = 20


class Steering:
    """This class makes every change to a native object."""

    def __init__(self, api: KubernetesApi, watches: NativeWatches) -> None:
        self._api, self._watches = api, watches

    def find(self, object_id: str) -> NativeObject | None:
        """Return the object with this id as the API server has it now, or None if it is gone."""
        namespace, name, _, kind = f"{object_id}/Job".split("/")[:4]
        found = self._watches.now(kind, namespace, name)
        return found if found and found.id == object_id else None

    def with_templates(self, native: NativeObject) -> NativeObject | None:
        """Return the object that holds its pod templates, or None if that is yet to be made."""
        if not native.kind.runtime_patches:
            return native
        made = self._watches.now("JobSet", native.namespace, native.name)
        return made if made and made.controller and made.controller[2] == native.uid else None

    def hold(self, native: NativeObject, mark: str | None = None) -> None:
        """Suspend the object. With `mark`, also give it the label that hands it to burstlane."""
        if native.is_kueues or native.finished or (native.suspended and not mark):
            return
        metadata: Json = {"uid": native.uid} | ({"labels": {marks.ADOPT: mark}} if mark else {})
        self._api.patch(native.path, {"metadata": metadata} | _suspension(native, True))

    def hold_and_wait(self, native: NativeObject) -> NativeObject:
        """Suspend the object, and return it once its controller has begun to end all its pods."""

        def suspended() -> NativeObject | None:
            if (found := self.find(native.id)) is None or found.finished:
                raise OrderRefusedError(GONE)
            if found.is_kueues:
                raise OrderRefusedError(KUEUES)
            return found if found.suspended and found.passes_any(found.kind.suspended) else None

        self.hold(native)
        return _awaited(suspended, f"has not suspended {native.kind_name} {native.name} yet")

    def resume(
        self,
        native: NativeObject,
        place: Callable[[Sequence[PodGroup], list[Json]], list[Json]],
        run_marks: dict[str, str],
    ) -> None:
        """Resume the object. `place` turns the groups' original scheduling fields into new ones.

        With no `run_marks` it is let go, and loses every mark of ours.
        """
        if native.is_kueues:
            raise OrderRefusedError(KUEUES)
        if native.edited or not native.suspended:
            native = self.hold_and_wait(native)
        if native.kind_name == "Job" and "startTime" in native.status:
            self._api.patch(f"{native.path}/status", {"status": {"startTime": None}})
        if (holder := self.with_templates(native)) is None:
            raise BurstlaneError(f"{native.kind_name} {native.name} has no JobSet yet.")
        groups = holder.groups()
        originals = original_scheduling(native, groups)
        wanted = place(groups, originals)
        self._set_templates(native, groups, wanted, run_marks, originals)
        if native.kind.runtime_patches:
            holder = self._await_patched_jobset(native, run_marks)
        if not holder.kind.affinity:
            self._delete_outdated_jobs(holder, wanted, run_marks)
        metadata: Json = {"uid": native.uid, "annotations": run_marks}
        if not run_marks:
            metadata["annotations"] = dict.fromkeys((*_RUN_MARKS, marks.ORIGINAL))
            metadata["labels"] = {marks.ADOPT: None}
        self._api.patch(native.path, {"metadata": metadata} | _suspension(native, False))

    def _set_templates(
        self,
        native: NativeObject,
        groups: Sequence[PodGroup],
        wanted: Sequence[Json],
        run_marks: dict[str, str],
        originals: Sequence[Json],
    ) -> None:
        """Change the templates and note the originals, in one call so that neither comes alone."""
        saved = json.dumps(originals[0] if len(originals) == 1 else originals)
        steps = [{"op": "test", "path": "/metadata/uid", "value": native.uid}]
        steps.append(
            _add(("metadata", "annotations"), native.annotations | {marks.ORIGINAL: saved})
        )
        if native.kind.runtime_patches:
            patches = _runtime_patches(native, groups, wanted, run_marks)
            steps.append(_add(("spec", "runtimePatches"), patches))
        else:
            for group, scheduling in zip(groups, wanted, strict=True):
                steps.append(_add(group.steps, _placed(group.template, scheduling, run_marks)))
        patched = self._api.patch_in_steps(native.path, steps)
        if patched is None:
            raise OrderRefusedError(GONE)
        if native.kind.runtime_patches and "runtimePatches" not in patched["spec"]:
            # The API server drops a field that the kind lacks, and it would then run anywhere.
            raise OrderRefusedError(
                "This cluster's TrainJobs have no `runtimePatches`. Upgrade Kubeflow Trainer."
            )

    def _await_patched_jobset(
        self, native: NativeObject, run_marks: dict[str, str]
    ) -> NativeObject:
        def patched() -> NativeObject | None:
            made = self.with_templates(native)
            runs = (
                {_labels(group.template).get(marks.RUN) for group in made.groups()} if made else 0
            )
            return made if runs == {run_marks.get(marks.RUN)} else None

        return _awaited(patched, f"has not changed the JobSet of {native.name} yet")

    def _delete_outdated_jobs(
        self, parent: NativeObject, wanted: Sequence[Json], run_marks: dict[str, str]
    ) -> None:
        """Delete the suspended Jobs that have fields which must go, so that they are made anew.

        When a JobSet resumes, its controller adds to its Jobs' fields and removes none.
        """
        keys = {key for scheduling in wanted for key in scheduling["nodeSelector"] or ()}
        is_rented = any(map(tolerates_rented_nodes, wanted))
        label = "=".join(parent.pod_label)
        for body in self._api.items(path_of("jobs", parent.namespace), {"labelSelector": label}):
            job, template = (
                read_native("Job", self._watches.kinds["Job"], body),
                body["spec"]["template"],
            )
            is_outdated = (
                not keys >= template["spec"].get("nodeSelector", {}).keys()
                or (tolerates_rented_nodes(template["spec"]) and not is_rented)
                or (marks.RUN in _labels(template) and not run_marks)
            )
            is_its_own = job.controller and job.controller[2] == parent.uid
            if is_outdated and is_its_own and not job.finished:
                options = {"propagationPolicy": "Background", "preconditions": {"uid": job.uid}}
                self._api.delete(job.path, **options)


def tolerates_rented_nodes(pod_spec: Json) -> bool:
    return any(
        entry.get("key") == marks.RENTED_TAINT for entry in pod_spec.get("tolerations") or ()
    )


def original_scheduling(native: NativeObject, groups: Sequence[PodGroup]) -> list[Json]:
    """Return each group's scheduling fields as the object's owner wrote them.

    The owner can edit our annotation, so it counts only if it has the shape that we gave it.
    """
    with suppress(KeyError, ValueError, TypeError, AttributeError, RecursionError):
        saved = json.loads(native.annotations[marks.ORIGINAL])
        pairs = zip(saved if len(groups) > 1 else [saved], groups, strict=True)
        return [_checked(fields) for fields, _ in pairs]
    return [{key: group.spec.get(key) for key in SCHEDULING} for group in groups]


def _checked(fields: Json) -> Json:
    narrowed(fields["affinity"] or {}, [])
    tolerates_rented_nodes(fields)
    if not all(isinstance(value, str) for value in (fields["nodeSelector"] or {}).values()):
        raise TypeError
    return {key: fields[key] for key in SCHEDULING}


def _placed(template: Json, scheduling: Json, run_marks: dict[str, str]) -> Json:
    """Return the template with these scheduling fields, and with these marks in place of ours."""
    labels = {key: value for key, value in _labels(template).items() if key not in _RUN_MARKS}
    spec = {
        key: value for key, value in (template["spec"] | scheduling).items() if value is not None
    }
    metadata = (template.get("metadata") or {}) | {"labels": labels | run_marks}
    return template | {"metadata": metadata, "spec": spec}


def _runtime_patches(
    native: NativeObject,
    groups: Sequence[PodGroup],
    wanted: Sequence[Json],
    run_marks: dict[str, str],
) -> list[Json]:
    """Return a TrainJob's patches with ours last, so that no other overrides it."""
    jobs = []
    for group, scheduling in zip(groups, wanted, strict=True):
        pod = _placed({"spec": {}}, scheduling | {"affinity": None}, run_marks)
        jobs.append({"name": group.name, "template": {"spec": {"template": pod}}})
    runtime = {"template": {"spec": {"replicatedJobs": jobs}}}
    patches = native.spec.get("runtimePatches") or ()
    theirs = [patch for patch in patches if patch.get("manager") != _PATCH_MANAGER]
    return [*theirs, {"manager": _PATCH_MANAGER, "trainingRuntimeSpec": runtime}]


def _labels(template: Json) -> dict[str, str]:
    return (template.get("metadata") or {}).get("labels") or {}


def _add(steps: Sequence[str], value: object) -> Json:
    escaped = (step.replace("~", "~0").replace("/", "~1") for step in steps)
    return {"op": "add", "path": "/" + "/".join(escaped), "value": value}


def _suspension(native: NativeObject, suspend: bool) -> Json:
    """Return the merge patch that sets the object's suspend flag."""
    *parents, flag = native.kind.suspend.split(".")
    patch: Json = {flag: suspend}
    for key in reversed(parents):
        patch = {key: patch}
    return patch


def _awaited(look: Callable[[], Found | None], complaint: str) -> Found:
    deadline = time.monotonic() + _CONTROLLER_S
    while (found := look()) is None:
        if time.monotonic() > deadline:
            raise BurstlaneError(f"Its controller {complaint}. Check that it is running.")
        time.sleep(0.1)
    return found
