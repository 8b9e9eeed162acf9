"""Fair share: each team's recent use of GPUs, which fades with a half-life."""

import math

from burstlane.model.plan import Plan
from burstlane.model.units import HOUR
from burstlane.policy.state.cluster_state import ClusterState

# GPUs that are held now count as if for this long, so that teams with no past take turns too.
_LOOK_AHEAD_S = HOUR


def account(state: ClusterState, plan: Plan) -> None:
    """A plan follows every start and end, so this sees each change in what a team holds."""
    for team in state.fleet.config.teams:
        if (gpus := state.team_gpus[team]) != (state.shares.get(team) or (0, 0, 0))[2]:
            state.shares.set(team, (recent_use(state, team, plan.at), plan.at, gpus))
    for pool, task in plan.kept_for:
        state.kept_for.set(pool, task)
    for pool, task in list(state.kept_for.values.items()):
        if task not in state.queue:
            state.kept_for.forget(pool)


def recent_use(state: ClusterState, team: str, now: float) -> float:
    """GPU-seconds, each weighed by how long ago it was."""
    used, since, gpus = state.shares.get(team) or (0.0, now, 0)
    mean_life_s = state.fleet.config.fair_share.half_life / math.log(2)
    faded = math.expm1(-max(now - since, 0) / mean_life_s)
    return used * (1 + faded) - gpus * mean_life_s * faded


def standing(state: ClusterState, team: str, now: float, gpus: int) -> float:
    """The lowest goes first."""
    config = state.fleet.config
    ahead = gpus * min(_LOOK_AHEAD_S, config.fair_share.half_life)
    share = config.teams[team].share if team in config.teams else 1
    return (recent_use(state, team, now) + ahead) / share
