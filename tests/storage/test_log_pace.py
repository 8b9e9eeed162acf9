"""Logs in Google Cloud Storage, which takes one write a second to each object."""

import pytest

from burstlane.storage import logs
from burstlane.storage.backends.folder import FolderStore


@pytest.mark.parametrize(("url", "objects"), [("gs://bucket", [0, 0, 2]), ("s3://bucket", [0] * 3)])
def test_a_flush_that_comes_too_soon_goes_to_a_new_object(tmp_path, monkeypatch, url, objects):
    store, written, now = FolderStore(tmp_path), [], 0.0
    put, store.url = store.put, url
    monkeypatch.setattr(store, "put", lambda key, data: (written.append(key), put(key, data)))
    monkeypatch.setattr(logs.time, "monotonic", lambda: now)
    writer = logs.LogWriter(store, "log")
    for pause_s, text in ((0, b"a"), (1, b"b"), (0.25, b"c")):
        now += pause_s
        writer.write(text)
        writer.flush()
    assert [int(key.removeprefix("log/")) for key in written] == objects
    assert logs.read_log(store, "log", 0) == b"abc"
