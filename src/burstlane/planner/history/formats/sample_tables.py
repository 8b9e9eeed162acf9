"""Reads tables with a row for each moment: GPUs in use, GPUs' utilisation, or requests."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from burstlane.formats.tabular.numerals import BLANKS
from burstlane.formats.tabular.tables import squash
from burstlane.model.errors import InputError
from burstlane.model.units import format_duration
from burstlane.planner.history.cells.names import SECONDS_IN, meaning_of
from burstlane.planner.history.cells.sheet import Sheet
from burstlane.planner.history.cells.times import read_durations, read_times
from burstlane.planner.history.cells.utilisation import read_utilisation
from burstlane.planner.history.curve import Floats, Texts
from burstlane.planner.history.findings import Arrivals, Level, Measure, Readings, counted, listed
from burstlane.planner.history.samples import is_regular, sample_widths, usual_step, warn_of_gaps

_MAX_REQUESTS = 1e10
_MAX_GPUS_IN_A_BURST = 16
# Mooncake's traces, and the benchmark tools that took up their format, count in milliseconds.
_MILLISECOND_LOG = {"timestamp", "inputlength", "outputlength"}


def read_requests(sheet: Sheet) -> None:
    """Read a table with a row for each request."""
    is_mooncake = set(map(squash, sheet.table.header)) >= _MILLISECOND_LOG
    time = _times(sheet, usual_unit="ms" if is_mooncake else None)
    totals = [_token_total(sheet, role) for role in ("input_tokens", "output_tokens")]
    sheet.findings.arrivals = Arrivals(time[sheet.sound], *totals)


def _token_total(sheet: Sheet, role: str) -> int | None:
    if not sheet.has(role):
        return None
    tokens = sheet.counts(role, most=1e9)[sheet.sound]
    if unknown := np.isnan(tokens).sum():
        sheet.findings.note(f"`{sheet.name(role)}` is empty for {counted(unknown, 'request')}.")
    return int(np.nansum(tokens))


def read_request_rates(sheet: Sheet) -> None:
    """Read a table with a row for each step, which gives its rate or its number of requests."""
    time = _times(sheet)
    if sheet.has("request_rate"):
        unit = SECONDS_IN.get(
            sheet.unit("request_rate").lower().rpartition("/")[2].removeprefix("per ")
        )
        if unit is None:
            sheet.findings.note(f"`{sheet.name('request_rate')}` is read as requests a second.")
        rate = sheet.numbers("request_rate", most=_MAX_REQUESTS) / (unit or 1)
    else:
        rate = sheet.counts("requests", most=_MAX_REQUESTS) / _step(sheet, time[sheet.sound])
    sheet.leave_out(np.isnan(rate), "with no value")
    _add_levels(sheet, time, {"requests": rate})
    if not sheet.has("request_rate"):
        _end_each_row_after(sheet, _step(sheet, time[sheet.sound]))


def read_demand(sheet: Sheet) -> None:
    """Read a table with a row for each step, which gives the GPUs in use."""
    time = _times(sheet)
    measures: dict[Measure, Floats] = {"running": sheet.numbers("gpus")}
    sheet.leave_out(np.isnan(measures["running"]), "with no number of GPUs")
    _check_is_a_series(sheet, time[sheet.sound])
    if sheet.has("pending"):
        measures["pending"] = sheet.numbers("pending")
    if sheet.has("capacity"):
        measures["capacity"] = sheet.numbers("capacity")
    if sheet.has("utilisation"):
        share, running = read_utilisation(sheet), measures["running"]
        allocated = running / np.maximum(measures.get("capacity", np.nan), 1)
        if (abs(share - allocated) < 0.011).mean() > 0.9:
            del sheet.findings.columns["utilisation"]
            sheet.findings.note(
                f"`{sheet.name('utilisation')}` is the share allocated, not real use."
            )
        else:
            measures["used"] = running * share
    elif (position := _column_of_gpus_used(sheet)) is not None:
        sheet.findings.columns["used"] = name = sheet.table.header[position]
        measures["used"] = sheet.amounts(sheet.table.column(position), name)
    _add_levels(sheet, time, measures)


def _column_of_gpus_used(sheet: Sheet) -> int | None:
    """Return the column of the GPUs used, in a table that also gives the GPUs allocated."""
    others = sheet.positions("gpus")[1:]
    used = (at for at in others if re.search(r"use|busy|active", sheet.table.header[at], re.I))
    return next(used, None)


def read_gpu_hours(sheet: Sheet) -> None:
    """Read a usage report, which gives the GPU-hours spent in each day or hour."""
    time = _times(sheet)
    spent, is_assumed = read_durations(sheet, "gpu_time")
    if is_assumed or not is_regular(time[sheet.sound]):
        raise sheet.lacks(
            "the number of GPUs",
            "Name it like --columns gpus=NAME. A usage report needs even steps and a unit.",
        )
    sheet.leave_out(np.isnan(spent), "with no value")
    step = _step(sheet, time[sheet.sound])
    _add_levels(sheet, time, {"running": spent / step})
    _end_each_row_after(sheet, step)
    sheet.findings.warn(
        f"`{sheet.name('gpu_time')}` is spread evenly over each {format_duration(step)}, "
        "which hides shorter peaks."
    )


def _end_each_row_after(sheet: Sheet, step: float) -> None:
    """Cut each row's amount to one step, since a step with no row had none."""
    levels = sheet.findings.levels
    levels[:] = [replace(level, width=np.minimum(level.width, step)) for level in levels]


def read_columns_as_series(sheet: Sheet, measure: str) -> None:
    """Read a table with a time and then a column for each team or GPU, as Grafana exports."""
    time, table = _times(sheet), sheet.table
    positions = value_columns(sheet)
    readings = []
    for position in positions:
        name = table.header[position]
        if measure == "utilisation":
            sheet.assign("utilisation", position)
            values = read_utilisation(sheet)
            known = sheet.sound & ~np.isnan(values)
            device = np.full(known.sum(), f"{table.name}/{position}", object)
            readings.append((device, time[known], values[known]))
        else:
            values = sheet.amounts(table.column(position), name, most=_MAX_REQUESTS)
            kind: Measure = "requests" if measure == "requests" else "running"
            team = np.full(len(sheet), name if len(positions) > 1 else "", object)
            _add_levels(sheet, time, {kind: values}, team)
    sheet.findings.columns[measure] = listed([table.header[at] for at in positions])
    if readings:
        devices, times, shares = map(np.concatenate, zip(*readings, strict=True))
        sheet.findings.readings = Readings(devices, times, shares)


def has_even_steps(sheet: Sheet) -> bool:
    time = np.sort(_times(sheet)[sheet.sound])
    return len(time) > 1 and bool(np.isclose(np.diff(time), usual_step(time)).mean() > 0.9)


def value_columns(sheet: Sheet) -> list[int]:
    """Return the positions of the columns of numbers, other than times and rows' labels."""
    labels = ("time", "submit", "start", "end", "device", "id")
    taken = {at for role in labels for at in sheet.positions(role)}
    return [
        at
        for at, name in enumerate(sheet.table.header)
        if name and at not in taken and _holds_numbers(sheet.table.column(at))
    ]


def _holds_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell.lower() not in BLANKS][:50]
    return 2 * sum(bool(re.fullmatch(r"[-+\d.,\seE]+%?", cell)) for cell in filled) > len(filled)


def read_gpu_samples(sheet: Sheet) -> None:
    """Read a table with a row for each GPU at each moment, as nvidia-smi and DCGM log them."""
    if not sheet.has("device") and (role := sheet.first_of("gpus", "id")):
        sheet.assign("device", sheet.positions(role)[0])
    utilisation = read_utilisation(sheet)
    device, host = sheet.texts("device"), sheet.texts("host")
    is_named = sheet.has("device", "host")
    if len(set(device)) == len(device) > _MAX_GPUS_IN_A_BURST and not sheet.has("host"):
        is_named = False  # A data frame's index numbers the rows, not the GPUs.
        del sheet.findings.columns["device"]
    if not sheet.has("time", "submit", "start") and sheet.has("duration"):
        # Here a duration is the time elapsed since the log began.
        sheet.assign("time", sheet.positions("duration")[0])
    if sheet.has("time", "submit", "start"):
        time = _times(sheet)
        if not is_named:
            device = _devices_by_turn(sheet, time)
    else:
        time = _times_by_count(sheet, host + device)
    sheet.leave_out(np.isnan(utilisation), "with no utilisation")
    # An index means one GPU only within a host, and a log that names no host may be from any.
    is_unique = sheet.has("host") or (
        sheet.has("device") and "uuid" in sheet.name("device").lower()
    )
    device = ("" if is_unique else f"{sheet.table.name}/") + host + "/" + device
    models = Counter(sheet.texts("gpu_model", "name")).most_common(1)
    kept = sheet.sound
    sheet.findings.readings = Readings(
        device[kept], time[kept], utilisation[kept], gpu_model=models[0][0] if models else ""
    )


def _times(sheet: Sheet, *, usual_unit: str | None = None) -> Floats:
    role = sheet.first_of("time", "submit", "start")
    if role is None:
        raise sheet.lacks("the time", "Name it like --columns time=NAME.")
    time = read_times(sheet, role, usual_unit=usual_unit)
    sheet.leave_out(np.isnan(time), "with no time")
    return time


def _step(sheet: Sheet, time: Floats) -> float:
    step = sheet.options.sample_interval_s or usual_step(time)
    if not step:
        raise InputError(
            f"{sheet.table.name} covers a single moment, so a row's length is not known. "
            "Export a longer period, or pass --sample-interval."
        )
    return step


def _times_by_count(sheet: Sheet, device: Texts) -> Floats:
    """Make up times for rows that have none, `--sample-interval` apart for each GPU."""
    interval = sheet.options.sample_interval_s
    if interval is None:
        raise sheet.lacks(
            "the time",
            "Give the time between samples like --sample-interval 1s, "
            "or name the column like --columns time=NAME.",
        )
    seen: Counter[str] = Counter()
    time = np.empty(len(device))
    for row, name in enumerate(device):
        time[row] = seen[name] * interval
        seen[name] += 1
    sheet.findings.dated = False
    return time


def _devices_by_turn(sheet: Sheet, time: Floats) -> Texts:
    """Tell the GPUs apart in a log that does not name them.

    With no index, nvidia-smi still lists its GPUs in turn, a few milliseconds apart.
    """
    gaps = np.nan_to_num(np.diff(time))
    if len(gaps) > 2:
        starts = np.flatnonzero(np.concatenate([[True], gaps > np.percentile(gaps, 96) / 2]))
        sizes = np.diff(starts, append=len(time))
        size, bursts = Counter(sizes.tolist()).most_common(1)[0]
        if 1 < size <= _MAX_GPUS_IN_A_BURST and bursts >= max(2, 0.9 * (len(sizes) - 1)):
            sheet.findings.warn(
                f"It names no GPU, but its rows come {size} at a time, so they are read as "
                f"{size} GPUs. If a column tells them apart, name it like --columns device=NAME."
            )
            return (np.arange(len(time)) - np.repeat(starts, sizes)).astype(str).astype(object)
    sheet.findings.note("It names no GPU, so every row is taken to be from the same one.")
    return np.full(len(time), "", object)


def _check_is_a_series(sheet: Sheet, time: Floats) -> None:
    """Refuse a table that may be a list of jobs whose duration column went unrecognised.

    Such a list has a time and a number of GPUs too.
    """
    meaning = meaning_of(sheet.name("gpus"))
    names_a_level = meaning is not None and meaning.rank < 2
    if not (is_regular(time) or names_a_level or sheet.options.metric == "gpus"):
        raise sheet.lacks(
            "how long jobs ran, and its times are too uneven for samples",
            "If rows are jobs, name it like --columns duration=NAME. "
            "If each row gives the GPUs in use from then on, pass --metric gpus.",
        )


def _add_levels(
    sheet: Sheet, time: Floats, measures: dict[Measure, Floats], team: Texts | None = None
) -> None:
    """Add a series for each team, and within it for each partition, host or GPU model."""
    findings = sheet.findings
    instants = np.unique(time[sheet.sound])
    if not len(instants):
        return
    end = instants[-1] + _step(sheet, instants)
    if is_regular(instants):
        warn_of_gaps(np.diff(instants), findings)
    label = np.full(len(sheet), "", object)
    # With one row for each moment, a label that changes does not start a new series.
    is_split = len(instants) < sheet.sound.sum() or not is_regular(instants)
    if team is None:
        team = sheet.texts("team", "cluster", "user", "partition") if is_split else label
    for role in ("cluster", "user", "partition", "host", "gpu_model", "workload_type"):
        if is_split and sheet.has(role):
            label = label + "/" + np.array(sheet.peek(role), object)
    groups: dict[tuple[str, str], list[int]] = {}
    for row in np.flatnonzero(sheet.sound).tolist():
        groups.setdefault((team[row], label[row]), []).append(row)
    for (team_name, rest), members in groups.items():
        for measure, values in measures.items():
            rows = np.array(members)
            rows = rows[~np.isnan(values[rows])]
            if len(rows):
                times, means = _one_for_each_moment(sheet, rows, time, values)
                widths = sample_widths(times, instants, end)
                findings.levels.append(
                    Level(team_name + rest, measure, times, means, widths, team_name)
                )


def _one_for_each_moment(
    sheet: Sheet, rows: np.ndarray, time: Floats, values: Floats
) -> tuple[Floats, Floats]:
    """Return the distinct times and the mean at each. Refuse rows that often disagree."""
    times, moment, counts = np.unique(time[rows], return_inverse=True, return_counts=True)
    means = np.bincount(moment, values[rows]) / counts
    differing = abs(means[moment] - values[rows]) > 1e-9
    if differing.mean() > 0.1:
        raise InputError(
            f"{sheet.where(rows[differing.argmax()])}: other rows give other values for the same "
            "time. Name what tells them apart like --columns team=NAME, or if rows are jobs, "
            "how long they ran like --columns duration=NAME."
        )
    if repeats := len(rows) - len(times):
        sheet.findings.warn(f"{counted(repeats, 'row')} for a time already seen: averaged.")
    return times, means
