"""Weights and packages are fetched side by side, and ahead of the attempt where a node can."""

import os
from dataclasses import asdict

import pytest

from burstlane.model.workload.remote import RemotePlace
from burstlane.supervisor.preparation.ahead import fetch_ahead
from tests.support.hub import running_hub
from tests.support.live import until
from tests.support.wheels import Index

pytestmark = pytest.mark.slow


@pytest.fixture
def sources(tmp_path):
    index = Index(tmp_path / "index", cacheable=True)
    index.add("scoring", "1.0")
    with running_hub() as hub:
        wanted = {"name": "model", "variable": "BURSTLANE_INPUT_MODEL", "is_dataset": False}
        wanted["commit"] = hub.push("lab/small", {"weights": b"w" * 2000})
        wanted["place"] = asdict(RemotePlace("hf://lab/small", hub.url))
        requirements = [f"--index-url {index.url}", "scoring"]
        yield hub, index, {"remote_inputs": [wanted], "requirements": requirements}
    index.close()


def test_the_packages_are_installed_while_the_weights_are_on_their_way(member, sources, tmp_path):
    class HeldBack(dict):
        """The hub hands a large file out only once the package is installed."""

        def __getitem__(self, digest):
            until(lambda: list(tmp_path.glob("burstlane-*/requirements/*.done")))
            return super().__getitem__(digest)

    hub, _, needs = sources
    hub.large_files = HeldBack(hub.large_files)
    run = f"scoring > {tmp_path}/seen; wc -c < $BURSTLANE_INPUT_MODEL/weights >> {tmp_path}/seen"
    assert member(run, setup='test -s "$BURSTLANE_INPUT_MODEL/weights"', **needs).wait() == 0
    assert (tmp_path / "seen").read_text().split() == ["scoring", "1.0", "2000"]


def test_what_was_fetched_ahead_is_not_downloaded_again(member, sources, tmp_path):
    hub, index, needs = sources
    cache = tmp_path / f"burstlane-{os.getuid()}-vision"
    orders = {"cache": str(cache), "team": "vision", "inputs": needs["remote_inputs"], "keys": {}}
    fetch_ahead(orders, needs | {"code": None, "environment": None, "env": {}})
    assert any(path.endswith(".whl") for path in index.requests) and hub.requests
    hub.requests.clear()
    assert member("scoring && test -s $BURSTLANE_INPUT_MODEL/weights", **needs).wait() == 0
    logs = (path for path in (tmp_path / "store/logs").rglob("*") if path.is_file())
    said = "".join(path.read_text() for path in logs)
    # uv says "Prepared" of the wheels that its cache lacked.
    assert "Installed 1 package" in said and "Prepared" not in said and not hub.requests


def test_no_index_is_asked_ahead_while_the_image_may_name_another(sources, tmp_path, monkeypatch):
    _, index, _ = sources
    monkeypatch.setenv("UV_INDEX_URL", index.url)  # It stands for the node's default, a public one.
    orders = {"cache": str(tmp_path / "cache"), "team": "vision", "inputs": [], "keys": {}}
    fetch_ahead(orders, {"requirements": ["scoring"], "code": None, "environment": None, "env": {}})
    assert not index.requests
