"""The part of the state that holds the tasks' places in the clusters' own queues."""

from burstlane.policy.state.facts import Facts
from burstlane.policy.state.journal import Recorder
from burstlane.policy.state.records import Ticket
from burstlane.policy.state.table import RecordTable


class Tickets(RecordTable[Ticket]):
    """The tickets, by task. They are stored as facts, and to change one is to save a new one."""

    def __init__(self, recorder: Recorder, saved: Facts[Ticket]) -> None:
        super().__init__(recorder)
        self._saved = saved
        self.load(saved.values)

    def save(self, ticket: Ticket) -> None:
        self._put(ticket.request.task, ticket)
        self._saved.set(ticket.request.task, ticket)

    def remove(self, ticket: Ticket) -> None:
        self._delete(ticket.request.task)
        self._saved.forget(ticket.request.task)
