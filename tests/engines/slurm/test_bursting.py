"""These tests follow whole journeys on real Slurm, through a real server."""

import importlib.util
import os
import pwd
import sys
import time

import pytest

from burstlane.model.errors import InputError
from burstlane.model.keys import submission_digest
from tests.support.live import until
from tests.support.parts import missing
from tests.support.policy import burst, offer
from tests.support.slurm import HOME_NODES, OTHER_USER, USER

pytestmark = pytest.mark.slurm

# It stalls after three steps of its first attempt, for its node to be killed.
TRAINING = """
import os, pathlib, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
saved, first = pathlib.Path(os.environ["BURSTLANE_CHECKPOINT_DIR"], "state.pt"), 0
if saved.exists():
    weights, first = torch.load(saved)
    model.load_state_dict(weights)
print(f"rank {dist.get_rank()} of {dist.get_world_size()}, uid {os.getuid()}, from step {first}")
shared = torch.nn.parallel.DistributedDataParallel(model)
for step in range(first, 6):
    if step == 3 and not first:
        torch.save((model.state_dict(), step), saved)
        time.sleep(900)
    model.zero_grad()
    (shared(torch.full((1, 4), dist.get_rank() + 1.0)) - 1).square().sum().backward()
    for parameter in model.parameters():
        parameter.data -= 0.01 * parameter.grad
print(f"bias {model.bias.item():.5f}")
dist.destroy_process_group()
"""


def up(cluster, **config):
    london = burst(offer(memory="8GB"), idle_timeout=1, **cluster.burst)
    pools = cluster.config["pools"] | {"london": london}
    live = cluster.live.up(**cluster.config | {"pools": pools} | config)
    until(lambda: len(live.client.nodes(owned_too=True)) == 2)
    return live


def uninterrupted_bias():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    for _ in range(6):
        model.zero_grad()
        (model(torch.tensor([[1.0] * 4, [2.0] * 4])) - 1).square().mean().backward()
        for parameter in model.parameters():
            parameter.data -= 0.01 * parameter.grad
    return model.bias.item()


def test_torchrun_bursts_to_two_nodes_loses_one_and_resumes(slurm_cluster):
    if importlib.util.find_spec("torch") is None:
        missing("PyTorch")
    slurm_cluster.occupy()
    live = up(slurm_cluster)
    run = f"GLOO_SOCKET_IFNAME=lo {sys.executable} -m torch.distributed.run train.py"
    live.submit("train", run, {"train.py": TRAINING}, nodes=2, gpus=1, checkpoint="auto")
    store = slurm_cluster.shared / "store"

    def both_have_saved():
        assert live.client.workload("train")["ended"] is None, live.log("train")
        return len({entry.parent for entry in store.glob("**/snapshots/*/log/*")}) == 2

    until(both_have_saved, timeout=240)
    rented = live.attempts("train")[0]["nodes"]
    assert slurm_cluster.node_names() == {*HOME_NODES, *rented}
    slurm_cluster.kill_node(rented[1])

    until(lambda: live.client.workload("train")["ended"], timeout=300)
    first, second = live.wait("train")["attempts"]
    assert (first["state"], first["pool"], second["pool"]) == ("lost", "london", "london")
    assert rented[1] not in second["nodes"]
    log, uid = live.log("train"), pwd.getpwnam(USER).pw_uid
    assert all(f"rank {rank} of 2, uid {uid}, from step 3" in log for rank in (0, 1))
    assert log.count(f"bias {uninterrupted_bias():.5f}") == 2
    until(lambda: slurm_cluster.node_names() == set(HOME_NODES) and not live.client.nodes())
    assert not any(vm["running"] for vm in live.bill()["vms"])


def test_a_held_sbatch_job_is_adopted_bursts_and_is_charged_to_its_team(slurm_cluster):
    lab, seen = slurm_cluster.lab, slurm_cluster.shared / "seen"
    slurm_cluster.home["slurm"]["teams"] = {"language": {"account": "nlp-lab"}}
    slurm_cluster.occupy()
    live = up(slurm_cluster, teams={"vision": {}, "language": {"budget": 100}})
    tell = f"echo $(id -un) $SLURM_JOB_ID $SLURMD_NODENAME >{seen}; sleep 2"
    job = slurm_cluster.submit_held(tell, 1, None, "--account=nlp-lab", "--job-name=old-way")

    until(lambda: live.json("ps", "--all"))
    [attempt] = live.wait("old-way")["attempts"]
    assert attempt["pool"] == "london"
    assert seen.read_text().split() == [USER, job, attempt["node"]]
    until(lambda: lab.node_names() == set(HOME_NODES) and not live.client.nodes())
    cost = live.json("cost")
    assert float(cost["burst"]) > 0 and float(cost["by_team"]["language"]) == float(cost["total"])


def test_only_data_that_the_submitter_may_read_is_staged(slurm_cluster):
    datasets = {}
    for owner in (USER, OTHER_USER):
        folder = slurm_cluster.shared / owner
        folder.mkdir(mode=0o700)
        (folder / "rows").write_text(f"rows of {owner}\n")
        os.chown(folder, pwd.getpwnam(owner).pw_uid, -1)
        datasets[owner] = {"tier": "open", "copies": {"home": str(folder)}}
    live = up(slurm_cluster, datasets=datasets, lanes=[{"name": "all", "pools": "london"}])
    live.submit("mine", "cat $BURSTLANE_DATASET_BURSTLANE_A/rows", datasets=USER, gpus=1)
    live.submit("theirs", "cat $BURSTLANE_DATASET_BURSTLANE_B/rows", datasets=OTHER_USER, gpus=1)

    live.wait("mine")
    assert f"rows of {USER}" in live.log("mine")
    assert "Permission denied" in live.wait("theirs", "failed")["message"]
    copies = list((slurm_cluster.lab.state / "node").glob("*/scratch/**/rows"))
    assert {copy.read_text() for copy in copies} == {f"rows of {USER}\n"}


def test_work_runs_as_whom_munge_vouches_for_and_not_as_whom_it_claims(slurm_cluster):
    lab, live = slurm_cluster.lab, up(slurm_cluster)

    def body(name):
        return {"text": f"name: {name}\nrun: id -un", "idempotency_key": name, "user": OTHER_USER}

    def hand_in(submission):
        return live.client._http.json("POST", "/workloads", submission)

    vouch = ("munge", f"-S{lab.munge_socket}", f"--string={submission_digest(body('proved'))}")
    proof = {"credential": lab.run(*vouch, user=OTHER_USER)}
    assert hand_in(body("proved") | proof) == hand_in(body("proved") | proof)
    hand_in(body("claimed"))
    for wrong in (proof, {"credential": "MUNGE:nonsense:"}):
        with pytest.raises(InputError, match="MUNGE did not accept"):
            hand_in(body("other") | wrong)
    for name, user in (("proved", OTHER_USER), ("claimed", USER)):
        live.wait(name)
        assert live.log(name) == f"{user}\n"


def test_what_slurm_does_to_a_job_is_reported_as_what_it_is(slurm_cluster):
    lab, live = slurm_cluster.lab, up(slurm_cluster)
    live.submit("cancelled", "echo up; sleep 900")
    live.submit("moved", '[ "$BURSTLANE_ATTEMPT" = 2 ] || { echo up; sleep 900; }', gpus=1)
    for name in ("cancelled", "moved"):
        live.wait_for_log(name, "up")
    lab.run("scancel", "--name=cancelled")
    assert len(live.wait("cancelled", "cancelled")["attempts"]) == 1
    node = live.attempts("moved")[0]["node"]
    lab.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=a bad fan")
    first, second = live.wait("moved")["attempts"]
    assert first["state"] in ("lost", "preempted") and second["number"] == 2


def test_observing_meters_the_cluster_and_changes_nothing(slurm_cluster, calls):
    slurm_cluster.live.env["PATH"] = os.environ["PATH"]
    slurm_cluster.occupy()
    held = slurm_cluster.submit_held("true")
    options = ("--gres=gpu:1", "--account=vision", "--job-name=waits")
    waiting = slurm_cluster.lab.sbatch("true", *options)
    slurm_cluster.home.update(start_within=1, gpu_hour_cost=3600)
    live = up(slurm_cluster, mode="observe", teams={"vision": {}, "general": {}})

    def observed():
        return [row for row in live.json("audit") if row["action"] == "observe"]

    [entry] = until(observed)
    assert entry["team"] == "vision" and "london" in entry["message"]
    assert [node["gpus_in_use"] for node in live.client.nodes(owned_too=True)] == [2, 2]
    assert slurm_cluster.lab.field(waiting, "State") == "PENDING"
    time.sleep(1)  # The books began at the first look, and Slurm counts whole seconds.
    slurm_cluster.lab.run("scancel", f"--user={OTHER_USER}")
    until(lambda: float(live.json("cost")["by_team"].get("general", 0)) > 0)
    assert calls() and all(
        line.startswith(("squeue", "sacct ")) or " show " in line for line in calls()
    )
    assert slurm_cluster.lab.field(held, "Reason") == "JobHeldUser" and not live.bill()["vms"]
