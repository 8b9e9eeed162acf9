"""These tests back up and restore with the real commands, while work goes on."""

from decimal import Decimal

import pytest

from tests.support.live import until
from tests.support.policy import burst, home


def wait_for(file):
    return f"until [ -e {file} ]; do sleep 0.1; done"


@pytest.mark.slow
def test_a_restore_recovers_what_happened_after_the_backup(live, location):
    """The backup is of SQLite, so on PostgreSQL this is also the move."""
    target = {"BURSTLANE_DATABASE_URL": location} if isinstance(location, str) else {}
    live.env.pop("BURSTLANE_DATABASE_URL", None)
    live.up(pools={"home": home(gpus=0), "london": burst(idle_timeout="1s")})
    go, end, runs = (live.folder / name for name in ("go", "end", "runs"))
    live.submit("long", f"echo long >> {runs}; {wait_for(end)}", gpus=1)
    live.submit("first", f"echo first >> {runs}; {wait_for(go)}")
    second = f"echo second >> {runs}; echo 42 > $BURSTLANE_OUTPUT_DIR/answer"
    live.submit("second", second, gpus=1, after=["first"])
    until(lambda: runs.exists() and len(runs.read_text().split()) == 2)
    live.command("backup", "backup.gz")

    go.touch()
    live.wait("second")
    forgotten = live.wait(live.submit("forgotten", "true"))["id"]
    until(lambda: len(live.client.nodes()) == 1)
    assert "burstlane down" in live.command("restore", "backup.gz", expect=2).stderr
    live.command("down")
    live.env |= target
    live.command("restore", "backup.gz", "--replace")
    assert "burstlane resume" in live.command("up").stderr

    live.submit("third", "cat $BURSTLANE_INPUT_SECOND/answer", gpus=1, after=["second"])
    live.wait("second")
    assert "burstlane resume" in live.client.why("third")["summary"]
    until(lambda: all(comparison["at"] for comparison in live.client.recovery()["looks"]))
    report = live.command("resume", "--dry-run").stdout
    assert forgotten in report and "Rented after the backup and gone" in report
    assert live.client.workload("third")["state"] == "queued" and len(live.bill()["vms"]) == 2

    assert "Resumed" in live.command("resume").stdout
    live.wait("third")
    end.touch()
    assert len(live.wait("long")["attempts"]) == 1
    assert live.log("third") == "42\n"
    assert sorted(runs.read_text().split()) == ["first", "long", "second"]
    until(lambda: not live.client.nodes())
    bill = live.bill()
    assert len(bill["vms"]) == 3
    assert abs(Decimal(live.client.cost("all")["burst"]) - Decimal(bill["total"])) < Decimal("1e-4")


def test_mistakes_with_the_commands_are_named_and_change_nothing(live):
    assert "no installation" in live.command("backup", "b.gz", expect=2).stderr
    (live.folder / "notes").write_text("mine")
    assert "--replace" in live.command("backup", "notes", expect=2).stderr
    assert "not a whole" in live.command("restore", "notes", expect=2).stderr
    assert (live.folder / "notes").read_text() == "mine"
    assert not (live.home / "burstlane.db").exists() and not (live.folder / "b.gz").exists()
