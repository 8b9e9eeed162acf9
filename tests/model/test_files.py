"""These tests read config and workload files as people write them."""

import json
from decimal import Decimal

import jsonschema
import pytest
import yaml

from burstlane.cli.main import main
from burstlane.model.config.config import parse_config
from burstlane.model.errors import InputError, near_miss
from burstlane.model.gpus import Gpus, parse_gpus
from burstlane.model.money import decimal_string, format_money, parse_money
from burstlane.model.units import parse_duration, parse_size, parse_speed
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.operations.intake.submissions import read_stages
from tests.support.parts import REPOSITORY

CONFIG = """\
currency: GBP
pools:
  home: {engine: local, country: UK, on_prem: true, gpus: "a100:2"}
  oslo:
    cloud: sandbox
    joins: home
    country: NO
    max_gpus: 50
    offers:
      - type: gamer
        gpus: 4090:2
        cpus: 8
        spot: £1.00
lanes:
  - {name: default, pools: [home, oslo], max_wait: 1h30m}
datasets:
  claims: {tier: uk-only, size: 2 TB, copies: {home: /data/claims}}
teams:
  vision:
    budget: £5,000
  language:
"""


def workload(text, config=None):
    return read_stages(text, "job.yaml", config)[-1].spec


def test_ordinary_spellings():
    config = parse_config(CONFIG, "c.yaml")
    assert (config.pools["home"].country, config.pools["oslo"].country) == ("GB", "NO")
    assert config.pools["home"].gpus == Gpus(2, "A100")
    assert config.pools["oslo"].offers[0].gpus == Gpus(2, "4090")
    assert config.lanes[0].max_wait == 5400
    assert config.datasets["claims"].size == 2 * 10**12
    assert (config.teams["vision"].budget, config.teams["language"].budget) == (5000, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    saved = CONFIG.replace("\n", "\r\n").encode(encoding)
    assert parse_config(saved, "c.yaml") == parse_config(CONFIG, "c.yaml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "gpus: 4090",
            "gpu: 4090",
            "c.yaml:11: pools.oslo.offers[0].gpu: unknown key. Did you mean `gpus`?",
        ),
        ("£5,000", "$5,000", "c.yaml:20: teams.vision.budget: '$5,000' is not in GBP"),
        ("£5,000", "5,00", "c.yaml:20: teams.vision.budget: '5,00' is not an amount"),
        ("country: NO", "country: XX", "c.yaml:7: pools.oslo.country: 'XX' is not a known country"),
        ("    max_gpus: 50\n", "", "c.yaml:4: pools.oslo.max_gpus: a burst pool needs this"),
        (
            "joins: home",
            "joins: home\n    joins: home",
            "c.yaml:7: joins: duplicate key, first on line 6",
        ),
        (
            "joins: home",
            "on_prem: true",
            "c.yaml:6: pools.oslo.on_prem: this key is only for an owned",
        ),
        (
            "[home, oslo]",
            "[home, olso]",
            "c.yaml:15: lanes[0].pools: there is no pool 'olso'. Did you mean `oslo`?",
        ),
        (
            "uk-only",
            "uk_only",
            "c.yaml:17: datasets.claims.tier: there is no tier 'uk_only'. Did you mean `uk-only`?",
        ),
        ("2 TB", "2000", "c.yaml:17: datasets.claims.size: '2000' is not a size"),
        ("1h30m", "soon", "c.yaml:15: lanes[0].max_wait: 'soon' is not a duration"),
        (
            "cloud: sandbox",
            "cloud: aws",
            "pools.oslo.offers: this key is only for `cloud: sandbox`",
        ),
        ("  language:", "\tlanguage:", "c.yaml:21: this is not valid YAML"),
    ],
)
def test_an_error_names_the_file_line_and_key(old, new, message):
    with pytest.raises(InputError) as error:
        parse_config(CONFIG.replace(old, new), "c.yaml")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("- run: a", "job.yaml:1: this has to be a mapping"),
        ("```yaml\nrun: a\n```", "Remove the ``` lines"),
        ("run:\u00a0a\nname: b", "Line 1 has a no-break space"),
        ("name: a", "job.yaml:1: run: this key is required"),
        (
            "run: a\nmarket: sopt",
            "job.yaml:2: market: 'sopt' is not a choice here. Did you mean `spot`",
        ),
        (
            "run: a\nsidecars: [{run: b, cpu: 1}]",
            "sidecars[0].cpu: unknown key. Did you mean `cpus`",
        ),
        ("run: a\nname: ../x", "job.yaml:2: name: '../x' is not a valid name"),
        ("run: a\ngpus: -1", "not a whole number of GPUs"),
        ("run: a\ngpus: 0.5", "not a whole number of GPUs"),
        ("run: a\ncpus: nan", "job.yaml:2: cpus"),
        ("run: a\nshards: 10001", "job.yaml:2: shards"),
        ("run: a\nshards: 5000\nsweep: {x: [1, 2, 3]}", "15,000 tasks"),
        ("run: a\nsweep: {CUDA_VISIBLE_DEVICES: [1]}", "burstlane sets this variable"),
        ("run: a\ncheckpoint_dir: ../up", "job.yaml:2: checkpoint_dir"),
        (
            "run: a\ndatasets: [claim]\nteam: vision",
            "there is no dataset 'claim'. Did you mean `claims`",
        ),
        ("run: a", "say which team pays: vision, language"),
        ("run: !!python/object/apply:os.system [x]", "is not supported"),
        (
            "run: a\nteam: vision\nname: a\nafter: a",
            "job.yaml:4: after: this makes a cycle: a -> a",
        ),
        (
            "{run: a, team: vision, name: a, after: b}\n---\n"
            "{run: b, team: vision, name: b, after: a}",
            "a cycle",
        ),
    ],
)
def test_workload_errors(text, message):
    with pytest.raises(InputError) as error:
        workload(text, parse_config(CONFIG, "c.yaml"))
    assert message in str(error.value)


def test_a_list_of_choices_is_whole_or_says_that_it_is_not():
    assert all(key in near_miss("zzz", WorkloadSpec.model_fields) for key in ("after", "type"))
    assert near_miss("zzz", map(str, range(100))).endswith(", and 20 more.")


@pytest.mark.parametrize(
    ("amount", "shown"),
    [("0.00", "$0.00"), ("0.000042", "$0.000042"), ("0.0003", "$0.0003"), ("0.05234", "$0.0523")],
)
def test_a_small_cost_is_not_shown_as_none(amount, shown):
    assert format_money(amount, "USD") == shown


def test_values_reach_the_job_as_written():
    spec = workload("run: true\nenv: {A: 010, B: no, C: ''}\nsweep: {lr: [1e-4, 0.10], n: [a, b]}")
    assert (spec.run, spec.env) == ("true", {"A": "010", "B": "no", "C": ""})
    assert [list(spec.trial(index).values()) for index in range(4)] == [
        [rate, name] for rate in ("1e-4", "0.10") for name in "ab"
    ]
    assert WorkloadSpec.model_validate_json(spec.model_dump_json()) == spec


def test_thousands_need_no_quotes_inside_braces():
    config = parse_config("teams: {a: {budget: $1,250,000.50, gpu_quota: 4}}", "c.yaml")
    assert (config.teams["a"].budget, config.teams["a"].gpu_quota) == (Decimal("1250000.50"), 4)


def test_anchors_and_merges_work():
    text = "run: a\nenv: &env {A: 1}\nsidecars: [{run: b, env: {<<: *env, B: 2}}]"
    assert workload(text).sidecars[0].env == {"A": "1", "B": "2"}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 1_000_001, "over the limit of 1 MB"),
        (BOMB, "aliases expanded"),
        (f"a: &a {'x' * 600_000}\nb: *a", "aliases expanded"),
        ("a: &a [*a]", "names no finished anchor"),
        ("[" * 30 + "]" * 30, "nested more than"),
    ],
    ids=["large", "bomb", "long-alias", "recursive", "deep"],
)
def test_oversized_files_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        workload(text)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_duration, "90s", 90),
        (parse_duration, "1 hour 30 min", 5400),
        (parse_duration, "1-00:00:30", 86430),
        (parse_size, "64GiB", 64 * 2**30),
        (parse_size, "1.5 tb", 1.5e12),
        (parse_speed, "10Gbit/s", 1.25e9),
        (parse_speed, "500MB/s", 5e8),
        (parse_gpus, "RTX 4090", Gpus(1, "4090")),
        (parse_gpus, "4090", Gpus(1, "4090")),
        (parse_gpus, "8", Gpus(8)),
        (parse_gpus, "a100-80gb:2", Gpus(2, "A100", 80)),
        (lambda text: parse_money(text, "EUR"), "1,250.50 €", Decimal("1250.50")),
        (lambda text: parse_money(text, "USD"), "usd 5k", 5000),
        (decimal_string, 3_000_000, "3.00"),
        (decimal_string, -4167, "-0.004167"),
    ],
)
def test_values(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        (
            "config",
            CONFIG.replace("NO", "'NO'").replace("  language:\n", ""),
            "pools: {a: {gpu: 1}}",
        ),
        (
            "workload",
            "{run: a, gpus: [A100, 2], datasets: x, sweep: {lr: [0.1]}}",
            "{run: a, gpu: 1}",
        ),
    ],
)
def test_the_published_schemas_are_current_and_tell_good_from_bad(name, good, bad, capsys):
    schema = json.loads((REPOSITORY / "schemas" / f"{name}.schema.json").read_text())
    assert main(["schema", name]) == 0
    assert json.loads(capsys.readouterr().out) == schema, "run `make schemas`"
    jsonschema.validate(yaml.safe_load(good), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(bad), schema)
