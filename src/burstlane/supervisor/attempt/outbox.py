"""A member is kept ready for the server's absence, and hands its outbox in afterwards."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import MemberSpec, StoreAccess
from burstlane.storage.backends.signed import NoServerError, SignedStore
from burstlane.storage.locations import store_access
from burstlane.storage.outbox import OUTBOX_VARIABLE
from burstlane.storage.outbox.folder import OutboxFolder
from burstlane.storage.outbox.mirror import is_mirrored_whole
from burstlane.storage.outbox.store import ANSWER_WITHIN_S
from burstlane.storage.store import MissingObjectError
from burstlane.supervisor.attempt.results import result_key

# It calls often, to know of the server's absence before a notice leaves no time to find out.
_CALL_EVERY_S = 5
_CALL_WHILE_AWAY_S = 1


class OutboxKeeper:
    """Renews the permit to write to the outbox, and hands it in when a server is back.

    Make it before the store is opened. It does nothing in a pool that has no bucket.
    """

    def __init__(self, spec: MemberSpec, folder: Path) -> None:
        self._spec, self._folder = spec, OutboxFolder(folder)
        self._route = f"/outbox/{spec['rank']}"
        self._held: object = None  # How the server describes the permit that it last gave.
        self._slots = 0
        self._stopped = threading.Event()
        self._access = store_access()
        if self._access:
            os.environ[OUTBOX_VARIABLE] = str(folder)

    def start(self) -> None:
        """Get a permit, and learn what the task has stored. This waits for a server."""
        if not self._access or self._access["direct"]:
            return
        spec, store, mirror = self._spec, SignedStore(self._access), self._folder.mirror
        with suppress(BurstlaneError):  # The work can go on without one, and it is asked again.
            if not self._renew_permit(store):
                return
        self._folder.path.mkdir(parents=True, exist_ok=True)
        for entry in store.list(spec["checkpoints"]):
            with suppress(MissingObjectError):
                if is_mirrored_whole(entry.key):
                    mirror.note(entry.key, [store.get(entry.key)])
                else:
                    mirror.note_size(entry.key, entry.size)
        folders = [f"{key}/" for key in (spec["checkpoints"], spec["outputs"], spec["logs"])]
        self._folder.set_prefixes([*folders, result_key(spec["attempt"], spec["rank"])])
        threading.Thread(target=self._keep_in_touch, args=[self._access], daemon=True).start()

    def finish(self) -> bool:
        """Return whether the store has everything.

        If not, the server must not be told of the exit. It will hear of it from the engine, and
        then takes the outbox in before it acts on the news.
        """
        self._stopped.set()
        return self._folder.contents().is_empty

    def _keep_in_touch(self, access: StoreAccess) -> None:
        server, quiet_s = SignedStore(access, answer_within_s=ANSWER_WITHIN_S), 0
        while not self._stopped.wait(_CALL_WHILE_AWAY_S):
            quiet_s += _CALL_WHILE_AWAY_S
            if quiet_s < _CALL_EVERY_S and not self._folder.is_away:
                continue
            quiet_s = 0
            with suppress(BurstlaneError, OSError):
                self._call(server)

    def _call(self, server: SignedStore) -> None:
        try:
            with suppress(BurstlaneError):  # A server that refuses is there all the same.
                self._renew_permit(server)
            if self._folder.is_away:
                self._hand_in(server)
        except NoServerError:
            self._folder.mark_away()

    def _renew_permit(self, server: SignedStore) -> bool:
        """Return whether the pool has a bucket."""
        answer = server.call(f"{self._route}/permit", {"held": self._held}, "renew", "the permit")
        if answer["permit"]:
            self._folder.path.mkdir(parents=True, exist_ok=True)
            self._folder.set_permit(answer["permit"])
            self._held, self._slots = answer["held"], answer["permit"]["slots"]
        return bool(answer["has_bucket"])

    def _hand_in(self, server: SignedStore) -> None:
        with self._folder.handing_over():
            with self._folder.changing() as contents:
                contents.offer()
            taken = contents.is_empty
            while not taken:  # Each call waits a moment for the server's copying.
                taken = server.call(self._route, contents.index(), "hand in", "the outbox")["taken"]
            with self._folder.changing() as contents:
                contents.clear(self._slots)
            self._folder.mark_back()
