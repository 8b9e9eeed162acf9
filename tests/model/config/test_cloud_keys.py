"""A real cloud's pool, and the country that its region gives."""

import csv
import json

import pytest

from burstlane.clouds.allowlists import tier_regions
from burstlane.clouds.registry import country_of
from burstlane.model.config.config import parse_config
from burstlane.model.errors import InputError
from tests.support.parts import shared


def config(**keys):
    pool = {"cloud": "aws", "region": "eu-west-2", "max_gpus": 8} | keys
    pools = {
        "home": {"engine": "slurm"},
        "far": {k: value for k, value in pool.items() if value is not None},
    }
    return parse_config(json.dumps({"pools": pools, "tiers": {"eu": ["EU"]}}), "c.yaml")


@pytest.mark.parametrize(
    ("region", "outside"),
    [
        ("eu-west-2", ["eu"]),
        ("eu-central-2", ["eu", "uk-only", "uk-or-eu"]),
        ("eu-west-1", ["uk-only"]),
    ],
)
def test_london_is_not_in_the_eu_nor_is_zurich(region, outside):
    assert config(region=region).tiers_broken(["eu", "uk-only", "uk-or-eu"], "far") == outside


def test_each_clouds_allowlists_leave_them_out_too():
    for cloud, london, zurich, inside in (
        ("aws", "eu-west-2", "eu-central-2", "eu-west-1"),
        ("gcp", "europe-west2", "europe-west6", "europe-west4"),
        ("azure", "uksouth", "switzerlandnorth", "westeurope"),
    ):
        lists = tier_regions(config(), cloud)
        assert {london, zurich, inside} & {*lists["eu"]} == {inside}
        assert {london, zurich, inside} & {*lists["uk-or-eu"]} == {london, inside}
        assert lists["on-prem"] == []


def test_the_table_agrees_with_the_public_one():
    rows = list(csv.DictReader(shared("data/prices/regions.csv").read_text().splitlines()))
    assert rows
    assert [
        row for row in rows if country_of(row["cloud"], row["region"]) not in row.values()
    ] == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"region": None}, "pools.far.region: a pool on aws needs this key"),
        ({"region": "eu-west2"}, "its country is unknown. Did you mean `eu-west-2`"),
        ({"region": "eu-west-9", "country": "GB"}, "not a known region"),
        ({"region": "us-east-1", "country": "GB"}, "pools.far.country: us-east-1 is in US, not GB"),
        ({"region": "eu-central-1", "zones": "eu-central-1-waw-1a"}, "not a zone of eu-central-1"),
        ({"gcp": {"project": "lab"}}, "pools.far.gcp: this key is only for `cloud: gcp`"),
        ({"aws": {"profil": "a"}}, "pools.far.aws.profil: unknown key. Did you mean `profile`"),
        ({"max_gpus": None, "max_gpu": 8}, "^c.yaml:1: pools.far.max_gpu: unknown key. Did you"),
        ({"cloud": None, "clod": "aws"}, "pools.far.clod: unknown key. Did you mean `cloud`"),
        ({"engine": "local"}, "pools.far: give either `engine`"),
        ({"tags": {"aws:owner": "a"}}, "burstlane or the cloud sets the tag"),
        ({"quota": 3}, "only for `cloud: sandbox`"),
        ({"tags": {"burstlane-lease-end": "9"}}, "burstlane or the cloud sets the tag"),
        ({"image": "ami-1; reboot"}, "not the id or name of anything"),
        ({"endpoint": "localhost:4566"}, "is not a URL"),
        ({"types": ["g5 xlarge"]}, "not an instance type"),
    ],
)
def test_a_wrong_key_is_named(keys, message):
    with pytest.raises(InputError, match=message):
        config(**keys)


def test_a_real_cloud_can_not_join_a_local_pool():
    far = {"cloud": "aws", "region": "eu-west-2", "max_gpus": 8, "joins": "home"}
    with pytest.raises(InputError, match=r"pools\.far\.joins: only `sandbox` can join"):
        parse_config(json.dumps({"pools": {"home": {"engine": "local"}, "far": far}}), "c.yaml")
