"""This module describes the disks that a rented node is launched with.

Each provider's pool type chooses them.
"""

from dataclasses import dataclass

FREE_IOPS = 3000
_IOPS_PER_MIBPS = 4
# While a GPU waits for an image or for weights, it costs far more than a faster disk does.
_GPU_NODE_MIBPS = 500


@dataclass(frozen=True)
class Disks:
    """A node's boot disk, and the local SSDs that have to be requested beside it."""

    type: str
    gib: int
    billed_gib: int
    mibps: int | None = None
    """The throughput in MiB/s, or None where the type and the size decide it."""
    free_mibps: int = 0
    """The part of that throughput that the disk's own price includes."""
    local_ssds: int = 0
    local_ssd_gib: int = 0
    """The size of each local SSD."""

    @property
    def iops(self) -> int:
        """Return the fewest operations a second that allow the throughput."""
        return max(FREE_IOPS, _IOPS_PER_MIBPS * (self.mibps or 0))


def throughput_mibps(configured: float | None, gpus: int, free_mibps: int) -> int:
    """Return the MiB/s to buy for a disk. `configured` is the pool's own, in bytes a second."""
    usual = _GPU_NODE_MIBPS if gpus else free_mibps
    return max(round(configured / 2**20) if configured else usual, free_mibps)
