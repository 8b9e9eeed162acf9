"""A save plans which rank writes each chunk, and into which pack. Every rank plans alike."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from burstlane.checkpoint.format.layout import PACK_BYTES, Chunk

# A pack stays for as long as one of its chunks is in use. Below this share, those are moved out.
MIN_LIVE_SHARE = 0.25


@dataclass
class PackingPlan:
    """Says where every chunk of a checkpoint lies, and which packs each rank must write."""

    chunks: dict[str, Chunk] = field(default_factory=dict)  # By checksum, old and new.
    packs: dict[str, int] = field(default_factory=dict)  # Sizes, old and new.
    writes: list[dict[str, list[Chunk]]] = field(default_factory=list)  # By rank, then pack.


def plan_packs(
    held: Sequence[dict[str, int]],
    stored: Iterable[Chunk],
    reusable: dict[str, int],
    pack_key: Callable[[int, int], str],
) -> PackingPlan:
    """Put every chunk in a pack, keeping old packs that are still well used.

    `held` has the checksums and sizes of each rank's chunks, and `stored` has those that are
    already in a pack. Only the packs in `reusable` are sure to stay.
    """
    plan = PackingPlan(writes=[{} for _ in held])
    old = {chunk.checksum: chunk for chunk in stored if chunk.pack in reusable}
    live: Counter[str] = Counter()
    for chunk in old.values():
        live[chunk.pack] += chunk.size
    for chunk in old.values():
        if live[chunk.pack] >= MIN_LIVE_SHARE * reusable[chunk.pack]:
            plan.chunks[chunk.checksum] = chunk
            plan.packs[chunk.pack] = reusable[chunk.pack]

    for rank, share in enumerate(_share_out(held, plan.chunks)):
        # Moved chunks get packs of their own, or they would be stranded again at the next save.
        for moved in (False, True):
            pack = ""
            for checksum in (checksum for checksum in share if (checksum in old) == moved):
                size = held[rank][checksum]
                if not pack or plan.packs[pack] + size > PACK_BYTES:
                    pack = pack_key(rank, len(plan.writes[rank]))
                    plan.packs[pack], plan.writes[rank][pack] = 0, []
                chunk = plan.chunks[checksum] = Chunk(checksum, pack, plan.packs[pack], size)
                plan.writes[rank][pack].append(chunk)
                plan.packs[pack] += size
    return plan


def _share_out(held: Sequence[dict[str, int]], skip: dict[str, Chunk]) -> list[list[str]]:
    """List the chunks that each rank writes. A shared one goes to the rank with the least."""
    holders: dict[str, list[int]] = {}
    for rank, sizes in enumerate(held):
        for checksum in sizes:
            if checksum not in skip:
                holders.setdefault(checksum, []).append(rank)
    shares: list[list[str]] = [[] for _ in held]
    loads = [0] * len(held)
    for checksum, ranks in sorted(holders.items(), key=lambda item: len(item[1])):
        rank = min(ranks, key=loads.__getitem__)
        shares[rank].append(checksum)
        loads[rank] += held[rank][checksum]
    return shares
