"""This module reports how the budgets stand, and a workload's place in the queue."""

import time

from fastapi import APIRouter

from burstlane.model.api.budgets import BudgetsView, QueueView
from burstlane.model.api.workloads import timestamp
from burstlane.model.errors import NotFoundError, near_miss
from burstlane.policy.money.budget_report import budget_report
from burstlane.policy.state.records import Workload
from burstlane.policy.state.view import StateView
from burstlane.policy.views.queue_forecast import QueueForecast, forecast_start
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.rules import Viewer

router = APIRouter()

# Laying out a long queue holds up the loop, so such an answer is reused for this many times as long
# as it took. A page that is left open then takes a small share of the loop's time.
_SLOW_S, _REUSE_FACTOR = 0.1, 20
_slow_forecasts: dict[str, tuple[float, QueueForecast | None]] = {}


@router.get("/budgets")
def budgets(
    installation: CurrentInstallation, caller: Viewer, team: str | None = None
) -> BudgetsView:
    """Return this month's spent, reserved and forecast for each team that the caller may see."""
    report = installation.loop.ask(lambda controller: budget_report(controller.state, time.time()))
    seen = {name for budget in report["teams"] if (name := budget["team"]) and caller.may(name)}
    if team is not None and team not in seen:
        raise NotFoundError(f"There is no such team that you may see. {near_miss(team, seen)}")
    shown = seen if team is None else {team}
    report["teams"] = [budget for budget in report["teams"] if budget["team"] in shown]
    report["workloads"] = [cap for cap in report["workloads"] if cap["team"] in shown]
    if caller.teams is not None:
        report["installation"] = None
    return report


def recent_forecast(state: StateView, workload: str, now: float) -> QueueForecast | None:
    """Forecast a workload's start, reusing a recent answer that was slow to work out.

    This has to run on the loop's thread.
    """
    began = time.monotonic()
    for name in [name for name, (until, _) in _slow_forecasts.items() if until <= began]:
        del _slow_forecasts[name]
    if workload in _slow_forecasts:
        return _slow_forecasts[workload][1]
    cpu_s = time.thread_time()
    found = forecast_start(state, workload, now)
    if (took_s := time.thread_time() - cpu_s) >= _SLOW_S:
        _slow_forecasts[workload] = time.monotonic() + took_s * _REUSE_FACTOR, found
    return found


def queue_view(installation: Installation, workload: Workload) -> QueueView | None:
    """Return a workload's place in the queue, or None if none of its tasks waits."""
    alone = workload.job.spec.kind == "job" and workload.job.spec.task_count == 1
    if workload.ended_at is not None or (alone and workload.state != "queued"):
        return None
    now = time.time()
    forecast = installation.loop.ask(
        lambda controller: recent_forecast(controller.state, workload.job.id, now)
    )
    if forecast is None:
        return None
    return QueueView(
        place=forecast.place,
        waiting=forecast.waiting,
        expected_start=timestamp(forecast.start_at),
        expected_wait_s=None
        if forecast.start_at is None
        else round(max(forecast.start_at - now, 0), 3),
        pool=forecast.pool,
        basis=forecast.basis,
    )
