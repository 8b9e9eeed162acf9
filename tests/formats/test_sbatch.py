"""Slurm batch scripts become workloads."""

import os
import subprocess

import pytest

from burstlane.formats.sbatch.script import is_batch_script
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.gpus import Gpus
from burstlane.operations.intake.submissions import read_stages

GIB = 2**30


def read(*options, body="python train.py", config=None):
    lines = ["#!/bin/bash", *(f"#SBATCH {option}" for option in options), body]
    return read_stages("\n".join(lines), "train.sbatch", config)[0]


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ([], {"nodes": 1, "gpus": (), "cpus": 1, "memory": None, "timeout": None}),
        (["--gres=gpu:2"], {"gpus": (Gpus(2),), "cpus": None}),
        (["--gres gpu"], {"gpus": (Gpus(1),)}),
        (["--gres=gpu:a100_80gb:4"], {"gpus": (Gpus(4, "A100", 80),)}),
        (["--gres=gpu:4090:2"], {"gpus": (Gpus(2, "4090"),)}),
        (["--gres=gpu:0"], {"gpus": ()}),
        (["-N2 -G 6"], {"nodes": 2, "gpus": (Gpus(3),)}),
        (["--gpus-per-node=h100:8"], {"gpus": (Gpus(8, "H100"),)}),
        (["--gpus=1 -C 'a100|h100'"], {"gpus": (Gpus(1, "A100"), Gpus(1, "H100"))}),
        (["-N 2-4", "-n8", "--gpus-per-task=1", "-c 3"], {"gpus": (Gpus(4),), "cpus": 12}),
        (["-n 8", "--tasks-per-node=4"], {"nodes": 2, "cpus": 4}),
        (["-G2", "--cpus-per-gpu=6", "--mem-per-cpu=1G"], {"cpus": 12, "memory": 12 * GIB}),
        (["-G2", "--mem-per-gpu=40gb"], {"memory": 80 * GIB}),
        (["--mem=2048", "--tmp=1T"], {"memory": 2 * GIB, "disk": 1024 * GIB}),
        (["-t 90"], {"timeout": 5400}),
        (["-t 10:30"], {"timeout": 630}),
        (["--time=1-12"], {"timeout": 36 * 3600}),
        (["--time=1-00:30"], {"timeout": 24.5 * 3600}),
        (["--time=48:00:00   # two days"], {"timeout": 48 * 3600}),
        (["--time=0"], {"timeout": None}),
        (["--time=1", "--time=2"], {"timeout": 120}),
        (['--job "my big run"'], {"name": "my-big-run"}),
        (["--nice=5"], {"priority": -5}),
        (["-a 0-8:4,11"], {"sweep": {"SLURM_ARRAY_TASK_ID": ("0", "4", "8", "11")}}),
        (["--container-image='nvcr.io#nvidia/pytorch:25'"], {"image": "nvcr.io/nvidia/pytorch:25"}),
        (["--container-image=nvcr.io#nvidia/x:25 # y"], {"image": "nvcr.io/nvidia/x:25"}),
        (
            ['--comment="burstlane datasets=a,b checkpoint_dir=out"'],
            {"datasets": ("a", "b"), "checkpoint": "auto"},
        ),
        (["--comment=burstlanes-are-nice"], {"datasets": None}),
    ],
)
def test_options_become_keys(options, want):
    spec = read(*options).spec
    assert {key: getattr(spec, key) for key in want} == want


def test_each_line_that_is_not_honoured_is_named():
    stage = read(
        "--gres=gpu:1,lscratch:10",
        "-p long --mail-type=END",
        "--dependency=afterok:12",
        "--constraint=ib",
        "--array=1-4%2",
        "--memm=4G",
        "--export=ALL,SEED=3",
        "--requeue",
        body="echo\n#SBATCH --nodes=4",
    )
    named = ["lscratch", "--mail-type", "--partition", "NOT wait", "--constraint", "`%`"]
    named += ["Did you mean `mem`", "do not travel", "above the first command"]
    lines = [2, 3, 3, 4, 5, 6, 7, 8, 11]
    for warning, line, words in zip(stage.warnings, lines, named, strict=True):
        assert warning.startswith(f"train.sbatch:{line}: ") and words in warning
    assert (stage.spec.nodes, stage.spec.env["SEED"]) == (1, "3")


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--nodes=$N", "does not expand variables"),
        ("--nodes=0", "not a count"),
        ("--nodes=5000", "nodes: "),
        ("--time=2h", "not a time"),
        ("--mem=lots", "not a size"),
        ("--mem= 4G", "has no value"),
        ("--gpus=a100", "not a number of GPUs"),
        ("--gres=gpu:a100:x", "not a number of GPUs"),
        ("--gres=gpu:a100:1,gpu:v100:1", "one model"),
        ("--array=0-999999999", "limit is 10,000"),
        ("--array=5-1", "not a range"),
        ("--gp=1", "several options"),
        ("nodes=2", "not an option"),
        ("-J 'open", "not closed"),
        ("hetjob", "heterogeneous"),
        ('--comment="burstlane dataset=a"', "Did you mean `datasets`"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(option, words):
    with pytest.raises(InputError, match=r"^train\.sbatch:2: ") as error:
        read(option)
    assert words in str(error.value)


@pytest.mark.parametrize(("body", "words"), [("# nothing", "no command"), ("x" * 70_000, "64,000")])
def test_a_script_needs_a_command_and_has_a_limit(body, words):
    with pytest.raises(InputError, match=words):
        read(body=body)


def test_the_account_names_the_team():
    pool = {"engine": "slurm", "slurm": {"teams": {"Language": {"account": "nlp-lab"}}}}
    teams = {"vision": {}, "Language": {}}
    config = Config(pools={"home": pool}, teams=teams, server={"store": "/shared"})
    assert read("-A NLP-lab", config=config).spec.team == "Language"
    assert read("-A vision", config=config).spec.team == "vision"
    with pytest.raises(InputError, match=r"train\.sbatch:2: team: there is no team 'visio'"):
        read("-A visio", config=config)
    assert "belongs to team default" in read("-A vision", config=Config()).warnings[0]


def test_it_is_told_from_a_workload_file():
    assert is_batch_script("#SBATCH -N1\nhostname", "job")
    assert is_batch_script("hostname", "job.SLURM")
    assert not is_batch_script("run: hostname", "job")
    assert not is_batch_script("#SBATCH -N1\nrun: hostname", "job.yaml")


def test_a_script_saved_on_windows_reads_the_same():
    text = "#!/bin/bash\n#SBATCH --mem=4G\n\n#SBATCH\t-N 1\necho hi\n"
    saved = text.replace("\n", "\r\n").encode("utf-16")
    assert read_stages(saved, "a.sh", None)[0].spec == read_stages(text, "a.sh", None)[0].spec


def run_on_node(spec, rank, folder):
    env = {"BURSTLANE_ID": "ab", "BURSTLANE_TASK": "0", "BURSTLANE_ATTEMPT": "1"}
    env |= {"BURSTLANE_NODES": str(spec.nodes), "NODE_RANK": str(rank), "MASTER_ADDR": "first"}
    env |= {"PATH": os.defpath} | spec.env
    done = subprocess.run(
        ["sh", "-c", spec.run], cwd=folder, env=env, capture_output=True, text=True
    )
    return done.returncode, sorted(done.stdout.splitlines())


TELL = "sh -c 'echo $SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID'"


@pytest.mark.parametrize(
    ("body", "first", "second"),
    [
        (f"srun --label --cpu-bind none -c 2 {TELL}", ["0/4 0", "1/4 1"], ["2/4 0", "3/4 1"]),
        (f"srun -n3 {TELL}", ["0/3 0", "1/3 1"], ["2/3 0"]),
        (f"srun --ntasks-per-node=1 {TELL}", ["0/2 0"], ["1/2 0"]),
        (f"srun -N1 --ntasks 1 {TELL}", ["0/1 0"], []),
        ("scontrol show hostnames $SLURM_JOB_NODELIST | head -n1", ["first"], ["first"]),
        ("srun -N1 -n1 -w first hostname --ip-address", ["first"], ["first"]),
    ],
)
def test_srun_starts_each_nodes_own_tasks(tmp_path, body, first, second):
    spec = read("-N2 --ntasks-per-node=2", body=body).spec
    assert [run_on_node(spec, rank, tmp_path) for rank in (0, 1)] == [(0, first), (0, second)]


def test_srun_fails_as_its_worst_task_does(tmp_path):
    spec = read("-n3", body="srun sh -c 'exit $((SLURM_PROCID % 2 * 7))'").spec
    assert run_on_node(spec, 0, tmp_path) == (7, [])


def test_the_scripts_own_interpreter_and_line_numbers_are_kept(tmp_path):
    text = '#!/bin/bash -e\n#SBATCH -c2\necho "it\'s $LINENO" %s\nfalse\necho no'
    spec = read_stages(text, "a.sbatch", None)[0].spec
    assert run_on_node(spec, 0, tmp_path) == (1, ["it's 3 %s"])
