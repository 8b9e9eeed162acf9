"""Sums a history up in figures that are ready for JSON."""

import math
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import numpy as np

from burstlane.model.units import HOUR
from burstlane.planner.history.curve import Curve
from burstlane.planner.history.records import History, Jobs, Series, Traffic

_DAY = 24 * HOUR
_FLOOR_SHARE = 0.7


def summarise(history: History) -> dict[str, Any]:
    """Return the `history` object of `burstlane plan --json`.

    docs/reference/histories.md defines each key.
    """
    demand = history.demand
    summary: dict[str, Any] = {
        "kind": history.kind,
        "gpu_jobs": None if history.jobs is None else len(history.jobs),
        "gpu_hours": _tidy(demand.hours),
        "peak_gpus": _tidy(demand.peak),
        **_window(demand),
    }
    if history.jobs is None and history.series is None and not demand.hours:
        # Processors or requests, with nothing to say how many make a GPU: unknown, not zero.
        summary |= dict.fromkeys(["gpu_hours", "peak_gpus", "mean_gpus", "floor_70"])
        demand = history.traffic.rate if history.traffic else demand
        summary["days"] = _tidy(demand.span_s / _DAY)
    is_dated = history.dated and demand.span_s > 0
    summary["start"] = _date(demand.start) if is_dated else None
    summary["end"] = _date(demand.end) if is_dated else None
    if history.series is not None:
        summary |= _of_series(history.series)
    if history.jobs is not None:
        summary |= _of_jobs(history.jobs, demand, history.has_starts)
    if history.traffic is not None:
        summary |= _of_traffic(history.traffic)
    summary |= {name: _tidy(value) for name, value in history.figures.items()}
    summary["files"] = [asdict(source) for source in history.sources]
    summary["notes"] = list(history.notes)
    summary["warnings"] = list(history.warnings)
    return summary


def _window(demand: Curve) -> dict[str, float]:
    return {
        "mean_gpus": _tidy(demand.mean),
        "floor_70": math.floor(demand.level_held(_FLOOR_SHARE)),
        "days": _tidy(demand.span_s / _DAY),
    }


def _of_jobs(jobs: Jobs, demand: Curve, has_starts: bool) -> dict[str, Any]:
    """Return the figures that only a history of jobs has."""
    gpu_hours = jobs.gpus * jobs.duration / HOUR
    last_submit = float(jobs.submit.max()) if len(jobs) else demand.start
    figures: dict[str, Any] = {
        "peak_gpus_from_submit": _tidy(jobs.demand(from_submit=True).peak),
        "running_gpu_jobs": int(jobs.running.sum()),
        "running_gpu_hours": _tidy(gpu_hours[jobs.running].sum()),
        "arrivals": _window(demand.between(demand.start, last_submit)),
        "teams": len(set(jobs.team) - {""}),
    }
    if has_starts and len(jobs):
        median, high = np.percentile(np.maximum(jobs.start - jobs.submit, 0), [50, 95])
        figures |= {"wait_p50_s": _tidy(median), "wait_p95_s": _tidy(high)}
    measured = ~np.isnan(jobs.utilisation)
    if measured.any():
        figures["measured_gpu_hours"] = _tidy(gpu_hours[measured].sum())
        used = (gpu_hours * jobs.utilisation)[measured].sum()
        figures["utilisation_weighted_gpu_hours"] = _tidy(used)
    return figures


def _of_series(series: Series) -> dict[str, Any]:
    figures = {}
    if series.capacity is not None:
        figures["capacity_gpus"] = _tidy(series.capacity.peak)
        figures["capacity_gpu_hours"] = _tidy(series.capacity.hours)
    if series.pending is not None:
        figures["pending_gpu_hours"] = _tidy(series.pending.hours)
    if series.used is not None:
        figures["utilisation_weighted_gpu_hours"] = _tidy(series.used.hours)
    return figures


def _of_traffic(traffic: Traffic) -> dict[str, Any]:
    rate = traffic.rate
    return {
        "requests": _tidy(traffic.requests),
        "span_s": _tidy(traffic.span_s),
        "mean_requests_per_s": _tidy(traffic.requests / traffic.span_s if traffic.span_s else 0),
        "peak_requests_per_s": _tidy(rate.peak),
        "floor_70_requests_per_s": _tidy(rate.level_held(_FLOOR_SHARE)),
        "input_tokens": traffic.input_tokens,
        "output_tokens": traffic.output_tokens,
    }


def _tidy(value: float) -> float:
    rounded = round(float(value), 6)
    return int(rounded) if rounded.is_integer() else rounded


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(round(seconds), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
