"""This module works out how many GPUs were in use over time, backwards from now."""

from collections import Counter, defaultdict
from collections.abc import Collection

from sqlalchemy import Connection, Double, bindparam, case, func, select

from burstlane.db import queries, tables

_ROWS = tables.ledger.c
_FAR = 1e18
_CHANGE = case((_ROWS.kind == "allocate", _ROWS.gpus), else_=-_ROWS.gpus)
_CHANGES = (
    select(
        _ROWS.market,
        func.sum(_CHANGE),
        func.sum((bindparam("end", type_=Double) - _ROWS.at) * _CHANGE),
    )
    .where(_ROWS.at > bindparam("start"), _ROWS.at <= bindparam("end", type_=Double))
    .where(_ROWS.kind.in_(("allocate", "release")), _ROWS.attempt.is_not(None))
    .group_by(_ROWS.market)
)


def gpus_in_use(
    connection: Connection, now: float, span_s: float, steps: int, teams: Collection[str] | None
) -> dict[str, list[float]]:
    """Return for each market the mean GPUs in use in `steps` equal periods, then the number now.

    It starts from the live attempts, and undoes the ledger's allocations and releases one period at
    a time.
    """
    level: Counter[str] = Counter()
    for team, attempt in queries.live_attempts(connection):
        if attempt.phase != "waiting" and (teams is None or team in teams):
            level[attempt.market] += attempt.gpus
    query = _CHANGES if teams is None else _CHANGES.where(_ROWS.team.in_(teams))
    changes: defaultdict[str, dict[int, tuple[int, float]]] = defaultdict(dict)
    step_s = span_s / steps
    # Each period has its own query, since sorting them all at once takes twice as long.
    for step in range(-1, steps):
        end = now - step * step_s if step >= 0 else _FAR  # A row may be newer than `now`.
        period = {"start": now - (step + 1) * step_s, "end": end}
        for market, total, gpu_s in connection.execute(query, period):
            changes[market][step] = int(total), gpu_s / step_s
    series = {}
    for market in level.keys() | changes.keys():
        means = series[market] = [float(level[market])]
        level[market] -= changes[market].get(-1, (0, 0.0))[0]
        for step in range(steps):
            total, weighted = changes[market].get(step, (0, 0.0))
            level[market] -= total
            # Each change counts for the part of its period that came after it.
            means.append(max(level[market] + weighted, 0))
        means.reverse()
    return series
