"""These tests cover the store as a folder that a cluster's users share."""

import os
import stat

import pytest

from burstlane.control.stores.server_store import SharedFolder
from burstlane.storage import gates
from burstlane.storage.store import MissingObjectError, StorageError


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_server_follows_no_link_that_a_job_has_left(tmp_path):
    store, private = SharedFolder(tmp_path / "store"), tmp_path / "private"
    private.mkdir()
    (private / "key").write_text("secret")
    store.put("logs/a/own", b"text")
    (store.root / "logs/a/file").symlink_to(private / "key")
    (store.root / "logs/a/folder").symlink_to(private)

    assert store.get("logs/a/own") == b"text"
    for key in ("logs/a/file", "logs/a/folder/key"):
        with pytest.raises((StorageError, MissingObjectError)):
            store.get(key)
        with pytest.raises((StorageError, MissingObjectError)):
            store.read_into(key, 0, [memoryview(bytearray(2))])


def test_parts_are_read_in_turn_and_a_short_file_is_noticed(tmp_path):
    store, parts = SharedFolder(tmp_path), [bytearray(2), bytearray(1)]
    store.put("key", b"abcd")
    store.read_into("key", 1, [memoryview(part) for part in parts])
    assert parts == [b"bc", b"d"]
    with pytest.raises(MissingObjectError):
        store.read_into("key", 3, [memoryview(parts[0])])


def test_whatever_the_umask_a_job_can_read_its_code_and_nobody_else_its_folders(tmp_path):
    store, before = SharedFolder(tmp_path / "store"), os.umask(0o077)
    try:
        store.put("code/digest", b"")
        store.hand_over(["logs/a"], "nobody", [])
    finally:
        os.umask(before)
    paths = [store.root / name for name in ("", "code", "code/digest", "logs")]
    assert [mode(path) for path in paths] == [0o711, 0o711, 0o644, 0o711]
    assert mode(store.root / "logs/a") & 0o007 == 0
    if os.getuid() == 0:
        assert (store.root / "logs/a").owner() == "nobody"


@pytest.mark.parametrize(("first", "second"), [("begun", "withdrawn"), ("withdrawn", "begun")])
def test_the_first_at_a_gate_wins_for_good(tmp_path, first, second):
    store = SharedFolder(tmp_path)
    assert not gates.is_settled(store, "run")
    assert [gates.settle(store, "run", verdict) for verdict in (first, second, first)] == [
        True,
        False,
        True,
    ]
