"""These tests fill a member's outbox in a real S3 server with no server there, and take it in."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from burstlane.control.outboxes.outbox import Outbox, OutboxIndex
from burstlane.control.outboxes.permits import sign_permit
from burstlane.control.stores.grants import StoreGrant
from burstlane.control.stores.pool_stores import Stores
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.roles import ForbiddenError
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.manifests import ManifestLog
from burstlane.storage.outbox import INDEX_SLOTS, outbox_key
from burstlane.storage.outbox import store as outbox_store
from burstlane.storage.outbox.folder import OutboxFolder
from burstlane.storage.outbox.permits import OutboxClosedError, upload
from burstlane.storage.outbox.store import OutboxStore
from tests.support.live import until
from tests.support.s3 import s3_location, s3_port  # noqa: F401

pytestmark = pytest.mark.cloud

ATTEMPT, TASK = "w.0.1", "checkpoints/w.0"
OWN = (f"{TASK}/", f"outputs/{ATTEMPT}/", "logs/w/0.1.", "results/w/0.1.", f"runs/{ATTEMPT}/")


class Member:
    """This has both ends of one outbox: `node` as the job sees the store, `home` as the server
    does.
    """

    def __init__(self, folder, pool, silent_url):
        config = Config.model_validate({"pools": {"home": {"engine": "slurm"}, "far": pool}})
        self.home = Stores(config, AppFolder(str(folder / "home"))).for_attempt("far", [])
        self.grant = StoreGrant("w", self.home, OWN, OWN, (), None, ())
        self.bucket, self.key = self.grant.bucket, outbox_key(ATTEMPT, 0)
        self.folder = OutboxFolder(folder / "outbox")
        self.folder.path.mkdir()
        self.mirrored = FolderStore(self.folder.path / "keys")
        self.folder.set_prefixes([*OWN, "checkpoints/other.0/"])
        self.folder.set_permit(sign_permit(self.bucket, self.key, 600))
        contact = {"url": silent_url, "token": "t", "address_file": None}
        self._access = {"root": "/", "scope": "files/far/a/r", "contact": contact, "direct": False}
        self.node = self.another_process()

    def another_process(self):
        return OutboxStore(self._access, self.folder.path)

    def outbox(self, grant=None):
        return Outbox(grant or self.grant, ATTEMPT, ATTEMPT, 0)

    def save(self, step):
        """Save as the checkpoint writers do: data, a manifest, and then pruning."""
        log = ManifestLog(self.node, TASK)
        self.node.put(f"{TASK}/data/{step}", b"weights %d" % step)
        log.commit(1, {"step": step})
        log.prune(2)
        self.node.delete(f"{TASK}/data/{step - 2}")

    def steps_at_home(self):
        return [manifest.body["step"] for manifest in ManifestLog(self.home, TASK).history()]


@pytest.fixture(params=["form", "urls"])
def member(request, tmp_path, s3_location, s3_port):  # noqa: F811
    store = {"url": s3_location, "endpoint": f"http://127.0.0.1:{s3_port}"}
    store |= {"country": "GB"} if request.param == "urls" else {}
    pool = {"cloud": "aws", "region": "us-east-1", "max_gpus": 1, "store": store}
    with socket.socket() as unheard:  # Bound and not listening, so every call is refused.
        unheard.bind(("127.0.0.1", 0))
        made = Member(tmp_path, pool, f"http://127.0.0.1:{unheard.getsockname()[1]}")
        assert made.folder.permit()[request.param]
        yield made


def test_many_saves_take_the_room_of_a_few_and_the_newest_is_there_afterwards(member):
    for step in range(2, 14):
        member.save(step)
    member.node.put("results/w/0.1.0", b"done")
    member.node.put(f"outputs/{ATTEMPT}/empty", b"")

    assert len(member.bucket.list(member.key)) <= INDEX_SLOTS + 10
    assert member.steps_at_home() == [] and not member.home.list(TASK)
    member.outbox().take_the_rest()

    assert member.steps_at_home() == [13, 12]
    data = {entry.key: member.home.get(entry.key) for entry in member.home.list(f"{TASK}/data")}
    assert data == {f"{TASK}/data/12": b"weights 12", f"{TASK}/data/13": b"weights 13"}
    assert member.home.get("results/w/0.1.0") == b"done"
    assert member.home.get(f"outputs/{ATTEMPT}/empty") == b""
    assert not member.bucket.list("outbox")


def test_processes_and_threads_share_one_outbox(member):
    stores = [member.another_process() for _ in range(3)]
    chunks = {f"outputs/{ATTEMPT}/{number}": os.urandom(1000) for number in range(24)}

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(lambda store, key: store.put(key, chunks[key]), stores * 8, chunks))
        won = threads.map(lambda store: store.create(f"{TASK}/fences/1", b""), stores * 2)
        assert sorted(won) == [False] * 5 + [True]
    member.outbox().take_the_rest()

    assert {key: member.home.get(key) for key in chunks} == chunks


def test_an_older_attempt_commits_and_deletes_nothing_once_a_newer_has_claimed(member):
    for store in (member.home, member.mirrored):
        store.put(f"{TASK}/data/0", b"weights 0")
        ManifestLog(store, TASK).commit(1, {"step": 0})
    for step in range(2, 6):
        member.save(step)
    ManifestLog(member.home, TASK).claim(2)

    member.outbox().take_the_rest()

    assert member.steps_at_home() == [0]
    assert member.home.get(f"{TASK}/data/0") == b"weights 0"


def test_a_manifest_that_lands_beyond_a_newer_claim_is_never_read(member, monkeypatch):
    for store in (member.home, member.mirrored):
        ManifestLog(store, TASK).claim(1)
    for step in range(2, 6):
        member.save(step)
    ManifestLog(member.home, TASK).claim(2)

    with monkeypatch.context() as frozen:  # As if the server froze between its check and its write.
        frozen.setattr(ManifestLog, "check", lambda *_: None)
        member.outbox().take_the_rest()

    assert member.home.exists(f"{TASK}/log/000000000005.json")
    assert member.steps_at_home() == []


def test_only_what_the_attempt_may_write_is_taken_in(member):
    member.home.put("checkpoints/other.0/data/kept", b"theirs")
    member.node.delete("checkpoints/other.0/data/kept")
    member.node.put("checkpoints/other.0/data/added", b"ours")
    member.node.put(f"{TASK}/data/own", b"ours")

    member.outbox().take_the_rest()

    assert [entry.key for entry in member.home.list("checkpoints")] == [
        "checkpoints/other.0/data/kept",
        f"{TASK}/data/own",
    ]


def test_nothing_is_taken_from_a_bucket_that_has_left_the_tier(member):
    member.save(2)
    outside = StoreGrant("w", member.home, OWN, OWN, (), "the store is outside tier uk-only", ())

    with pytest.raises(ForbiddenError, match="outside tier"):
        member.outbox(outside).take_the_rest()

    assert member.home.list(TASK) == []


def test_a_hand_over_whose_answer_was_lost_is_finished_later_and_undoes_nothing(member):
    for step in (2, 3):
        member.save(step)
    member.node.put("logs/w/0.1.0/0", b"first")
    with member.folder.changing() as contents:
        contents.offer()
    offered = OutboxIndex(**contents.index())
    member.outbox().take(offered)
    for step in (4, 5):
        member.save(step)
    member.node.put("logs/w/0.1.0/0", b"first, second")

    member.outbox().take(OutboxIndex(**member.folder.contents().index()))
    member.outbox().take(offered)
    member.outbox().take_the_rest()

    assert member.steps_at_home() == [5, 4]
    assert [entry.key[-1] for entry in member.home.list(f"{TASK}/data")] == ["4", "5"]
    assert member.home.get("logs/w/0.1.0/0") == b"first, second"


def test_a_permit_opens_its_own_slots_only_and_only_for_its_time(member):
    permit = member.folder.permit()
    way, part = (permit["form"], "prefix") if permit["form"] else (permit["urls"], "start")
    upload(permit, 9, [b"ours"])
    way[part] = way[part].replace(ATTEMPT, "w.0.2")
    with pytest.raises(OutboxClosedError, match="the bucket answered"):
        upload(permit, 9, [b"theirs"])
    assert [entry.key for entry in member.bucket.list()] == [f"{member.key}/9"]

    brief = sign_permit(member.bucket, member.key, 1) | {"until": float("inf")}

    def is_refused():
        try:
            upload(brief, 9, [b"late"])
        except OutboxClosedError as error:
            return "the bucket answered" in str(error)

    until(is_refused)


def test_a_full_outbox_makes_a_write_wait_and_loses_nothing(member, monkeypatch):
    permit = member.folder.permit()
    member.folder.set_permit(permit | {"slots": INDEX_SLOTS + 1})
    member.node.put(f"{TASK}/data/1", b"fits")
    waits = []

    def wait(seconds):
        waits.append(seconds)
        member.folder.set_permit(permit)

    monkeypatch.setattr(outbox_store.time, "sleep", wait)
    member.node.put(f"{TASK}/data/2", b"waits")
    member.outbox().take_the_rest()

    assert waits and [entry.size for entry in member.home.list(TASK)] == [4, 5]
