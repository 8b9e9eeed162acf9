"""These tests run `burstlane doctor` as an operator does."""

import io
import json
from argparse import Namespace
from types import SimpleNamespace

import pytest

from burstlane.cli.commands.admin.doctor.command import _agrees, _probe, _stop_if_idle
from burstlane.cli.embedded import is_up
from burstlane.model.api.doctor import finding
from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import InputError
from tests.support import aws
from tests.support.live import until
from tests.support.policy import burst, home, offer
from tests.support.slurm import OTHER_USER

DATASETS = {"claims": {"tier": "uk-only"}}


def doctor(live, *words, expect=0):
    report = json.loads(live.command("doctor", "--json", *words, expect=expect).stdout)
    assert all(
        found["fix"] for found in report["findings"] if found["level"] in ("warning", "failure")
    )
    return report, {(found["pool"], found["check"]): found for found in report["findings"]}


@pytest.mark.slow
def test_with_no_config_it_runs_a_job_passes_and_leaves_no_server(live):
    printed = live.command("doctor").stdout

    assert "For the platform team" in printed and "A job ran" in printed and "0 failed" in printed
    assert not is_up(AppFolder(str(live.home)))


@pytest.mark.slow
def test_a_node_joins_and_leaves_and_one_that_never_joins_closes_its_pool_until_mended(live):
    broken = burst(offer(cpus=4), lease="10m", boot_time="1h")
    pools = {"home": home(cpus=2), "london": burst(), "slough": broken}
    live.up(pools=pools, datasets=DATASETS, teams={"vision": {"gpu_quota": 1}, "speech": {}})

    report, found = doctor(live, "--pool", "home", "--pool", "london")
    assert "joined, ran a job and left" in found["london", "node"]["detail"]
    assert live.client.nodes() == [] and len(live.bill()["vms"]) == 1
    levels = {key: result["level"] for key, result in found.items()}
    assert levels["london", "audit"] == levels[None, "team-quota"] == "ok"
    assert levels["home", "cpus-per-gpu"] == "warning" and levels["slough", "node"] == "skipped"

    report, found = doctor(live, "--pool", "slough", "--timeout", "2s", expect=1)
    assert report["closed_to_restricted_data"] == ["slough"]
    live.command("down")
    live.up()
    work = {"name": "a", "run": "true", "gpus": 1, "team": "speech"}
    refused = {
        datasets: {
            option["pool"]
            for option in live.client.dry_run(work | {"datasets": [*datasets]})[0]["options"]
            if "node check has failed" in option["detail"]
        }
        for datasets in ((), ("claims",))
    }
    assert refused == {(): set(), ("claims",): {"slough"}}
    assert "earlier run" in doctor(live, "--no-jobs", expect=1)[1]["slough", "node"]["detail"]

    live.up(pools=pools | {"slough": burst()}, datasets=DATASETS, teams={"vision": {}})
    assert doctor(live, "--pool", "slough")[0]["closed_to_restricted_data"] == []
    assert "no pool named 'slogh'" in live.command("doctor", "--pool", "slogh", expect=2).stderr


@pytest.mark.kubernetes
def test_it_catches_a_cluster_that_accepts_network_policies_and_enforces_none(kubernetes_cluster):
    cluster = kubernetes_cluster
    for team in ("vision", "speech"):
        policy = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
        policy["metadata"] = {"name": "shut", "namespace": f"burstlane-{team}"}
        policy["spec"] = {"podSelector": {}, "policyTypes": ["Ingress"]}
        (file := cluster.folder / f"{team}.json").write_text(json.dumps(policy))
        cluster.lab.kubectl("apply", "-f", str(file))
    rented = burst(offer(memory="8GB"), **cluster.burst)
    config = {"teams": {"vision": {}, "speech": {}}, "datasets": DATASETS}
    config["pools"] = cluster.config["pools"] | {"london": rented}
    config["server"] = cluster.config["server"] | {"country": "GB"}
    live = cluster.live.up(**cluster.config | config)
    until(lambda: len(live.client.nodes(owned_too=True)) == 2)

    try:
        report, found = doctor(live, expect=1)
    finally:
        for team in ("vision", "speech"):
            cluster.lab.kubectl("delete", "-f", str(cluster.folder / f"{team}.json"))

    failures = [key for key, result in found.items() if result["level"] == "failure"]
    assert failures == [("home", "isolation")]
    caught = found["home", "isolation"]
    assert caught["group"] == "security" and "NetworkPolicy" in caught["fix"]
    assert found["home", "job"]["level"] == "ok"
    # Nobody was there to agree to it.
    assert found["london", "node"]["level"] == "skipped" and live.bill()["vms"] == []
    assert report["closed_to_restricted_data"] == ["home", "london"]
    with pytest.raises(InputError, match="isolation check has failed"):
        live.submit("restricted", "true", team="vision", datasets="claims")


@pytest.mark.parametrize(("typed", "agreed"), [("y\n", True), ("\n", False), ("", False)])
def test_it_names_the_price_and_rents_only_on_a_yes(monkeypatch, capsys, typed, agreed):
    terminal = io.StringIO(typed)
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", terminal)

    assert _agrees({"name": "london", "price": "2.50"}, "GBP") is agreed
    assert "2.50 GBP an hour and for at most 7.50" in capsys.readouterr().err


def test_nothing_is_rented_while_the_bridge_is_down_even_on_a_yes():
    exam = {"teams": ["vision"], "quotas": {}, "findings": [finding("bridge", None, "failure", "")]}
    exam["pools"] = [{"name": "london", "rented": True, "real": True, "price": "2.50"}]
    exam["pools"][0]["bridged"] = True
    args = Namespace(team=None, no_jobs=False, pool=None, yes=True)

    (found,) = _probe(None, exam, args, 1, {})
    assert found["level"] == "skipped" and "bridge check has failed" in found["detail"]


@pytest.mark.parametrize(("nodes", "stops"), [([], ["home"]), (["london-1"], [])])
def test_its_server_is_not_stopped_over_a_node_that_still_bills(monkeypatch, nodes, stops):
    stopped = []
    monkeypatch.setattr("burstlane.cli.embedded.stop", lambda home, cancel: stopped.append(home))

    _stop_if_idle(SimpleNamespace(workloads=list, nodes=lambda: nodes), "home")
    assert stopped == stops


@pytest.mark.cloud
def test_a_cloud_with_no_reaper_and_no_safe_way_home_is_reported_and_closed(live, tmp_path):
    with aws.harness(tmp_path / "aws") as account:
        live.env |= account.env
        cluster = {"engine": "kubernetes", "kubernetes": {"kubeconfig": "missing", "join": "true"}}
        pools = {"home": cluster, "london": account.pool_keys() | {"joins": "home", "max_gpus": 8}}
        live.up(pools=pools, server={"store": "store"}, **account.top_keys())
        report, found = doctor(live, "--no-jobs", expect=1)
        live.command("down")

    assert found["london", "credentials"]["level"] == "ok"
    assert "budgets depend on the controller" in found["london", "reaper"]["detail"]
    assert found["home", "engine"]["level"] == found[None, "tls"]["level"] == "failure"
    assert report["closed_to_restricted_data"] == ["london"]


@pytest.mark.slurm
def test_on_slurm_it_takes_a_second_user_to_find_that_jobs_are_not_kept_apart(slurm_cluster):
    pool = slurm_cluster.config["pools"]["home"]
    pools = {"home": pool | {"slurm": pool["slurm"] | {"identity": "trust"}}}
    teams = {"vision": {}, "speech": {}}
    live = slurm_cluster.live.up(**slurm_cluster.config | {"pools": pools, "teams": teams})

    found = doctor(live, "--other-user", OTHER_USER, "--timeout", "1m", expect=1)[1]

    assert found["home", "job"]["level"] == found["home", "audit"]["level"] == "ok"
    assert found["home", "isolation"]["level"] == "failure"
    assert "slurm-prolog" in found["home", "isolation"]["fix"]
