"""These flags say how to read a history. The module also prints the account of what was read."""

import argparse
import math
import re
from collections.abc import Mapping
from typing import Any

from burstlane.cli.output import plain
from burstlane.model.errors import InputError
from burstlane.model.units import format_duration, parse_duration
from burstlane.planner.history import ReadOptions

_UNITS = ["ns", "us", "ms", "s", "min", "h", "d"]


def add_history_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags. The command adds the paths itself."""
    add = parser.add_argument_group("reading the history (needed only when asked for)").add_argument
    add(
        "--columns",
        metavar="NAMES",
        help="every column's name in order, for a file with no header; "
        "or what columns mean, like gpus=Cards,start=Began",
    )
    add("--delimiter", metavar="TEXT", help="the text that separates columns, or `tab`")
    add("--decimal", choices=["point", "comma"], help="the decimal mark in numbers like 1,234")
    add("--date-order", choices=["dmy", "mdy", "ymd"], help="how to read dates like 01/02/2025")
    add(
        "--timezone",
        metavar="ZONE",
        help="the zone of times that name none, like Europe/London (default: UTC)",
    )
    add("--time-unit", choices=[*_UNITS, "excel"], help="the unit of times that are bare numbers")
    add("--duration-unit", choices=_UNITS, help="the unit of durations that are bare numbers")
    add("--utilisation-unit", choices=["percent", "fraction"], help="the unit of GPU utilisation")
    add(
        "--sample-interval",
        metavar="DURATION",
        help="the time between samples that have no timestamp",
    )
    add("--sheet", metavar="NAME", help="the sheet to read from a workbook")
    add(
        "--metric",
        metavar="NAME",
        help="the Prometheus metric to read, or what it measures: gpus, utilisation or requests",
    )
    add("--processors-per-gpu", type=float, metavar="N", help="count N processors as one GPU")
    add(
        "--demand",
        choices=["running", "running+pending"],
        default="running",
        help="whether the waiting GPUs in a time series count as demand (default: running)",
    )
    add(
        "--requests-per-gpu",
        type=float,
        metavar="N",
        help="how many requests a second one GPU serves",
    )
    add(
        "--until",
        metavar="TIME",
        help="when the export was made, which is taken as the end of jobs that were still running",
    )
    add("--skip-bad-rows", action="store_true", help="count unreadable rows and carry on")


def read_options(args: argparse.Namespace) -> ReadOptions:
    """Check the flags, and turn them into the options of the history reader."""
    for flag in ("processors_per_gpu", "requests_per_gpu"):
        value = getattr(args, flag)
        if value is not None and not (math.isfinite(value) and value >= 1e-6):
            raise InputError(f"--{flag.replace('_', '-')} is {value:g}. Give a number above 0.")
    interval_s = None if args.sample_interval is None else parse_duration(args.sample_interval)
    if interval_s == 0:
        raise InputError("--sample-interval is zero. Give the time between samples, like 5s.")
    names = [name.strip() for name in args.columns.split(",")] if args.columns else []
    pairs = [name.partition("=") for name in names if "=" in name]
    return ReadOptions(
        # sacct's --format may give a width, as in JobName%30.
        columns=tuple(re.sub(r"%-?\d+$", "", name) for name in names if "=" not in name),
        roles={role.strip().lower(): name.strip() for role, _, name in pairs},
        delimiter="\t" if args.delimiter in ("\\t", "tab") else args.delimiter or None,
        decimal=None if args.decimal is None else "," if args.decimal == "comma" else ".",
        date_order=args.date_order,
        timezone=args.timezone,
        time_unit=args.time_unit,
        duration_unit=args.duration_unit,
        utilisation_unit=args.utilisation_unit,
        sample_interval_s=interval_s,
        sheet=args.sheet,
        metric=args.metric,
        processors_per_gpu=args.processors_per_gpu,
        demand=args.demand,
        requests_per_gpu=args.requests_per_gpu,
        until=args.until,
        skip_bad_rows=args.skip_bad_rows,
    )


def print_summary(summary: Mapping[str, Any]) -> None:
    """Show what was read, from the result of `summarise`."""
    for source in summary["files"]:
        rows = f"{source['rows']:,} row{'' if source['rows'] == 1 else 's'}"
        print(plain(f"Read {source['path']}: {source['format']}, {rows}"))
        if source["columns"]:
            used = ", ".join(f"{role} = {name}" for role, name in source["columns"].items())
            print(plain(f"  {used}"))
    print()
    for label, text in _lines(summary):
        print(f"  {label:<13}{text}")
    if summary["notes"] or summary["warnings"]:
        print()
    for note in summary["notes"]:
        print(plain(f"Note: {note}"))
    for warning in summary["warnings"]:
        print(plain(f"Warning: {warning}"))


def _lines(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a label and a text for each figure that the summary has."""

    def figure(key: str) -> str:
        return _figure(summary[key])

    def gpus(key: str) -> str:
        return f"{figure(key)} GPU{'' if summary[key] == 1 else 's'}"

    days = summary["days"]
    period = f"{days:,.1f} days" if days >= 2 else format_duration(days * 86400)
    if summary["start"]:
        period += f", {summary['start']} to {summary['end']}"
    lines = [("Period", period)] if days else []
    if summary["gpu_jobs"] is not None:
        lines.append(("GPU jobs", figure("gpu_jobs")))
    if summary["gpu_hours"] is not None:
        peak = gpus("peak_gpus")
        if summary.get("peak_gpus_from_submit", summary["peak_gpus"]) != summary["peak_gpus"]:
            peak += f" ({figure('peak_gpus_from_submit')} if no job had waited)"
        lines += [
            ("GPU-hours", figure("gpu_hours")),
            ("Peak", peak),
            ("Mean", gpus("mean_gpus")),
            ("70% floor", f"{gpus('floor_70')}, in use for 70% of the time or more"),
        ]
    if "capacity_gpus" in summary:
        lines.append(("Capacity", gpus("capacity_gpus")))
    if "utilisation_weighted_gpu_hours" in summary:
        used = figure("utilisation_weighted_gpu_hours")
        lines.append(("Really used", f"{used} GPU-hours, weighted by utilisation"))
    if "wait_p50_s" in summary:
        median, high = (format_duration(summary[key]) for key in ("wait_p50_s", "wait_p95_s"))
        lines.append(("Waits", f"{median} at p50, {high} at p95"))
    if "processor_hours" in summary:
        hours, peak = figure("processor_hours"), figure("peak_processors")
        lines.append(("Processors", f"{hours} hours, {peak} at the peak"))
    if "requests" in summary:
        mean, peak = figure("mean_requests_per_s"), figure("peak_requests_per_s")
        lines.append(("Requests", f"{figure('requests')}: {mean} a second, {peak} at the peak"))
    return lines


def _figure(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.1f}" if value >= 10 else f"{value:.3g}"
