"""An attempt that is told to stop needs to know when, why, and how long it has."""

import threading
import time

from burstlane.model.wire.nodes import MemberSpec, StopReason
from burstlane.supervisor.folders import MemberFolder
from burstlane.supervisor.network.calls import call

# Uploads get this long once the commands end. A cluster kills 30 s past the grace period.
UPLOAD_S = 20
# After these it may never run again. A cluster's time limit looks like a preemption.
_FINAL_REASONS = ("cancelled", "timeout", "peer", "preempted")
_ANSWER_S = 1


class StopSignal:
    """Remembers a stop, finds out its reason, and gives the deadlines for the last uploads."""

    def __init__(self, folder: MemberFolder, spec: MemberSpec) -> None:
        self._folder, self._spec = folder, spec
        self.told_at: float | None = None
        self._servers_reason: StopReason | None = None
        self._asking: threading.Thread | None = None

    def note(self) -> None:
        """Note the time of the first signal. This is safe to call in a signal handler."""
        self.told_at = self.told_at or time.monotonic()

    def request(self) -> tuple[StopReason, float]:
        """Return the reason to report, and the commands' grace period."""
        reason, grace_s = self._folder.stop_request() or ("preempted", self._spec["grace_s"])
        return reason, min(grace_s, self._spec["grace_s"])

    def ask_why(self) -> None:
        """Begin to ask the server for the reason, as a cluster's signal comes with none."""

        def ask() -> None:
            path = f"/v1/attempts/{self._spec['attempt']}/{self._spec['rank']}/stop"
            self._servers_reason = (call(self._spec["contact"], path, {}) or {}).get("reason")

        if not (self._asking or self._folder.stop_request()):
            self._asking = threading.Thread(target=ask, daemon=True)
            self._asking.start()

    def may_be_final(self) -> bool:
        """Say whether the task may never run again, so that its outputs have to be kept now."""
        if self._asking:
            self._asking.join(_ANSWER_S)
        return self._reason() in _FINAL_REASONS

    def outputs_deadline(self, began: float) -> float | None:
        """Return when an upload that began at `began` has to end, on the monotonic clock."""
        if self.told_at is None:
            return None
        grace_s = (self._folder.stop_request() or self.request())[1]
        return max(self.told_at + grace_s, max(began, self.told_at) + UPLOAD_S)

    def snapshot_deadline(self, began: float) -> float | None:
        """Return when the last snapshot has to be stored, or None if it may take all the time.

        Only a cancel sets one, which leaves the other half of the time to the outputs.
        """
        if (end := self.outputs_deadline(began)) is None:
            return None
        self.ask_why()
        start = max(began, self.told_at or began)
        return (start + end) / 2 if self._reason() == "cancelled" else None

    def _reason(self) -> StopReason:
        return self._servers_reason or self.request()[0]
