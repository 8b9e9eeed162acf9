"""This test checks that a slow forecast of the queue is reused."""

from types import SimpleNamespace

import pytest

from burstlane.server.routes import budgets


@pytest.mark.parametrize(("takes_s", "worked_out"), [(0.01, 60), (0.5, 6)])
def test_asking_every_second_takes_little_of_the_loops_time(monkeypatch, takes_s, worked_out):
    clock = SimpleNamespace(wall=0, cpu=0, calls=0)

    def forecast(state, workload, now):
        clock.cpu += takes_s
        clock.calls += 1
        return clock.calls

    fake_time = SimpleNamespace(monotonic=lambda: clock.wall, thread_time=lambda: clock.cpu)
    monkeypatch.setattr(budgets, "time", fake_time)
    monkeypatch.setattr(budgets, "forecast_start", forecast)
    monkeypatch.setattr(budgets, "_slow_forecasts", {})
    for clock.wall in range(60):
        assert budgets.recent_forecast(None, "sweep", clock.wall) == clock.calls
    assert clock.calls == worked_out
