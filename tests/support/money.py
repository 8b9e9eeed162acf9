"""This is a rehearsal that also keeps its alerts, and whose config can be changed."""

from collections import Counter

from burstlane.model.config.config import Config
from burstlane.model.events import Configured
from tests.support.policy import START, Rehearsal, fleet_of


class Accounts(Rehearsal):
    """This rehearsal lets a test read its ledger and its alerts."""

    def __init__(self, start=START, **config):
        self.alerts, self.given = [], config
        super().__init__(start, **config)
        self.configure()

    def configure(self, **changes):
        self.given |= changes
        self.config = Config.model_validate(self.given)
        self.happen(Configured, fleet_of(self.config))

    def parts(self, **where):
        """Return the ledger's amounts in whole units of the currency, to a hundredth."""
        sums = Counter()
        for row in self.ledger:
            if all(getattr(row, key) == value for key, value in where.items()):
                sums[row.part] += row.amount
        return {
            part: round(amount / 1e6, 2) for part, amount in sums.items() if round(amount / 1e6, 2)
        }

    def bill(self, **where):
        rows = [row for row in self.ledger if all(getattr(row, k) == v for k, v in where.items())]
        return sum(row.amount for row in rows if row.kind != "owned") / 1e6

    def outcomes(self, name):
        return [attempt.outcome for attempt in self.attempts.values() if attempt.workload == name]

    def started(self, name):
        """Return the hours from the start of 2026 to the first attempt, or None if there was
        none.
        """
        times = (
            attempt.started_at for attempt in self.attempts.values() if attempt.workload == name
        )
        return next(((at - START) / 3600 for at in times if at is not None), None)

    def running(self):
        return sorted(
            attempt.workload for attempt in self.state.attempts.values() if not attempt.stop_reason
        )

    def _record(self, journal):
        super()._record(journal)
        self.alerts += journal.alerts
