"""This module compares a cloud's listing with our records, in both directions."""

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
    NodeDraining,
    NodeFailed,
    NodeGone,
    NodeNeverJoined,
    NodePriced,
    OrphanRemoved,
    SpendFound,
)
from burstlane.model.money import charge

# A new machine may take this long to show in a listing.
INVISIBLE_S = 300
ORPHAN_GRACE_S = 10
# A real cloud's listing may drop a machine for a moment. One that was seen gets this many looks.
_LOOKS_TO_VANISH = 2
# A deletion gets this long to show, before it is asked for again.
_DELETING_S = 30
LEFTOVERS_EVERY_S = 60
_PRICES_EVERY_S = 600

log = logging.getLogger(__name__)


class ExpectedNode(NamedTuple):
    """This is a live node, as its record stood when the listing was asked for."""

    node: str
    launched: bool
    join_within_s: float | None  # None once it has joined, or is being returned
    lease_end: float
    defect: str = ""  # what its cluster says is wrong with it
    releasing: bool = False


class Sweep:
    """A sweep follows one pool's cloud.

    Its deadlines count only time in which listings succeed, and start afresh with the server.
    """

    def __init__(self, pool: str, clock: Clock) -> None:
        self._pool, self._clock = pool, clock
        self._timers = Timers()
        self._seen: set[str] = set()
        self._missing_since: dict[str, float] = {}
        self._removed: set[str] = set()  # orphans that are booked, and may linger in a listing
        self._priced: dict[str, NodePriced] = {}
        self._has_late_machine = False
        self._listed_at = self._tidied_at = -math.inf

    @property
    def is_waiting(self) -> bool:
        """Return whether a deadline or a late machine runs, so the cloud should be listed often."""
        return self._timers.running or self._has_late_machine

    def run(self, cloud: Cloud, expected: Sequence[ExpectedNode]) -> list[Event]:
        """List the machines, delete those with no record, and return an event for each change."""
        if self._clock.monotonic() < self._listed_at + cloud.poll_s:
            return []
        self._listed_at = self._clock.monotonic()
        try:
            listed = cloud.machines()
        except Exception:
            self._timers.blind()
            raise
        self._timers.tick(self._clock.monotonic())
        self._has_late_machine = any(one.came_late and one.ended_at is None for one in listed)
        # Should a name ever have two machines, the older live one is the node.
        machines: dict[str, Machine] = {}
        for machine in sorted(
            listed, key=lambda machine: (machine.ended_at is not None, machine.started_at)
        ):
            machines.setdefault(machine.node, machine)
        names = {node.node for node in expected}
        found = [
            self._compare(cloud, node, machines.get(node.node))
            for node in expected
            if node.launched
        ]
        priced = self._prices(
            [machines[name] for name in sorted(self._seen & names & machines.keys())]
        )
        self._seen &= names
        self._missing_since = {
            name: at for name, at in self._missing_since.items() if name in names - machines.keys()
        }
        self._removed &= {machine.id for machine in listed}
        orphans = [
            machine
            for machine in listed
            if machine.node not in names or machines[machine.node] is not machine
        ]
        swept = [*self._end_orphans(cloud, orphans), *self._tidy(cloud, names)]
        return [*priced, *filter(None, found), *swept]

    def _compare(
        self, cloud: Cloud, expected: ExpectedNode, machine: Machine | None
    ) -> Event | None:
        """Make one machine match its record. Return an event if it is gone or overdue."""
        now, overdue = self._clock.now(), self._timers.overdue
        if machine is None:
            since = self._missing_since.setdefault(expected.node, now)
            limit_s = (
                (_LOOKS_TO_VANISH - 1) * cloud.poll_s
                if expected.node in self._seen
                else INVISIBLE_S
            )
            if not overdue(("listing", expected.node), limit_s):
                return None
            # Some clouds don't list a deleted machine. It ended when it was first missed.
            return NodeGone(min(since, expected.lease_end), expected.node, "lost")
        self._seen.add(expected.node)
        if machine.ended_at is not None:
            return NodeGone(machine.ended_at, expected.node, machine.end_reason or "lost")
        if machine.leaving in ("reclaimed", "lease") and not expected.releasing:
            return NodeDraining(now, expected.node, machine.leaving)
        if machine.leaving and not expected.releasing:
            return NodeFailed(now, expected.node)
        if machine.stopped or (
            expected.releasing and overdue(("deleting", expected.node), _DELETING_S)
        ):
            _try_call(cloud.terminate, machine.id)
        elif machine.lease_end is not None and abs(machine.lease_end - expected.lease_end) >= 1:
            _try_call(cloud.renew, machine.id, expected.lease_end)
        if expected.join_within_s is not None and overdue(
            ("join", expected.node), expected.join_within_s
        ):
            return NodeNeverJoined(now, expected.node, expected.defect)
        return None

    def _prices(self, machines: Sequence[Machine]) -> list[NodePriced]:
        """Return the machines' new prices, and repeat unchanged ones now and then.

        The budget assumes the worst of any time for which no price is known.
        """
        now, before, news = self._clock.now(), self._priced, []
        self._priced = {}
        for machine in (machine for machine in machines if machine.prices):
            last = before.get(machine.node)
            if (
                not last
                or last.prices != machine.prices
                or machine.ended_at
                or now > last.at + _PRICES_EVERY_S
            ):
                news.append(
                    last := NodePriced(machine.ended_at or now, machine.node, machine.prices)
                )
            self._priced[machine.node] = last
        return news

    def _end_orphans(self, cloud: Cloud, orphans: Iterable[Machine]) -> Iterable[Event]:
        """Delete the machines that have had no record for a grace period, and book their cost."""
        for orphan in orphans:
            team = orphan.tags.get("team") or "unknown"
            if orphan.came_late and orphan.ended_at and orphan.id not in self._removed:
                self._removed.add(orphan.id)
                about = (self._pool, orphan.id, team, orphan.price, orphan.started_at)
                yield SpendFound(orphan.ended_at, *about)
            if orphan.came_late or orphan.ended_at is not None:
                continue
            if not self._timers.overdue(("orphan", orphan.id), ORPHAN_GRACE_S):
                continue
            if _try_call(cloud.terminate, orphan.id) and orphan.id not in self._removed:
                self._removed.add(orphan.id)
                now = self._clock.now()
                cost = charge(orphan.price, max(now - orphan.started_at, 0))
                yield OrphanRemoved(now, self._pool, orphan.id, team, cost)

    def _tidy(self, cloud: Cloud, live: set[str]) -> Iterable[Event]:
        """Delete the disks and interfaces that nodes have left behind.

        A live node's are left alone, since some are made before their machine.
        """
        if self._clock.monotonic() < self._tidied_at + LEFTOVERS_EVERY_S:
            return
        self._tidied_at = self._clock.monotonic()
        try:
            leftovers = cloud.leftovers()
        except CloudError as error:
            log.warning("Pool %s: disks and interfaces can't be listed: %s", self._pool, error)
            return
        for leftover in leftovers:
            if leftover.node not in live and _try_call(cloud.remove, leftover):
                yield LeftoverRemoved(
                    self._clock.now(), self._pool, leftover.kind, leftover.id, leftover.node
                )


def _try_call(call: Callable[..., None], *arguments: object) -> bool:
    """Make a cloud call, and return whether it succeeded.

    One machine's trouble must not hide the news of the others. The next sweep tries again.
    """
    try:
        call(*arguments)
    except CloudError as error:
        log.warning(
            "%s of %s failed, and will be tried again: %s", call.__name__, arguments[0], error
        )
        return False
    return True
