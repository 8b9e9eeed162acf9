"""Fixtures that run a gateway and its replicas, with short intervals."""

import asyncio

import pytest
import uvloop

from burstlane.gateway import health_checks, serve, server_sync
from tests.support.gateways import Control, Replica, Running


@pytest.fixture(autouse=True)
def quick_chores(monkeypatch):
    monkeypatch.setattr(server_sync, "SYNC_EVERY_S", 0.03)
    monkeypatch.setattr(server_sync, "_SOONEST_S", 0.01)
    monkeypatch.setattr(server_sync, "_USAGE_EVERY_S", 0)
    monkeypatch.setattr(serve, "_CHECK_EVERY_S", 0.02)
    monkeypatch.setattr(health_checks, "_DOUBTFUL_EVERY_S", 0.02)


@pytest.fixture
def control():
    return Control()


@pytest.fixture
def start(control, tmp_path):
    started = []

    def start(**settings):
        settings.setdefault("loop", uvloop.new_event_loop)
        started.append(Running(control, tmp_path / "cache", **settings))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def gateway(start):
    return start()


@pytest.fixture(params=[uvloop.new_event_loop, asyncio.new_event_loop], ids=["uvloop", "asyncio"])
def either_loop(start, request):
    """uvloop is an extra, and the two loops' transports differ in their corners."""
    return start(loop=request.param)


@pytest.fixture
def replica():
    made = []

    def replica(name="a", **how):
        made.append(Replica(name, **how))
        return made[-1]

    yield replica
    for gateway in made:
        gateway.close()
