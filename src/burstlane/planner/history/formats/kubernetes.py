"""Reads pods, from `kubectl get pods -o json` or the API."""

import math
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np

from burstlane.formats.kubernetes_pods import requests_by_phase
from burstlane.model.errors import InputError
from burstlane.planner.history.cells.sheet import Sheet
from burstlane.planner.history.findings import Findings, counted, listed
from burstlane.planner.history.formats.documents import dig, objects_at, table_of_records, text_of
from burstlane.planner.history.formats.job_tables import read_jobs
from burstlane.planner.history.options import ReadOptions

Json = dict[str, Any]

_WHOLE_GPU = re.compile(
    r".*[/-]v?gpu(?:\.shared)?|gpu\.intel\.com/(?:i915|xe)|habana\.ai/gaudi"
    r"|nvidia\.com/(?!mig|.*(?:mem|cores|priority|rdma|dev|nic))\w*[A-Za-z]\d{1,4}\w*"
)
_MIG_SLICES = re.compile(r"nvidia\.com/mig-(\d)g\..*")
_SLICES_IN_A_GPU = 7
_TEAM_LABELS = ("team", "kueue.x-k8s.io/queue-name", "runai/queue", "project", "vcName")
_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "k8s.amazonaws.com/accelerator",
    "accelerator",
    "gpuType",
)
_SERVING_OWNERS = ("ReplicaSet", "Deployment", "DaemonSet")
_INSTANT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\S*")


def is_object(record: Json) -> bool:
    record = _unwrapped(record)
    is_typed = "apiVersion" in record or isinstance(record.get("spec", record.get("status")), dict)
    return is_typed and isinstance(record.get("metadata"), dict)


def read_pods(records: list[Json], options: ReadOptions, findings: Findings) -> None:
    """Add each pod that holds a GPU to the findings, as a job."""
    objects = [_unwrapped(record) for record in records]
    pods = [item for item in objects if text_of(item.get("kind")).lower() in ("", "pod")]
    if others := sorted({text_of(item.get("kind")) for item in objects} - {"", "Pod", "pod"}):
        if not pods:
            raise InputError(
                f"{findings.name} holds no pods, only: {listed(others)}. "
                "Export them with: kubectl get pods --all-namespaces -o json"
            )
        findings.note(f"Only pods are read, not: {listed(others)}.")
    rows = [_row(pod, findings) for pod in pods]
    table = table_of_records(findings.name, rows, line_word="pod")
    latest = max((_latest_time(pod) for pod in pods), default=0.0)
    sheet = Sheet(table, options.for_fixed_format(), findings)
    with_gpus = np.array([float(row["gpus"]) > 0 for row in rows])
    sheet.keep(with_gpus)
    if not with_gpus.all():
        findings.note(f"Not counted: {counted((~with_gpus).sum(), 'pod')} with no GPU.")
    read_jobs(sheet, seen_until=latest)
    findings.format, findings.columns = "Kubernetes pods", {}
    findings.figures["pods"] = len(pods)
    findings.figures["gpu_pods_not_started"] = sum(row["state"] == "pending" for row in rows)
    findings.note("Kubernetes forgets deleted pods, so a pod list may leave out finished work.")


def _unwrapped(record: Json) -> Json:
    """Return the object inside a watch event, or the record itself if it is no event."""
    inner = record.get("object")
    return inner if isinstance(inner, dict) else record


def _row(pod: Json, findings: Findings) -> dict[str, str]:
    """Return a pod as a row of a table of jobs."""
    containers = objects_at(pod, "spec", "containers")
    inits = objects_at(pod, "spec", "initContainers")
    name = "/".join(text_of(dig(pod, "metadata", key)) for key in ("namespace", "name"))
    try:
        gpus = _gpus_held(containers, inits)
    except ValueError as error:
        raise InputError(f"{findings.name}, pod {name}: {error}. Correct it.") from None
    if not gpus.is_integer():
        findings.note("A MIG slice counts as its share of a GPU's seven.")
    if dig(pod, "spec", "resourceClaims"):
        findings.warn(
            "GPUs that pods get through resourceClaims are not in a pod list, nor counted."
        )
    holders = [item for item in containers if _gpus(item)] or [
        item for item in inits if _gpus(item)
    ]
    created = text_of(dig(pod, "metadata", "creationTimestamp"))
    start, end, state = _run_of(pod, holders, findings) if gpus else ("", "", "")
    owners = {
        text_of(owner.get("kind")) for owner in objects_at(pod, "metadata", "ownerReferences")
    }
    return {
        "id": text_of(dig(pod, "metadata", "uid")) or name,
        "name": _workload_name(pod),
        "time_limit_s": text_of(dig(pod, "spec", "activeDeadlineSeconds")),
        "submit": created,
        "start": start,
        "end": end,
        "state": state,
        "gpus": str(gpus),
        "team": _label(pod, _TEAM_LABELS) or text_of(dig(pod, "metadata", "namespace")),
        "workload_type": "" if owners.isdisjoint(_SERVING_OWNERS) else "service",
        "gpu_model": _label(pod, _MODEL_LABELS),
    }


def _workload_name(pod: Json) -> str:
    """Return the name of the Job or other object that made the pod, or else the pod's own."""
    names = [owner.get("name") for owner in objects_at(pod, "metadata", "ownerReferences")]
    return text_of(names[0] if names else dig(pod, "metadata", "name"))


def _gpus_held(containers: list[Json], inits: list[Json]) -> float:
    return max(requests_by_phase(containers, inits, _gpus, math.fsum))


def _gpus(container: Json) -> float:
    """Return the GPUs that a container requests. A MIG slice counts as a fraction of one."""
    # A GPU is usually in both, and then they must be equal.
    amounts: Json = {}
    for part in ("requests", "limits"):
        if isinstance(found := dig(container, "resources", part), dict):
            amounts |= found
    total = 0.0
    for resource, amount in amounts.items():
        slices = _MIG_SLICES.fullmatch(resource)
        if slices or _WHOLE_GPU.fullmatch(resource[:300]):
            number = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)(m?)", text_of(amount))
            if number is None:
                raise ValueError(f"{resource} is {amount!r}, which is not a number of GPUs")
            share = int(slices[1]) / _SLICES_IN_A_GPU if slices else 1
            total += float(number[1]) * share / (1000 if number[2] else 1)
    return total


def _run_of(pod: Json, holders: list[Json], findings: Findings) -> tuple[str, str, str]:
    """Return a pod's start, end and state, going by its GPU containers.

    The pod's own phase can lag behind them.
    """
    names = {text_of(container.get("name")) for container in holders}
    statuses = objects_at(pod, "status", "containerStatuses")
    starts, ends = [], []
    for status in statuses + objects_at(pod, "status", "initContainerStatuses"):
        if text_of(status.get("name")) not in names:
            continue
        runs = (
            dig(status, "state", "running"),
            dig(status, "state", "terminated"),
            dig(status, "lastState", "terminated"),
        )
        # A container that never ran, or was lost with its node, has no start or one in 1970.
        run = next(
            (run for run in runs if text_of(dig(run, "startedAt"))[:4] not in ("", "1970")), None
        )
        if run is not None:
            starts.append(text_of(run["startedAt"]))
            ends.append(text_of(run.get("finishedAt")))
        if text_of(status.get("restartCount")) not in ("", "0", "0.0"):
            findings.note("A container that restarted counts for its latest run only.")
    if not starts:
        return "", "", "pending"
    if all(ends):
        return min(starts), max(ends), "ended"
    if dig(pod, "status", "phase") in ("Failed", "Succeeded"):
        return min(starts), max(_times_in(pod.get("status")), default=""), "ended"
    return min(starts), "", "running"


def _label(pod: Json, keys: tuple[str, ...]) -> str:
    places = (dig(pod, "metadata", "labels"), dig(pod, "spec", "nodeSelector"))
    return next((text for key in keys for at in places if (text := text_of(dig(at, key)))), "")


def _latest_time(pod: Json) -> float:
    times = _times_in([pod.get("status"), dig(pod, "metadata", "creationTimestamp")])
    with suppress(ValueError):
        return datetime.fromisoformat(max(times)).timestamp()
    return 0.0


def _times_in(value: Any) -> list[str]:
    times, unseen = [], [value]
    while unseen:
        item = unseen.pop()
        if isinstance(item, dict | list):
            unseen += item.values() if isinstance(item, dict) else item
        elif isinstance(item, str) and item.endswith("Z") and _INSTANT.fullmatch(item):
            times.append(item)
    return times
