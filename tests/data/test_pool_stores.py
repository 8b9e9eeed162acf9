"""These tests run jobs through a real server, with a real S3 server as the pools' stores."""

import json
import uuid
from decimal import Decimal

import pytest

from burstlane.storage.backends.bucket import BucketStore
from burstlane.storage.backends.signed import SignedStore
from burstlane.storage.store import StorageError
from tests.support.buckets import naming_regions
from tests.support.live import Live, until
from tests.support.policy import burst, home, offer
from tests.support.s3 import BUCKET, s3_environment, s3_port  # noqa: F401

pytestmark = pytest.mark.cloud

SAVE_AND_RESUME = """
import os, pathlib, sys, time
import numpy as np
from burstlane.checkpoint import Checkpointer
state = {"weights": np.zeros(50_000)}
note = pathlib.Path(os.environ["BURSTLANE_CHECKPOINT_DIR"], "pools")
before = note.read_text() if note.exists() else ""
note.write_text(before + os.environ["BURSTLANE_POOL"] + " ")
with Checkpointer() as checkpoints:
    restored = checkpoints.restore(state)
    step = restored.step if restored else 0
    print("after", before, state["weights"].sum(), flush=True)
    state["weights"] += 1
    checkpoints.save(step + 1, state)
if step < 2:
    gate = pathlib.Path(os.environ["GATES"], os.environ["BURSTLANE_ATTEMPT"])
    print("saved", step + 1, flush=True)
    while not gate.exists():
        time.sleep(0.05)
    sys.exit(1)
pathlib.Path(os.environ["BURSTLANE_OUTPUT_DIR"], "pools").write_text(note.read_text())
"""
THROUGH_AN_OUTAGE = """
import os, pathlib, time
from burstlane.checkpoint import Checkpointer
from burstlane.storage.backends import signed
signed.PATIENCE_S = 0.5
gates = pathlib.Path(os.environ["GATES"])
with Checkpointer() as checkpoints:
    print("ready", flush=True)
    while not (gates / "away").exists():
        time.sleep(0.05)
    checkpoints.save(1, {"weights": 1})
    print("." * 300_000, flush=True)
    pathlib.Path(os.environ["BURSTLANE_OUTPUT_DIR"], "result").write_text("whole")
    time.sleep(1)
    (gates / "went-on").touch()
print("saved", checkpoints.last_saved.step)
"""
TRY_THE_STORE = """
import json, os, sys
from burstlane.model.errors import BurstlaneError
from burstlane.storage.locations import open_store, store_access
from burstlane.storage.backends import signed
store, other = open_store(store_access()["root"]), os.environ["OTHER"]
own = f"checkpoints/{os.environ['BURSTLANE_ID']}.0"
def tried(act, *words):
    try:
        act(*words)
    except BurstlaneError as error:
        return str(error)
    return "allowed"
signed.PATIENCE_S = 0
print(json.dumps({
    "access": store_access(),
    "keys": [name for name in os.environ if name == "STORE_KEY"],
    "own": [tried(store.put, f"{own}/a", b"a"), tried(store.get, f"{own}/a")],
    "below a file": [tried(store.create, f"{own}/{it}", b"") for it in ("b", "b/c")],
    "others": [
        tried(store.list, f"logs/{other}"), tried(store.list, "checkpoints"),
        tried(store.list, "code"), tried(store.get, "datasets/claims/listing.json"),
        tried(store.put, f"checkpoints/{other}.0/a", b""), tried(store.put, "jobs/a.json", b""),
        tried(store.delete, f"logs/{other}/0.1.0/000000000000000"),
    ],
}))
"""


class Site(Live):
    """`london` and `leeds` share a bucket in London. `dublin`'s is really in Virginia."""

    def __init__(self, folder, port, endpoints):
        super().__init__(folder)
        self.env |= s3_environment(port) | {"BURSTLANE_SECRET_STORE_KEY": "the-shared-key"}
        self._port, self._run = port, uuid.uuid4().hex
        self.rows = folder / "claims/part/rows.csv"
        self.rows.parent.mkdir(parents=True)
        self.rows.write_text("names and addresses")
        (folder / "scans.bin").write_text("pixels")

        def pool(model, country, place, region):
            store = {"url": f"s3://{BUCKET}/{self._run}/{place}", "endpoint": endpoints[region]}
            offered = offer(gpus=f"{model}:1", spot=None)
            return burst(offered, country=country, store=store, idle_timeout=1)

        self.pools = {
            "home": home(egress_per_gb=0.05),
            "london": pool("H100", "GB", "uk", "eu-west-2"),
            "leeds": pool("L4", "GB", "uk", "eu-west-2"),
            "dublin": pool("T4", "IE", "us", "us-east-1"),
        }

    def configure(self, lanes=None, keep="7d"):
        size = {"tier": "uk-or-eu", "size": "100GB"}
        datasets = {
            "claims": size | {"copies": {"home": "claims"}, "keep_copies": keep},
            "scans": size | {"copies": {"home": "scans.bin"}, "in_place": True},
        }
        server = {"country": "GB", "on_prem": True, "store_secrets": "STORE_KEY"}
        lanes = [{"name": "only", "pools": lanes}] if lanes else []
        return self.up(pools=self.pools, datasets=datasets, server=server, lanes=lanes)

    def objects(self, place, folder=""):
        keys = {name.lower(): value for name, value in s3_environment(self._port).items()}
        del keys["aws_ec2_metadata_disabled"]
        bucket = BucketStore("s3", BUCKET, f"{self._run}/{place}", **keys)
        return {entry.key: entry.modified for entry in bucket.list(folder)}


@pytest.fixture(scope="module")
def running(tmp_path_factory, s3_port):  # noqa: F811
    with naming_regions(s3_port, "eu-west-2", "us-east-1") as endpoints:
        site = Site(tmp_path_factory.mktemp("stores"), s3_port, endpoints)
        yield site
        site.close()


@pytest.fixture
def site(running):
    return running.configure()


def test_a_job_resumes_from_home_to_a_pools_store_and_back_and_all_its_files_are_found(site):
    gates, gpus = site.folder / "gates", ["A100:1", "H100:1"]
    gates.mkdir()
    site.configure(["home"])
    job = {"gpus": gpus, "retries": 2, "env": {"GATES": str(gates)}, "datasets": []}
    moving = site.submit("moving", "python train.py", {"train.py": SAVE_AND_RESUME}, **job)
    for attempt, following in enumerate(("london", "home"), 1):
        site.wait_for_log("moving", f"saved {attempt}")
        site.configure([following])
        (gates / str(attempt)).touch()

    assert [attempt["pool"] for attempt in site.wait("moving")["attempts"]] == [
        "home",
        "london",
        "home",
    ]
    assert "after home  50000.0" in site.log("moving")
    assert "after home london  100000.0" in site.log("moving")
    assert site.objects("uk", f"logs/{moving}") and site.objects("uk", f"checkpoints/{moving}.0")
    assert not (site.home / f"store/logs/{moving}/0.2.0").exists()
    verified = site.json("checkpoints", "verify", "moving")
    assert (2, True) in [(row["step"], row["ok"]) for row in verified]  # It was saved in London.

    site.configure()
    run = "cp $BURSTLANE_INPUT_MOVING/pools $BURSTLANE_OUTPUT_DIR"
    site.submit("there", run, after="moving", gpus="L4:1", datasets=[])
    site.submit(
        "back", "cat $BURSTLANE_INPUT_THERE/pools", after="there", gpus="A100:1", datasets=[]
    )
    site.wait("back")
    site.client.outputs("there", site.folder / "out")
    assert site.log("back") == (site.folder / "out/pools").read_text() == "home london home "


def test_a_job_works_on_through_an_outage_and_loses_no_log_checkpoint_or_output(site, tmp_path):
    job = {"gpus": "H100:1", "datasets": [], "env": {"GATES": str(tmp_path)}}
    site.submit("steady", "python train.py", {"train.py": THROUGH_AN_OUTAGE}, **job)
    site.wait_for_log("steady", "ready")

    site.kill_server()
    (tmp_path / "away").touch()
    until((tmp_path / "went-on").exists)
    site.configure()

    assert len(site.wait("steady")["attempts"]) == 1
    assert "." * 300_000 in (log := site.log("steady")) and log.endswith("saved 1\n")
    site.client.outputs("steady", tmp_path / "out")
    assert (tmp_path / "out/result").read_text() == "whole"


def test_a_region_gets_one_copy_which_is_charged_once_kept_fresh_and_deleted_in_the_end(site):
    read = {"run": "cat $BURSTLANE_DATASET_CLAIMS/part/rows.csv", "datasets": "claims"}
    site.submit("first", gpus="H100:1", **read)
    assert Decimal(site.wait("first")["cost"]) >= 5
    copied = site.objects("uk", "datasets")
    site.submit("second", gpus="L4:1", **read)

    assert Decimal(site.wait("second")["cost"]) < 1
    assert site.log("first") == site.log("second") == "names and addresses"
    assert len(copied) == 2 and site.objects("uk", "datasets") == copied

    site.rows.write_text("corrected")
    site.submit("third", gpus="H100:1", **read)
    site.wait("third")
    assert site.log("third") == "corrected"
    places = site.json("audit", "residency", "claims")["places"]
    assert {(place["form"], place["pool"], place["region"]) for place in places} >= {
        ("staged", "london", None),
        ("stored", "london", "eu-west-2"),
    }

    site.configure(keep="1s")
    until(lambda: "is deleted" in site.command("audit").stdout)
    assert not site.objects("uk", "datasets") and not [*site.home.glob("datasets/*/claims")]
    (again,) = site.client.dry_run({"name": "again", "gpus": "H100:1", "duration": 1, **read})
    chosen = next(option for option in again["options"] if option["verdict"] == "chosen")
    assert Decimal(chosen["expected_cost"]) >= 5


def test_a_dataset_read_in_place_is_charged_each_time_and_never_stored(site):
    for name in ("one", "two"):
        site.submit(name, "cat $BURSTLANE_DATASET_SCANS", gpus="H100:1", datasets="scans")
        assert Decimal(site.wait(name)["cost"]) >= 5
        assert site.log(name) == "pixels"

    assert not site.objects("uk", "datasets/scans") and not [*site.home.glob("datasets/*/scans")]
    assert "staged" not in {
        place["form"] for place in site.json("audit", "residency", "scans")["places"]
    }


def test_m4_no_object_reaches_a_bucket_that_is_really_outside_the_tier(site):
    site.pools["leeds"]["offers"][0]["capacity"] = 0
    try:
        site.configure(["leeds", "dublin"])
        site.submit("pinned", "echo secret", gpus=["L4:1", "T4:1"], datasets="claims")
        until(
            lambda: (
                "no-capacity"
                in {option["reason"] for option in site.client.why("pinned")["options"]}
            )
        )

        dublin = next(
            option for option in site.client.why("pinned")["options"] if option["pool"] == "dublin"
        )
        assert dublin["reason"] == "residency"
        assert "is in us-east-1 (US), outside tier uk-or-eu" in dublin["detail"]
        assert site.client.workload("pinned")["state"] in ("queued", "starting")
        assert not site.objects("us")
        report = json.loads(site.command("doctor", "--no-jobs", "--json", expect=1).stdout)
        failures = [
            (finding["pool"], finding["check"])
            for finding in report["findings"]
            if finding["level"] == "failure"
        ]
        assert failures == [("dublin", "bucket-region")]
    finally:
        site.client.cancel("pinned")
        del site.pools["leeds"]["offers"][0]["capacity"]


def test_an_attempt_reaches_only_its_own_files_and_only_while_it_runs(site):
    other = site.submit("other", "echo private", gpus="H100:1", datasets="claims")
    site.wait("other")
    job = {"gpus": "H100:1", "datasets": [], "env": {"OTHER": other}}
    own = site.submit("nosy", "python try.py", {"try.py": TRY_THE_STORE}, **job)
    site.wait("nosy")
    found = json.loads(site.log("nosy"))

    assert found["own"] == ["allowed", "allowed"] and found["keys"] == []
    assert "answered 424" in found["below a file"][1]  # and not a 503, to be waited out
    assert all("is not this" in words for words in found["others"]), found["others"]
    assert site.log("other") == "private\n"

    def is_shut_out():
        try:
            SignedStore(found["access"]).get(f"checkpoints/{own}.0/a")
        except StorageError as error:
            return "is over" in str(error)

    until(is_shut_out)


@pytest.mark.slurm
def test_a_gang_on_slurm_needs_no_key_to_the_servers_bucket(slurm_cluster, s3_port):  # noqa: F811
    live = slurm_cluster.live
    live.env |= s3_environment(s3_port)
    live.up(**slurm_cluster.config | {"server": {"store": f"s3://{BUCKET}/{uuid.uuid4().hex}"}})
    run = """
    state=$BURSTLANE_CHECKPOINT_DIR/$RANK
    [ $BURSTLANE_ATTEMPT = 1 ] && { cat note > $state; sleep 3; exit 1; }
    echo "key: ${AWS_SECRET_ACCESS_KEY:-none}"; cp $state $BURSTLANE_OUTPUT_DIR
    """

    live.submit("job", run, {"note": "kept"}, nodes=2, retries=1, checkpoint="auto")

    live.wait("job")
    live.client.outputs("job", live.folder / "out")
    assert live.log("job").count("key: none") == 2
    assert [(live.folder / "out" / rank).read_text() for rank in "01"] == ["kept", "kept"]


def test_a_retry_at_home_goes_on_from_a_pools_store_and_keeps_the_outputs_there(site, tmp_path):
    run = """
        echo $BURSTLANE_POOL >> $BURSTLANE_CHECKPOINT_DIR/pools
        cp $BURSTLANE_CHECKPOINT_DIR/pools $BURSTLANE_OUTPUT_DIR
        test $BURSTLANE_POOL-$BURSTLANE_SHARD != london-1
    """
    job = {"gpus": ["A100:1", "H100:1"], "shards": 2, "checkpoint": "auto", "datasets": []}
    site.configure(["london"])
    site.wait(site.submit("halves", run, **job), "failed")
    site.configure(["home"])

    second = site.wait(site.client.retry("halves", failed=True)["id"])["id"]

    assert site.objects("uk", f"checkpoints/{second}.1")  # It was copied where it lay.
    site.configure(["leeds"])
    read = "cat $BURSTLANE_INPUT_HALVES/*/pools"
    site.wait(site.submit("whole", read, after="halves", gpus="L4:1", datasets=[]))
    assert site.log("whole").split() == ["london", "london", "home"]
    site.client.outputs("halves", tmp_path)
    assert (tmp_path / "0/pools").read_text() == "london\n"
