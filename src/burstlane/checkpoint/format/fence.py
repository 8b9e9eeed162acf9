"""Only the newest writer of the newest attempt of the newest task may commit.

The three are packed into the one number that the manifest log compares, six digits each. Tasks
matter where a script names its own location: submitted again, it is attempt 1 once more, and must
not be refused because last week's job reached attempt 3.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from burstlane.checkpoint.job.settings import Settings
from burstlane.storage.manifests import ManifestLog, SupersededError
from burstlane.storage.store import Store

_SPAN = 10**6


class Fence:
    """Holds one writer's claim to a location, which a later writer takes over."""

    def __init__(self, store: Store, log: ManifestLog, settings: Settings) -> None:
        self._store = store
        self._log = log
        self._attempt = settings.attempt
        own = settings.task_location in (None, settings.location)
        self._visiting_task = None if own else settings.task_location
        self._number: int | None = None

    def stop_earlier_attempts(self) -> None:
        """Shut out earlier attempts before a restore, so that none commits behind this one.

        This is done only in the attempt's own location: elsewhere this process may be just a
        reader.
        """
        if self._attempt is not None and self._visiting_task is None:
            with suppress(SupersededError):  # By a writer of this attempt, or else `take` says so.
                self._log.claim(self._attempt * _SPAN)

    def take(self) -> int:
        """Become the location's only writer, or check that it still is. Return the fence number."""
        with self.explained():
            if self._number is not None:
                self._log.check(self._number)
            elif self._attempt is None:
                self._number = self._log.claim_next()
            else:
                lowest = (self._task_number() * _SPAN + self._attempt) * _SPAN
                self._number = self._log.claim_next(lowest + 1, lowest + _SPAN - 1)
        return self._number

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Reword a `SupersededError` from the block, so that it names the location and the fix."""
        try:
            yield
        except SupersededError:
            raise SupersededError(
                f"A later attempt or writer has taken over {self._store.url}, so this one is "
                "superseded and may not save there. Stop it, or give it a location of its own."
            ) from None

    def _task_number(self) -> int:
        """Return this task's place among those that have written to a location not their own."""
        if self._visiting_task is None:
            return 0
        key = f"tasks/{hashlib.sha256(self._visiting_task.encode()).hexdigest()[:32]}"
        self._store.create(key, b"%d" % (self._log.newest_attempt() // _SPAN**2 + 1))
        return int(self._store.get(key))
