"""burstlane's own books are read as a history."""

import sqlite3
from contextlib import closing

import pytest

from burstlane.model.errors import InputError
from burstlane.planner.history import read_history, summarise
from tests.support.histories import remarks, size


def at(hour):
    return None if hour is None else f"2025-01-01T{hour:02}:00:00.000Z"


def workload(name, *runs):
    attempts = [
        {"id": f"{name}.{number}", "task": task, "nodes": ["a", "b"], "gpus": 4}
        | {"started": at(start), "ended": at(end)}
        for number, (task, start, end) in enumerate(runs)
    ]
    listed = {"id": name, "kind": "job", "team": "vision", "type": "training", "state": "running"}
    return listed | {"submitted": at(0), "attempts": attempts}


def test_each_attempt_is_a_job_and_a_retry_waits_from_the_last_one(read):
    listing = [workload("a", (0, 1, 2), (1, 1, 6), (0, 3, None)), workload("queued")]
    history = read.history(listing)
    jobs, summary = history.jobs, summarise(history)
    assert size(summary) == (3, 4 * (1 + 5 + 3), 8)
    assert ((jobs.start - jobs.submit) / 3600).tolist() == [1, 1, 1]
    assert (jobs.nodes[0], jobs.team[0], jobs.workload_type[0]) == (2, "vision", "training")
    assert "1 job that never started" in remarks(summary)


def test_a_real_installation_reads_alike_every_way_and_is_not_changed(live, read):
    live.up()
    with pytest.raises(InputError, match="no work yet"):
        read_history([live.home])
    live.wait(live.submit("shards", "sleep 0.1", gpus=1, shards=2))
    listed = read(live.command("ps", "--all", "--json").stdout)
    assert listed["gpu_jobs"] == 2 and listed["gpu_hours"] > 0
    assert size(summarise(read_history([live.home]))) == size(listed)

    live.command("down")
    database = live.home / "burstlane.db"
    before = database.read_bytes(), sorted(live.home.glob("burstlane.db*"))
    assert size(summarise(read_history([database]))) == size(listed)
    assert (database.read_bytes(), sorted(live.home.glob("burstlane.db*"))) == before


def test_another_programs_database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE jobs (id)")
    with pytest.raises(InputError, match="export its jobs as CSV"):
        read_history([tmp_path / "other.db"])


def test_the_measured_use_of_gpus_is_read_too(read):
    listed = workload("a", (0, 1, 2), (1, 1, 6), (2, 1, 3))
    listed["attempts"][0]["gpu_use"], listed["attempts"][1]["gpu_use"] = 1, 0
    summary = summarise(read.history([listed]))
    assert summary["utilisation_weighted_gpu_hours"] == 4
