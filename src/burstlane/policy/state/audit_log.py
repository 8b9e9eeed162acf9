"""The part of the state that tells people what happened, in the audit log and in alerts."""

from typing import Any

from burstlane.model.measurement import Measurement
from burstlane.model.served import Served
from burstlane.policy.state.facts import Facts
from burstlane.policy.state.journal import AlertEntry, AuditEntry, Recorder


class AuditLog:
    """Journals audit rows, alerts and usage, so each is committed with the change behind it."""

    def __init__(self, recorder: Recorder, raised: Facts[float]) -> None:
        self._recorder, self._raised = recorder, raised

    def audit(self, at: float, action: str, message: str, **about: Any) -> None:
        """Add a row to the audit log. `about` holds further fields of `AuditEntry`."""
        self._recorder.journal.audit.append(AuditEntry(at, action, message, **about))

    def alert(self, key: str, at: float, kind: str, message: str, **about: Any) -> None:
        """Raise an alert, unless one with this key has been raised and not cleared."""
        if key not in self._raised.values:
            self._raised.set(key, at)
            self._recorder.journal.alerts.append(AlertEntry(at, key, kind, message, **about))
            self.audit(at, "alert", message, **about)

    def announce(self, key: str, at: float, kind: str, message: str, **about: Any) -> None:
        """Send an alert about something that happens once, and so is never cleared."""
        self._recorder.journal.alerts.append(AlertEntry(at, key, kind, message, **about))

    def clear_alert(self, key: str) -> None:
        """Allow the alert with this key to be raised again."""
        self._raised.forget(key)

    def served(self, served: Served) -> None:
        """Record the requests, tokens or queue items that a workload has handled."""
        self._recorder.journal.served.append(served)

    def measured(self, measurement: Measurement) -> None:
        """Record how much of its resources some work has used."""
        self._recorder.journal.measurements.append(measurement)


class NullAuditLog(AuditLog):
    """Drops everything that it is given. A replay uses it, as nobody reads a replay's log."""

    def audit(self, at: float, action: str, message: str, **about: Any) -> None:
        pass

    def alert(self, key: str, at: float, kind: str, message: str, **about: Any) -> None:
        pass

    def announce(self, key: str, at: float, kind: str, message: str, **about: Any) -> None:
        pass

    def served(self, served: Served) -> None:
        pass

    def measured(self, measurement: Measurement) -> None:
        pass
