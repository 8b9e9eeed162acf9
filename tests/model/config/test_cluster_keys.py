"""These tests cover the config keys of Slurm and Kubernetes pools."""

import json

import pytest

from burstlane.model.errors import InputError
from burstlane.operations.config_file import read_config
from tests.support.clusters import cluster, joining
from tests.support.policy import burst, home

STORE = {"server": {"store": "store"}}


def read(tmp_path, **config):
    (tmp_path / "burstlane.yaml").write_text(json.dumps(config))
    return read_config(tmp_path / "burstlane.yaml")


@pytest.mark.parametrize(
    ("pools", "more", "words"),
    [
        ({"home": cluster()}, {}, "a cluster needs `server: {store"),
        ({"home": cluster(gpus=2)}, STORE, "slurm reports its nodes itself"),
        ({"home": home(slurm={})}, {}, "only for `engine: slurm`"),
        ({"home": cluster(mounts="data")}, STORE, "'data' is not a full path"),
        ({"home": cluster(mounts="/a/../b")}, STORE, "with no `..`"),
        ({"home": cluster(), "b": burst()}, STORE, "needs this and `kill_command`"),
        ({"home": cluster(), "b": burst(boot_command="a")}, STORE, "go together"),
        ({"home": home(), "b": joining()}, {}, "only for a sandbox that joins a cluster"),
        ({"home": home()}, {"server": {"url": "head:80"}}, "is not a URL"),
        ({"home": home()}, {"server": {"store": "ftp://a"}}, "not a kind of location"),
        ({"home": home()}, {"mode": "watch"}, "not a choice here"),
    ],
)
def test_refusals(tmp_path, pools, more, words):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, pools=pools, **more)
    assert words in str(refusal.value)


def test_the_store_lies_beside_the_config_and_observing_needs_none(tmp_path):
    assert read(tmp_path, pools={"home": cluster()}, **STORE).server.store == f"{tmp_path}/store"
    assert not read(tmp_path, pools={"home": cluster()}, mode="observe").enforces_any


def test_a_local_pool_beside_a_cluster_is_warned_of(tmp_path):
    [warning] = read(tmp_path, pools={"home": cluster(), "desk": home()}, **STORE).warnings()
    assert warning.startswith("Pool 'desk' runs work as the server's own user")
