"""The gateways' reports add up to each service's signals."""

from bisect import bisect_left

import pytest

from burstlane.model.wire.gateway import LATENCY_BOUNDS_S
from burstlane.policy.scaling.gauges import Gauges


def report(gateway, *, seconds=1.0, latencies=None, **load):
    quiet = dict.fromkeys(("arrived", "turned_away", "finished", "busy_s", "in_flight_s"), 0)
    pairs = [
        [bisect_left(LATENCY_BOUNDS_S, seconds), n] for seconds, n in (latencies or {}).items()
    ]
    load = quiet | {"queue": 0, "replicas": {}, "latencies": pairs} | load
    head = {"gateway": gateway, "seconds": seconds, "table": None, "leaving": False}
    return head | {"loads": {"chat": load}}


def replica(in_flight=0, *, drained=False):
    load = {"in_flight": in_flight, "drained": drained}
    return {"r": load | {"healthy": True, "answered": 0, "failed": 0}}


def table(state):
    return {"version": state, "routes": [{"replicas": [{"id": "r", "state": state}]}]}


def look(gauges, now):
    return gauges.signals("chat", ready=2, starting=0, now=now)


def test_gateways_add_up_and_the_p95_is_of_all_their_requests():
    gauges = Gauges()
    gauges.add(report("a", arrived=10, in_flight_s=3, queue=9, latencies={0.1: 45}), 1)
    gauges.add(report("a", arrived=30, in_flight_s=5, queue=2, latencies={0.1: 45}), 2)
    gauges.add(report("b", seconds=2, arrived=10, queue=1, finished=4, busy_s=2), 2)
    gauges.add(report("c", latencies={8.0: 10}), 2)
    signals = look(gauges, 2)
    assert (signals.arrival_rps, signals.in_flight, signals.queue) == (25, 4, 3)
    assert (signals.service_s, signals.p95_s) == (0.5, pytest.approx(8, rel=0.2))


def test_a_look_between_reports_is_not_a_drop_to_zero_and_silence_is_unknown():
    gauges = Gauges()
    gauges.add(report("a", arrived=10), 1)
    assert look(gauges, 1).arrival_rps == look(gauges, 1.5).arrival_rps == 10
    silent = look(gauges, 20)
    assert (silent.arrival_rps, silent.queue, silent.p95_s) == (None, None, None)
    gauges.add(report("a"), 21)
    assert (look(gauges, 21).arrival_rps, look(gauges, 21).queue) == (0, 0)


def test_readings_are_combined_until_they_are_stale():
    gauges = Gauges()
    gauges.read_engine("chat", "r", {"waiting": 3, "running": 4, "p95_s": 2, "gpu_util": 1}, 0)
    gauges.read_engine("chat", "s", {"waiting": 0, "running": 1, "p95_s": None, "gpu_util": 0}, 0)
    signals = look(gauges, 10)
    assert (signals.engine_waiting, signals.engine_running, signals.engine_slots) == (3, 5, 4)
    assert (signals.gpu_util, signals.p95_s) == (0.5, 2)
    assert look(gauges, 60).gpu_util is None


def test_a_replica_is_drained_only_when_every_gateway_says_so():
    gauges = Gauges()
    assert not gauges.drained("chat", "r", 0)  # They have not had time to call.
    gauges.add(report("a", replicas=replica(drained=True)), 10)
    gauges.add(report("b", replicas=replica()), 10)
    assert not gauges.drained("chat", "r", 10)
    gauges.add(report("b", replicas=replica(1)), 11)
    assert not gauges.drained("chat", "r", 60)  # Silent, but it had a request there.
    gauges.add(report("b", replicas=replica(drained=True)), 61)
    assert gauges.drained("chat", "r", 61)


def test_a_table_on_its_way_to_a_gateway_counts_as_use():
    gauges = Gauges()
    gauges.add(report("a"), 0)
    gauges.add(report("a"), 10)
    gauges.reply(report("a"), table("ready"), 10)
    assert not gauges.drained("chat", "r", 10)


def test_a_reply_tells_of_the_others_load_and_spares_a_known_table():
    gauges = Gauges()
    for name, in_flight in (("a", 1), ("b", 2), ("c", 4)):
        gauges.add(report(name, replicas=replica(in_flight)), 0)
    reply = gauges.reply(report("a") | {"table": "ready"}, table("ready"), 0)
    assert reply == {"table": None, "elsewhere": {"r": 6}, "gateways": 3}
