"""The config's `links` section describes shared storage and network links."""

from burstlane.model.workload.serving import Share
from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.fields import Name, Several, Speed


class Link(Section):
    """A link is a file system or a network link that batch work and services share."""

    bandwidth: Speed
    """The link carries this much in all."""
    serving: Share = 0.3
    """This share of the bandwidth is kept for services, so batch work may not use it."""
    pools: Several[Name] | None = None
    """The work of these pools goes through the link. By default they are the owned pools."""

    @property
    def for_batch(self) -> float:
        """Return the bytes a second that batch work may use."""
        return self.bandwidth * (1 - self.serving)
