"""These tests back an installation up, and restore it into either kind of database."""

import gzip
import json
from contextlib import closing

import pytest
from sqlalchemy import select

from burstlane.db import servers, tables
from burstlane.db.backup import restore_backup, write_backup
from burstlane.db.database import Database, DeposedError
from burstlane.db.inbox import Inbox
from burstlane.model.errors import InputError
from burstlane.model.events import CancelRequested
from tests.support.simulated import Simulation


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Make an installation on SQLite, with work that is done, running and still in the inbox."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("BURSTLANE_DATABASE_URL", raising=False)
        world = Simulation(tmp_path_factory.mktemp("original"))
    world.submit("done", takes=60, env={"WORDS": "naïve 😀 '\"\\ \u2028"})
    world.submit("running")
    world.run(120, tick=60)
    world.submit("unread")
    write_backup(world.home.database, world.home.path / "backup")
    return world


@pytest.fixture
def file(original):
    return original.home.path / "backup"


def contents(location):
    with closing(Database(location)) as database, database.reading() as connection:
        return {
            name: connection.execute(select(table).order_by(*table.primary_key)).all()
            for name, table in tables.metadata.tables.items()
        }


def test_every_row_survives_the_way_there_and_back(original, file, location, tmp_path):
    restore_backup(location, file, replace=False)
    write_backup(location, tmp_path / "again")
    restore_backup(tmp_path / "back.db", tmp_path / "again", replace=False)
    before, after = contents(original.home.database), contents(tmp_path / "back.db")

    for name in ("workloads", "tasks", "attempts", "nodes", "ledger", "totals", "inbox"):
        assert before[name] and after[name] == before[name]
    assert after["audit"][:-2] == before["audit"]
    assert [row.action for row in after["audit"][-2:]] == ["restore", "restore"]
    changed = {(fact.topic, fact.key) for fact in set(after["facts"]) ^ set(before["facts"])}
    assert changed == {("recovery", "paused"), ("counters", "nodes"), ("counters", "tickets")}
    (was,), (now,) = before["installation"], after["installation"]
    assert (now.id, now.secret, now.epoch) == (was.id, was.secret, was.epoch + 2)
    assert file.stat().st_mode & 0o777 == 0o600


def test_new_rows_come_after_the_restored_ones(file, location):
    restore_backup(location, file, replace=False)
    inbox = Inbox(Database(location))
    inbox.append([CancelRequested(0, "unread")])
    assert [row.kind for row in inbox.oldest()] == ["Submitted", "CancelRequested"]


def test_an_installation_is_replaced_only_on_request_and_its_leader_is_fenced(file, location):
    restore_backup(location, file, replace=False)
    database = Database(location)
    epoch = max(database.take_lead() for _ in range(5))
    with pytest.raises(InputError, match="--replace"):
        restore_backup(location, file, replace=False)
    restore_backup(location, file, replace=True)
    assert contents(location)["installation"][0].epoch == epoch + 1
    with pytest.raises(DeposedError), database.leading(epoch):
        pass


@pytest.mark.postgres
def test_a_database_with_a_live_server_is_not_restored_into(file, postgres_url):
    with Database(postgres_url).writing() as connection:
        servers.heartbeat(connection, servers.Server("a", "http://a", None, "a", 1, "", ""))
    with pytest.raises(InputError, match="http://a is using"):
        restore_backup(postgres_url, file, replace=True)


def edited(change):
    return lambda data: gzip.compress(b"".join(change(gzip.decompress(data).splitlines(True))))


def in_place_of_a_row(change):
    def edit(lines):
        first = next(at for at, line in enumerate(lines) if line.startswith(b"["))
        return [*lines[:first], *change(lines[first]), *lines[first + 1 :]]

    return edited(edit)


def with_header(**changes):
    return edited(
        lambda lines: [json.dumps(json.loads(lines[0]) | changes).encode(), b"\n", *lines[1:]]
    )


DAMAGE = {
    "empty": lambda data: b"",
    "text": lambda data: b"pools: {}\n",
    "cut short": lambda data: data[:-5],
    "bad checksum": lambda data: data[:-8] + bytes(4) + data[-4:],
    "twice over": lambda data: data + data,
    "no end": edited(lambda lines: lines[:-1]),
    "row missing": in_place_of_a_row(lambda row: []),
    "row doubled": in_place_of_a_row(lambda row: [row, row]),
    "short row": in_place_of_a_row(lambda row: [b"[1]\n"]),
    "wrong types": in_place_of_a_row(lambda row: [b'[{}, [], "x", 1]\n']),
    "other table": edited(lambda lines: [lines[0], b'{"table": "x"}\n', *lines[2:]]),
    "no time": with_header(taken_at="noon"),
    "newer": with_header(revision="9999"),
}


def test_a_damaged_backup_is_refused_and_changes_nothing(file, location, tmp_path):
    restore_backup(location, file, replace=False)
    before = contents(location)
    for name, damage in DAMAGE.items():
        (tmp_path / name).write_bytes(damage(file.read_bytes()))
        with pytest.raises(InputError, match="newer" if name == "newer" else "not a whole"):
            restore_backup(location, tmp_path / name, replace=True)
    assert contents(location) == before
