"""The instance types that burstlane knows by name.

docs/tasks/clouds/prices.md credits the tables.
"""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from burstlane.model.gpus import NO_GPUS, Gpus, named_gpus

CLOUDS = ("aws", "gcp", "azure")


@dataclass(frozen=True)
class InstanceType:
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
        for row in built_in_rows("gpu-types", "added-types", "cpu-types")
        if row["cloud"] == cloud
    }


def built_in_rows(*tables: str) -> Iterator[dict[str, str]]:
    for table in tables:
        text = files("burstlane.clouds.catalog").joinpath(f"{table}.csv").read_text()
        yield from csv.DictReader(text.splitlines())
