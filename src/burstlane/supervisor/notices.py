"""Watching a cloud's metadata service for notice of a reclaim, or of maintenance."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

from burstlane.model.errors import InputError, near_miss
from burstlane.system import http

__all__ = ["CLOUDS", "watch_notices"]

_MAX_REPLY_BYTES = 2**20
_TIMEOUT_S = 2.0
_WARN_EVERY_S = 300.0
# Maintenance may be announced days ahead. The node works on until it is this near.
_MAINTENANCE_LEAD_S = 900.0


class _ServiceError(Exception):
    pass


def watch_notices(
    cloud: str,
    url: str,
    on_notice: Callable[[float], None],
    warn: Callable[[str], None],
    stop: threading.Event,
    poll_s: float = 1.0,
    usual_s: float | None = None,
) -> None:
    """Poll until `stop` is set or a notice comes, and then call `on_notice(seconds left)` once.

    `url` is the base of the metadata service. Whatever that answers, this warns and goes on.
    `usual_s` is how long a notice that names no time lasts, if not the cloud's default.
    """
    if cloud not in CLOUDS:
        raise InputError(f"There are no reclaim notices for {cloud!r}. {near_miss(cloud, CLOUDS)}")
    if not 0 < poll_s <= 3600:
        raise InputError(f"Can't poll every {poll_s} s. Give a time above 0, and at most 3600.")
    service = CLOUDS[cloud](url, usual_s)
    warned_at: float | None = None
    while not stop.is_set():
        try:
            seconds_left = service.seconds_left()
        except (_ServiceError, *http.REQUEST_ERRORS, ValueError) as error:
            if warned_at is None or time.monotonic() - warned_at >= _WARN_EVERY_S:
                warned_at = time.monotonic()
                warn(
                    f"Can't read reclaim notices from {url}: {error}. Still trying; until that "
                    "works, this node may be taken without time to checkpoint."
                )
        else:
            warned_at = None
            if seconds_left is not None:
                on_notice(max(seconds_left, 0.0))
                return
        stop.wait(poll_s)


class _Service:
    _NOTICE_S = 30.0

    def __init__(self, url: str, usual_s: float | None) -> None:
        self._usual_s = usual_s or self._NOTICE_S
        try:
            parts = urlsplit(url or "")
            host, _ = parts.hostname, parts.port  # A bad port raises.
        except ValueError:
            host = None
        if not host or parts.scheme != "http":
            raise InputError(
                f"{url!r:.80} is not the address of a metadata service. Write it like http://HOST."
            )
        self._base_url = f"http://{parts.netloc}{parts.path.rstrip('/')}"

    def seconds_left(self) -> float | None:
        """Return None while neither a reclaim nor maintenance is near."""
        if (seconds := self._until_reclaim()) is not None:
            return seconds
        seconds = self._until_maintenance()
        return seconds if seconds is not None and seconds <= _MAINTENANCE_LEAD_S else None

    def _until_reclaim(self) -> float | None:
        raise NotImplementedError

    def _until_maintenance(self) -> float | None:
        """Count only maintenance that stops or restarts the machine, which ends a node."""
        raise NotImplementedError

    def _request(
        self, method: str, path: str, headers: dict[str, str], timeout_s: float = _TIMEOUT_S
    ) -> tuple[int, str]:
        url = self._base_url + path
        reply = http.send(method, url, headers, timeout_s=timeout_s, max_bytes=_MAX_REPLY_BYTES)
        return reply.status, reply.text.strip()

    def _fetch(
        self, method: str, path: str, headers: dict[str, str], timeout_s: float = _TIMEOUT_S
    ) -> str:
        status, text = self._request(method, path, headers, timeout_s)
        if status != 200:
            raise _ServiceError(f"{path} answered {status}")
        return text


class _Aws(_Service):
    _NOTICE_S = 120.0
    _token: str | None = None

    def _until_reclaim(self) -> float | None:
        if (text := self._read("spot/instance-action")) is None:
            return None
        notice = _json_object(text)
        if "action" not in notice:
            raise _ServiceError("the reply names no action")
        return _seconds_until(notice.get("time"), datetime.fromisoformat, self._usual_s)

    def _until_maintenance(self) -> float | None:
        events = _json(self._read("events/maintenance/scheduled") or "[]")
        if not isinstance(events, list):
            raise _ServiceError("the reply lists no events")
        return min(
            (
                _seconds_until(event.get("NotBefore"), parsedate_to_datetime, self._usual_s)
                for event in events
                if isinstance(event, dict) and event.get("State") == "active"
            ),
            default=None,
        )

    def _read(self, item: str) -> str | None:
        """Return None if the service has no such item."""
        had_token = self._token is not None
        status, text = self._ask(item)
        if status == 401 and had_token:  # It has expired, which is routine.
            status, text = self._ask(item)
        if status not in (200, 404):
            raise _ServiceError(f"the service answered {status}")
        return text if status == 200 else None

    def _ask(self, item: str) -> tuple[int, str]:
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
        token, self._token = self._token or self._fetch("PUT", "/latest/api/token", lifetime), None
        status, text = self._request(
            "GET", f"/latest/meta-data/{item}", {"X-aws-ec2-metadata-token": token}
        )
        if status != 401:
            self._token = token
        return status, text


class _Gcp(_Service):
    def _until_reclaim(self) -> float | None:
        path = "/computeMetadata/v1/instance/preempted"
        text = self._fetch("GET", path, {"Metadata-Flavor": "Google"}).upper()
        if text not in ("TRUE", "FALSE"):
            raise _ServiceError("the reply is neither TRUE nor FALSE")
        return self._usual_s if text == "TRUE" else None

    def _until_maintenance(self) -> float | None:
        """A machine with GPUs is told an hour ahead, but not when that hour began."""
        path = "/computeMetadata/v1/instance/maintenance-event"
        status, text = self._request("GET", path, {"Metadata-Flavor": "Google"})
        if status not in (200, 404):
            raise _ServiceError(f"{path} answered {status}")
        return _MAINTENANCE_LEAD_S if text == "TERMINATE_ON_HOST_MAINTENANCE" else None


class _Azure(_Service):
    _FIRST_CALL_S = 150.0  # It switches the service on, which can take two minutes.
    _answered = False
    _name: str | None = None
    _events: Sequence[dict[str, object]] = ()

    def _until_reclaim(self) -> float | None:
        timeout_s = _TIMEOUT_S if self._answered else self._FIRST_CALL_S
        path = "/metadata/scheduledevents?api-version=2020-07-01"
        events = _json_object(self._fetch("GET", path, {"Metadata": "true"}, timeout_s)).get(
            "Events"
        )
        self._answered = True
        if not isinstance(events, list):
            raise _ServiceError("the reply lists no events")
        self._events = [event for event in events if isinstance(event, dict)]
        return self._until_first("Preempt")

    def _until_maintenance(self) -> float | None:
        """A Freeze is left out: it pauses the machine for a few seconds, and nothing is lost."""
        return self._until_first("Reboot", "Redeploy", "Terminate")

    def _until_first(self, *kinds: str) -> float | None:
        starts = [
            event.get("NotBefore")  # Empty once the event has begun.
            for event in self._events
            if event.get("EventType") in kinds and self._ours(event)
        ]
        return min(
            (
                _seconds_until(start, parsedate_to_datetime, self._usual_s) if start else 0
                for start in starts
            ),
            default=None,
        )

    def _ours(self, event: dict[str, object]) -> bool:
        """The events of a whole placement group are shown to each of its machines."""
        path = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
        self._name = self._name or self._fetch("GET", path, {"Metadata": "true"}).lower()
        names = event.get("Resources")
        return isinstance(names, list) and self._name in (str(name).lower() for name in names)


CLOUDS: dict[str, type[_Service]] = {"aws": _Aws, "gcp": _Gcp, "azure": _Azure}


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _json_object(text: str) -> dict[str, object]:
    value = _json(text)
    if not isinstance(value, dict):
        raise _ServiceError("the reply is not a JSON object")
    return value


def _seconds_until(text: object, parse: Callable[[str], datetime], usual_s: float) -> float:
    """A notice with a time that can't be read is still a notice."""
    try:
        moment = parse(str(text))
    except ValueError:
        return usual_s
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
