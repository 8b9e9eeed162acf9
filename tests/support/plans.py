"""These are builders for the planner's tests."""

import numpy as np

from burstlane.planner import stated_assumptions
from burstlane.planner.assumptions import assume
from burstlane.planner.history import Curve, History, Jobs, Series
from burstlane.planner.planning import make_plan
from burstlane.planner.replay.run import replay
from burstlane.planner.replay.scenario import scenario_for
from burstlane.planner.search import Search
from burstlane.planner.work import work_of

HOUR = 3600
DAY = 24 * HOUR
START = 1_767_225_600  # 2026-01-01 UTC
PRICES = {"owned_price": 1, "on_demand_price": 3, "spot_price": 1.5}
FRICTIONLESS = {"boot_time": 0, "idle_timeout": 0, "max_wait": 0, "interruption_rate": 0}


def jobs(rows, **columns):
    """Return a history of (hours from the start, hours long, GPUs[, team])."""
    rows = sorted(rows, key=lambda row: row[0])
    submit, duration, gpus = (np.array([row[at] for row in rows], dtype=float) for at in range(3))
    blank = np.full(len(rows), "", dtype=object)
    plain = {
        "submit": START + submit * HOUR,
        "start": START + submit * HOUR,
        "duration": duration * HOUR,
        "gpus": gpus,
        "nodes": np.ones(len(rows), dtype=np.int64),
        "running": np.zeros(len(rows), dtype=bool),
        "utilisation": np.full(len(rows), np.nan),
        "team": np.array([row[3] if len(row) > 3 else "" for row in rows], dtype=object),
        "workload_type": blank,
        "gpu_model": blank,
        "job_id": blank,
        "name": blank,
        "user": blank,
        "time_limit": np.full(len(rows), np.nan),
    }
    given = {name: np.array(values, dtype=plain[name].dtype) for name, values in columns.items()}
    return History(jobs=Jobs(**plain | given), has_starts="start" in columns)


def hourly(levels):
    return Curve(START + np.arange(len(levels) + 1.0) * HOUR, np.array(levels, dtype=float))


def series(levels):
    return History(series=Series(hourly(levels)))


def peaky(team="", days=15, base=8, peak=24):
    """Return rows for a base that never stops, and four busy hours a day."""
    rows = [(24 * day + 10, 4, 8, team) for day in range(days) for _ in range(peak // 8)]
    return rows + [(0, 24 * days, base, team)] * bool(base)


def random_rows(seed, count=200, sizes=(1, 1, 2, 4, 8)):
    random = np.random.default_rng(seed)
    submit, duration = random.uniform(0, 200, count), random.lognormal(0.5, 1, count)
    return list(zip(submit, duration, random.choice(sizes, count), strict=True))


def assumed(history, file=None, **flags):
    said = [stated_assumptions.from_file(file, "assume.yaml", "USD")] if file else []
    texts = {key: str(value) for key, value in (PRICES | flags).items() if value is not None}
    return assume(history, [*said, stated_assumptions.from_flags(texts, "USD")])


def searched(history, file=None, **flags):
    given = assumed(history, file, **flags)
    return Search(work_of(history, given), given)


def planned(history, file=None, config=None, **flags):
    return make_plan(history, assumed(history, file, **flags), config)


def replayed(search, option):
    return replay(scenario_for(option, search.work, search.given), search.work, search.given)
