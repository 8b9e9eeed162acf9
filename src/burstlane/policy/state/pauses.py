"""The part of the state that follows the pauses which are under way.

Only the rooms are stored, each with its task. After a restart or a reload, the scheduler finds the
pauses that still pay, and asks again.
"""

from burstlane.model.plan import Clearing, Plan, Room
from burstlane.policy.eligibility.wait_terms import WaitTerms
from burstlane.policy.state.records import Attempt


class Pauses:
    """The jobs that may be paused, the nodes that are being cleared, and when to look for more."""

    def __init__(self) -> None:
        self.pausable: dict[str, tuple[Attempt, WaitTerms]] = {}
        """The attempts on owned nodes whose lane, kind and owner all allow a pause, with the
        prices of their waits."""
        self.clearings: dict[str, Clearing] = {}
        """The nodes that are being cleared, by the task that they are for."""
        self.rooms: dict[str, Room] = {}
        """The room that is kept for each task that was paused and has not been home since."""
        self.next_looks: dict[tuple[str, str], float] = {}
        """No pause paid for some kind of need, so none is sought for it before this time."""

    def follow(self, plan: Plan) -> None:
        for task in plan.cleared:
            del self.clearings[task]
        for clearing in plan.clearings:
            self.clearings[clearing.task] = clearing
        self.next_looks.update(plan.next_looks)
