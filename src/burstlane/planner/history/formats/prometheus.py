"""Reads replies to a Prometheus range query: GPU counts, GPUs' utilisation, or requests."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from burstlane.formats.tabular.tables import squash
from burstlane.model.errors import InputError, near_miss
from burstlane.planner.history.cells.sheet import MAX_GPUS
from burstlane.planner.history.cells.times import LATEST
from burstlane.planner.history.cells.utilisation import FULL_SCALE, full_scale
from burstlane.planner.history.curve import Floats
from burstlane.planner.history.findings import Findings, Level, Measure, Readings, counted, listed
from burstlane.planner.history.formats.documents import dig, text_of
from burstlane.planner.history.options import ReadOptions
from burstlane.planner.history.samples import sample_widths, warn_of_gaps

Kind = Measure | Literal["utilisation", "spare"]

_KINDS: dict[str, Kind] = {"gpus": "running", "utilisation": "utilisation", "requests": "requests"}
# The first that matches a word of the metric's name, or its state, says what a count of GPUs is.
_STATES: dict[Kind, set[str]] = {
    "pending": {"pending", "queued", "waiting"},
    "spare": {"idle", "free", "available", "down", "drain", "drained", "draining", "other"}
    | {"mixed", "unknown", "error", "fail", "maint", "reserved", "planned", "unallocated"},
    "running": {
        "alloc",
        "allocated",
        "used",
        "use",
        "running",
        "busy",
        "requests",
        "limits",
        "usage",
    },
    "capacity": {"total", "capacity", "allocatable", "count"},
}
_NOT_A_COUNT = re.compile(r"mem|bytes|temp|power|watt|clock|seconds|ratio|util|percent|energy|fan")
_DEVICE_LABELS = ("UUID", "uuid", "gpu_uuid", "gpu", "minor_number", "device", "gpu_id")
_HOST_LABELS = ("Hostname", "hostname", "node", "instance")
_TEAM_LABELS = ("team", "account", "exported_namespace", "namespace", "cluster_queue", "partition")
_SAY_WHICH = "If it is one of these, pass --metric gpus, utilisation or requests."


@dataclass(frozen=True, eq=False)
class _Samples:
    """One series of a reply, with its labels."""

    labels: dict[str, str]
    time: Floats
    value: Floats

    @property
    def metric(self) -> str:
        return self.labels.get("__name__", "")

    def label(self, *keys: str) -> str:
        return next((self.labels[key] for key in keys if self.labels.get(key)), "")


def results_in(document: Any, name: str, depth: int = 4) -> list[Any] | None:
    """Return a reply's series, with or without its envelope, or None if it is not a reply."""
    if dig(document, "status") == "error" and dig(document, "errorType"):
        reason = text_of(document.get("error"))[:200]
        raise InputError(f"{name} is an error from Prometheus: {reason!r}. Run the query again.")
    if dig(document, "resultType") and isinstance(result := document.get("result"), list):
        return result
    if not isinstance(document, dict | list):
        return None
    items = document if isinstance(document, list) else [document]
    if items and isinstance(dig(items[0], "metric"), dict):
        return items
    # Scripts wrap replies in their own ways, such as one under each query's name.
    if isinstance(document, dict):
        inside = [part for part in document.values() if isinstance(part, dict | list)]
    else:
        is_of_replies = depth and items and results_in(items[0], name, depth - 1) is not None
        inside = items if is_of_replies else []
    found = [results_in(part, name, depth - 1) for part in inside if depth]
    replies = [reply for reply in found if reply is not None]
    return [series for reply in replies for series in reply] if replies else None


def read_results(results: list[Any], options: ReadOptions, findings: Findings) -> None:
    """Add the series that measure GPUs or requests to the findings."""
    everything = [_samples(item, number, findings) for number, item in enumerate(results, 1)]
    findings.format, findings.dated = "Prometheus range reply", True
    findings.rows = sum(len(series.time) for series in everything)
    findings.figures |= {"series": len(everything), "samples": findings.rows}
    if not findings.rows:
        raise InputError(f"{findings.name} has no samples. Check the query and its period.")
    by_kind = _chosen([series for series in everything if len(series.time)], options, findings)
    if utilisation := by_kind.pop("utilisation", None):
        findings.readings = _readings(utilisation, options, findings)
    if "capacity" not in by_kind and "spare" in by_kind:
        by_kind["capacity"] = by_kind["spare"] + by_kind.get("running", [])
    instants = np.unique(np.concatenate([series.time for series in everything]))
    if by_kind:
        warn_of_gaps(np.diff(instants), findings)
    for kind, members in by_kind.items():
        if kind != "spare" and kind != "utilisation":
            findings.levels += [_level(series, kind, instants, findings) for series in members]


def _samples(item: Any, number: int, findings: Findings) -> _Samples:
    """Check one series, and return its samples in order of time, less those with no value."""
    where = f"{findings.name}, series {number}"
    pairs = dig(item, "values")
    if pairs is None:
        raise InputError(
            f"{where}, has one moment and no `values`. Ask /api/v1/query_range, not /api/v1/query."
        )
    try:
        time, value = np.array(pairs, float).reshape(len(pairs), 2).T
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"{where}: `values` is not all [time, number]. Export it again.") from None
    time = time / 1000 if len(time) and time.min() > LATEST else time
    if not ((time >= 0) & (time <= LATEST)).all():
        raise InputError(f"{where}: its times are not Unix seconds. Export it again.")
    if not (known := np.isfinite(value)).all():
        findings.warn(
            f"Left out {counted((~known).sum(), 'sample')} with no value in series {number}."
        )
    labels = item["metric"] if isinstance(item.get("metric"), dict) else {}
    time, first = np.unique(time[known], return_index=True)
    return _Samples({key: text_of(text) for key, text in labels.items()}, time, value[known][first])


def _chosen(
    everything: list[_Samples], options: ReadOptions, findings: Findings
) -> dict[Kind, list[_Samples]]:
    """Return the series to read, by what they measure.

    Only one metric is read for each measure, since two may describe the same GPUs.
    """
    names = sorted({series.metric for series in everything})
    told = _KINDS.get(options.metric or "")
    if options.metric and not told:
        if options.metric not in names:
            suggestion = near_miss(options.metric, [*filter(None, names), *_KINDS])
            raise InputError(f"{findings.name} has no metric {options.metric!r}. {suggestion}")
        everything = [series for series in everything if series.metric == options.metric]
    by_kind: dict[Kind, list[_Samples]] = {}
    for series in everything:
        kind = _kind_of(series)
        if told and len(names) == 1 and not (told == "running" and kind in _STATES):
            kind = told
        elif kind is None and not series.metric and _may_be_a_count(series):
            kind = "running"
        if kind is not None:
            by_kind.setdefault(kind, []).append(series)
    if by_kind.keys() <= {"spare"}:
        shown = listed([name or "a query with no metric name" for name in names])
        raise InputError(
            f"{findings.name} holds {shown}, which is not known to be GPUs in use, their "
            f"utilisation or requests. {_SAY_WHICH}"
        )
    for kind, members in by_kind.items():
        best = min((series.metric for series in members), key=_preference)
        if kind != "spare":
            by_kind[kind] = members = [series for series in members if series.metric == best]
            states = sorted({series.label("state") for series in members} - {""})
            shown = (best or "the query") + (f", state {listed(states)}" if states else "")
            findings.columns["gpus" if kind == "running" else kind] = shown
    read = {series.metric for members in by_kind.values() for series in members}
    if unread := [name or "(unnamed)" for name in names if name not in read]:
        findings.note(f"Not read: {listed(unread)} (--metric NAME chooses).")
    if any(name.startswith("kube_pod_container_resource") for name in read):
        findings.warn(
            "This metric includes waiting and finished pods. Keep only the Running phase."
        )
    if "" in read and not told:
        findings.warn(
            "The reply names no metric, so it is read as a count of GPUs (--metric changes that)."
        )
    return by_kind


def _preference(metric: str) -> tuple[int, str]:
    known = list(FULL_SCALE)
    return (known.index(squash(metric)) if squash(metric) in known else len(known)), metric


def _kind_of(series: _Samples) -> Kind | None:
    """Return what a series measures, going by its name and labels, or None if it is unknown."""
    name = series.metric.lower()
    if squash(name) in FULL_SCALE or (
        re.search(r"gpu_util|utili[sz]ation_gpu", name) and series.label(*_DEVICE_LABELS)
    ):
        return "utilisation"
    resource = series.label("resource").lower()
    state = series.label("state", "status").lower()
    if "gpu" in name + resource or (state and not name):
        if _NOT_A_COUNT.search(name + resource) or (resource and "gpu" not in resource):
            return None
        words = {state} if state else set(re.split(r"[_:]", name))
        return next((kind for kind, known in _STATES.items() if words & known), None)
    return "requests" if re.search(r"request\w*_(?:total|count)$", name) else None


def _may_be_a_count(series: _Samples) -> bool:
    resource = series.label("resource")
    is_whole = bool((series.value % 1 == 0).all())
    return is_whole and not series.label(*_DEVICE_LABELS, "state") and "gpu" in (resource or "gpu")


def _readings(members: list[_Samples], options: ReadOptions, findings: Findings) -> Readings:
    """Return the samples of single GPUs' utilisation, with the team that held each GPU."""
    metric = members[0].metric
    values = np.concatenate([series.value for series in members])
    stated = FULL_SCALE.get(squash(metric))
    shares = values / full_scale(values, stated, options.utilisation_unit, metric, findings)
    # DCGM marks a reading that it could not take with a huge number.
    sound = (shares >= 0) & (shares <= 1.001)
    if sound.mean() < 0.9:
        raise InputError(
            f"{findings.name}: a utilisation of {values[~sound][0]:g} is out of range. "
            "Query each GPU's own, not a sum, or pass --utilisation-unit."
        )
    if not sound.all():
        findings.warn(f"Left out {counted((~sound).sum(), 'sample')} outside 0 to 100%.")
    lengths = [len(series.time) for series in members]

    def for_each_sample(texts: list[str]) -> np.ndarray:
        return np.repeat(np.array(texts, object), lengths)[sound]

    holders = [_holder(series) for series in members]
    return Readings(
        device=for_each_sample([_device(series) for series in members]),
        time=np.concatenate([series.time for series in members])[sound],
        utilisation=shares[sound],
        holder=for_each_sample(holders) if any(holders) else None,
        gpu_model=Counter(series.label("modelName") for series in members).most_common(1)[0][0],
    )


def _device(series: _Samples) -> str:
    """Return a name for the series' GPU.

    A GPU starts a new series whenever its pod changes, so only some labels identify it.
    """
    if uuid := series.label("UUID", "uuid", "gpu_uuid"):
        return f"/{uuid}"
    index = series.label(*_DEVICE_LABELS)
    return f"{series.label(*_HOST_LABELS)}/{index}" if index else str(sorted(series.labels.items()))


def _holder(series: _Samples) -> str:
    # When Prometheus adds the exporter's own pod and namespace, the workload's become exported_*.
    if series.label("exported_pod"):
        return series.label("exported_namespace") or "default"
    if series.label("pod") and not re.search(r"dcgm|exporter", series.label("pod")):
        return series.label("namespace") or "default"
    return "hpc" if series.label("hpc_job") else ""


def _level(series: _Samples, measure: Measure, instants: Floats, findings: Findings) -> Level:
    """Return a series as a level over time. A counter of requests becomes a rate."""
    time, value = series.time, series.value
    if measure == "requests" and re.search(r"_(?:total|count)$", series.metric):
        # A counter only rises, until its process restarts and it begins again from zero.
        rise = np.where(np.diff(value) < 0, value[1:], np.diff(value))
        value, widths = np.append(rise / np.diff(time), 0), np.diff(time, append=time[-1])
    else:
        widths = sample_widths(time, instants, instants[-1])
    if not ((value >= 0) & (value <= MAX_GPUS)).all():
        raise InputError(
            f"{findings.name}: {series.metric or 'the query'} runs from {value.min():g} to "
            f"{value.max():g}, which is out of range. Check the query."
        )
    label = str(sorted(series.labels.items()))
    return Level(label, measure, time, value, widths, series.label(*_TEAM_LABELS))
