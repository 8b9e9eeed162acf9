"""The table of obstacles: every reason why a task can't use a place just now, and what it means.

A refusal that depends only on the config and the fleet belongs in `eligibility.pools`. For one
that depends on what is running, on money or on the time:

1. Add a row below. Its effects are all that the rest of the scheduler needs to know about it.
2. Return it from a check in `checks`.
3. If its words need figures, add a function to `explain._WORDS_WITH_FIGURES`.
"""

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal

from burstlane.model.limits import MAX_JOIN_FAILURES
from burstlane.model.reasons import RefusalReason
from burstlane.policy.state.state import MAX_RECLAIMS_WITHOUT_PROGRESS

Effect = Literal[
    # It may clear soon, so a task with a deadline may wait for a spot offer that has it.
    "transient",
    # The queue forecast can estimate when it will clear.
    "foreseeable",
    # A shorter or longer task might not meet it, so the tasks behind this one get their turn.
    "depends-on-length",
    # There is capacity, but it is held for earlier work. A shorter task might backfill it.
    "held-back",
    # Once the task has waited its turn, what it lacks is held for it as that comes free.
    "earns-a-hold",
    # Preempting other work at home could remove it.
    "preemption-helps",
    # The team has the quota and only lacks capacity, so that quota is not lent to others.
    "claims-quota",
    # The pool's idle nodes count against its cap, so they are released at once.
    "releases-idle-nodes",
]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Obstacle:
    """One reason why a candidate is refused. These are finer than the codes that users see."""

    reason: RefusalReason
    """The public code, which `why` shows and the API returns."""
    words: str
    """What `why` says beside the code."""
    effects: Set[Effect]
    """How the scheduler treats a task that meets it. With none, the task simply waits."""


# Capacity at home.

FULL = Obstacle(
    reason="no-capacity",
    words="no node has enough free capacity",
    effects={"foreseeable", "earns-a-hold", "preemption-helps", "claims-quota"},
)
NODES_HELD = Obstacle(
    reason="no-capacity",
    words="the free capacity is kept for earlier work that has nowhere else to go",
    effects={"foreseeable", "held-back", "preemption-helps", "claims-quota"},
)
CLUSTER_QUEUE = Obstacle(
    reason="no-capacity",
    words="work waits in the cluster's own queue",
    effects={"foreseeable", "preemption-helps", "claims-quota"},
)
CLUSTER_DECIDES = Obstacle(
    reason="no-capacity",
    words="it keeps its place in the cluster's own queue, and may start there at any moment",
    effects=set(),
)
PREEMPTING = Obstacle(
    reason="no-capacity",
    words="other work is checkpointing to free capacity for it",
    effects={"foreseeable", "claims-quota", "releases-idle-nodes"},
)
ENGINE_UNREACHABLE = Obstacle(
    reason="no-capacity",
    words="the pool's cluster can't be used",
    effects=set(),
)

# Quotas, caps and budgets.

TEAM_QUOTA = Obstacle(
    reason="quota",
    words="the team holds its whole GPU quota",
    effects={"transient", "foreseeable", "earns-a-hold"},
)
QUOTA_HELD = Obstacle(
    reason="quota",
    words="the team's free quota is kept for its earlier, larger work",
    effects={"transient", "foreseeable", "held-back"},
)
CAP = Obstacle(
    reason="cap",
    words="the pool has rented as much as it may",
    effects={"transient", "foreseeable", "earns-a-hold", "claims-quota", "releases-idle-nodes"},
)
CAP_HELD = Obstacle(
    reason="cap",
    words="what the cap has left is kept for earlier work",
    effects={"transient", "foreseeable", "held-back"},
)
BUDGET = Obstacle(
    reason="budget",
    words="the budget does not cover it",
    effects={"foreseeable", "depends-on-length"},
)

# Moving data.

SLOW_TRANSFER = Obstacle(
    reason="transfer",
    words="moving the data takes longer than waiting beside it",
    effects={"depends-on-length"},
)
LINK_FULL = Obstacle(
    reason="link",
    words="a link is full",
    effects=set(),
)

# The risks of spot.

NO_CHECKPOINT = Obstacle(
    reason="not-spot-safe",
    words="it has no checkpoint",
    effects={"depends-on-length"},
)
NO_PROGRESS = Obstacle(
    reason="not-spot-safe",
    words=f"it was reclaimed {MAX_RECLAIMS_WITHOUT_PROGRESS} times or more without progress",
    effects=set(),
)
GANG_ON_SPOT = Obstacle(
    reason="not-spot-safe",
    words="with restarts, this gang costs more than on-demand",
    effects=set(),
)
DEADLINE = Obstacle(
    reason="deadline",
    words="the deadline leaves no time for a reclaim",
    effects=set(),
)
NEEDS_COVER = Obstacle(
    reason="spread",
    words="the service's spot replicas need on-demand cover first",
    effects=set(),
)
CROWDED_ZONE = Obstacle(
    reason="spread",
    words="another zone has fewer of the service's spot replicas",
    effects=set(),
)

# What the cloud can supply.

OFFER_UNAVAILABLE = Obstacle(
    reason="no-capacity",
    words="the offer is unavailable for a while",
    effects={"transient"},
)
NODES_NEVER_JOIN = Obstacle(
    reason="no-capacity",
    words=(
        f"{MAX_JOIN_FAILURES} nodes in a row never joined; mend the pool, then run `burstlane up`"
    ),
    effects=set(),
)
RESERVATION_FULL = Obstacle(
    reason="no-capacity",
    words="the reservation's nodes are all in use",
    effects=set(),
)
RESERVATION_ENDS = Obstacle(
    reason="no-capacity",
    words="the reservation ends too soon",
    effects=set(),
)
