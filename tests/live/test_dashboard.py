"""These tests open each page in headless Chromium, on a live server with every kind of workload."""

import csv
import json
import re
import signal
import subprocess
import sys

import pytest

from burstlane.cli.commands.work.dashboard import signed_in
from burstlane.client import Client
from tests.support.access import new_token
from tests.support.browser import chromium
from tests.support.live import Live, until
from tests.support.policy import burst, home, offer
from tests.support.queues import REDIS_PASSWORD, RedisProducer
from tests.support.visitor import Visitor

pytestmark = pytest.mark.browser

HTML = """<img src=x onerror="document.title='run'"></pre><script>document.title='run'</script>"""
PAGES = ["/", "/workloads", "/services", "/nodes", "/costs", "/datasets", "/audit"]
TRAINER = """
import os, time
from burstlane.checkpoint import Checkpointer

attempt = os.environ["BURSTLANE_ATTEMPT"]
with Checkpointer() as checkpoints:
    found = checkpoints.restore()
    for step in range(found.step + 1 if found else 1, 10_000):
        checkpoints.save(step, {"step": step})
        print(f"\\x1b[32mstep {step}\\x1b[0m of attempt {attempt}", flush=True)
        time.sleep(0.3 if step < 3 else 2)
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def live(tmp_path_factory, redis_url):
    live = Live(tmp_path_factory.mktemp("dashboard"))
    (live.folder / "claims.csv").write_text("rows")
    live.env["BURSTLANE_SECRET_QUEUE_PASSWORD"] = REDIS_PASSWORD
    claims = {"tier": "uk-only", "size": "2GB", "copies": {"home": "claims.csv"}, "teams": "vision"}
    london = burst(offer(), offer(type="cpu", gpus=0, on_demand=0.4, spot=None), max_gpus=1)
    try:
        live.up(
            pools={"home": home(gpus="A100:2", gpu_hour_cost=0.9), "london": london},
            teams={"vision": {"budget": 50}, "speech": {"budget": 0.5, "alerts_only": True}},
            datasets={"claims": claims},
        )
        vision = {"team": "vision", "datasets": ["claims"], "gpus": 1}
        live.wait(live.submit("prepare", "true", **vision))
        hostile = {"env": {"TEXT": HTML}, "team": "speech", "datasets": [], "gpus": 1}
        live.wait(live.submit("hostile", 'echo "$TEXT"; exit 3', **hostile), "failed")
        serve = "exec python -m http.server --bind 127.0.0.1 $PORT"
        service = {"kind": "service", "slo": {"p95": 5}, "replicas": {"min": 2, "max": 4}}
        live.submit("chat", serve, **vision | service | {"gpu_memory": "1GB"})
        until(lambda: live.client.workload("chat")["replicas"]["ready"] == 2)
        queue = RedisProducer(redis_url, "stream")
        live.submit("agents", "sleep 600", kind="worker", queue=queue.spec, team="vision")
        queue.send("one")
        spot = {"team": "speech", "datasets": [], "gpus": 1, "market": "spot", "checkpoint": "auto"}
        live.submit("train", "python train.py", {"train.py": TRAINER}, **spot)
        live.wait_for_log("train", "step 3")
        live.reclaim("train")
        live.wait_for_log("train", "attempt 2")
        live.submit("waiting", "true", **vision)
        yield live
    finally:
        live.close()


@pytest.fixture
def visit(browser, live):
    visitors = []

    def visit(token=None, link=None, **options):
        client = Client(live.client.server()["url"], token) if token else live.client
        visitors.append(Visitor(browser, link or signed_in(client), **options))
        return visitors[-1]

    yield visit
    for visitor in visitors:
        visitor.context.close()
    assert [fault for opened in visitors for fault in opened.faults] == []


def test_each_page_shows_what_is_going_on(visit):
    expected = {
        "/": ["2\nof 2 owned", "1 spot, 0 on-demand", "waiting", "$50.00", "to be overrun"],
        "/workloads": ["prepare\tsucceeded", "hostile\tfailed", "waiting\tqueued", "spot london"],
        "/workloads/train": ["reclaimed", "attempt 2", "chosen\tlondon", "refused\thome"],
        "/workloads/waiting": ["Place 1 of 1", "cap", "Tier: uk-only"],
        "/workloads/chat": ["2 of 2 ready", "replicas.min is 2"],
        "/services": ["p95 latency", "threshold 5 s", "home 2", "Messages waiting\n1", "0 → 1"],
        "/nodes": ["2 of 2 GPUs in use", "Lease ends", "spot"],
        "/costs": ["vision", "speech", "Unit costs", "run"],
        "/datasets": ["claims\tuk-only\t2 GB\thome"],
        "/datasets/claims": ["inside", "read", "GB"],
        "/audit": ["sign-in", "allocate"],
    }
    visitor = visit()
    for path, texts in expected.items():
        page = visitor.read(path)
        assert [text for text in texts if text not in page] == [], page
    visitor.read("/workloads/train")
    assert visitor.page.locator("#timeline .checkpoint").count() >= 2
    assert visitor.page.locator("#timeline .cut").count() == 1


def test_on_a_phone_in_the_dark_nothing_overflows(visit):
    visitor = visit(viewport={"width": 360, "height": 740}, color_scheme="dark")
    for path in [*PAGES, "/workloads/train", "/datasets/claims"]:
        visitor.read(path)
        assert visitor.page.evaluate("document.documentElement.scrollWidth") == 360, path

    def brightness():
        colour = visitor.page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0])

    assert brightness() < 50
    visitor.page.click("#theme")
    visitor.page.reload()
    assert brightness() > 200


def test_users_text_stays_text(visit, live):
    assert "not a valid name" in live.command("submit", "--name", HTML, "--", "x", expect=2).stderr
    # A name can't hold markup, but a job's own words reach its page, its alerts and the audit log.
    spec = {"team": "speech", "datasets": [], "paths": ["/" + HTML.replace("/", "")]}
    quoted = spec["paths"][0][1:]
    live.submit("quoted", "sleep 600", **spec)
    visitor = visit()
    visitor.read("/workloads/hostile")
    visitor.sees("#log", HTML)
    assert quoted in visitor.read("/workloads/quoted")
    assert visitor.page.locator("main img, main script").count() == 0
    visitor.page.goto("/workloads")
    visitor.page.fill("[name=search]", HTML)
    visitor.page.keyboard.press("Enter")
    visitor.sees("main", "Nothing matches")
    assert visitor.page.input_value("[name=search]") == HTML and visitor.page.title() != "run"
    live.client.cancel("quoted")
    policy = visitor.page.reload().headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_by_keyboard_alone_a_job_is_found_followed_and_cancelled(visit, live):
    run = "while sleep 0.2; do echo tick $((++n)); done"
    live.submit("ticker", run, team="speech", datasets=[])
    visitor = visit()
    page = visitor.page

    def tab_to(text):
        for _ in range(40):
            page.keyboard.press("Tab")
            if (
                page.evaluate("document.activeElement.name || document.activeElement.innerText")
                == text
            ):
                return
        pytest.fail(f"{text} can't be reached")

    for stop, typed in (("Workloads", ""), ("search", "ICKE"), ("ticker", "")):
        tab_to(stop)
        page.keyboard.type(typed)
        with page.expect_navigation():
            page.keyboard.press("Enter")
    visitor.sees("#log", "tick")
    visitor.sees("#log", f"tick {page.inner_text('#log').count('tick') + 5}")
    ticks = list(map(int, page.inner_text("#log").split()[1::2]))
    assert ticks == list(range(1, len(ticks) + 1))
    tab_to("Cancel")
    before = page.inner_text("#summary")
    until(lambda: page.inner_text("#summary") != before)
    page.on("dialog", lambda dialog: dialog.accept())
    page.keyboard.press("Enter")
    visitor.sees("h1", "cancelled")


def test_a_viewer_sees_their_team_and_changes_nothing(visit, live):
    visitor = visit(new_token(live.client, "guest", speech="viewer"))
    for path in PAGES:
        assert not re.search("vision|claims|chat|prepare", visitor.read(path)), path
    assert "Cancel" not in visitor.read("/workloads/train")
    request, csrf = (
        visitor.context.request,
        visitor.page.get_attribute("[name=csrf-token]", "content"),
    )
    assert request.post("/v1/workloads/train/cancel", headers={"X-CSRF-Token": csrf}).status == 403
    assert [request.get(path).status for path in ("/workloads/chat", "/datasets/claims")] == [
        404,
        403,
    ]


def test_a_cookie_alone_changes_nothing_and_signing_out_ends_it(visit, live):
    visitor = visit()
    assert visitor.context.request.post("/v1/workloads/train/cancel").status == 403
    visitor.page.click("#sign-out")
    visitor.sees("main", "burstlane dashboard")
    assert all("401" in fault for fault in visitor.faults)
    visitor.faults.clear()
    assert live.client.workload("train")["state"] == "running"


def test_downloads(visit):
    visitor = visit()
    visitor.read("/costs")
    for name, column in (
        ("Statement", "team"),
        ("Daily breakdown", "team"),
        ("FOCUS", "SubAccountName"),
    ):
        with visitor.page.expect_download() as started:
            visitor.page.get_by_role("link", name=name).click()
        rows = csv.DictReader(started.value.path().read_text().splitlines())
        assert {"vision", "speech"} <= {row[column] for row in rows}


def test_paging(visit, live):
    for _ in range(60):
        live.client.submit({"name": "many", "run": "true", "team": "vision", "gpus": 1})
    visitor = visit()
    assert visitor.read("/workloads?search=many").count("many") == 50
    with visitor.page.expect_navigation():
        visitor.page.click("[rel=next]")
    assert visitor.page.inner_text("tbody").count("many") == 10


def test_an_empty_installation_says_what_to_do(visit, tmp_path):
    empty = Live(tmp_path)
    try:
        visitor = visit(
            link=empty.json("dashboard")["url"], viewport={"width": 1100, "height": 700}
        )
        hints = ["burstlane run", "burstlane run", "kind: service", "home", "gpu_hour_cost", "tier"]
        for path, hint in zip(PAGES, hints, strict=False):
            assert hint in visitor.read(path), path
        visitor.context.close()
    finally:
        empty.close()


def test_the_demos_link_leads_through_every_page(visit):
    command = [sys.executable, "-m", "burstlane", "demo", "--json", "--stay"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as demo:
        try:
            links = (link[0] for line in demo.stderr if (link := re.search(r"http://\S+", line)))
            visitor = visit(link=next(links), viewport={"width": 1200, "height": 800})
            visitor.sees("#summary", re.compile("[1-9] spot"))
            next(links)
            for path in [*PAGES, "/workloads/sweep", "/datasets/claims", "/workloads/train"]:
                visitor.read(path)
            visitor.sees("#timeline", "reclaimed")
            visitor.context.close()
        finally:
            demo.send_signal(signal.SIGINT)
        assert json.load(demo.stdout)["identical"]
    assert demo.returncode == 0
