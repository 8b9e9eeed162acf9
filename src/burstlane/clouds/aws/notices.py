"""This module reads AWS's notices of reclaims and maintenance.

This runs on nodes, so it uses only the standard library.
"""

from datetime import datetime
from email.utils import parsedate_to_datetime

from burstlane.supervisor.notices import MetadataReader, NoticeError, json_object, json_or_none


class AwsNotices(MetadataReader):
    """This asks version 2 of the instance metadata service, which wants a token with each
    request.
    """

    _token: str | None = None

    def _until_reclaim(self) -> float | None:
        if (text := self._read("spot/instance-action")) is None:
            return None
        notice = json_object(text)
        if "action" not in notice:
            raise NoticeError("the reply names no action")
        return self._seconds_until(notice.get("time"), datetime.fromisoformat)

    def _until_maintenance(self) -> float | None:
        events = json_or_none(self._read("events/maintenance/scheduled") or "[]")
        if not isinstance(events, list):
            raise NoticeError("the reply lists no events")
        return min(
            (
                self._seconds_until(event.get("NotBefore"), parsedate_to_datetime)
                for event in events
                if isinstance(event, dict) and event.get("State") == "active"
            ),
            default=None,
        )

    def _read(self, item: str) -> str | None:
        """Return None if the service has no such item."""
        had_token = self._token is not None
        status, text = self._read_with_token(item)
        if status == 401 and had_token:  # It has expired, which is routine.
            status, text = self._read_with_token(item)
        if status not in (200, 404):
            raise NoticeError(f"the service answered {status}")
        return text if status == 200 else None

    def _read_with_token(self, item: str) -> tuple[int, str]:
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
        token, self._token = self._token or self._fetch("PUT", "/latest/api/token", lifetime), None
        status, text = self._request(
            "GET", f"/latest/meta-data/{item}", {"X-aws-ec2-metadata-token": token}
        )
        if status != 401:
            self._token = token
        return status, text
