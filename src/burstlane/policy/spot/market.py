"""Records what our own launches have shown of one pool's spot market.

The records are plain data, because they are stored. Their field names must not change.
"""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from burstlane.model.units import HOUR
from burstlane.policy.spot.belief import Belief, observe

# Recent evidence fades with this time constant.
MEMORY_H = 30 * 24.0
# Nodes that were held together and go within this many market seconds are one wave, of one cause.
WAVE_S = 120.0
# The assumed rate counts for as much as this many interruptions seen.
PRIOR_INTERRUPTIONS = 3.0


@dataclass(slots=True)
class Exposure:
    """How long spot nodes were held, and how often they were interrupted.

    Hours are real ones, whatever the pool's time scale.
    """

    node_hours: float = 0.0
    gpu_hours: float = 0.0
    interruptions: float = 0.0
    # Each wave adds the square of its size. Over `interruptions`, it is the variance of their
    # count as a multiple of what it would be if nodes failed independently.
    clustering: float = 0.0

    @property
    def per_1000_gpu_hours(self) -> float | None:
        return 1000 * self.interruptions / self.gpu_hours if self.gpu_hours > 0 else None

    def after(self, nodes: int, gpus: int, hours: float, kept: float = 1.0) -> "Exposure":
        """Return the share `kept` of this exposure, plus these nodes held for these hours."""
        return Exposure(
            kept * self.node_hours + hours * nodes,
            kept * self.gpu_hours + hours * gpus,
            kept * self.interruptions,
            kept * self.clustering,
        )

    def scaled(self, factor: float) -> "Exposure":
        return Exposure(*(factor * value for value in self._values()))

    @classmethod
    def sum(cls, parts: Iterable["Exposure"]) -> "Exposure":
        return cls(*map(sum, zip(*(part._values() for part in parts), strict=True)))

    def _values(self) -> tuple[float, ...]:
        return self.node_hours, self.gpu_hours, self.interruptions, self.clustering


@dataclass(slots=True)
class ZoneRecord:
    """The history of one instance type in one zone."""

    gpus_per_node: int = 0
    nodes: int = 0  # how many we hold now
    counted_at: float = 0.0
    launches: int = 0
    refusals: int = 0
    total: Exposure = field(default_factory=Exposure)
    recent: Exposure = field(default_factory=Exposure)  # fades over MEMORY_H
    belief: Belief = field(default_factory=Belief)

    def recent_at(self, now: float) -> Exposure:
        """Return the recent exposure, faded to `now`, with the nodes that are still held."""
        faded = -math.expm1(-max(now - self.counted_at, 0) / HOUR / MEMORY_H)
        gpus = self.nodes * self.gpus_per_node
        return self.recent.after(self.nodes, gpus, MEMORY_H * faded, kept=1 - faded)

    def count_hours(self, now: float, time_scale: float) -> None:
        """Add the time for which nodes have been held since the zone's last event."""
        now = max(now, self.counted_at)
        hours = (now - self.counted_at) / HOUR
        self.total = self.total.after(self.nodes, self.nodes * self.gpus_per_node, hours)
        self.recent, self.counted_at = self.recent_at(now), now
        if self.nodes and self.belief.up:
            observe(self.belief, now * time_scale, True, True)


@dataclass(slots=True)
class SpotMarket:
    """The history of each zone of one pool, and the wave of reclaims that may be under way.

    A zone is named by any text, such as `type/zone`. `at` and `now` are real seconds.
    """

    time_scale: float = 1.0
    zones: dict[str, ZoneRecord] = field(default_factory=dict)
    wave_began_at: float = 0.0
    wave_size: int = 0
    wave_limit: int = 0  # the nodes held when it began

    def play_at(self, time_scale: float) -> None:
        """Set the time scale. Beliefs are timed on that clock, so a change starts them afresh."""
        if time_scale != self.time_scale:
            self.time_scale = time_scale
            for record in self.zones.values():
                record.belief = Belief()

    def granted(self, zone: str, at: float, gpus: int) -> None:
        record = self._observe(zone, at, True)
        record.gpus_per_node = gpus
        record.nodes += 1
        record.launches += 1

    def refused(self, zone: str, at: float) -> None:
        self._observe(zone, at, False).refusals += 1

    def reclaimed(self, zone: str, at: float) -> None:
        """Record that the cloud took a node back, as part of a wave if others went just before."""
        record = self._observe(zone, at, False)
        wave_is_over = abs(at - self.wave_began_at) * self.time_scale > WAVE_S
        if wave_is_over or self.wave_size >= self.wave_limit:
            self.wave_began_at, self.wave_size = at, 0
            self.wave_limit = sum(other.nodes for other in self.zones.values())
        record.nodes = max(record.nodes - 1, 0)
        self.wave_size += 1
        for exposure in (record.total, record.recent):
            exposure.interruptions += 1
            exposure.clustering += 2 * self.wave_size - 1

    def released(self, zone: str, at: float) -> None:
        """Record that we gave a node back, or lost it for a reason that is not the market's."""
        record = self.count_hours(zone, at)
        record.nodes = max(record.nodes - 1, 0)

    def count_hours(self, zone: str, at: float) -> ZoneRecord:
        record = self.zones[zone] = self.zones.get(zone) or ZoneRecord(counted_at=at)
        record.count_hours(at, self.time_scale)
        return record

    def as_of(self, zone: str, now: float) -> ZoneRecord:
        """Return a copy of the zone's record, with the nodes held since its last event counted."""
        record = self.zones.get(zone) or ZoneRecord(counted_at=now)
        record = dataclasses.replace(record, belief=dataclasses.replace(record.belief))
        record.count_hours(now, self.time_scale)
        return record

    def belief(self, zone: str, now: float) -> Belief:
        """Return a copy of the zone's belief. A node that we still hold shows that it is up."""
        record = self.zones.get(zone)
        if record is None:
            return Belief()
        belief = dataclasses.replace(record.belief)
        if record.nodes and belief.up:
            observe(belief, max(now, record.counted_at) * self.time_scale, True, True)
        return belief

    def recent(self, now: float) -> Exposure:
        return Exposure.sum(self.zones[zone].recent_at(now) for zone in sorted(self.zones))

    def interruption_rates(self, now: float, assumed: float) -> tuple[float, dict[str, float]]:
        """Return the interruptions per node-hour for an untried zone, and for each tried one.

        The assumed rate is the prior for the pool, and the pool's rate is the prior for each zone.
        """
        zones = {zone: self.zones[zone].recent_at(now) for zone in sorted(self.zones)}
        pooled = _posterior(Exposure.sum(zones.values()), assumed)
        return pooled, {zone: _posterior(seen, pooled) for zone, seen in zones.items()}

    def _observe(self, zone: str, at: float, up: bool) -> ZoneRecord:
        record = self.count_hours(zone, at)
        observe(record.belief, record.counted_at * self.time_scale, up, False)
        return record


def independent_share(exposure: Exposure) -> float:
    """Return the factor that scales evidence so that a wave of reclaims counts as one surprise."""
    return exposure.interruptions / exposure.clustering if exposure.clustering > 0 else 1.0


def _posterior(exposure: Exposure, prior_rate: float) -> float:
    """Return the mean of a gamma prior after Poisson evidence."""
    seen = exposure.scaled(independent_share(exposure))
    if not seen.interruptions and not prior_rate:
        return 0.0
    # A prior of "never" must still give way to evidence.
    prior_hours = PRIOR_INTERRUPTIONS / max(prior_rate, 1e-3)
    return (prior_rate * prior_hours + seen.interruptions) / (prior_hours + seen.node_hours)
