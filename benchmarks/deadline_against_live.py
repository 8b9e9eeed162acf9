"""A job with a deadline on a real spot trace: live on the sandbox, and on the virtual clock.

python -m benchmarks.deadline_against_live
"""

import json
import tempfile
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from burstlane.clouds.sandbox.account import SandboxAccount
from burstlane.clouds.sandbox.trace import read_trace
from tests.live.test_deadlines import FILES
from tests.support.live import Live, until
from tests.support.parts import shared
from tests.support.policy import Rehearsal, burst, home


def moment(text):
    return datetime.fromisoformat(text).timestamp()


def measure(live):
    """47 hours of work against real preemptions, 1,200 times as fast.

    At that speed a second of jitter is twenty minutes of the market, so the window is one in
    which no decision is a close call.
    """
    trace = shared("data/spot/aws-2023-08-v100x4")
    london = burst(
        zones=["us-east-2a"],
        spot_trace={"path": str(trace), "start": 580_500},
        time_scale=1200,
        boot_time=1,
        cool_off=0.5,
        notice=10,
        idle_timeout=0,
    )
    pools = {"home": home(gpus=0), "london": london}
    job = {"gpus": 1, "checkpoint": "1s", "duration": 140, "deadline": 180}
    live.up(pools=pools)
    live.submit("a", "exec python -S work.py 140", FILES, **job)
    until(lambda: live.client.workload("a")["ended"], timeout=400)
    workload = live.wait("a")
    until(lambda: not live.client.nodes())
    submitted = moment(workload["submitted"])
    print(f"It took {moment(workload['ended']) - submitted:.0f} s of {job['deadline']} s")

    virtual = Rehearsal(submitted, pools=pools)
    epoch = json.loads((SandboxAccount(live.home).root / "london.epoch").read_text())
    markets = virtual.world.markets
    markets["london"] = replace(markets["london"], trace=read_trace(trace), epoch=epoch)
    virtual.submit("a", takes=140, **job)
    virtual.advance(job["deadline"])
    assert virtual.workloads["a"].state == "succeeded"

    billed, used = float(live.json("sandbox", "bill")["total"]), workload["attempts"]
    print(f"live {billed:.5f} {[attempt['market'] for attempt in used]}")
    print(f"virtual {virtual.spent():.5f} {[market for _, market in virtual.places('a')]}")
    print(f"{billed / virtual.spent() - 1:+.1%} against the virtual clock; the target is 5%")
    (market,) = live.client.spot()
    print(f"{market['interruptions']} interruptions, {market['zones'][0]['refusals']} refusals")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, closing(Live(Path(folder))) as installation:
        measure(installation)
