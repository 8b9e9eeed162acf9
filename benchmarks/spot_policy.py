"""The production deadline policy, as a `factory` for the reference evaluator.

    python ../shared/tools/spot_reference.py --isolate --policy benchmarks.spot_policy:factory

This file only translates. It keeps nothing between runs and never learns which trace it is on.
"""

import itertools

from burstlane.model.units import HOUR
from burstlane.policy.spot.belief import Belief, observe
from burstlane.policy.spot.deadline import Situation, SpotOption, choose
from burstlane.policy.spot.table import table_for

ZONE = "zone"

# `--isolate` forks for each case, so a table solved here is solved once. Any other takes 0.1 s.
for changeover_h in (0.02, 0.2, 0.4):
    table_for(changeover_h, spot_price=1, on_demand_price=3)


def factory(job, history):
    return (several_zones if "zones" in job else one_zone)(job, history)


def one_zone(job, history):
    """The same protocol as for several zones, with the only zone in sight at every tick."""
    zones = {ZONE: {"region": ZONE, "on_demand_price": job["on_demand_price"]}}
    step = several_zones(job | {"zones": zones, "egress_usd": 0.0}, {ZONE: history})
    fixed = {"zone": ZONE, "checkpoint_region": None, "spot_prices": {ZONE: job["spot_price"]}}

    def step_one(obs):
        action = step(obs | fixed | {"seen": {ZONE: obs["spot_available"]}})
        return action if action == "wait" else action[0]

    return step_one


def several_zones(job, history):
    tick_s, zones = job["tick_s"], job["zones"]
    beliefs = {zone: believe(history.get(zone, ()), tick_s) for zone in zones}
    asked = None  # the spot launch last asked for, and when

    def step(obs):
        nonlocal asked
        now = obs["elapsed_s"]
        if asked and asked[1] < now:  # a refusal would have been reported in the same tick
            observe(beliefs[asked[0]], asked[1], True, False)
        for zone, up in obs["seen"].items():
            observe(beliefs[zone], now, up, False)
        places = []
        for zone, about in zones.items():
            region, price = about["region"], obs["spot_prices"][zone]
            egress = 0.0 if obs["checkpoint_region"] in (None, region) else job["egress_usd"]
            refused = not obs["seen"].get(zone, True)
            places += [
                SpotOption(f"spot {zone}", "spot", price, egress, region, beliefs[zone], refused),
                SpotOption(
                    f"on_demand {zone}", "on-demand", about["on_demand_price"], egress, region
                ),
            ]
        situation = Situation(
            now=now,
            work_s=job["compute_s"] - obs["progress_s"],
            time_left_s=job["deadline_s"] - now,
            changeover_s=job["changeover_s"],
            poll_s=tick_s,
            running=obs["running"] and f"{obs['running']} {obs['zone']}",
            movable=obs["changeover_left_s"] <= 0,
        )
        place = choose(situation, places).place
        action = tuple(place.name.split(" ", 1)) if place else "wait"
        asked = (action[1], now) if place and place.market == "spot" else None
        return action

    return step


def believe(history, tick_s):
    """The belief after a history that ends at time zero, taken in a few hours at a time."""
    belief, now = Belief(), -len(history) * tick_s
    for up, run in itertools.groupby(history):
        end = now + sum(1 for _ in run) * tick_s
        for moment in range(int(now), int(end), 3 * int(HOUR)):
            observe(belief, moment, up, True)
        observe(belief, end - tick_s, up, True)
        now = end
    return belief
