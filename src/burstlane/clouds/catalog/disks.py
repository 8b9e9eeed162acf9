"""The disks that a node gets on each cloud, and what they and its address add to its price."""

import math
from dataclasses import dataclass
from decimal import Decimal

from burstlane.clouds.catalog.quotes import HOURS_A_MONTH, usd_rate
from burstlane.model.config.config import Config
from burstlane.model.config.pools import Pool
from burstlane.model.money import to_micros

NEEDS_HYPERDISK = ("a3-ultra", "a4", "c4", "g4", "n4")
# Google's types that take local SSDs without coming with any. One for each GPU is always allowed.
_TAKES_LOCAL_SSDS = ("a2-highgpu", "a2-megagpu", "g2-")
_MOST_LOCAL_SSDS, _LOCAL_SSD_GIB = 8, 375

# While a GPU waits for an image or for weights, it costs far more than a faster disk does.
_GPU_NODE_MIBPS = 500
# The disk types whose speed is bought apart from their size, and the MiB/s that come with them.
_FREE_MIBPS = {"gp3": 125, "hyperdisk-balanced": 140}
_FREE_IOPS, _IOPS_A_MIBPS = 3000, 4

# List prices in US dollars for a month, in US regions.
_USD_A_GIB = {
    "gp3": "0.08",
    "pd-standard": "0.04",
    "pd-balanced": "0.10",
    "pd-ssd": "0.17",
    "hyperdisk-balanced": "0.08",
    "Standard_LRS": "0.045",
    "StandardSSD_LRS": "0.075",
    "Premium_LRS": "0.15",
}
_USD_A_LOCAL_GIB, _USD_A_MIBPS, _USD_AN_IOPS = map(Decimal, ("0.08", "0.04", "0.005"))
_USD_AN_ADDRESS = Decimal("0.005") * HOURS_A_MONTH


@dataclass(frozen=True)
class Disks:
    """A node's boot disk, and the local SSDs that have to be asked for beside it."""

    type: str
    gib: int
    # None where the type and the size decide the speed.
    mibps: int | None
    local_ssds: int

    @property
    def iops(self) -> int:
        """The least that allows the throughput."""
        return max(_FREE_IOPS, _IOPS_A_MIBPS * (self.mibps or 0))


def disks_of(pool: Pool, instance_type: str, gpus: int) -> Disks:
    """Return what a node of this type, with this many GPUs, is launched with."""
    disk_type, mibps, local_ssds = _disk_type(pool, instance_type, gpus), None, 0
    if free_mibps := _FREE_MIBPS.get(disk_type):
        usual = _GPU_NODE_MIBPS if gpus else free_mibps
        wanted = round(pool.disk_throughput / 2**20) if pool.disk_throughput else usual
        mibps = max(wanted, free_mibps)
    is_google = pool.cloud == "gcp"
    if is_google and pool.direct and pool.gcp.local_ssd:
        local_ssds = min(gpus, _MOST_LOCAL_SSDS) * instance_type.startswith(_TAKES_LOCAL_SSDS)
    return Disks(disk_type, math.ceil(pool.disk_size / 2**30), mibps, local_ssds)


def price_of_parts(config: Config, pool: Pool, disks: Disks) -> int:
    """Return the millionths that the disks and the public address cost for an hour."""
    rate = usd_rate(config)
    # Azure bills a disk as the next size that is a power of two.
    billed_gib = 2 ** math.ceil(math.log2(disks.gib)) if pool.cloud == "azure" else disks.gib
    dearest = max(_USD_A_GIB.values(), key=Decimal)
    listed = Decimal(_USD_A_GIB.get(disks.type, dearest)) * rate
    agreed = {str(cloud): price for cloud, price in config.prices.disks.items()}
    usd = _USD_A_LOCAL_GIB * _LOCAL_SSD_GIB * disks.local_ssds
    usd += _USD_AN_ADDRESS * pool.public_address
    if disks.mibps:
        usd += _USD_A_MIBPS * (disks.mibps - _FREE_MIBPS[disks.type])
        usd += _USD_AN_IOPS * (disks.iops - _FREE_IOPS)
    monthly = agreed.get(pool.cloud or "", listed) * billed_gib + usd * rate
    return to_micros(monthly / HOURS_A_MONTH)


def _disk_type(pool: Pool, instance_type: str, gpus: int) -> str:
    if pool.cloud == "azure":
        return pool.azure.disk_type or ("Premium_LRS" if gpus else "StandardSSD_LRS")
    if pool.cloud != "gcp":
        return "gp3"
    if instance_type.startswith(NEEDS_HYPERDISK):
        return pool.gcp.disk_type or "hyperdisk-balanced"
    return pool.gcp.disk_type or ("pd-ssd" if gpus else "pd-balanced")
