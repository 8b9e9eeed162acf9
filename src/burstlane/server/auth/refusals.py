"""Refusals go to the audit log, but nobody can fill the log with them."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable

from burstlane.db.books.audit_log import record
from burstlane.db.database import Database, DatabaseError

log = logging.getLogger(__name__)

PER_MINUTE = 60
# All who could not say who they are share one allowance.
UNKNOWN = "unknown"


class Refusals:
    """This writes refusals to the audit log, up to `PER_MINUTE` for each actor."""

    def __init__(self, database: Database, clock: Callable[[], float] = time.monotonic) -> None:
        self._database, self._clock = database, clock
        self._lock = threading.Lock()
        self._minute = 0
        self._written: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()

    def note(
        self, action: str, actor: str, request: str, why: str, address: str, team: str | None = None
    ) -> None:
        """Record a refusal. Those over the allowance are only counted, in the actor's next row."""
        with self._lock:
            if (minute := int(self._clock() // 60)) != self._minute:
                self._minute, self._written = minute, Counter()
            if self._written[actor] >= PER_MINUTE:
                self._left_out[actor] += 1
                return
            self._written[actor] += 1
            left_out = self._left_out.pop(actor, 0)
        details = {"from": address} | ({"left_out": left_out} if left_out else {})
        message = f"{request[:200]}: {why[:1000]}".encode(errors="replace").decode()
        try:
            with self._database.writing() as connection:
                record(connection, action, message, actor=actor, team=team, details=details)
        except DatabaseError as error:  # The caller is refused all the same.
            log.warning("A refusal of %s is not in the audit log: %s", actor, error)
