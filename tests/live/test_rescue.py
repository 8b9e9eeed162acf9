"""These tests cover a lost database and the emergency stop, with real processes."""

import json

import pytest

from burstlane.cli.embedded import is_up
from burstlane.model.app_folder import AppFolder
from tests.support.live import until
from tests.support.policy import burst, home

pytestmark = pytest.mark.slow

RESUMES = """
if [ "$BURSTLANE_SHARD" = 0 ]; then echo "shard 0 ran"; exit 0; fi
if [ -e "$BURSTLANE_CHECKPOINT_DIR/step" ]; then cat "$BURSTLANE_CHECKPOINT_DIR/step"; exit 0; fi
echo "step 17" > "$BURSTLANE_CHECKPOINT_DIR/step"; sleep 600
"""


def running(live):
    return [machine["id"] for machine in live.bill()["vms"] if machine["running"]]


def kill(live):
    live.kill_server()
    until(lambda: not is_up(AppFolder(str(live.home))))


def test_with_the_database_lost_a_job_goes_on_from_its_checkpoint(live):
    live.up(pools={"home": home(gpus=0), "london": burst()})
    job = live.submit("tune", RESUMES, gpus=1, shards=2, checkpoint="1s")
    until(lambda: "succeeded" in [attempt["state"] for attempt in live.attempts(job)])
    until(lambda: len(list(live.home.glob(f"store/checkpoints/{job}.1/**/log/*.json"))) > 1)
    kill(live)
    for file in live.home.glob(f"{AppFolder(str(live.home)).database.name}*"):
        file.unlink()
    live.up()
    old = running(live)

    found = live.json("recover", "--dry-run")
    assert [(node["id"], node["job"], node["state"]) for node in found["nodes"]] == [
        (name, "tune", "running") for name in old
    ]
    assert [(entry["id"], entry["state"]) for entry in found["jobs"]] == [(job, "recoverable")]
    assert f"{job}.1" in found["jobs"][0]["checkpoints"]
    assert (running(live), live.json("ps", "--all")) == (old, [])

    assert "resubmitted" in live.command("recover").stdout
    assert not set(old) & set(running(live))
    live.wait(job)
    assert (live.log(job).count("shard 0 ran"), live.log(job).count("step 17")) == (1, 1)
    assert live.json("recover")["jobs"] == []


def test_release_all_works_with_the_server_up_or_down(live):
    live.up(pools={"home": home(gpus=0), "london": burst()})
    live.submit("a", "sleep 600", gpus=1)
    (first,) = until(lambda: running(live))
    assert "Did you mean" in live.command("nodes", "release", first[:-1], expect=2).stderr
    assert live.json("nodes", "release", "--all") == {"released": [first], "errors": {}}
    assert running(live) == []

    live.command("nodes", "resume")
    (second,) = until(lambda: running(live))
    kill(live)
    assert second in live.command("nodes", "release", "--all").stdout
    assert running(live) == []
    live.up()
    until(lambda: "renting was stopped" in json.dumps(live.client.why("a")))
    until(lambda: not running(live) and not live.client.nodes())


def test_a_later_stage_is_recovered_with_the_outputs_of_one_that_had_finished(live):
    live.up(pools={"home": home(gpus=0), "london": burst()})
    first = live.submit("prepare", 'echo ran; echo corpus > "$BURSTLANE_OUTPUT_DIR/made"')
    waits = (
        f'while [ ! -e {live.home}/go ]; do sleep 0.1; done; cat "$BURSTLANE_INPUT_PREPARE/made"'
    )
    job = live.submit("tune", waits, gpus=1, after=["prepare"])
    until(lambda: running(live) and list(live.home.glob(f"store/jobs/{job}.json")))
    kill(live)
    for file in live.home.glob(f"{AppFolder(str(live.home)).database.name}*"):
        file.unlink()
    live.up()
    found = live.json("recover")["jobs"]
    assert [(entry["id"], entry["state"]) for entry in found] == [
        (job_id, "resubmitted") for job_id in (first, job)
    ]
    (live.home / "go").touch()
    live.wait(job)
    assert (live.log(first).count("ran"), live.log(job).count("corpus")) == (1, 1)
