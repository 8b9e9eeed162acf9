"""Defines what a plan tells its caller while it is being made."""

from burstlane.planner.options import OptionResult
from burstlane.planner.work import JobColumns

STEPS = (
    "Replaying a first guess",
    "Searching for the floor and the delay_cost",
    "Searching for the smallest fleet that waits as little",
    "Replaying other ways to wait",
)


class Watcher:
    """Is told how a plan is getting on. This one does nothing about it."""

    def step(self, number: int, work: JobColumns) -> None:
        """One of `STEPS` begins. They count from 1."""

    def replayed(self, replays: float) -> None:
        """This many replays are done, counting the parts of those that are running."""

    def first_answer(self, floor: OptionResult, fleet: OptionResult) -> None:
        """The demand curve's floor has been replayed, and so has a fleet that rents nothing."""
