"""This module reads Google Cloud's notices of reclaims and maintenance.

This runs on nodes, so it uses only the standard library.
"""

from burstlane.supervisor.notices import MAINTENANCE_LEAD_S, MetadataReader, NoticeError


class GcpNotices(MetadataReader):
    """This asks the metadata server, which says that an end is coming but not when."""

    def _until_reclaim(self) -> float | None:
        path = "/computeMetadata/v1/instance/preempted"
        text = self._fetch("GET", path, {"Metadata-Flavor": "Google"}).upper()
        if text not in ("TRUE", "FALSE"):
            raise NoticeError("the reply is neither TRUE nor FALSE")
        return self._usual_s if text == "TRUE" else None

    def _until_maintenance(self) -> float | None:
        """Return a fixed lead. A machine with GPUs is told an hour ahead, but not when that hour
        began.
        """
        path = "/computeMetadata/v1/instance/maintenance-event"
        status, text = self._request("GET", path, {"Metadata-Flavor": "Google"})
        if status not in (200, 404):
            raise NoticeError(f"{path} answered {status}")
        return MAINTENANCE_LEAD_S if text == "TERMINATE_ON_HOST_MAINTENANCE" else None
