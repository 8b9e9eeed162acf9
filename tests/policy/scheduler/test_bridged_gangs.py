"""A gang is not put where its members could reach each other only through home."""

import pytest

from burstlane.model.config.config import Config
from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet, Offer, Shape
from burstlane.model.gpus import Gpus
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.eligibility.pools import eligibility_for
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of

WIREGUARD = {"endpoint": "bridge.example.org:51820"}


@pytest.mark.parametrize(
    ("engine", "joins", "bridge", "nodes", "is_allowed"),
    [
        ("kubernetes", "home", WIREGUARD, 2, False),
        ("kubernetes", "home", WIREGUARD, 1, True),
        ("kubernetes", "home", {}, 2, True),
        ("kubernetes", None, WIREGUARD, 2, True),
        ("slurm", "home", WIREGUARD, 2, True),
    ],
)
def test_only_a_gang_of_pods_over_wireguard_is_refused(engine, joins, bridge, nodes, is_allowed):
    london = {"cloud": "aws", "region": "eu-west-2", "max_gpus": 8, "joins": joins}
    pools = {"home": {"engine": engine}, "london": london}
    config = Config.model_validate({"pools": pools, "bridge": bridge})
    shape = Shape.of(Gpus(1, "A10G"), None, 8, 10**10, 10**11)
    offers = {"london": (Offer("london", "g5.2xlarge", "a", "on-demand", 1, shape, 0),)}
    spec = WorkloadSpec.model_validate({"run": "true", "gpus": 1, "name": "a", "nodes": nodes})
    job = Submission("a", "a", next(iter(config.team_names)), spec, 0)
    eligibility = eligibility_for(Fleet(config, {"home": ()}, offers), scheduling_class_of(job))
    assert bool(eligibility.fits) == is_allowed
    assert any("no `joins`" in option.detail for option in eligibility.refusals) != is_allowed
