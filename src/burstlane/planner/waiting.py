"""Sums up how long a replay's jobs waited: in all, and for each size of job."""

from dataclasses import dataclass

import numpy as np

from burstlane.planner.history.curve import Floats
from burstlane.planner.work import JobColumns

# Each is the most GPUs in one class of size. Larger jobs make up a last class.
_SIZE_LIMITS = (1, 4, 8, 32)


@dataclass(frozen=True)
class SizeWaits:
    """The waits of the jobs that have from `least_gpus` to `most_gpus`."""

    least_gpus: int
    most_gpus: int
    jobs: int
    share_of_work: float
    share_of_waiting: float
    wait_mean_s: float
    wait_p95_s: float
    wait_max_s: float


def waits_by_size(work: JobColumns, waits: Floats) -> tuple[SizeWaits, ...]:
    """Return an entry for each class of size that ran. A job that never did has a wait of NaN."""
    ran, size_class = ~np.isnan(waits), np.searchsorted(_SIZE_LIMITS, work.gpus)
    all_waiting_s, entries = float(np.nansum(waits)), []
    for number in np.unique(size_class[ran]):
        picked = ran & (size_class == number)
        gpus, own = work.gpus[picked], waits[picked]
        entries.append(
            SizeWaits(
                least_gpus=int(gpus.min()),
                most_gpus=int(gpus.max()),
                jobs=len(own),
                share_of_work=float(work.gpu_hours[picked].sum() / work.gpu_hours.sum()),
                share_of_waiting=float(own.sum()) / (all_waiting_s or 1),
                wait_mean_s=float(own.mean()),
                wait_p95_s=float(np.percentile(own, 95)),
                wait_max_s=float(own.max()),
            )
        )
    return tuple(entries)
