"""This module works out until when each rented node has to be paid for, and whether it is leaving.

The autoscaler ends a node, and we don't. So a released node stays in the books until it has gone.
"""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import replace

from burstlane.clouds.cloud import Machine
from burstlane.managed import claims
from burstlane.managed.claims import ClaimRecord
from burstlane.managed.holdings import ClusterNode, Holding, Holdings, time_of_event
from burstlane.managed.late_nodes import await_another
from burstlane.model.events import NodeEnd
from burstlane.model.providers.managed import ManagedPool

# Other people's pods are looked for on a released node this often. Their own times say since when.
_LOOK_FOR_OTHERS_S = 15
# This is the end of a late node that turns out to have come for somebody else.
_NEVER_OURS = -math.inf

log = logging.getLogger(__name__)


def machine_of(record: ClaimRecord, claimed_at: float) -> Machine:
    """Return a claim as a machine. Until it has a node, it costs nothing."""
    has_node = record.started_at is not None
    # The controller adds the disk's price to a node of which it has a record.
    price = record.price + (record.disk_price if record.came_late else 0)
    return Machine(
        id=record.node,
        node=record.node,
        tags=record.tags,
        price=price if has_node else 0,
        started_at=record.started_at or claimed_at,
        ended_at=record.ended_at,
        end_reason=record.end_reason,
        lease_end=record.lease_end,
        came_late=record.came_late,
    )


class Lifetimes:
    """This class follows one pool's nodes to their ends, and writes each end in its claim."""

    def __init__(self, pool: ManagedPool, holdings: Holdings, owner: str) -> None:
        self._pool, self._holdings, self._owner = pool, holdings, owner
        self._looked_at: dict[str, float] = {}

    def machine(
        self, holding: Holding, held: Mapping[str, Holding], nodes: Mapping[str, ClusterNode]
    ) -> Machine:
        """Return the holding as a machine, with any news of its end."""
        claim, record = holding.claim, holding.claim.record
        if record.ended_at is not None:
            return machine_of(record, claim.job.created_at)
        host = self._host_of(record, nodes)
        leaving = None if record.released_at else self._leaving(holding, host)
        if (ended_at := self._end_of(holding, host, held)) is None:
            return replace(machine_of(record, claim.job.created_at), leaving=leaving)
        if ended_at == _NEVER_OURS:
            claim = await_another(self._holdings, claim)
        else:
            claim = self._holdings.release(holding).note(
                self._holdings.api,
                ended_at=max(ended_at, record.started_at or 0),
                end_reason="released" if record.released_at else leaving or "lost",
            )
        self._looked_at.pop(record.node, None)
        return machine_of(claim.record, claim.job.created_at)

    def _host_of(self, record: ClaimRecord, nodes: Mapping[str, ClusterNode]) -> ClusterNode | None:
        if record.host is None:
            return None
        host = nodes.get(record.host) or self._holdings.node_now(record.host)
        return host if host and host.uid == record.host_uid else None

    def _leaving(self, holding: Holding, host: ClusterNode | None) -> NodeEnd | None:
        """Return why a node that we have not released can't go on, or None if it can."""
        record, pod = holding.claim.record, holding.link_pod
        if claims.expired_at(holding.link or holding.claim.job):
            return "lease"
        if claims.is_being_taken(host and host.node, pod):
            return "reclaimed"
        if not (holding.claim.job.suspended or holding.claim.job.finished):
            return None  # It is still being launched.
        is_linked = pod is not None and pod.live and not pod.deleting
        is_sound = host and not claims.mismatch(self._pool, record.pins, host.node)
        return None if is_linked and is_sound else "lost"

    def _end_of(
        self, holding: Holding, host: ClusterNode | None, held: Mapping[str, Holding]
    ) -> float | None:
        """Return when the node stopped costing us money, or None if it still does."""
        record = holding.claim.record
        emptied_at = record.released_at or claims.expired_at(holding.link or holding.claim.job)
        if record.host is None or (emptied_at and not record.is_ours):
            return emptied_at
        successors = [
            started_at
            for other in held.values()
            if other is not holding and other.claim.record.host_uid == record.host_uid != ""
            if (started_at := other.claim.record.started_at or 0) > (record.started_at or 0)
        ]
        if successors:
            return min(successors)
        if host is None:
            return self._deletion_of(record, emptied_at)
        if emptied_at is None:
            return None
        if time.time() > (limit := emptied_at + self._pool.max_linger):
            log.warning(
                "The autoscaler keeps node %s, which was rented as %s. It is no longer booked, "
                "and may still be billed. Check that the cluster scales down.",
                record.host,
                record.node,
            )
            return limit
        return self._taken_over_at(record, emptied_at)

    def _deletion_of(self, record: ClaimRecord, emptied_at: float | None) -> float:
        """Return when a node was deleted: as seen, as the cluster recalls, or else as is usual."""
        if seen_at := self._holdings.deleted_at(record.host_uid):
            return seen_at
        for event in self._holdings.events_about(record.host_uid) if record.host_uid else ():
            if event.get("reason") == "RemovingNode":
                return time_of_event(event)
        usual = (emptied_at or record.lease_end) + self._pool.facts.keeps_empty_node_s
        return min(time.time(), usual)

    def _taken_over_at(self, record: ClaimRecord, emptied_at: float) -> float | None:
        """Return since when somebody else's work has kept the node, or None if none does."""
        now = time.monotonic()
        if now < self._looked_at.setdefault(record.node, now) + _LOOK_FOR_OTHERS_S:
            return None
        self._looked_at[record.node] = now
        theirs = [
            (at, pod)
            for at, pods in self._holdings.arrivals_on(record.host or "").items()
            for pod in pods
            if not (pod.is_daemon or pod.owner == self._owner)
            # A small pod that has strayed onto a GPU node is not what the node is paid for.
            if pod.requests.gpus or not record.size[0]
        ]
        # A late node that takes a pod older than itself was brought for that pod.
        if record.came_late and any(pod.created_at <= emptied_at for _, pod in theirs):
            return _NEVER_OURS
        arrivals = [max(at, emptied_at) for at, pod in theirs if pod.live and not pod.deleting]
        return min(arrivals, default=None)
