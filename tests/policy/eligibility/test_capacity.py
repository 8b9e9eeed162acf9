"""The quick looks at free capacity agree with a search for slots."""

from itertools import combinations, product

from burstlane.model.fleet import Shape
from burstlane.model.gpus import Gpus
from burstlane.policy.eligibility.capacity import CapacityIndex
from burstlane.policy.eligibility.scheduling_class import Resources


def test_gpus_are_lacking_beside_some_nodes_just_when_no_slots_are_found():
    capacity = CapacityIndex(Shape.of(Gpus(8, "A100"), None, 64, 10**12, 10**12))
    for node, free_gpus in zip("abcd", (8, 0, 8, 3), strict=True):
        capacity.add(node, tuple(range(free_gpus)))
    avoided = [nodes for count in range(5) for nodes in combinations("abcd", count)]
    for gpus, count, avoid in product((0, 1, 3, 4, 8), (1, 2, 3, 5), avoided):
        slots = capacity.find(Resources(gpus, 0, 0, 0), count, avoid)
        assert capacity.lacks_beside(gpus, count, avoid) == (len(slots) < count)
