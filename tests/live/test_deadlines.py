"""These tests cover deadlines and moves on a real server, with processes on the sandbox cloud."""

import pytest

from tests.support.live import until
from tests.support.policy import burst, home

pytestmark = pytest.mark.slow

# Works for so many seconds in all, saving as it goes and when it is told to stop.
WORKER = """
import os, pathlib, signal, sys, time
saved = pathlib.Path(os.environ["BURSTLANE_CHECKPOINT_DIR"], "seconds")
before, began = float(saved.read_text()) if saved.exists() else 0.0, time.monotonic()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print(f"on {os.environ['BURSTLANE_POOL']} from {before:.0f}")
stopped = None
while not stopped and (left := float(sys.argv[1]) - before - time.monotonic() + began) > 0:
    stopped = signal.sigtimedwait([signal.SIGTERM], min(left, 1))
    saved.with_suffix(".tmp").write_text(str(before + time.monotonic() - began))
    saved.with_suffix(".tmp").replace(saved)
"""
FILES = {"work.py": WORKER}


def test_a_job_comes_home_with_its_progress_and_its_node_goes_back(live):
    live.up()
    live.submit("filler", "sleep 600", gpus=1)
    live.submit("a", "exec python -S work.py 600", FILES, gpus=1, checkpoint="1s", duration="10m")
    until(lambda: any(attempt["checkpointed"] for attempt in live.attempts("a")))
    live.client.cancel("filler")
    live.wait_for_log("a", "on home from")
    assert "on home from 0" not in live.log("a")
    assert [attempt["pool"] for attempt in live.attempts("a")] == ["london", "home"]
    assert live.client.why("a")["summary"].startswith("It moves to home")
    # Long before the pool's idle timeout of five minutes.
    until(lambda: not live.client.nodes())
    assert [machine["running"] for machine in live.json("sandbox", "bill")["vms"]] == [False]


def test_a_deadline_out_of_reach_is_reported_and_drift_is_shown(live):
    live.up(pools={"home": home(gpus=0), "london": burst(reclaim_rate=3600, notice=1)})
    file = live.write("a", run="sleep 600", gpus=1, market="spot", duration="1h", deadline="1m")
    assert "can't meet its deadline" in live.command("submit", file).stderr
    until(lambda: live.client.spot()[0]["alert"], timeout=120)
    shown = live.command("spot").stdout
    assert "PER 1,000 GPU-HOURS" in shown
    assert "alert: Spot in london" in shown
    assert sum(row["action"] == "alert" for row in live.client.audit()) == 1
