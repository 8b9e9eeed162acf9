"""One contract for every kind of store."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from burstlane.model.errors import InputError
from burstlane.storage.backends import bucket
from burstlane.storage.locations import open_store
from burstlane.storage.manifests import ManifestLog, SupersededError
from burstlane.storage.store import MissingObjectError, StorageError
from tests.support.s3 import s3_location, s3_port  # noqa: F401


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.cloud)])
def store(request, tmp_path):
    in_folder = request.param == "folder"
    return open_store(tmp_path / "new" if in_folder else request.getfixturevalue("s3_location"))


def test_put_replaces_and_delete_may_be_repeated(store):
    assert not store.exists("a/b")
    store.put("a/b", b"one")
    store.put("a/b", memoryview(b"two"))
    assert store.exists("a/b")
    assert not store.exists("a")
    assert store.get("a/b") == b"two"
    store.delete("a/b")
    store.delete("a/b")
    with pytest.raises(MissingObjectError):
        store.get("a/b")


def test_of_racing_creators_one_wins(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.create("lock", b"%d" % n), range(8)))
    assert won.count(True) == 1
    assert store.get("lock") == b"%d" % won.index(True)


def test_listing_is_recursive_sorted_and_by_whole_folder(store):
    assert store.list("run") == []
    for key in ("run/b/c", "run/a", "run2/a", "run/é #1%20?.txt"):
        store.put(key, key.encode())
    keys = ["run/a", "run/b/c", "run/é #1%20?.txt"]
    for prefix in ("run", "run/"):
        assert [(entry.key, entry.size) for entry in store.list(prefix)] == [
            (key, len(key.encode())) for key in keys
        ]
    assert [store.get(key).decode() for key in keys] == keys
    assert len(store.list("")) == 4
    assert [entry.key for entry in open_store(f"{store.url}/run/b").list()] == ["c"]


def test_pieces_are_joined_and_ranges_scattered(store):
    data = os.urandom(3 * 2**20)
    store.put_parts("pack", [memoryview(data)[:5], memoryview(data)[5:]])
    targets = [bytearray(7), bytearray(2 * 2**20)]
    store.read_into("pack", 3, [memoryview(target) for target in targets])
    assert b"".join(targets) == data[3 : 10 + 2 * 2**20]
    for offset in (len(data) - 2, len(data) + 9):
        with pytest.raises(MissingObjectError, match="cut short"):
            store.read_into("pack", offset, [memoryview(bytearray(4))])


@pytest.mark.parametrize("key", ["../x", "/x", "a/../../x", "a//b", "", ".", "a\0", "x" * 901])
def test_keys_stay_inside(store, key):
    for use in (store.get, store.exists, store.delete, lambda key: store.put(key, b"")):
        with pytest.raises(InputError):
            use(key)


def test_the_fence_holds_on_it(store):
    old, new = ManifestLog(store, "log"), ManifestLog(store, "log")
    old.commit(1, {"n": 1})
    assert new.claim_next() == 2
    with pytest.raises(SupersededError):
        old.commit(1, {"n": 2})
    assert [manifest.body for manifest in new.history()] == [{"n": 1}]


@pytest.mark.cloud
def test_wrong_credentials_are_a_failure_and_not_an_empty_store(request, monkeypatch):
    location = request.getfixturevalue("s3_location")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setattr(bucket, "RETRIES", 0)
    store = open_store(location)
    for use in (store.list, store.get, store.exists):
        with pytest.raises(StorageError, match="credentials"):
            use("a")


def test_locations_as_people_write_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = f"{tmp_path}/a b"
    for location in (folder, f"{folder}/", "a b", "~/a b", Path("a b"), Path(folder).as_uri()):
        assert open_store(location).url == folder
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("location", ["", " ", "ftp://x/y", "file://x/y", "s3://", "s3://b1/../x"])
def test_other_locations_are_refused(location):
    with pytest.raises(InputError):
        open_store(location)


def test_a_file_in_the_way_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Could not write"):
        open_store(tmp_path / "file").put("a", b"")


def test_importing_needs_only_the_standard_library():
    code = (
        "import sys, burstlane.storage.locations, burstlane.storage.manifests;"
        "sys.exit(bool({'numpy', 'obstore', 'xxhash'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
