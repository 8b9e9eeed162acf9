"""This module finds the nodes that come after their claims were withdrawn, or got another node.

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

# A node is looked for this long after its claim stopped waiting. By default, Karpenter and Cluster
# Autoscaler give up on a machine that has not registered in half that time.
AWAITED_S = 1800


def with_late_nodes(
    pool: ManagedPool, holdings: Holdings, held: Mapping[str, Holding]
) -> dict[str, Holding]:
    """Return the holdings, after recording each node that has come too late for its claim."""
    held = dict(held)
    awaited = sorted(awaiting(held.values()), key=lambda claim: claim.job.created_at)
    unclaimed = _unclaimed_nodes(pool, holdings, held) if awaited else []
    for claim in awaited:
        record = claim.record
        assert record.released_at is not None
        until = record.released_at + AWAITED_S
        suitable = [
            node for node in unclaimed if node.created_at <= until and _suits(pool, claim, node)
        ]
        if not suitable and time.time() <= until:
            continue
        said = answers.by_words(holdings.events_about_pods_of(claim.job) if suitable else ())
        changes: dict[str, object] = {"is_awaited": False}
        for host in suitable:
            if answers.may_have_brought(said, pool.facts.events, host.node.name):
                unclaimed.remove(host)
                changes |= {"host": host.node.name, "host_uid": host.uid, "is_ours": True}
                changes |= {"started_at": host.created_at, "released_at": host.created_at}
                changes |= {"came_late": True, "ended_at": None}
                break
        held[record.node] = replace(held[record.node], claim=claim.note(holdings.api, **changes))
    return held


def await_another(holdings: Holdings, claim: Claim) -> Claim:
    """Take a late node that came for somebody else out of the record, as ours may still come."""
    ordered_at, passed_over = claim.job.created_at, claim.record.passed_over
    return claim.note(
        holdings.api,
        host=None,
        host_uid="",
        started_at=None,
        released_at=ordered_at,
        ended_at=ordered_at,
        came_late=False,
        is_awaited=True,
        passed_over=[*passed_over, claim.record.host_uid],
    )


def awaiting(held: Iterable[Holding]) -> list[Claim]:
    """Return the claims that need no node, and for which one may still come."""
    return [holding.claim for holding in held if holding.claim.record.is_awaited]


def _unclaimed_nodes(
    pool: ManagedPool, holdings: Holdings, held: Mapping[str, Holding]
) -> list[ClusterNode]:
    """Return the present and past nodes that no claim has or waits for, oldest first."""
    # A node that is being deleted is in both lists for a moment.
    nodes = {node.uid: node for node in (*holdings.nodes().values(), *holdings.deleted_nodes())}
    records = [holding.claim.record for holding in held.values()]
    known = {uid for record in records for uid in (record.host_uid, *record.passed_over)}
    waiting = [
        holding.claim
        for holding, record in zip(held.values(), records, strict=True)
        if record.host is None and record.released_at is None
    ]
    return [
        node
        for node in sorted(nodes.values(), key=lambda node: node.created_at)
        if node.uid not in known and not any(_suits(pool, claim, node) for claim in waiting)
    ]


def _suits(pool: ManagedPool, claim: Claim, node: ClusterNode) -> bool:
    is_newer = node.created_at >= claim.job.created_at
    return is_newer and not claims.mismatch(pool, claim.record.pins, node.node)
