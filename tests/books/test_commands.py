"""These tests run the cost commands against one real server whose books have a past."""

import csv
import io
import json
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import update

from burstlane.cli.main import main
from burstlane.db import tables
from burstlane.formats.tabular.spreadsheets import as_csv
from tests.support.books import Ledger
from tests.support.live import until
from tests.support.policy import START, burst, home, offer


@pytest.fixture
def run(live, monkeypatch, capsys):
    """In this process, since starting Python for each command would take most of the time."""
    monkeypatch.setenv("BURSTLANE_HOME", str(live.home))

    def command(words, *more, expect=0):
        code = main([*words.split(), *map(str, more)])
        printed = capsys.readouterr()
        assert code == expect, printed
        return (
            json.loads(printed.out) if "--json" in words else printed.out + printed.err * bool(code)
        )

    return command


@pytest.mark.slow
def test_a_month_in_the_life_of_the_books(live, run, receiver, tmp_path, monkeypatch):
    live.home.mkdir(mode=0o700)
    past = Ledger(live.home / "burstlane.db")
    past.book("vision", 30, START - 10_000, node="n1", on_demand=90, type="training")
    past.book("=cmd()", 10, START - 10_000, node="n2", part="unknown")
    past.commit()
    with past.database.writing() as connection:
        connection.execute(update(tables.installation).values(currency="USD"))
    past.database.close()
    live.up(
        pools={"home": home(gpus=0), "london": burst(offer(on_demand=360, spot=None))},
        teams={"vision": {"budget": "0.01", "alerts_only": True}, "speech": {}},
        datasets={"claims": {"tier": "uk-only", "copies": {"home": str(tmp_path / "claims")}}},
        alerts={"channels": {"ops": {"webhook": receiver.url}}},
    )
    (tmp_path / "claims").mkdir()
    live.submit("train", "sleep 1", team="vision", gpus=1, datasets=["claims"], duration="2s")
    live.wait("train")

    assert {"currency", "total", "burst", "by_team"} <= run("cost --json").keys()
    assert "$60.00 saved" in run("cost --month 2025-12")
    assert "train" in run("cost --by workload,part")
    units = run("cost units --workload train --json")
    assert [(unit["place"], unit["unit"]) for unit in units] == [
        ("burst", "run"),
        ("burst", "task"),
    ]
    for form in ("--format csv", "statement --format csv", "--format focus"):
        rows = list(csv.reader(io.StringIO(run(f"cost --month 2025-12 {form}"))))
        assert "'=cmd()" in rows[1] + rows[2]

    header = ("BilledCost", "BillingCurrency", "ChargePeriodStart", "Tags")
    bill = [
        (cost, "USD", "2025-12-31", f'{{"burstlane-node": "n{n}"}}')
        for n, cost in ((1, 30), (2, 11))
    ]
    (tmp_path / "bill.csv").write_text(as_csv(header, bill))
    assert "1 match and 1 differ" in run("cost reconcile", tmp_path / "bill.csv", expect=1)
    assert "2 match" in run("cost reconcile --tolerance 10%", tmp_path / "bill.csv")
    assert run("cost close 2025-12 --discount $4 --dry-run --json")["closed"] is None
    assert "closed on" in run("cost close 2025-12 --discount $4")
    assert run("cost statement 2025-12 --team vision --json")["total"] == "27.00"
    assert "closed already" in run("cost close 2025-12", expect=2)
    assert "Did you mean" in run("cost --team vison", expect=2)

    until(
        lambda: [
            alert
            for alert in run("alerts --json")
            if alert["deliveries"][0]["state"] == "delivered"
        ]
    )
    assert json.loads(receiver.requests[0].body)["team"] == "vision"
    assert "ops delivered" in run("alerts") and "sent" in run("alerts test")
    assert run("findings --json") == []

    places = run("audit residency claims --json")["places"]
    assert {(place["form"], place["pool"]) for place in places} >= {
        ("copy", "home"),
        ("read", "london"),
    }
    assert "london" in run("audit residency claims")
    assert [row["actor"] for row in run("audit --action close --json")] == ["root"]
    assert "Did you mean" in run("audit --team vison", expect=2)
    monkeypatch.setattr("burstlane.cli.commands.cost.audit._STRETCH", 3)
    head = run("audit head").strip()
    assert run("audit verify --json")["rows"] >= int(head.partition(":")[0]) > 9
    assert "cut off" in run("audit verify --head", f"9999:{'0' * 64}", expect=1)
    export = tmp_path / "audit.jsonl"
    export.write_text(lines := run("audit export"), encoding="utf-16")
    assert "intact" in run("audit verify --head", head) + run("audit verify", export)
    export.write_text("".join(lines.splitlines(True)[:3]))
    assert "cut off" in run("audit verify", export, "--head", head, expect=1)

    monkeypatch.setenv("BURSTLANE_URL", run("up --json")["url"])
    viewer = run("token create outsider --team speech --role viewer --json")["token"]
    monkeypatch.setenv("BURSTLANE_TOKEN", viewer)
    for words in ("cost --month all", "cost statement 2025-12", "cost units", "audit", "alerts"):
        assert "vision" not in str(run(f"{words} --json"))
    assert "role viewer" in run("cost --team vision", expect=1)

    with closing(sqlite3.connect(live.home / "burstlane.db")) as database, database:
        database.execute("UPDATE audit SET team = 'speech' WHERE id = 4")
    monkeypatch.delenv("BURSTLANE_URL")
    monkeypatch.delenv("BURSTLANE_TOKEN")
    assert "row 4 was edited" in run("audit verify", expect=1)


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("cost --month 2026-13", "is not a month"),
        ("cost statement all", "for one month"),
        ("cost --by colour", "can't be broken down"),
        ("cost --discount 5", "takes no --discount"),
        ("cost close", "Name the month"),
        ("cost close 2026-01 --usd-rate 0,79", "is not a rate"),
        ("cost reconcile", "Name the cloud's FOCUS bill"),
        ("audit verify --head 12", "is not a head"),
        ("audit verify /dev/null", "is empty"),
        ("audit export out.jsonl", "> FILE"),
    ],
)
def test_bad_input_is_refused_without_a_server(words, problem, capsys):
    assert main(words.split()) == 2
    assert problem in capsys.readouterr().err
