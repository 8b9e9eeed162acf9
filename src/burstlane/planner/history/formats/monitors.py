"""Reads logs that are not quite tables: `nvidia-smi`, its `dmon`, `dcgmi dmon`, web servers."""

import re

from burstlane.formats.tabular.tables import Table

_DMON_HEADER = re.compile(r"^# ?(?:(?:Date|Time) +)*(?:gpu|Entity|GPU)\b(?!.*,).*", re.MULTILINE)
_SCREEN_TIME = re.compile(r"\w{3} \w{3} +\d+ \d\d:\d\d:\d\d(?: [A-Z]+)? \d{4}")
_SCREEN_GPU = re.compile(r"\| +(\d+) +(\S.*?) +(?:On|Off|TCC|WDDM) +\|")
_SCREEN_USE = re.compile(r"MiB \| +(\d+%|N/A) ")
_ACCESS = re.compile(r'\[(\d\d/\w{3}/\d{4}:\d\d:\d\d:\d\d [-+]\d{4})\] "(\S*)')


def table_of_log(text: str, name: str) -> tuple[Table, str] | None:
    """Return the log as a table, with its format's name, or None if it is none of these."""
    opening = text[:8192]
    if header := _DMON_HEADER.search(opening):
        is_dcgm = "Entity" in header[0]
        return _dmon(text, name, header[0]), "dcgmi dmon" if is_dcgm else "nvidia-smi dmon"
    if re.search(r"^\| NVIDIA-SMI ", opening, re.MULTILINE):
        return _screens(text, name), "nvidia-smi"
    if _ACCESS.search(opening.lstrip().partition("\n")[0]):
        return _access_log(text, name), "access log"
    return None


def _dmon(text: str, name: str, header: str) -> Table:
    """Return the rows of either tool's `dmon` as a table."""
    table = Table(name, header.lstrip("# ").split())
    for line, content in enumerate(text.split("\n"), 1):
        # Both tools repeat their header, and a line of units, every screenful.
        if content.lstrip().startswith("#") or not re.search(r"\d", content):
            continue
        cells = re.sub(r"\b(GPU(?:-C?I)?) +(?=\d)", r"\1", content).split()
        if len(cells) == len(table.header):
            table.rows.append(tuple(cells))
            table.lines.append(line)
        else:
            table.misfits.append((line, len(cells)))
    return table


def _screens(text: str, name: str) -> Table:
    """Return a row for each GPU on each of the screens that plain `nvidia-smi` prints."""
    table = Table(name, ["timestamp", "index", "name", "utilization.gpu"])
    time, gpu = "", ("", "")
    for line, content in enumerate(text.split("\n"), 1):
        content = content[:200]
        if stamp := _SCREEN_TIME.match(content):
            time = stamp[0]
        elif found := _SCREEN_GPU.match(content):
            gpu = (found[1], found[2])
        elif use := _SCREEN_USE.search(content):
            table.rows.append((time, *gpu, use[1]))
            table.lines.append(line)
    return table


def _access_log(text: str, name: str) -> Table:
    table = Table(name, ["time", "method"])
    for line, content in enumerate(text.split("\n"), 1):
        if content.strip():
            found = _ACCESS.search(content)
            table.rows.append((found[1], found[2]) if found else ("", ""))
            table.lines.append(line)
    table.notes.append("Every line counts as a request: remove health checks and the like first.")
    return table
