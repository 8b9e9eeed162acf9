"""What the state remembers beside its records, and the journal in which it notes each change."""

from typing import Any, TypeVar

from burstlane.policy.state import topics
from burstlane.policy.state.journal import AlertEntry, AuditEntry, Facts, Journal

Value = TypeVar("Value")


class StoredFacts:
    def __init__(self, *, audited: bool) -> None:
        self.audited = audited
        self.journal = Journal()
        # By stored name. policy.topics says what each holds.
        self.facts: dict[str, Facts[Any]] = {}

        self.counters = self._facts_on(topics.COUNTERS)
        self.spent = self._facts_on(topics.SPENT)
        self.drawn = self._facts_on(topics.DRAWN)
        self.spent_by_day = self._facts_on(topics.SPENT_BY_DAY)
        self.fares = self._facts_on(topics.FARES)
        self.budget_terms = self._facts_on(topics.BUDGET_TERMS)
        self.shares = self._facts_on(topics.SHARES)
        self.kept_for = self._facts_on(topics.KEPT_FOR)
        self.alerted = self._facts_on(topics.ALERTED)
        self.durations = self._facts_on(topics.DURATIONS)
        self.copies = self._facts_on(topics.COPIES)
        self.store_places = self._facts_on(topics.STORE_PLACES)
        self.failed_checks = self._facts_on(topics.FAILED_CHECKS)
        self.set_aside = self._facts_on(topics.SET_ASIDE)
        self.recovery = self._facts_on(topics.RECOVERY)
        self.join_failures = self._facts_on(topics.JOIN_FAILURES)
        self.boot_times = self._facts_on(topics.BOOT_TIMES)
        self.spot_history = self._facts_on(topics.SPOT_HISTORY)
        self.spot_alerts = self._facts_on(topics.SPOT_ALERTS)
        self.gpus_in_use = self._facts_on(topics.GPUS_IN_USE)
        self.time_at_gpus = self._facts_on(topics.TIME_AT_GPUS)
        self.surveys = self._facts_on(topics.SURVEYS)
        self.outages = self._facts_on(topics.OUTAGES)
        self.saved_tickets = self._facts_on(topics.SAVED_TICKETS)
        self.adoptions = self._facts_on(topics.ADOPTIONS)
        self.usage = self._facts_on(topics.USAGE)
        self.observed = self._facts_on(topics.OBSERVED)
        self.utilisation = self._facts_on(topics.UTILISATION)
        self.gateway_routes = self._facts_on(topics.GATEWAY_ROUTES)
        self.usage_keys = self._facts_on(topics.USAGE_KEYS)
        self.link_holds = self._facts_on(topics.LINK_HOLDS)

    def _facts_on(self, topic: topics.Topic[Value]) -> Facts[Value]:
        facts = self.facts[topic.stored_name] = Facts[Value](topic.max_keys)
        facts.journalled = self.audited
        return facts

    def take_journal(self) -> Journal:
        journal, self.journal = self.journal, Journal()
        for topic, facts in self.facts.items() if self.audited else ():
            if facts.changed:
                journal.facts.update(((topic, key), value) for key, value in facts.take_changes())
        return journal

    def audit(self, at: float, action: str, message: str, **about: Any) -> None:
        if self.audited:
            self.journal.audit.append(AuditEntry(at, action, message, **about))

    def alert(self, key: str, at: float, kind: str, message: str, **about: Any) -> bool:
        """Once for each key. It is committed with the change that caused it."""
        if not self.audited or key in self.alerted.values:
            return False
        self.alerted.set(key, at)
        self.journal.alerts.append(AlertEntry(at, key, kind, message, **about))
        self.audit(at, "alert", message, **about)
        return True

    def clear_alert(self, key: str) -> None:
        self.alerted.forget(key)

    def count(self, name: str, more: int = 1) -> int:
        value = (self.counters.get(name) or 0) + more
        self.counters.set(name, value)
        return value
