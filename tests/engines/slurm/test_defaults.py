"""This test follows a partition's defaults for CPUs and memory to a rented node, on real Slurm."""

from dataclasses import replace

import pytest

from tests.support.live import until

pytestmark = pytest.mark.slurm


@pytest.fixture
def set_defaults(slurm):
    def set_defaults(*settings):
        slurm.lab.run("scontrol", "update", "PartitionName=gpu", *settings)

    yield set_defaults
    set_defaults("JobDefaults=", "DefMemPerNode=0")


def held_when_rented(slurm, job, *, marked):
    """Run the job on the rented node, and return the CPUs and memory that Slurm gave it there."""
    until(lambda: job in [native.id for native in slurm.cycle().jobs])
    order = slurm.order(f"k{job}", adopted=job, nodes=("cloud-1",))
    slurm.runs.append(run := order.run._replace(held=marked))
    slurm.engine.start(replace(order, run=run))
    member = slurm.wait(run, "ended")[0]
    assert (member.node, member.code) == ("cloud-1", 0)
    return slurm.lab.field(job, "tres-alloc").partition(",node=")[0]


def test_a_job_gets_its_partitions_defaults_whenever_slurm_first_tried_it(slurm, set_defaults):
    """Slurm tries the plain jobs as they are submitted, which is before there are any defaults.

    It then tries nothing at home between the marked jobs, whose defaults differ.
    """
    lab, submit_held = slurm.lab, slurm.cluster.submit_held
    slurm.cluster.occupy()
    slurm.restart(burst=[{"partitions": ["gpu"], "tier": "open"}])
    slurm.rent("cloud-1")
    by_node = lab.sbatch("srun true", "--gres=gpu:1")
    by_job = lab.sbatch("srun true", "--gpus=2")
    names_both = lab.sbatch("#SBATCH -c 1\nsrun true", "--gres=gpu:1", "--mem=500")

    set_defaults("JobDefaults=DefCpuPerGPU=3,DefMemPerGPU=3000")
    slurm.restart(burst=[{"partitions": ["gpu"], "tier": "open"}])
    assert held_when_rented(slurm, by_node, marked=False) == "cpu=3,mem=3000M"
    assert held_when_rented(slurm, by_job, marked=False) == "cpu=6,mem=6000M"
    assert held_when_rented(slurm, names_both, marked=False) == "cpu=1,mem=500M"

    set_defaults("JobDefaults=DefCpuPerGPU=2,DefMemPerGPU=1000")
    assert held_when_rented(slurm, submit_held("true"), marked=True) == "cpu=2,mem=1000M"
    set_defaults("JobDefaults=DefCpuPerGPU=2", "DefMemPerCPU=700")
    assert held_when_rented(slurm, submit_held("true"), marked=True) == "cpu=2,mem=1400M"
