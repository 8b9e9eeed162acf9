"""These tests cover rented nodes that join a real Slurm."""

import pytest

from burstlane.engines.slurm.commands import SlurmError
from burstlane.model.survey import RentedNode
from tests.support.live import until
from tests.support.slurm import HOME_NODES, OTHER_USER

pytestmark = pytest.mark.slurm


def test_only_our_work_lands_on_a_rented_node(slurm):
    lab = slurm.lab
    slurm.cluster.occupy()
    slurm.rent("cloud-1")
    slurm.rent("cloud-2", gpus=0)
    survey = slurm.cycle()
    assert survey.rented == {"cloud-1": RentedNode(True, 2), "cloud-2": RentedNode(True, 0)}
    assert sorted(owned.id for owned in survey.nodes) == list(HOME_NODES)
    run = slurm.start("a", "sleep 900", nodes=("cloud-1",))
    on_cpus = slurm.start("b", gpus=0, nodes=("cloud-2",))
    assert slurm.wait(run, "running")[0].node == "cloud-1"

    for wish in ("--partition=burstlane", "--nodelist=cloud-1", "--constraint=burstlane"):
        asked = lab.run("sbatch", wish, "--wrap=true", user=OTHER_USER, check=False)
        assert asked.returncode, wish
    either = lab.sbatch("true", "--gres=gpu:1", "--partition=gpu,burstlane", user=OTHER_USER)
    move = ("scontrol", "update", f"JobId={either}", "Partition=burstlane")
    assert lab.run(*move, user=OTHER_USER, check=False).returncode
    # Slurm has since been through its queue, with a GPU free on the rented node.
    assert slurm.wait(slurm.start("c", nodes=("cloud-1",)), "ended")[0].code == 0
    assert (lab.field(either, "State"), lab.field(either, "Partition")) == ("PENDING", "gpu")

    assert slurm.wait(on_cpus, "ended")[0].code == 0
    slurm.give_back("cloud-1")
    slurm.give_back("cloud-2")
    assert slurm.wait(run, "ended")[0].stopped == "lost"
    assert lab.node_names() == set(HOME_NODES)


def test_a_partition_left_open_is_shut_and_cleared(slurm):
    slurm.rent("cloud-1")
    slurm.lab.run("scontrol", "update", "PartitionName=burstlane", "State=DOWN")
    job = slurm.lab.sbatch("true", "--partition=burstlane", user=OTHER_USER)
    slurm.restart()
    slurm.cycle()
    assert slurm.lab.field(job, "Reason") == "JobHeldAdmin"
    assert "State=DRAIN" in slurm.lab.run("scontrol", "--all", "show", "partition", "burstlane")


def test_a_node_that_lacks_a_gpu_is_never_ready(slurm, caplog):
    slurm.rent("cloud-1", gpus=2, present=1, ready=False)
    until(lambda: slurm.cycle() and "lacks GPUs" in caplog.text)
    with pytest.raises(SlurmError, match="lacks GPUs"):
        slurm.start("a", nodes=("cloud-1",))
    slurm.give_back("cloud-1")


def test_a_node_that_another_partition_reaches_stays_closed(slurm, caplog):
    slurm.lab.run("scontrol", "create", "PartitionName=everything", "Nodes=ALL")
    try:
        slurm.rent("cloud-1", ready=False)
        until(lambda: slurm.cycle() and "through partition 'everything'" in caplog.text)
        with pytest.raises(SlurmError, match="Nodes=ALL"):
            slurm.start("a", nodes=("cloud-1",))
        assert "DRAIN" in slurm.lab.run("scontrol", "show", "node", "cloud-1")
    finally:
        slurm.lab.run("scontrol", "delete", "PartitionName=everything")
