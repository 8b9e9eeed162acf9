"""An attempt waits for a full store, within one time limit."""

from types import SimpleNamespace

import pytest

from burstlane.storage.store import StoreFullError
from burstlane.supervisor.files import store_waiter


def test_an_attempts_waits_for_a_full_store_share_one_limit(monkeypatch):
    pauses, warnings = [], set()
    monkeypatch.setattr(store_waiter, "time", SimpleNamespace(monotonic=lambda: sum(pauses)))

    def write():
        raise StoreFullError("it is full")

    waiting = store_waiter.StoreWaiter(warnings.add, pauses.append)
    for _ in ("outputs", "log"):
        with pytest.raises(StoreFullError):
            waiting.wait_to(write)
    assert (sum(pauses), warnings) == (600, {"It waits for room, up to 10m: it is full"})
