"""These tests check on both databases the guarantees that the rest of the code relies on."""

import pytest
from sqlalchemy import func, insert, select

from burstlane.db import queries, tables
from burstlane.db.database import Database, DatabaseError, DeposedError
from burstlane.db.inbox import Inbox, Receipt
from burstlane.db.location import locate, remember, without_password
from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import BurstlaneError, InputError, NotFoundError
from burstlane.model.events import CancelRequested
from tests.support.postgres import PASSWORD
from tests.support.rows import audit_messages, ledger_sums

EVENT = [CancelRequested(0, "train")]


def test_only_the_newest_epoch_may_write(location):
    database = Database(location)
    old, new = database.take_lead(), Database(location).take_lead()
    inbox = Inbox(database)
    with pytest.raises(DeposedError):
        inbox.append(EVENT, epoch=old)
    inbox.append(EVENT, epoch=new)
    assert len(inbox.oldest()) == 1


def test_a_reader_sees_one_moment(location):
    database, count = Database(location), select(func.count()).select_from(tables.inbox)
    with database.reading() as connection:
        assert connection.execute(count).scalar() == 0
        Inbox(database).append(EVENT)
        assert connection.execute(count).scalar() == 0


def test_a_key_is_answered_once(location):
    inbox, first = Inbox(Database(location)), Receipt("key", "a", "first")
    assert inbox.append(EVENT, first) == inbox.append(EVENT, Receipt("key", "b", "second")) == first
    assert len(inbox.oldest()) == 1


def test_nul_in_a_jobs_words_fails_nothing(location):
    with Database(location).writing() as connection:
        connection.execute(insert(tables.audit).values(at=0, action="warn", message="a\0é😀"))
        assert audit_messages(connection)[0].endswith("é😀")
        with pytest.raises(NotFoundError):
            queries.find_workload(connection, "a\0")


def test_sums_of_money_are_exact_integers(location):
    names = dict.fromkeys(("month", "kind", "team", "pool", "market"), "x")
    row = names | {"at": 0, "amount": 2**60 + 1, "seconds": 0, "gpus": 1}
    with Database(location).writing() as connection:
        connection.execute(insert(tables.ledger), [row, row])
        (total,) = [row.amount for row in ledger_sums(connection)]
    assert type(total) is int and total == 2**61 + 2


@pytest.mark.postgres
def test_a_letter_that_commits_late_is_still_waited_for(postgres_url):
    database = Database(postgres_url)
    inbox = Inbox(database)
    with database.writing() as slow:
        slow.execute(insert(tables.inbox).values(kind="CancelRequested", data="{}"))
        inbox.append(EVENT)
        with database.writing() as connection:
            inbox.remove(connection, letters := inbox.oldest())
        inbox.mark_handled(letters)
    with pytest.raises(BurstlaneError, match="No leader has caught up"):
        inbox.wait_until_handled(0.05)


@pytest.mark.postgres
def test_a_refused_login_does_not_show_the_password(postgres_url):
    with pytest.raises(DatabaseError, match="password authentication failed") as refusal:
        Database(postgres_url.replace(PASSWORD, "hunter2"))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("url", ["mysql://me:hunter2@db/x", "postgresql://me:hunter2%zz@db/x"])
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(InputError, match="postgresql://user:password@host/name") as refusal:
        Database(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "kept"),
    [
        (
            "postgresql://me:pw@a:1,b:2/x?sslmode=require",
            "postgresql://me@a:1,b:2/x?sslmode=require",
        ),
        ("postgresql://db:5432/x?password=pw&user=me", "postgresql://db:5432/x?user=me"),
        ("postgres://me:p:w?@db/x?sslpassword=pw", "postgres://me@db/x"),
    ],
)
def test_a_home_remembers_its_database_but_no_password(tmp_path, url, kept):
    remember(AppFolder(str(tmp_path)), url)
    assert locate(AppFolder(str(tmp_path))) == kept == without_password(url)


def test_a_home_with_sqlite_does_not_switch_unawares(tmp_path, monkeypatch):
    home = AppFolder(str(tmp_path))
    Database(home.database)
    monkeypatch.setenv("BURSTLANE_DATABASE_URL", "postgresql:///x")
    with pytest.raises(InputError, match="burstlane backup"):
        locate(home)
