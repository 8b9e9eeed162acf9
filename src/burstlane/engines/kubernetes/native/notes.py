"""This module tells an object's owner things through events, which `kubectl describe` shows."""

import hashlib
import logging
import time
from datetime import UTC, datetime

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import ApiError, KubernetesApi, path_of
from burstlane.engines.kubernetes.native.objects import NativeObject

_MAX_MESSAGE = 1000
# Kubernetes drops an event after an hour, so one that still holds is offered again this often.
_REPEAT_S = 600
# News that keeps changing, such as an expected start, is told at most this often.
_NEWS_S = 30
_MAX_PER_SECOND = 10

log = logging.getLogger(__name__)


class Notes:
    """This class writes events, and remembers what each object was last told."""

    def __init__(self, api: KubernetesApi) -> None:
        self._api = api
        self._told: dict[str, tuple[float, str]] = {}  # by uid
        self._second, self._written = 0, 0

    def tell(self, about: NativeObject, words: str, *, refused: bool) -> None:
        """Write an event, unless it is too soon. The caller repeats this while the words hold."""
        now = time.monotonic()
        if int(now) != self._second:
            self._second, self._written = int(now), 0
            self._told = {
                uid: told for uid, told in self._told.items() if now - told[0] < _REPEAT_S
            }
        last = self._told.get(about.uid)
        is_too_soon = last and (last[1] == words or (not refused and now - last[0] < _NEWS_S))
        if is_too_soon or self._written >= _MAX_PER_SECOND:
            return
        self._told[about.uid], self._written = (now, words), self._written + 1
        try:
            self._api.create(path_of("events", about.namespace), _event(about, words, refused))
        except ApiError as error:  # In observe mode there is no right to write.
            log.debug("No event could be written for %s: %s", about.id, error)


def _event(about: NativeObject, words: str, refused: bool) -> dict[str, object]:
    """Return an event whose name follows from its content, so that it is never there twice."""
    digest = hashlib.sha256(f"{about.uid} {words}".encode(errors="replace")).hexdigest()[:16]
    moment = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    subject = {"namespace": about.namespace, "name": about.name, "uid": about.uid}
    return {
        "metadata": {"name": f"burstlane.{digest}"},
        "involvedObject": subject | {"apiVersion": about.kind.api, "kind": about.kind_name},
        "type": "Warning" if refused else "Normal",
        "reason": "NotAdopted" if refused else "Adopted",
        "message": words[:_MAX_MESSAGE],
        "source": {"component": marks.EVENT_SOURCE},
        "firstTimestamp": moment,
        "lastTimestamp": moment,
        "count": 1,
    }
