"""This record says how much of its resources some work has really used."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Measurement:
    """It covers the `seconds` before `at`. A figure that could not be read is None.

    It is about one member of an attempt or, with no `attempt`, about a team's native jobs.
    """

    at: float
    seconds: float
    team: str
    pool: str
    gpus: int
    gpu: float | None  # the share of the time in which those GPUs worked
    attempt: str | None = None
    rank: int = 0
    gpu_memory: int | None = None
    gpu_memory_total: int | None = None
    cpus: float | None = None
    memory: int | None = None
