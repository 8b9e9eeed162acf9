"""PostgreSQL crashes, and the object store is gone for a minute, under work in flight."""

import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from burstlane.client import ServerAwayError
from tests.support.live import until
from tests.support.policy import home
from tests.support.postgres import Postgres
from tests.support.s3 import CuttableLink, s3_environment, s3_location, s3_port  # noqa: F401

OUTAGE_S = 60


@pytest.fixture
def own_postgres():
    with closing(Postgres()) as server:
        server.start()
        yield server


@pytest.mark.postgres
def test_each_submission_runs_once_though_postgresql_crashes_among_them(own_postgres, live):
    live.env["BURSTLANE_DATABASE_URL"] = own_postgres.url
    live.up(pools={"home": home(gpus="A100:2")})
    runs, accepted, refusals = live.folder / "runs", [], []

    def submit(name):
        """Submit again with the same key after a failure, since a commit's fate is unknown."""
        job = {"name": name, "gpus": 1, "run": f"echo {name} >> {runs}"}
        try:
            return live.client.submit(job, idempotency_key=name)["id"]
        except ServerAwayError as error:
            refusals.append(str(error))

    def keep_submitting():
        for number in itertools.count():
            accepted.append(until(lambda name=f"j{number}": submit(name)))
            if refusals:
                return
            time.sleep(0.1)

    with ThreadPoolExecutor(1) as pool:
        submitting = pool.submit(keep_submitting)
        until(runs.exists)
        own_postgres.stop(signal.SIGQUIT)  # No checkpoint: it has to recover from its own log.
        until(lambda: len(refusals) > 2)
        own_postgres.start()
        submitting.result()

    assert all("Check that PostgreSQL is up" in refusal for refusal in refusals)
    assert all(len(live.wait(name)["attempts"]) == 1 for name in accepted)
    assert sorted(runs.read_text().split()) == sorted(f"j{n}" for n in range(len(accepted)))
    assert len(live.client.workloads(ended_too=True)) == len(accepted)
    assert live.client.server()["pid"] == live.pid
    live.command("audit", "verify")


@pytest.mark.slow
@pytest.mark.cloud
def test_work_rides_out_a_minute_without_the_bucket(s3_location, s3_port, live):  # noqa: F811
    gate, ended = live.folder / "gate", live.folder / "ended"
    work = f"""
echo before; until [ -e {gate} ]; do sleep 0.05; done
seq 300000; echo saved > $BURSTLANE_CHECKPOINT_DIR/model; echo result > $BURSTLANE_OUTPUT_DIR/out
touch {ended}
"""
    with closing(CuttableLink(s3_port)) as link, ThreadPoolExecutor(50) as pool:
        live.env |= s3_environment(link.port)
        live.up(pools={"home": home(gpus="A100:2")}, server={"store": s3_location})
        live.submit("ending", work, gpus=1, checkpoint="auto")
        live.wait_for_log("ending", "before")

        link.allowance, back_at = 0, time.monotonic() + OUTAGE_S
        gate.touch()
        until(ended.exists)
        # More than the API has threads.
        readers = [pool.submit(live.log, "ending") for _ in range(50)]
        live.client.submit({"name": "starting", "run": "echo with no code", "gpus": 1})
        assert live.client.workload("ending")["state"] == "running"
        with pytest.raises(ServerAwayError, match=f"{s3_location}.* has not answered"):
            live.submit("refused", "true", {"new": "code"})
        assert all("has not answered" in str(reader.exception()) for reader in readers)
        time.sleep(max(back_at - time.monotonic(), 0))
        link.allowance = float("inf")

        assert [len(live.wait(name)["attempts"]) for name in ("ending", "starting")] == [1, 1]
        assert live.log("ending").split() == ["before", *map(str, range(1, 300_001))]
        assert live.log("starting") == "with no code\n"
        assert live.client.outputs("ending", live.folder / "outputs") == ["checkpoint/model", "out"]
        assert live.attempts("ending")[0]["checkpointed"]
        live.command("down", "--cancel")
