"""Releases rented nodes that have nothing to run."""

from bisect import bisect_right

from burstlane.model.plan import Start
from burstlane.policy.eligibility.payers import EVERYONE
from burstlane.policy.scheduler.queue_pass import Blocked
from burstlane.policy.scheduler.selection import awaits_cleared_nodes
from burstlane.policy.scheduler.snapshot import Snapshot


def release_idle_nodes(snapshot: Snapshot, blocked: list[Blocked]) -> None:
    """Release nodes after their idle timeout, or sooner if they keep other work waiting.

    An idle node does that by using up its pool's cap, or a budget that the other work needs.
    """
    state, now = snapshot.state, snapshot.now
    if not blocked and not (state.nodes.reviews and state.nodes.reviews[0][0] <= now):
        return
    halts = (halt.most_pressing for halt in blocked)
    renting = [
        halt for halt in halts if not awaits_cleared_nodes(snapshot, halt.request, halt.selection)
    ]
    pools, teams = _limits_in_the_way(renting)
    timed_out = {
        name
        for _, name in state.nodes.reviews[: bisect_right(state.nodes.reviews, (now, "\uffff"))]
    }
    taken = {
        slot.node
        for action in snapshot.plan.actions
        if isinstance(action, Start)
        for slot in action.slots
    }
    for name in sorted(state.nodes.idle if pools or teams else timed_out & state.nodes.idle.keys()):
        node = state.nodes[name]
        if name in taken or name in snapshot.released:
            continue
        if name in timed_out:
            snapshot.release(name, "idle")
        elif node.offer.pool in pools or node.team in teams or EVERYONE in teams:
            snapshot.release(name, "idle, and in the way")


def _limits_in_the_way(blocked: list[Blocked]) -> tuple[set[str], set[str]]:
    """Return the pools whose caps, and the teams whose budgets, keep a task from bursting."""
    pools, teams = set(), set()
    for halt in blocked:
        for candidate in halt.selection.candidates if halt.selection.trigger else ():
            if candidate.has_effect("releases-idle-nodes"):
                pools.add(candidate.pool)
            # A workload's own `max_cost` is not helped by releasing the nodes of others.
            if candidate.shortfall and not candidate.shortfall.limit.scope.workload:
                teams.add(candidate.shortfall.limit.scope.team)
    return pools, teams
