"""These tests cover what the lab's Slurm can't show: typed GPUs, other versions and rare
endings.
"""

from dataclasses import fields, replace

import pytest

from burstlane.engines.engine import Run
from burstlane.engines.slurm.jobs import Ending, SlurmJob
from burstlane.engines.slurm.listing import SlurmListing, SlurmScope
from burstlane.engines.slurm.nodes import Partition, list_nodes
from burstlane.formats.sbatch.slurm_syntax import expand_hosts, keys_in_comment
from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.gpus import Gpus


class Printing:
    """These commands print a given text in place of running Slurm's programs."""

    def __init__(self, text):
        self.run = lambda *words: text


def node(words):
    line = f"NodeName=n CPUTot=64 RealMemory=1000 {words} State=IDLE Reason=see Gres=gpu:9 [root]"
    return list_nodes(Printing(line))["n"]


@pytest.mark.parametrize(
    ("words", "kind", "used"),
    [
        ("Gres=gpu:a100:8(S:0-1) GresUsed=gpu:a100:3(IDX:0,2-3)", Gpus(8, "A100"), 3),
        ("Gres=gpu:4,shard:16 GresUsed=gpu:(null):2(IDX:0-1),shard:0", Gpus(4), 2),
        ("Gres=gpu:nvidia_h100_80gb_hbm3:2", Gpus(2, "H100", 80), 0),
        ("Gres=gpu:t4:1,gpu:v100:3 GresUsed=gpu:t4:1(IDX:0),gpu:v100:0", Gpus(3, "V100"), 0),
        ("Gres=gpu:2 AvailableFeatures=ib,rack3,l40s", Gpus(2, "L40S"), 0),
        ("Gres=gpu:ampere:2", Gpus(2, "A100", 80), 0),
        ("Gres=gpu:novel:2", Gpus(2, "NOVEL"), 0),
        ("Gres=(null) AvailableFeatures=a100", Gpus(0), 0),
    ],
)
def test_a_nodes_gpus(words, kind, used):
    found = node(words)
    assert (found.gpu_kind({"ampere": "A100-80GB"}), found.allocated.gpus) == (kind, used)


def test_what_slurm_keeps_for_itself_is_not_offered():
    found = node("CPUEfctv=60 MemSpecLimit=100")
    assert (found.cpus, found.memory) == (60, 900 * 2**20)


@pytest.mark.parametrize(
    ("state", "up"),
    [
        ("MIXED+PLANNED", True),
        ("IDLE+CLOUD+POWERED_DOWN", True),
        ("IDLE+NOT_RESPONDING", False),
        ("ALLOCATED*", False),
        ("IDLE+MAINTENANCE+RESERVED", False),
    ],
)
def test_whether_a_node_can_take_work(state, up):
    assert node(f"State={state}").up == up


def members(jobs, run, past=None, nodes=None):
    partitions = {"gpu": Partition("gpu", True, "UP", None)}
    look = SlurmListing(SlurmScope("i", "home", SlurmSettings()), partitions, nodes or {}, jobs)
    return look.survey([run], past or {}).runs.get(run.key)


@pytest.mark.parametrize(
    ("state", "want"),
    [
        ("OUT_OF_MEMORY", ("ended", None, True)),
        ("PREEMPTED", ("ended", "preempted", False)),
        ("TIMEOUT", ("ended", "timeout", False)),
        ("BOOT_FAIL", ("ended", "lost", False)),
        ("COMPLETING", ("running", None, False)),
        ("SUSPENDED", ("running", None, False)),
    ],
)
def test_the_users_failure_and_the_nodes(state, want):
    blank = {field.name: "" for field in fields(SlurmJob)}
    job = SlurmJob(**blank | {"state": state, "comment": "burstlane-run:i:home:k"})
    (member,) = members([job], Run("k", "t", 1))
    assert (member.state, member.stopped, "out of memory" in (member.error or "")) == want


def test_a_member_on_a_silent_node_is_lost_though_the_job_was_cancelled():
    blank = {field.name: "" for field in fields(SlurmJob)}
    job = SlurmJob(**blank | {"state": "CANCELLED", "comment": "burstlane-run:i:home:k"})
    nodes = {"n1": node("State=IDLE"), "n2": node("State=DOWN+NOT_RESPONDING")}
    ended = members([replace(job, node_list="n[1-2]")], Run("k", "t", 2), nodes=nodes)
    assert [member.stopped for member in ended] == ["cancelled", "lost"]


def test_an_adopted_job_that_squeue_has_forgotten_ends_as_the_accounts_say():
    run = Run("k", "t", 2, adopted="7")
    assert [member.code for member in members([], run, {"7": Ending("FAILED", 137)})] == [137, 137]
    assert members([], run) is None


def test_lists_of_hosts():
    names = ["a08", "a09", "a10", "a12", "login", "r1-n1", "r1-n2", "r2-n1", "r2-n2"]
    assert expand_hosts("a[08-10,12],login,r[1-2]-n[1-2]") == names
    assert expand_hosts("") == []


@pytest.mark.parametrize(
    ("comment", "keys"),
    [
        ("burstlane", {}),
        ("Burstlane: team = a; datasets=b, c", {"team": "a", "datasets": "b,c"}),
        ("burstlane,team=a,stage=production", {"team": "a", "stage": "production"}),
        ("burstlane urgent", {"urgent": ""}),
        ("not for burstlane", None),
        ("burstlane-run:i:home:k", None),
    ],
)
def test_the_mark_for_adoption(comment, keys):
    assert keys_in_comment(comment) == keys
