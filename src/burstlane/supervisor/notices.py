"""This module watches for a cloud's notice that it will reclaim this machine, or stop it for
maintenance.

A built-in provider has a `MetadataReader` in its own folder. A plug-in's package is not installed
on the node, so its descriptor holds a shell script, which the server sends at enrolment.
"""

import json
import math
import os
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import UTC, datetime
from pkgutil import resolve_name
from urllib.parse import urlsplit

from burstlane.model.errors import InputError
from burstlane.model.wire.nodes import CloudOrders
from burstlane.system import http

TIMEOUT_S = 2.0
# Maintenance may be announced days ahead. The node works on until it is this near.
MAINTENANCE_LEAD_S = 900.0
_MAX_REPLY_BYTES = 2**20
_SCRIPT_TIMEOUT_S = 10
_WARN_EVERY_S = 300.0


class NoticeError(Exception):
    """The cloud's answer does not say whether there is a notice."""


def watch_notices(
    cloud: CloudOrders,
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
    It returns at once on a cloud that gives no notices.
    """
    if not 0 < poll_s <= 3600:
        raise InputError(f"Can't poll every {poll_s} s. Give a time above 0, and at most 3600.")
    if (reader := _reader_for(cloud, url, usual_s or cloud["notice_s"])) is None:
        return
    warned_at: float | None = None
    while not stop.is_set():
        try:
            seconds_left = reader.seconds_left()
        except (NoticeError, *http.REQUEST_ERRORS, ValueError) as error:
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


class NoticeReader(ABC):
    """One cloud's way of telling a machine that its end is near."""

    @abstractmethod
    def seconds_left(self) -> float | None:
        """Return the time until the machine's end, or None while there is no notice."""


class ScriptReader(NoticeReader):
    """Gets notices by running a provider's `notice_script`."""

    def __init__(self, script: str, url: str, usual_s: float) -> None:
        self._script, self._url, self._usual_s = script, url, usual_s

    def seconds_left(self) -> float | None:
        try:
            done = subprocess.run(
                ["/bin/sh", "-c", self._script],
                env={**os.environ, "METADATA": self._url},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_SCRIPT_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise NoticeError(f"the script took over {_SCRIPT_TIMEOUT_S} s") from None
        if done.returncode:
            said = " ".join(done.stderr.split())[-300:]
            raise NoticeError(f"the script ended with code {done.returncode}: {said}")
        if not done.stdout.strip():
            return None
        try:
            seconds = float(done.stdout)
        except ValueError:
            seconds = math.nan
        # A notice with a time that can't be read is still a notice.
        return seconds if math.isfinite(seconds) else self._usual_s


class MetadataReader(NoticeReader):
    """Gets notices of reclaims and of maintenance from a metadata service, over HTTP."""

    def __init__(self, url: str, usual_s: float) -> None:
        self._usual_s = usual_s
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
        if (seconds := self._until_reclaim()) is not None:
            return seconds
        seconds = self._until_maintenance()
        return seconds if seconds is not None and seconds <= MAINTENANCE_LEAD_S else None

    @abstractmethod
    def _until_reclaim(self) -> float | None:
        """Return the seconds until the machine is reclaimed, or None if that is not announced."""

    @abstractmethod
    def _until_maintenance(self) -> float | None:
        """Return the seconds until maintenance that stops or restarts the machine, if any."""

    def _request(
        self, method: str, path: str, headers: dict[str, str], timeout_s: float = TIMEOUT_S
    ) -> tuple[int, str]:
        """Return the status and the text of the service's reply."""
        url = self._base_url + path
        reply = http.send(method, url, headers, timeout_s=timeout_s, max_bytes=_MAX_REPLY_BYTES)
        return reply.status, reply.text.strip()

    def _fetch(
        self, method: str, path: str, headers: dict[str, str], timeout_s: float = TIMEOUT_S
    ) -> str:
        """Return the text of the service's reply. Raise NoticeError unless its status is 200."""
        status, text = self._request(method, path, headers, timeout_s)
        if status != 200:
            raise NoticeError(f"{path} answered {status}")
        return text

    def _seconds_until(self, text: object, parse: Callable[[str], datetime]) -> float:
        """Return the seconds until a time. A notice whose time can't be read is still a notice."""
        try:
            moment = parse(str(text))
        except ValueError:
            return self._usual_s
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()


def json_or_none(text: str) -> object:
    """Return the value that the text holds as JSON, or None if it holds none."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def json_object(text: str) -> dict[str, object]:
    """Return the JSON object that the text holds. Raise NoticeError if it holds none."""
    value = json_or_none(text)
    if not isinstance(value, dict):
        raise NoticeError("the reply is not a JSON object")
    return value


def _reader_for(cloud: CloudOrders, url: str, usual_s: float) -> NoticeReader | None:
    if reference := cloud["notice_reader"]:
        reader: NoticeReader = resolve_name(reference)(url, usual_s)
        return reader
    return ScriptReader(script, url, usual_s) if (script := cloud["notice_script"]) else None
