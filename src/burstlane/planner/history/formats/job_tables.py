"""Reads any table with a row for each job. Slurm's and Kubernetes' records come here too."""

import re
from dataclasses import dataclass

import numpy as np

from burstlane.formats.tabular.numerals import plain_number
from burstlane.model.errors import InputError
from burstlane.model.units import HOUR, format_duration
from burstlane.planner.history.cells.dates import DAY
from burstlane.planner.history.cells.sheet import MAX_GPUS, Mask, Sheet
from burstlane.planner.history.cells.time_limits import read_time_limits
from burstlane.planner.history.cells.times import (
    MAX_DURATION_S,
    export_time,
    read_durations,
    read_times,
)
from burstlane.planner.history.cells.utilisation import read_utilisation
from burstlane.planner.history.curve import Floats, Texts
from burstlane.planner.history.findings import counted
from burstlane.planner.history.formats import slurm
from burstlane.planner.history.records import Jobs

_STALE_S = 90 * DAY
_RUNNING = re.compile(r"r$|run|active|in.?progress|started|suspended|completing|resizing", re.I)
_WAITING = re.compile(r"pd$|pend|queued|wait|held|hold|submitted", re.I)
_SERVING = re.compile(r"serv|inference|agent", re.I)
_MODEL_AND_COUNT = (
    re.compile(r"(?P<count>\d+) ?(?:[x*\u00d7] ?| )(?P<model>[\w .-]*[^\W\d][\w .-]*|\d{4})", re.I),
    re.compile(r"(?:gpu:)?(?P<model>[\w .-]+?)(?: ?[:=*\u00d7] ?| x ?)(?P<count>\d+)", re.I),
)


@dataclass
class _Timing:
    """Each row's submission, start and duration, and whether it is still running or waiting."""

    submit: Floats
    start: Floats
    duration: Floats
    running: Mask
    waiting: Mask  # These jobs never started.


def read_jobs(sheet: Sheet, *, seen_until: float | None = None) -> None:
    """Add the sheet's jobs to its findings.

    `seen_until` is a time that the export is known not to be older than.
    """
    findings = sheet.findings
    is_slurm = slurm.is_sacct(sheet)
    _check_columns(sheet, is_slurm)
    if is_slurm:
        slurm.drop_steps(sheet)
    timing = _read_timing(sheet, is_slurm, seen_until)
    gpus, nodes, model = _read_size(sheet, timing)
    ran = ~timing.waiting & (timing.duration != 0) & (gpus != 0)
    sheet.leave_out(ran & np.isnan(gpus), "with no number of GPUs")
    sheet.leave_out(ran & np.isnan(timing.duration), "with no duration or end")
    sheet.leave_out(ran & np.isnan(timing.start), "with no time")
    _note_uncounted(sheet, timing, gpus)
    is_measured = sheet.has("utilisation")
    jobs = Jobs(
        submit=timing.submit,
        start=timing.start,
        duration=timing.duration,
        gpus=gpus,
        nodes=nodes.astype(np.int64),
        running=timing.running,
        utilisation=read_utilisation(sheet) if is_measured else np.full(len(sheet), np.nan),
        team=sheet.texts("team", "cluster", "user", "partition"),
        workload_type=sheet.texts("workload_type"),
        gpu_model=np.where(model == "", sheet.texts("gpu_model"), model),
        job_id=sheet.texts("id"),
        name=sheet.texts("name"),
        user=sheet.texts("user"),
        time_limit=read_time_limits(sheet, timing.duration, is_slurm=is_slurm),
    )
    kept = ran & sheet.sound
    findings.jobs = jobs.take(kept)
    findings.identities = _identities(sheet, jobs, kept, is_slurm or seen_until is not None)
    _note_oddities(sheet, findings.jobs)


def _check_columns(sheet: Sheet, is_slurm: bool) -> None:
    """Raise InputError unless the columns give each job's size, beginning and length."""

    def lacking(what: str, example: str) -> InputError:
        fix = slurm.EXPORT_AGAIN if is_slurm else f"Name it like --columns {example}."
        return sheet.lacks(what, fix)

    if sheet.has("gpus") and _names_models_only(sheet.peek("gpus")):
        sheet.assign("gpu_model", sheet.positions("gpus")[0])
    if not sheet.has("gpus") and sheet.has("capacity"):
        # A job's `total_gpus` is its size, and no fleet's capacity.
        sheet.assign("gpus", sheet.positions("capacity")[0])
    by_processors = sheet.has("processors") and sheet.options.processors_per_gpu
    if not (sheet.has("gpus", "gpus_per_node", "gpu_time", *slurm.TRES_ROLES) or by_processors):
        error = lacking("the number of GPUs", "gpus=NAME")
        if sheet.has("processors"):
            raise InputError(f"{error} To count processors as GPUs, pass --processors-per-gpu.")
        raise error
    has_beginning = sheet.has("submit", "start", "time")
    if not has_beginning and not (sheet.has("end") and sheet.has("duration")):
        raise lacking("when jobs were submitted or started", "submit=NAME")
    if not sheet.has("duration", "end") and not (sheet.has("gpu_time") and sheet.has("gpus")):
        raise lacking("how long jobs ran", "duration=NAME or end=NAME")


def _read_timing(sheet: Sheet, is_slurm: bool, seen_until: float | None) -> _Timing:
    """Work out when each job ran, from whichever of the time columns the table has."""
    findings = sheet.findings
    unknown = np.full(len(sheet), np.nan)
    submit_role = sheet.first_of("submit") or (
        None if sheet.has("start") else sheet.first_of("time")
    )
    submit = read_times(sheet, submit_role) if submit_role else unknown
    if submit_role == "time":
        findings.columns["submit"] = findings.columns.pop("time")
    start, end = (
        read_times(sheet, role) if sheet.has(role) else unknown for role in ("start", "end")
    )
    if sheet.has("wait") and not sheet.has("start"):
        start = submit + _seconds(sheet, "wait", "seconds", MAX_DURATION_S)
    duration = _read_duration(sheet, is_slurm, submit, start, end)
    has_start_column = sheet.has("start", "wait")
    if not has_start_column and sheet.has("duration"):
        start = end - duration
    findings.has_starts = bool((~np.isnan(start - submit)).any())
    if sheet.has("end") and not has_start_column and not sheet.has("duration", "gpu_time"):
        findings.note("It has no starts, so each job is taken to run from submission to end.")

    states = sheet.texts("state")
    said_running, said_waiting = (_matching(pattern, states) for pattern in (_RUNNING, _WAITING))
    # A waiting job's start, where there is one, is the scheduler's forecast.
    waiting = ~(duration > 0) & (said_waiting | (np.isnan(start) & has_start_column))
    begun = np.where(np.isnan(start), submit, start)
    is_open = np.isnan(end) & ~np.isnan(begun) & (states == "") & sheet.has("end")
    running = ~waiting & ((said_running & np.isnan(end)) | is_open)

    ended = np.isnan(duration) & ~waiting
    duration = np.where(ended, end - begun, duration)
    sheet.reject(
        duration < 0,
        lambda _: "the job ends before it starts (if the clocks went back, pass --timezone)",
    )
    if (unmeasured := running & np.isnan(duration)).any():
        instants = np.concatenate([submit, begun[~waiting], begun + duration, [seen_until or 0]])
        until = _horizon(sheet, float(np.nanmax(instants)), int(unmeasured.sum()))
        duration = np.where(unmeasured, np.maximum(until - begun, 0), duration)
    if (
        has_start_column
        and (unplaced := np.isnan(start) & ~np.isnan(submit) & (duration > 0)).any()
    ):
        findings.note(f"{counted(unplaced.sum(), 'job')} with no start: placed at submission.")
    return _Timing(np.where(np.isnan(submit), begun, submit), begun, duration, running, waiting)


def _read_duration(
    sheet: Sheet, is_slurm: bool, submit: Floats, start: Floats, end: Floats
) -> Floats:
    """Return the duration column in seconds, or NaN if it is absent or not to be believed."""
    if not sheet.has("duration"):
        return np.full(len(sheet), np.nan)
    duration, is_assumed = read_durations(sheet, "duration", is_slurm=is_slurm)
    if not (ran := duration > 0).any():
        return duration
    column = sheet.name("duration")
    if (comparable := ran & (end - start > 0)).any():
        ratio = (end - start)[comparable].sum() / duration[comparable].sum()
        is_confirmed = 0.9 < ratio < 1.1
        # A walltime may be the limit that was asked for, and a bare number may be in any unit.
        is_doubtful = is_assumed or "wall" in column.lower()
        if is_doubtful and not is_confirmed and "duration" not in sheet.options.roles:
            sheet.findings.warn(
                f"`{column}` disagrees with the starts and ends, which are used instead "
                f"(--columns 'duration={column}' with --duration-unit overrides that)."
            )
            del sheet.findings.columns["duration"]
            return np.full(len(sheet), np.nan)
        if not 0.5 < ratio < 2:
            sheet.findings.warn(f"`{column}` is used, though the starts and ends disagree with it.")
        is_assumed &= not is_confirmed
    if is_assumed:
        typical, longest = np.median(duration[ran]), duration[ran].max()
        arrivals = np.where(np.isnan(submit), start, submit)
        span = np.nanmax(arrivals, initial=0) - np.nanmin(arrivals, initial=np.inf)
        is_too_short = typical < 30 and longest < 1000 and span > DAY / 4
        is_too_long = (typical > 7 * DAY and longest > 400 * DAY) or longest > MAX_DURATION_S
        if is_too_short or is_too_long:
            raise InputError(
                f"{sheet.table.name}: `{column}` has no unit, and seconds are unlikely: its median "
                f"is {typical:g} and its largest {longest:g}. "
                "Pass --duration-unit ms, s, min, h or d."
            )
        remark = sheet.findings.warn if typical > 7 * DAY else sheet.findings.note
        remark(f"`{column}` is read as seconds (--duration-unit changes that).")
    return duration


def _matching(pattern: re.Pattern[str], texts: Texts) -> Mask:
    matched = {text for text in set(texts) if pattern.match(text)}
    return np.fromiter((text in matched for text in texts), bool, len(texts))


def _horizon(sheet: Sheet, latest: float, open_jobs: int) -> float:
    """Return the time until which jobs with no end are taken to have run."""
    until = export_time(sheet.options)
    if until is None:
        sheet.findings.warn(
            f"It does not say when it was made, so {counted(open_jobs, 'record')} with no end "
            "ran until the latest time in it. Give the real time with --until."
        )
    return latest if until is None else until


def _read_size(sheet: Sheet, timing: _Timing) -> tuple[Floats, Floats, Texts]:
    """Return each job's GPUs on all its nodes, its number of nodes, and its GPU model."""
    model = np.full(len(sheet), "", object)
    nodes = _read_nodes(sheet)
    per_gpu = sheet.options.processors_per_gpu
    if sheet.has("gpus"):
        gpus, model = _read_gpus(sheet)
    elif sheet.has(*slurm.TRES_ROLES):
        gpus, nodes, model = slurm.read_resources(sheet, nodes, timing.duration > 0)
    elif sheet.has("gpus_per_node"):
        gpus = sheet.numbers("gpus_per_node") * np.fmax(nodes, 1)
    elif per_gpu and sheet.has("processors"):
        gpus = sheet.numbers("processors") / per_gpu
    elif sheet.has("gpu_time"):
        gpus = np.round(
            _gpu_seconds(sheet) / np.where(timing.duration > 0, timing.duration, np.nan), 2
        )
        gpus = sheet.within(gpus, sheet.peek("gpu_time"), sheet.name("gpu_time"), MAX_GPUS)
    else:
        raise sheet.lacks("the number of GPUs", "Name it like --columns gpus=NAME.")
    if not sheet.has("duration", "end"):
        seconds = _gpu_seconds(sheet) / np.where(gpus > 0, gpus, np.nan)
        column = sheet.name("gpu_time")
        timing.duration = sheet.within(seconds, sheet.peek("gpu_time"), column, MAX_DURATION_S)
    return gpus, np.fmax(nodes, 1), model


def _gpu_seconds(sheet: Sheet) -> Floats:
    return _seconds(sheet, "gpu_time", "GPU-seconds", MAX_DURATION_S * 100)


def _seconds(sheet: Sheet, role: str, unit: str, most: float) -> Floats:
    seconds, is_assumed = read_durations(sheet, role)
    column = sheet.name(role)
    if is_assumed:
        sheet.findings.note(f"`{column}` is read as {unit} (--duration-unit changes that).")
    return sheet.within(seconds, sheet.peek(role), column, most)


def _read_nodes(sheet: Sheet) -> Floats:
    if not sheet.has("nodes"):
        return np.full(len(sheet), np.nan)
    # The column may list hosts, or give a range for a job that waits: those say no count.
    cells = [
        cell if re.fullmatch(r"\d{1,6}([.,]0+)?", cell) else "nan" for cell in sheet.cells("nodes")
    ]
    return np.array([cell.partition(",")[0] for cell in cells], float)


def _names_models_only(column: list[str]) -> bool:
    """Return whether a column called GPU says which kind, and not how many."""
    cells = set(column[:500]) - {""}
    has_counts = any(
        pattern.fullmatch(cell[:100]) for cell in cells for pattern in _MODEL_AND_COUNT
    )
    are_names = all(re.match(r"[A-Za-z].*\d", cell) for cell in cells)
    return bool(cells) and are_names and not has_counts


def _read_gpus(sheet: Sheet) -> tuple[Floats, Texts]:
    """Return the numbers and models in cells such as `8`, `A100:8` or `8 x A100`."""
    cells, column = sheet.cells("gpus"), sheet.name("gpus")
    models: dict[str, str] = {}
    gpus = sheet.plain_floats(cells)
    if gpus is None:
        mark = sheet.decimal_mark(cells)

        def read(cell: str) -> float:
            for pattern in _MODEL_AND_COUNT:
                if found := pattern.fullmatch(cell[:100]):
                    is_named = found["model"].lower() not in ("gpu", "gpus")
                    models[cell] = found["model"] if is_named else ""
                    return float(found["count"])
            return float(plain_number(cell, mark))

        gpus = sheet.convert(cells, column, "a number of GPUs", read)
    gpus[gpus == -1] = np.nan
    others = sheet.positions("gpus")[1:]
    if others and _names_models_only(sheet.table.column(others[-1])) and not sheet.has("gpu_model"):
        sheet.assign("gpu_model", others[-1])
    return sheet.within(gpus, cells, column, MAX_GPUS), np.array(
        [models.get(cell, "") for cell in cells], object
    )


def _identities(sheet: Sheet, jobs: Jobs, kept: Mask, ids_are_unique: bool) -> list[object]:
    """Return a key for each kept row that is equal for two records of the same run.

    A row that can't be told from another job's gets None.
    """
    rows, cells = np.flatnonzero(kept).tolist(), sheet.table.rows
    if not jobs.job_id.any():
        if repeats := len(rows) - len({cells[at] for at in rows}):
            sheet.findings.note(
                f"{counted(repeats, 'row')} the same as another: with no job id, each is a job."
            )
        return [None] * len(rows)
    # An id that sacct cut short, as in 1234567_10+, may belong to several jobs.
    ids = ["" if job.endswith("+") else job for job in jobs.job_id]
    if not ids_are_unique:
        return [hash(cells[at]) if ids[at] else None for at in rows]
    # A job that runs in one export has ended in the next. If requeued, it has a new start.
    clusters = sheet.peek("cluster") if sheet.has("cluster") else [""] * len(sheet)
    starts, gpus = jobs.start.tolist(), jobs.gpus.tolist()
    return [(clusters[at], ids[at], starts[at], gpus[at]) if ids[at] else None for at in rows]


def _note_uncounted(sheet: Sheet, timing: _Timing, gpus: Floats) -> None:
    started = sheet.sound & ~timing.waiting
    reasons = {
        "that never started": sheet.sound & timing.waiting,
        "that ran for no time": started & (timing.duration == 0),
        "with no GPU": started & (timing.duration != 0) & (gpus == 0),
    }
    parts = [f"{counted(rows.sum(), 'job')} {why}" for why, rows in reasons.items() if rows.any()]
    if parts:
        sheet.findings.note(f"Not counted: {', '.join(parts)}.")


def _note_oddities(sheet: Sheet, jobs: Jobs) -> None:
    """Remark on jobs that started before their submission, or that seem to run for ever."""
    findings = sheet.findings
    if (early := jobs.start < jobs.submit).any():
        findings.note(f"{counted(early.sum(), 'job')} started before the recorded submission.")
    stale = jobs.running & (jobs.duration > _STALE_S) & ~_matching(_SERVING, jobs.workload_type)
    if stale.any():
        longest = int(np.where(stale, jobs.duration, 0).argmax())
        hours = (jobs.gpus * jobs.duration)[stale].sum() / HOUR
        findings.warn(
            f"{counted(stale.sum(), 'job')} still running after more than 90 days may be stale "
            f"(job {jobs.job_id[longest] or '?'}: {format_duration(jobs.duration[longest])}), "
            f"yet {hours:,.0f} GPU-hours are counted. Remove any record of a job that has gone."
        )
