"""These tests submit as a researcher does, to one real server beside a hub and a webhook."""

import json
import signal
import subprocess
import sys
from decimal import Decimal

import pytest

from burstlane.client import InputError
from burstlane.client._api import Api
from burstlane.storage.locations import open_store
from tests.support.hub import running_hub
from tests.support.live import Live, until
from tests.support.policy import burst, home, offer
from tests.support.s3 import BUCKET, s3_environment, s3_location, s3_port  # noqa: F401
from tests.support.webhooks import receiver  # noqa: F401

CONFIG = {
    "pools": {
        "home": home(gpu_hour_cost=3600),
        "virginia": burst(offer(gpus="H100:1"), country="US", idle_timeout="1s", max_gpus=16),
    },
    "teams": {"default": {"default_tier": "open"}},
}


@pytest.fixture(scope="module")
def hub():
    with running_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def live(tmp_path_factory, hub):
    live = Live(tmp_path_factory.mktemp("submitting"))
    live.env |= {"BURSTLANE_SECRET_HF_TOKEN": "hf_secret", "HF_TOKEN": "hf_secret"}
    yield live.up(**CONFIG, hub=hub.url)
    live.close()


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True).strip()


def test_options_override_a_file_and_are_recorded_and_kept_by_a_retry(live):
    code = live.folder / "code"
    code.mkdir()
    (code / "train.sh").write_text('echo "first $LR $SEED $BURSTLANE_GIT_COMMIT"; exit 3')
    for words in (["init", "-qb", "tuning"], ["add", "."], ["commit", "-qm", "Train"]):
        git(code, *words)
    commit, env = git(code, "rev-parse", "HEAD"), {"LR": 1, "SEED": 7}
    file = live.write("tune", run="sh train.sh", workdir="../../code", env=env, gpus="H100:8")
    done = live.command("run", file, "--gpus", 0, "--env", "LR=2", "--set", "retries=0", expect=3)
    assert f"first 2 7 {commit}" in done.stdout
    record = live.client.record("tune")
    assert record["git"] == {"commit": commit, "branch": "tuning", "dirty": False}
    assert (record["command"], record["env"]) == ("sh train.sh", {"LR": "2", "SEED": "7"})

    (code / "train.sh").write_text('echo "mended $LR $SEED"')
    live.client.retry("tune")
    live.wait("tune")
    assert "mended 2 7" in live.log("tune")
    assert f"{commit} on tuning, with changes" in live.command("show", "tune").stdout
    with pytest.raises(InputError, match=r"^the option for `memory`: "):
        live.client.submit(file, overrides={"memory": "lots"})
    with pytest.raises(InputError, match="not a folder"):
        live.client.submit(file, overrides={"workdir": "missing"})


def test_a_dry_run_prices_every_trial_and_stage(live):
    search = {"name": "search", "sweep": {"lr": list(range(10))}, "duration": "7.2h"}
    stages = [search, {"name": "report", "after": "search", "duration": "1h"}]
    common = {"run": "true", "gpus": "H100:1", "market": "on-demand"}
    file = live.folder / "jobs/priced/job.yaml"
    file.parent.mkdir(parents=True)
    file.write_text("\n---\n".join(json.dumps(common | stage) for stage in stages))
    printed = live.command("submit", "--dry-run", file).stdout
    assert "In all it should cost $216.00, for 10 tasks of 7h12m on rented nodes." in printed
    assert "together should cost $219.00" in printed


def test_trials_are_compared_and_one_is_dropped_and_the_rest_are_reported_on(live):
    run = """
        case $lr in 3) exit 1;; 4) sleep 600;; esac
        echo "{\\"loss\\": 0.$lr}" > metrics.json
    """
    trials = [{"lr": value} for value in (2, 1, 3, 4)]
    live.submit("search", run, trials=trials, gpus="A100:1", max_parallel=1)
    report = "cat $BURSTLANE_INPUT_SEARCH/*/metrics.json"
    live.submit("report", report, after="search", despite_failures=True)
    until(lambda: live.client.trials("search")["trials"][3]["state"] == "running")
    live.command("cancel", "search", "--task", 3)
    workload = live.wait("search", "failed")
    rows = live.json("trials", "search", "--lowest", "loss")["trials"]
    assert [(row["values"]["lr"], row["state"], row["metrics"]) for row in rows] == [
        ("1", "succeeded", {"loss": 0.1}),
        ("2", "succeeded", {"loss": 0.2}),
        ("3", "failed", {}),
        ("4", "cancelled", {}),
    ]
    assert sum(Decimal(row["cost"]) for row in rows) == Decimal(workload["cost"]) > 0
    assert "succeeded" in live.command("trials", "search").stdout.splitlines()[1]
    live.wait("report")
    assert live.log("report").count("loss") == 2


def test_a_hub_is_opened_by_the_teams_token_alone_which_the_job_does_not_get(live, hub):
    commit = hub.push("org/gated", {"weights": b"w" * 2000}, token="hf_secret")
    run = "wc -c < $BURSTLANE_INPUT_MODEL/weights; ls $BURSTLANE_INPUT_DIR; "
    run += "env | grep -c TEAM_KEYS || true"
    keys = {"inputs": {"model": "hf://org/gated"}}
    with pytest.raises(InputError, match=r"inputs.model: .* `burstlane secret set HF_TOKEN`"):
        live.submit("score", run, **keys)
    Api(live.client).put("/secrets/default/HF_TOKEN", {"value": "hf_secret"})
    live.submit("score", run, **keys)
    live.wait("score")
    assert live.log("score").splitlines()[-3:] == ["2000", "model", "0"]
    assert live.client.record("score")["inputs"][0]["version"] == commit


def test_an_input_keeps_the_tier_of_a_dataset_even_under_its_former_name(live, hub):
    hub.push("datasets/nhs/notes", {"train/rows": b"rows"})
    hub.renamed["datasets/nhs/old-name"] = "datasets/nhs/notes"
    datasets = {"notes": {"tier": "uk-only", "url": "hf://datasets/nhs/notes"}}
    live.up(**CONFIG, hub=hub.url, datasets=datasets)
    for url in ("hf://datasets/nhs/notes@main/train", "hf://datasets/nhs/old-name"):
        with pytest.raises(InputError, match=r"(?s)outside tier uk-only.*holds data of notes"):
            live.submit("abroad", "true", inputs={"rows": url}, datasets=[], gpus="H100:1")
    live.submit("declared", "cat $BURSTLANE_DATASET_NOTES/train/rows", datasets=["notes"])
    live.wait("declared")
    assert live.log("declared").endswith("rows")


@pytest.mark.cloud
def test_outputs_go_only_to_a_bucket_inside_the_tier_and_stay_bound_there(
    live,
    s3_location,  # noqa: F811
    s3_port,  # noqa: F811
):
    env, run = s3_environment(s3_port), "echo $lr > model; echo skipped > scratch"
    server = {"endpoint": env["AWS_ENDPOINT_URL"]}
    buckets = [server | {"url": f"s3://{BUCKET}", "country": "GB"}]
    live.up(**CONFIG, buckets=[*buckets, server | {"url": "s3://abroad", "country": "US"}])
    keys = {"tier": "uk-only", "sweep": {"lr": [1, 2]}}
    with pytest.raises(InputError, match="has no keys to write"):
        live.submit("fit", run, outputs=s3_location, **keys)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        Api(live.client).put(f"/secrets/default/{name}", {"value": env[name]})
    with pytest.raises(InputError, match="which is in US, outside tier uk-only"):
        live.submit("fit", run, outputs="s3://abroad/runs", **keys)
    job = live.submit("fit", run, outputs=["model", s3_location], **keys)
    live.wait("fit")
    store = open_store(f"{s3_location}/fit/{job}")
    assert [entry.key for entry in store.list()] == [
        "0/_SUCCESS",
        "0/model",
        "1/_SUCCESS",
        "1/model",
    ]
    assert store.get("1/model") == b"2\n"
    with pytest.raises(InputError, match="holds restricted outputs, so tier uk-only"):
        live.submit("reuse", "true", inputs={"model": f"{store.url}/0"}, gpus="H100:1")

    Api(live.client).put("/secrets/default/AWS_SECRET_ACCESS_KEY", {"value": "outdated"})
    live.submit("unwritable", "echo began", outputs=s3_location)
    assert "could not start: Could not write" in live.wait("unwritable", "failed")["message"]


def test_a_failure_is_announced_by_default_and_other_ends_where_they_are_asked_for(
    live,
    receiver,  # noqa: F811
):
    named = {"webhook": receiver.url, "only_when_named": True}
    live.up(**CONFIG, alerts={"channels": {"team": {"webhook": receiver.url}, "ana": named}})
    live.submit("quiet", "false", notify="none")
    live.submit("fine", "true")
    live.submit("asked", "true", notify={"on": "all", "channel": "ana"})
    live.submit("private", "cat patient-7", tier="uk-only")
    live.submit("broken", "exit 3")
    for name in ("quiet", "fine", "asked", "private", "broken"):
        live.client.wait(name)
    until(lambda: len(receiver.requests) >= 3)
    told = {alert["details"].get("name"): alert for alert in Api(live.client).get("/alerts")}
    names = told.keys() & {"quiet", "fine", "asked", "private", "broken"}
    channels = {name: [sent["channel"] for sent in told[name]["deliveries"]] for name in names}
    assert channels == {"asked": ["ana"], "private": ["team"], "broken": ["team"]}
    assert "code 3" in told["broken"]["message"] and "patient" not in told["private"]["message"]
    with pytest.raises(InputError, match="there is no channel 'anna'"):
        live.submit("misspelt", "true", notify={"channel": "anna"})


def test_submit_sets_a_schedule_and_run_runs_its_file_once(live):
    file = live.write("nightly", run="echo ran", cron="0 2 29 2 *")
    assert "Its next run is at" in live.command("submit", file).stdout
    assert live.command("run", file).stdout == "ran\n"
    assert "0 2 29 2 *" in live.command("schedules").stdout
    live.client.remove_schedule("nightly")
    assert live.client.schedules() == []


def test_cancel_on_exit_stops_the_job_when_the_command_is_terminated(live):
    file = live.write("ci", run="echo began; sleep 600")
    words = [sys.executable, "-m", "burstlane", "run", "--cancel-on-exit", file]
    with subprocess.Popen(words, env=live.env, stdout=subprocess.PIPE) as command:
        assert command.stdout.readline() == b"began\n"
        command.send_signal(signal.SIGTERM)
    live.wait("ci", "cancelled")
    assert command.returncode == 130
