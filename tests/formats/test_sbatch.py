"""Slurm batch scripts become workloads."""

import os
import shlex
import subprocess

import pytest

from burstlane.formats.sbatch.options import check_environment, is_batch_script
from burstlane.formats.sbatch.shell import ARGUMENTS_VARIABLE
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.gpus import Gpus
from burstlane.operations.intake.submissions import read_stages

GIB = 2**30


def read(*options, body="srun python train.py", config=None):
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
        (["--gpus=8 --gpus-per-node=4"], {"nodes": 2, "gpus": (Gpus(4),)}),
        (["--gpus=h100:4 --gres=gpu:2"], {"nodes": 2, "gpus": (Gpus(2, "H100"),)}),
        (["--gpus=4 --gpus-per-task=1 -c2"], {"nodes": 1, "gpus": (Gpus(4),), "cpus": 8}),
        (["-N 1-4 -n6 --ntasks-per-node=2"], {"nodes": 3, "cpus": 2}),
        (["-N2 -n1"], {"nodes": 1}),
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
        (["--array=1-4%2"], {"max_parallel": 2}),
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


def test_each_line_that_changes_nothing_about_the_run_is_named():
    options = ("-p long --mail-type=END", "--export=ALL,SEED=3", "--requeue")
    stage = read(*options, body="squeue --me\n#SBATCH --nodes=4")
    named = ["--mail-type", "--partition", "do not travel", "squeue", "above the first command"]
    for warning, line, words in zip(stage.warnings, [2, 2, 3, 5, 6], named, strict=True):
        assert warning.startswith(f"train.sbatch:{line}: ") and words in warning
    assert (stage.spec.nodes, stage.spec.env["SEED"]) == (1, "3")


@pytest.mark.parametrize(
    ("option", "body", "words"),
    [
        ("--gres=gpu:1,lscratch:10", "true", ":2: --gres"),
        ("--dependency=afterok:12", "true", "after=NAME"),
        ("-G1 --constraint=ib", "true", "only GPU models"),
        ("-w gpu01", "true", "--nodelist"),
        ("--begin=22:00", "true", "--begin"),
        ("--licenses=matlab", "true", "--licenses"),
        ("--no-requeue", "true", "--no-requeue"),
        ("--chdir=/scratch", "true", "one inside it"),
        ("-m cyclic", "true", "only in blocks"),
        ("-N2", "python train.py", "has no `srun`"),
        ("-N1", "srun --container-image=a.sqsh true", ":3: `srun --container-image`"),
        ("-N1", "srun -l \\\n --mpi pmix true", ":3: `srun --mpi=pmix`"),
        ("-N1", 'ARGS="-u --multi-prog"\nsrun $ARGS plan', ":4: `srun --multi-prog`"),
        ("-N1", 'A=(-l --pty)\nif true; then srun "${A[@]}" sh; fi', "--pty"),
        ("-N1", "srun --export=NONE true", "--export=NONE"),
        ("-N1", "srun -n1 a : -n2 b", "heterogeneous"),
        ("-N1", "/usr/bin/srun true", "by its path"),
        ("-G2", "srun --exact -G1 a &\nsrun --exact -G1 b &\nwait", "side by side"),
        ("-N2", "srun -N1 -n1 a >log 2>&1 &", "side by side"),
        ("-N2", "hosts=$(srun hostname)", "can't read a step's"),
        ("-N2", "srun hostname | sort >hostfile", "can't read a step's"),
        ("-N2", "srun true\nmpirun ./solver", ":4: `mpirun`"),
        ("-N1", "trap 'true' USR1; scontrol requeue $SLURM_JOB_ID", "`scontrol`"),
        ("-N1", "python a.py && sbatch next.sbatch", "`sbatch`"),
        ("-N1", "export SLURM_HOSTFILE=hosts", "SLURM_HOSTFILE"),
        ("-N1", "cd $SLURM_TMPDIR", "$SLURM_TMPDIR"),
        ("-N1", "SLURM_GPUS_PER_NODE=1 srun true", "SLURM_GPUS_PER_NODE"),
        ("--export=ALL,SLURM_DISTRIBUTION=cyclic", "true", ":2: --export"),
        ("--mem=0", "true", "give a size"),
        ("-N1", "#PBS -l nodes=2\ntrue", ":3: sbatch obeys #PBS"),
        ("-N1", "srun -w gpu07 true", "no node 'gpu07'"),
        ("-n2 --gpus-per-task=1", "srun -n1 a &\nsrun -n1 b &\nwait", "side by side"),
        ("-n2 -G2", "for a in 1 2; do srun -n1 b | tee log & done; wait", "side by side"),
        ("-G2", "(srun -G1 a) &\n( srun -G1 b ) &\nwait", "side by side"),
        ("-n4", 'parallel -j4 "srun --exclusive -n1 a {}" ::: 1 2', "side by side"),
    ],
)
def test_what_would_run_otherwise_than_under_slurm_is_refused(option, body, words):
    with pytest.raises(InputError, match="submit it with sbatch") as error:
        read(option, body=body)
    assert words in str(error.value)


@pytest.mark.parametrize(
    "body",
    [
        "srun -n2 python train.py &\nwait",
        "srun -n1 --overlap nvidia-smi -l &\nsrun python train.py",
        'export SLURM_GPUS_PER_NODE="${SLURM_GPUS_PER_NODE:-2}"',
        "#SBATCH --ignore-pbs\n#PBS -l nodes=2\ntrue",
    ],
)
def test_what_only_looks_like_those_is_taken(body):
    assert read("-n2 -G2", body=body).warnings == ()


def test_a_partition_may_name_a_gpu_but_not_rule_out_a_pools():
    def config(*partitions):
        pool = {"engine": "slurm", "slurm": {"partitions": partitions}}
        return Config(pools={"home": pool}, server={"store": "/shared"})

    assert read("-p gpu", config=config("gpu")).warnings == ()
    assert read("-p old,gpu", config=config("gpu", "old")).warnings == ()
    assert read("-p h100 -G2", config=config("gpu")).spec.gpus == (Gpus(2, "H100"),)
    for option, known in (("-p secure", ["gpu"]), ("-p gpu", ["gpu", "old"])):
        with pytest.raises(InputError, match="--partition: this is not honoured"):
            read(option, config=config(*known))


def test_nothing_outside_the_script_changes_its_size_unsaid():
    def overridden(**keys):
        return read_stages("#SBATCH -G2\nsrun true", "a.sbatch", None, overrides=keys)[0].spec

    assert overridden(gpus="H100:2").gpus == (Gpus(2, "H100"),)
    for keys in ({"gpus": "4"}, {"nodes": 2}):
        with pytest.raises(InputError, match="Change its #SBATCH lines"):
            overridden(**keys)
    with pytest.raises(InputError, match="unset SBATCH_GRES"):
        check_environment({"SBATCH_DEBUG": "1", "SBATCH_ACCOUNT": "", "SBATCH_GRES": "gpu:4"})


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--nodes=$N", "does not expand variables"),
        ("--nodes=0", "not a count"),
        ("-N2 -n8 --ntasks-per-node=2", "need 4 nodes"),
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
        ("--memm=4G", "Did you mean `mem`"),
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


def run_on_node(spec, rank, folder, **more):
    env = {"BURSTLANE_ID": "ab", "BURSTLANE_TASK": "0", "BURSTLANE_ATTEMPT": "1"}
    env |= {"BURSTLANE_NODES": str(spec.nodes), "NODE_RANK": str(rank), "MASTER_ADDR": "first"}
    env |= {"PATH": os.defpath} | spec.env | spec.trial(0) | more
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
        (f"srun --jobid $SLURM_JOB_ID -lu -n1 {TELL}", ["0/1 0"], []),
        (f"srun -n1 -w $(scontrol show hostnames | tail -n1) {TELL}", [], ["0/1 0"]),
        (f"srun -N1 -r1 {TELL}", [], ["0/2 0", "1/2 1"]),
        (f"srun -n1 -x first {TELL}", [], ["0/1 0"]),
        (f"export SLURM_NTASKS=2; srun {TELL} | tee log", ["0/2 0"], ["1/2 0"]),
        ("echo $(srun -N1 -n1 -w $SLURMD_NODENAME hostname --ip-address)", ["first"], ["first"]),
        ("srun sh <<'END'\necho $SLURM_PROCID\nEND", ["0", "1"], ["2", "3"]),
        ("srun -o none echo lost; find . -name none", [], []),
        ("echo $(hostname) $SLURMD_NODENAME; srun true", ["first first"], ["first first"]),
        ("srun -n2 --export=ALL,A=1 -o out.%t printenv A; cat out.$NODE_RANK", ["1"], ["1"]),
    ],
)
def test_srun_starts_each_nodes_own_tasks(tmp_path, body, first, second):
    spec = read("-N2 --ntasks-per-node=2", body=body).spec
    assert [run_on_node(spec, rank, tmp_path) for rank in (0, 1)] == [(0, first), (0, second)]


def test_the_nodes_draw_the_same_random_port(tmp_path):
    spec = read("-N2", body="port=$RANDOM; srun echo $port").spec
    assert run_on_node(spec, 0, tmp_path) == run_on_node(spec, 1, tmp_path)


@pytest.mark.parametrize(
    ("option", "step", "seen"),
    [
        ("-n2 --gpus-per-task=2", "", ["4,5", "6,7"]),
        ("-n2 --gpus-per-task=2", "--gpu-bind=none", ["4,5,6,7"] * 2),
        ("-n2 -G4", "", ["4,5,6,7"] * 2),
        ("-G4", "--gres=gpu:1", ["4"]),
        ("-G4", "-n2 --gpus-per-task 1", ["4", "5"]),
        ("-G4 --ntasks-per-gpu=2", "-n4", ["4", "4", "5", "5"]),
    ],
)
def test_each_task_sees_the_gpus_that_slurm_would_give_it(tmp_path, option, step, seen):
    spec = read(option, body=f"srun {step} printenv CUDA_VISIBLE_DEVICES").spec
    assert run_on_node(spec, 0, tmp_path, CUDA_VISIBLE_DEVICES="4,5,6,7") == (0, seen)


@pytest.mark.parametrize("step", ["$(echo --pty)", "-w $(echo gpu07)", "-N3", "--gres=gpu:1"])
def test_a_step_that_could_not_be_judged_before_fails_and_runs_nothing(tmp_path, step):
    assert run_on_node(read(body=f"srun {step} echo ran").spec, 0, tmp_path) == (2, [])


def test_a_failed_task_ends_the_others_if_it_is_told_to(tmp_path):
    body = "srun -K sh -c '[ $SLURM_PROCID = 0 ] && exec sleep 900; exit 7'"
    assert run_on_node(read("-n2", body=body).spec, 0, tmp_path) == (7, [])


def test_it_gets_its_arguments_its_folder_and_the_variables_of_an_array(tmp_path):
    (tmp_path / "runs").mkdir()
    body = 'set -u; : $SLURM_ARRAY_JOB_ID; echo "$2" ${PWD##*/} $SLURM_MEM_PER_NODE'
    spec = read("-a 0 -D runs --mem=2G", body=body).spec
    arguments = {ARGUMENTS_VARIABLE: shlex.join(["one", "it's $two"])}
    assert run_on_node(spec, 0, tmp_path, **arguments) == (0, ["it's $two runs 2048"])


def test_srun_fails_as_its_worst_task_does(tmp_path):
    spec = read("-n3", body="srun sh -c 'exit $((SLURM_PROCID % 2 * 7))'").spec
    assert run_on_node(spec, 0, tmp_path) == (7, [])


def test_the_scripts_own_interpreter_and_line_numbers_are_kept(tmp_path):
    text = '#!/bin/bash -e\n#SBATCH -c2\necho "it\'s $LINENO" %s\nfalse\necho no'
    spec = read_stages(text, "a.sbatch", None)[0].spec
    assert run_on_node(spec, 0, tmp_path) == (1, ["it's 3 %s"])
