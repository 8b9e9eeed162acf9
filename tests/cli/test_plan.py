"""These tests cover `burstlane plan`."""

import json
import signal
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal

import psutil
import pytest

from burstlane.cli.commands.plan import plan_progress
from burstlane.cli.main import main
from burstlane.planner import example
from tests.support.live import until
from tests.support.parts import shared
from tests.support.plans import START, peaky

CONFIG = """
currency: GBP
pools:
  home: {engine: local, country: GB, gpus: "A100:8", nodes: 2, gpu_hour_cost: 0.90}
  london:
    cloud: sandbox
    country: GB
    max_gpus: 16
    boot_time: 0s
    idle_timeout: 0s
    offers: [{type: big, gpus: "A100:8", cpus: 64, on_demand: 24.00}]
"""


@pytest.fixture(autouse=True)
def history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{START + at * 3600},{hours * 3600},{gpus},vision" for at, hours, gpus, _ in peaky()]
    (tmp_path / "jobs.csv").write_text("\n".join(["submit_time,duration_s,gpus,team", *rows]))


def plan(capsys, *words):
    assert main(["plan", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_json(capsys):
    result = plan(capsys, "jobs.csv", "--fleet", "24")
    figures = {"gpu_jobs": 46, "gpu_hours": 4320, "peak_gpus": 32, "mean_gpus": 12, "floor_70": 8}
    assert figures.items() <= result["history"].items()
    assert (result["verdict"], result["recommended"]) == ("burst", "floor-on-demand")
    options = {option["name"]: option for option in result["options"]}
    assert list(options) == ["today", "own-peak", "all-on-demand", "floor-on-demand", "floor-spot"]
    assert Decimal(options["own-peak"]["cost_per_month"]) == Decimal("30033.95")
    assert all(assumption["source"] and assumption["flag"] for assumption in result["assumptions"])
    assert [len(group["checks"]) for group in result["groups"]] == [5]


def test_the_terminal_shows_what_was_read_and_ends_with_the_answer(capsys):
    assert main(["plan", "jobs.csv", "--report", "plan.html", "--write-config"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("Read jobs.csv")
    assert out.index("> Floor + on-demand") < out.index("Burst. Own or reserve 8 GPUs")
    assert err.splitlines() == ["Wrote plan.html", "Wrote burstlane.yaml"]
    assert main(["plan", "jobs.csv", "--report", "plan.html"]) == 0


def test_a_slow_plan_shows_its_steps_and_a_first_answer_apart_from_the_json(capsys, monkeypatch):
    monkeypatch.setattr(plan_progress, "_MANY_JOBS", 0)
    assert main(["plan", "jobs.csv", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["verdict"] == "burst"
    assert [line.partition(":")[0] for line in err.splitlines()] == [
        "Step 1 of 4",
        "First answer",
        *(f"Step {number} of 4" for number in (2, 3, 4)),
    ]


def test_a_config_is_replayed_at_its_own_prices(capsys, tmp_path):
    (tmp_path / "try.yaml").write_text(CONFIG)
    result = plan(capsys, "jobs.csv", "-c", "try.yaml")
    tried = result["options"][-1]
    assert (result["currency"], tried["name"], tried["owned_gpus"]) == ("GBP", "config", 16)
    assert float(tried["cost_per_month"]) == pytest.approx(730 * (16 * 0.9 + 16 / 6 * 3))


def test_the_example_needs_no_file(capsys, monkeypatch):
    fewer = [habit._replace(jobs=habit.jobs // 10) for habit in example._HABITS]
    monkeypatch.setattr(example, "_HABITS", fewer)
    result = plan(capsys, "--example")
    assert result["verdict"] == "burst"
    homebound = {group["name"] for group in result["groups"] if group["verdict"] == "do-not-burst"}
    assert homebound == {"serving", "clinical"}


def test_a_summary_imports_neither_the_policy_nor_pydantic():
    code = (
        "import sys; from burstlane.cli.main import main; "
        "main(['plan', 'jobs.csv', '--summary', '--json']); "
        "sys.exit(', '.join({'pydantic', 'rich', 'burstlane.policy'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["history"]["gpu_jobs"] == 46


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "--example"),
        ("jobs.csv --example", "Name the files"),
        ("jobs.csv --summary --report plan.html", "writes no file"),
        ("jobs.csv --report jobs.csv", "would overwrite"),
        ("jobs.csv --report burstlane.yaml", "would overwrite"),
        ("jobs.csv --report index.html", "would overwrite"),
        ("jobs.csv --write-config", "would overwrite burstlane.yaml"),
        ("jobs.csv --report same --write-config same", "would overwrite"),
        ("jobs.csv --report nowhere/plan.html", "folder that exists"),
        ("jobs.csv --assume absent.yaml", "Can't read absent.yaml"),
        ("jobs.csv --boot-time soon", "--boot-time: 'soon' is not a duration"),
        ("jobs.csv --delay-cost 0", "--delay-cost: '0' is too low"),
    ],
)
def test_bad_input_changes_nothing(words, message, capsys, tmp_path):
    (tmp_path / "burstlane.yaml").write_text(CONFIG)
    (tmp_path / "index.html").write_text("<p>Somebody's own page")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["plan", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_history_with_no_demand_is_answered_but_one_that_needs_a_flag_is_refused(capsys):
    result = plan(capsys, str(shared("data/exports/prometheus-slurm-gpus-idle.json")))
    assert (result["verdict"], result["options"]) == ("do-not-burst", [])
    assert main(["plan", str(shared("data/exports/hpc2n-first-1000.swf"))]) == 2
    assert "--processors-per-gpu" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_replay_outlives_the_command(sent, code):
    script = """
import signal, sys
from burstlane.cli.main import main
from burstlane.planner.replay import parallel
parallel._cores = lambda: 2
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
sys.exit(main())
"""
    words = [sys.executable, "-c", script, "plan", shared("data/jobs/philly.csv")]
    command = psutil.Popen(words, stdout=subprocess.DEVNULL)
    until(lambda: sum(child.cpu_times().user > 2 for child in command.children()) == 2, timeout=300)
    children = command.children()
    command.send_signal(sent)
    assert command.wait(60) == code
    until(lambda: not any(map(_runs, children)))


def _runs(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
