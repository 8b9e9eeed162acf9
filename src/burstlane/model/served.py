"""This record counts what a workload got done. Unit costs are divided by these counts."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Served:
    """A workload has done this much in one pool since the last such record."""

    at: float
    workload: str
    pool: str
    requests: int = 0
    tokens: int = 0
    tasks: int = 0
    # The requests came with this calling key, and spent this long on replicas.
    key: str = ""
    busy_s: float = 0
