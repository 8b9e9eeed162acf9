"""These tests cover the audit log's hash chain, and the record of where data has been."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import delete, update

from burstlane.db import tables
from burstlane.db.backup import restore_backup, write_backup
from burstlane.db.books import audit_log, dataset_locations
from burstlane.db.database import Database
from burstlane.model.audit_chain import hash_of, joined, verify
from tests.support.books import BookedSimulation, Ledger, empty_database
from tests.support.policy import burst, home

ROWS = tables.audit.c


def log_of(location, rows=5):
    database = empty_database(location)
    with database.writing() as connection:
        for number in range(rows):
            details = {"é": [number, 0.1], 10: None, 9: (1,)}
            audit_log.record(connection, "sign-in", f"a\0\ud800😀{number}", details=details)
        return database, audit_log.head(connection)


def problems(database, kept=None):
    with database.reading() as connection:
        heads = {"its own head": audit_log.head(connection)} | ({"ours": kept} if kept else {})
        whole = verify(audit_log.every_row(connection), heads)
        for limit in (1, 2, 5):
            assert joined(stretches(connection, heads, limit)) == whole
        return whole["problems"]


def stretches(connection, heads, limit):
    start = None
    while True:
        rows = audit_log.every_row(connection, start and start.rows, limit)
        yield (verdict := verify(rows, heads, start, limit))
        if verdict["rows"] < limit:
            return
        start = audit_log.head_at(connection, int(verdict["head"].partition(":")[0]))


def test_writers_at_once_make_one_chain_that_survives_a_restore(location, tmp_path):
    database, kept = log_of(location)

    def sign_in(number):
        with database.writing() as connection:
            audit_log.record(connection, "sign-in", "again", actor=f"user:{number}")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(sign_in, range(20)))
    assert problems(database, kept) == []
    write_backup(location, tmp_path / "backup")
    restore_backup(tmp_path / "restored", tmp_path / "backup", replace=False)
    restored = Database(tmp_path / "restored")
    assert problems(restored, kept) == []
    with restored.reading() as connection:
        assert audit_log.head(connection).rows == 5 + 20 + 1


def test_a_restore_in_place_keeps_the_rows_written_since_the_backup(location, tmp_path):
    database, _ = log_of(location)
    write_backup(location, tmp_path / "backup")
    with database.writing() as connection:
        audit_log.record(connection, "exec", "after the backup", details={"command": "sh"})
        later = audit_log.head(connection)
    database.close()
    for _ in range(2):
        restore_backup(location, tmp_path / "backup", replace=True)
    restored = Database(location)
    assert problems(restored, later) == []
    assert actions(restored) == ["sign-in"] * 5 + ["exec", "restore", "restore"]


def test_a_restore_keeps_no_row_of_another_installations_log(location, tmp_path):
    log_of(tmp_path / "other", rows=2)
    write_backup(tmp_path / "other", tmp_path / "backup")
    log_of(location)[0].close()
    restore_backup(location, tmp_path / "backup", replace=True)
    restored = Database(location)
    assert (problems(restored), actions(restored)) == ([], ["sign-in", "sign-in", "restore"])


def actions(database):
    with database.reading() as connection:
        return [row["action"] for row in audit_log.every_row(connection)]


EDITS = {"message": "x", "actor": "x", "team": "x", "region": "x", "at": 1e300, "details": "{"}


@pytest.mark.parametrize(
    ("tampering", "expected"),
    [
        *(
            (update(tables.audit).where(ROWS.id == 2).values({column: value}), "row 2 was edited")
            for column, value in EDITS.items()
        ),
        (delete(tables.audit).where(ROWS.id == 1), "row 1 was removed"),
        (delete(tables.audit).where(ROWS.id.in_([2, 3])), "rows 2 to 3 were removed"),
        (delete(tables.audit).where(ROWS.id == 5), "row 5 was cut off: its own head is at row 5"),
    ],
)
def test_verify_finds_what_was_done(tmp_path, tampering, expected):
    database, _ = log_of(tmp_path / "db")
    with database.writing() as connection:
        connection.execute(tampering)
    assert problems(database) == [expected]


def test_a_row_that_is_hashed_again_breaks_the_next_link(tmp_path):
    database, _ = log_of(tmp_path / "db")
    with database.writing() as connection:
        forged = hash_of(audit_log.page(connection, 1, 1)[0] | {"actor": "x"})
        connection.execute(update(tables.audit).where(ROWS.id == 2).values(actor="x", hash=forged))
    assert problems(database) == ["row 3 does not follow from row 2: one was rewritten"]


def test_only_a_head_kept_elsewhere_shows_a_log_that_was_written_anew(tmp_path):
    _, kept = log_of(tmp_path / "true")
    shorter, _ = log_of(tmp_path / "shorter", 3)
    longer, _ = log_of(tmp_path / "longer", 6)
    with longer.writing() as connection:
        connection.execute(delete(tables.audit))
        connection.execute(update(tables.audit_head).values(rows=0, hash="0" * 64))
        audit_log.append(connection, [{"at": 0, "action": "other", "message": ""}] * 6)
    assert problems(shorter) == problems(longer) == []
    assert problems(shorter, kept) == ["rows 4 to 5 were cut off: ours is at row 5"]
    assert problems(longer, kept) == ["the log up to row 5 is not the one that ours vouches for"]


def test_policy_changes_are_logged_and_credentials_are_not(tmp_path):
    def alerts(token):
        return {"channels": {"ops": {"slack": f"https://chat.invalid/{token}"}}}

    ledger = Ledger(tmp_path / "db", teams={"vision": {"budget": 5}}, alerts=alerts("first-key"))
    ledger.configure(teams={"vision": {"budget": 5}}, alerts=alerts("first-key"))
    assert ledger.audit("policy") == []
    ledger.state = None  # As after a restart.
    ledger.configure(teams={"vision": {"budget": 9}, "speech": {}}, alerts=alerts("second-key"))
    hidden, added, raised = ledger.audit("policy")
    assert (raised["team"], raised["message"]) == ("vision", "teams.vision: budget 5 -> 9")
    assert added["message"] == "teams.speech: added"
    assert "alerts.channels.ops.slack" in hidden["message"]
    assert "-key" not in str(ledger.audit())


def setting(tier="open", server="GB"):
    return {
        "pools": {"home": home(), "ohio": burst(country="US")},
        "server": {"country": server, "on_prem": True},
        "datasets": {"claims": {"tier": tier, "size": "1MB", "copies": {"home": "/data/claims"}}},
    }


def places(world):
    found = world.read(
        lambda books: dataset_locations.places(books.connection, books.config, ["claims"])
    )
    return {(place["form"], place["country"]): bool(place["remove"]) for place in found}


def test_tightening_a_tier_stops_readers_and_derived_work_and_lists_the_copies(tmp_path):
    world = BookedSimulation(tmp_path, **setting())
    world.submit("at-home", datasets=["claims"])
    world.submit("reader", datasets=["claims"], market="on-demand")
    world.submit("later-stage", datasets=[], inherits=("claims",), market="on-demand")
    world.submit("unrelated", datasets=[], market="on-demand")
    world.run(20)
    allocated = {row["workload"]: row for row in world.rows("allocate")}
    assert [allocated["reader"][key] for key in ("team", "actor", "region")] == [
        *("default", "burstlane", "US")
    ]
    assert allocated["later-stage"]["details"]["datasets"] == ["claims"]
    assert {row["actor"] for row in world.rows("submit")} == {"alice"}
    assert [row["region"] for row in world.rows("transfer")] == ["US"]
    assert not any(places(world).values())

    world.reconfigure(**setting("uk-only"))
    world.run(20)
    states = [
        world.workload(name).state for name in ("at-home", "reader", "later-stage", "unrelated")
    ]
    assert states == ["running", "queued", "queued", "running"]
    assert places(world) == {
        **dict.fromkeys([("copy", "GB"), ("read", "GB"), ("stored", "GB")], False),
        ("read", "US"): False,
        ("derived", "US"): False,
        ("staged", "US"): True,
    }
    assert [row["message"] for row in world.rows("residency")] == [
        "claims is uk-only: remove the copy that was staged in pool ohio (US)"
    ]


def test_work_stops_when_its_store_is_what_the_tier_leaves_outside(tmp_path):
    world = BookedSimulation(tmp_path, **setting(server="US"))
    world.submit("at-home", datasets=["claims"])
    world.run(10)
    world.reconfigure(**setting("uk-only", server="US"))
    world.run(10)
    assert [attempt.outcome for attempt in world.attempts("at-home")] == ["residency"]
    assert [where for where, remove in places(world).items() if remove] == [("stored", "US")]
