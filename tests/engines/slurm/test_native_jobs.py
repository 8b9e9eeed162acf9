"""These tests read people's own jobs from written-out listings, in squeue's and sacct's words."""

from dataclasses import fields, replace
from types import SimpleNamespace

import pytest

from burstlane.control.observe.native_submissions import as_submission
from burstlane.engines.slurm import native
from burstlane.engines.slurm.accounts import Accounts, Association
from burstlane.engines.slurm.engine import SlurmEngine
from burstlane.engines.slurm.history import uses_between
from burstlane.engines.slurm.jobs import SlurmJob
from burstlane.engines.slurm.listing import SlurmListing, SlurmScope
from burstlane.engines.slurm.nodes import Partition, list_nodes
from burstlane.formats.sbatch.options import options_on_command_line
from burstlane.model.config.config import Config
from burstlane.model.config.slurm import SlurmSettings

SETTINGS = SlurmSettings.model_validate({"burst": [{"teams": ["vision"], "tier": "open"}]})
SCOPE = SlurmScope("i", "home", SETTINGS, ("vision",), frozenset({"vision"}))
NODES = """
NodeName=mixed RealMemory=512000 State=IDLE Partitions=gpu Gres=gpu:a100:2,gpu:1g.10gb:1
NodeName=sliced State=IDLE Partitions=gpu Gres=gpu:1g.10gb:7
"""
JOB = SlurmJob(
    **{field.name: "" for field in fields(SlurmJob)}
    | {"id": "7", "state": "PENDING", "reason": "Resources", "priority": "5", "user": "daemon"}
    | {"account": "vision", "partition": "gpu", "work_dir": "/", "tres": "cpu=1,gres/gpu=2"}
)


def listing_of(*jobs, job_defaults=""):
    nodes = list_nodes(SimpleNamespace(run=lambda *words: NODES))
    partition = Partition("gpu", True, "UP", None, job_defaults=job_defaults)
    return SlurmListing(SCOPE, {"gpu": partition}, nodes, list(jobs))


@pytest.fixture
def read(monkeypatch):
    def read(accounts=None, job_defaults="", **changes):
        monkeypatch.setattr(native, "read_accounts", lambda commands: accounts or Accounts())
        listing = listing_of(replace(JOB, **changes), job_defaults=job_defaults)
        (job,), _ = native.NativeReader(None, SCOPE).read(listing)
        return job

    return read


@pytest.mark.parametrize(
    ("changes", "cpus"),
    [({}, 1), ({"min_cpus": "6"}, 6), ({"cpus_per_gpu": "gres:gpu:4"}, 8)],
)
def test_cpus_that_slurms_total_leaves_out_are_rented_too(read, changes, cpus):
    assert read(**changes).millicpus == cpus * 1000


@pytest.mark.parametrize(
    ("changes", "cpus", "mebibytes"),
    [
        ({}, 8, 2000),
        ({"job_defaults": "DefCpuPerGPU=6"}, 12, 2000),
        ({"cpus_per_gpu": "gpu:9", "memory_per_gpu": "gpu:9"}, 8, 2000),
        ({"cpus_per_gpu": "gres/gpu:1", "memory_per_gpu": "gres/gpu:300"}, 2, 600),
        ({"cpus_per_task": "3", "tres": "cpu=3,mem=4G,gres/gpu=2"}, 3, 4096),
    ],
)
def test_the_defaults_for_each_gpu_count_unless_the_job_has_its_own(read, changes, cpus, mebibytes):
    job = read(Accounts(job_defaults="DefCpuPerGPU=4,DefMemPerGPU=1000"), **changes)
    assert (job.millicpus, job.memory) == (cpus * 1000, mebibytes * 2**20)


@pytest.mark.parametrize(
    ("defaults", "changes", "mebibytes", "whole_node"),
    [
        ("DefMemPerGPU=1000", {}, 2000, False),
        ("DefMemPerGPU=1000", {"memory_per_gpu": "gres:gpu:1000"}, 2000, False),
        ("DefMemPerGPU=1000", {"min_memory": "1000M"}, 2000, False),
        ("DefMemPerGPU=1000", {"min_memory": "1000M", "tres": "mem=9G,gres/gpu=2"}, 9216, False),
        ("DefMemPerGPU=1000", {"oversubscribe": "NO"}, 512_000, True),
        ("DefMemPerGPU=1000", {"min_memory": "500G"}, 512_000, False),
        ("DefMemPerGPU=1000,DefMemPerCPU=10", {}, 512_000, False),
        ("", {}, 512_000, True),
    ],
)
def test_a_home_nodes_memory_is_rented_only_for_a_job_that_would_get_it(
    read, defaults, changes, mebibytes, whole_node
):
    """Slurm shows a waiting job that has no figure for its memory with that of a whole node.

    Its least memory is shown as 0 by 22.05, and as the default for each GPU by 24.11.
    """
    shown = {"min_memory": "0", "tres": "cpu=1,mem=500G,gres/gpu=2"}
    job = read(job_defaults=defaults, **shown | changes)
    assert (job.memory, job.terms.needs.whole_node) == (mebibytes * 2**20, whole_node)


@pytest.mark.parametrize(("own", "mebibytes"), [("", 24_000), ("DefMemPerNode=3000", 3000)])
def test_the_default_memory_for_each_cpu_counts_the_default_cpus(read, own, mebibytes):
    cluster = Accounts(job_defaults="DefCpuPerGPU=4,DefMemPerCPU=3000")
    job = read(cluster, own, min_memory="3000M", tres="cpu=1,mem=3000M,gres/gpu=2")
    assert job.memory == mebibytes * 2**20


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("sbatch -H --cpus-per-task 1 train.sh", ["hold", "cpus-per-task"]),
        ("sbatch --gres=gpu:1 train.sh -c 1", ["gres"]),
        ("sbatch -c1 --wrap python -n 1\n", ["cpus-per-task"]),
        ("", []),
    ],
)
def test_a_scripts_arguments_are_not_taken_for_options(command, names):
    assert list(options_on_command_line(command)) == names


@pytest.mark.parametrize("priority", ["5", "0"])
def test_no_hint_exposes_a_job_that_cannot_be_requeued_to_a_stop(read, priority):
    def submission(requeue):
        job = read(priority=priority, requeue=requeue, comment="burstlane checkpoint=auto")
        return as_submission("home", [job], Config(teams={"vision": {}}), "a")

    safe, exposed = submission("0"), submission("1")
    assert (safe.spec.checkpoint, safe.spec.market) == ("none", "on-demand")
    assert safe.native.leases_limit and not exposed.native.leases_limit


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"min_disk": "1G"}, "--tmp"),
        ({"sockets_cores_threads": "*:4:*"}, "layout of cores"),
        ({"tres_per_node": "gres:gpu:a100:1,gres:gpu:1g.10gb:1"}, "several types"),
    ],
)
def test_what_no_rented_node_would_start_stays_at_home(read, changes, words):
    assert words in read(**changes).stays_home
    assert read(min_disk="0", sockets_cores_threads="2:*:1").stays_home is None


def test_naming_a_teams_account_is_not_enough_where_slurm_does_not_check_it(read):
    accounts = Accounts(group_limits={Association("vision", "bin"): {}})
    assert read(accounts, user="bin").terms
    assert read(accounts).terms is None
    assert "is not in team 'vision'" in read(accounts, priority="0", comment="burstlane").refusal


def test_the_hold_on_a_job_that_opts_out_is_not_ours():
    assert replace(JOB, priority="0", comment="burstlane").held_for_us
    assert not replace(JOB, priority="0", comment="burstlane off").held_for_us


def test_a_hold_on_a_job_that_had_queued_with_hints_is_its_owners():
    engine = SimpleNamespace(_waited_freely=set())
    queued = replace(JOB, comment="burstlane duration=2h")
    held = replace(queued, priority="0")
    SlurmEngine._with_owners_holds(engine, [queued])
    for _ in range(2):
        jobs = SlurmEngine._with_owners_holds(engine, [held, replace(held, id="8")])
        assert [job.held_for_us for job in jobs] == [False, True]


@pytest.mark.parametrize(
    ("listed", "node", "command", "gpus"),
    [
        ("gres:gpu:1g.10gb:1", "mixed", "sbatch train.sh", 1 / 7),
        (None, "mixed", "sbatch --gres=gpu:1g.10gb:1 train.sh", 1 / 7),
        (None, "mixed", "sbatch --gpus 1g.10gb:1 train.sh", 1 / 7),
        (None, "sliced", "sbatch train.sh", 1 / 7),
        (None, "mixed", "sbatch --gpus=1 train.sh", 1),
        (None, "gone", "sbatch train.sh", 1),
    ],
)
def test_a_slice_is_charged_as_its_part_of_a_gpu(listed, node, command, gpus):
    def run(*words):
        cells = ("7", "daemon", "vision", "gpu", "10", "20", "gres/gpu=1", node, "", command, "")
        return words[-1].removeprefix("--delimiter=").join(cells) if words[0] == "sacct" else ""

    listing = listing_of(*([replace(JOB, tres_per_node=listed)] if listed else []))
    (use,) = uses_between(SimpleNamespace(run=run), listing, (0, 30), lambda *_: "vision")
    assert use.gpus == pytest.approx(gpus)
