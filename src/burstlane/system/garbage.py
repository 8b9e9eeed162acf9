"""Keeps Python's garbage collector from going over modules, which are never garbage."""

import atexit
import gc

_USUAL_THRESHOLDS = gc.get_threshold()
_OBJECTS_BETWEEN_PASSES = 20_000


def collect_seldom() -> None:
    """Suit the collector to a process that spends much of its life loading modules."""
    gc.set_threshold(_OBJECTS_BETWEEN_PASSES)
    atexit.register(gc.freeze)  # Python would take the modules apart only to exit.


def collect_as_usual() -> None:
    """Suit the collector to a process that has loaded, and will run for long.

    What exists now is left out of every later pass, since a pass stalls requests.
    """
    gc.freeze()
    gc.set_threshold(*_USUAL_THRESHOLDS)
    atexit.unregister(gc.freeze)
