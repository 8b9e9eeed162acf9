"""A real server pauses a real job that uses the checkpoint library, in place of renting."""

import pytest

from tests.support.policy import burst, home, offer

pytestmark = pytest.mark.slow

TRAIN = """
import time
from burstlane.checkpoint import Checkpointer

with Checkpointer(interval="1h") as checkpointer:
    if restored := checkpointer.restore():
        print("resumed at", restored.step, flush=True)
    else:
        for step in range(1, 10_000):
            time.sleep(0.1)
            if step == 20:
                print("under way", flush=True)
            if checkpointer.maybe_save(step, {"step": step}):
                print("saved", step, flush=True)
"""


def test_a_job_saves_when_asked_gives_way_and_resumes(live):
    pools = {"home": home(), "london": burst(offer(spot=None), time_scale=1000)}
    live.up(pools=pools, lanes=[{"name": "all", "pools": list(pools), "delay_cost": 0.001}])
    files = {"train.py": TRAIN}
    live.submit("long", "python train.py", files, gpus=1, checkpoint="auto", duration="100h")
    live.wait_for_log("long", "under way")
    live.submit("short", "true", gpus=1, duration="30m")
    live.wait("short")
    live.wait("long")

    assert [attempt["state"] for attempt in live.attempts("long")] == ["displaced", "succeeded"]
    assert "saved" in live.log("long") and "resumed at" in live.log("long")
    assert live.bill()["vms"] == []
