"""Tells which kind of table this is, going by its columns."""

from burstlane.formats.tabular.tables import squash
from burstlane.model.errors import InputError
from burstlane.planner.history.cells.sheet import Sheet
from burstlane.planner.history.cells.utilisation import FULL_SCALE
from burstlane.planner.history.formats import sample_tables, slurm
from burstlane.planner.history.formats.job_tables import read_jobs

_SIZES = ("gpus", "gpus_per_node", "gpu_time", *slurm.TRES_ROLES)


def read_sheet(sheet: Sheet) -> str:
    """Read the table into its findings, and say what it was."""
    sheet.check_widths()
    if not len(sheet):
        raise InputError(
            f"{sheet.table.name} has a header but no rows. Export a period with work in it."
        )
    has, metric = sheet.has, sheet.options.metric
    if slurm.is_sacct(sheet):
        read_jobs(sheet)
        return "sacct"
    if has("request_rate", "requests") and not has(*_SIZES, "utilisation", "input_tokens"):
        sample_tables.read_request_rates(sheet)
        return "request rates"
    if has("input_tokens", "output_tokens", "request") and not has(*_SIZES, "utilisation"):
        if has("request_rate", "requests"):
            sample_tables.read_request_rates(sheet)
            return "request rates"
        sample_tables.read_requests(sheet)
        return "requests"
    if _is_of_single_gpus(sheet):
        sample_tables.read_gpu_samples(sheet)
        return "GPU samples"
    if has("duration", "end", "submit") and not (metric and not has(*_SIZES)):
        read_jobs(sheet)
        return "jobs"
    if measure := _measure_of_columns(sheet):
        sample_tables.read_columns_as_series(sheet, measure)
        return {"gpus": "demand", "utilisation": "GPU samples"}.get(measure, "request rates")
    if has("gpu_time") and not has("gpus", "id"):
        sample_tables.read_gpu_hours(sheet)
        return "usage"
    if has("gpu_time") or (has("id") and has(*_SIZES) and metric != "gpus"):
        read_jobs(sheet)
        return "jobs"
    if has("gpus"):
        sample_tables.read_demand(sheet)
        return "demand"
    if metric == "requests":
        sample_tables.read_requests(sheet)
        return "requests"
    raise sheet.lacks(
        "GPUs or requests",
        "Say what they mean: for jobs like --columns submit=NAME,duration=NAME,gpus=NAME, "
        "for demand like --columns time=NAME,gpus=NAME. If each column is a series, pass "
        "--metric gpus, utilisation or requests.",
    )


def _is_of_single_gpus(sheet: Sheet) -> bool:
    """Return whether each row is one sample of one GPU's utilisation."""
    if (
        not sheet.has("utilisation")
        or sheet.has("end", "submit")
        or _has_a_column_for_each_gpu(sheet)
    ):
        return False
    # Beside a utilisation, a column called just `gpu` is an index.
    is_index = sheet.has("gpus") and squash(sheet.name("gpus").partition("[")[0]) == "gpu"
    return not sheet.has("gpus") or (is_index and not sheet.has("duration"))


def _has_a_column_for_each_gpu(sheet: Sheet) -> bool:
    names = [sheet.table.header[at] for at in sheet.positions("utilisation")]
    return len(names) > len(set(names))


def _measure_of_columns(sheet: Sheet) -> str | None:
    """Return what all the columns of numbers measure, if each is a series of its own."""
    if not sheet.has("time", "start") or (sheet.has("gpus") and "gpus" in sheet.options.roles):
        return None
    positions = sample_tables.value_columns(sheet)
    names = [squash(sheet.table.header[at]) for at in positions]
    if not names:
        return None
    known = tuple(name for name in FULL_SCALE if len(name) > 5)
    if _has_a_column_for_each_gpu(sheet) or all(name.startswith(known) for name in names):
        return "utilisation"
    if sheet.has("gpus"):
        return None
    metric = sheet.options.metric
    is_rate = metric == "requests" and sample_tables.has_even_steps(sheet)
    return metric if is_rate or metric in ("gpus", "utilisation") else None
