"""Turns samples into curves: it settles how long each sample lasts, and adds them up."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from burstlane.model.units import HOUR, format_duration
from burstlane.planner.history.curve import Curve, Floats
from burstlane.planner.history.findings import Findings, Level, Measure, Readings, counted
from burstlane.planner.history.records import Series


def usual_step(times: Floats) -> float:
    """Return the median time between one sample and the next."""
    gaps = np.diff(np.unique(times))
    return float(np.sort(gaps)[(len(gaps) - 1) // 2]) if len(gaps) else 0.0


def is_regular(times: Floats) -> bool:
    """Return whether the times look like the ticks of a clock, and not like events."""
    gaps, step = np.diff(np.unique(times)), usual_step(times)
    return not len(gaps) or bool((abs(gaps - step) <= step / 5).mean() > 0.6)


def sample_widths(times: Floats, all_times: Floats, end: float) -> Floats:
    """Return how long each sample lasts: until its series' next one, or else until `end`.

    But a series that is sampled by the clock and goes missing while others carry on, such as a pod
    that has ended, lasts only one more step.
    """
    widths = np.diff(times, append=end)
    if len(times) == len(all_times) or not is_regular(times if len(times) > 2 else all_times):
        return widths
    step = usual_step(times if len(times) > 2 else all_times)
    others = np.searchsorted(all_times, times + widths) - np.searchsorted(all_times, times + step)
    return np.where((widths > 1.5 * step) & (others > 0), step, widths)


def warn_of_gaps(widths: Floats, findings: Findings) -> None:
    lasting = widths[widths > 0]
    if not len(lasting):
        return
    gaps = lasting[lasting > 10 * np.sort(lasting)[(len(lasting) - 1) // 2]]
    if len(gaps):
        findings.warn(
            f"The samples have {counted(len(gaps), 'gap')}, the longest of "
            f"{format_duration(gaps.max())}. The last value is held through a gap, "
            f"which is {gaps.sum() / lasting.sum():.0%} of the time."
        )


def series_of_readings(parts: Sequence[Readings], overall: Findings, *, is_demand: bool) -> Series:
    """Add up single GPUs' utilisation into curves of the GPUs held, used and seen.

    Each sample lasts until the same GPU's next one, and a GPU's last sample lasts no time.
    """
    names = np.concatenate([part.device for part in parts])
    numbering = {name: number for number, name in enumerate(dict.fromkeys(names))}
    device = np.array([numbering[name] for name in names], np.int64)
    time = np.concatenate([part.time for part in parts])
    order = np.lexsort((time, device))
    device, time = device[order], time[order]
    is_new = np.concatenate([[True], (np.diff(device) != 0) | (np.diff(time) != 0)])[: len(time)]
    sample = np.cumsum(is_new) - 1
    shares = np.concatenate([part.utilisation for part in parts])[order]
    utilisation = np.bincount(sample, shares) / np.bincount(sample)
    if repeats := len(time) - len(utilisation):
        overall.note(f"{counted(repeats, 'sample')} of a GPU at a time already seen: averaged.")
    device, time = device[is_new], time[is_new]
    width = np.where(np.diff(device, append=-1) == 0, np.diff(time, append=0), 0)
    warn_of_gaps(width, overall)

    def curve(amounts: Floats) -> Curve:
        return Curve.of_intervals(time, time + width, amounts)

    busy = (utilisation > 0).astype(float)
    overall.figures |= {
        "gpus_seen": len(numbering),
        "samples": len(names),
        "longest_gap_s": round(float(width.max(initial=0)), 3),
        "observed_gpu_hours": float(width.sum()) / HOUR,
        "busy_gpu_hours": float((width * busy).sum()) / HOUR,
    }
    held, by_team = busy, {}
    if all(part.holder is not None for part in parts):
        holders = [part.holder for part in parts if part.holder is not None]
        holder = np.concatenate(holders)[order][is_new]
        held = np.maximum(busy, holder != "")
        for team in sorted(set(holder) - {""}):
            own = holder == team
            by_team[team] = Curve.of_intervals(time[own], (time + width)[own], np.ones(own.sum()))
    if is_demand:
        when = "a pod holds it or it is busy" if by_team else "it is busy: allocation is not shown"
        overall.note(f"A sampled GPU counts as demand while {when}.")
    model = next((part.gpu_model for part in parts if part.gpu_model), "")
    return Series(curve(held), curve(utilisation), curve(np.ones(len(time))), None, by_team, model)


def without_overlaps(files: Sequence[Findings], overall: Findings) -> list[Level]:
    """Return all the files' series. Exports of one series that overlap and agree are joined."""
    levels: list[Level] = []
    places: dict[tuple[str, str], list[int]] = {}
    for findings in files:
        for level in findings.levels:
            earlier = places.setdefault((level.label, level.measure), [])
            same = next((at for at in earlier if _continues(levels[at], level)), None)
            if same is None:
                earlier.append(len(levels))
                levels.append(level)
            else:
                levels[same] = _spliced(levels[same], level)
                overall.note(
                    "Files that continue one series are joined, each sample counting once."
                )
    return levels


def _continues(first: Level, second: Level) -> bool:
    """Return whether two exports are of one series: they adjoin, or agree where they overlap."""
    start, end = max(first.time[0], second.time[0]), min(first.time[-1], second.time[-1])
    if start > end:
        return bool(start - end <= 1.5 * usual_step(first.time))
    a, b = ((level.time >= start) & (level.time <= end) for level in (first, second))
    return np.array_equal(first.time[a], second.time[b]) and np.array_equal(
        first.value[a], second.value[b]
    )


def _spliced(first: Level, second: Level) -> Level:
    """Join two exports of one series, with each sample counting once."""
    if second.time[0] < first.time[0]:
        first, second = second, first
    later = second.time > first.time[-1]
    if not later.any():
        return first
    bridge = second.time[later][0] - first.time[-1]
    return replace(
        first,
        time=np.concatenate([first.time, second.time[later]]),
        value=np.concatenate([first.value, second.value[later]]),
        width=np.concatenate([first.width[:-1], [bridge], second.width[later]]),
    )


def total_of(levels: Sequence[Level], *measures: Measure) -> Curve | None:
    """Add up the series of those measures, or return None if there are none."""
    chosen = [level for level in levels if level.measure in measures]
    if not chosen:
        return None
    time = np.concatenate([level.time for level in chosen])
    ends = time + np.concatenate([level.width for level in chosen])
    return Curve.of_intervals(time, ends, np.concatenate([level.value for level in chosen]))


def series_of_levels(levels: Sequence[Level], demand: str, overall: Findings) -> Series | None:
    """Add up counts of GPUs into curves. `demand` says whether waiting GPUs count as demand."""
    measures: list[Measure] = ["running", "pending"] if demand == "running+pending" else ["running"]
    total, pending = total_of(levels, *measures), total_of(levels, "pending")
    if total is None:
        return None
    if pending is None and "pending" in measures:
        overall.warn("Nothing here shows waiting GPUs, so --demand running+pending adds none.")
    elif "pending" in measures:
        overall.note(
            "Demand includes waiting GPUs for as long as they wait, which overstates work."
        )
    elif pending is not None:
        overall.note("Demand is the running GPUs; --demand running+pending adds those waiting.")
    teams: dict[str, list[Level]] = {}
    for level in levels:
        teams.setdefault(level.team, []).append(level)
    by_team = {
        team: curve for team, own in teams.items() if team and (curve := total_of(own, *measures))
    }
    return Series(total, total_of(levels, "used"), total_of(levels, "capacity"), pending, by_team)
