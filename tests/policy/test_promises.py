"""Random configs and workloads never break a tier, a cap or a budget.

The checks use the random input alone, and none of the code that they check.
"""

import contextlib
import math
import os
import random
from collections import Counter

import pytest

from burstlane.model.events import CancelRequested, MemberExited
from burstlane.policy.scheduler.admission import NeverRunsError
from burstlane.policy.scheduler.decide import decide
from tests.support.policy import HOUR, START, Rehearsal, burst, home, offer
from tests.support.state import reloaded, unchanged

# In 38, holding nodes for a gang changes the order of a queue in which nothing else happens.
SEEDS = sorted({*range(int(os.environ.get("SEEDS", "10"))), 38})
COUNTRIES_IN = {"uk-only": {"GB"}, "uk-or-eu": {"GB", "FR", "DE"}}
TIERS = ["open", "open", "uk-only", "uk-or-eu", "on-prem"]


def random_config(draw):
    pools = {"home": home(gpus=f"A100:{draw.randint(0, 4)}", nodes=draw.randint(1, 2))}
    for name in ["p", "q", "r"][: draw.randint(1, 3)]:
        offers = [
            offer(
                type=f"x{gpus}",
                gpus=f"A100:{gpus}",
                cpus=8 * max(gpus, 1),
                on_demand=round(draw.uniform(1, 4) * max(gpus, 1), 2),
                spot=draw.choice([None, 0.7, 2.3]),
                spot_capacity=draw.choice([None, 0, 2]),
            )
            for gpus in draw.sample([0, 1, 2, 8], 2)
        ]
        pools[name] = burst(
            *offers,
            country=draw.choice(["GB", "FR", "DE", "US", "CH", None]),
            max_gpus=draw.randint(0, 12),
            max_cpu_nodes=draw.randint(0, 2),
            boot_time=draw.choice([0, 120]),
            lease=draw.choice(["20m", "1h"]),
            idle_timeout=draw.choice([0, 300]),
            reclaim_rate=draw.choice([0, 0.5, 2]),
            ingress_per_gb=draw.choice([0, 0.05]),
            egress_per_gb=draw.choice([0, 0.09]),
            cool_off="30m",
        )
    datasets = {
        name: {"tier": draw.choice(TIERS), "size": draw.choice(["1GB", "40GB"])} for name in "uvw"
    }
    datasets["u"]["view"] = "v"
    teams = {
        name: {"budget": draw.choice([0, 5, 20, 60]), "gpu_quota": draw.choice([None, 3, 8])}
        for name in "xy"
    }
    if teams["x"]["gpu_quota"] and teams["y"]["budget"] > 5:
        teams["x"]["borrow"] = 4
    lanes = [{"name": "all", "pools": list(pools), "max_wait": draw.choice([0, 600])}]
    return {"pools": pools, "datasets": datasets, "teams": teams, "lanes": lanes}


def random_spec(draw):
    return {
        "team": draw.choice("xy"),
        "gpus": draw.choice([0, 1, 1, 2]),
        "nodes": draw.choice([1, 1, 2]),
        "shards": draw.choice([1, 1, 3]),
        "datasets": draw.choice([None, [], [], ["u"], ["v", "w"]]),
        "accept_views": draw.random() < 0.5,
        "output_size": draw.choice(["0", "10GB"]),
        "checkpoint": draw.choice(["none", "auto"]),
        "duration": draw.choice([None, 600, 7200]),
        "deadline": draw.choice([None, None, 3600, 30000]),
        "market": draw.choice(["auto", "auto", "spot", "on-demand"]),
        "priority": draw.choice([0, 0, 1]),
        "takes": draw.uniform(60, 3 * HOUR),
    }


class Watched(Rehearsal):
    """A rehearsal that also checks every tier, cap and budget after each decision."""

    def __init__(self, start, config):
        self.given, self.read = config, {}
        super().__init__(start, **config)

    def _record(self, journal):
        super()._record(journal)
        for name, pool in self.given["pools"].items():
            sizes = [
                node.offer.shape.gpus
                for node in self.state.nodes.values()
                if node.offer.pool == name
            ]
            assert sum(sizes) <= pool.get("max_gpus", 0)
            assert sizes.count(0) <= pool.get("max_cpu_nodes", 0)
        held = Counter()
        for attempt in self.state.attempts.values():
            job = self.workloads[attempt.workload].job
            held[job.team] += attempt.gpus
            self._check_tier(attempt, job)
        for name, team in self.given["teams"].items():
            assert held[name] <= (team["gpu_quota"] or 10**6) + team.get("borrow", 0)

    def _check_tier(self, attempt, job):
        given = {staging.given for staging in attempt.stagings}
        if job.spec.datasets is None:
            given = set("uvw")
        elif not job.spec.accept_views:
            assert given == set(job.spec.datasets)
        read = self.read.setdefault(attempt.task, set())
        for dataset in read | given:
            tier, pool = self.given["datasets"][dataset]["tier"], self.given["pools"][attempt.pool]
            if tier == "on-prem":
                assert pool.get("on_prem")
            elif tier != "open":
                assert pool["country"] in COUNTRIES_IN[tier]
        if attempt.phase != "waiting":
            read |= given

    def check_budgets(self):
        """Budgets hold even if the controller died now, and every lease ran to its end."""
        for name, team in self.given["teams"].items():
            nodes = [node for node in self.state.nodes.values() if node.team == name]
            for month, first, last in (("2026-01", 0, FEBRUARY), ("2026-02", FEBRUARY, math.inf)):
                leased = sum(
                    node.offer.price
                    * max(min(node.lease_end, last) - max(node.booked_until, first), 0)
                    for node in nodes
                )
                worst = self.spent(team=name, month=month) + leased / HOUR / 1e6
                assert worst <= team["budget"] + 1e-5
            assert self.spent(team=name, month="2026-01") <= team["budget"]
            assert all(self.world.now <= node.lease_end for node in nodes)


FEBRUARY = START + 31 * 24 * HOUR


@pytest.mark.parametrize("seed", SEEDS)
def test_no_tier_cap_or_budget_is_ever_broken(seed):
    draw = random.Random(seed)
    rehearsal = Watched(draw.choice([START, FEBRUARY - 2 * HOUR]), random_config(draw))
    for index in range(20):
        with contextlib.suppress(NeverRunsError):
            rehearsal.submit(f"j{index}", run_now=False, **random_spec(draw))
        now = rehearsal.world.now
        with unchanged(rehearsal.state):
            plan = decide(rehearsal.state, now)
        assert decide(reloaded(rehearsal.state), now).actions == plan.actions
        rehearsal.advance(draw.choice([0, 0, 100, 1500]))
        if rehearsal.state.attempts and draw.random() < 0.2:
            victim = rehearsal.state.attempts[draw.choice(sorted(rehearsal.state.attempts))]
            if draw.random() < 0.5:
                rehearsal.happen(CancelRequested, victim.workload)
            else:
                rehearsal.happen(MemberExited, victim.id, 0, None, "lost")
        rehearsal.check_budgets()
    for _ in range(12):
        rehearsal.advance(HOUR)
        rehearsal.check_budgets()
    for name in list(rehearsal.state.workloads):
        rehearsal.happen(CancelRequested, name)
    rehearsal.advance(HOUR)
    rehearsal.check_budgets()
    assert (rehearsal.state.nodes, rehearsal.state.tasks, rehearsal.state.attempts) == ({}, {}, {})
    rentals = sum(
        n.offer.price * (n.ended_at - n.rented_at) / HOUR for n in rehearsal.nodes.values()
    )
    assert rehearsal.spent(kind="rental") == pytest.approx(rentals / 1e6, abs=1e-3)
