"""Keeps each team's recent use of GPUs, which fades with a half-life, for fair share."""

import math

from burstlane.model.plan import Plan
from burstlane.model.units import HOUR
from burstlane.policy.state import topics
from burstlane.policy.state.state import State
from burstlane.policy.state.view import StateView

# GPUs that are held now count as if for this long, so that teams with no past take turns too.
_LOOK_AHEAD_S = HOUR


def account(state: State, plan: Plan) -> None:
    """Record each change in the GPUs that a team holds. A plan follows every start and end."""
    for team in state.fleet.config.teams:
        if (gpus := state.attempts.gpus_by_team[team]) != (
            state.facts[topics.SHARES].get(team) or (0, 0, 0)
        )[2]:
            state.facts[topics.SHARES].set(team, (recent_use(state, team, plan.at), plan.at, gpus))
    for pool, task in plan.kept_for:
        state.facts[topics.KEPT_FOR].set(pool, task)
    for pool, task in list(state.facts[topics.KEPT_FOR].values.items()):
        if task not in state.queue:
            state.facts[topics.KEPT_FOR].forget(pool)


def recent_use(state: StateView, team: str, now: float) -> float:
    """Return the team's GPU-seconds, each discounted by how long ago it was."""
    used, since, gpus = state.facts[topics.SHARES].get(team) or (0.0, now, 0)
    mean_life_s = state.fleet.config.fair_share.half_life / math.log(2)
    faded = math.expm1(-max(now - since, 0) / mean_life_s)
    return used * (1 + faded) - gpus * mean_life_s * faded


def weighted_use(state: StateView, team: str, now: float, gpus: int) -> float:
    """Return the team's use over its share if it holds this many GPUs. The lowest goes first."""
    config = state.fleet.config
    ahead = gpus * min(_LOOK_AHEAD_S, config.fair_share.half_life)
    share = config.teams[team].share if team in config.teams else 1
    return (recent_use(state, team, now) + ahead) / share
