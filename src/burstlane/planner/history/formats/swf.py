"""Reads the Parallel Workloads Archive's Standard Workload Format: 18 numbers for each job."""

import re
from dataclasses import replace
from itertools import islice

import numpy as np

from burstlane.formats.tabular.tables import Table
from burstlane.planner.history.cells.sheet import Sheet
from burstlane.planner.history.cells.time_limits import believable_limits
from burstlane.planner.history.cells.times import LATEST, MAX_DURATION_S
from burstlane.planner.history.curve import Floats, Texts
from burstlane.planner.history.findings import Findings, counted
from burstlane.planner.history.options import ReadOptions
from burstlane.planner.history.records import Jobs

_FIELDS = (
    "job submit wait run processors cpu_time memory requested_processors requested_time "
    "requested_memory status user group executable queue partition preceding_job think_time"
)
_WIDTH = 18
_RECORD = re.compile(rf"\s*(?:-?[\d.]+\s+){{{_WIDTH - 1}}}-?[\d.]+(?:\s.*)?")
_PARTS_OF_A_JOB = ("2", "3", "4")  # These statuses mark the pieces of a job that was swapped out.


def is_swf(text: str) -> bool:
    lines = (found[0] for found in re.finditer(r"^[ \t]*[^;\s].*", text, re.MULTILINE))
    opening = [line[:1000] for line in islice(lines, 3)]
    return bool(opening) and _RECORD.fullmatch(opening[0]) is not None


def read_swf(text: str, options: ReadOptions, findings: Findings) -> None:
    """Add the file's jobs to the findings. They count processors, unless a flag makes GPUs."""
    table = Table(findings.name, _FIELDS.split())
    for line, content in enumerate(text.split("\n"), 1):
        cells = content.partition(";")[0].split()
        if len(cells) >= _WIDTH:
            table.rows.append(tuple(cells[:_WIDTH]))
            table.lines.append(line)
        elif cells:
            table.misfits.append((line, len(cells)))
    sheet = Sheet(table, options.for_fixed_format(), findings)
    sheet.check_widths()
    whole = {row[0] for row in table.rows if row[10] not in _PARTS_OF_A_JOB}
    is_part = np.array([row[10] in _PARTS_OF_A_JOB and row[0] in whole for row in table.rows], bool)
    if is_part.any():
        findings.note(
            f"Not counted: {counted(is_part.sum(), 'part')} of jobs that have a whole row."
        )
        sheet.keep(~is_part)

    def field(number: int, most: float) -> Floats:
        cells = ["nan" if cell.startswith("-") else cell for cell in table.column(number - 1)]
        return sheet.amounts(cells, f"field {number}", most=most)

    def labels(number: int, noun: str) -> Texts:
        cells = table.column(number - 1)
        return np.array(["" if cell == "-1" else f"{noun}-{cell}" for cell in cells], object)

    submit, wait, run = field(2, LATEST), field(3, MAX_DURATION_S), field(4, MAX_DURATION_S)
    given, asked = field(5, 1e8), field(8, 1e8)
    processors = np.where(given > 0, given, asked)
    origin = re.search(r"^;\s*UnixStartTime:\s*(\d{1,10})\b", text, re.MULTILINE)
    submit += int(origin[1]) if origin else 0
    findings.dated = bool(origin and int(origin[1]))
    findings.has_starts = bool((wait >= 0).any())
    if not (ran := run > 0).all():
        findings.note(f"Not counted: {counted((~ran).sum(), 'job')} with no run time.")
    sheet.leave_out(ran & ~(processors > 0), "with no number of processors")
    sheet.leave_out(ran & np.isnan(submit), "with no submission time")
    blank = np.full(len(sheet), "", object)
    findings.processor_jobs = jobs = Jobs(
        submit=submit,
        start=submit + np.nan_to_num(wait),
        duration=run,
        gpus=processors,
        nodes=np.ones(len(sheet), np.int64),
        running=np.zeros(len(sheet), bool),
        utilisation=np.full(len(sheet), np.nan),
        team=labels(13, "group"),
        workload_type=blank,
        gpu_model=blank,
        job_id=np.array(table.column(0), object),
        name=labels(14, "program"),
        user=labels(12, "user"),
        time_limit=believable_limits(sheet, _requested_times(table), run),
    ).take(ran & sheet.sound)
    findings.format = "Standard Workload Format"
    findings.figures["rows"] = findings.rows
    if options.processors_per_gpu:
        findings.jobs = replace(jobs, gpus=jobs.gpus / options.processors_per_gpu)
        findings.note(f"A GPU stands for {options.processors_per_gpu:g} of its processors.")
    else:
        findings.warn(
            "This format counts processors and has no field for GPUs. "
            "To plan for it as GPUs, pass --processors-per-gpu N."
        )


def _requested_times(table: Table) -> Floats:
    return np.array([cell if cell.isdecimal() else "nan" for cell in table.column(8)], float)
