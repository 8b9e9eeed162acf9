"""`doctor` on a real Slurm, from a server that is not root."""

import json
import shutil

import pytest

from tests.support.slurm_site import SERVER_USER, Site

pytestmark = pytest.mark.slurm


@pytest.fixture
def site(slurm_lab):
    site = Site(slurm_lab, may_sudo=False)
    yield site
    site.close()
    shutil.rmtree(site.folder)


def findings(site, *words):
    report = json.loads(site.command("doctor", "--json", *words, expect=1).stdout)
    return {(found["pool"], found["check"]): found for found in report["findings"]}


def test_it_names_what_the_cluster_lacks_and_rents_nothing(site):
    config = site.config()
    config["pools"]["home"]["slurm"] |= {"munge_key": "/absent", "burst_partition": "rented"}
    site.up(config)
    found = findings(site, "--no-jobs")
    failed = {key: check["fix"] for key, check in found.items() if check["level"] == "failure"}
    assert failed.keys() == {
        ("home", "slurm-rights"),
        ("home", "slurm-sudo"),
        ("london", "slurm-conf"),
        ("london", "slurm-key"),
    }
    assert f"add user {SERVER_USER} account=root adminlevel=admin" in failed["home", "slurm-rights"]
    assert f"{SERVER_USER} ALL=(ALL,!root) NOPASSWD:" in failed["home", "slurm-sudo"]
    assert "PartitionName=rented" in failed["london", "slurm-conf"]
    assert site.nodes_ever_rented() == 0
