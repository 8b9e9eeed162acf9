"""This module draws a seed's installation and workloads, as the text that people would write."""

from dataclasses import dataclass, replace

from tests.simulation.waits import AMPLE_BUDGET
from tests.support.clusters import cluster, joining
from tests.support.policy import burst, home, offer

TIERS = ["open", "open", "uk-only", "uk-or-eu", "on-prem"]
TEAMS = "xy"


@dataclass(frozen=True)
class PlannedWorkload:
    """This is a workload, and what it will really do."""

    after_s: float
    spec: dict
    takes_s: float = 0
    fails: bool = False
    cancel_after_s: float | None = None
    saves_every_s: float = 25


def random_config(draw):
    shared, nodes = draw.random() < 0.5, draw.randint(1, 2)
    pools = {"home": cluster() if shared else home(gpus="A100:2", nodes=nodes)}
    pools["home"]["gpu_hour_cost"] = 0.9
    for name in "pq"[: draw.randint(1, 2)]:
        pools[name] = (joining if shared else burst)(
            *(_offer(draw, gpus) for gpus in draw.sample([1, 2, 4], draw.randint(1, 2))),
            country=draw.choice(["GB", "GB", "FR", "US"]),
            zones=["a", "b"],
            max_gpus=draw.choice([2, 4, 8]),
            boot_time=draw.choice([0, 20, 40]),
            join_timeout="1m",
            lease=draw.choice(["2m", "4m", "1h"]),
            idle_timeout=draw.choice([0, 40]),
            notice=draw.choice([5, 30]),
            egress_per_gb=draw.choice([0, 0, 0.01]),
            cool_off="1m",
        )
    teams = {
        name: {"budget": draw.choice([0.15, 0.4, 1.5, 50]), "gpu_quota": draw.choice([None, 3, 4])}
        for name in TEAMS
    }
    if teams["x"]["gpu_quota"] and draw.random() < 0.4:
        teams["x"]["borrow"] = 2
    config = {
        "budget": draw.choice([None, None, 1]),
        "pools": pools,
        "teams": teams,
        "datasets": {name: {"tier": draw.choice(TIERS), "size": "100MB"} for name in "uv"},
        "lanes": [{"name": "all", "pools": list(pools), "max_wait": draw.choice([0, 0, 30])}],
        "server": {"country": "GB", "on_prem": True},
    }
    return config, nodes


def random_workloads(draw, within_s):
    count = draw.randint(4, 7) if within_s > 100 else draw.randint(2, 4)
    planned_workloads = [_job(draw, f"j{n}", within_s) for n in range(count)]
    planned_workloads.sort(key=lambda planned: planned.after_s)
    if draw.random() < 0.4:
        first, second = sorted(draw.sample(range(len(planned_workloads)), 2))
        planned_workloads[second].spec["after"] = [planned_workloads[first].spec["name"]]
        planned_workloads[second].spec["team"] = planned_workloads[first].spec["team"]
    if draw.random() < 0.3:
        # It outlasts the faults, so an attempt that is cut off has time to meet its successor.
        trainer = _any_kind(draw, "trainer") | {"datasets": [], "checkpoint": "auto"}
        trainer |= {"gpus": 1, "nodes": 1, "shards": 1}
        planned_workloads.append(PlannedWorkload(0, trainer, takes_s=2.5 * within_s))
    if draw.random() < 0.5:
        service = _standing(draw, "service", replicas={"min": 1, "max": 3}, concurrency=2, drain=20)
        planned_workloads.append(PlannedWorkload(draw.uniform(0, 30), service))
        if draw.random() < 0.3:
            planned_workloads.append(
                PlannedWorkload(draw.uniform(30, within_s), service | {"run": "serve --new"})
            )
    if draw.random() < 0.5:
        queue = {"url": "redis://127.0.0.1:1", "list": "tasks", "task_time": 10, "cooldown": 30}
        worker = _standing(draw, "worker", replicas={"min": 0, "max": 3}, queue=queue)
        planned_workloads.append(PlannedWorkload(draw.uniform(0, 30), worker))
    return sorted(planned_workloads, key=lambda planned: planned.after_s)


def has_a_delay_cost(seed):
    return seed % 3 == 2


def put_a_price_on_waiting(draw, config, planned_workloads):
    """Give the lane a `delay_cost`, and return the workloads with some that invite a pause."""
    delay_cost, max_wait = draw.choice([0.05, 0.1, 0.1, 1]), draw.choice([60, 600, 600, 900, 900])
    config["lanes"][0] |= {"delay_cost": delay_cost, "max_wait": max_wait}
    # Under the tight limits of most seeds, no job could safely be paused.
    if draw.random() < 0.8:
        config["budget"], config["teams"]["z"] = None, {"budget": AMPLE_BUDGET, "gpu_quota": None}
    plain = {"datasets": [], "gpus": 2, "nodes": 1, "shards": 1, "team": max(config["teams"])}
    plain["market"] = "on-demand"  # Spot is too cheap for a pause to pay.
    long = _any_kind(draw, "long") | plain | {"checkpoint": "auto", "duration": 100}
    short = _any_kind(draw, "short") | plain | {"duration": 40, "checkpoint": "auto"}
    added = [PlannedWorkload(0, long, 400), PlannedWorkload(draw.uniform(70, 115), short, 30)]
    # On two nodes, a second long job is what fills home.
    if config["pools"]["home"].get("nodes") == 2:
        added.append(PlannedWorkload(0, long | {"name": "longer"}, 400))
    if "z" in config["teams"] and "nodes" in config["pools"]["home"] and draw.random() < 0.5:
        added = _crowd_out(config, added)
    if draw.random() < 0.3:  # The long ones are asked to save before they ever have.
        added = [
            replace(each, spec=each.spec | {"duration": 180}, saves_every_s=150)
            if each.spec["name"].startswith("long")
            else each
            for each in added
        ]
    # They are submitted first, so that the long ones get home.
    return dict(enumerate(added, len(planned_workloads))) | planned_workloads


def _crowd_out(config, added):
    """Return the workloads with others that would fill home and every cap past `max_wait`."""
    long, short, *others = added
    config["lanes"][0] |= {"delay_cost": 0.1, "max_wait": 450}
    shards = 0
    for name, pool in config["pools"].items():
        if name != "home":
            sizes = [int(each["gpus"].rpartition(":")[2]) for each in pool["offers"]]
            pool["max_gpus"] = min((size for size in sizes if size >= 2), default=2)
            shards += pool["max_gpus"] // 2
    unpausable = short.spec | {"pausable": False}
    crowd = unpausable | {"name": "crowd", "duration": 5, "shards": shards, "priority": 1}
    return [
        replace(long, takes_s=800),
        replace(short, spec=unpausable, takes_s=700),
        *(replace(other, takes_s=800) for other in others),
        PlannedWorkload(short.after_s + 60, crowd, 650),
    ]


def _offer(draw, gpus):
    spot = draw.choice([None, gpus, gpus])
    changes = {"spot_prices": [["1m", 1.4 * gpus], ["3m", 0.8 * gpus]]}
    return offer(
        type=f"x{gpus}",
        gpus=f"A100:{gpus}",
        cpus=8 * gpus,
        on_demand=round(draw.uniform(2, 4) * gpus, 2),
        spot=spot,
        disk_price=draw.choice([0, 0.1]),
        **(changes if spot and draw.random() < 0.2 else {}),
    )


def _job(draw, name, within_s):
    takes_s = draw.uniform(15, within_s * 0.9)
    spec = _any_kind(draw, name) | {
        "gpus": draw.choice([1, 1, 2]),
        "nodes": draw.choice([1, 1, 1, 2]),
        "shards": draw.choice([1, 1, 2]),
        "checkpoint": draw.choice(["none", "auto", "auto"]),
        "duration": draw.choice([None, round(takes_s), round(takes_s), round(takes_s / 2)]),
        "deadline": draw.choice([None, None, None, 900]),
        "max_cost": draw.choice([None, None, None, 0.3]),
        "output_size": draw.choice(["0", "1GB"]),
        "market": draw.choice(["auto", "spot", "spot", "on-demand"]),
        "priority": draw.choice([0, 0, 1]),
        "retries": draw.choice([0, 1]),
    }
    cancel_after_s = draw.uniform(0, takes_s) if draw.random() < 0.12 else None
    return PlannedWorkload(
        draw.uniform(0, within_s), spec, takes_s, draw.random() < 0.08, cancel_after_s
    )


def _standing(draw, kind, **more):
    market = draw.choice(["auto", "auto", "spot"])
    return _any_kind(draw, kind) | {"kind": kind, "gpus": 1, "market": market} | more


def _any_kind(draw, name):
    datasets = draw.choice([None, [], [], [], [], ["u"], ["u", "v"]])
    team = draw.choice(TEAMS)
    return {"name": name, "run": "work", "team": team, "datasets": datasets, "grace": 15}
