"""The service scaler is run against a fluid model of a service."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest

from burstlane.db.codec import decode, encode
from burstlane.policy.scaling.forecast import first_forecast
from burstlane.policy.scaling.scaler import explain, scale
from burstlane.policy.scaling.terms import Memory, Rules, ScheduledSpike, Signals

TICK_S = 5


class Fleet:
    """A fluid queue before replicas that take `start_s` to be ready. A request takes 1 s."""

    def __init__(self, *, ready=None, **rules):
        self.rules = Rules(**{"min": 1, "max": 50, "start_s": 120, "concurrency": 10} | rules)
        self.ready = self.rules.min if ready is None else ready
        self.memory, self.now, self.queue, self.starting = Memory(), 0, 0.0, []
        self.counts, self.launches = [], 0

    def run(self, seconds, rate=0.0, **told):
        """`rate` may be a function of the time; `told` replaces what the signals would say."""
        first = len(self.counts)
        for _ in range(0, seconds, TICK_S):
            self.now += TICK_S
            self.ready += sum(at <= self.now for at in self.starting)
            self.starting = [at for at in self.starting if at > self.now]
            arriving, room = rate(self.now) if callable(rate) else rate, self.ready * 10
            served = min(room, arriving + self.queue / TICK_S)
            self.queue = max(self.queue + (arriving - served) * TICK_S, 0)
            signals = Signals(self.ready, len(self.starting), arriving, served, self.queue)
            if served:
                signals = replace(signals, service_s=1.0, p95_s=1 + self.queue / room)
            self.signals = replace(signals, **told)
            self.advice = scale(self.rules, self.memory, self.signals, self.now)
            self.memory, wanted = self.advice.memory, self.advice.replicas
            more = max(wanted - self.ready - len(self.starting), 0)
            self.launches += more
            self.ready = min(self.ready, wanted)
            self.starting = (self.starting + [self.now + self.rules.start_s] * more)[
                : wanted - self.ready
            ]
            self.counts.append(wanted)
            assert explain(self.rules, self.signals, self.advice).endswith(".")
        return self.counts[first:]

    def after_calm_days(self, rate):
        """Give it the memory of a service that has had this rate, and no surprise, for two days."""
        calm = replace(first_forecast(rate, has_slo=False), age_s=2 * 86_400, usual_error=0)
        self.memory = replace(self.memory, outlook=calm)
        return self


def changes(counts):
    return sum(a != b for a, b in pairwise(counts))


@pytest.mark.parametrize("preset", ["forecast", "aws", "google"])
@pytest.mark.parametrize("ready", [1, 3, 4])
def test_s1_a_load_on_a_boundary_does_not_flap(preset, ready):
    fleet = Fleet(ready=ready, preset=preset, start_s=30)

    def wobble(now):
        return 29 if now // 10 % 2 else 31

    fleet.run(600, wobble)
    counts = fleet.run(3600, wobble)
    assert changes(counts) <= 1
    assert counts[-1] in (3, 4)


def test_s4_a_missing_signal_is_not_zero():
    fleet = Fleet(ready=4)
    assert fleet.run(600, 35)[-1] == 4
    for nothing in (None, math.nan, -1):
        told = dict.fromkeys(("arrival_rps", "in_flight", "queue", "p95_s"), nothing)
        assert set(fleet.run(120, 35, **told)) == {4}
        assert (fleet.advice.reason, fleet.advice.missing) == ("no-signal", ("gateway",))
    assert fleet.run(400, 0)[-1] == 1
    assert fleet.advice.missing == ()


def test_s4_holds_for_a_model_server_that_is_called_past_the_gateway():
    fleet = Fleet(ready=4)
    assert set(fleet.run(900, engine_running=38, engine_waiting=0)) == {4}
    assert set(fleet.run(360)) == {4}
    assert fleet.advice.missing == ("model-server",)
    assert fleet.run(400, engine_running=0, engine_waiting=0)[-1] == 1


def test_a_broken_exporter_does_not_hold_idle_gpus_for_ever():
    fleet = Fleet(ready=4)
    fleet.run(60, 35, gpu_util=0.8)
    assert set(fleet.run(1700)) == {4}
    assert fleet.run(600)[-1] == 1
    assert fleet.advice.missing == ("gpu",)


@pytest.mark.parametrize("preset", ["forecast", "aws", "google"])
def test_s5_a_queue_held_through_a_cold_start_launches_no_needless_replica(preset):
    fleet = Fleet(min=0, start_s=60, preset=preset, p95_s=5)
    assert fleet.run(30) == [0] * 6
    assert fleet.run(TICK_S, 1) == [1]
    fleet.run(900, 1)
    assert (fleet.launches, fleet.queue) == (1, 0)

    # And again from zero, now that it knows the service.
    counts = fleet.run(600)
    assert set(counts[: 300 // TICK_S - 1]) == {1}
    assert counts[-1] == 0
    fleet.run(900, 1)
    assert (fleet.launches, fleet.queue) == (2, 0)


def test_a_spike_adds_within_a_minute_and_starting_replicas_count():
    fleet = Fleet(ready=4, start_s=600, p95_s=5).after_calm_days(35)
    fleet.run(3600, 35)
    assert fleet.run(60, 80)[-1] >= 8
    assert max(fleet.run(535, 80)) <= 3 * 8
    assert fleet.queue > 10_000  # By itself, that would ask for a thousand.
    assert fleet.run(4 * 3600, 80)[-1] <= 12


@pytest.mark.parametrize(("start_s", "cooldown_s"), [(30, 300), (900, 900)])
def test_the_cooldown_is_five_minutes_or_the_start_up(start_s, cooldown_s):
    fleet = Fleet(start_s=start_s)
    fleet.run(600, 5)
    fleet.run(30, 14)
    counts = [*fleet.counts, *fleet.run(3600, 1)]
    steps = list(enumerate(b - a for a, b in pairwise(counts)))
    last_up = max(at for at, by in steps if by > 0)
    first_down = min(at for at, by in steps if by < 0)
    assert (first_down - last_up) * TICK_S >= cooldown_s
    assert counts[-1] == 1


def test_replicas_are_ready_before_a_climb_needs_them():
    fleet, longest = Fleet(ready=12, start_s=600, p95_s=5), 0
    fleet.memory = Memory(outlook=replace(first_forecast(100, has_slo=True), age_s=2 * 86_400))
    fleet.run(7200, 100)
    for _ in range(120):
        fleet.run(60, lambda now: 100 + (now - 7200) / 60)
        longest = max(longest, fleet.queue)
    assert longest == 0
    assert fleet.advice.replicas <= 22 * 1.3


def test_headroom_follows_the_forecasts_errors():
    def mean_count(swing):
        fleet, dice = Fleet(ready=12, start_s=300, p95_s=5).after_calm_days(100), random.Random(1)
        for _ in range(20):
            fleet.run(600, 100 * (1 + swing * dice.uniform(-1, 1)))
        counts = fleet.run(1200, 100)[-60:]
        return sum(counts) / len(counts)

    assert mean_count(0) + 2 <= mean_count(0.5)


def need_after_late_requests(hours, *, then_days=0, **rules):
    """Return the rate to be ready for, when a steady 100 a second have been late for a time."""
    fleet = Fleet(ready=12, start_s=300, p95_s=5, **rules).after_calm_days(100)
    for seconds, queue in ((hours * 3600, 700), (then_days * 86_400 + 600, 0)):
        for _ in range(0, int(seconds), 120):
            fleet.now += 120
            signals = Signals(12, 0, 100, 100, queue, p95_s=1 + queue / 120, service_s=1.0)
            fleet.memory = scale(fleet.rules, fleet.memory, signals, fleet.now).memory
    return fleet.memory.outlook.need


def test_headroom_follows_the_share_of_the_error_budget_that_is_spent():
    """The budget of five days is 1.2 late hours."""
    none, little, half, all_of_it = map(need_after_late_requests, (0, 0.2, 0.7, 1.3))
    assert 100 < none == little < half < all_of_it
    assert all_of_it > 110
    assert need_after_late_requests(0.7, goal=0.9) == none


def test_a_long_outage_is_not_paid_for_without_end():
    assert need_after_late_requests(24) == pytest.approx(need_after_late_requests(2))
    assert need_after_late_requests(24) < 130
    assert need_after_late_requests(24, then_days=8) == need_after_late_requests(0)


def test_requests_that_are_late_at_the_maximum_buy_no_headroom():
    assert need_after_late_requests(2, max=12) == need_after_late_requests(0)


@pytest.mark.parametrize(
    ("rules", "below", "above", "reason"),
    [
        ({"preset": "aws"}, {"queue": 25}, {"queue": 26}, "queue"),
        ({"preset": "aws"}, {"p95_s": 5}, {"p95_s": 5.1}, "latency"),
        ({"preset": "google"}, {"engine_waiting": 20}, {"engine_waiting": 21}, "queue"),
        (
            {"queue": 2},
            {"queue": 1, "engine_waiting": 1},
            {"queue": 2, "engine_waiting": 1},
            "queue",
        ),
        ({}, {"queue": 20}, {"queue": 21}, "queue"),
        ({"p95_s": 2}, {"p95_s": 9, "gpu_util": 0.1}, {"p95_s": 9, "gpu_util": 0.7}, "latency"),
        ({"p95_s": 2}, {"p95_s": 9, "in_flight": 4}, {"p95_s": 9, "in_flight": 8}, "latency"),
        ({"p95_s": 2}, {"p95_s": 1, "gpu_util": 1}, {"p95_s": 1.9, "gpu_util": 1}, "gpu"),
        ({"gpu_util": 0.6}, {"gpu_util": 0.65}, {"gpu_util": 0.8}, "gpu"),
    ],
)
def test_each_signal_adds_after_thirty_seconds_over_its_limit(rules, below, above, reason):
    fleet = Fleet(ready=4, **rules).after_calm_days(34)
    assert set(fleet.run(600, 34, **below)) == {4}
    assert set(fleet.run(30, 34, **above)) == {4}
    assert fleet.run(TICK_S, 34, **above)[0] > 4
    assert fleet.advice.reason == reason


@pytest.mark.parametrize(
    ("ready", "told", "words"),
    [
        (0, {}, "No replica is ready yet"),
        (1, {}, "The replicas match the load."),
        (1, {"queue": 40}, "Requests are waiting: 40. Replicas are added if that lasts."),
        (1, {"p95_s": 9}, "The p95 is 9 s, over 5 s. Replicas are added if that lasts."),
        (1, {"p95_s": 9, "in_flight": 1}, "over 5 s. Nothing waits and the replicas have capacity"),
        (2, {"queue": 40}, "Requests are waiting: 40. `replicas.max` is 2."),
    ],
)
def test_a_count_that_stays_is_not_said_to_be_enough_unless_it_is(ready, told, words):
    fleet = Fleet(ready=ready, min=max(ready, 1), max=2, p95_s=5)
    fleet.run(15, 3, **told)
    assert words in explain(fleet.rules, fleet.signals, fleet.advice)


def test_callers_who_wait_for_each_reply_still_get_replicas():
    fleet = Fleet(start_s=30, max=30)
    for _ in range(120):
        busy = min(200, fleet.ready * 10)
        fleet.run(TICK_S, busy, queue=200 - busy)
    assert fleet.ready >= 20


def test_it_learns_how_much_a_model_server_runs_at_once():
    fleet = Fleet()
    fleet.run(60, 2, in_flight=8, service_s=4, engine_running=2, engine_waiting=6, engine_slots=2)
    assert (fleet.advice.slots, fleet.advice.replicas) == (2, 4)


def test_a_known_event_is_rented_ahead_and_a_shortfall_is_told():
    fleet = Fleet(start_s=600, events=(ScheduledSpike(start=2000, end=3000, replicas=6),))
    assert fleet.run(1035)[-1] == 1
    assert fleet.run(10)[-1] == 6
    assert (fleet.advice.reason, fleet.advice.short) == ("schedule", 0)
    fleet.starting[-2:] = [math.inf] * 2  # The cloud has only so many.
    fleet.run(800)
    assert (fleet.now < 2000, fleet.advice.short) == (True, 2)
    assert fleet.run(1150)[-1] == 6
    assert fleet.run(60)[-1] == 1


def test_the_maximum_holds_and_is_named():
    fleet = Fleet(max=3)
    assert max(fleet.run(600, 500)) == 3
    assert fleet.advice.reason == "max"


def test_it_decides_alike_after_its_memory_is_stored():
    fleet = Fleet(ready=3, p95_s=5)
    fleet.run(900, lambda now: 20 + now / 30, gpu_util=0.7)
    stored = decode(Memory, encode(fleet.memory))
    assert stored == fleet.memory
    assert len(encode(stored)) < 2000


def test_any_signals_and_clock_give_a_count_in_bounds():
    dice = random.Random(7)
    values = (None, 0, 0, 1e-9, 0.5, 1, 7, 1e6, 1e15, math.inf, math.nan, -3)
    for _ in range(30):
        low, start_s = dice.choice((0, 2)), dice.choice((0, 1, 900))
        rules, memory, now = Rules(low, 9, start_s, p95_s=dice.choice((None, 5))), Memory(), 1e9
        for _ in range(100):
            now += dice.choice((0, 1, 5, 30, 86_400, -3600))
            signals = Signals(dice.randrange(10), dice.randrange(3), *dice.choices(values, k=9))
            advice = scale(rules, memory, signals, now)
            memory = advice.memory
            assert low <= advice.replicas <= 9
            assert 1 <= advice.slots <= rules.concurrency
            assert explain(rules, signals, advice)
        assert decode(Memory, encode(memory)) == memory


@pytest.mark.parametrize(("start_s", "within_s"), [(10, 900), (120, 900), (900, 2100)])
@pytest.mark.parametrize("trickle", [0.2, 5, 7])
def test_overflow_drains_back_under_a_trickle_and_stays_away(start_s, within_s, trickle):
    fleet = Fleet(start_s=start_s, max=10, p95_s=2)
    fleet.run(600, 2)
    assert fleet.run(1800, 80)[-1] >= 8
    fleet.run(within_s, trickle)
    assert set(fleet.run(3600, trickle)) == {1}
    assert fleet.run(60, 80)[-1] > 1


def test_a_spikes_slow_stragglers_rent_nothing_once_it_is_over():
    fleet = Fleet(start_s=5)
    assert set(fleet.run(40, 300, service_s=0.01, in_flight=3, queue=0)) == {1}
    assert set(fleet.run(5, 0.4, service_s=3, in_flight=1, queue=0)) == {1}
    assert set(fleet.run(300, 1, service_s=0.01, in_flight=0.01, queue=0)) == {1}


def test_a_new_service_with_an_slo_meets_a_jump_on_its_first_day_and_grows_less_cautious():
    fleet = Fleet(ready=12, start_s=900, p95_s=5)
    fleet.run(3600, 100)
    fleet.run(60, 180)
    assert fleet.queue == 0
    assert fleet.after_calm_days(100).run(3600, 100)[-1] <= 12


def two_days_of(fleet, rate):
    """Let two days pass in long steps."""
    for _ in range(2 * 720):
        fleet.now += 120
        arriving = rate(fleet.now)
        signals = Signals(fleet.ready, 0, arriving, arriving, 0, service_s=1.0)
        advice = scale(fleet.rules, fleet.memory, signals, fleet.now)
        fleet.memory, fleet.ready = advice.memory, advice.replicas


@pytest.mark.parametrize("before_the_launch", [0, 0.1])
def test_the_first_day_is_the_first_of_real_traffic(before_the_launch):
    fresh, waited = Fleet(start_s=900, p95_s=5), Fleet(start_s=900, p95_s=5)
    two_days_of(waited, lambda now: before_the_launch)
    assert waited.run(6 * 3600, 100)[-1] == fresh.run(6 * 3600, 100)[-1] > 20
    assert "first two days" in explain(waited.rules, waited.signals, waited.advice)


def test_a_service_that_is_busy_for_an_hour_a_day_does_not_stay_new():
    fleet = Fleet(start_s=900, p95_s=5)
    for _ in range(2):
        two_days_of(fleet, lambda now: 100 * (now % 86_400 < 3600))
    fleet.run(600, 100)
    assert fleet.memory.outlook.age_s > 4 * 86_400
    assert "first two days" not in explain(fleet.rules, fleet.signals, fleet.advice)


@pytest.mark.parametrize(
    "rules", [{"start_s": 900}, {"start_s": 900, "preset": "aws"}, {"start_s": 1, "p95_s": 5}]
)
def test_a_new_service_rents_little_for_caution_with_no_slo_or_a_quick_start(rules):
    assert Fleet(ready=12, **rules).run(3600, 100)[-1] <= 14


def test_a_forecast_that_an_earlier_release_stored_carries_on():
    averages = '"quick":35,"quick_behind":35,"level":35,"level_behind":35,"mean":35,"peak":35'
    averages += ',"caution":1.2,"recent_error":4'
    stored = f'{{"at":0,"replicas":4,"outlook":{{{averages},"age_s":1e6,"pending":[[1e6,35]]}}}}'
    fleet = Fleet(ready=4, p95_s=5)
    fleet.memory = decode(Memory, stored)
    assert fleet.run(600, 30)[-1] == 4
    assert fleet.memory.outlook.age_s == 1e6 + 600
