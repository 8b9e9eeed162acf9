"""A rehearsal that also keeps its alerts, and whose config can be changed."""

from collections import Counter

from burstlane.model.config.config import Config
from burstlane.model.events import Configured
from tests.support.policy import START, Rehearsal, fleet_of


class Accounts(Rehearsal):
    def __init__(self, start=START, **config):
        self.alerts, self.given = [], config
        super().__init__(start, **config)
        self.configure()

    def configure(self, **changes):
        self.given |= changes
        self.config = Config.model_validate(self.given)
        self.happen(Configured, fleet_of(self.config))

    def parts(self, **where):
        """The ledger's amounts in whole units of the currency, to a hundredth."""
        sums = Counter()
        for row in self.ledger:
            if all(getattr(row, key) == value for key, value in where.items()):
                sums[row.part] += row.amount
        return {part: round(it / 1e6, 2) for part, it in sums.items() if round(it / 1e6, 2)}

    def bill(self, **where):
        rows = [it for it in self.ledger if all(getattr(it, k) == v for k, v in where.items())]
        return sum(it.amount for it in rows if it.kind != "owned") / 1e6

    def outcomes(self, name):
        return [it.outcome for it in self.attempts.values() if it.workload == name]

    def started(self, name):
        """Hours from the start of 2026 to its first attempt; None if there has been none."""
        times = (it.started_at for it in self.attempts.values() if it.workload == name)
        return next(((at - START) / 3600 for at in times if at is not None), None)

    def running(self):
        return sorted(it.workload for it in self.state.attempts.values() if not it.stop_reason)

    def _record(self, journal):
        super()._record(journal)
        self.alerts += journal.alerts
