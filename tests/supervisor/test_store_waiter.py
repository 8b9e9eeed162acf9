"""An attempt waits for a store that is full or away, within a time limit."""

from types import SimpleNamespace

import pytest

from burstlane.storage.store import StorageError, StoreFullError
from burstlane.supervisor.files import store_waiter
from tests.support.jobs import Node

HOUR = 3600
# This runs a supervisor whose waits take no time, and whose store has no outputs for five hours.
THROUGH_AN_OUTAGE = """
import itertools, pathlib, runpy, sys, types
from burstlane.supervisor.files import store_waiter

obstacle, clock = pathlib.Path(sys.argv[1]), itertools.count(step=300)
obstacle.touch()

def monotonic():
    if (now := next(clock)) == 5 * 3600:
        obstacle.unlink()
    return now

store_waiter.time, store_waiter._RETRY_S = types.SimpleNamespace(monotonic=monotonic), 0
del sys.argv[:3]
runpy.run_module("burstlane.supervisor", run_name="__main__")
"""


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


@pytest.mark.parametrize(
    ("ran_s", "succeeded", "waited_s"),
    [(60, True, 6 * HOUR), (9 * HOUR, True, 9 * HOUR), (9 * HOUR, False, 600)],
)
def test_outputs_wait_for_a_store_that_is_away_by_what_they_are_worth(
    monkeypatch, ran_s, succeeded, waited_s
):
    clock, warnings = SimpleNamespace(now=0), []
    monkeypatch.setattr(store_waiter, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def write():
        clock.now += 60
        raise StorageError(f"no answer at {clock.now}")

    outage_s = store_waiter.patience_for_outputs(ran_s, succeeded=succeeded)
    with pytest.raises(StorageError):
        store_waiter.StoreWaiter(warnings.append, lambda _: False).wait_to(write, outage_s=outage_s)
    assert (clock.now, len(warnings)) == (waited_s + 60, 1)


def test_a_finished_jobs_outputs_outlast_an_outage_of_hours(tmp_path):
    node = Node(tmp_path)
    (tmp_path / "store").mkdir()
    node.supervisor += ["-c", THROUGH_AN_OUTAGE, str(tmp_path / "store/outputs")]
    (line,) = node.run("echo weights > model.pt").lines
    assert line.startswith("burstlane: It waits for the store, up to 6h: Could not write")
    assert any(b"weights" in node.store.get(entry.key) for entry in node.store.list("outputs"))
