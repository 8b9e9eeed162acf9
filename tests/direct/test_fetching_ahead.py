"""A direct node begins to fetch while its GPUs are checked, and still fails on a bad one."""

import threading
from unittest.mock import Mock

import pytest

from burstlane.control.act import direct_welcome
from burstlane.direct.node import booting
from burstlane.direct.node.gpus import BadGpuError
from burstlane.model.workload.remote import TEAM_KEYS, RemotePlace


@pytest.fixture
def boot(monkeypatch, tmp_path):
    """Return a function that runs the order of a boot's steps, with each step left out."""
    for name in ("stop_automatic_updates", "_replace_host_key", "disks", "users", "containers"):
        monkeypatch.setattr(booting, name, Mock())

    def boot(prove, start_fetching, setup=""):
        monkeypatch.setattr(booting.gpus, "prove", prove)
        monkeypatch.setattr(booting, "start_fetching", start_fetching)
        machine = booting.DirectMachine(tmp_path)
        machine.facts, machine.run_script = {"metadata": ""}, Mock()
        orders = {"host_key": "", "gpus": 1, "containers": True}
        orders |= {"fetch": {"inputs": ["weights"]}, "pull": {"image": "server", "login": None}}
        machine.prepare({"direct": orders, "cloud": {}, "tunnel": None, "setup": setup}, Mock())

    return boot


def test_the_image_and_the_weights_are_on_their_way_before_a_bad_gpu_is_found(boot):
    fetching, pulling = threading.Event(), threading.Event()
    booting.containers.pull_ahead = lambda *_: pulling.set()

    def prove(_):
        assert fetching.wait(60) and pulling.wait(60)
        raise BadGpuError("It is broken.")

    with pytest.raises(BadGpuError):
        boot(prove, lambda _: fetching.set())


def test_an_operators_script_runs_only_on_checked_gpus_and_before_any_fetching(boot):
    with pytest.raises(BadGpuError):
        boot(Mock(side_effect=BadGpuError("It is broken.")), start := Mock(), "mount /cache")
    assert not start.called


def test_a_node_is_given_only_the_secrets_that_its_fetching_needs():
    weights = Mock(is_dataset=False, place=RemotePlace("hf://lab/model", "hub"), version="abc")
    weights.name = "model"
    job = Mock(team="lab", inputs=[weights])
    job.spec = Mock(image="docker://lab/server", env={})
    secrets = {TEAM_KEYS: '{"HF_TOKEN": "key"}', "REGISTRY_PASSWORD": "word", "OTHER": "private"}
    orders, config = {}, Mock(pools={"cloud": Mock(cache=None)})
    direct_welcome._add_fetching(orders, config, job, "cloud", Mock(for_job=lambda *_: secrets))
    assert orders["pull"] == {"image": "lab/server", "login": ("", "word")}
    assert orders["fetch"]["keys"] == {"HF_TOKEN": "key"} and "private" not in str(orders)
    assert [wanted["commit"] for wanted in orders["fetch"]["inputs"]] == ["abc"]
