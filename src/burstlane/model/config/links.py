"""Shared storage and network links, in the operator's file."""

from burstlane.model.workload.serving import Share
from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.fields import Name, Several, Speed


class Link(Section):
    """A file system or a network link that batch work and services share."""

    bandwidth: Speed
    serving: Share = 0.3
    """The share that batch work may not use."""
    pools: Several[Name] | None = None
    """The pools whose work goes through it. By default, the owned ones."""

    @property
    def for_batch(self) -> float:
        return self.bandwidth * (1 - self.serving)
