"""Finished items survive kills and crashes, each with one result."""

import json

import numpy as np
import pytest

from burstlane.checkpoint import FinishedItems, Interrupted, items
from burstlane.model.errors import InputError
from tests.support.checkpoints import finish, save, start_job, steps


def test_a_killed_shard_resumes_in_its_middle_with_one_result_each(tmp_path):
    location, progress = tmp_path / "items", tmp_path / "progress"
    env = {"BURSTLANE_CHECKPOINT_URL": str(location), "BURSTLANE_PROGRESS_FILE": str(progress)}
    codes, counts = [], []
    for number, stop in enumerate(["SIGTERM 30", "SIGKILL 60", "none 0"], 1):
        env["BURSTLANE_ATTEMPT"] = str(number)
        codes += finish(start_job("batch", tmp_path / f"done{number}", *stop.split(), env=env))
        counts.append(steps(location)[0])
    done = [(tmp_path / f"done{number}").read_text().split() for number in (1, 2, 3)]
    assert codes == [143, -9, 0]
    assert counts[0] == len(done[0]) == 31
    assert done[1][0] == "31"
    assert done[2] == [str(item) for item in range(counts[1], 100)]
    with FinishedItems(location) as finished:
        assert finished.results() == {item: {"square": item**2} for item in range(100)}
    last = json.loads(progress.read_text().splitlines()[-1])
    assert (last["step"], last["total_steps"]) == (100, 100)


@pytest.mark.parametrize("failure", [ZeroDivisionError(), Interrupted(None)])
def test_what_was_finished_before_a_crash_stays_finished(tmp_path, failure):
    with pytest.raises(type(failure)), FinishedItems(tmp_path, interval="none") as finished:
        finished.add("a\nb", np.arange(2))
        finished.add(np.int64(1))
        finished.add("a\nb", "again")
        raise failure
    rows = [{"id": key} for key in ("a\nb", 1, "1")]
    with FinishedItems(tmp_path) as finished:
        assert finished.results() == {"a\nb": [0, 1], 1: None}
        assert list(finished.pending(rows, key=lambda row: row["id"])) == [{"id": "1"}]
    assert steps(tmp_path) == [2]


def test_bad_items_are_refused_and_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(items, "MAX_BYTES", 100)
    with FinishedItems(tmp_path) as finished:
        finished.add(1)
        for key, result, why in [({}, 1, "key"), (2, object(), "not JSON"), (2, "x" * 99, "over")]:
            with pytest.raises(InputError, match=why):
                finished.add(key, result)
        assert finished.results() == {1: None}
    with pytest.raises(InputError, match="`with` block"):
        finished.add(3)


def test_a_location_with_training_checkpoints_is_refused(tmp_path):
    save(tmp_path, 1, {"model": 1})
    with pytest.raises(InputError, match="other checkpoints"), FinishedItems(tmp_path):
        pass
