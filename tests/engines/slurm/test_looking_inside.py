"""On real Slurm, a job's own Unix user looks inside it, and nobody else does."""

import pytest

from burstlane.client import BurstlaneError, _inside
from burstlane.model.keys import submission_digest
from tests.support.inside import look_around, serve_echo
from tests.support.live import until
from tests.support.slurm import OTHER_USER, USER

pytestmark = pytest.mark.slurm


def test_only_its_own_user_looks_inside_a_job(slurm_cluster, monkeypatch):
    lab, live = slurm_cluster.lab, slurm_cluster.live.up(**slurm_cluster.config)
    until(lambda: len(live.client.nodes(owned_too=True)) == 2)
    look_around(live, "dev", serve_echo(live, "dev", gpus=1))
    inside = live.client.exec("dev", "id -un; echo $CUDA_VISIBLE_DEVICES; echo $SLURM_JOB_ID")
    assert inside.stdout.decode().split() == [USER, "0", *lab.live_jobs()]

    def as_the_other_user(socket, body):
        vouch = ("munge", f"-S{socket}", f"--string={submission_digest(body)}")
        return lab.run(*vouch, user=OTHER_USER).strip()

    monkeypatch.setattr("burstlane.client._munge.credential", as_the_other_user)
    live.submit("theirs", "sleep 900", gpus=1, nodes=2)
    until(lambda: live.client.workload("theirs")["state"] == "running")
    with pytest.raises(BurstlaneError, match=f"runs as the Unix user {OTHER_USER}"):
        live.client.exec("theirs", "true")
    monkeypatch.setattr(_inside, "credential", as_the_other_user)
    second_node = live.client.exec("theirs", "id -un; echo $RANK", node=1)
    assert second_node.stdout.decode().split() == [OTHER_USER, "1"]
