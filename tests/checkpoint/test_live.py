"""The library under a real server, supervisors and sandbox nodes."""

import threading
import time

import pytest
from safetensors.numpy import load_file

from burstlane.db import queries
from burstlane.db.database import Database
from burstlane.model.app_folder import AppFolder
from burstlane.supervisor.node import NodeSupervisor
from burstlane.supervisor.notices import watch_notices
from tests.support.live import until
from tests.support.metadata import aws_service, orders_on
from tests.support.policy import burst, home

pytestmark = pytest.mark.slow

# The first attempt runs until it is stopped. The second takes five more steps.
TRAINER = """
import itertools, time
import numpy as np
from burstlane.checkpoint import Checkpointer

state = {"steps_taken": np.zeros(1), "frozen": np.arange(100_000)}
with Checkpointer() as checkpoints:
    found = checkpoints.restore(into=state)
    print("resumed at", found and found.step)
    for step in range(found.step + 1, found.step + 6) if found else itertools.count(1):
        time.sleep(0.01)
        state["steps_taken"] += 1
        print("took step", step)
        checkpoints.maybe_save(step, state)
    checkpoints.save(step, state)
"""


def submit_on_spot(live):
    lanes = [{"name": "away", "pools": ["london"], "max_wait": 0}]
    live.up(pools={"home": home(), "london": burst()}, lanes=lanes)
    files = {"train.py": TRAINER}
    live.submit("train", "python train.py", files, gpus=1, checkpoint="auto", market="spot")
    live.wait_for_log("train", "took step 9\n")


def test_a_reclaimed_job_loses_no_step_and_the_controller_learns_its_cost(live):
    submit_on_spot(live)
    until(lambda: live.attempts("train")[0]["step"])
    live.reclaim("train")
    first, second = live.wait("train")["attempts"]

    lines = live.log("train").splitlines()
    taken = [int(line.split()[-1]) for line in lines if line.startswith("took step")]
    assert taken == list(range(1, second["step"] + 1))
    assert f"resumed at {first['step']}" in lines
    assert (first["market"], second["step"]) == ("spot", first["step"] + 5)
    with Database(AppFolder(str(live.home)).database).reading() as connection:
        workload = queries.find_workload(connection, "train")
    assert workload.checkpoint_stall_s > 0
    assert 800_000 < workload.checkpoint_size < 1_000_000

    (live.folder / "train").mkdir()  # A folder of the same name does not hide the workload.
    newest = live.json("checkpoints", "verify", "train")[0]
    assert (newest["step"], newest["attempt"], newest["ok"]) == (second["step"], 2, True)
    live.command("checkpoints", "export", "train", "out")
    assert load_file(live.folder / "out")["steps_taken"] == len(taken)
    assert "no shard 1" in live.command("checkpoints", "ls", "train", "--shard", 1, expect=2).stderr


def test_k6_a_notice_after_repeated_401s_reaches_the_job(live):
    submit_on_spot(live)
    node, warnings = live.attempts("train")[0]["node"], []
    with aws_service(refusals=5) as (url, polls):
        # The sandbox has no metadata service, so the node gets a supervisor that watches one.
        supervisor = NodeSupervisor(
            {
                "node": node,
                "contact": {"url": url, "token": "", "address_file": None},
                "lease_end": time.time() + 3600,
                "drain_s": 60,
                "attempts_dir": str(next((live.home / "nodes").rglob(node))),
            }
        )
        arguments = (
            orders_on("aws"),
            url,
            supervisor.on_notice,
            warnings.append,
            threading.Event(),
            0.01,
        )
        threading.Thread(target=watch_notices, args=arguments, daemon=True).start()
        assert supervisor.run() == "reclaimed"
    assert polls == [401] * 5 + [200]
    assert "401" in warnings[0]
    live.wait_for_log("train", "Told to stop")
    last_taken = int(
        live.log("train").partition("Told to stop")[0].split("took step")[-1].split()[0]
    )
    assert last_taken in [listed["step"] for listed in live.json("checkpoints", "ls", "train")]
