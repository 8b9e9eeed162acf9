"""This module elects one leader among the servers that share a database.

The leader counts up a heartbeat. Another takes over once it has watched that count stand still
for `SILENCE_S` of its own monotonic time, so no two clocks have to agree, and a database that was
away deposes nobody. Safety does not rest on this timing: the epoch fences every commit.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from burstlane.control.clock import Clock
from burstlane.db import servers
from burstlane.db.database import Database, DatabaseError
from burstlane.db.servers import SILENCE_S, LeaderRecord, Server

BEAT_S = 1
# A longer gap between two looks is time in which the leader could not be seen.
_MAX_GAP_S = 2 * BEAT_S
# After a server gives up the lead, this is long enough for any other to take it.
_ABSTAIN_S = 5 * BEAT_S

log = logging.getLogger(__name__)


class Leadership:
    """This is one server's part in the election.

    One thread calls `look`. Others may read the attributes, and call `resign`.
    """

    def __init__(self, database: Database, server: Server, clock: Clock) -> None:
        self.server = server
        self.epoch: int | None = None  # while this server leads
        self.reloads: int | None = None
        self.peers: list[tuple[str, str | None]] = []  # each server's URL and authorities
        self._database, self._clock = database, clock
        self._seen: LeaderRecord | None = None
        self._seen_at = self._abstain_until = -float("inf")
        self._silent_s = 0.0

    @property
    def in_touch(self) -> bool:
        """Return whether this server has reached the database lately."""
        return self._clock.monotonic() - self._seen_at < SILENCE_S

    def look(self) -> None:
        """Show a heartbeat, and take the lead if it is free or its holder is silent."""
        try:
            self._look()
        except DatabaseError:
            self._seen = None
            raise

    def resign(self) -> None:
        """Give up the lead, and refrain from taking it for long enough that another server can."""
        epoch, self.epoch = self.epoch, None
        self._abstain_until = self._clock.monotonic() + _ABSTAIN_S
        if epoch is not None:
            with suppress(DatabaseError), self._database.autocommit() as connection:
                servers.resign(connection, epoch)

    def leave(self) -> None:
        """Remove this server's row, so that another takes over at once."""
        with suppress(DatabaseError), self._database.autocommit() as connection:
            servers.leave(connection, self.server.id)

    def keep(
        self, stopped: Callable[[], bool], fit: Callable[[], bool], wake: Callable[[], None]
    ) -> None:
        """Call `look` every `BEAT_S` while `fit`, until `stopped`.

        `wake` is called after each, and whenever another server has added to the inbox.
        """
        postgres, due, failing = self._database.postgres, 0.0, False
        while postgres and not stopped():
            if time.monotonic() >= due:
                due = time.monotonic() + BEAT_S
                try:
                    if fit():
                        self.look()
                    failing = False
                except Exception as error:
                    if not failing:
                        log.error("%s", error, exc_info=not isinstance(error, DatabaseError))
                    failing = True
                wake()
            left_s = max(due - time.monotonic(), 0)
            if self.epoch is not None and not failing and postgres.listen(left_s):
                wake()
            else:
                postgres.stop_listening()
                time.sleep(max(due - time.monotonic(), 0))

    def _look(self) -> None:
        """Send a heartbeat, read who leads, and claim the lead if it is free."""
        postgres, mine = self._database.postgres, self.server.id
        with self._database.autocommit() as connection:
            servers.heartbeat(connection, self.server)
            # The clock is read first, so that a wait for the answer is not counted as silence.
            now, lead = self._clock.monotonic(), servers.lead(connection)
            gap_s = min(now - self._seen_at, _MAX_GAP_S)
            self._silent_s = self._silent_s + gap_s if lead == self._seen else 0
            self._seen, self._seen_at, self.reloads = lead, now, lead.reloads
            if lead.epoch == self.epoch:
                servers.forget_silent(connection)
            else:
                self.epoch = None
                # It may be ours already, if the answer to a claim was lost.
                free = lead.beat is None or lead.leader == mine or self._silent_s >= SILENCE_S
                if free and now >= self._abstain_until:
                    if postgres and lead.leader and lead.leader != mine:
                        postgres.evict(connection, lead.leader)
                    self.epoch = servers.claim(connection, mine, lead.epoch)
            self.peers = [(peer.url, peer.ca) for peer in servers.listing(connection)]
