"""These tests run `burstlane demo`."""

import json

import psutil
import pytest

from tests.support.parts import shared

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("real", [False, True], ids=["made-up", "real-prices-and-trace"])
def test_the_interrupted_training_ends_bit_identical_and_nothing_is_left(live, real):
    flags = []
    if real:
        flags += ["--prices", shared("data/prices/gpu-instances.csv")]
        flags += ["--spot-trace", shared("data/spot/aws-2023-02-v100")]
    scratch = live.folder / "scratch"
    scratch.mkdir()
    live.env["TMPDIR"] = str(scratch)
    outcome = json.loads(live.command("demo", "--json", *flags).stdout)

    (train,), (reference,) = outcome["results"]["train"], outcome["results"]["reference"]
    assert train["weights_sha256"] == reference["weights_sha256"]
    assert reference["resumed_from"] == 0 < train["resumed_from"]
    assert train["loss"] < train["first_loss"] / 2
    places = {
        job["name"]: [(a["market"], a["state"]) for a in job["attempts"]]
        for job in outcome["workloads"]
    }
    assert places["train"][0] == ("spot", "reclaimed")
    assert places["claims"] == places["reference"] == [("owned", "succeeded")]
    bill = outcome["sandbox_bill"]
    assert not any(vm["running"] for vm in bill["vms"])
    assert ("a100x1" in {vm["type"] for vm in bill["vms"]}) != real
    assert float(outcome["cost"]["burst"]) == pytest.approx(float(bill["total"]), rel=0.01)
    assert list(scratch.iterdir()) == []
    commands = [
        " ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])
    ]
    assert [command for command in commands if str(scratch) in command] == []
