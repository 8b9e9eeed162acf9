"""Comparing a cloud's listing with our records, in both directions."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from burstlane.clouds.cloud import Cloud, CloudError, Machine
from burstlane.control.clock import Clock
from burstlane.control.timers import Timers
from burstlane.model.events import (
    Event,
    LeftoverRemoved,
    NodeGone,
    NodeNeverJoined,
    NodePriced,
    OrphanRemoved,
)
from burstlane.model.money import charge

# A new machine may take this long to show in a listing.
INVISIBLE_S = 300
ORPHAN_GRACE_S = 10
# A real cloud's listing may drop a machine for a moment. One that was seen gets this many looks.
_LOOKS_TO_VANISH = 2
# How long a deletion gets to show, before it is asked for again.
_DELETING_S = 30
LEFTOVERS_EVERY_S = 60
_PRICES_EVERY_S = 600

log = logging.getLogger(__name__)


class ExpectedNode(NamedTuple):
    """A live node, as its record stood when the listing was asked for."""

    node: str
    launched: bool
    join_within_s: float | None  # None once it has joined, or is being returned
    lease_end: float
    defect: str = ""  # what its cluster says is wrong with it
    releasing: bool = False


class Sweep:
    """Its deadlines count only time in which listings succeed, and start afresh with the server."""

    def __init__(self, pool: str, clock: Clock) -> None:
        self._pool, self._clock = pool, clock
        self._timers = Timers()
        self._seen: set[str] = set()
        self._missing_since: dict[str, float] = {}
        self._removed: set[str] = set()  # orphans that are booked, and may linger in a listing
        self._priced: dict[str, NodePriced] = {}
        self._listed_at = self._tidied_at = -math.inf

    @property
    def is_waiting(self) -> bool:
        return self._timers.running

    def run(self, cloud: Cloud, expected: Sequence[ExpectedNode]) -> list[Event]:
        if self._clock.monotonic() < self._listed_at + cloud.poll_s:
            return []
        self._listed_at = self._clock.monotonic()
        try:
            listed = cloud.machines()
        except Exception:
            self._timers.blind()
            raise
        self._timers.tick(self._clock.monotonic())
        # Should a name ever have two machines, the older live one is the node.
        machines: dict[str, Machine] = {}
        for machine in sorted(listed, key=lambda it: (it.ended_at is not None, it.started_at)):
            machines.setdefault(machine.node, machine)
        names = {it.node for it in expected}
        found = [self._compare(cloud, it, machines.get(it.node)) for it in expected if it.launched]
        priced = self._prices([machines[it] for it in sorted(self._seen & names & machines.keys())])
        self._seen &= names
        self._missing_since = {
            name: at for name, at in self._missing_since.items() if name in names - machines.keys()
        }
        self._removed &= {it.id for it in listed}
        orphans = [it for it in listed if it.node not in names or machines[it.node] is not it]
        swept = [*self._end_orphans(cloud, orphans), *self._tidy(cloud, names)]
        return [*priced, *filter(None, found), *swept]

    def _compare(self, cloud: Cloud, it: ExpectedNode, machine: Machine | None) -> Event | None:
        now, overdue = self._clock.now(), self._timers.overdue
        if machine is None:
            since = self._missing_since.setdefault(it.node, now)
            limit_s = (
                (_LOOKS_TO_VANISH - 1) * cloud.poll_s if it.node in self._seen else INVISIBLE_S
            )
            if not overdue(("listing", it.node), limit_s):
                return None
            # Deleted, it is listed no more on some clouds. It ended when it was first missed.
            return NodeGone(min(since, it.lease_end), it.node, "lost")
        self._seen.add(it.node)
        if machine.ended_at is not None:
            return NodeGone(machine.ended_at, it.node, machine.end_reason or "lost")
        if machine.stopped or (it.releasing and overdue(("deleting", it.node), _DELETING_S)):
            _attempt(cloud.terminate, machine.id)
        elif machine.lease_end is not None and abs(machine.lease_end - it.lease_end) >= 1:
            _attempt(cloud.renew, machine.id, it.lease_end)
        if it.join_within_s is not None and overdue(("join", it.node), it.join_within_s):
            return NodeNeverJoined(now, it.node, it.defect)
        return None

    def _prices(self, machines: Sequence[Machine]) -> list[NodePriced]:
        """Also when nothing has changed, since the budget assumes the worst of unknown time."""
        now, before, news = self._clock.now(), self._priced, []
        self._priced = {}
        for it in (it for it in machines if it.prices):
            last = before.get(it.node)
            if (
                not last
                or last.prices != it.prices
                or it.ended_at
                or now > last.at + _PRICES_EVERY_S
            ):
                news.append(last := NodePriced(it.ended_at or now, it.node, it.prices))
            self._priced[it.node] = last
        return news

    def _end_orphans(self, cloud: Cloud, orphans: Iterable[Machine]) -> Iterable[Event]:
        for it in orphans:
            if it.ended_at is not None or not self._timers.overdue(
                ("orphan", it.id), ORPHAN_GRACE_S
            ):
                continue
            if _attempt(cloud.terminate, it.id) and it.id not in self._removed:
                self._removed.add(it.id)
                now = self._clock.now()
                cost, team = charge(it.price, max(now - it.started_at, 0)), it.tags.get("team")
                yield OrphanRemoved(now, self._pool, it.id, team or "unknown", cost)

    def _tidy(self, cloud: Cloud, live: set[str]) -> Iterable[Event]:
        """A live node's parts are left alone: some are made before their machine."""
        if self._clock.monotonic() < self._tidied_at + LEFTOVERS_EVERY_S:
            return
        self._tidied_at = self._clock.monotonic()
        try:
            leftovers = cloud.leftovers()
        except CloudError as error:
            log.warning("Pool %s: disks and interfaces can't be listed: %s", self._pool, error)
            return
        for it in leftovers:
            if it.node not in live and _attempt(cloud.remove, it):
                yield LeftoverRemoved(self._clock.now(), self._pool, it.kind, it.id, it.node)


def _attempt(call: Callable[..., None], *arguments: object) -> bool:
    """One machine's trouble must not hide the news of the others. The next look tries again."""
    try:
        call(*arguments)
    except CloudError as error:
        log.warning(
            "%s of %s failed, and will be tried again: %s", call.__name__, arguments[0], error
        )
        return False
    return True
