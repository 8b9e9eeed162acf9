"""This module reads GPU models and counts: `A100:2`, `4090:2`, `1`, or what nvidia-smi prints."""

import math
import re
from typing import NamedTuple

from burstlane.model.errors import InputError

MAX_GPUS_PER_NODE = 1024

_MAKERS_WORDS = re.compile(
    r"NVIDIA|TESLA|GEFORCE|QUADRO|GRID|AMD|INSTINCT|GENERATION|GPU|SERVER"
    r"|SXM\d?|PCIE|NVL|HBM\w*|DGXS|FHHL|AC|VF|MIG"
)
# These words may follow a model without making it another: its edition, board, or way of sale.
_EDITION = re.compile(r"(?<=.)(BLACKWELL\w*|OAM|MEGA|SHARED)$")
# A MIG profile, such as 3g.20gb: so many of the GPU's slices, and their memory.
_MIG_PROFILE = re.compile(r"(?<![A-Z0-9])(\d)G\.(\d+)GB(?:[+._-]ME\b)?")
# Other GPUs that can be sliced have seven slices.
_MIG_SLICES = {"A30": 4, "PRO6000": 4}
# A Grace Hopper is named after the memory of its CPU.
_GRACE_MEMORY_GB = (120, 240, 480)
# Memory in GB of each model's smallest variant, for when a file names only the model.
_MEMORY_GB = {
    "K80": 12, "P100": 16, "T4": 16, "V100": 16, "A10": 24, "A10G": 24, "A30": 24, "L4": 24,
    "3090": 24, "4090": 24, "5090": 32, "A100": 40, "A40": 48, "A6000": 48, "L40": 48,
    "L40S": 48, "H100": 80, "H200": 141, "B200": 180, "MI300X": 192, "PRO4500": 32,
    "PRO6000": 96, "GH200": 96, "B300": 268,
}  # fmt: skip
_SIZES_SOLD_GB = (8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 72, 80, 94, 96, 141, 144, 180, 192)
# Error correction takes a sixteenth of some GPUs' memory, and the firmware a little more.
_LEAST_SHARE_REPORTED = 0.92


class Gpus(NamedTuple):
    """This counts the GPUs on one node. A model or a memory of None means any, or unknown."""

    number: int
    model: str | None = None
    memory_gb: int | None = None

    def __str__(self) -> str:
        memory = f"{self.memory_gb}GB" if self.memory_gb else None
        kind = "-".join(filter(None, (self.model, memory)))
        return f"{kind}:{self.number}" if kind else str(self.number)

    @property
    def memory(self) -> int:
        """Return the bytes on each GPU, or 0 if unknown. Makers say GB and mean GiB."""
        return (self.memory_gb or _MEMORY_GB.get(self.model or "", 0)) * 2**30

    @property
    def is_slice(self) -> bool:
        """Return whether these are MIG slices, which work that names a GPU model does not get."""
        return "MIG" in (self.model or "")

    @property
    def share(self) -> float:
        """Return what part of a whole GPU each of these is."""
        model = self.model or ""
        sliced, shared = re.search(r"(.*)MIG(\d)G", model), re.search(r"SHARED([1-9]\d*)$", model)
        share = min(int(sliced[2]) / _MIG_SLICES.get(sliced[1], 7), 1) if sliced else 1
        return share / int(shared[1]) if shared else share

    def shared_by(self, sharers: int) -> "Gpus":
        """Return the kind that is one of so many turns on such a GPU, as in A100SHARED4."""
        if sharers < 2:
            return self
        memory_gb = max(self.memory // 2**30 // sharers, 1) if self.memory else None
        return Gpus(self.number, f"{self.model or ''}SHARED{sharers}", memory_gb)


NO_GPUS = Gpus(0)


def memory_as_sold(mebibytes: int) -> int:
    """Return the bytes that a GPU is sold with, given the MiB that its driver reports.

    An H100 of 80 GB reports 81,559 MiB, and an L4 of 24 GB 23,034. Files and clouds name the size
    on the box, so an owned GPU has to count as that too, or its like would be rented beside it.
    """
    reported_gb = mebibytes / 1024
    sold = (gb for gb in _SIZES_SOLD_GB if gb * _LEAST_SHARE_REPORTED <= reported_gb <= gb)
    return next(sold, math.ceil(reported_gb)) * 2**30


def parse_gpus(value: str | int) -> Gpus:
    """Parse a count, a model, or both, as in `2`, `A100` and `A100-80GB:2`."""
    text = str(value).strip()[:100]
    name, colon, number = (part.strip() for part in text.partition(":"))
    if not colon:
        # Alone, a number is a count, unless it is as large as a model's name (4090).
        is_count = re.fullmatch(r"[-+]?\d*\.?\d*", name) and not re.fullmatch(r"[2-9]0\d0", name)
        name, number = ("", name) if is_count else (name, "1")
    if not re.fullmatch(r"[0-9]+", number) or not re.fullmatch(r"[\w .-]*", name):
        raise InputError(
            f"{text!r} is not a whole number of GPUs. Write it like 1, A100 or A100:2."
        )
    if int(number) > MAX_GPUS_PER_NODE:
        raise InputError(f"{text!r} is more than the {MAX_GPUS_PER_NODE} GPUs a node may have.")
    return named_gpus(name, int(number)) if int(number) else NO_GPUS


def named_gpus(name: str, number: int) -> Gpus:
    """Read a name as a driver, a cluster, a cloud or a person writes it.

    `NVIDIA A100-SXM4-80GB` is an A100 with 80 GB, `GeForce RTX 4090` is a 4090, and the MIG slice
    `a100_3g.20gb` is an A100MIG3G with 20 GB.
    """
    if profile := _MIG_PROFILE.search(name.upper()):
        whole = named_gpus(name[: profile.start()], number)
        return Gpus(number, f"{whole.model or ''}MIG{profile[1]}G", int(profile[2]) or None)
    model, memory_gb = "", None
    for word in re.split(r"[^A-Z0-9]+", name.upper()):
        # A virtual GPU has a letter for its use after its size, as in A10-24Q.
        if size := re.fullmatch(r"(\d+)(?:GI?B?|[CQ])", word):
            memory_gb = int(size[1]) or None
        elif not _MAKERS_WORDS.fullmatch(word):
            model += re.sub(r"^[RG]TX", "", word)
    model = _EDITION.sub("", model.removeprefix("AMDINSTINCT"))
    if model == "GH200" and memory_gb in _GRACE_MEMORY_GB:
        memory_gb = None
    return Gpus(number, model if model not in ("", "ANY") else None, memory_gb)
