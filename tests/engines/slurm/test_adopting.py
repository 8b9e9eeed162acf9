"""These tests cover how jobs that were submitted held are released and put back, on real Slurm."""

from dataclasses import replace

import pytest

from burstlane.engines.engine import OrderRefusedError
from burstlane.engines.slurm import adoption
from burstlane.engines.slurm.commands import SlurmCommands
from burstlane.engines.slurm.jobs import Mark, find_job, past_endings
from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.gpus import Gpus
from tests.support.live import until
from tests.support.slurm import USER

pytestmark = pytest.mark.slurm


def native(slurm):
    return {job.id: job for job in slurm.cycle().jobs}


def where(slurm, job):
    return [slurm.lab.field(job, name) for name in ("Partition", "ReqNodes", "PriorityLong")]


def test_held_jobs_are_read_whichever_way_they_ask_for_gpus(slurm):
    lab, mark = slurm.lab, "--comment=burstlane datasets=claims,notes stage=fine-tune"
    by_job = lab.sbatch("true", "-H", mark, "-N2", "--gpus=4", "-Anlp-lab", "--mem=3G")
    by_task = lab.sbatch("true", "-H", mark, "-N1", "-n2", "-c3", "--gpus-per-task=1")
    array = slurm.cluster.submit_held("true", 1, None, "--array=4-5")
    unmarked = lab.sbatch("true", "--hold")
    later = slurm.cluster.submit_held("true", 1, None, f"--dependency=afterok:{unmarked}")
    barred = slurm.cluster.submit_held("true")
    lab.run("scontrol", "hold", barred)
    slurm.restart(teams={"language": {"account": "nlp-lab"}})

    jobs = native(slurm)
    first = jobs[by_job]
    assert (first.state, first.user, first.team) == ("held", USER, "language")
    assert (first.nodes, first.gpus, first.memory) == (2, Gpus(2), 3 * 2**30)
    assert first.keys == {"datasets": "claims,notes", "stage": "fine-tune"}
    assert (jobs[by_task].gpus, jobs[by_task].millicpus) == (Gpus(2), 6000)
    assert jobs[f"{array}_4"].keys == jobs[f"{array}_5"].keys == {}
    assert jobs[unmarked].keys is jobs[unmarked].terms is None
    assert (jobs[barred].state, jobs[barred].stays_home) == ("queued", "an administrator holds it")
    assert jobs[later].stays_home == "it waits for another job"

    assert slurm.wait(slurm.start("a", adopted=f"{array}_5"), "ended")[0].code == 0
    assert native(slurm)[f"{array}_4"].state == "held"


def test_it_ends_with_its_own_code_which_the_accounts_keep(slurm):
    job = slurm.cluster.submit_held("exit 7")
    run = slurm.start("a", adopted=job)
    slurm.start("a", adopted=job)
    assert slurm.wait(run, "ended")[0].code == 7
    slurm.start("a", adopted=job)
    ending = until(lambda: past_endings(slurm.engine._commands, [job]))[job]
    assert (ending.state, ending.code) == ("FAILED", 7)
    with pytest.raises(OrderRefusedError, match="has ended as FAILED"):
        slurm.start("b", adopted=job)


def test_it_goes_back_on_hold_as_it_was_when_its_node_is_lost(slurm):
    slurm.cluster.occupy()  # Otherwise its second run would be queued only for a few seconds.
    job = slurm.cluster.submit_held("sleep 900", 1, None, "--nodelist=gpu2")
    slurm.rent("cloud-1")
    run = slurm.start("a", adopted=job, nodes=("cloud-1",))
    assert slurm.wait(run, "running")[0].node == "cloud-1"
    assert slurm.lab.field(job, "UserName") == USER
    slurm.give_back("cloud-1")
    assert slurm.wait(run, "ended")[0].stopped == "lost"
    assert where(slurm, job) == ["gpu", "gpu2", "0"]
    assert (native(slurm)[job].state, native(slurm)[job].keys) == ("held", {})
    slurm.runs.remove(run)
    slurm.wait(slurm.start("b", adopted=job), "queued")
    assert where(slurm, job)[2] != "0"


def test_a_stop_holds_it_again_unless_it_is_cancelled(slurm):
    jobs = [slurm.cluster.submit_held("sleep 900") for _ in range(2)]
    jobs.append(slurm.cluster.submit_held("sleep 900", 1, None, "--no-requeue"))
    runs = [slurm.start(f"k{job}", adopted=job) for job in jobs]
    for run, reason in zip(runs, ("lease", "cancelled", "lease"), strict=True):
        slurm.wait(run, "running")
        slurm.engine.stop(run, reason, 5)
    ends = [slurm.wait(run, "ended")[0].stopped for run in runs]
    assert ends == ["lost", "cancelled", "cancelled"]
    never_released = slurm.order("x", adopted=slurm.cluster.submit_held("true")).run
    slurm.engine.stop(never_released, "cancelled", 0)
    assert [(native.id, native.state, native.keys) for native in slurm.cycle().jobs] == [
        (jobs[0], "held", {})
    ]


@pytest.mark.parametrize("call", ["stop", "withdraw"])
def test_a_job_that_starts_while_it_is_taken_back_is_left_to_finish(slurm, monkeypatch, call):
    """It has `--no-requeue`, and its rented node comes free just before it would be narrowed."""
    lab, done = slurm.lab, slurm.shared / "done"
    slurm.cluster.occupy()
    slurm.restart(burst=[{"partitions": ["gpu"], "tier": "open"}])
    slurm.rent("cloud-1")
    blocker = slurm.start("full", "sleep 900", gpus=2, nodes=("cloud-1",))
    slurm.wait(blocker, "running")
    wait = f"until [ -e {done} ]; do sleep 0.1; done"
    job = lab.sbatch(wait, "--gres=gpu:1", "--no-requeue", "--account=vision")
    until(lambda: job in native(slurm))
    order = slurm.order("a", adopted=job, nodes=("cloud-1",))
    slurm.runs.append(run := order.run._replace(held=False))
    slurm.engine.start(replace(order, run=run))
    until(lambda: slurm.cycle() and "burstlane" in lab.field(job, "Partition"))
    narrow = adoption.narrow

    def narrow_too_late(*words, **more):
        lab.run("scancel", slurm.job_of(blocker))
        until(lambda: lab.field(job, "State") == "RUNNING")
        narrow(*words, **more)

    monkeypatch.setattr(adoption, "narrow", narrow_too_late)
    if call == "stop":
        slurm.engine.stop(run, "moved", 0)
    else:
        assert not slurm.engine.withdraw(run)
    assert slurm.wait(run, "running")[0].node == "cloud-1"
    done.touch()
    assert slurm.wait(run, "ended")[0].code == 0


def test_uninstalling_releases_every_held_job_to_its_own_partition(slurm):
    slurm.cluster.occupy()
    slurm.rent("cloud-1")
    slurm.wait(slurm.start("full", "sleep 900", gpus=2, nodes=("cloud-1",)), "running")
    waiting, withdrawn, pinned = (slurm.cluster.submit_held("true") for _ in range(3))
    unmarked = slurm.lab.sbatch("true", "--hold")
    assert slurm.engine.withdraw(slurm.start("a", adopted=withdrawn, nodes=("cloud-1",)))
    assert where(slurm, withdrawn) == ["gpu", "", "0"]
    slurm.start("b", adopted=pinned, nodes=("cloud-1",))

    assert set(slurm.restart("").release_held()) == {waiting, withdrawn, pinned}
    for job in (waiting, withdrawn, pinned):
        partition, nodes, priority = where(slurm, job)
        assert (partition, nodes) == ("gpu", "") and priority != "0"
    assert slurm.lab.field(unmarked, "Reason") == "JobHeldUser"


def test_a_job_with_a_range_of_nodes_takes_only_those_that_it_is_sent_to(slurm_lab):
    slurm_lab.reset()
    commands = SlurmCommands(SlurmSettings(conf=str(slurm_lab.conf)))
    job = slurm_lab.sbatch("true", "--hold", "--nodes=1-2")
    adoption.aim(commands, find_job(commands, job), Mark("i", "home", "k"), "gpu", ["gpu1"])
    adoption.release(commands, find_job(commands, job))
    assert until(lambda: slurm_lab.field(job, "NodeList")) == "gpu1"
