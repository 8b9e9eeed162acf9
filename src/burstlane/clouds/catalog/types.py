"""This module lists the instance types that burstlane knows by name.

docs/tasks/clouds/prices.md credits the tables.
"""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from burstlane.clouds.registry import provider_of
from burstlane.model.gpus import NO_GPUS, Gpus, named_gpus


@dataclass(frozen=True)
class InstanceType:
    """This says what one machine of an instance type has."""

    gpus: Gpus
    cpus: int  # 0 if unknown, as is `memory`
    memory: int  # bytes


def instance_type(
    model: str, gpus: int, gpu_memory_gb: float | None, cpus: int, memory_gib: float
) -> InstanceType:
    named = named_gpus(model, gpus) if gpus else NO_GPUS
    if gpus and gpu_memory_gb:
        named = named._replace(memory_gb=round(gpu_memory_gb))
    return InstanceType(named, cpus, int(memory_gib * 2**30))


@cache
def known_types(cloud: str) -> Mapping[str, InstanceType]:
    return {
        row["instance_type"]: instance_type(
            row.get("gpu_model", ""),
            int(row.get("gpu_count", 0)),
            float(row.get("gpu_memory_gb", 0)),
            int(row["vcpus"]),
            float(row["memory_gib"]),
        )
        for row in built_in_rows(cloud, "gpu-types", "added-types", "cpu-types")
    }


def built_in_rows(cloud: str, *tables: str) -> Iterator[dict[str, str]]:
    """Yield the rows of those of these tables that the cloud's package has."""
    if (package := provider_of(cloud).price_tables) is None:
        return
    for table in tables:
        if (file := files(package) / "tables" / f"{table}.csv").is_file():
            yield from csv.DictReader(file.read_text().splitlines())
