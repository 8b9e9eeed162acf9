"""Kills, full disks, damage and overlapping attempts lose no committed checkpoint."""

import errno
import os
import resource
import subprocess
import sys
import threading
from itertools import count

import numpy as np
import pytest

from burstlane.checkpoint import (
    Checkpointer,
    CheckpointError,
    DamagedCheckpointError,
    SupersededError,
)
from burstlane.cli.main import main
from burstlane.model.errors import NotFoundError
from burstlane.storage.backends import bucket
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.locations import open_store
from burstlane.storage.manifests import ManifestLog
from burstlane.storage.store import StorageError
from tests.support.checkpoints import (
    MB,
    finish,
    flip_a_bit,
    newest_only,
    noise,
    restore,
    save,
    start_job,
    steps,
    summaries,
    unused_files,
)
from tests.support.s3 import CuttableLink, s3_location, s3_port  # noqa: F401


def test_k1_a_kill_at_each_write_leaves_a_whole_checkpoint(tmp_path):
    resumed = []
    assert finish(start_job("killed_at_write", tmp_path)) == [0]
    for location in sorted(tmp_path.iterdir()):
        with Checkpointer(location) as checkpoints:
            found = checkpoints.restore()
            checkpoints.save(30, found.state)
        assert found.state["frozen"].tolist() == list(range(1000))
        assert set(found.state["a"]) == set(-found.state["b"]) == {found.step}
        assert not unused_files(location)
        resumed.append(found.step)
    assert resumed == sorted(resumed)
    assert resumed.count(10) > 8
    assert resumed.count(20) > 3


def test_k5_retention_goes_by_order_and_not_by_file_times(tmp_path):
    for step in (90, 99, 100):
        save(tmp_path, step, noise(100, step), keep=2)
        for path in tmp_path.rglob("*"):
            os.utime(path, (1, 1))
    assert steps(tmp_path) == [100, 99]
    np.testing.assert_equal(restore(tmp_path, step=99).state, noise(100, 99))
    with pytest.raises(NotFoundError, match="step 90"):
        restore(tmp_path, step=90)


def test_k5_a_failed_save_does_not_cost_the_only_checkpoint(tmp_path):
    save(tmp_path, 100, noise(100), keep=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MB, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"step 110 failed.*File too large"):
            save(tmp_path, 110, noise(9 * MB), keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert restore(tmp_path).step == 100
    assert not unused_files(tmp_path)


def test_a_disk_that_fills_at_any_point_is_reported_and_recovered_from(tmp_path, monkeypatch):
    real_fsync = os.fsync
    with Checkpointer(tmp_path, keep=1) as checkpoints:
        for room in count():
            checkpoints.save(2 * room, noise(100, 2 * room))
            checkpoints.wait()
            syncs = count()

            def fsync(descriptor, room=room, syncs=syncs):
                if next(syncs) >= room:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                real_fsync(descriptor)

            with monkeypatch.context() as full:
                full.setattr(os, "fsync", fsync)
                checkpoints.save(2 * room + 1, noise(100, 2 * room + 1))
                try:
                    checkpoints.wait()
                    break
                except CheckpointError as error:
                    assert "No space left" in str(error)
            found = restore(tmp_path)
            assert found.step >= 2 * room
            np.testing.assert_equal(found.state, noise(100, found.step))
    assert room >= 5
    assert not unused_files(tmp_path)


def test_a_background_failure_is_raised_in_the_loop(tmp_path):
    (tmp_path / "file").touch()
    with Checkpointer(tmp_path / "file/run", interval="1h") as checkpoints:
        checkpoints.save(1, {})
        with pytest.raises(CheckpointError, match="step 1 failed"):
            for step in count(2):
                checkpoints.maybe_save(step, {})


def test_the_loops_own_error_is_not_hidden_and_its_last_save_lands(tmp_path):
    (tmp_path / "file").touch()
    for location in (tmp_path / "file/run", tmp_path / "good"):
        with pytest.raises(ZeroDivisionError), Checkpointer(location) as checkpoints:
            checkpoints.save(1, noise(MB))
            raise ZeroDivisionError
    assert steps(tmp_path / "good") == [1]


def test_a_script_that_never_closes_still_lands_its_last_save(tmp_path):
    code = (
        "import sys, numpy; from burstlane.checkpoint import Checkpointer;"
        "Checkpointer(sys.argv[1]).save(1, numpy.arange(5_000_000));"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert steps(tmp_path) == [1]


DAMAGE = {
    "bit": flip_a_bit,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "gone": os.unlink,
}


@pytest.mark.parametrize(
    ("what", "how"),
    [(what, how) for what in (".pack", ".json") for how in DAMAGE]
    + [("log", "bit"), ("log", "cut")],
)
def test_damage_falls_back_loudly(tmp_path, caplog, what, how):
    for step in (1, 2):
        save(tmp_path, step, {"w": noise(MB, step), "n": step})
    DAMAGE[how](max((tmp_path / "log").iterdir()) if what == "log" else newest_only(tmp_path, what))
    live = {"w": noise(MB, 9), "n": 0}
    with Checkpointer(tmp_path, keep=2) as checkpoints:
        assert checkpoints.restore(live).step == 1
        checkpoints.save(3, live)
    np.testing.assert_equal(live, {"w": noise(MB, 1), "n": 1})
    assert "is damaged" in caplog.text
    assert steps(tmp_path) == [3, 1]
    save(tmp_path, 4, live, keep=2)
    assert main(["checkpoints", "verify", str(tmp_path)]) == 0


def test_with_every_checkpoint_damaged_it_does_not_start_from_nothing(tmp_path):
    save(tmp_path, 1, noise(MB))
    flip_a_bit(newest_only(tmp_path, ".pack"))
    with pytest.raises(DamagedCheckpointError, match=r"No checkpoint.*can be read"):
        restore(tmp_path)


def test_a_store_that_fails_is_not_mistaken_for_damage(tmp_path, monkeypatch):
    def refuse(*_):
        raise StorageError("The store is away.")

    save(tmp_path, 1, noise(100))
    monkeypatch.setattr(FolderStore, "read_into", refuse)
    with pytest.raises(StorageError):
        restore(tmp_path)


def test_a_newer_format_is_neither_skipped_nor_tidied_away(tmp_path):
    save(tmp_path, 1, noise(100))
    log = ManifestLog(open_store(tmp_path), "")
    log.commit(log.claim_next(), summaries(tmp_path)[0].body() | {"version": 2})
    data = open_store(tmp_path).list("data")
    for use in (restore, lambda location: save(location, 2, {}, keep=1)):
        with pytest.raises(CheckpointError, match="Upgrade burstlane"):
            use(tmp_path)
    assert open_store(tmp_path).list("data") == data


def test_a_run_that_forgot_to_restore_is_warned(tmp_path, caplog):
    save(tmp_path, 1000, 1)
    save(tmp_path, 1001, 1)
    assert not caplog.text
    save(tmp_path, 1, 1)
    assert "already holds step 1001" in caplog.text


def test_other_files_at_the_location_are_never_removed(tmp_path):
    open_store(tmp_path).put("data/1/train.csv", b"x")
    for step in range(3):
        save(tmp_path, step, step, keep=1)
    assert unused_files(tmp_path) == {"data/1/train.csv"}


def test_a_new_writer_supersedes_the_old_but_a_reader_does_not(tmp_path):
    with Checkpointer(tmp_path) as old:
        for step in (1, 2):
            old.save(step, step)
            old.wait()
            assert restore(tmp_path).step == step
        save(tmp_path, 10, 10)
        old.save(3, 3)
        with pytest.raises(SupersededError, match="taken over"):
            old.wait()
    assert steps(tmp_path) == [10, 2, 1]


def attempt(monkeypatch, number, own, location=None, **options):
    monkeypatch.setenv("BURSTLANE_ATTEMPT", str(number))
    monkeypatch.setenv("BURSTLANE_CHECKPOINT_URL", str(own))
    return Checkpointer(location, **options)


def test_an_attempt_is_fenced_off_as_soon_as_the_next_one_restores(tmp_path, monkeypatch):
    first = attempt(monkeypatch, 1, tmp_path)
    first.save(1, 1)
    first.wait()
    assert attempt(monkeypatch, 2, tmp_path).restore().step == 1
    for late in (first, attempt(monkeypatch, 1, tmp_path)):
        with pytest.raises(SupersededError), late:
            late.save(2, 2)
    assert steps(tmp_path) == [1]


def test_a_job_submitted_again_takes_over_the_location_that_its_script_names(tmp_path, monkeypatch):
    shared = tmp_path / "shared"
    for step, (task, number) in enumerate([("a", 3), ("b", 1), ("b", 2)]):
        with attempt(monkeypatch, number, tmp_path / task, shared) as checkpoints:
            checkpoints.save(step, step)
    for task, number in [("a", 4), ("b", 1)]:
        late = attempt(monkeypatch, number, tmp_path / task, shared)
        with pytest.raises(SupersededError), late:
            late.save(9, 9)
    assert steps(shared) == [2, 1, 0]


def test_a_superseded_writers_slow_tidying_spares_its_successors_data(tmp_path, monkeypatch):
    paused, resume, real_delete = threading.Event(), threading.Event(), FolderStore.delete

    def delete(store, key):
        if key.startswith("data/") and not paused.is_set():
            paused.set()
            resume.wait(60)
        real_delete(store, key)

    with Checkpointer(tmp_path, keep=1) as old, Checkpointer(tmp_path, keep=1) as new:
        old.save(1, noise(MB, 1))
        old.wait()
        state = new.restore().state
        monkeypatch.setattr(FolderStore, "delete", delete)
        old.save(2, noise(MB, 2))
        assert paused.wait(60)
        new.save(3, state)
        new.wait()
        resume.set()
    np.testing.assert_equal(restore(tmp_path).state, noise(MB, 1))


@pytest.mark.cloud
def test_an_object_store_that_fails_halfway(request, monkeypatch):
    location = request.getfixturevalue("s3_location")
    link = CuttableLink(request.getfixturevalue("s3_port"))
    request.addfinalizer(link.close)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{link.port}")
    monkeypatch.setattr(bucket, "RETRIES", 1)
    with Checkpointer(location, keep=1) as checkpoints:
        checkpoints.save(1, noise(40 * MB, 1))
        for allowance in (MB, 20 * MB, 39 * MB):
            checkpoints.wait()
            link.allowance = allowance
            checkpoints.save(2, noise(40 * MB, 2))
            with pytest.raises(CheckpointError, match="step 2 failed"):
                checkpoints.wait()
            link.allowance = float("inf")
            np.testing.assert_equal(restore(location).state, noise(40 * MB, 1))
        checkpoints.save(3, noise(40 * MB, 3))
    np.testing.assert_equal(restore(location).state, noise(40 * MB, 3))
    stored = {entry.key for entry in open_store(location).list("data")}
    assert stored == set(summaries(location)[0].objects)
    link.allowance = 10 * MB
    with pytest.raises(StorageError):
        restore(location)
