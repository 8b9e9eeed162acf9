"""These tests follow people's own `sbatch` jobs on real Slurm, with a server that is not root.

They share one cluster and one server, and each leaves the queue empty.
"""

import json
from datetime import datetime

import pytest

from burstlane.client._api import Api
from burstlane.formats.sbatch.slurm_syntax import expand_hosts
from burstlane.model.api.cluster_jobs import proof_text
from tests.support.access import call
from tests.support.live import until
from tests.support.policy import offer
from tests.support.slurm import OTHER_USER, USER, require_slurm, running_lab
from tests.support.slurm_site import Site, StrictLab

pytestmark = pytest.mark.slurm

MARK = ("--hold", "--comment=burstlane")
SCRIPT = """#!/bin/bash -l
#SBATCH --nodes=2 --ntasks-per-node=2 --gpus-per-task=1
#SBATCH -A vision -t 5 -c 2
#SBATCH --mail-type=END

nodes=($(scontrol show hostnames $SLURM_JOB_NODELIST))
srun --jobid $SLURM_JOB_ID --label sh src/task.sh "$1"
srun -N1 -n1 -w "${nodes[0]}" sh src/task.sh head
srun -N1 -n1 -w "${nodes[-1]}" sh src/task.sh worker
"""


@pytest.fixture(scope="module")
def running_site():
    require_slurm()
    with running_lab(StrictLab) as lab:
        site = Site(lab)
        try:
            site.up()
            yield site
        finally:
            site.close()


@pytest.fixture
def site(running_site):
    yield running_site
    running_site.clear()


def workload_of(site, job):
    return site.client.workload(Api(site.client).get(f"/cluster-jobs/{job}")["workload"])


def test_jobs_burst_to_gpus_that_suit_them_and_keep_their_ids(site):
    """A T4 is on offer for less, and spot for less still."""
    lab = site.lab
    site.fill_home()
    plain = site.sbatch("echo $SLURM_JOB_ID; sleep 900", f"--output={site.work}/plain.out")
    constrained = site.sbatch("sleep 900", *MARK, "--constraint=a100")
    child = site.sbatch("sleep 900", *MARK, "--account=vision-3d")
    other_team = site.sbatch("sleep 900", "--account=nlp-lab")

    jobs = (plain, constrained, child, other_team)
    nodes = [site.wait_for_state(job, "RUNNING") for job in jobs]
    rented = {node["id"]: node for node in site.client.nodes()}
    assert [rented[name]["team"] for name in nodes] == ["vision", "vision", "vision", "language"]
    assert {(node["gpu_model"], node["market"]) for node in rented.values()} == {
        ("A100", "on-demand")
    }
    assert site.nodes_ever_rented() == 4
    output = site.work / "plain.out"  # Slurm shows a job as running before its node has begun it.
    assert until(lambda: output.exists() and output.read_text()) == f"{plain}\n"
    ends = (rented[nodes[0]]["lease_end"], lab.field(plain, "EndTime"))
    lease_end, limit_end = (datetime.fromisoformat(end).timestamp() for end in ends)
    assert lease_end > limit_end
    site.wait_for_note(plain, "It bursts to london (on-demand)")
    # No node is open once its job has started, so a job that is requeued can't stray onto it.
    until(lambda: all("DRAIN" in lab.run("scontrol", "show", "node", name) for name in nodes))

    # MUNGE's word is not taken from a rented node.
    shown = lab.run("scontrol", "show", "node", nodes[0])
    address = shown.partition("NodeAddr=")[2].split()[0]
    for source, status in ((address, 403), ("127.0.0.1", 200)):
        text = f"--string={proof_text('GET', '/v1/cluster-jobs')}"
        proof = {
            "Authorization": f"Munge {lab.run('munge', f'-S{lab.munge_socket}', text, user=USER)}"
        }
        assert call(f"{site.url}/v1/cluster-jobs", source=source, **proof).status == status
    assert call(f"{site.url}/v1/cluster-jobs", **proof).status == 401  # It is used up.


def test_nothing_is_rented_for_what_more_nodes_would_not_start_and_people_are_told(site):
    lab = site.lab
    filler = site.fill_home()
    barred = site.sbatch("true", *MARK, "--begin=now+1hour")
    site.wait_for_note(barred, "burstlane: ")
    lab.run("scontrol", "hold", barred)
    lab.run("scontrol", "update", f"JobId={barred}", "StartTime=now")
    told = {
        barred: "an administrator holds it",
        site.sbatch("true", "--hold"): "it is held",
        site.sbatch("true", f"--dependency=afterok:{filler}"): "it waits for another job",
        site.sbatch("true", "--nodelist=gpu1"): "it names its nodes",
        site.sbatch("true", "--constraint=home"): "no rented node would have home",
        site.sbatch("true", "--time=0"): "it has no time limit",
        site.sbatch("true", f"--output={lab.home_only}/log"): f"it needs {lab.home_only}",
        site.sbatch("true", *MARK, f"--chdir={lab.home_only}"): f"it needs {lab.home_only}",
        site.sbatch("true", "--comment=burstlane tier=on-prem"): "outside tier on-prem",
    }
    padded = site.sbatch("true", "--account=nlp-lab", "--time=2-0", "--job-name=padded")
    typo = site.sbatch("true", "--hold", "--comment=burstlane dataset=claims")
    stranger = site.sbatch("true", "--hold", "--comment=burstlane team=vision", user=OTHER_USER)
    told |= {
        padded: "Its whole time limit of 2d is what is reserved",
        typo: "Did you mean `datasets`?",
        stranger: f"{OTHER_USER} is not in team 'vision'",
    }
    opted_out = site.sbatch("true", "--comment=burstlane off")
    for job, words in told.items():
        site.wait_for_note(job, words)
    assert site.nodes_ever_rented() == 0
    reasons = [lab.field(job, "Reason") for job in (barred, typo, stranger)]
    assert reasons == ["JobHeldAdmin", "JobHeldUser", "JobHeldUser"]
    assert (lab.field(opted_out, "admin_comment"), lab.field(padded, "Partition")) == (
        "(null)",
        "gpu",
    )

    # Its owner needs no token, and nobody else can see it.
    why = site.command("why", padded, user=USER).stdout
    assert "duration=" in why and "$3.00" in why  # It is ranked as an hour's work.
    listed = json.loads(site.command("ps", "--json", user=USER).stdout)
    assert {job["id"] for job in listed} == {*told, opted_out} - {stranger}
    assert "no Slurm job" in site.command("cancel", padded, user=OTHER_USER, expect=2).stderr

    # A hint lowers what is reserved, and a mended mark is taken.
    lab.run("scontrol", "update", f"JobId={padded}", "Comment=burstlane duration=1m", user=USER)
    lab.run("scontrol", "update", f"JobId={typo}", "Comment=burstlane", user=USER)
    assert all(site.wait_for_state(job, "COMPLETED").startswith("london") for job in (padded, typo))
    assert lab.field(barred, "Reason") == "JobHeldAdmin"


def test_limits_allow_one_node_each_and_an_array_is_cancelled_whole(site):
    lab = site.lab
    site.fill_home()
    array = site.sbatch("sleep 900", *MARK, "--array=0-299%1", "--job-name=sweep")
    limited = [site.sbatch("sleep 900", *MARK, "--account=one-at-a-time") for _ in range(4)]
    licensed = [site.sbatch("sleep 900", "--licenses=solver") for _ in range(2)]
    plain_array = site.sbatch("sleep 900", "--array=0-7%1")

    def running():
        return lab.run("squeue", "--all", "-h", "-tR", f"-u{USER}", "-o%F").split()

    until(lambda: len(running()) == 4, every=0.3)
    for jobs in ([array], limited, licensed, [plain_array]):
        assert len(set(jobs) & set(running())) == 1
    assert site.nodes_ever_rented() == 4
    assert site.client.workload("sweep")["tasks"] == 300

    site.client.cancel("sweep")
    site.command("cancel", plain_array, user=USER)
    until(lambda: not {array, plain_array} & set(lab.live_jobs()), every=0.3)


def test_a_failure_on_a_rented_node_keeps_its_log_and_that_name_at_home(site):
    filler = site.fill_home()
    command = "[[ $SLURMD_NODENAME = gpu* ]] || { echo no such module; exit 3; }"
    first = site.sbatch(command, "--job-name=fragile", f"--output={site.work}/fragile.out")
    assert site.wait_for_state(first, "FAILED").startswith("london")
    assert until(lambda: workload_of(site, first)["exit_code"]) == 3
    assert (site.work / "fragile.out").read_text() == "no such module\n"

    second = site.sbatch(command, "--job-name=fragile")
    site.wait_for_note(second, f"job {first} of the same name failed on a rented node")
    site.lab.run("scancel", filler)
    assert site.wait_for_state(second, "COMPLETED").startswith("gpu")
    assert site.nodes_ever_rented() == 1


def test_a_gang_that_loses_a_node_is_requeued_and_a_node_left_open_shuts_itself(site):
    lab = site.lab
    site.fill_home()
    gang = site.sbatch("srun sleep 900", "--nodes=2", "--cpus-per-gpu=4")
    first = expand_hosts(site.wait_for_state(gang, "RUNNING"))
    assert len(first) == 2 and all(name.startswith("london") for name in first)
    lab.kill_node(first[1])
    lab.run("scontrol", "update", f"NodeName={first[1]}", "State=DOWN", "Reason=lost")
    until(lambda: lab.field(gang, "RestartCnt") == "1", every=0.2)
    second = expand_hosts(site.wait_for_state(gang, "RUNNING"))
    assert first[1] not in second and all(name.startswith("london") for name in second)

    def is_drained():
        return "DRAIN" in lab.run("scontrol", "show", "node", second[0])

    until(is_drained, every=0.2)
    site.kill_server()
    try:
        lab.run("scontrol", "update", f"NodeName={second[0]}", "State=UNDRAIN")
        until(is_drained, every=0.5)
    finally:
        site.up()


def test_a_job_that_its_node_will_not_take_waits_at_home_even_with_the_server_dead(site):
    """The burst partition's own time limit is what keeps the jobs from starting there."""
    lab = site.lab
    filler = site.fill_home()
    lab.run("scontrol", "update", "PartitionName=burstlane", "MaxTime=1")
    site.up(site.config(london={"join_timeout": 6}))
    try:
        given_up = site.sbatch("true", *MARK)
        site.wait_for_note(given_up, "its burst failed")
        until(lambda: lab.field(given_up, "PriorityLong") != "0")
        assert (lab.field(given_up, "State"), lab.field(given_up, "Partition")) == (
            "PENDING",
            "gpu",
        )
        plain = site.sbatch("true")
        until(lambda: "burstlane" in lab.field(plain, "Partition"))
        site.kill_server()
        lab.run("scancel", filler)
        assert all(site.wait_for_state(job, "COMPLETED")[:3] == "gpu" for job in (plain, given_up))
    finally:
        lab.run("scontrol", "update", "PartitionName=burstlane", "MaxTime=INFINITE")
        site.up()
    assert until(lambda: workload_of(site, plain)["ended"])
    assert workload_of(site, plain)["state"] == "succeeded"


def test_types_choose_the_node_and_a_second_partition_shares_the_cloud_pool(site):
    lab = site.lab
    lab.add_sliced_node("sliced")
    offers = [offer(type="small", cpus=4, on_demand=1, spot=0.1), offer(type="large", cpus=8)]
    site.up(site.config(offers, split=True))
    slices = ("--partition=other", "--gres=gpu:1g.10gb:1")
    at_home = site.sbatch("sleep 900", *MARK, *slices)
    assert site.wait_for_state(at_home, "RUNNING") == "sliced"
    assert (
        "gpu:1g.10gb:1"
        in lab.run("scontrol", "--details", "show", "job", at_home).partition("JOB_GRES")[2]
    )
    # A whole A100 is on offer, but it would not have the type.
    second = site.sbatch("true", *slices)
    site.wait_for_note(second, "where a GPU is MIG1G")
    assert site.nodes_ever_rented() == 0
    lab.run("scancel", second)

    whole = ("--partition=other", "--gres=gpu:a100:1")
    nodes = [site.wait_for_state(site.sbatch("sleep 900", *whole), "RUNNING") for _ in range(2)]
    assert nodes == ["sliced", "sliced"]

    # The partition's defaults rule out the cheaper offer, and hold on the rented node too.
    defaults = "JobDefaults=DefCpuPerGPU=6,DefMemPerGPU=3000"
    lab.run("scontrol", "update", "PartitionName=other", defaults)
    jobs = [site.sbatch("sleep 900", *whole, *mark) for mark in (MARK, ())]
    for job in jobs:
        assert site.wait_for_state(job, "RUNNING").startswith("london")
        shown = lab.run("scontrol", "--details", "show", "job", job)
        assert "TRES=cpu=6,mem=3000M," in shown, shown
    assert [node["type"] for node in site.client.nodes()] == ["large", "large"]


def test_native_jobs_count_towards_the_quota_and_the_books_agree_with_sacct(site):
    """This comes after the other tests of native jobs, so that the books have all that they ran."""
    lab = site.lab
    config = site.config(split=True, teams={"vision": {"gpu_quota": 4}, "language": {}})
    site.up(config)
    own = site.sbatch("sleep 900", "--gres=gpu:2", "--nodes=2", "--account=vision-3d")
    site.wait_for_state(own, "RUNNING")
    site.wait_for_note(site.sbatch("true"), "the team holds its whole GPU quota")
    assert site.nodes_ever_rented() == 0
    site.kill_server()
    lab.run("scancel", own)
    site.wait_for_state(site.sbatch("sleep 2", "--account=nlp-lab"), "COMPLETED")
    site.up(config)

    def by_sacct():
        columns = "--format=Account,User,ElapsedRaw,AllocTRES"
        shown = lab.run(
            "sacct",
            "-aXDnP",
            "--partition=gpu",
            "--starttime=now-1hour",
            columns,
            "--state=R",
            "--endtime=now",
        )
        seconds = {}
        for account, user, elapsed, held in (line.split("|") for line in shown.splitlines()):
            team = {"nlp-lab": "language", "general": "general"}.get(account, "vision")
            gpus = int(held.partition("gres/gpu=")[2].partition(",")[0] or 0)
            seconds[team, user] = seconds.get((team, user), 0) + gpus * int(elapsed)
        return seconds

    def agrees():
        rows = Api(site.client).get("/cost/breakdown", by="team,user,pool")
        booked = {
            (row["keys"]["team"], row["keys"]["user"]): float(row["cost"])
            for row in rows
            if row["keys"]["pool"] == "home"
        }
        print(booked, by_sacct())  # pytest shows this if they never agree.
        return booked == pytest.approx(by_sacct(), rel=0.01)  # A GPU-second costs a dollar.

    until(agrees, every=1)


def test_with_accounts_doctor_passes_and_a_script_in_a_subfolder_runs_as_under_sbatch(site):
    """The server's own user, who runs `doctor`, is in no team's account."""
    config = site.config(split=True)
    del config["pools"]["other"]
    config["pools"]["home"]["slurm"]["accounts"] = True
    config["server"]["store"] = str(site.work / "store")
    site.up(config)
    findings = json.loads(site.command("doctor", "--yes", "--json").stdout)["findings"]
    passed = {(found["pool"], found["check"]) for found in findings if found["level"] == "ok"}
    assert passed >= {("home", "slurm-sudo"), ("home", "job"), ("london", "node")}

    project = site.work / "project"
    task = "echo $1 $SLURM_PROCID/$SLURM_NTASKS on $BURSTLANE_NODE"
    for name, text in {"slurm/train.sbatch": SCRIPT, "src/task.sh": task}.items():
        (project / name).parent.mkdir(parents=True)
        (project / name).write_text(text)
    token = json.loads(site.command("token", "create", "ana", "--team=vision", "--json").stdout)
    words = ("submit", "slurm/train.sbatch", "rank")
    said = site.command(*words, user=USER, folder=project, BURSTLANE_TOKEN=token["token"]).stderr
    assert "train.sbatch:4: --mail-type is not honoured" in said

    workload = site.client.wait("train", timeout=120)
    log = b"".join(chunk.data for chunk in site.client.logs("train")).decode()
    assert workload["state"] == "succeeded", (workload, log)
    first, second = nodes = workload["attempts"][0]["nodes"]
    ranks = [f"rank {rank}/4 on {nodes[rank // 2]}" for rank in range(4)]
    assert sorted(log.splitlines()) == [f"head 0/1 on {first}", *ranks, f"worker 0/1 on {second}"]
    last = site.lab.run("squeue", "-h", "-tall", "-ntrain", "-S-i", "-o%a %C %u")
    assert last.splitlines()[0] == f"vision 8 {USER}"
