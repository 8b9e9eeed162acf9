"""These are the errors that burstlane raises. Each message names the cause and the fix."""

from collections.abc import Iterable

_MOST_LISTED = 80


class BurstlaneError(Exception):
    """Something failed. Commands exit with 1."""


class InputError(BurstlaneError, ValueError):
    """What was handed in is wrong, and nothing was changed. Commands exit with 2."""


class NotFoundError(InputError):
    """A name matches nothing."""


def near_miss(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known`, or else lists them."""
    import difflib

    names = sorted(known)
    close = difflib.get_close_matches(word[:100].lower(), names, n=1, cutoff=0.6)
    if close:
        return f"Did you mean `{close[0]}`?"
    if not names:
        return "There are none."
    more = f", and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"Choose from: {', '.join(names[:_MOST_LISTED])}{more}."
