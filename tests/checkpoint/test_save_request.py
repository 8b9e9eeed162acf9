"""The server's request for a save reaches the checkpoint library through the supervisor."""

from types import SimpleNamespace

import numpy as np

from burstlane.checkpoint import Checkpointer
from burstlane.checkpoint.job import save_request
from burstlane.supervisor.network import reports
from tests.support.live import until


def test_the_library_saves_once_when_a_reply_asks_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("BURSTLANE_PROGRESS_FILE", str(tmp_path / "progress"))
    monkeypatch.setattr(save_request, "_LOOK_EVERY_S", 0)
    monkeypatch.setattr(reports, "call", lambda *_: {"heard": 0, "save": 1})
    member = {"contact": {}, "attempt": "job.0.1", "rank": 0}
    asked, state = tmp_path / "progress.asked", {"weights": np.zeros(3)}
    reporter = reports.Reporter(SimpleNamespace(path=tmp_path), member, asked)

    with Checkpointer(tmp_path / "saves", interval="1h") as checkpointer:
        assert not checkpointer.maybe_save(1, state)
        reporter.mention("reading")
        until(asked.exists)
        assert checkpointer.maybe_save(2, state)
        checkpointer.wait()
        assert not checkpointer.maybe_save(3, state)
    assert checkpointer.last_saved.step == 2
