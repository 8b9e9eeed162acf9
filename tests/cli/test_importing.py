"""These tests cover `burstlane import`."""

import json
import subprocess

import pytest

from burstlane.cli.main import main
from burstlane.formats.importers.convert import convert
from burstlane.model.errors import InputError
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.model.yaml.documents import validate
from burstlane.model.yaml.tree import read_trees
from burstlane.supervisor.preparation.strict_shell import strict
from tests.support.jobs import PRELUDE

SKYPILOT = """\
name: tune llama
workdir: .
num_nodes: 2
resources:
  infra: aws/eu-west-2
  accelerators: {A100-80GB:8, H100: 4}
  cpus: 32+
  memory: 256+
  disk_size: 512
  disk_tier: best
  use_spot: true
  image_id: docker:pytorch/pytorch:2.6
  job_recovery: {strategy: FAILOVER, max_restarts_on_errors: 3}
envs: {RATE: 1e-4, COUNTRY: NO, HF_TOKEN: null}
secrets: {WANDB_KEY: hunter2}
file_mounts: {/data: s3://bucket}
setup: |
  mkdir made && cd made
run: |
  ls -d made
  echo "$SKYPILOT_NODE_RANK of $SKYPILOT_NUM_NODES $SKYPILOT_CLUSTER_INFO"
"""
DSTACK = """\
type: task
name: train
python: 3.12
nodes: 2
env: [HF_TOKEN, "URL=http://x/?a=b", "KEY=${{ secrets.KEY }}"]
commands:
  - echo $DSTACK_GPUS_NUM
  - "false"
  - echo unreachable
resources: {gpu: "nvidia:A100,H100:40GB..:2..4", cpu: 8.., memory: 32..64GB, shm_size: 8GB}
spot_policy: auto
max_duration: 72h
stop_duration: off
regions: [eu-west-1]
"""


def imported(text):
    result = convert(text, "task.yaml")
    specs = [validate(WorkloadSpec, tree) for tree in read_trees(result.text, "ours.yaml")]
    return *specs, result.notes


def named(notes):
    return {note.split(": ")[1] for note in notes if "not carried over" in note}


def run(spec, folder, **env):
    command = ["/bin/bash", "-c", strict(spec.run, PRELUDE, folder / "failure")]
    env = {"NNODES": "1", "PET_NPROC_PER_NODE": "1", **env}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


def test_a_skypilot_task(tmp_path):
    spec, notes = imported(SKYPILOT)
    assert (spec.name, spec.nodes, spec.market, spec.retries) == ("tune-llama", 2, "spot", 3)
    assert list(map(str, spec.gpus)) == ["A100-80GB:8", "H100:4"]
    assert (spec.cpus, spec.memory, spec.disk) == (32, 256 * 2**30, 512 * 2**30)
    assert (spec.image, spec.env) == ("pytorch/pytorch:2.6", {"RATE": "1e-4", "COUNTRY": "NO"})
    assert set(spec.secrets) == {"HF_TOKEN", "WANDB_KEY"}
    assert "hunter2" not in convert(SKYPILOT, "task.yaml").text
    lost = {"infra", "disk_tier", "job_recovery.strategy"}
    assert named(notes) == {f"resources.{key}" for key in lost}
    assert any(note.startswith("task.yaml:5: resources.infra") and "tier" in note for note in notes)
    assert any("$SKYPILOT_CLUSTER_INFO is not set" in note for note in notes)
    assert run(spec, tmp_path, NODE_RANK="1", NNODES="2") == "made\n1 of 2 \n"


def test_a_dstack_task(tmp_path):
    spec, notes = imported(DSTACK)
    assert list(map(str, spec.gpus)) == ["A100:2", "H100:2"]
    assert (spec.gpu_memory, spec.cpus, spec.memory) == (40 * 2**30, 8, 32 * 2**30)
    assert (spec.market, spec.timeout) == ("auto", 72 * 3600)
    assert (spec.env, spec.secrets) == ({"URL": "http://x/?a=b"}, ("KEY", "HF_TOKEN"))
    assert named(notes) == {"resources.shm_size", "regions"}
    assert run(spec, tmp_path, NNODES="2", PET_NPROC_PER_NODE="4") == "8\n"


@pytest.mark.parametrize(
    ("gpu", "gpus", "gib"),
    [
        ("24GB", ["1"], 24),
        ("2", ["2"], 0),
        ("0", [], 0),
        ("0..", [], 0),
        ("H100:0..", ["H100:1"], 0),
        ("{name: [L4, A10G], count: 1..2, memory: 24}", ["L4:1", "A10G:1"], 24),
    ],
)
def test_dstacks_ways_to_ask_for_gpus(gpu, gpus, gib):
    spec, _ = imported(f"type: task\ncommands: [x]\nresources:\n  gpu: {gpu}")
    assert (list(map(str, spec.gpus)), spec.gpu_memory) == (gpus, gib * 2**30)


@pytest.mark.parametrize(
    "text",
    [
        "run: serve --port 8000 --max-len 8000\nresources: {ports: 8000}\nservice:\n"
        "  readiness_probe: {path: /ok}\n  replica_policy: {min_replicas: 0, max_replicas: 4}",
        "type: service\ncommands: [serve --port 8000 --max-len 8000]\nport: 8000\n"
        "replicas: 0..4\nprobes: [{type: http, url: /ok}]",
    ],
)
def test_a_service_listens_on_our_port_and_stays_private(text):
    spec, notes = imported(text)
    assert (spec.kind, spec.health, spec.public) == ("service", "/ok", False)
    assert (spec.replicas.min, spec.replicas.max, named(notes)) == (0, 4, set())
    assert spec.run.splitlines()[-1] == "serve --port $PORT --max-len 8000"


def test_a_service_that_names_its_port_in_several_places():
    spec, notes = imported(
        "envs: {PORT: 81, CUDA_VISIBLE_DEVICES: 0, TAG: v2}\n"
        "resources: {ports: [90, 81], image_id: 'docker:llm:${TAG}'}\n"
        "service: {ports: 81, readiness_probe: {path: /v1/chat, post_data: {a: b}}}\n"
        "run: serve --port 81 --stats-port 90 & curl localhost:81/v1"
    )
    assert spec.run.endswith("\nserve --port $PORT --stats-port 90 & curl localhost:$PORT/v1")
    assert (spec.env, spec.image) == ({"TAG": "v2"}, "llm:v2")
    # A GET of a path that wants a POST would never be healthy.
    assert spec.health is None and named(notes) == {"envs", "service.readiness_probe"}


@pytest.mark.parametrize("start", ["run: x\nenvs", "type: task\ncommands: [x]\nenv"])
def test_a_pasted_credential_is_not_copied(start):
    spec, notes = imported(start + ": {HF_TOKEN: hunter2, DB_PASSWORD: hunter2, EOS_TOKEN: end}")
    assert (spec.env, spec.secrets) == ({"EOS_TOKEN": "end"}, ("HF_TOKEN", "DB_PASSWORD"))
    assert "hunter2" not in str(notes)


def test_dstacks_secrets_reach_the_command_wherever_they_were_written(tmp_path):
    spec, notes = imported(
        "type: task\nenv:\n- URL=db://$me:${{ secrets.pw }}@host\n- HF=${{secrets.hf}}\n"
        "commands:\n- echo $URL $HF ${{ secrets.key }}s ${{ run.args }}"
    )
    assert set(spec.secrets) == {"pw", "hf", "key"} and named(notes) == {"commands"}
    assert run(spec, tmp_path, pw="1", hf="2", key="3") == "db://$me:1@host 2 3s\n"


@pytest.mark.parametrize(
    ("setup", "printed"),
    [("# nothing yet", "ran\n"), ("false; true", "ran\n"), ("set -e; false; true", "")],
)
def test_only_a_failed_setup_stops_the_command(tmp_path, setup, printed):
    spec, _ = imported(f"setup: '{setup}'\nrun: echo ran")
    assert run(spec, tmp_path) == printed


def test_the_list_of_addresses_gives_the_head_and_the_number_of_nodes(tmp_path):
    spec, _ = imported('run: for it in "head -n1" "wc -l"; do $it <<<"$SKYPILOT_NODE_IPS"; done')
    assert run(spec, tmp_path, NNODES="3", MASTER_ADDR="head").split() == ["head", "3"]


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("resources: {accelerators: V100:1}\nrun: sh go.sh", "1 1 head\n"),
        ("run: sh go.sh", "0 1 head\n"),
        ("type: task\nresources: {gpu: P100}\ncommands: [sh go.sh]", "1 1 head\n"),
    ],
)
def test_a_one_node_tasks_own_script_sees_the_tools_variables(tmp_path, text, printed):
    (tmp_path / "go.sh").write_text(
        "echo $SKYPILOT_NUM_GPUS_PER_NODE $SKYPILOT_NUM_NODES $SKYPILOT_NODE_IPS "
        "$DSTACK_GPUS_NUM $DSTACK_NODES_NUM $DSTACK_NODES_IPS"
    )
    assert run(imported(text)[0], tmp_path, MASTER_ADDR="head") == printed


@pytest.mark.parametrize(
    "text", ["run: 'false; echo ran'", "type: task\ncommands: [false | cat, echo ran, 'false', ls]"]
)
def test_an_imported_command_keeps_its_tools_rules_for_failure(tmp_path, text):
    assert run(imported(text)[0], tmp_path) == "ran\n"


@pytest.mark.parametrize(("second", "market"), [("true", "spot"), ("false", "auto")])
def test_the_market_is_what_the_alternatives_allow(second, market):
    spec, _ = imported(f"run: x\nresources: {{any_of: [use_spot: true, use_spot: {second}]}}")
    assert spec.market == market


def test_stages_of_one_name_are_told_apart():
    first, second, _ = imported("name: a\nrun: x\n---\nname: a\nrun: y")
    assert (first.name, second.name, second.after) == ("a", "a-2", ("a",))


def test_a_skypilot_pipeline_keeps_its_order():
    first, second, _ = imported("name: all\n---\nname: train\nrun: a\n---\nrun: b")
    assert (first.after, second.after, second.market) == ((), ("train",), "on-demand")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- a list", "not a file of"),
        ("type: dev-environment", "task.yaml:1: type: only a `task` or a `service`"),
        ("name: idle", "no command"),
        ("run: x\nresources: {accelerators: tpu-v4-8}", "task.yaml:2: .*TPUs"),
        ("run: x\nresources: {accelerators: Trainium}", "TPUs or the like"),
        ("run: x\nresources: {accelerators: 'L4:0.5'}", "whole number of GPUs"),
        ("run: x\nresources: {accelerators: 80GB+}", "gpu_memory"),
        *(
            (f"type: task\ncommands: [x]\nresources:\n  gpu: {device}", "task.yaml:4: .*TPUs")
            for device in ("v5litepod-8", "v6e", "tpu-v2-8", "tt-galaxy-wh:32", "n300", "Gaudi2:8")
        ),
        ("type: task\ncommands: [x]\nresources: {gpu: {name: [H100, v5p-8]}}", "such as v5p-8"),
        ("type: service\nreplicas: [{count: 1, commands: [x]}]", "replicas: .*each group"),
        ("num_nodes: 2\nrun: mpirun -H $SKYPILOT_NODE_IPS", r"meet at \$MASTER_ADDR"),
        ("run: x\nenvs: {not a name: 1}", "not a variable's name"),
    ],
)
def test_what_would_become_another_job_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        convert(text, "task.yaml")


def test_the_command_overwrites_nothing_and_keys_stay_comments(tmp_path, capsys):
    source, ours = tmp_path / "sky.yaml", tmp_path / "ours.yaml"
    source.write_text('run: echo\n"x\\ntier: open": 1\n')
    assert main(["import", str(source), "-o", str(ours)]) == 0
    assert read_trees(ours.read_text(), "")[0].data.keys() == {"run", "market"}
    assert main(["import", str(source), "-o", str(source)]) == 2
    assert "already there" in capsys.readouterr().err
    assert main(["import", str(source), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["from"] == "SkyPilot"


def test_skypilots_mounts_become_inputs_at_the_paths_that_the_command_reads(tmp_path):
    (tmp_path / "fetched").mkdir()
    (tmp_path / "fetched/rows").write_text("rows\n")
    spec, notes = imported("""
        workdir: ~/project
        resources: {ports: [6006]}
        envs: {BUCKET: lab, ROWS: /data/rows}
        file_mounts:
          /data: s3://${BUCKET}/corpus
          cache/data: {source: "gs://lab/more", mode: COPY}
          /checkpoints: {name: my-checkpoints, mode: MOUNT}
          ~/.netrc: ~/.netrc
          /outputs: {source: "s3://lab/runs"}
        run: cat /data/rows $ROWS cache/data/rows; echo /database /checkpoints/last
    """)
    assert spec.inputs == {"data": "s3://lab/corpus", "data-2": "gs://lab/more"}
    assert (spec.workdir, spec.checkpoint) == ("~/project", "auto")
    assert named(notes) == {"file_mounts.~/.netrc", "file_mounts./outputs"}
    assert any("burstlane forward NAME 6006" in note for note in notes)
    paths = dict.fromkeys(["BURSTLANE_INPUT_DATA", "BURSTLANE_INPUT_DATA_2"], f"{tmp_path}/fetched")
    printed = run(spec, tmp_path, BURSTLANE_CHECKPOINT_DIR="/saved", **paths)
    assert printed == "rows\n" * 3 + "/database /saved/last\n"


def test_dstacks_python_schedule_ports_and_mounted_folders():
    spec, notes = imported("""
        type: task
        python: 3.10
        ports: ["6007:6006"]
        schedule: {cron: "15 23 * * *"}
        volumes: ["/scratch:/scratch", "my-volume:/data"]
        commands: [pip list]
    """)
    assert (spec.python, spec.requirements) == ("3.10", ("pip",))
    assert (spec.cron, spec.paths) == ("15 23 * * *", ("/scratch",))
    assert named(notes) == {"volumes[1]"}
    assert all(any(words in note for note in notes) for words in ("forward NAME 6006", "in UTC"))
