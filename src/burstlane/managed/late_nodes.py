"""This module finds the nodes that come after their claims were withdrawn.

No autoscaler calls off a machine that it has ordered. Nothing of ours is put on such a node, so it
is known by its labels and its age, and by the autoscaler's having agreed to bring one.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace

from burstlane.managed import answers, claims
from burstlane.managed.claims import Claim
from burstlane.managed.holdings import ClusterNode, Holding, Holdings
from burstlane.model.providers.managed import ManagedPool

# A node is looked for this long after its claim was withdrawn. By default, Karpenter and Cluster
# Autoscaler give up on a machine that has not registered in half that time.
AWAITED_S = 1800


def with_late_nodes(
    pool: ManagedPool, holdings: Holdings, held: Mapping[str, Holding]
) -> dict[str, Holding]:
    """Return the holdings, after recording each node that has come for a withdrawn claim."""
    held = dict(held)
    for claim in sorted(awaiting(held.values()), key=lambda claim: claim.job.created_at):
        record = claim.record
        assert record.released_at is not None
        until = record.released_at + AWAITED_S
        nodes = [*holdings.nodes().values(), *holdings.deleted_nodes()]
        suitable = [
            node
            for node in nodes
            if node.created_at <= until and _suits(pool, claim, node)
            if not any(_may_be_for(pool, other.claim, node) for other in held.values())
        ]
        if not suitable and time.time() <= until:
            continue
        said = answers.by_words(holdings.events_about_pods_of(claim.job) if suitable else ())
        changes: dict[str, object] = {"is_awaited": False}
        if answers.has_agreed(said, pool.facts.events):
            host = min(suitable, key=lambda node: node.created_at)
            changes |= {"host": host.node.name, "host_uid": host.uid, "is_ours": True}
            changes |= {"started_at": host.created_at, "released_at": host.created_at}
            changes |= {"came_late": True, "ended_at": None}
        held[record.node] = replace(held[record.node], claim=claim.note(holdings.api, **changes))
    return held


def awaiting(held: Iterable[Holding]) -> list[Claim]:
    """Return the withdrawn claims for which a node may still come."""
    return [holding.claim for holding in held if holding.claim.record.is_awaited]


def _suits(pool: ManagedPool, claim: Claim, node: ClusterNode) -> bool:
    is_newer = node.created_at >= claim.job.created_at
    return is_newer and not claims.mismatch(pool, claim.record.pins, node.node)


def _may_be_for(pool: ManagedPool, claim: Claim, node: ClusterNode) -> bool:
    """Return whether the node is this claim's, or could be the one that it still waits for."""
    record = claim.record
    if record.host is not None:
        return record.host_uid == node.uid
    return record.released_at is None and _suits(pool, claim, node)
