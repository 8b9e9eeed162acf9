"""Says which services a caller may use, and holds calling keys to their rates."""

import math
from time import monotonic

from burstlane.gateway.messages import Refusal
from burstlane.gateway.services import Service
from burstlane.model.wire.gateway import CallingKey, GatewayCaller


def is_granted(caller: GatewayCaller, service: Service) -> bool:
    """Return whether the token or key is for this service. A public service needs neither."""
    if key := caller.get("key"):
        return key["team"] == service.team and service.name.lower() in key["services"]
    return caller["teams"] is None or service.team in caller["teams"]


def may_use(callers: list[GatewayCaller], service: Service) -> bool:
    return service.public or any(is_granted(caller, service) for caller in callers)


class KeyRates:
    """Keeps a bucket for each key. It holds a minute's requests, and is filled steadily."""

    def __init__(self) -> None:
        self.gateways = 1  # Each gateway allows its share of a rate.
        self._buckets: dict[str, tuple[float, float]] = {}

    def take(self, key: CallingKey) -> Refusal | None:
        """Count one request, or return its refusal if the key has used up its rate."""
        if (per_minute := key["per_minute"]) is None:
            return None
        now, share = monotonic(), per_minute / self.gateways
        left, counted_at = self._buckets.get(key["name"], (math.inf, now))
        left = min(left + (now - counted_at) * share / 60, max(share, 1))
        self._buckets[key["name"]] = (left - 1 if left >= 1 else left), now
        if left >= 1:
            return None
        wait_s = math.ceil((1 - left) * 60 / share)
        message = f"This key may make {per_minute:,g} requests a minute. Try again in {wait_s} s."
        return Refusal(429, "rate_limit_exceeded", message, wait_s)

    def keep_only(self, callers: dict[str, GatewayCaller]) -> None:
        names = {caller["key"]["name"] for caller in callers.values() if "key" in caller}
        self._buckets = {name: self._buckets[name] for name in self._buckets.keys() & names}
