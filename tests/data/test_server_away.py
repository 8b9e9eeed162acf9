"""These tests run jobs whose pool has a real S3 store, while the server is frozen or dead."""

import os
import shutil
import signal
import uuid

import pytest

from burstlane.clouds.sandbox.account import SandboxAccount
from burstlane.storage.backends.bucket import BucketStore
from tests.support.live import Live, until
from tests.support.policy import burst, home, offer
from tests.support.s3 import BUCKET, s3_environment, s3_port  # noqa: F401

pytestmark = pytest.mark.cloud

GATES = """
import os, pathlib, time
gates = pathlib.Path(os.environ["GATES"])
def wait_for(name):
    print("waits for", name, flush=True)
    while not (gates / name).exists():
        time.sleep(0.05)
"""
FINISH = f"""{GATES}
wait_for("asleep")
print("the last line " + "." * 100_000)
pathlib.Path(os.environ["BURSTLANE_OUTPUT_DIR"], "result").write_text("whole")
"""
# It opens the library only once the server has gone, as a script with a long start does.
SAVE = f"""{GATES}
note = pathlib.Path(os.environ["BURSTLANE_CHECKPOINT_DIR"], "note")
if os.environ["BURSTLANE_ATTEMPT"] == "1":
    wait_for("dead")
import numpy as np
from burstlane.checkpoint import Checkpointer
state = {{"weights": np.zeros(1000)}}
with Checkpointer() as checkpoints:
    if restored := checkpoints.restore(state):
        print("resumes", restored.step, state["weights"].sum(), note.read_text())
        raise SystemExit
    for step in range(1, 6):
        state["weights"] += 1
        checkpoints.save(step, state)
        checkpoints.wait()
note.write_text("from the folder")
(gates / "saved").touch()
wait_for("ever")
"""
GO_ON = f"""{GATES}
from burstlane.checkpoint import Checkpointer
with Checkpointer() as checkpoints:
    checkpoints.save(1, {{"value": "before"}})
    checkpoints.wait()
    wait_for("dead")
    for step in (2, 3, 4):
        checkpoints.save(step, {{"value": "meanwhile"}})
        checkpoints.wait()
    (gates / "saved").touch()
    wait_for("back")
    print("finds", checkpoints.restore().state["value"])
    checkpoints.save(5, {{"value": "after"}})
"""


class Site(Live):
    """This installation has a sandbox pool with a bucket of its own."""

    def start(self, port, **pool):
        self.env |= s3_environment(port)
        prefix = uuid.uuid4().hex
        store = {"url": f"s3://{BUCKET}/{prefix}", "endpoint": f"http://127.0.0.1:{port}"}
        rented = offer(gpus="H100:1")
        london = burst(rented, store=store | {"country": "GB"}, **pool)
        keys = {name.lower(): value for name, value in s3_environment(port).items()}
        del keys["aws_ec2_metadata_disabled"]
        self.bucket = BucketStore("s3", BUCKET, prefix, **keys)
        self.pools = {"home": home(), "london": london}
        self.configure()

    def configure(self):
        self.up(pools=self.pools, teams={"default": {"default_tier": "uk-only"}})

    def run(self, script, **spec):
        spec |= {"gpus": "H100:1", "env": {"GATES": str(self.folder)}}
        self.submit("job", "python job.py", {"job.py": script}, **spec)
        self.wait_for_log("job", "waits for")

    def lose_the_node(self):
        """Wait until the machine is off, and take its disk away, which a sandbox leaves behind."""
        until(lambda: not any(vm["running"] for vm in self.bill()["vms"]), timeout=120)
        shutil.rmtree(self.home / "nodes")


@pytest.fixture
def site(tmp_path):
    made = Site(tmp_path)
    yield made
    made.close()


def test_a_job_that_finishes_while_home_sleeps_past_its_lease_has_succeeded(site, s3_port):  # noqa: F811
    site.start(s3_port, lease=30)
    site.run(FINISH)

    os.kill(site.pid, signal.SIGSTOP)
    try:
        (site.folder / "asleep").touch()
        site.lose_the_node()
    finally:
        os.kill(site.pid, signal.SIGCONT)

    assert [attempt["state"] for attempt in site.wait("job")["attempts"]] == ["succeeded"]
    assert site.log("job") == "waits for asleep\nthe last line " + "." * 100_000 + "\n"
    site.client.outputs("job", site.folder / "out")
    assert (site.folder / "out/result").read_text() == "whole"
    assert not site.bucket.list("outbox")


def test_a_job_that_is_reclaimed_with_the_server_dead_resumes_from_what_it_saved_then(
    site,
    s3_port,  # noqa: F811
):
    site.start(s3_port, notice=60)
    site.run(SAVE, checkpoint="auto")
    (node,) = site.attempts("job")[0]["nodes"]

    site.kill_server()
    (site.folder / "dead").touch()
    until((site.folder / "saved").exists)
    SandboxAccount(site.home).reclaim(node)
    site.lose_the_node()
    site.up()

    outcomes = [attempt["state"] for attempt in site.wait("job")["attempts"]]
    assert outcomes == ["reclaimed", "succeeded"]
    assert "resumes 5 5000.0 from the folder" in site.log("job")


def test_a_running_job_hands_its_outbox_in_when_the_server_is_back(site, s3_port):  # noqa: F811
    site.start(s3_port)
    site.run(GO_ON)

    site.kill_server()
    (site.folder / "dead").touch()
    until((site.folder / "saved").exists)
    site.up()
    site.wait_for_log("job", "waits for back")
    (site.folder / "back").touch()

    assert len(site.wait("job")["attempts"]) == 1
    assert site.log("job").endswith("finds meanwhile\n")


def test_a_job_whose_outbox_has_left_its_tier_is_no_success_and_the_outbox_is_deleted(
    site,
    s3_port,  # noqa: F811
):
    site.start(s3_port)
    site.run(FINISH)

    site.kill_server()
    (site.folder / "asleep").touch()
    until(
        lambda: any(
            '"exit"' in spool.read_text() for spool in site.home.glob("nodes/*/*/*/reports")
        )
    )
    site.pools["london"]["store"]["country"] = "US"
    site.configure()

    until(lambda: site.attempts("job")[0]["state"] == "residency")
    assert site.client.workload("job")["state"] != "succeeded" and not site.bucket.list("outputs")
    site.configure()  # A reload begins a round of clearing away.
    until(lambda: not site.bucket.list("outbox"))
