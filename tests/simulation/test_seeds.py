"""The seven promises hold through a fixed set of seeds. `python -m tests.simulation` runs more."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.simulation.faults import CHANCES
from tests.support.parts import REPOSITORY

pytestmark = pytest.mark.simulation


def test_the_promises_hold_under_every_fault(bench):
    seen = Counter()
    for seed in range(80):
        world = bench.run(seed)
        seen += world.faults.struck + world.tally()
    kinds = [f"attempts of a {kind}" for kind in ("job", "service", "worker")]
    assert [kind for kind in (*CHANCES, *kinds, "machines", "pauses") if not seen[kind]] == []


@pytest.mark.parametrize("seed", [587, 1619])
def test_a_job_is_not_moved_off_a_node_that_has_ended(bench, seed):
    assert bench.run(seed).promises.checks


def test_a_seed_replays_alike_in_another_process():
    def story(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--show", "0", "2"]
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(command, cwd=REPOSITORY, env=env, text=True)

    first = story("1")
    assert first == story("2")
    assert "crashed" in first and "launched" in first
