"""Parses Slurm's ways of writing times, sizes, GPUs and lists of hosts."""

import itertools
import math
import re

from burstlane.model.errors import InputError

MIB = 2**20
_MAX_HOSTS = 1_000_000

_MAX_GPUS = 10**9

# `gres/gpumem` and `gres/gpuutil` are measurements, and don't match.
_GPUS = re.compile(
    r"(?:gres[:/])?gpu(?::(?P<type>[\w.()+-]+))??(?::no_consume)?"
    r"(?:[:=](?P<count>\d+(?:\.\d+)?)(?P<times_1024>K)?)?"
)
_MARK = re.compile(r"\s*burstlane(?:[\s:,;]+(.*))?", re.IGNORECASE | re.DOTALL)


def parse_time_limit(text: str) -> float | None:
    """Return the seconds in `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.

    None means that there is no limit.
    """
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return None
    found = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", text, re.ASCII)
    if not found:
        raise InputError(f"{text[:60]!r} is not a time. Write it like 30, 2:00:00 or 1-12.")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    within_day = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(found[1] or 0) * 86400 + within_day or None


def parse_memory(text: str) -> int:
    """Return a size in bytes. Slurm's units are powers of 1,024, and a bare number is MiB."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)(?:([KMGTP])(?:I?B)?)?", text.upper(), re.ASCII)
    if not found:
        raise InputError(f"{text[:60]!r} is not a size. Write it like 500M or 64G.")
    return int(float(found[1]) * 1024 ** ("KMGTP".index(found[2] or "M") + 1))


def gres_entries(gres: str) -> list[str]:
    """Split a list of resources at its commas, and drop the details in parentheses."""
    return [entry.strip() for entry in re.sub(r"\((?!null)[^)]*\)", "", gres).split(",")]


def gpus_in_entry(entry: str) -> tuple[str | None, float] | None:
    """Return the type and number of GPUs in one entry, or None if it is another resource."""
    if not (found := _GPUS.fullmatch(entry[:200])):
        return None
    gpu_type = None if found["type"] in ("(null)", "no_consume") else found["type"]
    return gpu_type, float(found["count"] or 1) * (1024 if found["times_1024"] else 1)


def gpus_by_type(gres: str) -> dict[str | None, int]:
    """Count the whole GPUs in a list of resources. Those of no stated type are under None.

    It reads `gpu:a100:4(S:0-1),shard:8`, `gres:gpu:2` and `cpu=4,gres/gpu=2` alike.
    """
    counts: dict[str | None, int] = {}
    for gpu_type, count in filter(None, map(gpus_in_entry, gres_entries(gres))):
        if count.is_integer() and count < _MAX_GPUS:
            counts[gpu_type] = counts.get(gpu_type, 0) + int(count)
    return counts


def expand_hosts(hosts: str) -> list[str]:
    """Return each name in a list such as `gpu[08-10],login`, in order."""
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hosts):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        _check_count(len(names) + math.prod(map(len, choices)), hosts)
        names += map("".join, itertools.product(*choices))
    return names


def keys_in_comment(comment: str) -> dict[str, str] | None:
    """Return the workload keys in a comment such as `burstlane team=vision datasets=a,b`.

    Any other comment gives None.
    """
    found = _MARK.fullmatch(comment)
    if not found:
        return None
    words = re.sub(r"\s*([=,])\s*", r"\1", found[1] or "").replace(";", " ")
    pairs = (word.partition("=") for word in re.sub(r",(?=\w+=)", " ", words).split())
    return {key: value for key, _, value in pairs}


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        if not re.fullmatch(r"\d{1,18}(-\d{1,18})?", span):
            raise InputError(f"[{ranges[:60]}] is not a range of hosts. Write it like [08-10,12].")
        first, _, last = span.partition("-")
        _check_count(len(numbers) + int(last or first) - int(first), ranges)
        numbers += [
            str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1)
        ]
    return numbers


def _check_count(count: int, hosts: str) -> None:
    if count > _MAX_HOSTS:
        raise InputError(f"{hosts[:60]!r} names over {_MAX_HOSTS:,} hosts. Name fewer.")
