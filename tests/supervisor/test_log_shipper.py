"""A command's log reaches the store whole, or with its beginning and its end."""

import os

from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.logs import LogWriter, log_sizes, read_log
from burstlane.supervisor.attempt.log_shipper import LogShipper


def shipped(tmp_path, writes, **options):
    store = FolderStore(tmp_path)
    shipper = LogShipper(LogWriter(store, "logs/0"), **options)
    for data in writes:
        os.write(shipper.pipe, data)
    shipper.close()
    log = b""
    while more := read_log(store, "logs/0", len(log)):
        log += more
    assert log_sizes(store, "logs") == {"0": len(log)}
    return log


def test_a_long_log_comes_back_whole(tmp_path):
    lines = [f"{number:>999}\n".encode() for number in range(3000)]
    assert shipped(tmp_path, lines) == b"".join(lines)


def test_past_its_limit_a_log_keeps_its_beginning_and_its_end(tmp_path):
    log = shipped(tmp_path, [b"first", *[b"." * 1000] * 500, b"last"], limit=1000)
    assert (log[:5], log[-4:], len(log) < 70_000) == (b"first", b"last", True)
    assert b"over its limit" in log


def test_a_secret_is_masked_even_when_it_comes_in_pieces(tmp_path):
    writes = [bytes([byte]) for byte in b"a hunter2 b hunt"]
    assert shipped(tmp_path, writes, secrets=["hunter2"]) == b"a *** b hunt"
