"""The outputs' way to the store: in parallel, packed, and never past a cancel's bound."""

import os
import threading
import time

import pytest

from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.store import StorageError
from burstlane.storage.trees.outputs import read_outputs
from burstlane.storage.trees.tree import CHUNK_BYTES, restore, store_files
from burstlane.supervisor.attempt.stop_signal import UPLOAD_S, StopSignal
from burstlane.supervisor.files import cutoff
from burstlane.supervisor.files.cutoff import OutOfTimeError, run_until
from burstlane.supervisor.files.inventory import Inventory
from burstlane.supervisor.files.outputs import OutputSaver, messages
from burstlane.supervisor.files.store_waiter import StoreWaiter
from burstlane.supervisor.folders import MemberFolder
from burstlane.supervisor.workspace import Workspace


class Counting(FolderStore):
    calls = 0

    def put(self, key, data):
        self.calls += 1
        super().put(key, data)

    def get(self, key):
        self.calls += 1
        return super().get(key)


def test_thousands_of_small_files_are_one_object(tmp_path):
    store, files = Counting(tmp_path / "store"), {}
    for number in range(3000):
        files[f"{number % 7}/{number}"] = path = tmp_path / str(number)
        path.write_text(str(number))
    restore(store, store_files(store, "chunks", files), tmp_path / "copy")
    assert store.calls == 2
    assert all((tmp_path / "copy" / name).read_text() == path.name for name, path in files.items())


def test_a_large_files_chunks_go_up_and_come_down_side_by_side(tmp_path):
    together = threading.Barrier(3, timeout=60)

    class Meeting(FolderStore):
        def put(self, key, data):
            together.wait()
            super().put(key, data)

        def get(self, key):
            together.wait()
            return super().get(key)

    store, content = Meeting(tmp_path / "store"), b"a" * CHUNK_BYTES + b"b" * CHUNK_BYTES + b"c"
    (tmp_path / "model").write_bytes(content)
    restore(store, store_files(store, "chunks", {"model": tmp_path / "model"}), tmp_path / "copy")
    assert (tmp_path / "copy/model").read_bytes() == content


def test_an_upload_that_runs_out_of_time_keeps_the_small_files_and_names_the_rest(store, tmp_path):
    workspace = Workspace(tmp_path / "task")
    workspace.outputs.mkdir(parents=True)
    (workspace.outputs / "huge.bin").touch()
    os.truncate(workspace.outputs / "huge.bin", 2 * 10**12)
    (workspace.outputs / "metrics.json").write_text("{}")
    saver = OutputSaver(store, {"outputs": "out", "rank": 0}, Inventory(workspace, None), ())

    def check():
        if len(store.list("out/chunks")) > 1:
            raise OutOfTimeError

    saver.save(check, (), even_if_empty=False)
    listings, left = read_outputs(store, "out")
    assert ([*listings[0]], left) == (["metrics.json"], {0: ["huge.bin"]})
    assert "'huge.bin'" in next(messages(saver.kept))


def test_only_a_stop_bounds_the_upload(tmp_path):
    folder = MemberFolder(tmp_path)
    stop, began = StopSignal(folder, {"grace_s": 2}), time.monotonic()
    assert stop.outputs_deadline(began) is None
    folder.request_stop("cancelled", 2)
    stop.note()
    assert stop.outputs_deadline(began) == stop.told_at + UPLOAD_S
    assert stop.snapshot_deadline(began) == pytest.approx(stop.told_at + UPLOAD_S / 2)


def test_a_store_that_never_answers_does_not_hold_a_stopped_attempt(monkeypatch):
    monkeypatch.setattr(cutoff, "_SLACK_S", 0)
    answer = threading.Event()
    with pytest.raises(OutOfTimeError):
        run_until(lambda: 0, lambda check: answer.wait())
    answer.set()


def test_outputs_wait_for_a_store_that_is_away_until_the_attempt_is_stopped():
    outage = [StorageError("away")] * 3

    def save():
        if outage:
            raise outage.pop()
        return "saved"

    with pytest.raises(StorageError):
        StoreWaiter(print, lambda _: True).wait_to(save, outage_s=600)
    assert StoreWaiter(print, lambda _: False).wait_to(save, outage_s=600) == "saved"
