"""These tests run services with real processes, a real gateway and the sandbox cloud."""

import re
import shutil
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from importlib.util import find_spec

import pytest

from burstlane.cli.commands.work.dashboard import signed_in
from burstlane.client._api import Api
from burstlane.gateway import embedded
from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import InputError
from burstlane.model.wire.readings import EngineReader
from tests.support.browser import chromium
from tests.support.live import until
from tests.support.llama import Callers
from tests.support.parts import REPOSITORY, missing
from tests.support.policy import burst, home, offer
from tests.support.replicas import opener, submit_service, wait_for_replicas
from tests.support.visitor import Visitor

pytestmark = pytest.mark.slow


def test_from_zero_through_a_reclaim_and_a_cancel_no_reply_is_cut(live, tmp_path):
    live.up(pools={"home": home(), "london": burst(notice=120, idle_timeout=1)})
    live.submit("deaf", "sleep 600", kind="service", start_timeout="0.2s")
    submit_service(
        live, "chat", gpus=1, cpus=1, replicas={"min": 0, "max": 2}, market="spot", concurrency=64
    )
    with pytest.raises(InputError, match="has a service named 'chat'"):
        submit_service(live, "Chat", public=True)
    call = opener(live, "chat")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(live.client.workload("chat")["url"])
    with ThreadPoolExecutor(60) as callers:
        assert list(callers.map(lambda _: call().read(), range(60))) == [b"home\n"] * 60
    assert len(live.attempts("chat")) <= 2

    # Again, with a schedule that asks for a second replica now. Home has room for one.
    event = {"at": datetime.now(UTC).isoformat(), "duration": "1h", "replicas": 2}
    live.client.cancel("chat")
    live.wait("chat", "cancelled")
    keys = {"replicas": {"min": 1, "max": 2}, "schedule": [event], "concurrency": 1}
    submit_service(live, "chat", gpus=1, cpus=1, market="spot", **keys)
    wait_for_replicas(live, "chat", 2)
    first, second = tmp_path / "first", tmp_path / "second"
    at_home = call(f"/until{second}")
    away = call(f"/until{first}")
    assert (at_home.readline(), away.readline()) == (b"home\n", b"london\n")

    live.reclaim("chat")
    until(lambda: len(live.attempts("chat")) == 3)
    assert [(attempt["market"], attempt["ended"]) for attempt in live.attempts("chat")[1:]] == [
        ("spot", None),
        ("on-demand", None),
    ]
    first.touch()
    assert away.read() == b"the end\n"
    until(lambda: live.attempts("chat")[1]["state"] == "reclaimed")

    live.client.cancel("chat")
    until(lambda: live.attempts("chat")[2]["ended"])
    second.touch()
    assert at_home.read() == b"the end\n"
    live.wait("chat", "cancelled")
    assert "listen on $BURSTLANE_HOST and $PORT" in live.wait("deaf", "failed")["message"]
    live.command("down")
    assert embedded.url(AppFolder(str(live.home))) is None


def test_submitting_a_live_name_again_says_what_it_replaces(live):
    live.up(pools={"home": home()})
    file = live.folder / "idle.yaml"
    file.write_text("{kind: service, replicas: {min: 0}, run: sleep 600}")
    first = live.json("submit", file)
    assert first["warnings"] == []
    live.client.workload("idle")
    assert f"It replaces {first['id']}" in live.command("submit", file).stderr


def test_an_update_is_stopped_by_its_id_or_a_rollback_and_a_service_by_its_name(live):
    def stuck_update():
        version = live.submit("chat", "sleep 600", kind="service", cpus=0.1, grace=0)
        until(lambda: live.attempts(version))
        return version

    live.up(pools={"home": home()})
    first = submit_service(live, "chat", cpus=0.1, model="small")
    wait_for_replicas(live, "chat", 1)
    said = live.command("why", "chat").stdout
    assert re.search(r"Replica 0 started in home: node .*, code .*, load .*\nThe phase to", said)
    with pytest.raises(InputError, match="Another service has the model 'small'"):
        submit_service(live, "rival", model="small")
    for name, words in (("small", "A key names its service, 'chat'"), ("a/b", "not a valid name")):
        assert words in live.command("token", "create", "app", "--calls", name, expect=2).stderr
    with pytest.raises(InputError, match="/v1 is for all models"):
        submit_service(live, "V1")
    with pytest.raises(InputError, match="no earlier version"):
        live.client.rollback("chat")
    live.wait(live.client.cancel(stuck_update())["id"], "cancelled")
    second = stuck_update()
    assert live.client.rollback("chat")["id"] == first
    live.wait(second, "cancelled")
    assert opener(live, "chat")().read() == b"home\n"
    third = stuck_update()
    assert "Older work" not in live.command("cancel", "chat").stderr
    live.wait(first, "cancelled")
    live.wait(third, "cancelled")


@pytest.mark.browser
def test_a_services_page_shows_each_start_and_stops_an_update(live):
    live.up(pools={"home": home()})
    first = submit_service(live, "chat", cpus=0.1, replicas=2)
    wait_for_replicas(live, "chat", 2)
    with chromium() as browser:
        visitor = Visitor(browser, signed_in(live.client))
        assert "Stop the update" not in visitor.read("/workloads/chat")
        starts = visitor.page.inner_text("#starts")
        assert len(re.findall(r"node\s.*?code\s.*?load\s", starts, re.DOTALL)) == 2
        update = live.submit("chat", "sleep 600", kind="service", cpus=0.1, grace=0)
        visitor.read(f"/workloads/{update}")
        visitor.page.on("dialog", lambda dialog: dialog.accept())
        visitor.page.click("#stop-update")
        visitor.sees("h1", "cancelled")
        assert not visitor.faults
    assert live.client.workload("chat")["id"] == first
    assert opener(live, "chat")().read() == b"home\n"


@pytest.mark.browser
def test_a_dialog_that_was_open_while_the_versions_moved_acts_only_on_those_shown(live, tmp_path):
    def doomed_update():
        """Return an update, and a function that makes it fail by itself."""
        doom = tmp_path / f"doom-{len(live.client.workloads(ended_too=True))}"
        run = f"until [ -e {doom} ]; do sleep 0.05; done; exit 1"
        version = live.submit("chat", run, kind="service", cpus=0.1, grace=0, retries=0)
        return version, lambda: (doom.touch(), live.wait(version, "failed"))

    def confirm(button, meanwhile):
        visitor.read("/workloads/chat")
        visitor.page.once("dialog", lambda dialog: (meanwhile(), dialog.accept()))
        with visitor.page.expect_response(lambda reply: reply.request.method == "POST"):
            visitor.page.click(button)

    def live_ids():
        return [workload["id"] for workload in live.client.workloads()]

    live.up(pools={"home": home()})
    first = submit_service(live, "chat", cpus=0.1)
    wait_for_replicas(live, "chat", 1)
    second = submit_service(live, "chat", cpus=0.1)
    live.wait(first)
    with chromium() as browser:
        visitor = Visitor(browser, signed_in(live.client))
        third, fail = doomed_update()
        confirm("#stop-update", fail)
        visitor.sees("#failure", f"to {third} has already stopped, and {second} goes on")
        assert f"rollback {second}" in live.command("rollback", "chat", expect=2).stderr
        with pytest.raises(InputError, match="has already stopped"):
            live.client.rollback(third)
        assert live_ids() == [second]

        later = []
        confirm("#cancel", lambda: later.extend(doomed_update()))
        visitor.sees("#failure", "Nothing was cancelled")
        fourth, fail = later
        assert live_ids() == [second, fourth]
        confirm("#cancel", fail)
        live.wait(second, "cancelled")


def test_two_real_models_behind_one_url_overflow_update_and_roll_back(live):
    from openai import NotFoundError, OpenAI

    live.env["PATH"] += f":{REPOSITORY}/.tools/llama/bin"
    if not (shutil.which("llama-server", path=live.env["PATH"]) and find_spec("gguf")):
        missing("llama.cpp (run scripts/install-llama.sh), or the gguf package")
    example = shutil.copytree(REPOSITORY / "examples/llm-service", live.folder / "example")
    with (example / "service.yaml").open("a") as file:
        file.write("scaling: {cooldown: 5s}\n")
    cpu_node = offer(type="c2", gpus=0, cpus=2)
    live.up(pools={"home": home(gpus=0, cpus=1), "london": burst(cpu_node, idle_timeout=1)})
    live.command("submit", example / "service.yaml")
    [listed] = live.json("ps")
    url = listed["url"].removesuffix("/chat")
    key = live.command("token", "create", "app", "--calls", "chat,second").stdout.strip()
    callers = Callers(url, key, 6)
    try:
        wait_for_replicas(live, "chat", 2, 400)
        callers.wait_for(4)
        live.kill_server()
        callers.wait_for(8)
        live.up()
        callers.wait_for(2)
    finally:
        callers.stop()
    assert not callers.errors and all("Paris" in reply for reply in callers.replies)
    until(lambda: not live.client.nodes(), 400)
    reading = EngineReader().read(opener(live, "chat")("/metrics").read().decode())
    assert (reading["waiting"], reading["running"]) == (0, 0)
    assert [
        (attempt["pool"], attempt["market"], attempt["state"]) for attempt in live.attempts("chat")
    ] == [
        ("home", "owned", "running"),
        ("london", "on-demand", "retired"),
    ]

    def counted(unit):
        lines = Api(live.client).get("/cost/units")
        return {line["place"]: line["count"] for line in lines if line["unit"] == unit}

    # Every request is in the books once, those made while the controller was down included.
    made = len(callers.replies) + 1
    until(lambda: round(sum(counted("1,000 inferences").values()) * 1000) == made)
    assert counted("million tokens").keys() == {"home", "burst"}

    def submit_second(alias):
        run = f"llama-server --model {weights} --alias {alias} --port $PORT -c 512 --threads 1"
        keys = {"model": "other", "health": "/health", "cpus": 1, "replicas": {"min": 0}}
        return live.submit("second", run, kind="service", **keys)

    def answers_as():
        return client.chat.completions.create(model="other", messages=hello, max_tokens=1).model

    # The rented node's copy goes with that node.
    [weights] = (live.home / "caches/home/home").rglob("model.gguf")
    client = OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=300)
    hello, first = [{"role": "user", "content": "Hello"}], submit_second("first")
    assert answers_as() == "first"
    assert [model.id for model in client.models.list()] == ["other", "smollm2"]
    with pytest.raises(NotFoundError, match="no model 'third'"):
        client.chat.completions.create(model="third", messages=hello)
    callers = Callers(url, key, 1, "other", pause_s=2)
    try:
        updated = submit_second("updated")
        live.wait(first)
        assert answers_as() == "updated"
        live.command("rollback", "second")
        live.wait(updated)
        assert answers_as() == "first"
    finally:
        callers.stop()
    assert not callers.errors and all("Paris" in reply for reply in callers.replies)
    used = {(row["service"], row["key"]): row for row in live.json("cost", "keys")}
    name = f"app:{live.json('token', 'list')[0]['id']}"
    assert used["chat", name]["requests"] == made - 1 and float(used["chat", name]["cost"]) > 0
    assert used["chat", None]["requests"] == 1 and used["second", name]["tokens"] > 0
