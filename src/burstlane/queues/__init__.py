"""This package reads the queues that workers follow. Only the names exported here are public."""

from burstlane.queues.helper import work
from burstlane.queues.queue import Message

__all__ = ["Message", "work"]
