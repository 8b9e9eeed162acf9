"""Several series of checkpoints in one location, and the job's files beside each."""

import socket
import threading

import pytest

from burstlane.checkpoint import Checkpointer, CheckpointError, FinishedItems
from burstlane.model.errors import InputError
from tests.support.checkpoints import save, steps, summaries, unused_files


def test_each_name_restores_and_keeps_its_own_checkpoints(tmp_path):
    for name in (None, "a", "b"):
        for step in range(3):
            save(tmp_path, step, {"of": name}, name=name, keep=2)
    assert [(summary.name, summary.step) for summary in summaries(tmp_path)] == [
        (name, step) for name in ("b", "a", None) for step in (2, 1)
    ]
    assert not unused_files(tmp_path)
    for name in (None, "a", "b"):
        assert Checkpointer(tmp_path, name=name).restore().state == {"of": name}
    assert Checkpointer(tmp_path, name="new").restore() is None


def test_a_second_pass_over_the_same_items_is_not_skipped(tmp_path):
    for name in ("small", "large"):
        with FinishedItems(tmp_path, name=name) as finished:
            for key in finished.pending("xy"):
                finished.add(key, name)
        assert finished.results() == {"x": name, "y": name}


@pytest.mark.parametrize("name", ["", 3, "x" * 201])
def test_a_bad_name_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="1 to 200 characters"):
        Checkpointer(tmp_path, name=name)


@pytest.mark.parametrize(
    ("answer", "words"), [(b"ok\n", None), (b"no room\n", "no room"), (b"", "has ended")]
)
def test_a_save_commits_only_once_the_jobs_files_are_stored(tmp_path, monkeypatch, answer, words):
    monkeypatch.chdir(tmp_path)  # A socket's path is short.
    monkeypatch.setenv("BURSTLANE_FILES_SOCKET", "files")
    with socket.socket(socket.AF_UNIX) as supervisor:
        supervisor.bind("files")
        supervisor.listen()
        checkpoints = Checkpointer("store")
        checkpoints.save(1, {})
        with supervisor.accept()[0] as connection:
            assert connection.recv(99) == b"keep\n"
            threading.Event().wait(0.2)
            assert steps("store") == []
            connection.sendall(answer)
    if words:
        with pytest.raises(CheckpointError, match=words):
            checkpoints.close()
    else:
        checkpoints.close()
    assert (steps("store"), unused_files("store")) == ([] if words else [1], set())
