"""These fixtures run services and workers through the controller, on a virtual clock."""

import pytest

from tests.support.serving import FakeQueue, Serving


@pytest.fixture
def serving(tmp_path):
    return lambda **config: Serving(tmp_path, **config)


@pytest.fixture
def queue(monkeypatch):
    fake = FakeQueue()
    monkeypatch.setattr("burstlane.control.observe.replicas.open_queue", lambda *_: fake)
    return fake


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """For tests that hand in nothing that is accepted."""
    return Serving(tmp_path_factory.mktemp("idle"))
