"""This module makes requests for the service, and messages for the workers."""

from burstlane.model.workload.queue_address import QueueReading
from tests.support.serving import gateway_report

_TASK_S = 10


class Traffic:
    """This class plays the service's gateway and the workers' queue."""

    def __init__(self, world):
        self.world, self.requests, self.messages = world, 0, 0.0

    def advance(self, seconds):
        world, server = self.world, self.world.server
        if not world.faults.on:
            self.requests = 0
        elif world.draw.random() < 0.2:
            self.requests = world.draw.choice([0, 1, 8, 30])
            self.messages += world.draw.choice([0, 2, 6])
        for route in server.routes():
            server.hear(gateway_report(route, seconds, self.requests))

    def take_messages(self, seconds):
        self.messages = max(self.messages - seconds / _TASK_S, 0)

    def read(self):
        if self.world.faults.strikes("throttled"):
            raise TimeoutError("the queue did not answer")
        return QueueReading(-int(-self.messages // 1), 0, None)

    def close(self):
        pass
