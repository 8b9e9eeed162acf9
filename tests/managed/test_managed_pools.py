"""A managed cluster's keys, presets and offers are checked here, with no cluster."""

import json

import pytest

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.objects import read_node
from burstlane.managed.claims import ClaimRecord, mismatch
from burstlane.managed.node_jobs import NodeJobs
from burstlane.managed.offers import cluster_offers
from burstlane.model.config.config import parse_config
from burstlane.model.errors import InputError
from burstlane.model.providers.egress import egress_per_gb

TYPE, REGION, ZONE = (
    "node.kubernetes.io/instance-type",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
)
CLUSTER = {"context": "cloud", "supervisor_image": "burstlane"}
EKS = {"cloud": "kubernetes", "preset": "eks", "region": "eu-west-2", "max_gpus": 8}
GKE = EKS | {"preset": "gke", "region": "europe-west2"}
AKS = EKS | {"preset": "aks", "region": "uksouth"}
H100 = {"type": "h100x8", "gpus": "H100:8", "cpus": 128, "on_demand": 24}
CUSTOM = EKS | {"preset": "custom", "region": "lon1", "country": "GB", "offers": [H100]}


def config_with(**pools):
    pools = {name: {"kubernetes": CLUSTER} | pool for name, pool in pools.items()}
    config = {"pools": {"home": {"engine": "local"}} | pools, "prices": {"api": False}}
    return parse_config(json.dumps(config), "burstlane.yaml")


@pytest.mark.parametrize(
    ("pool", "words"),
    [
        (EKS | {"preset": None}, "say whose cluster it is: eks, aks, gke, custom"),
        (EKS | {"preset": "ecs"}, "'ecs' is not a choice here"),
        (EKS | {"region": None}, "every node is checked against this key"),
        (EKS | {"region": "europe-west2"}, "not a known region of aws"),
        (EKS | {"country": "FR"}, "eu-west-2 is in GB, not FR"),
        (EKS | {"zones": "eu-west-2-man-1a"}, "Write one like eu-west-2a"),
        (AKS | {"zones": "paris-1"}, "Write one like uksouth-1"),
        (EKS | {"joins": "home"}, "can't join another"),
        (EKS | {"offers": [H100]}, "only for `preset: custom`"),
        (EKS | {"subnets": "subnet-1"}, "only for a real cloud"),
        (EKS | {"kubernetes": {"supervisor_image": "burstlane"}}, "name the cluster"),
        (EKS | {"kubernetes": {"context": "cloud"}}, "Add `supervisor_image`"),
        (EKS | {"kubernetes": CLUSTER | {"kubeadm": {"command_file": "/x"}}}, "adds nodes"),
        (CUSTOM | {"offers": []}, "list the cluster's instance types"),
        (CUSTOM | {"offers": [H100, H100]}, "listed twice"),
        (CUSTOM | {"offers": [H100 | {"spot": 9}]}, "labels that tell spot nodes apart"),
    ],
)
def test_a_bad_pool_is_refused_with_its_fix(pool, words):
    with pytest.raises(InputError, match=words):
        config_with(cloud=pool)


@pytest.mark.parametrize(
    ("pool", "kind", "market", "selector", "absent"),
    [
        (EKS, "g5.xlarge", "spot", {"karpenter.sh/capacity-type": "spot"}, []),
        (AKS, "Standard_NC4as_T4_v3", "on-demand", {"karpenter.sh/capacity-type": "on-demand"}, []),
        (
            GKE,
            "g2-standard-8",
            "spot",
            {"cloud.google.com/gke-spot": "true", "cloud.google.com/gke-accelerator": "nvidia-l4"},
            [],
        ),
        (
            GKE,
            "n1-standard-8-t4x1",
            "on-demand",
            {TYPE: "n1-standard-8", "cloud.google.com/gke-accelerator": "nvidia-tesla-t4"},
            ["cloud.google.com/gke-spot", "cloud.google.com/gke-preemptible"],
        ),
        (
            CUSTOM | {"node_labels": {"spot": {"cheap": "yes"}}},
            "h100x8",
            "on-demand",
            {},
            ["cheap"],
        ),
    ],
)
def test_a_claim_is_pinned_to_its_offers_type_market_and_region(
    pool, kind, market, selector, absent
):
    managed = config_with(cloud=pool).pools["cloud"]
    pins = managed.pins(kind, market, "any")
    record = ClaimRecord("cloud-1", {}, market, 1, pins, [1, 8000, 0, 0], 2e9, 40)
    job = NodeJobs(managed, marks.Marks("0", "cloud")).claim(record, ("cloud-1",))

    pod = job["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {TYPE: kind, REGION: pool["region"]} | selector
    rules = pod["affinity"].get("nodeAffinity", {}).values()
    terms = [term for rule in rules for term in rule["nodeSelectorTerms"]]
    found = [expression for term in terms for expression in term["matchExpressions"]]
    assert found == [{"key": label, "operator": "DoesNotExist"} for label in absent]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({REGION: "us-east-1"}, "us-east-1, not eu-central-1"),
        ({REGION: None}, "(none), not eu-central-1"),
        ({TYPE: "p5.48xlarge"}, "p5.48xlarge, not g5.xlarge"),
        ({"karpenter.sh/capacity-type": "on-demand"}, "on-demand, not spot"),
        # Warsaw's Local Zone belongs to Frankfurt's region.
        ({ZONE: "eu-central-1-waw-1a"}, "may be outside DE"),
    ],
)
def test_a_node_has_to_be_the_one_that_was_priced(changes, words):
    pool = config_with(cloud=EKS | {"region": "eu-central-1"}).pools["cloud"]
    pins = pool.pins("g5.xlarge", "spot", "any")
    labels = pins | {ZONE: "eu-central-1b"} | changes
    metadata = {"name": "n", "labels": {key: value for key, value in labels.items() if value}}
    problem = mismatch(pool, pins, read_node({"metadata": metadata}, "nvidia.com/gpu"))
    assert problem is None if words is None else words in problem


def test_offers_have_their_clouds_prices_or_those_that_are_spelt_out(tmp_path):
    eks = EKS | {"types": "g5.xlarge", "markets": "spot"}
    zoned = eks | {"zones": ["eu-west-2a", "eu-west-2b"]}
    aks = AKS | {"region": "eastus"}
    config = config_with(eks=eks, zoned=zoned, gke=GKE, aks=aks, custom=CUSTOM)
    offers = {name: cluster_offers(name, config, tmp_path) for name in list(config.pools)[1:]}

    (offer,) = offers["eks"]
    assert (offer.key, offer.shape.gpu_model) == ("eks/spot/g5.xlarge/any", "A10G")
    assert 10**5 < offer.price < 2 * 10**6
    assert [(one.zone, one.price) for one in offers["zoned"]] == [
        ("eu-west-2a", offer.price),
        ("eu-west-2b", offer.price),
    ]
    assert [(one.market, one.price) for one in offers["custom"]] == [("on-demand", 24 * 10**6)]
    for name, country in (("gke", "GB"), ("aks", "US")):
        assert config.pools[name].country == country
        assert any(one.shape.gpus for one in offers[name])


def test_egress_is_priced_as_the_cloud_beneath_the_cluster_prices_it():
    config = config_with(eks=EKS, twin=EKS, paris=EKS | {"region": "eu-west-3"}, gke=GKE)
    prices = [str(egress_per_gb(config, "eks", to)) for to in ("twin", "paris", "gke", "home")]
    assert prices == ["0", "0.02", "0.09", "0.09"]
