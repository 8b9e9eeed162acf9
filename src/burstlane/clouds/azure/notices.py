"""This module reads Azure's notices of reclaims and maintenance.

This runs on nodes, so it uses only the standard library.
"""

from collections.abc import Sequence
from email.utils import parsedate_to_datetime

from burstlane.supervisor.notices import (
    TIMEOUT_S,
    MetadataReader,
    NoticeError,
    json_object,
)


class AzureNotices(MetadataReader):
    """This asks the Scheduled Events service."""

    _FIRST_CALL_S = 150.0  # It switches the service on, which can take two minutes.
    _answered = False
    _name: str | None = None
    _events: Sequence[dict[str, object]] = ()

    def _until_reclaim(self) -> float | None:
        timeout_s = TIMEOUT_S if self._answered else self._FIRST_CALL_S
        path = "/metadata/scheduledevents?api-version=2020-07-01"
        events = json_object(self._fetch("GET", path, {"Metadata": "true"}, timeout_s)).get(
            "Events"
        )
        self._answered = True
        if not isinstance(events, list):
            raise NoticeError("the reply lists no events")
        self._events = [event for event in events if isinstance(event, dict)]
        return self._until_first("Preempt")

    def _until_maintenance(self) -> float | None:
        """Return the time to a restart or an end. A Freeze only pauses the machine for a few
        seconds.
        """
        return self._until_first("Reboot", "Redeploy", "Terminate")

    def _until_first(self, *kinds: str) -> float | None:
        starts = [
            event.get("NotBefore")  # Empty once the event has begun.
            for event in self._events
            if event.get("EventType") in kinds and self._ours(event)
        ]
        return min(
            (self._seconds_until(start, parsedate_to_datetime) if start else 0 for start in starts),
            default=None,
        )

    def _ours(self, event: dict[str, object]) -> bool:
        """Return whether an event is this machine's. It is shown those of its whole placement
        group.
        """
        path = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
        self._name = self._name or self._fetch("GET", path, {"Metadata": "true"}).lower()
        names = event.get("Resources")
        return isinstance(names, list) and self._name in (str(name).lower() for name in names)
