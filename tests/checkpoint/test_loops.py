"""Two loops with no name in one job: the second never passes off the first's work as its own."""

import os
import subprocess
import sys

import pytest

from burstlane.checkpoint import Checkpointer, FinishedItems
from burstlane.model.errors import InputError
from tests.support.checkpoints import steps

SCRIPT = """
import os, sys
from burstlane.checkpoint import Checkpointer

with Checkpointer() as checkpoints:
    found = checkpoints.restore()
    for step in range(found.step + 1 if found else 1, 4):
        checkpoints.save(step, sys.argv[1])
        checkpoints.wait()
        print(step, end=" ", flush=True)
        if os.environ.get("CRASH"):
            os._exit(1)
"""


@pytest.fixture(autouse=True)
def location(tmp_path, monkeypatch):
    monkeypatch.setenv("BURSTLANE_ATTEMPT", "1")
    monkeypatch.setenv("BURSTLANE_CHECKPOINT_URL", str(tmp_path / "store"))
    monkeypatch.setenv("BURSTLANE_PROGRESS_FILE", str(tmp_path / "progress"))
    return tmp_path / "store"


def refused():
    return pytest.raises(InputError, match="name=")


def train(rate, name=None, until=3):
    state = {"weight": 0}
    with Checkpointer(name=name) as checkpoints:
        found = checkpoints.restore(into=state)
        for step in range(found.step + 1 if found else 1, until + 1):
            state["weight"] += rate
            checkpoints.save(step, state)
    return state["weight"]


def command(fold, **env):
    arguments = [sys.executable, "-c", SCRIPT, fold]
    return subprocess.run(
        arguments, env=os.environ | env, capture_output=True, text=True, check=False
    )


def test_a_second_fold_is_refused_and_with_a_name_gives_its_own_result():
    assert train(1) == 3
    with refused():
        train(10)
    assert [train(10, "second"), train(100, "third")] == [30, 300]
    assert train(10, "second", until=4) == 40


def test_another_line_may_read_back_but_not_go_on(location):
    train(1)
    for _ in range(2):
        assert Checkpointer().restore().state == {"weight": 3}
    with Checkpointer() as checkpoints:
        checkpoints.restore()
        for call in (checkpoints.save, checkpoints.maybe_save):
            with refused():
                call(4, {})
    assert steps(location) == [3, 2, 1]


def test_loops_with_no_block_are_told_apart_too():
    first = Checkpointer()
    first.restore()
    first.save(1, "first")
    assert first.restore().state == "first"
    first.save(2, "first")
    first.close()
    with refused():
        train(1, until=4)


def test_a_second_pass_over_items_is_refused_but_results_can_be_read():
    with FinishedItems() as finished:
        for key in finished.pending("xy"):
            finished.add(key, "small")
    with FinishedItems() as finished:
        with refused():
            finished.pending("xy")
        with refused():
            finished.add("z")
        assert finished.results() == {"x": "small", "y": "small"}


@pytest.mark.parametrize("variable", ["BURSTLANE_ATTEMPT", "TORCHELASTIC_RESTART_COUNT"])
def test_a_job_that_starts_again_resumes(monkeypatch, variable):
    train(1)
    monkeypatch.setenv(variable, "2")
    assert train(10, until=4) == 13


def test_an_attempt_that_skips_the_first_fold_is_still_refused(tmp_path, location, monkeypatch):
    train(1)
    with refused():
        train(10)
    monkeypatch.setenv("BURSTLANE_ATTEMPT", "2")
    with refused():
        train(10)
    monkeypatch.setenv("BURSTLANE_CHECKPOINT_URL", str(location.rename(tmp_path / "retried")))
    assert [train(1), train(10, "second")] == [3, 30]


def test_a_crashed_command_resumes_and_the_next_fold_is_refused():
    assert command("a", CRASH="1").stdout == "1 "
    assert "name=" in command("b").stderr
    assert command("a").stdout == "2 3 "
    assert "name=" in command("a").stderr
