"""Whatever a person writes is read, or refused with an error of ours."""

import json
import re
from contextlib import suppress
from functools import cache

import pytest
from hypothesis import example
from hypothesis import strategies as st

from burstlane.clouds.catalog.price_files import read_all_prices
from burstlane.clouds.sandbox.trace import read_trace
from burstlane.formats.importers.convert import convert
from burstlane.model import money, units
from burstlane.model.config.config import Config, parse_config
from burstlane.model.errors import InputError
from burstlane.model.gpus import parse_gpus
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.model.yaml.tree import read_trees
from burstlane.operations.intake.submissions import read_stages
from tests.support.fuzzing import damaged_data, damaged_text, fuzz, values, words
from tests.support.parts import REPOSITORY

QUANTITIES = ("1h30m", "1-02:03:04", "1,000.5 GiB", "10 Gbit/s", "£5,000.10", "1e3k USD", "A100:2")
SBATCH = """#!/bin/bash
#SBATCH -J train -N 2-4 -n8 --gpus-per-task=1 -c 3 --mem-per-cpu=1G --time=1-12 --nice=5
#SBATCH --array=0-8:4,11%2 -C 'a100|h100' --export=ALL,A=1 --container-image=nvcr.io#x/y:25
#SBATCH --gres=gpu:a100:4 --tmp=1T --comment="burstlane datasets=a,b checkpoint_dir=out"
srun python train.py $SLURM_ARRAY_TASK_ID
"""
SKYPILOT = """name: tune
num_nodes: 2
resources: {accelerators: {A100-80GB: 8}, cpus: 32+, memory: 256+, disk_size: 512, ports: [81],
  use_spot: true, image_id: "docker:llm:${TAG}", job_recovery: {max_restarts_on_errors: 3}}
envs: {TAG: v2, HF_TOKEN: null}
secrets: {KEY: x}
setup: mkdir made
run: serve --port 81 $SKYPILOT_NODE_RANK
---
resources: {any_of: [{accelerators: "L4:1"}, {accelerators: [T4, H100]}], ports: 81}
service: {readiness_probe: {path: /ok, initial_delay_seconds: 9},
  replica_policy: {min_replicas: 0, max_replicas: 4, target_qps_per_replica: 2}}
run: serve --port 81
"""
DSTACK = """type: task
nodes: 2
env: [HF_TOKEN, "KEY=${{ secrets.KEY }}"]
commands: [echo $DSTACK_GPUS_NUM]
resources: {gpu: "nvidia:A100,H100:40GB..:2..4", cpu: 8.., memory: 32..64GB, disk: 1TB}
spot_policy: auto
max_duration: 72h
stop_duration: 30
"""
DSTACK_SERVICE = """type: service
port: 81
replicas: 0..4
probes: [{type: http, url: /ok}]
commands: [serve --port 81]
resources: {gpu: {name: [L4, A10G], count: 1..2, memory: 24}}
"""
PRICES = """cloud,instance_type,gpu_model,gpu_count,gpu_memory_gb,vcpus,memory_gib,region,spot_usd_h
aws,g4dn.12xlarge,T4,4,16,48,192,af-south-1,1.0148
own,big,"H100",8,80,96,1024,london,"$1,024.50"
"""
TRACE = {
    "availability.csv": "zone,start_s,end_s,available\na,0,60,1\na,60,90,0\n",
    "prices.csv": "zone,start_s,end_s,spot_usd_per_hour\na,0,90,1.5\n",
    "meta.json": '{"min_instances": 1, "zones": {"a": {"on_demand_usd_per_hour": 3}}}',
}


@cache
def manuals_examples(*, workloads):
    pages = "".join(page.read_text() for page in sorted(REPOSITORY.glob("docs/**/*.md")))
    opening = r"(?m)^run:" if workloads else rf"({'|'.join(Config.model_fields)}):"
    find = re.search if workloads else re.match
    return [
        example for example in re.findall(r"(?s)```yaml\n(.*?)```", pages) if find(opening, example)
    ]


def nearly(samples):
    """Return samples that are damaged as text, or as data, which keeps them YAML."""
    trees = [tree.data for text in samples for tree in read_trees(text, "sample")]
    return damaged_text(*samples) | damaged_data(*trees).map(json.dumps)


def with_any_key(name):
    """Draw a way down through the format's schema, so that keys in no example are tried too."""
    schema = json.loads((REPOSITORY / f"schemas/{name}.schema.json").read_text())

    @st.composite
    def below(draw, part):
        if "anyOf" in part:
            return draw(below(part["anyOf"][0]))
        if "$ref" in part:
            return draw(below(schema["$defs"][part["$ref"].rpartition("/")[2]]))
        if keys := part.get("properties"):
            chosen = [*part.get("required", ()), draw(st.sampled_from(sorted(keys)))]
            return {key: draw(below(keys[key])) for key in chosen}
        if isinstance(entry := part.get("additionalProperties"), dict):
            return {"a": draw(below(entry))}
        if "items" in part:
            return [draw(below(part["items"]))]
        return draw(st.sampled_from(part.get("enum") or part.get("examples") or [1]) | words)

    return below(schema).map(json.dumps)


@fuzz(
    damaged_text(*QUANTITIES) | words | values.filter(lambda value: isinstance(value, int | float))
)
def test_units_and_money(value):
    with suppress(InputError):
        assert 0 <= units.parse_duration(value) <= units.MAX_DURATION_S
    with suppress(InputError):
        assert 0 <= units.parse_size(value) <= units.MAX_SIZE
    with suppress(InputError):
        assert 0 < units.parse_speed(value) <= units.MAX_SIZE
    with suppress(InputError):
        assert 0 <= money.to_micros(money.parse_money(value, None)) <= 10**18
    with suppress(InputError):
        assert 0 <= parse_gpus(value).number <= 1024


@fuzz(st.deferred(lambda: nearly(manuals_examples(workloads=False)) | with_any_key("config")))
def test_configs(text):
    try:
        list(parse_config(text, "ours.yaml").warnings())
    except InputError as error:
        assert str(error).startswith("ours.yaml")


@fuzz(st.deferred(lambda: nearly(manuals_examples(workloads=True)) | with_any_key("workload")))
@example("{run: a, gpus: [80GB, A100-0GB]}")
def test_a_workload_that_is_accepted_can_be_stored_and_read_back(text):
    with suppress(InputError):
        for stage in read_stages(text, "ours.yaml", None):
            assert WorkloadSpec.model_validate_json(stage.spec.model_dump_json()) == stage.spec


@fuzz(damaged_text(SBATCH))
def test_batch_scripts(text):
    with suppress(InputError):
        assert read_stages(text, "train.sbatch", None)[0].spec.task_count >= 1


@fuzz(st.deferred(lambda: nearly([SKYPILOT, DSTACK, DSTACK_SERVICE])))
def test_what_is_imported_is_a_valid_workload(text):
    try:
        ours = convert(text, "theirs.yaml").text
    except InputError:
        return
    assert read_stages(ours, "ours.yaml", None)


@fuzz(damaged_text(PRICES))
def test_price_lists(tmp_path, text):
    (tmp_path / "prices.csv").write_text(text)
    with suppress(InputError):
        assert all(
            row.spot is None or row.spot > 0 for row in read_all_prices(tmp_path / "prices.csv")
        )


@pytest.mark.parametrize("name", TRACE)
@fuzz(st.data(), examples=5)
def test_spot_traces(tmp_path, name, data):
    for each, text in (TRACE | {name: data.draw(damaged_text(TRACE[name]))}).items():
        (tmp_path / each).write_text(text)
    try:
        read_trace(tmp_path)
    except InputError as error:
        assert str(tmp_path) in str(error)


def test_the_samples_are_good_to_begin_with(tmp_path):
    for name, text in (TRACE | {"list.csv": PRICES}).items():
        (tmp_path / name).write_text(text)
    assert read_trace(tmp_path) and len(read_all_prices(tmp_path / "list.csv")) == 2
    assert read_stages(SBATCH, "train.sbatch", None)
    assert all(convert(sample, "theirs.yaml") for sample in (SKYPILOT, DSTACK, DSTACK_SERVICE))
