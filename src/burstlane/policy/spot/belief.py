"""Sums up what has been seen of one instance type in one zone, and forecasts its next hours.

A zone is up while it has capacity. A spell is a stretch of time in which it stays up, or stays
down. Times are market seconds. Old evidence fades on three horizons: hours, days and weeks.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from burstlane.model.units import HOUR

HOURS_H, DAYS_H, WEEKS_H = 6.0, 48.0, 500.0
# A launch or a refusal speaks for this long. After that the zone counts as unseen.
FRESH_H = 0.25
PRIOR_SHARE = 0.65
PRIOR_AGE_H = 1.0
# Of the daily rhythm, what matters is the next few hours.
_LOOK_AHEAD_H = 2.0
_RADIANS_AN_HOUR = 2 * math.pi / 24


@dataclass(slots=True)
class Belief:
    """The evidence about one zone. It is stored, so its field names must not change."""

    known: bool = False
    up: bool = False
    seen_at: float = 0.0
    spell_began_at: float = 0.0
    last_spell_h: float = PRIOR_AGE_H
    # For each horizon, these are the faded hours in which the zone was seen, the hours in which it
    # had capacity, and the number of times that it lost it.
    seen_hours: float = 0.0
    seen_days: float = 0.0
    seen_weeks: float = 0.0
    up_hours: float = 0.0
    up_days: float = 0.0
    up_weeks: float = 0.0
    falls_hours: float = 0.0
    falls_days: float = 0.0
    # These are the 24-hour Fourier term of its capacity.
    daily_cos: float = 0.0
    daily_sin: float = 0.0


class ZoneForecast(NamedTuple):
    """A belief as of now, blended with the prior so that a little evidence is not overrated."""

    age_h: float
    """The age of the present spell. Spells are heavy-tailed, so an old one tends to last."""
    unseen_h: float
    last_spell_h: float
    share_hours: float
    """The share of the time with capacity, on this horizon and the next two."""
    share_days: float
    share_weeks: float
    falls_hours: float
    """How often it lost capacity for each hour with some, on this horizon and the next."""
    falls_days: float
    time_of_day: float
    """How far above its usual share the zone tends to be in the hours ahead."""


def observe(belief: Belief, now: float, up: bool, watched: bool) -> None:
    """Update the belief with whether the zone has capacity now.

    `watched` says that the zone is known not to have changed since it was last seen.
    """
    if not belief.known:
        belief.known, belief.up, belief.seen_at = True, up, now
        belief.spell_began_at = now - PRIOR_AGE_H * HOUR
        return
    gap_h = max(now - belief.seen_at, 0.0) / HOUR
    span_h = gap_h if watched else min(gap_h, FRESH_H)
    was_up = 1.0 if belief.up else 0.0
    fell = 1.0 if belief.up and not up and span_h == gap_h else 0.0

    keep, seen = _fade(gap_h, span_h, HOURS_H)
    belief.seen_hours = belief.seen_hours * keep + seen
    belief.up_hours = belief.up_hours * keep + seen * was_up
    belief.falls_hours = belief.falls_hours * keep + fell
    keep, seen = _fade(gap_h, span_h, DAYS_H)
    belief.seen_days = belief.seen_days * keep + seen
    belief.up_days = belief.up_days * keep + seen * was_up
    belief.falls_days = belief.falls_days * keep + fell
    keep, seen = _fade(gap_h, span_h, WEEKS_H)
    belief.seen_weeks = belief.seen_weeks * keep + seen
    belief.up_weeks = belief.up_weeks * keep + seen * was_up

    surprise = was_up - (belief.up_weeks + PRIOR_SHARE) / (belief.seen_weeks + 1)
    weight = surprise * 2 * math.sin(_RADIANS_AN_HOUR * span_h / 2) / _RADIANS_AN_HOUR
    phase = _RADIANS_AN_HOUR * (belief.seen_at / HOUR + span_h / 2)
    belief.daily_cos = belief.daily_cos * keep + weight * math.cos(phase)
    belief.daily_sin = belief.daily_sin * keep + weight * math.sin(phase)

    if up != belief.up:
        changed_at = now - (gap_h - span_h) * HOUR / 2
        belief.last_spell_h = max(changed_at - belief.spell_began_at, 0.0) / HOUR
        belief.up, belief.spell_began_at = up, changed_at
    belief.seen_at = now


def forecast_zone(belief: Belief, now: float, up: bool) -> ZoneForecast:
    """Return how the zone would look if it turned out to have capacity now, or to have none."""
    unseen_h = unseen_hours(belief, now)
    age_h, last_spell_h = max(now - belief.spell_began_at, 0.0) / HOUR, belief.last_spell_h
    if not belief.known:
        age_h = PRIOR_AGE_H
    elif up != belief.up:
        age_h, last_spell_h = unseen_h / 2, max(age_h - unseen_h / 2, 0.0)
    hours, days = math.exp(-unseen_h / HOURS_H), math.exp(-unseen_h / DAYS_H)
    phase = _RADIANS_AN_HOUR * (now / HOUR + _LOOK_AHEAD_H)
    rhythm = belief.daily_cos * math.cos(phase) + belief.daily_sin * math.sin(phase)
    return ZoneForecast(
        age_h,
        unseen_h,
        last_spell_h,
        recent_share(belief, now),
        (belief.up_days * days + 2 * PRIOR_SHARE) / (belief.seen_days * days + 2),
        (belief.up_weeks + 4 * PRIOR_SHARE) / (belief.seen_weeks + 4),
        (belief.falls_hours * hours + 0.5) / (belief.up_hours * hours + 1),
        (belief.falls_days * days + 0.5) / (belief.up_days * days + 1),
        2 * rhythm / (belief.seen_weeks + 48),
    )


def recent_share(belief: Belief, now: float) -> float:
    """Return the share of the last hours in which the zone had capacity."""
    keep = math.exp(-unseen_hours(belief, now) / HOURS_H)
    return (belief.up_hours * keep + PRIOR_SHARE) / (belief.seen_hours * keep + 1)


def unseen_hours(belief: Belief, now: float) -> float:
    """Return for how long nothing has been known of the zone, up to two days."""
    if not belief.known:
        return DAYS_H
    return min(max((now - belief.seen_at) / HOUR - FRESH_H, 0.0), DAYS_H)


def _fade(gap_h: float, span_h: float, horizon_h: float) -> tuple[float, float]:
    """Return the share of old evidence kept after a gap, and the weight of its first `span_h`."""
    keep = math.exp(-gap_h / horizon_h)
    return keep, horizon_h * (math.exp((span_h - gap_h) / horizon_h) - keep)
