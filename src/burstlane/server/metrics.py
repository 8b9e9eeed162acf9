"""This module measures the Prometheus metrics.

Every label's values come from the config or from a fixed list, so their number is bounded.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, product
from typing import Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString
from sqlalchemy import Connection

from burstlane import __version__
from burstlane.books.reader import BEGINNING, END
from burstlane.books.use import current_use, sums_by_team_and_pool
from burstlane.control.controller import Controller
from burstlane.control.metrics import WAIT_BOUNDS_S, BucketCounts, LoopMetrics
from burstlane.db.books import use
from burstlane.model.config.config import Config
from burstlane.policy.money.budget_report import budget_report
from burstlane.policy.state import topics
from burstlane.policy.state.records import Outcome
from burstlane.policy.state.replicas import staying
from burstlane.policy.state.topics import EVERY_OFFER
from burstlane.policy.state.view import StateView
from burstlane.policy.views.spot_report import spot_report

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_RENTED = ("spot", "on-demand")
_OUTCOMES = [word for part in get_args(Outcome) for word in get_args(part)]


def measure(controller: Controller, now: float) -> list[Metric]:
    """Return all metrics. This has to run on the loop's thread.

    Only the leader reports on the installation, so that a sum over servers counts it once.
    """
    leads, config = controller.epoch is not None, controller.adapters.fleet.config
    found = [
        _family("info", "Always 1.", "version currency", {(__version__, config.currency): 1}),
        _family("leader", "1 if this server decides.", "", {(): leads}),
        *_loop_metrics(controller.metrics, config),
    ]
    if leads:
        state = controller.state
        found.append(
            _family("paused", "1 until `burstlane resume`.", "", {(): not controller.acts})
        )
        stopped = {(): state.facts[topics.UNAVAILABLE_OFFERS].get(EVERY_OFFER) is not None}
        found.append(_family("renting_stopped", "1 after an emergency stop.", "", stopped))
        found += [*_queue(state, now), *_gpus(state), *_replicas(state)]
        found += [*_money(state, now), *_spot(state, now)]
    return found


def measure_use(connection: Connection, config: Config, now: float) -> Iterator[Metric]:
    """Yield the metrics of what work really uses. Any thread of the leader may call this."""
    sums = sums_by_team_and_pool(current_use(connection, now))
    for resource, unit, words in (
        ("gpus", "", "GPUs"),
        ("gpu_memory", "_bytes", "GPU memory"),
        ("cpus", "", "CPU cores"),
        ("memory", "_bytes", "memory"),
    ):
        for which, about in (
            ("used", f"How much of their {words} running attempts really use."),
            ("measured", f"How much of the {words} that running attempts hold is measured."),
        ):
            name = f"{resource}_{which}"
            yield _family(f"attempt_{name}{unit}", about, "team pool", sums[name])
    rows = [
        row for row in use.gpu_seconds(connection, BEGINNING, END) if row.team in config.team_names
    ]
    for which, about in (
        ("measured", "GPU time whose use was measured, native jobs included."),
        ("busy", "The part of the measured GPU time in which the GPUs worked."),
    ):
        seconds = {(row.team, row.pool): getattr(row, which) for row in rows}
        yield _family(f"gpu_{which}_seconds", about, "team pool", seconds, kind="counter")


def exposition(found: list[Metric]) -> bytes:
    """Render the metrics, and those of this process, in Prometheus's text format."""

    class Measured:
        """This collector hands over metrics that have been measured already."""

        def collect(self) -> list[Metric]:
            return found

    registry = CollectorRegistry()
    registry.register(Measured())
    ProcessCollector(registry=registry)
    return generate_latest(registry)


def _loop_metrics(metrics: LoopMetrics, config: Config) -> Iterator[Metric]:
    yield _histogram("loop_seconds", "One turn of the loop.", "", {(): metrics.turns})
    failed = {(): metrics.failed_turns}
    yield _family("loop_failures", "Turns of which nothing was kept.", "", failed, kind="counter")
    waits = {
        (team,): metrics.waits.get(team, BucketCounts(WAIT_BOUNDS_S)) for team in config.team_names
    }
    yield _histogram("wait_seconds", "From a job's task being ready to running.", "team", waits)
    endings = {key: metrics.endings[key] for key in product(config.pools, _OUTCOMES)}
    yield _family(
        "attempts_ended", "Attempts that have ended.", "pool outcome", endings, kind="counter"
    )


def _queue(state: StateView, now: float) -> Iterator[Metric]:
    teams = state.fleet.config.team_names
    tasks, oldest = _zeros(teams), _zeros(teams)
    for line in state.queue.sub_queues.values():
        key = (line.scheduling_class.team,)
        tasks[key] += len(line.entries)
        if line.scheduling_class.kind == "job":
            oldest[key] = max(oldest[key], now - line.entries[0].ready_at)
    yield _family("queued_tasks", "Tasks that wait for a place.", "team", tasks)
    yield _family("queue_age_seconds", "The age of the oldest job that waits.", "team", oldest)


def _gpus(state: StateView) -> Iterator[Metric]:
    """Yield the metrics of GPUs and nodes, by pool and market."""
    config = state.fleet.config
    burst = [name for name, pool in config.pools.items() if not pool.owned]
    held = _zeros(state.fleet.owned, ["owned"]) | _zeros(burst, _RENTED)
    used, others, nodes = dict(held), _zeros(state.fleet.owned), _zeros(burst, _RENTED)
    for pool, owned in state.fleet.owned.items():
        held[pool, "owned"] = sum(node.shape.gpus for node in owned if node.up)
        others[pool,] = sum(node.others.gpus for node in owned if node.up)
    for node in state.nodes.values():
        held[node.offer.pool, node.offer.market] += node.offer.shape.gpus
        nodes[node.offer.pool, node.offer.market] += 1
    for attempt in state.attempts.values():
        if attempt.phase != "waiting":
            key = (attempt.pool, attempt.market)
            used[key] = used.get(key, 0) + attempt.gpus
    caps = {(pool,): config.burst_pool(pool).max_gpus for pool in burst}
    away = {
        (pool,): pool in state.facts[topics.OUTAGES].values for pool in state.rules.shared_pools
    }
    yield _family("gpus", "GPUs that are owned and up, or rented.", "pool market", held)
    yield _family("gpus_in_use", "GPUs that burstlane's attempts hold.", "pool market", used)
    yield _family(
        "gpus_used_by_others", "GPUs that other work on the cluster holds.", "pool", others
    )
    yield _family("gpus_cap", "The pool's `max_gpus`.", "pool", caps)
    yield _family(
        "rented_nodes", "Rented nodes, including those that are booting.", "pool market", nodes
    )
    yield _family("engine_unreachable", "1 while a cluster does not answer.", "pool", away)


def _replicas(state: StateView) -> Iterator[Metric]:
    ready = _zeros(state.fleet.config.team_names, ("service", "worker"))
    starting = dict(ready)
    for workload in state.workloads.long_running.values():
        for replica in staying(state, workload):
            (ready if replica.ready else starting)[workload.job.team, workload.job.spec.kind] += 1
    yield _family("replicas_ready", "Replicas that are ready.", "team kind", ready)
    yield _family(
        "replicas_pending", "Replicas that are wanted but not ready.", "team kind", starting
    )


def _money(state: StateView, now: float) -> Iterator[Metric]:
    """Yield the metrics of budgets and quotas, for each team and for the installation."""
    report = budget_report(state, now)
    whole: Mapping[str, Any] = report["installation"] or {}
    for name, key, about in (
        ("budget", "budget", "The budget for this month's burst spend."),
        ("spent", "spent", "This month's burst spend."),
        ("reserved", "reserved", "Money reserved for leases and earmarks in this month."),
        ("spend_forecast", "forecast", "The burst spend expected in the whole month."),
        ("spend_per_hour", "per_hour", "The hourly cost of the nodes that are rented now."),
    ):
        teams: list[Mapping[str, Any]] = list(report["teams"])
        values = {(team["team"],): float(team[key]) for team in teams if team[key] is not None}
        yield _family(f"team_{name}", about, "team", values)
        yield _family(name, about, "", {} if whole.get(key) is None else {(): float(whole[key])})
    gpus = {(team["team"],): team["gpus"] for team in report["teams"]}
    quotas = {
        (team["team"],): team["gpu_quota"]
        for team in report["teams"]
        if team["gpu_quota"] is not None
    }
    yield _family("team_gpus", "GPUs that the team holds, owned and rented.", "team", gpus)
    yield _family("team_gpu_quota", "The team's `gpu_quota`.", "team", quotas)


def _spot(state: StateView, now: float) -> Iterator[Metric]:
    """Yield the metrics of spot interruptions, by pool."""
    pools = {(pool["pool"],): pool for pool in spot_report(state, now)}
    rates = {
        key: pool["per_1000_gpu_hours"] or 0 for key, pool in pools.items() if pool["gpu_hours"]
    }
    drifts = {key: bool(pool["alert"]) for key, pool in pools.items()}
    yield _family(
        "spot_interruptions_per_1000_gpu_hours",
        "The rate of spot interruptions seen so far.",
        "pool",
        rates,
    )
    yield _family("spot_drift", "1 if spot interruptions are off the assumed rate.", "pool", drifts)


def _zeros(*labels: Iterable[str]) -> dict[tuple[str, ...], float]:
    return dict.fromkeys(product(*labels), 0)


def _family(
    name: str, about: str, labels: str, values: Mapping[Any, float], kind: str = "gauge"
) -> Metric:
    family = Metric(f"burstlane_{name}", about, kind)
    sample = family.name + "_total" * (kind == "counter")
    for key, value in values.items():
        family.add_sample(sample, dict(zip(labels.split(), key, strict=True)), float(value))
    return family


def _histogram(name: str, about: str, labels: str, tallies: Mapping[Any, BucketCounts]) -> Metric:
    family = HistogramMetricFamily(f"burstlane_{name}", about, labels=labels.split())
    for key, tally in tallies.items():
        bounds = [*map(floatToGoString, tally.bounds), "+Inf"]
        counts = accumulate(tally.counts[index] for index in range(len(bounds)))
        family.add_metric(key, list(zip(bounds, counts, strict=True)), tally.total)
    return family
