"""This module divides amounts among teams so that no millionth is lost."""

from collections.abc import Mapping
from fractions import Fraction

from burstlane.db.books.postings import UNALLOCATED
from burstlane.model.config.config import Config

RULES = {
    "usage": "Each owned pool's idle time is shared by the GPU-hours used in that pool. Others' "
    "work, with its share, and a pool that nobody used stay unallocated.",
    "quota": "Each owned pool's idle time is shared by the teams' gpu_quota. Others' work stays "
    "unallocated.",
    "even": "Each owned pool's idle time is shared evenly among the teams. Others' work stays "
    "unallocated.",
    "none": "Owned pools' idle time and others' work stay unallocated.",
}


def idle_weights(config: Config, used: Mapping[str, float]) -> Mapping[str, float]:
    """Return each team's weight in sharing a pool's idle time.

    `used` is each team's GPU time in the pool, with other users' time as unallocated.
    """
    match config.books.share_owned:
        case "usage":
            return used
        case "quota":
            return {name: team.gpu_quota or 0 for name, team in config.teams.items()}
        case "even":
            return dict.fromkeys(config.team_names, 1)
    return {}


def apportion(amount: int, weights: Mapping[str, float]) -> dict[str, int]:
    """Divide an amount by weights. With no weights, it stays unallocated.

    The largest remainders get the odd millionths.
    """
    exact = {name: Fraction(weight) for name, weight in sorted(weights.items()) if weight > 0}
    if not exact:
        return {UNALLOCATED: amount}
    whole = sum(exact.values())
    parts = {name: divmod(amount * weight, whole) for name, weight in exact.items()}
    odd = amount - sum(floor for floor, _ in parts.values())
    lucky = set(sorted(parts, key=lambda name: -parts[name][1])[:odd])
    return {name: floor + (name in lucky) for name, (floor, _) in parts.items()}
