"""This module works out how much work may use of the nodes that engines and clouds report."""

from collections.abc import Iterable
from dataclasses import replace

from burstlane.model.config.pools import OwnedPool, Reserve
from burstlane.model.fleet import Held, OwnedNode, Shape

_UNKNOWN_DISK = 10**15
# Like machines differ by what their firmware and kernel keep. Within this share they are one kind.
_ALIKE = 0.05


def less_reserve(shape: Shape, reserve: Reserve) -> Shape:
    """Return the shape without the CPUs and memory that each node keeps back."""
    millicpus = max(shape.millicpus - round(reserve.cpus * 1000), 0)
    return replace(shape, millicpus=millicpus, memory=max(shape.memory - reserve.memory, 0))


def usable(nodes: Iterable[OwnedNode], pool: OwnedPool) -> tuple[OwnedNode, ...]:
    """Return the nodes with the shapes that work may use.

    A gang needs like nodes, so those that are nearly alike all count as the least of them.
    """
    nodes = sorted(nodes, key=lambda node: (node.shape.memory, node.id))
    kinds: list[list[OwnedNode]] = []
    for node in nodes:
        if kind := next((known for known in kinds if _alike(known[0].shape, node.shape)), None):
            kind.append(node)
        else:
            kinds.append([node])
    found = {}
    for kind in kinds:
        disk = min(node.shape.disk or pool.disk or _UNKNOWN_DISK for node in kind)
        least = replace(kind[0].shape, disk=disk)
        if pool.shared and pool.gpu_memory and least.gpus:
            least = replace(least, gpu_memory=pool.gpu_memory)
        shape = less_reserve(least, pool.reserve)
        for node in kind:
            # Other people's work, monitoring included, first fills what is kept back.
            others = Held(
                node.others.gpus,
                max(node.others.millicpus - (node.shape.millicpus - shape.millicpus), 0),
                max(node.others.memory - (node.shape.memory - shape.memory), 0),
            )
            found[node.id] = replace(node, shape=shape, others=others)
    return tuple(found[name] for name in sorted(found))


def _alike(least: Shape, shape: Shape) -> bool:
    same = replace(shape, memory=least.memory, disk=least.disk) == least
    return same and shape.memory <= least.memory * (1 + _ALIKE)
