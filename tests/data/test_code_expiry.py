"""Code and environments expire once nothing has used them, and never from under a submission."""

import hashlib
import json
import os
from dataclasses import replace

import pytest

from burstlane.model.events import Submission, Submitted
from burstlane.model.keys import code_key
from burstlane.model.units import HOUR
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.operations.data import code_expiry
from burstlane.operations.data.code_expiry import NOTICE_S, CodeExpirer, claim, wait_for_deletion
from burstlane.storage.backends.folder import FolderStore
from tests.support.live import Live, until
from tests.support.policy import home
from tests.support.simulated import Simulation

DAY = 24 * HOUR
PERIOD = 7 * DAY


class Archives(Simulation):
    """This simulation lets a test upload archives of code, and age them."""

    def __init__(self, folder):
        super().__init__(folder, pools={"home": home()})
        self.files = FolderStore(folder / "files")
        self.expirer = CodeExpirer(self.database, self.clock)

    def upload(self, data):
        digest = hashlib.sha256(data).hexdigest()
        wait_for_deletion(self.files, digest)
        self.files.put(code_key(digest), data)
        os.utime(self.files.root / code_key(digest), (self.clock.now(),) * 2)
        return digest

    def hand_in(self, name, takes=60, after=(), **archives):
        spec = WorkloadSpec.model_validate({"run": str(takes), "gpus": 1})
        job = Submission(name, name, "default", spec, self.clock.now(), after=after)
        self.inbox.append([Submitted(self.clock.now(), replace(job, **archives))])

    def age(self, seconds, rounds=1):
        self.clock.elapsed += seconds
        for _ in range(rounds):
            self.expirer.run_round(self.files, PERIOD)
            self.clock.elapsed += HOUR

    def has(self, digest):
        return self.files.exists(code_key(digest))


@pytest.fixture
def world(tmp_path):
    return Archives(tmp_path)


def test_code_goes_a_period_after_its_last_workload_has_ended(world):
    code, never_used = world.upload(b"code"), world.upload(b"stray")
    world.clock.elapsed += 5 * DAY
    world.hand_in("job", code=code)
    world.run(120, tick=30)

    world.age(3 * DAY, rounds=2)
    assert (world.has(code), world.has(never_used)) == (True, False)
    world.age(5 * DAY, rounds=2)
    assert world.files.list() == []


def test_live_work_its_earlier_stages_and_unread_submissions_keep_theirs(world):
    first, second, unread = (world.upload(data) for data in (b"1", b"2", b"3"))
    world.hand_in("first", code=first)
    world.hand_in("second", takes=10**9, after=("first",), code=second)
    world.run(120, tick=30)
    world.hand_in("unread", code=unread)

    world.age(100 * DAY, rounds=3)

    assert world.has(first) and world.has(second) and world.has(unread)


def test_an_environment_keeps_its_pieces_for_as_long_as_it_is_there(world):
    piece = world.upload(b"piece")
    listing = world.upload(json.dumps({"kind": "venv", "pieces": [piece]}).encode())

    world.age(8 * DAY, rounds=2)
    assert (world.has(listing), world.has(piece)) == (False, True)
    world.age(0, rounds=2)
    assert not world.has(piece)


def test_a_submission_that_is_under_way_never_loses_its_code(world):
    code = world.upload(b"code")
    world.clock.elapsed += 8 * DAY
    for _ in range(2):  # As after two reloads in a row.
        world.expirer.run_round(world.files, PERIOD)
    assert world.has(code)

    world.clock.elapsed += NOTICE_S + 1
    assert claim(world.files, code)
    world.expirer.run_round(world.files, PERIOD)
    assert world.has(code)


def test_a_submission_that_comes_during_the_deletion_is_asked_for_its_code(world, monkeypatch):
    code, claims = world.upload(b"code"), []
    world.age(8 * DAY)

    def die_halfway(key):
        claims.append(claim(world.files, code))
        raise SystemExit

    with monkeypatch.context() as dying, pytest.raises(SystemExit):
        dying.setattr(world.files, "delete", die_halfway)
        world.age(0)
    monkeypatch.setattr(code_expiry, "_DELETION_WAIT_S", 0)
    world.upload(b"code")

    assert claims == [False] and claim(world.files, code)


@pytest.mark.slow
def test_a_server_deletes_unused_code_and_goes_on_taking_new(tmp_path):
    live, files = Live(tmp_path), {"note": "hello"}
    store = FolderStore(live.home / "store")
    stray = hashlib.sha256(b"stray").hexdigest()
    store.put(code_key(stray), b"stray")
    os.utime(store.root / code_key(stray), (0, 0))
    store.put(f"expiring/{stray}", b"0")
    try:
        live.up(pools={"home": home()}, retention={"code": "1d"})
        until(lambda: not store.exists(code_key(stray)))
        live.submit("job", "cat note", files)
        live.wait("job")
        assert live.log("job") == "hello" and "1 unused archives" in live.command("audit").stdout
    finally:
        live.close()
