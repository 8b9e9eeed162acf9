"""These tests cover how much of a reported node work may use."""

from burstlane.control.shapes import usable
from burstlane.model.fleet import Held, OwnedNode, Shape
from tests.support.pools import pool_of

GB = 10**9


def node(name, memory, model="A100", others=None):
    return OwnedNode(name, Shape(2, model, 0, 8000, memory * GB, 0), (0, 1), others or Held())


def test_nodes_that_are_nearly_alike_can_hold_one_gang():
    nodes = [node("a", 101), node("b", 100), node("c", 200), node("d", 100, "H100")]
    a, b, c, d = (usable_node.shape for usable_node in usable(nodes, pool_of(engine="slurm")))
    assert a == b and a.memory == 100 * GB
    assert len({a, c, d}) == 3


def test_monitoring_inside_the_reserve_takes_nothing_more():
    nodes = [node("a", 100, others=Held(0, 300, GB)), node("b", 100, others=Held(1, 3000, 9 * GB))]
    a, b = usable(nodes, pool_of(engine="slurm", reserve={"cpus": 1, "memory": "4GB"}))
    assert (a.shape.millicpus, a.shape.memory) == (7000, 96 * GB)
    assert (a.others, b.others) == (Held(), Held(1, 2000, 5 * GB))
