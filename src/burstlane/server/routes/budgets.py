"""How the budgets stand, and a workload's place in the queue."""

import time

from fastapi import APIRouter

from burstlane.model.api.budgets import BudgetsView, QueueView
from burstlane.model.api.workloads import timestamp
from burstlane.model.errors import NotFoundError, near_miss
from burstlane.policy.money.budget_report import budget_report
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.records import Workload
from burstlane.policy.views.queue_forecast import QueueForecast, forecast_start
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.rules import Viewer

router = APIRouter()

# Laying out a long queue holds up the loop, so such an answer is reused for this many times as long
# as it took. A page that is left open then takes a small share of the loop's time.
_SLOW_S, _REUSE_FACTOR = 0.1, 20
_slow_outlooks: dict[str, tuple[float, QueueForecast | None]] = {}


@router.get("/budgets")
def budgets(here: CurrentInstallation, caller: Viewer, team: str | None = None) -> BudgetsView:
    """This month's spent, reserved and forecast, for each team that the caller may see."""
    report = here.loop.ask(lambda controller: budget_report(controller.state, time.time()))
    seen = {name for it in report["teams"] if (name := it["team"]) and caller.may(name)}
    if team is not None and team not in seen:
        raise NotFoundError(f"There is no such team that you may see. {near_miss(team, seen)}")
    shown = seen if team is None else {team}
    report["teams"] = [it for it in report["teams"] if it["team"] in shown]
    report["workloads"] = [it for it in report["workloads"] if it["team"] in shown]
    if caller.teams is not None:
        report["installation"] = None
    return report


def recent_outlook(state: ClusterState, workload: str, now: float) -> QueueForecast | None:
    """On the loop's thread."""
    began = time.monotonic()
    for name in [name for name, (until, _) in _slow_outlooks.items() if until <= began]:
        del _slow_outlooks[name]
    if workload in _slow_outlooks:
        return _slow_outlooks[workload][1]
    cpu_s = time.thread_time()
    found = forecast_start(state, workload, now)
    if (took_s := time.thread_time() - cpu_s) >= _SLOW_S:
        _slow_outlooks[workload] = time.monotonic() + took_s * _REUSE_FACTOR, found
    return found


def queue_view(here: Installation, workload: Workload) -> QueueView | None:
    alone = workload.job.spec.kind == "job" and workload.job.spec.task_count == 1
    if workload.ended_at is not None or (alone and workload.state != "queued"):
        return None
    now = time.time()
    it = here.loop.ask(lambda controller: recent_outlook(controller.state, workload.job.id, now))
    if it is None:
        return None
    return QueueView(
        place=it.place,
        waiting=it.waiting,
        expected_start=timestamp(it.start_at),
        expected_wait_s=None if it.start_at is None else round(max(it.start_at - now, 0), 3),
        pool=it.pool,
        basis=it.basis,
    )
