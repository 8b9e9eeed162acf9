"""Makes one History from many paths: each file is read alone, and then they are joined."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from burstlane.model.errors import InputError
from burstlane.model.units import HOUR
from burstlane.planner.history import files, samples
from burstlane.planner.history.cells.times import chosen_zone, export_time
from burstlane.planner.history.curve import Curve
from burstlane.planner.history.findings import Findings, Level, counted, listed
from burstlane.planner.history.formats import books
from burstlane.planner.history.formats.detection import read_content
from burstlane.planner.history.options import ReadOptions
from burstlane.planner.history.records import History, Jobs, Series, Source, Traffic


def read_history(
    paths: Sequence[str | Path],
    options: ReadOptions | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> History:
    """Read files and folders of any known format. `progress` gets files done and files in all.

    A history with no demand in it is not an error: its warnings say why there is none.
    """
    options = options or ReadOptions()
    # A mistyped flag is refused even if no file turns out to need it.
    chosen_zone(options)
    export_time(options)
    overall = Findings("")
    chosen = _expanded([Path(path) for path in paths], overall)
    found: dict[bytes, Findings] = {}
    for done, path in enumerate(chosen, 1):
        data = None if books.is_database(path) else files.read_bytes(path)
        digest = hashlib.sha256(bytes(path.resolve()) if data is None else data).digest()
        if digest in found:
            overall.note(f"{path} is the same as {found[digest].name}, and counts once.")
        elif data is None:
            found[digest] = books.read_database(path, options)
        else:
            found[digest] = read_content(data, str(path), options)
        if progress:
            progress(done, len(chosen))
    return _joined(list(found.values()), options, overall)


def _expanded(paths: list[Path], overall: Findings) -> list[Path]:
    """Return the files to read, with each folder replaced by its database or its files."""
    chosen = []
    for path in paths:
        if path.is_dir() and (database := books.database_in(path)):
            chosen.append(database)
        elif path.is_dir():
            inside, others = files.files_in(path)
            chosen += inside
            if others:
                overall.note(f"Not read in {path}: {listed(others)}.")
        else:
            chosen.append(path)
    files.check_count(chosen)
    return chosen


def _joined(parts: list[Findings], options: ReadOptions, overall: Findings) -> History:
    """Join all the files' findings into one History."""
    dated = _is_dated(parts, overall)
    for part in parts:
        for name, count in part.figures.items():
            overall.figures[name] = overall.figures.get(name, 0) + count
    levels = samples.without_overlaps(parts, overall)
    jobs = _jobs(parts, overall)
    series = _series(parts, levels, options, overall)
    traffic = _traffic(parts, levels, options, overall)
    if jobs is not None and series is not None:
        overall.note("Demand comes from the jobs. The samples show only use and capacity.")
    _add_processor_figures(parts, overall)
    history = History(
        jobs,
        series,
        traffic,
        requests_per_gpu=options.requests_per_gpu,
        dated=dated,
        has_starts=any(part.has_starts for part in parts),
        figures=overall.figures,
    )
    if (jobs is not None or series is not None) and not history.demand.hours:
        overall.warn("No GPU was in use at any time, so there is no demand to plan for.")
    return replace(
        history,
        sources=tuple(Source(part.name, part.format, part.rows, part.columns) for part in parts),
        notes=(*_attributed({part.name: part.notes for part in parts}), *overall.notes),
        warnings=(*_attributed({part.name: part.warnings for part in parts}), *overall.warnings),
    )


def _is_dated(parts: list[Findings], overall: Findings) -> bool:
    """Return whether the files' times are dates. Dates and offsets can't be mixed."""
    dated = [part.name for part in parts if part.dated]
    undated = [part.name for part in parts if part.dated is False]
    if dated and undated:
        raise InputError(
            f"{dated[0]} has dates but {undated[0]} has only offsets, so they share no clock. "
            "Plan them one at a time."
        )
    if len(undated) > 1:
        overall.note("The files' offsets are taken to count from the same moment.")
    return not undated


def _attributed(remarks: dict[str, list[str]]) -> list[str]:
    """Return each remark once, after the names of the files that it is about."""
    about: dict[str, list[str]] = {}
    for name, texts in remarks.items():
        for text in texts:
            about.setdefault(text, []).append(name)
    return [
        text if len(remarks) == 1 else f"{_which(names, len(remarks))}: {text}"
        for text, names in about.items()
    ]


def _which(names: list[str], total: int) -> str:
    return "Each file" if len(names) == total else listed([Path(name).name for name in names], 3)


def _jobs(parts: list[Findings], overall: Findings) -> Jobs | None:
    """Return all the files' jobs in order of submission, with each run counted once."""
    having = [(part, part.jobs) for part in parts if part.jobs is not None]
    if not having:
        return None
    jobs = Jobs.joined([own for _, own in having])
    if len(having) > 1 and not jobs.team.any():
        names = [Path(part.name).name.partition(".")[0] for part, _ in having]
        teams = np.repeat(np.array(names, object), [len(own) for _, own in having])
        jobs = replace(jobs, team=teams)
        overall.note("No column names a team, so each file stands for one.")
    identities = [
        identity for part, own in having for identity in part.identities or [None] * len(own)
    ]
    # Of several records of one run, the one to keep is the finished one, or else the longest.
    best: dict[object, int] = {}
    for at in np.lexsort((jobs.duration, ~jobs.running)).tolist():
        best[(at,) if identities[at] is None else identities[at]] = at
    if repeats := len(jobs) - len(best):
        overall.note(f"Not counted: {counted(repeats, 'repeated record')} of a job.")
    kept = np.sort(np.fromiter(best.values(), np.int64, len(best)))
    jobs = jobs.take(kept[np.argsort(jobs.submit[kept], kind="stable")])
    if jobs.running.any():
        hours = (jobs.gpus * jobs.duration)[jobs.running].sum() / HOUR
        still = counted(jobs.running.sum(), "job")
        overall.note(f"{still} still running: counted for the time so far, {hours:,.1f} GPU-hours.")
    return jobs


def _series(
    parts: list[Findings], levels: list[Level], options: ReadOptions, overall: Findings
) -> Series | None:
    """Return the sampled demand of all the files, or None if they have none."""
    counts = samples.series_of_levels(levels, options.demand, overall)
    readings = [part.readings for part in parts if part.readings is not None]
    if len(readings) > 1 or sum(bool(part.levels) for part in parts) > 1:
        overall.note("Where files of samples cover the same time, they are added up.")
    if not readings:
        if counts is None and (capacity := samples.total_of(levels, "capacity")):
            return Series(capacity.scaled(0), capacity=capacity)
        return counts
    measured = samples.series_of_readings(readings, overall, is_demand=counts is None)
    if counts is None:
        return measured
    return replace(counts, used=measured.used, gpu_model=measured.gpu_model)


def _traffic(
    parts: list[Findings], levels: list[Level], options: ReadOptions, overall: Findings
) -> Traffic | None:
    """Return the requests of all the files, or None if they have none."""
    logs = [part.arrivals for part in parts if part.arrivals and len(part.arrivals.time)]
    rates = samples.total_of(levels, "requests")
    if not logs and rates is None:
        return None
    if not options.requests_per_gpu:
        overall.warn(
            "Requests don't say how many GPUs they need. "
            "Give the requests a second that one GPU serves with --requests-per-gpu N."
        )
    curves = [] if rates is None else [rates]
    requests, span_s = (0.0, 0.0) if rates is None else (rates.hours * HOUR, rates.span_s)
    if logs:
        time = np.concatenate([log.time for log in logs])
        minutes, counts = np.unique(np.round(time - time.min(), 6) // 60, return_counts=True)
        starts = time.min() + 60 * minutes
        by_minute = Curve.of_intervals(starts, starts + 60, counts.astype(float)).scaled(1 / 60)
        # The last minute is only partly seen, and would pass for a quiet one.
        curves.append(by_minute.between(by_minute.start, max(starts[-1], starts[0] + 60)))
        requests, span_s = requests + len(time), max(span_s, float(np.ptp(time)))
    tokens = [[log.input_tokens for log in logs], [log.output_tokens for log in logs]]
    totals = (sum(filter(None, each)) if any(each) else None for each in tokens)
    return Traffic(Curve.total(curves), requests, span_s, *totals)


def _add_processor_figures(parts: list[Findings], overall: Findings) -> None:
    if having := [part.processor_jobs for part in parts if part.processor_jobs is not None]:
        jobs = Jobs.joined(having)
        overall.figures |= {
            "jobs_with_runtime": len(jobs),
            "processor_hours": jobs.demand().hours,
            "peak_processors": jobs.demand().peak,
            "peak_processors_from_submit": jobs.demand(from_submit=True).peak,
        }
