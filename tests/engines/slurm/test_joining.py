"""What a machine is given as it joins Slurm, and what is refused before it is rented."""

import os
import pwd
from dataclasses import replace

import pytest

from burstlane.engines.joining import require_joinable
from burstlane.engines.slurm.engine import SlurmEngine
from burstlane.engines.slurm.joining.cluster import ClusterConfig
from burstlane.engines.slurm.joining.node_config import cgroup_conf, slurm_conf
from burstlane.engines.slurm.joining.releases import accepted_by, release_on_node
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.fleet import Offer, Shape
from burstlane.operations.config_file import read_config
from tests.support.slurm import USER

OFFER = Offer("cloud", "g5.xlarge", "z", "spot", 1, Shape(1, "A10G", 0, 4000, 2**34, 0), 0)
AWS = {"cloud": "aws", "region": "eu-west-2", "joins": "home", "max_gpus": 8}


def config_of(slurm=None, cloud=None, **top):
    pools = {"home": {"engine": "slurm", "country": "GB", "slurm": slurm or {}}}
    pools["cloud"] = AWS | (cloud or {})
    return Config(pools=pools, server={"store": "/shared"}, **top)


@pytest.mark.parametrize(
    ("controller", "accepted"),
    [
        ("22.05", "22.05"),
        ("23.11", "22.05 23.02 23.11"),
        ("24.05", "23.02 23.11 24.05"),
        ("24.11", "23.02 23.11 24.05 24.11"),
        ("25.05", "23.11 24.05 24.11 25.05"),
        ("26.05", "24.11 25.05 25.11 26.05"),
    ],
)
def test_a_controller_accepts_only_its_own_release_and_a_few_before(controller, accepted):
    assert accepted_by(controller) == accepted.split()


def test_the_nodes_release_follows_from_its_packages_or_its_image(tmp_path):
    def release(gpu_model="A100", rented=None, **cloud):
        config = config_of({"rented": rented or {}}, cloud)
        return release_on_node(config.pools["cloud"], gpu_model, config.pools["home"].slurm.rented)

    (tmp_path / "slurm-smd-slurmd_25.11.2-1_amd64.deb").touch()
    azure = {"cloud": "azure", "region": "uksouth"}
    azure["azure"] = {"subscription": "00000000-0000-0000-0000-000000000000"}
    assert (release(), release(image="ami-1"), release(cpu_image="ami-1")) == (
        "23.11",
        None,
        "23.11",
    )
    assert (release(**azure), release("V100", **azure)) == ("23.11", "21.08")
    assert release(image="ami-1", rented={"release": "24.05.3"}) == "24.05"
    assert release(rented={"packages": ["lmod", f"{tmp_path}/*.deb"]}) == "25.11"


def test_the_nodes_config_has_none_of_homes_scripts_folders_or_newer_keys():
    at_home = {
        "SlurmUser": "slurm(981)",
        "SlurmctldHost[0]": "ctl",
        "SlurmctldHost[1]": "spare(10.0.0.9)",
        "SlurmctldPort": "6817-6820",
        "Prolog[0]": "/opt/site/prolog.sh",
        "Epilog": "/opt/site/epilog.sh",
        "TaskProlog": "/apps/task-prolog",
        "TaskEpilog": "/opt/site/task-epilog",
        "PrologFlags": "Alloc,Contain,RunInJob",
        "SlurmdSpoolDir": "/var/spool/slurm/d",
        "HashPlugin": "hash/k12",
        "TLSType": "tls/none",
        "KillWait": "45 sec",
        "AuthInfo": "socket=/site/munge,cred_expire=60",
        "ConstrainRAMSpace": "yes",
        "AllowedRAMSpace": "100.0%",
    }
    cluster = ClusterConfig({key.lower(): value for key, value in at_home.items()})
    settings = {"munge_key": "/key", "rented": {"conf": {"killwait": 5}}}
    config = config_of(settings, {"nfs": {"/apps": "nfs1:/apps"}})
    controllers = cluster.controllers("10.0.0.2")
    text = slurm_conf(cluster, controllers, config.pools["home"].slurm, config.pools["cloud"])
    assert set(text.splitlines()) == {
        "SlurmctldHost=ctl(10.0.0.2)",
        "SlurmctldHost=spare(10.0.0.9)",
        "SlurmctldPort=6817",
        "SlurmUser=burstlane-slurm",
        "TaskProlog=/apps/task-prolog",
        "PrologFlags=Alloc,Contain",
        "killwait=5",
        "AuthInfo=cred_expire=60,socket=/run/burstlane-munge/socket",
        "Prolog=/var/spool/burstlane-slurm/prolog",
        "SlurmdSpoolDir=/var/spool/burstlane-slurm/spool",
        "SlurmdPidFile=/var/spool/burstlane-slurm/slurmd.pid",
        "SlurmdLogFile=/var/spool/burstlane-slurm/slurmd.log",
    }
    assert cgroup_conf(cluster) == "ConstrainRAMSpace=yes\nAllowedRAMSpace=100.0\n"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("joins: home, nfs: {/home: nfs1}", "not an NFS export"),
        ("joins: home, nfs: {/home: 'nfs1:/home vers=3'}", "only NFS 4"),
        ("joins: home, nfs: {/usr: 'nfs1:/usr'}", "needs its own /usr"),
        ("joins: home, nfs: {home: 'nfs1:/home'}", "not a full path"),
        ("nfs: {/home: 'nfs1:/home'}", "Add `joins`"),
    ],
)
def test_a_bad_export_is_refused(tmp_path, keys, words):
    cloud = f"{{cloud: aws, region: eu-west-2, max_gpus: 1, {keys}}}"
    (file := tmp_path / "burstlane.yaml").write_text(
        f"server: {{store: /s}}\npools:\n  home: {{engine: slurm, country: GB}}\n  cloud: {cloud}"
    )
    with pytest.raises(InputError, match=words):
        read_config(file)


@pytest.fixture
def engine_with(slurm_lab, tmp_path):
    """Return a function that makes an engine for the lab, whose nodes would join unless spoilt."""

    def make(slurm=None, cloud=None, **top):
        settings = {"conf": str(slurm_lab.conf), "munge_socket": str(slurm_lab.munge_socket)}
        settings |= {"munge_key": str(slurm_lab.state / "munge.key"), "controller": "10.0.0.2"}
        settings |= {"rented": {"release": slurm_lab.release}} | (slurm or {})
        return SlurmEngine("home", config_of(settings, cloud, **top), tmp_path, "a")

    return make


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("slurm", "cloud", "top", "words"),
    [
        ({"munge_key": None}, {}, {}, "no key for auth/munge"),
        ({"munge_key": "/absent"}, {}, {}, "can't read `slurm.munge_key`"),
        ({"burst_partition": "rented"}, {}, {}, "no partition 'rented'"),
        ({"rented": {"release": "21.08"}}, {}, {}, "g5.xlarge would have 21.08"),
        ({"rented": {}}, {"image": "ami-1"}, {}, "Set `slurm.rented.release`"),
        ({"rented": {"packages": "/debs/a.deb"}}, {}, {}, "Nodes can't see /debs/a.deb"),
        ({"controller": None}, {}, {}, "no address that a node could use"),
        ({}, {}, {"bridge": {"endpoint": "198.51.100.1"}}, "does not let nodes through"),
        ({"container": "pyxis"}, {}, {}, "would lack pyxis and enroot"),
    ],
)
def test_a_machine_that_would_not_join_is_refused(engine_with, slurm, cloud, top, words):
    with pytest.raises(InputError, match=words):
        require_joinable(engine_with(slurm, cloud, **top), OFFER)


@pytest.mark.slurm
def test_a_copy_of_the_key_is_compared_with_the_one_in_use(engine_with, tmp_path):
    assert {found["level"] for found in engine_with().check_join(OFFER)} == {"ok"}
    (stale := tmp_path / "munge.key").write_bytes(os.urandom(128))
    with pytest.raises(InputError, match="is not the cluster's MUNGE key"):
        require_joinable(engine_with({"munge_key": str(stale)}), OFFER)


@pytest.mark.slurm
def test_the_script_knows_the_clusters_users_and_outlasts_its_controller(engine_with, monkeypatch):
    engine = engine_with()
    script = engine.join(
        "node-1", replace(OFFER, shape=Shape(1, "A100", 80 * 10**9, 4000, 2**34, 0))
    )
    assert f"\n{USER}:{pwd.getpwnam(USER).pw_uid}:" in script.replace("USERS='", "\n")
    assert "burstlane-a-home,a100 Gres=gpu:1 " in script
    monkeypatch.setenv("PATH", "")
    assert "NODE=node-2" in engine.join("node-2", OFFER)
