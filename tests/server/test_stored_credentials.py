"""These tests follow tokens and secrets in either database, between servers, and through
a backup.
"""

import gzip
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import select, update

from burstlane.control.vault import KEY_VARIABLE, Vault
from burstlane.db import tables, tokens
from burstlane.db.backup import restore_backup, write_backup
from burstlane.db.database import Database
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.roles import NotSignedInError
from burstlane.model.wire.gateway import token_digest
from burstlane.server.auth import refusals
from burstlane.server.auth.api_token import api_token
from burstlane.server.auth.identities import BEARER_KINDS, Identities, issue

OLD, NEW = "0a" * 32, "1b" * 32


@pytest.fixture
def database(location, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, OLD)
    with closing(Database(location)) as opened:
        yield opened


@pytest.fixture
def vault(database, own_home):
    vault = Vault(database, AppFolder(str(own_home)))
    vault.put("vision", "KEY", "vision's own", "root", 1)
    vault.put("*", "KEY", "everybody's", "root", 1)
    return vault


def make(database, kind="token", lifetime_s=600, **grant):
    with database.writing() as connection:
        return issue(connection, kind, "ci", grant, by="root", lifetime_s=lifetime_s)


def test_a_teams_secret_goes_before_the_shared_one_and_opens_for_no_other(database, vault):
    assert vault.read("vision", "KEY", trusted=False) == "vision's own"
    assert vault.read("speech", "KEY", trusted=False) == "everybody's"
    table = tables.secrets
    with database.writing() as connection:
        connection.execute(update(table).where(table.c.team == "vision").values(team="speech"))
    with pytest.raises(InputError, match="altered in the database"):
        vault.read("speech", "KEY", trusted=False)
    for value in ("", "a\0b", "x" * 100_001, "\ud800"):
        with pytest.raises(InputError, match="base64"):
            vault.put("vision", "KEY", value, "root", 2)


def test_changing_the_key(vault, monkeypatch):
    for lacking in (NEW, ""):
        monkeypatch.setenv(KEY_VARIABLE, lacking)
        for use in (
            lambda: vault.read("vision", "KEY", trusted=True),
            lambda: vault.put("vision", "MORE", "value", "root", 2),
        ):
            with pytest.raises(InputError, match="lacks the key"):
                use()
    monkeypatch.setenv(KEY_VARIABLE, f"{NEW},{OLD}")
    assert vault.rekey("root") == 2
    monkeypatch.setenv(KEY_VARIABLE, NEW)
    assert vault.read("vision", "KEY", trusted=False) == "vision's own"


def test_a_backup_carries_both_and_shows_neither(location, database, vault, own_home, tmp_path):
    secret, _ = make(database, roles={"vision": "member"})
    write_backup(location, tmp_path / "backup")
    content = gzip.decompress((tmp_path / "backup").read_bytes()).decode()
    assert not any(text in content for text in (secret, "vision's own", OLD))
    restore_backup(tmp_path / "restored.db", tmp_path / "backup", replace=False)
    with closing(Database(tmp_path / "restored.db")) as restored:
        assert Identities(restored, "root", Config).identify(secret, BEARER_KINDS).may("vision")
        again = Vault(restored, AppFolder(str(own_home)))
        assert again.read("vision", "KEY", trusted=False) == "vision's own"


def test_two_servers_agree_on_a_link_and_on_a_revocation(location, database):
    (secret, token), (_, link) = make(database, roles={"*": "viewer"}), make(database, "link")

    def follow(server):
        with server.writing() as connection:
            return tokens.take(connection, link.digest, "link", time.time())

    with closing(Database(location)) as other, ThreadPoolExecutor(4) as pool:
        assert sum(map(bool, pool.map(follow, [database, other] * 4))) == 1
        identities = Identities(other, "root", Config)
        assert identities.identify(secret, BEARER_KINDS).teams is None
        with database.writing() as connection:
            tokens.revoke(connection, token.digest, time.time())
        with pytest.raises(NotSignedInError, match="revoked"):
            identities.identify(secret, BEARER_KINDS)


def test_a_gateway_is_told_of_members_alone(database):
    _, member = make(database, roles={"vision": "member", "speech": "viewer", "*": "viewer"})
    make(database, roles={"vision": "viewer"})
    make(database, component="gateway")
    make(database, "session", roles={"vision": "member"})
    make(database, lifetime_s=-1, roles={"vision": "member"})
    assert Identities(database, "root", Config).callers() == {
        token_digest("root"): {"teams": None, "expires": None},
        member.digest: {"teams": ["vision"], "expires": member.expires_at},
    }


def test_a_given_root_token_is_not_kept_in_the_database(database, tmp_path, monkeypatch):
    monkeypatch.setenv("BURSTLANE_SERVER_TOKEN", "chosen-by-the-operator")
    api_token(AppFolder(str(tmp_path)), database)
    with database.reading() as connection:
        assert "chosen" not in str(connection.execute(select(tables.installation)).one())
    monkeypatch.delenv("BURSTLANE_SERVER_TOKEN")
    assert api_token(AppFolder(str(tmp_path)), database) == "chosen-by-the-operator"
    if database.postgres:
        (tmp_path / "token").write_text("the-one-before-it-was-changed")
        with pytest.raises(InputError, match="Set it here too"):
            api_token(AppFolder(str(tmp_path)), database)


def test_a_flood_of_refusals_is_counted_and_not_written(database, monkeypatch):
    monkeypatch.setattr(refusals, "PER_MINUTE", 2)
    times = iter([0] * 8 + [60])
    log = refusals.Refusals(database, lambda: next(times))
    for actor in ["unknown"] * 7 + ["user:ada", "unknown"]:
        log.note("refuse", actor, "GET /v1/x", "no", "127.0.0.1")
    with database.reading() as connection:
        rows = connection.execute(select(tables.audit).order_by(tables.audit.c.id)).all()
    assert [row.actor for row in rows] == ["unknown", "unknown", "user:ada", "unknown"]
    assert '"left_out": 5' in rows[-1].details
