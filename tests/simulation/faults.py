"""This module decides what goes wrong, and how often.

Each seed has its own mix, so that no fault hides another.
"""

from collections import Counter

# The chance of each at one opportunity: a call, a transaction, a message or a tick.
CHANCES = {
    "crash": 0.008,
    "commit fails": 0.014,
    "clock jumps": 0.042,
    "slow call": 0.112,
    "late answer": 0.056,
    "throttled": 0.21,
    "cloud times out after succeeding": 0.35,
    "sold out": 0.35,
    "listed late": 0.4,
    "missing from a listing": 0.07,
    "never joins": 0.168,
    "zone reclaimed": 0.07,
    "rented node lost": 0.056,
    "owned node lost": 0.042,
    "partition": 0.056,
    "preempted": 0.042,
    "engine times out after succeeding": 0.08,
    "engine away": 0.042,
    "report delayed": 0.28,
    "report repeated": 0.28,
}


class Crash(BaseException):
    """This stands for SIGKILL, so no handler of errors gets to run."""


class Faults:
    """This class draws whether each kind of fault strikes, by the seed's own mix."""

    def __init__(self, draw, only=None):
        self._draw, self.struck, self.on = draw, Counter(), True
        self._chances = {
            name: chance * draw.choice([0, 1, 1, 2]) for name, chance in CHANCES.items()
        }
        if only is not None:
            self._chances = {name: CHANCES[name] * (name in only) for name in CHANCES}

    def strikes(self, name):
        if not self.on or self._draw.random() >= self._chances[name]:
            return False
        self.struck[name] += 1
        return True

    def may_crash(self):
        if self.strikes("crash"):
            raise Crash
