"""These tests run the engine alone, on real Slurm."""

import pwd

import pytest

from burstlane.engines.engine import OrderRefusedError
from burstlane.engines.slurm import engine as engine_module
from burstlane.engines.slurm.commands import SlurmError
from burstlane.model.fleet import Held, Shape
from burstlane.model.gpus import Gpus
from tests.support.live import until
from tests.support.slurm import OTHER_USER, USER

pytestmark = pytest.mark.slurm
GIB = 2**30


def test_a_survey_counts_other_peoples_work_apart_from_ours(slurm):
    slurm.lab.lab("add-node", "elsewhere", 1, "other")
    odd = "--job-name=a|b\nNodeName=c"
    theirs = ("-wgpu1", "--gres=gpu:1", "-c3", "--mem=2G", "-t90", "-Avision", odd)
    job = slurm.lab.sbatch("sleep 900", *theirs)
    slurm.lab.sbatch("sleep 900", "--partition=other")
    slurm.wait(slurm.start("a", "sleep 900", size=2), "running")
    until(lambda: slurm.lab.field(job, "State") == "RUNNING")
    slurm.lab.run("scontrol", "update", "NodeName=gpu2", "State=DRAIN", "Reason=a bad fan")

    survey = slurm.restart().survey(slurm.runs)
    shape = Shape(2, "A100", 40 * GIB, 8000, 16 * GIB, 0)
    assert sorted((node.id, node.shape, node.others, node.up) for node in survey.nodes) == [
        ("gpu1", shape, Held(1, 3000, 2 * GIB), True),
        ("gpu2", shape, Held(), False),
    ]
    assert {member.node for member in survey.runs["a"]} == {"gpu1", "gpu2"}
    (native,) = survey.jobs
    assert (native.id, native.name, native.state) == (job, "a|b\nNodeName=c", "running")
    assert (native.user, native.team, native.keys) == (USER, "vision", None)
    assert (native.gpus, native.millicpus, native.time_limit_s) == (Gpus(1), 3000, 5400)
    assert [node.id for node in slurm.restart(partitions="other").survey([]).nodes] == ["elsewhere"]
    with pytest.raises(SlurmError, match="Did you mean `gpu`"):
        slurm.restart(partitions="gpus").survey([])


def test_a_cycle_costs_three_queries_however_many_jobs_there_are(slurm, calls):
    slurm.cluster.occupy()
    slurm.restart().survey([])
    before = len(calls())
    for index in range(12):
        slurm.start(f"k{index}")
    survey = slurm.cycle()
    assert [line.split()[0] for line in calls()[before:]] == ["scontrol", "squeue", "scontrol"]
    assert [members[0].state for members in survey.runs.values()] == ["queued"] * 12


def test_notes_are_written_once_and_bring_no_listing_forward(slurm, calls):
    job = slurm.lab.sbatch("true", "--hold")
    slurm.restart(poll=3600).survey([])
    before = len(calls())
    for _ in range(2):
        slurm.engine.tell({job: "It waits."})
        slurm.engine.survey([])
    assert [line.split()[0] for line in calls()[before:]] == ["squeue", "scontrol"]
    assert slurm.lab.field(job, "admin_comment") == "burstlane: It waits."


def test_it_runs_as_its_submitter_under_the_teams_account_and_qos(slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "other")
    monkeypatch.setenv("SERVER_PASSWORD", "hunter2")
    slurm.restart(accounts=True, teams={"language": {"account": "nlp-lab", "qos": "urgent"}})
    tell = f"(id -u; id -G; env) >{slurm.shared}/seen"
    run = slurm.start("a", tell, gpus=2, team="language", among=("gpu2",), timeout_s=3600)
    assert slurm.wait(run, "ended")[0].code == 0

    uid, groups, *variables = (slurm.shared / "seen").read_text().splitlines()
    assert (int(uid), int(groups)) == pwd.getpwnam(USER)[2:4]
    assert {"CUDA_VISIBLE_DEVICES=0,1", "BURSTLANE_NODE=gpu2"} <= set(variables)
    assert not [
        variable
        for variable in variables
        if variable.startswith(("SERVER_PASS", "SLURM_PROCID", "SLURM_NT"))
    ]
    names = ("Account", "QOS", "Requeue", "NumCPUs", "TimeLimit", "Name")
    shown = [slurm.lab.field(slurm.job_of(run), name) for name in names]
    assert shown == ["nlp-lab", "urgent", "0", "2", "1:11:00", "train"]


@pytest.mark.parametrize(
    ("settings", "order", "words"),
    [
        ({"user": None}, {"user": "root"}, "never as root"),
        ({"user": None}, {"user": None}, "never as root"),
        ({}, {"user": "no-such-user"}, "no Unix user 'no-such-user'"),
        ({"accounts": True}, {"user": OTHER_USER}, "--account=vision.*Invalid account"),
        ({"qos": "urgent"}, {"user": OTHER_USER}, "Invalid qos"),
        ({}, {"gpus": 9}, "node configuration is not available"),
    ],
)
def test_what_slurm_will_not_take_is_the_users_failure(slurm, settings, order, words):
    slurm.restart(**settings)
    with pytest.raises(OrderRefusedError, match=words):
        slurm.start("a", **order)
    assert not slurm.lab.live_jobs()


def test_how_it_ended_is_told_apart(slurm):
    failed = slurm.start("failed", "exit 3")
    killed = slurm.start("killed", "kill -KILL $$")
    cancelled = slurm.start("cancelled", "sleep 900")
    slurm.restart(python="/nowhere/python")
    broken = slurm.start("broken")
    slurm.wait(cancelled, "running")
    slurm.lab.run("scancel", slurm.job_of(cancelled))
    ends = [slurm.wait(run, "ended")[0] for run in (failed, killed, cancelled, broken)]
    causes = [(3, None), (None, "lost"), (None, "cancelled"), (127, None)]
    assert [(member.code, member.stopped) for member in ends] == causes
    assert ends[0].error is None and "/nowhere/python: No such file" in ends[3].error


def test_a_repeated_start_and_an_outage_make_no_second_job(slurm):
    slurm.cluster.occupy()
    slurm.start("a")
    slurm.start("a")
    slurm.restart(timeout=1)
    slurm.lab.lab("stop-controller")
    for call in (slurm.cycle, lambda: slurm.start("a"), lambda: slurm.start("b")):
        with pytest.raises(SlurmError):
            call()
    slurm.lab.lab("start-controller")
    slurm.restart()
    slurm.start("a")
    assert len(slurm.lab.live_jobs()) == 2


def test_strays_and_twins_go_at_the_second_sight(slurm):
    slurm.cluster.occupy()
    deposed = slurm.engine
    deposed.survey([])
    slurm.restart()
    kept, stray = slurm.start("kept"), slurm.start("stray")
    first = slurm.job_of(kept)
    deposed.start(slurm.order("kept"))
    slurm.restart("another").start(slurm.order("stray"))
    slurm.runs.remove(stray)
    slurm.restart()
    slurm.cycle()
    assert len(slurm.lab.live_jobs()) == 5
    slurm.cycle()
    assert len(slurm.lab.live_jobs()) == 3 and first in slurm.lab.live_jobs()


def test_a_copied_mark_does_not_displace_the_run(slurm):
    copy = slurm.lab.sbatch("sleep 900", user=OTHER_USER)
    run = slurm.start("a", "sleep 900")
    own = slurm.job_of(run)
    comment = f"Comment={slurm.lab.field(own, 'Comment')}"
    slurm.lab.run("scontrol", "update", f"JobId={copy}", comment, user=OTHER_USER)
    slurm.wait(run, "running")
    slurm.cycle()
    assert [job.id for job in slurm.cycle().jobs] == [copy] and own in slurm.lab.live_jobs()


def test_only_what_has_not_begun_is_withdrawn(slurm):
    begun = slurm.start("begun", "sleep 900", gpus=2, size=2)
    slurm.wait(begun, "running")
    queued = slurm.start("queued")
    unknown = slurm.order("unknown").run
    answers = [slurm.engine.withdraw(run) for run in (begun, queued, queued, unknown)]
    assert answers == [False, True, True, True]
    assert slurm.lab.live_jobs() == [slurm.job_of(begun)]


def test_a_stop_reaches_every_member_and_one_that_ignores_it_is_ended(slurm, monkeypatch):
    monkeypatch.setattr(engine_module, "WIND_DOWN_S", 0)
    here = f"{slurm.shared}/$BURSTLANE_NODE"
    obeys = f"trap 'touch {here}.told; exit 143' URG; touch {here}; sleep 900 &>/dev/null & wait"
    gang, deaf = slurm.start("gang", obeys, size=2), slurm.start("deaf", "sleep 900")
    until(lambda: len(list(slurm.shared.glob("gpu?"))) == 2)
    slurm.wait(deaf, "running")
    slurm.engine.stop(gang, "moved", 600)
    slurm.engine.stop(deaf, "cancelled", 0)
    assert [member.stopped for member in slurm.wait(gang, "ended")] == ["preempted"] * 2
    assert len(list(slurm.shared.glob("*.told"))) == 2
    assert slurm.wait(deaf, "ended")[0].stopped == "cancelled"
