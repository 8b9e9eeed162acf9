"""How long Google's preemption notice lasts. The server asks this without Google's SDK."""

from burstlane.model.config.pools import Pool

_NOTICE_S, LONG_NOTICE_S = 30, 120


def notice_s(pool: Pool) -> int:
    """Google has these two, and its notice does not say which one a machine has."""
    return LONG_NOTICE_S if pool.notice >= LONG_NOTICE_S else _NOTICE_S
