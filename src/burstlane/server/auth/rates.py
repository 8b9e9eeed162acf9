"""This module limits each caller's request rate and uploads. Only the event loop may use it."""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException

from burstlane.model.config.request_limits import RequestLimits
from burstlane.model.units import format_size

MAX_REMEMBERED = 10_000
MAX_BYTES_AT_ONCE = 250_000_000
_SAVED_UP_S = 10


class _Allowances:
    """This keeps a leaky bucket for each key. Past `MAX_REMEMBERED`, the longest quiet one goes."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._used: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def wait_s(self, key: str, per_second: float, most: float) -> float:
        return max(self._level(key, per_second, most) + 1 - most, 0) / per_second

    def take(self, key: str, per_second: float, most: float) -> float:
        """Take one from the key's allowance and return 0, or else return how long to wait."""
        if not (wait_s := self.wait_s(key, per_second, most)):
            self._used[key] = self._level(key, per_second, most) + 1, self._clock()
            self._used.move_to_end(key)
            if len(self._used) > MAX_REMEMBERED:
                self._used.popitem(last=False)
        return wait_s

    def _level(self, key: str, per_second: float, most: float) -> float:
        level, at = self._used.get(key, (0, 0))
        # A reload may have lowered `most`.
        return max(min(level, most) - (self._clock() - at) * per_second, 0)


class RateLimiter:
    """This enforces the config's `limits`, and raises status 429 for a caller who is over one."""

    def __init__(
        self, limits: Callable[[], RequestLimits], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._limits = limits
        self._requests, self._failures = _Allowances(clock), _Allowances(clock)
        self._held: Counter[str] = Counter()

    def count_request(self, who: str) -> None:
        rate = self._limits().requests_per_second
        if wait_s := self._requests.take(who, rate, rate * _SAVED_UP_S):
            raise _too_many(
                f"{who} is over the limit of {rate:,} requests a second. Call less often, or ask "
                "an admin to raise `limits.requests_per_second`.",
                wait_s,
            )

    def count_failed_sign_in(self, address: str) -> None:
        most = self._limits().failed_sign_ins_per_minute
        if wait_s := self._failures.take(address, most / 60, most):
            raise _too_many(
                f"Over {most:,} sign-ins a minute have failed from {address}. Find what calls "
                "with a wrong or expired token: `burstlane audit` lists the refusals.",
                wait_s,
            )

    def is_guessing(self, address: str) -> bool:
        """Return whether this address has used up its allowance of failed sign-ins."""
        most = self._limits().failed_sign_ins_per_minute
        return self._failures.wait_s(address, most / 60, most) > 0

    @contextmanager
    def holding(self, who: str, size: int) -> Iterator[None]:
        """Count a body against the caller's limit on bytes while its request is under way.

        A body is in memory until it has been answered, however slowly it comes.
        """
        if self._held[who] + size > MAX_BYTES_AT_ONCE:
            raise _too_many(
                f"{who} is over the limit of {format_size(MAX_BYTES_AT_ONCE)} of uploads at once. "
                "Let the others end first.",
                1,
            )
        self._held[who] += size
        try:
            yield
        finally:
            self._held[who] -= size
            if not self._held[who]:
                del self._held[who]


def _too_many(message: str, wait_s: float) -> HTTPException:
    return HTTPException(429, message, {"Retry-After": str(math.ceil(wait_s))})
