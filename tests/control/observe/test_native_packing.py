"""These tests check on how many nodes an object's pods are laid out when it is adopted."""

import pytest

from burstlane.clouds.sandbox.market import SandboxMarket
from burstlane.control.observe.native_packing import packed
from burstlane.engines.kubernetes.objects import PodResources
from burstlane.engines.kubernetes.packing import packings
from burstlane.model.config.config import Config
from burstlane.model.fleet import Fleet, OwnedNode, Shape
from burstlane.model.gpus import Gpus
from burstlane.model.survey import NativeJob
from tests.support.clusters import cluster, joining
from tests.support.policy import offer


def layout(pods, home_nodes, prices, gpus_each=1):
    """Return the nodes and the GPUs of each. Home's nodes have 8, and `prices` is by GPUs."""
    offers = [
        offer(type=f"x{gpus}", gpus=f"A100:{gpus}", cpus=64, memory="256GB", on_demand=price)
        for gpus, price in prices.items()
    ]
    pools = {"home": cluster(), "london": joining(offers=offers, max_gpus=1000)}
    config = Config.model_validate({"pools": pools, "server": {"store": "/s", "on_prem": True}})
    shape = Shape(8, "A100", 40 * 2**30, 64_000, 2**38, 0)
    owned = {"home": tuple(OwnedNode(f"n{n}", shape, tuple(range(8))) for n in range(home_nodes))}
    fleet = Fleet(
        config, owned, {"london": SandboxMarket("london", config.pools["london"]).offers()}
    )
    widest, *tighter = packings([(pods, PodResources(gpus_each, 1000))], Gpus, apart=())
    job = NativeJob("1", "j", "held", 0, keys={}, packings=tuple(tighter), **widest._asdict())
    found = packed("home", job, fleet)
    return found.nodes, found.gpus.number


@pytest.mark.parametrize(
    ("pods", "home_nodes", "prices", "expected"),
    [
        (4, 1, {1: 1, 4: 9}, (1, 4)),  # Home has too few nodes for any other.
        (8, 8, {8: 8}, (1, 8)),  # No rented GPU stands idle.
        (8, 8, {1: 1, 8: 9}, (8, 1)),
        (8, 8, {1: 1, 8: 8}, (8, 1)),
        (7, 2, {8: 8}, (1, 7)),
        (11, 2, {8: 8}, (2, 6)),
        (32, 1, {4: 5, 8: 8}, (4, 8)),  # It is larger than home.
    ],
)
def test_pods_are_packed_to_fit_home_and_then_to_be_cheap(pods, home_nodes, prices, expected):
    assert layout(pods, home_nodes, prices) == expected


def test_more_pods_without_gpus_than_a_gang_may_have_nodes_are_packed_too():
    assert layout(1280, 20, {8: 8}, gpus_each=0) == (20, 0)
