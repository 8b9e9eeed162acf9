"""The production deadline policy is scored under the reference evaluator's rules."""

import itertools
import json
import random
import runpy

import pytest

from benchmarks.spot_policy import factory
from tests.support.parts import shared

POLICY = ("--policy", "benchmarks.spot_policy:factory")


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(shared("tools/spot_reference.py")))


@pytest.fixture
def scores(reference, capsys):
    def run(*flags):
        assert reference["main"]([*flags, "--json", *POLICY]) == 0, "a deadline was missed"
        return [row["policy"] for row in json.loads(capsys.readouterr().out).values()]

    return run


def erratic_zone(reference, rng, name, ticks):
    """Spells may have any length, and prices lie on both sides of on-demand."""
    up, longest = [], rng.choice((1, 2, 4, 50))
    for state in itertools.islice(itertools.cycle((True, False)), rng.randint(0, 1), ticks + 1):
        up += [state] * rng.randint(1, longest)
    prices = [rng.choice((0.9, 1.0, 1.1, 3.5)) for _ in range(ticks // 20 + 1)]
    spot = [prices[tick // 20] for tick in range(ticks)]
    return reference["Zone"](name, rng.choice("xy"), up, spot, rng.choice((3.0, 3.3)))


def test_no_market_makes_it_miss_a_deadline(reference):
    rng = random.Random(0)
    for _ in range(400):
        tick, changeover = rng.choice((60, 195, 600, 1800)), rng.choice((0, 72, 720, 2880))
        work = rng.randint(1, 60 * tick)
        deadline = work + changeover + rng.choice((0, 1, tick, changeover, rng.randint(0, work)))
        names = "abc"[: rng.randint(1, 3)]
        zones = tuple(erratic_zone(reference, rng, name, deadline // tick + 1) for name in names)
        case = reference["Case"](zones, tick, 0, work, deadline, changeover, 0, 1.0)
        run = reference["run_single" if len(zones) == 1 and rng.random() < 0.5 else "run_multi"]
        assert not run(case, factory).missed


def test_close_to_the_optimum_on_skynomads_windows(scores):
    h100, v100 = scores("skynomad")
    assert h100["times_optimum"] <= 1.04
    assert v100["times_optimum"] <= 1.06


@pytest.mark.computing
def test_the_targets_in_one_zone(scores):
    closed = [row["gap_closed_percent"] for row in scores("single")]
    assert min(closed) >= 30
    assert sum(closed) / len(closed) >= 42


@pytest.mark.computing
def test_the_target_on_gepas_split(scores):
    assert scores("gepa", "--whole-ticks")[0]["usd"] <= 86.40


@pytest.mark.computing
def test_the_targets_in_several_zones(scores):
    closed = [row["gap_closed_percent"] for row in scores("multi")]
    assert sum(closed) / len(closed) >= 55
    tight = scores("multi", "--deadline-hours", "49", "--starts", "10")
    assert sum(row["gap_closed_percent"] for row in tight) >= 0
