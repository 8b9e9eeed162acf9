"""A real Prometheus scrapes a server that has done some work."""

import json
import re
import subprocess
from contextlib import suppress
from urllib.parse import urlencode, urlsplit
from urllib.request import Request, urlopen

import pytest
import yaml

from burstlane.client._api import Api
from tests.support.access import new_token
from tests.support.live import Live, until
from tests.support.parts import REPOSITORY
from tests.support.programs import prometheus

pytestmark = pytest.mark.queue

MONITORING = REPOSITORY / "monitoring"
RULES = yaml.safe_load((MONITORING / "rules.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((MONITORING / "grafana.json").read_text())["panels"]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """One job runs at home, one on spot, one waits, and one has ended."""
    live = Live(tmp_path_factory.mktemp("monitoring"))
    live.env |= {"BURSTLANE_LOG_FORMAT": "json", "BURSTLANE_LOG_LEVEL": "info"}
    live.up(budget=500, teams={"vision": {"budget": 100, "gpu_quota": 2}})
    live.wait(live.submit("done", "true"))
    for name in ("first", "second"):
        live.submit(name, "echo up; sleep 600", gpus=1, market="spot", checkpoint="auto")
        live.wait_for_log(name, "up")
    live.submit("third", "true", gpus=1)
    live.url = live.client.server()["url"]
    live.token = new_token(live.client, "prometheus", **{"*": "viewer"})
    yield live
    live.close()


@pytest.fixture(scope="module")
def query(live):
    def query(expression):
        with urlopen(f"{url}/api/v1/query?{urlencode({'query': expression})}") as reply:
            return [float(series["value"][1]) for series in json.load(reply)["data"]["result"]]

    def scraped():
        with suppress(OSError):
            return query("up") == [1]

    job = {
        "job_name": "burstlane",
        "scrape_interval": "1s",
        "authorization": {"credentials": live.token},
        "static_configs": [{"targets": [urlsplit(live.url).netloc]}],
    }
    config = {"scrape_configs": [job], "rule_files": [str(MONITORING / "rules.yml")]}
    (live.folder / "prometheus.yml").write_text(json.dumps(config))
    with prometheus(live.folder / "prometheus.yml") as url:
        until(scraped)
        yield query


def read(live, path):
    request = Request(live.url + path, headers={"Authorization": f"Bearer {live.token}"})
    with urlopen(request) as reply:
        return reply.read().decode()


@pytest.fixture(scope="module")
def exposed(live):
    return read(live, "/metrics")


def test_prometheus_sees_what_is_going_on(query):
    expected = {
        'burstlane_gpus_in_use{market="owned"}': 1,
        'burstlane_gpus_in_use{market="spot"}': 1,
        'burstlane_queued_tasks{team="vision"}': 1,
        'burstlane_wait_seconds_count{team="vision"}': 3,
        'burstlane_attempts_ended_total{pool="home",outcome="succeeded"}': 1,
        'burstlane_team_budget{team="vision"}': 100,
        "burstlane_budget": 500,
        "burstlane_renting_stopped": 0,
        "burstlane_team_spend_per_hour > bool 0": 1,
        "burstlane_loop_seconds_count > bool 0": 1,
    }
    assert {name: query(name) for name in expected} == {
        name: [value] for name, value in expected.items()
    }


def test_every_rule_and_panel_is_a_valid_query_of_metrics_that_exist(query, exposed):
    names = set(re.findall(r"(?m)^(?:# TYPE )?(burstlane_\w+)", exposed))
    for expression in [*RULES, *(target for panel in PANELS for target in panel["targets"])]:
        query(expression["expr"])
        assert set() < set(re.findall(r"burstlane_\w+", expression["expr"])) <= names, expression[
            "expr"
        ]


def test_promtool_passes_the_metrics_and_the_rules(exposed):
    def promtool(*words, text=""):
        return subprocess.run(["promtool", *words], input=text, capture_output=True, text=True)

    # This one is known by its name in hours.
    hours = 'burstlane_spot_interruptions_per_1000_gpu_hours use base unit "seconds" instead of'
    (remark,) = promtool("check", "metrics", text=exposed).stderr.splitlines()
    assert remark.startswith(hours)
    done = promtool("test", "rules", MONITORING / "rules.test.yml")
    assert done.returncode == 0, done.stdout + done.stderr
    tested = set(re.findall(r"alertname: (\w+)", (MONITORING / "rules.test.yml").read_text()))
    assert tested == {rule["alert"] for rule in RULES}


def test_no_label_grows_with_the_work(live, exposed):
    names = {
        workload[key]
        for workload in live.client.workloads(ended_too=True)
        for key in ("id", "name")
    }
    names |= {node["id"] for node in live.client.nodes()}
    assert len(names) == 9 and names.isdisjoint(re.findall(r'="([^"]*)"', exposed))


def test_the_log_is_json_with_fields_to_filter_on(live):
    lines = [json.loads(line) for line in (live.home / "server.log").read_text().splitlines()]
    about = [line for line in lines if line.get("workload") == live.client.workload("done")["id"]]
    assert {"submit", "allocate"} <= {line["action"] for line in about}
    assert {(line["team"], line["level"]) for line in about} == {("vision", "info")}


def test_an_emergency_stop_shows_until_it_is_lifted(live):
    """Last, since it ends the rented node."""

    def shown():
        return "_renting_stopped 1.0" in read(live, "/metrics"), "emerg" in read(live, "/")

    Api(live.client).post("/nodes/release", {"all": True, "at_once": False})
    assert shown() == (True, True)
    Api(live.client).post("/nodes/resume")
    assert shown() == (False, False)
