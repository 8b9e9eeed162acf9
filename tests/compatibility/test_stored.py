"""What each release stored opens whole in this one."""

import json
import tarfile

import numpy as np
import pytest

from burstlane.checkpoint import Checkpointer, FinishedItems
from burstlane.client import BurstlaneError, Client
from tests.compatibility.storing import STORED, numpy_state, torch_state
from tests.support.checkpoints import require, restore
from tests.support.live import until


@pytest.fixture(params=sorted(STORED.glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Since Python 3.11.4
        tar.extractall(tmp_path)
    return tmp_path


def holds(found, expected):
    """A later version may show more."""
    if isinstance(expected, dict):
        return all(key in found and holds(found[key], it) for key, it in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(holds, found, expected))
    return found == expected


def check_the_past(live):
    expected = json.loads((live.folder / "expected.json").read_text())
    for workload in expected["ended"]:
        assert holds(found := live.client.workload(workload["id"]), workload), (found, workload)
        assert live.log(workload["id"]) == expected["logs"][workload["name"]]
    assert live.client.cost("all")["burst"] == expected["burst"]
    live.client.outputs("burst", live.folder / "outputs")
    assert (live.folder / "outputs/seen").read_text() == "1 2"
    live.command("audit", "verify", "--head", expected["head"])
    with Client(live.client.server()["url"], expected["token"]) as viewer:
        try:
            assert viewer.workload("sweep")["state"] == "succeeded"
        except BurstlaneError as refusal:  # A token lasts a year at most.
            assert "expired at" in str(refusal)


def test_there_is_something_to_open():
    assert (STORED / "0.1.0.tar.xz").exists()


def test_a_home_opens_and_its_unfinished_work_goes_on(stored, live):
    check_the_past(live.up())

    live.wait("report")
    assert live.log("report") == "1 2" and "seen 1 2 with a key of 12" in live.log("caught")
    until(lambda: live.client.workload("chat")["replicas"]["ready"] == 1)
    live.wait(live.client.retry("burst")["id"])
    assert "seen 1 2 3 with" in live.log("burst")


@pytest.mark.slow
def test_a_backup_loads(stored, live, location):
    if isinstance(location, str):
        live.env["BURSTLANE_DATABASE_URL"] = location
    for file in live.home.glob("burstlane.db*"):
        file.unlink()
    live.command("restore", "backup.jsonl.gz")

    check_the_past(live.up())
    assert {workload["name"] for workload in live.client.workloads()} == {
        "caught",
        "chat",
        "report",
    }
    live.kill_server()  # It is paused, so a stop would wait for that work in vain.


def test_an_exported_audit_log_verifies(stored, live):
    head = json.loads((stored / "expected.json").read_text())["head"]
    live.command("audit", "verify", "audit.jsonl", "--head", head)


def test_checkpoints_open_and_can_be_continued(stored):
    with Checkpointer(stored / "checkpoints/numpy") as checkpoints:
        found = checkpoints.restore(rng=False)
        assert (found.step, repr(found.state)) == (2, repr(numpy_state(2)))
        np.testing.assert_equal(found.state["frozen"], numpy_state(2)["frozen"])
        checkpoints.save(3, numpy_state(3))
    assert repr(restore(stored / "checkpoints/numpy").state) == repr(numpy_state(3))

    with FinishedItems(stored / "checkpoints/items") as finished:
        assert list(finished.pending(["a", "b", 7])) == ["b"]


@pytest.mark.torch
def test_a_pytorch_checkpoint_opens(stored):
    require("torch")
    state, expected = torch_state(0), torch_state(3)

    assert restore(stored / "checkpoints/torch", state).step == 3
    assert state["model"].weight.equal(expected["model"].weight)
    assert state["optimiser"].param_groups[0]["lr"] == expected["optimiser"].param_groups[0]["lr"]
