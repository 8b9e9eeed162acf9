"""What `decide` costs with 10,000 waiting tasks and 1,000 nodes, with and without teams' limits."""

import random
from functools import partial

from benchmarks.scale.measuring import (
    BUDGET,
    NODES,
    WAITING,
    config_of,
    median,
    row,
    slowest_twentieth,
    submissions,
    timed,
    verdict,
)
from burstlane.model import events
from burstlane.model.config.config import Config
from burstlane.policy.scheduler.decide import decide
from burstlane.policy.state.state import State
from burstlane.policy.transitions.apply import apply
from burstlane.policy.views.queue_forecast import forecast_start
from tests.support.policy import START, fleet_of

EVENTS, MANY = 100, 1000
CASES = {
    "no limits (baseline)": ({"fair_share": False}, {}),
    "fair share": ({}, {}),
    "fair share, budgets": (BUDGET, BUDGET),
    "tight budgets": (BUDGET, {"budget": 10_000}),
    "budgets and borrowing": (BUDGET, BUDGET | {"gpu_quota": 800, "borrow": 400}),
}


def settle(state, now):
    while state.settled_until is None:
        apply(state, decide(state, now))
        for name in [node.id for node in state.nodes.values() if node.phase == "launching"]:
            apply(state, events.NodeLaunched(now, name, name))
            apply(state, events.NodeJoined(now, name))
    state.take_journal()


def measure(top, team):
    state = State(fleet_of(Config.model_validate(config_of(NODES, top, team))))
    draw = random.Random(0)
    for submission in submissions(draw, 0, 2 * NODES):
        apply(state, submission)
    filling = timed(partial(decide, state, START))
    settle(state, START)
    for submission in submissions(draw, 2 * NODES, WAITING - len(state.queue)):
        apply(state, submission)
    full = median(timed(partial(decide, state, START)) for _ in range(5))
    settle(state, START)
    last = max(state.workloads.values(), key=lambda workload: workload.sequence).job.id
    why = timed(partial(forecast_start, state, last, START))
    after_one = []
    for now in (START + second for second in range(1, EVENTS + 1)):
        running = [attempt.id for attempt in state.attempts.values() if attempt.phase == "starting"]
        apply(state, events.MemberExited(now, draw.choice(running), 0, 0))
        after_one.append(timed(partial(decide, state, now)))
        settle(state, now)
    nodes = len(state.nodes) + NODES // 2
    return nodes, (full, median(after_one), slowest_twentieth(after_one), filling, why)


def many_lines():
    """Time one decision with 1,000 waiting jobs, each with an estimate or a deadline of its own."""
    priced = {"lanes": [{"name": "all", "pools": ["home", "cloud"], "delay_cost": 0.1}]}
    patient = {"lanes": [{"name": "all", "pools": ["home", "cloud"], "max_wait": "1d"}]}
    cases = {
        "deadlines, cap reached": ({}, BUDGET, True),
        "deadlines, max_wait": (patient, BUDGET, True),
        "deadlines, delay_cost": (priced, BUDGET, True),
        "estimates, cap reached": ({}, BUDGET, False),
        "estimates, budgets spent": ({}, {"budget": 1000}, False),
        "estimates, delay_cost": (priced, BUDGET, False),
    }
    row("ms of CPU (wall)", "waiting", "nothing new", "a job ends")
    slowest_s = 0
    for name, (top, team, with_deadlines) in cases.items():
        state = State(fleet_of(Config.model_validate(config_of(NODES, BUDGET | top, team))))
        draw, made = random.Random(0), 0
        while len(state.queue) < MANY:
            for _ in range(MANY - len(state.queue)):
                keys = {"deadline": draw.uniform(29, 30) * 86400} if with_deadlines else {}
                seconds = [draw.uniform(1, 12) * 3600]
                apply(state, next(submissions(draw, made, 1, seconds=seconds, **keys)))
                made += 1
            settle(state, START)
        waiting, idle, after_one = len(state.queue), [], []
        for now in range(START + 1, START + 10):
            state.unsettle()
            idle.append(timed(partial(decide, state, now)))
            at_home = [each.id for each in state.attempts.values() if each.market == "owned"]
            apply(state, events.MemberExited(now, draw.choice(at_home), 0, 0))
            after_one.append(timed(partial(decide, state, now)))
            settle(state, now)
        row(name, waiting, median(idle).ms(), median(after_one).ms())
        slowest_s = max(slowest_s, median(idle).cpu_s, median(after_one).cpu_s)
    verdict("1,000 unlike jobs", slowest_s * 1000, 10, " ms")


def main():
    row("ms of CPU (wall)", "full", "one event", "its 95th", "empty fleet", "why")
    found = []
    for name, (top, team) in CASES.items():
        nodes, times = measure(top, team)
        row(f"{name}, {nodes} nodes", *(took.ms() for took in times))
        found.append(times)
    verdict("full", max(times[0].cpu_s for times in found) * 1000, 250, " ms")
    verdict("one event", max(times[1].cpu_s for times in found) * 1000, 10, " ms")
