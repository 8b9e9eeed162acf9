"""One job between a real Slurm cluster at home and a direct node, reached through a proxy."""

from contextlib import closing

import pytest

from tests.support import slurm
from tests.support.live import until
from tests.support.s3 import BUCKET
from tests.support.vm.clouds import cloud_of_machines
from tests.support.vm.lab import running_lab
from tests.support.vm.network import HOME_ADDRESS, METADATA_URL

pytestmark = [pytest.mark.vm, pytest.mark.vm_long, pytest.mark.timeout(3600)]

# It ends once it has been in three places.
RUN = """
    mkdir -p ckpt && echo $BURSTLANE_POOL >> ckpt/trail
    [ $(wc -l < ckpt/trail) = 3 ] || sleep 3000
    cp ckpt/trail $BURSTLANE_OUTPUT_DIR
"""


def test_a_job_goes_from_slurm_to_a_direct_node_and_back_with_its_checkpoints(tmp_path):
    def has_saved_in(pool):
        attempts = live.attempts("traveller")
        return attempts and attempts[-1]["pool"] == pool and attempts[-1]["checkpointed"]

    slurm.require_slurm()
    with (
        running_lab() as lab,
        cloud_of_machines(lab, "aws") as cloud,
        slurm.running_lab(slurm.SmallLab) as home,
        closing((cluster := slurm.SlurmCluster(home, tmp_path)).live) as live,
    ):
        account, (home_node, _) = cloud.account, slurm.HOME_NODES
        group = account.backend().create_security_group("nodes", "nodes")
        london = {"cloud": "aws", "region": "eu-west-2", "endpoint": account.url}
        london |= {"types": ["g5.xlarge"], "aws": {"security_groups": [group.id]}}
        london |= {"max_gpus": 1, "metadata_url": METADATA_URL}
        london["ssh"] = {
            "via": "public",
            "proxy_command": f"sh -c 'echo {{region}} > {tmp_path}/proxied; exec busybox nc %h %p'",
            "sources": [HOME_ADDRESS],
            "address_url": lab.address_url,
        }
        london["store"] = {"url": f"s3://{BUCKET}", "endpoint": lab.s3_url, "country": "GB"}
        cluster.config["pools"]["london"] = london
        lane = {"name": "default", "pools": ["home", "london"], "max_wait": "20s"}
        live.up(**cluster.config, **account.top_keys(), lanes=[lane])
        until(lambda: live.client.nodes(owned_too=True))

        live.submit("traveller", RUN, gpus=1, checkpoint_dir="ckpt", market="spot")
        until(lambda: has_saved_in("home"), 300, every=0.5)
        home.kill_node(home_node)
        until(lambda: has_saved_in("london"), 900, every=0.5)
        home.lab("add-node", home_node)
        cloud.give_notice(*account.nodes())
        assert live.client.wait("traveller", timeout=900)["state"] == "succeeded"
        live.client.outputs("traveller", tmp_path / "outputs")
        assert (tmp_path / "outputs/trail").read_text().split() == ["home", "london", "home"]
        assert (tmp_path / "proxied").read_text() == "eu-west-2\n"
