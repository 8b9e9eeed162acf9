"""The dashboard shows the command line's figures, whole, and never disturbs its reader.

One server and one browser serve all cases. What would be slow to make, such as a closed month and a
sweep of 250 trials, is written in the database before the server starts.
"""

import os
import re
import time
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest

from burstlane.cli.commands.work.dashboard import signed_in
from burstlane.client import Client
from burstlane.client._api import Api
from burstlane.db import tables
from burstlane.db.books import dataset_locations
from burstlane.db.books.dataset_locations import DatasetLocation
from burstlane.model.calendar import month_of
from burstlane.model.events import Submission
from burstlane.model.plan import Slot
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.state import topics
from burstlane.policy.state.records import Attempt, Task, Workload
from tests.support.access import new_token
from tests.support.books import Ledger, micros
from tests.support.browser import chromium
from tests.support.live import Live, until
from tests.support.policy import START, burst, home, offer
from tests.support.visitor import Visitor

pytestmark = pytest.mark.browser

LONG_NAME = "a-long-name-" + "w" * 40
PAGES = [
    *("/", "/workloads", "/services", "/nodes", "/costs", "/costs?month=2026-01", "/datasets"),
    *("/datasets/claims", "/audit", "/workloads/tune", "/workloads/tune?task=0"),
    *(f"/workloads/{LONG_NAME}", "/workloads/ticker"),
]
TRIAL = """
echo "{\\"loss\\": $LR}" > metrics.json
echo "weights for $LR" > "model #1.pt"
echo "trained at $LR"
[ "$LR" != 0.3 ] || [ -e "$MENDED" ]
"""
# This lists the text that lies past the edge of the page or of a scrolling box, or that is an
# amount broken over two lines.
CUT_OFF = """() => {
    const cut = [], walker = document.createTreeWalker(document.querySelector("main"), 4);
    while (walker.nextNode()) {
        const node = walker.currentNode, range = document.createRange();
        if (!node.data.trim() || node.parentElement.closest("thead, option, svg")) continue;
        range.selectNodeContents(node);
        const box = node.parentElement.closest(".scroll, .tile, .card, main");
        const isOut = range.getBoundingClientRect().right > box.getBoundingClientRect().right + 1;
        const isBroken = /^-?\\$[\\d,.]+$/.test(node.data) && range.getClientRects().length > 1;
        if ((isOut && !node.parentElement.closest("pre")) || isBroken) cut.push(node.data);
    }
    return document.documentElement.scrollWidth > innerWidth ? [...cut, "the page"] : cut;
}"""


def config(speech_budget):
    rising = offer(spot_prices=[["1s", 3.6]], on_demand=4, disk_price=0.1)
    large = offer(type="h100x6", gpus="H100:6", cpus=48, on_demand=186, spot=None)
    return {
        "pools": {
            "home": home(gpus="A100:2", gpu_hour_cost=1),
            "london": burst(rising, max_gpus=1),
            "virginia": burst(large, country="US", boot_time="10m"),
        },
        "teams": {"vision": {}, "speech": {"budget": speech_budget}},
        "datasets": {
            "claims": {"tier": "uk-only", "view": "counts"},
            "counts": {"tier": "open"},
            "notes": {"tier": "uk-only"},
        },
    }


def seed(file):
    """Write January 2026, where datasets have been, and a sweep that has spent $84 this month."""
    ledger, now = Ledger(file, **config(80)), time.time()
    ledger.book("vision", 186, on_demand=400)
    ledger.book("vision", 10, hours=10, kind="owned")
    ledger.book("speech", 84, start=now, hours=0, workload="wide")
    ledger.state.facts[topics.SPENT].add(f"speech/{month_of(now)[0]}", micros(84))
    spec = WorkloadSpec(run="true", sweep={"SEED": [str(seed) for seed in range(250)]})
    job, journal = Submission("wide", "wide", "speech", spec, START), ledger.state.recorder.journal
    ended = {"ended_at": START + 300, "ended_tasks": {"failed": 1, "succeeded": 249}}
    journal.workloads["wide"] = Workload(
        job, ledger.state.facts.count("workloads"), "failed", **ended
    )
    journal.accepted.append(journal.workloads["wide"])
    for index in range(250):
        task, outcome = f"wide.{index}", "failed" if index == 7 else "succeeded"
        place = ("home", "owned", (Slot("home-0", (), 1000, 0, 0),), 0, START, True)
        times = {"started_at": START + index, "ended_at": START + index + 9, "outcome": outcome}
        journal.tasks[task] = Task(task, "wide", index, outcome, 1)
        journal.attempts[task + ".1"] = Attempt(
            task + ".1", task, "wide", 1, *place, phase="ended", **times
        )
    ledger.commit()
    abroad = ("ohio", "us-east-2", "US", False, "", "vision")
    places = [
        DatasetLocation("counts", "read", *abroad),
        DatasetLocation("notes", "staged", *abroad),
    ]
    with closing(ledger.database), ledger.database.writing() as connection:
        connection.execute(tables.installation.update(), {"currency": "USD"})
        dataset_locations.note(connection, [(place, START, None, True) for place in places])


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    live = Live(tmp_path_factory.mktemp("agrees"))
    live.home.mkdir(mode=0o700)
    seed(live.home / "burstlane.db")
    try:
        live.up(**config(80))
        vision = {"team": "vision", "datasets": [], "cpus": 1}
        tune = {"sweep": {"LR": ["0.1", "0.3"]}, "env": {"MENDED": str(live.folder / "mended")}}
        live.submit("tune", TRIAL, **tune, **vision)
        ticks = "seq 100; while sleep 0.3; do echo tick $((++n)); done"
        live.submit("ticker", ticks, **vision)
        live.submit("private", "echo rows > rows.csv", tier="on-prem", **vision)
        saving = f"trap '' TERM; echo up; until [ -e {live.folder}/saved ]; do sleep 1; done"
        live.submit("stubborn", saving, **vision)
        # What is submitted after this sweep would wait behind its queued trials.
        queued = {"sweep": {"SEED": list(range(10))}, "gpus": 1, "tier": "on-prem"}
        live.submit(LONG_NAME, "sleep 600", **queued, **vision)
        live.submit(
            "spotty", "sleep 600", gpus="A100:1", market="spot", checkpoint="auto", **vision
        )
        live.submit("large", "sleep 600", gpus="H100:6", **vision)
        live.wait("tune", "failed")
        until(lambda: "3.60" in [node["price"] for node in live.client.nodes()], every=0.3)
        until(lambda: len(live.client.nodes()) == 2, every=0.3)
        yield live
    finally:
        (live.folder / "saved").touch()
        live.close()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, live):
    visitors = []

    def visit(token=None, link=None, **options):
        client = Client(live.client.server()["url"], token) if token else live.client
        visitors.append(Visitor(browser, link or signed_in(client, "/datasets"), **options))
        visitors[-1].page.on("dialog", lambda dialog: dialog.accept())
        return visitors[-1]

    yield visit
    for visitor in visitors:
        visitor.context.close()
    faults = [fault for visitor in visitors for fault in visitor.faults]
    assert [fault for fault in faults if not re.search("status of (401|422)", fault)] == []


def tile(visitor, label):
    return visitor.page.locator(".tile", has_text=label).inner_text().split("\n")[1:]


def test_a_sweep_shows_its_record_its_trials_and_outputs_to_download(visit, live):
    visitor = visit()
    page = visitor.read("/workloads/tune")
    assert 'echo "trained at $LR"' in page and "MENDED=" in page and "LR: 0.1, 0.3" in page
    visitor.sees("#trial-0", re.compile(r"succeeded\s+0\.1\s.*0\.1", re.DOTALL))
    visitor.sees("#trial-1", re.compile(r"failed\s+0\.3"))
    visitor.page.click("#trial-0 a")
    visitor.sees("#log", "trained at 0.1")
    with visitor.page.expect_download() as started:
        visitor.page.get_by_role("link", name="model #1.pt").click()
    assert started.value.path().read_text() == "weights for 0.1\n"


def test_restricted_outputs_are_left_to_the_command_that_marks_them(visit):
    visitor = visit()
    visitor.read("/workloads/private")
    visitor.sees("#outputs", "rows.csv")
    assert "burstlane outputs" in visitor.page.inner_text("#outputs")
    assert visitor.page.locator("#outputs a").count() == 0


def test_an_early_failure_among_250_attempts_is_drawn_and_one_click_away(visit):
    visitor = visit()
    assert "50 earlier attempts" in visitor.read("/workloads/wide")
    assert visitor.page.locator("#timeline [data-word=failed]").count() == 1
    visitor.page.get_by_role("link", name="Show which").click()
    visitor.sees("#trials [aria-current]", "failed")
    assert visitor.page.locator("#trials tbody a").all_inner_texts() == ["task 7"]


def test_a_guessed_start_is_rounded_and_called_a_guess(visit, live):
    guess = r"Expected to start at home in about (\d+h|\d+m), a guess"
    assert re.search(guess, visit().read(f"/workloads/{LONG_NAME}"))
    assert re.search(guess, live.command("why", LONG_NAME).stdout)


def test_a_job_is_stopping_until_its_cancel_has_ended(visit, live):
    live.wait_for_log("stubborn", "up")
    visitor = visit()
    visitor.read("/workloads/stubborn")
    visitor.page.click("#cancel")
    visitor.sees("h1", "stopping")
    assert re.search(r"stubborn +vision +stopping", live.command("ps").stdout)
    (live.folder / "saved").touch()


def test_use_is_drawn_over_time(visit):
    visitor = visit()
    visitor.read("/workloads/ticker")
    visitor.sees("#use figure", re.compile(r"Memory mean [\d.]+ [kM]B"))
    assert visitor.page.locator("#use .area").last.evaluate("area => area.getBBox().width") > 0


def test_pools_and_nodes_show_the_price_in_force_the_disk_and_a_total(visit, live):
    for text in (visit().read("/nodes"), live.command("nodes").stdout):
        assert re.search(r"\$3\.60\s+\$0\.10", text) and "$189.70 an hour" in text
    assert Api(live.client).get("/budgets")["installation"]["per_hour"] == "189.70"


def test_the_overview_counts_booting_gpus_and_queued_trials(visit, live):
    visitor = visit()
    visitor.read("/")
    assert tile(visitor, "GPUs rented") == ["7", "1 spot, 6 on-demand; 6 booting"]
    assert tile(visitor, "Hourly burn")[0] == "$189.70"
    trials = live.client.trials(LONG_NAME)["trials"]
    assert sum(trial["state"] == "queued" for trial in trials) == 8
    assert re.search(rf"{LONG_NAME}\s+vision\s+8\s", visitor.page.inner_text("#queue"))
    waiting = sum(workload["tasks_waiting"] for workload in live.client.workloads())
    assert tile(visitor, "Tasks waiting")[0] == str(waiting) == "9"
    assert "all on-demand" in visitor.page.inner_text("#summary")


def test_a_raised_budgets_alert_has_todays_figures_its_cause_and_what_comes_next(visit, live):
    visitor = visit()
    assert "105% of its budget: $84.00 of $80.00" in visitor.read("/")
    live.up(**config(100))
    visitor.sees("#alerts", "speech has spent 84% of its budget: $84.00 of $100.00")
    alerts = visitor.page.inner_text("#alerts")
    assert "$80.00" not in alerts and "wide ($84.00 spot)" in alerts
    assert "$16.00 is neither spent nor reserved" in alerts and "home queue" in alerts
    assert "84% spent" in live.command("budgets").stdout


def test_one_teams_viewer_is_told_whose_nodes_are_shown(visit, live):
    page = visit(new_token(live.client, speech="viewer")).read("/nodes")
    assert "Nothing is rented for speech." in page and "Other teams rent 6 of the 8 GPUs" in page
    assert "vision" not in page and "$186" not in page


def test_costs_lead_to_the_statement_with_its_discount_and_a_teams_idle_time(visit, live):
    statement = Api(live.client).post("/cost/close", {"month": "2026-01", "discount": "20"})
    idle = 2 * 31 * 24 - 10
    assert Decimal(statement["total"]) == 186 + 10 + idle - 20
    visitor = visit()
    visitor.read("/costs?month=2026-01")
    assert tile(visitor, "Statement") == ["$1,654.00", "closed"]
    steps = visitor.page.locator("#steps dd").all_inner_texts()
    assert sorted(steps[1:-1]) == ["$1,478.00", "-$20.00"] and steps[0] == "$196.00"
    printed = live.command("cost", "--month", "2026-01").stdout
    assert all(amount in printed for amount in steps)
    # Only vision used the pool, so it bears all the idle time.
    visitor.read("/costs?month=2026-01&team=vision")
    assert tile(visitor, "More than on-demand") == [
        "$1,234.00",
        "$1,674.00 paid, against $440.00 all on-demand",
    ]


def test_the_audit_log_is_searched_by_a_reused_name_any_case_actor_and_day(visit, live):
    member = Client(live.client.server()["url"], new_token(live.client, "ci", vision="member"))
    spec = {"name": "twice", "run": "true", "team": "vision", "gpus": "H100:6", "datasets": []}
    member.cancel(live.client.submit(spec)["id"])
    newer = live.client.submit(spec)["id"]
    until(lambda: live.client.workload(newer))
    visitor, today = visit(), time.strftime("%Y-%m-%d", time.gmtime())
    found = visitor.read(f"/audit?workload=twice&action=Cancel&actor=CI&until={today}")
    assert re.search(r"\d\d \w{3} 20\d\d .*\tcancel\ttoken:ci:.*twice cancelled", found)
    for narrower in ("actor=nobody", "until=2026-01-31", "since=2999-01-01"):
        assert "No entry matches" in visitor.read(f"/audit?workload=twice&{narrower}")
    assert "is not a day" in visitor.read("/audit?since=yesterday")
    rows = live.json("audit", "--workload", "twice", "--action", "Cancel", "--actor", "CI")
    assert [row["message"] for row in rows] == ["twice cancelled"]
    member.cancel(newer)


def test_datasets_flag_a_breach_and_give_each_rows_own_tier(visit):
    visitor = visit()
    listing = visitor.read("/datasets")
    assert "notes lies outside its tier in 1 place" in listing
    assert re.search(r"notes\t.*outside in 1 place, 1 to remove", listing)
    assert re.search(r"inside\tcounts a view\topen\t.*US", visitor.read("/datasets/claims"))


@pytest.mark.parametrize(("medium", "width"), [("screen", 390), ("print", 718)])
def test_nothing_is_cut_off_on_a_phone_or_on_paper(visit, medium, width):
    visitor = visit(viewport={"width": width, "height": 800})
    visitor.page.emulate_media(media=medium)
    for path in PAGES:
        visitor.read(path)
        if "tune" in path or LONG_NAME in path:
            visitor.sees("#trials", "task 1")
        assert visitor.page.evaluate(CUT_OFF) == [], path
        if medium == "print" and (folder := os.environ.get("SCREENSHOTS")):
            visitor.page.pdf(path=Path(folder, f"{path.replace('/', '_')}.pdf"), format="A4")
    assert visitor.page.locator("#pause").is_visible() == (medium == "screen")


def test_a_refresh_between_press_and_release_swallows_no_click(visit):
    visitor = visit()
    page = visitor.page
    visitor.read("/workloads")
    link = page.get_by_role("link", name="ticker")
    link.evaluate("link => { window.aimedAt = link }")
    visitor.refresh()
    assert link.evaluate("link => link === window.aimedAt")
    link.hover()
    page.mouse.down()
    with page.expect_request_finished():
        page.evaluate("void refresh({parts: true})")
    page.mouse.up()
    visitor.sees("h1", "ticker")


def test_a_scrolled_log_and_selected_text_hold_still_and_say_so(visit):
    visitor = visit()
    page = visitor.page
    visitor.read("/workloads/ticker")
    visitor.sees("#log", "tick")
    page.evaluate("document.getElementById('log').scrollTop = 200")
    before = page.inner_text("#log")
    visitor.sees("#held", "The log has more")
    visitor.refresh()
    assert (page.inner_text("#log"), page.evaluate("byId('log').scrollTop")) == (before, 200)
    page.evaluate("document.getElementById('log').scrollTop = 1e6")
    visitor.sees("#log", f"tick {before.count('tick') + 1}")
    page.locator("h1").select_text()
    visitor.sees("#held", "selected text")
    assert "ticker" in page.evaluate("getSelection().toString()")
    page.evaluate("getSelection().removeAllRanges()")
    visitor.refresh()
    assert page.locator("#held").is_hidden()


def test_an_older_tab_works_after_a_second_sign_in_and_its_errors_stay(visit, live):
    spec = {"name": "doomed", "run": "true", "team": "vision", "gpus": 1, "tier": "on-prem"}
    live.client.submit(spec)
    visitor = visit()
    visitor.read("/workloads/doomed")
    visitor.context.new_page().goto(signed_in(live.client, "/datasets"))
    visitor.page.bring_to_front()
    visitor.page.click("#cancel")
    visitor.sees("h1", "cancelled")
    # A retry of this job would be accepted, so the refusal is put in its place.
    refusal = {"status": 422, "json": {"error": "It can't run here."}}
    visitor.page.route("**/retry", lambda route: route.fulfill(**refusal))
    visitor.page.click("#retry")
    visitor.sees("#failure", "It can't run here.")
    visitor.refresh()
    assert visitor.page.locator("#failure").is_visible()
    visitor.page.click("#dismiss")
    visitor.page.click("#sign-out")
    visitor.sees("h1", "Sign in")


def test_a_token_signs_in_and_a_revoked_tab_is_refused_once(visit, live):
    made = Api(live.client).post("/tokens", {"name": "leaver", "roles": {"vision": "viewer"}})
    visitor = visit(link=live.client.server()["url"] + "/workloads/ticker")
    visitor.page.fill("#token", "blt_mistyped")
    visitor.page.keyboard.press("Enter")
    visitor.sees("#failure", "valid token")
    visitor.page.fill("#token", made["token"])
    visitor.page.keyboard.press("Enter")
    visitor.sees("#log", "tick")
    Api(live.client).delete(f"/tokens/{made['id']}")
    visitor.sees("#trouble", "Your sign-in has ended")

    def refusals():
        return Api(live.client).get("/audit", action="sign-in-refused", actor="leaver")

    before = len(refusals())
    for _ in range(3):
        visitor.refresh()
    assert 1 <= before == len(refusals())


def test_retry_runs_the_failed_trial_again(visit, live):
    (live.folder / "mended").touch()
    live.client.cancel(LONG_NAME)
    visitor = visit()
    visitor.read("/workloads/tune")
    visitor.page.click("#retry-failed")
    visitor.sees("#summary", "It is a retry of")
    visitor.sees("h1", "succeeded")
    assert [attempt["task"] for attempt in live.attempts("tune")] == [1]
