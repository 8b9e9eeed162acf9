"""These tests cover which datasets lie inside which, and copies that are URLs."""

import json

import pytest

from burstlane.model.errors import InputError
from burstlane.operations.config_file import check_config
from burstlane.policy.eligibility.pools import sources_of

POOLS = {
    "home": {"engine": "local"},
    "paris": {"engine": "slurm"},
    "lyon": {"engine": "slurm", "mounts": "/data"},
}


def read(folder, store="/store", **copies):
    datasets = {name: {"tier": "open", "copies": paths} for name, paths in copies.items()}
    config = {"pools": POOLS, "server": {"store": store}, "datasets": datasets}
    return check_config(json.dumps(config), folder / "burstlane.yaml")


@pytest.mark.parametrize(
    ("outer", "inner", "is_inside"),
    [
        ({"home": "data"}, {"home": "./data/a/b"}, True),
        ({"home": "data"}, {"home": "link"}, True),
        ({"home": "data"}, {"home": "database"}, False),
        ({"home": "s3://bucket/all"}, {"paris": "s3://bucket/all/claims"}, True),
        ({"home": "/data"}, {"lyon": "/data/claims"}, True),
        ({"home": "/data"}, {"paris": "/data/claims"}, False),
    ],
)
def test_a_dataset_inside_another_is_found(tmp_path, outer, inner, is_inside):
    (tmp_path / "link").symlink_to("data/claims")
    config = read(tmp_path, outer=outer, inner=inner)
    assert config.datasets["outer"].contains == ("inner",) * is_inside


@pytest.mark.parametrize(
    ("outer", "inner", "is_inside"),
    [
        ({"url": "s3://lab/all"}, {"url": "s3://lab/all/claims"}, True),
        ({"url": "s3://lab/all"}, {"copies": {"home": "s3a://lab/all/claims"}}, True),
        ({"copies": {"home": "s3://lab/all"}}, {"url": "s3://lab/all/claims"}, True),
        ({"url": "hf://datasets/nhs/notes"}, {"url": "hf://datasets/nhs/notes@v1/raw"}, True),
        ({"url": "s3://lab/all"}, {"url": "s3://lab/all-claims"}, False),
    ],
)
def test_a_dataset_inside_anothers_url_is_found(tmp_path, outer, inner, is_inside):
    datasets = {"outer": outer | {"tier": "open"}, "inner": inner | {"tier": "uk-only"}}
    text = json.dumps({"pools": {"home": POOLS["home"]}, "datasets": datasets})
    found = check_config(text, tmp_path / "burstlane.yaml").datasets
    assert (found["outer"].contains, found["inner"].contains) == (("inner",) * is_inside, ())


def test_a_store_inside_a_dataset_is_refused(tmp_path):
    with pytest.raises(InputError, match="is inside this dataset"):
        read(tmp_path, store="data/store", corpus={"home": "data"})


def test_a_url_is_read_from_anywhere_but_never_copied_from(tmp_path):
    url = {"paris": "s3://bucket/a"}
    config = read(
        tmp_path, only=url, mixed=url | {"home": "/data/a"}, file={"home": "file:///a%20b"}
    )
    assert sources_of(config, "only", "lyon") == ["paris"]
    assert sources_of(config, "mixed", "lyon") == ["home"]
    assert config.datasets["file"].copies == {"home": "/a b"}
