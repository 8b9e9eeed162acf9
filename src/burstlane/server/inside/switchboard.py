"""The switchboard keeps this server's spare tunnels, one for each running member."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from burstlane.server.inside.streams import TunnelEnd
from burstlane.system.frames import Frame, FrameKind

# An attempt's id, and a rank.
MemberId = tuple[str, int]

ANSWER_WITHIN_S = 10
# A member that somebody has asked for is admitted for this long, however many spares there are.
_WANTED_FOR_S = 60


class Switchboard:
    """Only the event loop may use it. `most` says how many spares there is room for."""

    def __init__(self, most: Callable[[], int]) -> None:
        self._most = most
        self._spares: dict[MemberId, TunnelEnd] = {}
        self._wanted_until: dict[MemberId, float] = {}
        self._waiting: dict[MemberId, set[asyncio.Event]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Run what outlasts its request. The loop itself keeps no hold on a task."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def has_room_for(self, member: MemberId) -> bool:
        is_wanted = self._wanted_until.get(member, 0) > time.monotonic()
        return is_wanted or member in self._spares or len(self._spares) < self._most()

    async def keep(self, member: MemberId, end: TunnelEnd) -> None:
        """Keep a member's new spare, in place of any that it had."""
        try:
            await end.receive(ANSWER_WITHIN_S)
        except OSError:
            return end.abort()
        if older := self._spares.get(member):
            older.abort()
        self._spares[member], end.is_spare = end, True

        def forget(_: object) -> None:
            if self._spares.get(member) is end:
                del self._spares[member]

        end.closed.add_done_callback(forget)
        for arrived in self._waiting.get(member, ()):
            arrived.set()
        return None

    async def call(self, member: MemberId, wait_s: float) -> TunnelEnd | None:
        """Return a tunnel on which the member has just answered, if one comes within `wait_s`.

        A spare may have died unnoticed. Nothing is asked of it before it answers, so trying the
        next can't run a command twice.
        """
        deadline = time.monotonic() + wait_s
        while True:
            if end := self._spares.pop(member, None):
                end.is_spare = False
                end.send(Frame(FrameKind.CALL))
                with suppress(OSError):
                    if (await end.receive(ANSWER_WITHIN_S)).kind == FrameKind.READY:
                        return end
                end.abort()
            elif (left_s := deadline - time.monotonic()) > 0:
                await self._arrival(member, left_s)
            else:
                return None

    async def _arrival(self, member: MemberId, timeout_s: float) -> None:
        now, arrived = time.monotonic(), asyncio.Event()
        self._wanted_until = {key: at for key, at in self._wanted_until.items() if at > now}
        self._wanted_until[member] = now + _WANTED_FOR_S
        waiting = self._waiting.setdefault(member, set())
        waiting.add(arrived)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(arrived.wait(), timeout_s)
        finally:
            waiting.discard(arrived)
            if not waiting:
                del self._waiting[member]
