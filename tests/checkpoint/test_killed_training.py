"""A training that is killed at random moments ends as an undisturbed one does."""

import json
import shutil
import signal

import pytest

from tests.support.checkpoints import finish, require, start_job, unused_files


@pytest.mark.torch
@pytest.mark.computing
@pytest.mark.parametrize("kind", ["distilgpt2", "two-ranks"])
def test_training_killed_at_20_seeded_moments_ends_bit_identical(tmp_path, request, kind):
    require("torch", "transformers")
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    with (tmp_path / "events").open("w") as output:
        job = start_job("killed_training", kind, tmp_path, stdout=output)
    assert finish(job, timeout=580) == [0]
    lines = (tmp_path / "events").read_text().splitlines()
    events = [json.loads(line) for line in lines if line.startswith("{")]

    kills = [event for event in events if "phase" in event]
    assert sum(-signal.SIGKILL in kill["codes"] for kill in kills) == 20
    assert sum(kill["phase"] == "saving" for kill in kills) >= 5
    resumed = [event["resumed"] for event in events if "resumed" in event]
    assert resumed == sorted(resumed)
    assert len(set(resumed)) >= 5

    def digests(run):
        return {
            event["rank"]: event["digest"]
            for event in events
            if "digest" in event and event["run"] == run
        }

    assert len(digests("killed")) == (1 if kind == "distilgpt2" else 2)
    assert digests("killed") == digests("undisturbed")
    assert not unused_files(tmp_path / "killed")
