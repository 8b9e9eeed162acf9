"""A checkpointer's settings are its arguments, or else what the supervisor set for the attempt."""

import math
import operator
import os
from dataclasses import dataclass
from typing import Any, Literal

from burstlane.model.errors import InputError
from burstlane.model.units import parse_duration

DEFAULT_INTERRUPTION_RATE = 0.06
MAX_ATTEMPT = 999_999
MAX_KEEP = 10_000
MAX_NAME_LENGTH = 200
MAX_STEP = 2**63 - 1

Interval = float | Literal["auto", "none"]


@dataclass(frozen=True)
class Settings:
    """Holds a checkpointer's settings, once they are checked."""

    location: str
    task_location: str | None  # The task's own, which tells tasks apart.
    attempt: int | None
    keep: int
    interval: Interval
    gang_rate: float  # Interruptions an hour, of any node.
    notice_s: float | None
    total_steps: int | None
    progress_file: str | None


def read_settings(
    location: str | os.PathLike[str] | None,
    keep: int,
    interval: str | float | None,
    interruption_rate: float | None,
    notice: str | float | None,
    total_steps: int | None,
) -> Settings:
    """Check a checkpointer's arguments, and fill in the missing ones from the environment."""
    task_location = _variable("CHECKPOINT_URL")
    if location is None:
        location = task_location or _variable("CHECKPOINT_DIR")
    if not isinstance(location, str | os.PathLike):
        raise InputError(
            "There is nowhere to keep checkpoints. Pass a folder or a bucket's URL as the "
            "location, or run this as a burstlane job, which has one of its own."
        )
    attempt = _variable("ATTEMPT")
    nodes = whole_number("BURSTLANE_NODES", _variable("NODES") or 1, 1, 10**6)
    notice = _variable("NOTICE_S") if notice is None else notice
    if total_steps is not None:
        total_steps = whole_number("total_steps", total_steps, 0, MAX_STEP)
    return Settings(
        location=os.fspath(location),
        task_location=task_location,
        attempt=whole_number("BURSTLANE_ATTEMPT", attempt, 0, MAX_ATTEMPT) if attempt else None,
        keep=whole_number("keep", keep, 1, MAX_KEEP),
        interval=_interval(_variable("CHECKPOINT_INTERVAL") if interval is None else interval),
        gang_rate=nodes * _rate(interruption_rate),
        notice_s=None if notice is None else _seconds("notice", notice),
        total_steps=total_steps,
        progress_file=_variable("PROGRESS_FILE"),
    )


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """Return `value` as an integer, or refuse it if it is not one from `least` to `most`."""
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = least - 1
    if isinstance(value, bool) or not least <= number <= most:
        raise InputError(
            f"{name} is {value!r:.60}, but must be a whole number from {least} to {most:,}."
        )
    return number


def checked_name(name: Any) -> str | None:
    if name is None or (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH):
        return name
    raise InputError(
        f"name is {name!r:.60}, but must be text of 1 to {MAX_NAME_LENGTH} characters."
    )


def _variable(name: str) -> str | None:
    return os.environ.get(f"BURSTLANE_{name}") or None


def _interval(value: str | float | None) -> Interval:
    word = str(value).strip().lower()
    if value is None or word == "auto":
        return "auto"
    if word == "none":
        return "none"
    return _seconds("checkpoint interval (`auto`, `none` or a duration)", value)


def _seconds(name: str, value: str | float) -> float:
    try:
        return parse_duration(value)
    except (InputError, TypeError) as error:
        raise InputError(f"The {name} is wrong: {error}") from None


def _rate(given: float | None) -> float:
    value = _variable("INTERRUPTION_RATE") if given is None else given
    try:
        rate = DEFAULT_INTERRUPTION_RATE if value is None else float(value)
    except (TypeError, ValueError):
        rate = math.nan
    if not 0 <= rate <= 10**6:
        raise InputError(
            f"The interruption rate is {value!r:.60}. Give interruptions per node-hour, from 0 to "
            "a million, like 0.06."
        )
    return rate
