"""Handles what is particular to `sacct`: steps, resource lists, unquoted text and its JSON."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from burstlane.formats.sbatch.slurm_syntax import gpus_in_entry, gres_entries
from burstlane.formats.tabular.tables import Records, Table, squash
from burstlane.model.errors import InputError
from burstlane.planner.history.cells.sheet import MAX_GPUS, Mask, Sheet
from burstlane.planner.history.curve import Floats, Texts
from burstlane.planner.history.findings import counted
from burstlane.planner.history.formats.documents import dig, table_of_records, text_of

TRES_ROLES = ("tres", "requested_tres", "tres_per_node")
EXPORT_AGAIN = (
    "Export it again with: sacct --allusers --allocations --duplicates --parsable2 "
    "--starttime YYYY-MM-DD --format "
    "JobID,Account,User,State,Submit,Start,End,ElapsedRaw,Timelimit,AllocTRES,JobName"
)

_OWN_NAMES = {"alloctres", "reqtres", "allocgres", "reqgres", "jobidraw", "elapsedraw", "alloccpus"}
_FREE_TEXT = {"jobname", "submitline", "constraints", "workdir", "extra", "reason", "container"}
_STEP = re.compile(r"\d[\d_+]*\.(?:batch|extern|interactive|\w+\+)")
_TIME = re.compile(r"|Unknown|None|\d{4}-\d\d-\d\d.\d\d:\d\d:\d\d|\d{9,10}")
_SHAPES = {
    **dict.fromkeys(["submit", "start", "end", "eligible"], _TIME),
    **dict.fromkeys(["elapsed", "elapsedraw"], re.compile(r"[-\d:.]*|INVALID")),
    **dict.fromkeys(["alloctres", "reqtres"], re.compile(r"|[\w/:.-]+=\S*")),
    **dict.fromkeys(["jobid", "jobidraw"], re.compile(r"\d\S*")),
    "state": re.compile(r"[A-Z_+]+(?: by \d+)?"),
}
# A line with a job id or a time in a field of its own is the start of a record.
_JOB_START = re.compile(r"(?:^|\|)\d[-\d_+.T:]*\|")
_MAX_RECORD_LINES = 500


class _Resources(NamedTuple):
    """What one cell's list of resources says about a job."""

    gpus: float
    nodes: float
    model: str
    is_cut: bool  # The column's width cut the list short, in a place where GPUs may have been.


def is_sacct(sheet: Sheet) -> bool:
    if _has_sacct_names(sheet.table.header):
        return True
    return sheet.has("id") and any(map(_STEP.fullmatch, sheet.peek("id")[:1000]))


def _has_sacct_names(header: Sequence[str]) -> bool:
    return {"JobID", "Elapsed"} <= set(header) or not _OWN_NAMES.isdisjoint(map(squash, header))


def drop_steps(sheet: Sheet) -> None:
    """Leave out job steps, which repeat their job's GPUs. A dot in the id marks one."""
    is_step = np.zeros(len(sheet), bool)
    for position in sheet.positions("id"):
        is_step |= np.array(["." in cell for cell in sheet.table.column(position)], bool)
    # The id may be missing, cut short, or made a number by a spreadsheet (7.0 becomes 7). sacct
    # also gives a step no user and no partition.
    owners = [sheet.peek(role) for role in ("user", "partition") if sheet.has(role)]
    ids = sheet.peek("id") if sheet.has("id") else ["+"] * len(sheet)
    if owners:
        is_owned = [any(cells) for cells in zip(*owners, strict=True)]
        jobs = {job for job, owned in zip(ids, is_owned, strict=True) if owned}
        in_doubt = np.array([job in jobs or job.endswith("+") for job in ids], bool)
        is_step |= in_doubt & ~np.array(is_owned, bool) & any(is_owned)
    elif any(job.endswith("+") and "." not in job and "[" not in job for job in ids):
        sheet.findings.warn(f"Without whole job ids, steps may count as jobs. {EXPORT_AGAIN}")
        if sheet.has("name"):
            is_step |= np.isin(sheet.peek("name"), ["batch", "extern"])
    if is_step.any():
        steps = counted(is_step.sum(), "job step")
        sheet.findings.note(f"Not counted: {steps}, since a job's own row has its GPUs.")
        sheet.keep(~is_step)


def read_resources(sheet: Sheet, nodes: Floats, ran: Mask) -> tuple[Floats, Floats, Texts]:
    """Return each job's GPUs, nodes and GPU model, from lists like `cpu=8,gres/gpu=2,node=1`."""
    found = np.zeros((len(sheet), 2))
    model = np.full(len(sheet), "", object)
    is_cut = np.zeros(len(sheet), bool)
    for role in filter(sheet.has, TRES_ROLES):
        # What was asked for stands in only where nothing says what was given.
        if role != "tres" and sheet.has("tres") and any(sheet.peek("tres")):
            break
        for position in sheet.positions(role):
            cells = sheet.table.column(position)
            parsed = {cell: _resources(cell) for cell in set(cells)}
            rows = [parsed[cell] for cell in cells]
            amounts = np.array([row[:2] for row in rows], float).reshape(-1, 2)
            if role == "tres_per_node":
                amounts[:, 0] *= np.fmax(nodes, 1)
            if amounts[:, 0].any() or "gpus" not in sheet.findings.columns:
                sheet.findings.columns["gpus"] = sheet.table.header[position]
            found = np.where(found > 0, found, amounts)
            model = np.where(model != "", model, np.array([row.model for row in rows], object))
            is_cut |= np.array([row.is_cut for row in rows], bool)
        if role != "tres":
            sheet.findings.warn(
                f"It lacks AllocTRES, so GPUs are those asked for in {sheet.name(role)}."
            )
    if (hidden := is_cut & ran & (found[:, 0] == 0)).any():
        raise InputError(
            f"{sheet.where(int(hidden.argmax()))}: sacct cut the list of resources short, where "
            f"it shows a +, so the job's GPUs are not known. {EXPORT_AGAIN}"
        )
    sheet.reject(
        found.max(axis=1, initial=0) > MAX_GPUS, lambda _: "its resources are out of range"
    )
    if ran.any() and not found[:, 0].any():
        sheet.findings.note("Slurm records GPUs only if AccountingStorageTRES includes gres/gpu.")
    return found[:, 0], np.where(found[:, 1] > 0, np.fmin(found[:, 1], MAX_GPUS), nodes), model


def _resources(cell: str) -> _Resources:
    """Parse one list of resources. A total of GPUs counts in place of those listed by type."""
    entries = gres_entries(cell)
    cut = entries.pop() if cell.endswith("+") else None
    total, nodes, typed = None, 0.0, {}
    for entry in entries:
        if re.fullmatch(r"node=\d+", entry):
            nodes = float(entry[5:])
        elif found := gpus_in_entry(entry):
            gpu_type, count = found
            if gpu_type:
                typed[gpu_type] = count
            else:
                total = count
    gpus = sum(typed.values()) if total is None else total
    # The list is in alphabetical order, so a cut after `gres` hides no GPU.
    is_cut = cut is not None and max([*entries, cut.rstrip("+")]) < "h"
    return _Resources(gpus, nodes, max(typed, key=typed.__getitem__, default=""), is_cut)


def mend(header: Sequence[str], records: Records, delimiter: str) -> Records:
    """Undo what sacct's lack of quoting does: line breaks and delimiters inside a field."""
    if not delimiter.strip(" ") or not _has_sacct_names(header):
        return records
    return _mended([squash(name) for name in header], iter(records), delimiter)


def _mended(names: list[str], records: Iterator[tuple[int, list[str]]], delimiter: str) -> Records:
    """Yield the records, with lines joined and surplus fields merged until they fit the header."""
    width = len(names)
    ends_in_text = _is_free_text(next(filter(None, reversed(names))))
    held: list[tuple[int, list[str]]] = []  # These are short lines that may add up to one record.
    for line, cells in records:
        if not held and len(cells) == width:
            yield line, cells
            continue
        if (
            not held
            and ends_in_text
            and len(cells) < width
            and not _JOB_START.search("|".join(cells))
        ):
            continue  # This is the rest of the last field of the record before.
        if whole := _fitted(names, cells, delimiter):
            yield from held
            held = []
            yield line, whole
            continue
        held.append((line, cells))
        for first in range(len(held) - 1):
            if len(held[first][1]) > 1 and (
                whole := _fitted(names, _joined(held[first:]), delimiter)
            ):
                yield from held[:first]
                yield held[first][0], whole
                held = []
                break
        if len(held) > _MAX_RECORD_LINES or (held and len(held[0][1]) > width):
            yield held.pop(0)
    yield from held


def _is_free_text(name: str) -> bool:
    return name in _FREE_TEXT or name.endswith("comment")


def _joined(pieces: list[tuple[int, list[str]]]) -> list[str]:
    cells = list(pieces[0][1])
    for _, more in pieces[1:]:
        cells[-1:] = [f"{cells[-1]} {more[0]}", *more[1:]]
    return cells


def _fitted(names: list[str], cells: list[str], delimiter: str) -> list[str] | None:
    """Return the cells as one record, if there is a way to make them fit that looks right."""
    if delimiter == "," and len(cells) > len(names):
        cells = _with_lists_rejoined(cells)
    surplus = len(cells) - len(names)
    if surplus < 0:
        return None
    ways = [cells[: len(names)]] if surplus <= 1 and not any(cells[len(names) :]) else []
    ways += [
        [*cells[:at], delimiter.join(cells[at : at + surplus + 1]), *cells[at + surplus + 1 :]]
        for at, name in enumerate(names)
        if surplus and _is_free_text(name)
    ]
    checks = [(at, _SHAPES[name]) for at, name in enumerate(names) if name in _SHAPES]
    fitting = (way for way in ways if all(shape.fullmatch(way[at]) for at, shape in checks))
    return next(fitting, ways[0] if ways and not any(cells[len(names) :]) else None)


def _with_lists_rejoined(cells: list[str]) -> list[str]:
    """Rejoin `cpu=1,mem=4G` and `node[1,3]`, which `--delimiter=,` splits at their commas."""
    joined: list[str] = []
    for cell in cells:
        previous = joined[-1] if joined else ""
        key = re.match(r"[a-z][\w/:.-]*=", cell)
        # A key that the list already has begins the next list.
        extends = (
            key and re.match(r"[a-z][\w/:.-]*=", previous) and f",{key[0]}" not in f",{previous}"
        )
        if extends or previous.count("[") > previous.count("]"):
            joined[-1] += f",{cell}"
        else:
            joined.append(cell)
    return joined


def is_sacct_record(record: dict[str, Any]) -> bool:
    return isinstance(record.get("time"), dict) and ("tres" in record or "job_id" in record)


def table_of_json(name: str, jobs: list[dict[str, Any]]) -> Table:
    """Return the jobs of `sacct --json` or slurmrestd as the text format would have them."""
    return table_of_records(name, [_json_row(job) for job in jobs], line_word="job")


def _json_row(job: dict[str, Any]) -> dict[str, str]:
    """Return one job under the names of sacct's columns."""

    def instant(key: str) -> str:
        text = _json_text(dig(job, "time", key))
        # Zero is "not yet", and the two largest 32-bit numbers are "never" and "no value".
        return "" if text.partition(".")[0] in ("0", "4294967294", "4294967295") else text

    allocated = dig(job, "tres", "allocated")
    return {
        "JobID": _json_text(job.get("job_id")).partition(".")[0],
        "Cluster": _json_text(job.get("cluster")),
        "Account": _json_text(job.get("account") or dig(job, "association", "account")),
        "User": _json_text(job.get("user") or dig(job, "association", "user")),
        "JobName": _json_text(job.get("name")),
        "TimelimitRaw": _json_text(dig(job, "time", "limit")),
        "State": _json_text(dig(job, "state", "current")),
        "Submit": instant("submission"),
        "Start": instant("start"),
        "End": instant("end"),
        "ElapsedRaw": _json_text(dig(job, "time", "elapsed")),
        "AllocTRES": ",".join(
            map(_json_resource, allocated if isinstance(allocated, list) else [])
        ),
    }


def _json_resource(entry: Any) -> str:
    kind, name, count = (_json_text(dig(entry, key)).lower() for key in ("type", "name", "count"))
    return f"{kind}{'/' * bool(name)}{name}={count.removesuffix('.0')}"


def _json_text(value: Any) -> str:
    """Return a value as text. From 23.02 on, states are lists and many numbers are objects."""
    if isinstance(value, dict):
        is_set = value.get("set", True) and not value.get("infinite")
        value = value.get("number") if is_set else None
    if isinstance(value, list):
        value = value[0] if value else None
    return text_of(value)
