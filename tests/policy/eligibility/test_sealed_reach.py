"""Restricted work rents a node only if that still reaches its buckets and hubs once sealed."""

from dataclasses import replace

import pytest

from burstlane.model.config.config import Config
from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet, Offer, Shape
from burstlane.model.workload.remote import RemotePlace, ResolvedInput
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.eligibility.sealed_reach import out_of_reach
from burstlane.policy.scheduler.admission import NeverRunsError, admit
from tests.support.policy import START, home

HUB = RemotePlace("hf://org/model", "https://huggingface.co")
BUCKET = RemotePlace("s3://lab/rows", region="eu-west-2", country="GB")
OWN = RemotePlace("s3://lab/rows", "http://10.1.0.5:9000", country="GB")


def config_with(**bridge):
    pool = {"cloud": "aws", "region": "eu-west-2", "max_gpus": 8}
    return Config.model_validate(
        {"pools": {"home": home(gpus=0), "london": pool}, "bridge": bridge}
    )


def admit_with(config, tier="uk-only", place=None, destination=None):
    shape = Shape(1, "A10G", 0, 8000, 10**10, 10**11)
    offers = (Offer("london", "g5.2xlarge", "a", "on-demand", 1, shape, 0),)
    spec = WorkloadSpec.model_validate({"run": "true", "gpus": 1, "tier": tier})
    inputs = (ResolvedInput("rows", place, 1, "v1"),) if place else ()
    job = Submission("a", "a", "default", spec, START, inputs=inputs, destination=destination)
    admit(Fleet(config, {"home": ()}, {"london": offers}), job)


@pytest.mark.parametrize(
    ("keys", "host"),
    [
        ({"place": HUB}, "huggingface.co:443"),
        ({"place": BUCKET}, "s3.eu-west-2.amazonaws.com:443"),
        ({"destination": BUCKET}, "s3.eu-west-2.amazonaws.com:443"),
    ],
)
def test_it_is_refused_until_the_host_is_listed(keys, host):
    with pytest.raises(NeverRunsError, match=f"list {host} in `bridge.internet`"):
        admit_with(config_with(), **keys)
    admit_with(config_with(internet=[host]), **keys)
    admit_with(config_with(), tier="open", **keys)


@pytest.mark.parametrize(
    ("bridge", "is_reached"),
    [
        ({}, True),
        ({"home": "10.1.0.0/16"}, False),
        ({"home": "10.1.0.0/16", "allow": "10.1.0.0/24:443"}, False),
        ({"home": "10.1.0.0/16", "allow": "10.1.0.0/24:9000"}, True),
    ],
)
def test_a_private_address_is_reached_unless_it_is_at_home_and_unlisted(bridge, is_reached):
    assert (out_of_reach(config_with(**bridge), "london", [OWN]) is None) == is_reached


def test_a_joined_node_reaches_the_buckets_of_its_own_region():
    config = config_with()
    config.pools["london"] = config.pools["london"].model_copy(update={"joins": "home"})
    assert out_of_reach(config, "london", [BUCKET]) is None
    assert out_of_reach(config, "london", [replace(BUCKET, region="eu-west-1")])
    assert out_of_reach(config, "home", [HUB]) is None
