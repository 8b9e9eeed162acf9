"""These tests read the books of work that the real controller has run."""

from decimal import Decimal

from burstlane.books.costs import breakdown, cost_report
from burstlane.books.findings import findings
from burstlane.books.units import unit_costs
from burstlane.policy.transitions import usage
from tests.support.books import BookedSimulation
from tests.support.policy import HOUR, burst, home, offer


def world_of(folder, gpus=1, **config):
    pools = {"home": home(gpus=f"A100:{gpus}", gpu_hour_cost=2), "london": burst(idle_timeout=900)}
    return BookedSimulation(folder, pools=pools, **config)


def test_the_parts_add_up_to_the_clouds_bill_while_it_runs_and_afterwards(tmp_path):
    node = offer(gpus="A100:4", cpus=32, on_demand=8, spot=None)
    pools = {"home": home(gpus=0), "london": burst(node, boot_time=900, idle_timeout=2700)}
    world = BookedSimulation(tmp_path, pools=pools)
    world.submit("one")
    for seconds in (2700, 2 * HOUR):
        world.run(seconds, tick=900)
        report = world.read(cost_report, None)
        assert Decimal(report["total"]) * 10**6 == world.cloud.bill() > 0
        for by in ("team", "workload", "type", "pool", "market", "part", "day"):
            slices = world.read(breakdown, "2026-01", [by], 100)
            assert sum(Decimal(cost_slice["cost"]) for cost_slice in slices) == Decimal(
                report["total"]
            )
    assert report["parts"] == {"boot": "2.00", "idle": "12.00", "work": "2.00"}
    (rest, own) = world.read(breakdown, None, ["workload"], 100)
    assert (own["keys"]["name"], own["gpu_hours"], own["cpu_hours"]) == ("one", 1, 8)
    assert (rest["keys"]["workload"], rest["gpu_hours"]) == (None, 7)


def test_unit_costs_keep_home_and_burst_apart(tmp_path):
    world = world_of(tmp_path)
    world.submit("at-home", 3600)
    world.submit("away", 1800, shards=2, market="on-demand")
    world.run()
    for name, pool in (("at-home", "home"), ("away", "london")):
        world.apply(usage.served, name, pool, world.clock.now(), requests=4000, tokens=500_000)
    world.run(2 * HOUR, tick=900)
    found = world.read(unit_costs, "2026-01", daily=True)
    assert {
        (unit["place"], unit["unit"]): (unit["unit_cost"], unit["with_overhead"]) for unit in found
    } == {
        ("home", "run"): ("2.00", "2.00"),
        ("home", "task"): ("2.00", "2.00"),
        ("home", "1,000 inferences"): ("0.50", "0.50"),
        ("home", "million tokens"): ("4.00", "4.00"),
        # Each node then idled for half as long as it had worked.
        ("burst", "run"): ("3.00", "4.50"),
        ("burst", "task"): ("1.50", "2.25"),
        ("burst", "1,000 inferences"): ("0.75", "1.125"),
        ("burst", "million tokens"): ("6.00", "9.00"),
    }
    assert {unit["period"] for unit in found} == {"2026-01-01"}
    named = world.read(unit_costs, None, workload="away")
    assert {(unit["name"], unit["place"]) for unit in named} == {("away", "burst")}


def test_counts_for_a_workload_that_has_ended_or_is_unknown_do_no_harm(tmp_path):
    world = world_of(tmp_path)
    world.submit("done", 900)
    world.run(900, tick=900)
    for name in ("done", "lost-in-a-restore"):
        world.apply(usage.served, name, "home", world.clock.now(), tasks=10**30)
    tasks = [unit["count"] for unit in world.read(unit_costs, None) if unit["unit"] == "task"]
    assert tasks == [10**10 + 1]


def measure(world, name, gpu, cpu=0.1, rank=0, seconds=600):
    world.clock.elapsed += seconds / 100
    world.apply(usage.measured, f"{name}.0.1", rank, world.clock.now(), seconds, gpu, cpu)


def test_idle_and_starved_gpus_are_found_and_busy_or_unreadable_ones_are_not(tmp_path):
    world = world_of(tmp_path, gpus=4)
    readings = {"idle": (0, 0), "starved": (0.25, 0.99), "busy": (0.9, 1), "unread": (None, 0)}
    for name in readings:
        world.submit(name, 10 * HOUR)
    world.run()
    for turn in range(3):
        assert world.read(findings) == [], turn
        for name, reading in readings.items():
            measure(world, name, *reading)
    world.restart()
    idle, starved = world.read(findings)
    assert (idle["subject"], idle["figure"], idle["at_stake"]) == ("idle", 0.5, "1.00")
    assert (starved["subject"], starved["figure"], starved["at_stake"]) == ("starved", 25, "0.75")
    assert "about 16 per GPU" in starved["action"]
    assert world.read(findings, teams=["other"]) == []
    assert world.workload("idle").state == "running"


def test_the_optional_stop_needs_every_node_idle_without_a_break(tmp_path):
    pools = {"home": home(nodes=2)}
    world = BookedSimulation(tmp_path, pools=pools, books={"stop_idle_gpus_after": "20m"})
    world.submit("gang", 10 * HOUR, nodes=2)
    world.run()
    for rank, gpu in [(0, 0), (0, 0), (0, 0), (1, 0), (1, 0.5), (1, 0)]:
        measure(world, "gang", gpu, rank=rank)
    world.apply(usage.measured, "gang.0.1", 1, world.clock.now(), 600, 0, 0)  # The same, again.
    world.run(10)
    assert world.workload("gang").state == "running"
    measure(world, "gang", 0, rank=1)
    world.run(10)
    stopped = world.workload("gang")
    assert stopped.state == "cancelled" and "idle for 20m" in stopped.message
