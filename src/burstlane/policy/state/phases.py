"""The phases of workloads, attempts and nodes, and the one table of legal changes between them.

A task has no phases. It is live until `Tasks.end` gives it an ending and removes it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Ending = Literal["succeeded", "failed", "cancelled"]
WorkloadState = Literal["queued", "starting", "running"] | Ending
AttemptPhase = Literal["waiting", "starting", "running", "stopping", "ended"]
NodePhase = Literal["launching", "booting", "ready", "releasing", "gone"]

Phase = TypeVar("Phase", bound=str)


class IllegalPhaseChangeError(RuntimeError):
    """A transition asked for a change of phase that the table does not allow. This is a bug."""


@dataclass(frozen=True)
class Lifecycle(Generic[Phase]):
    """The phases that may follow each phase of one kind of record."""

    noun: str
    next_phases: Mapping[Phase, tuple[Phase, ...]]

    def check(self, name: str, before: Phase, after: Phase) -> None:
        """Raise an error unless the named record may go from `before` to `after`."""
        if after not in self.next_phases[before]:
            raise IllegalPhaseChangeError(
                f"{self.noun} {name} can't go from {before} to {after}. "
                "This is a bug in burstlane, so please report it."
            )


# A live workload's state sums up its attempts, so it goes back and forth as they come and go.
WORKLOAD_LIFECYCLE: Lifecycle[WorkloadState] = Lifecycle(
    "Workload",
    {
        "queued": ("starting", "running", "succeeded", "failed", "cancelled"),
        "starting": ("queued", "running", "succeeded", "failed", "cancelled"),
        "running": ("queued", "starting", "succeeded", "failed", "cancelled"),
        "succeeded": (),
        "failed": (),
        "cancelled": (),
    },
)

ATTEMPT_LIFECYCLE: Lifecycle[AttemptPhase] = Lifecycle(
    "Attempt",
    {
        # A waiting attempt never ends. If it is not launched, it is withdrawn and leaves no row.
        "waiting": ("starting",),
        "starting": ("running", "stopping", "ended"),
        "running": ("stopping", "ended"),
        # An attempt may be told to stop again, with another grace period.
        "stopping": ("stopping", "ended"),
        "ended": (),
    },
)

NODE_LIFECYCLE: Lifecycle[NodePhase] = Lifecycle(
    "Node",
    {
        # A launch whose outcome is unknown has to be seen through before it can be undone.
        "launching": ("booting", "gone"),
        "booting": ("ready", "releasing", "gone"),
        "ready": ("releasing", "gone"),
        "releasing": ("gone",),
        "gone": (),
    },
)
