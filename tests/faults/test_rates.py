"""These tests cover the rate limits, on a clock of their own."""

from contextlib import suppress

import pytest
from fastapi import HTTPException

from burstlane.model.config.request_limits import RequestLimits
from burstlane.server.auth import rates
from burstlane.server.auth.rates import MAX_BYTES_AT_ONCE, RateLimiter


class Counting(RateLimiter):
    """This rate limiter has a clock that the test sets."""

    def __init__(self, **limits):
        self.now, self.limits = 0.0, RequestLimits(**limits)
        super().__init__(lambda: self.limits, lambda: self.now)

    def allowed(self, who):
        """Return how many requests get through now."""
        count = 0
        with suppress(HTTPException):
            while count < 10_000:
                self.count_request(who)
                count += 1
        return count


def test_a_caller_saves_up_ten_seconds_and_a_refusal_costs_nothing():
    limiter = Counting(requests_per_second=2)
    assert (limiter.allowed("ana"), limiter.allowed("ana"), limiter.allowed("bo")) == (20, 0, 20)
    limiter.now += 3
    assert limiter.allowed("ana") == 6
    limiter.now += 3600
    assert limiter.allowed("ana") == 20


def test_a_lowered_limit_leaves_no_debt():
    limiter = Counting(requests_per_second=100)
    limiter.allowed("ana")
    limiter.limits, limiter.now = RequestLimits(requests_per_second=1), 1
    assert limiter.allowed("ana") == 1


def test_only_so_many_callers_are_remembered(monkeypatch):
    monkeypatch.setattr(rates, "MAX_REMEMBERED", 2)
    limiter = Counting(requests_per_second=1)
    assert [limiter.allowed(who) for who in "abcca"] == [10, 10, 10, 0, 10]


def test_failed_sign_ins_are_told_how_long_to_wait():
    limiter = Counting(failed_sign_ins_per_minute=2)
    for _ in range(2):
        limiter.count_failed_sign_in("here")
    with pytest.raises(HTTPException, match="sign-ins a minute") as refusal:
        limiter.count_failed_sign_in("here")
    assert refusal.value.headers == {"Retry-After": "30"}
    assert limiter.is_guessing("here") and not limiter.is_guessing("there")
    limiter.now += 30
    assert not limiter.is_guessing("here")


def test_uploads_under_way_count_until_they_end():
    limiter = Counting()
    refused = pytest.raises(HTTPException, match="250 MB of uploads")
    with (
        limiter.holding("ana", MAX_BYTES_AT_ONCE),
        limiter.holding("bo", 1),
        refused,
        limiter.holding("ana", 1),
    ):
        pass
    with limiter.holding("ana", MAX_BYTES_AT_ONCE):
        pass
