"""Reads a column of GPU utilisation."""

import numpy as np

from burstlane.formats.tabular.tables import squash
from burstlane.model.errors import InputError
from burstlane.planner.history.cells.sheet import Sheet
from burstlane.planner.history.curve import Floats
from burstlane.planner.history.findings import Findings

# What NVIDIA's tools and the common exporters call it, and the value that means fully busy.
FULL_SCALE = {
    **dict.fromkeys(["utilizationgpu", "dcgmfidevgpuutil", "dcgmgpuutilization", "gputl"], 100),
    **dict.fromkeys(["sm", "nvidiagpudutycycle", "dutycycle", "gpugfxactivity"], 100),
    **dict.fromkeys(["dcgmfiprofgrengineactive", "gract", "nvidiasmiutilizationgpuratio"], 1),
    **dict.fromkeys(["dcgmfiprofsmactive", "smact"], 1),
}


def read_utilisation(sheet: Sheet, role: str = "utilisation") -> Floats:
    """Return the column as shares from 0 to 1, whether it holds percentages or fractions."""
    cells, column = sheet.cells(role, "utilisation"), sheet.name(role)
    values = sheet.amounts(cells, column, most=np.finfo(float).max)
    unit = sheet.unit(role).lower()
    stated: float | None = FULL_SCALE.get(squash(column))
    if unit in ("ratio", "fraction"):
        stated = 1
    elif unit[:1] in ("%", "p"):
        stated = 100
    if any("%" in cell for cell in cells[:200]):
        stated = 100
    elif _look_like_fractions(values):
        stated = stated if stated == 1 else None  # A spreadsheet keeps 45% as 0.45.
    scale = full_scale(values, stated, sheet.options.utilisation_unit, column, sheet.findings)
    return sheet.within(values / scale, cells, column, 1.001)


def full_scale(
    values: Floats, stated: float | None, chosen: str | None, name: str, findings: Findings
) -> float:
    """Return the value that means fully busy, 100 or 1.

    The user's flag (`chosen`) goes first, then the file's word (`stated`), then the values.
    """
    if chosen:
        return 100 if chosen == "percent" else 1
    if stated:
        return stated
    if np.nanmax(values, initial=0) != 1 and not _look_like_fractions(values):
        return 100
    if not _look_like_fractions(values):
        raise InputError(
            f"{findings.name}: `{name}` is only ever 0 or 1, which may be 1% or 100%. "
            "Pass --utilisation-unit percent or fraction."
        )
    findings.note(
        f"`{name}` never passes 1, so 1 is read as 100% (--utilisation-unit changes that)."
    )
    return 1


def _look_like_fractions(values: Floats) -> bool:
    return bool(np.nanmax(values, initial=0) <= 1 and ((values > 0) & (values < 1)).any())
