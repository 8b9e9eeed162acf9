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

EVENTS = 100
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
    """A job with a deadline has a line of the queue to itself, which every decision visits."""
    state = State(fleet_of(Config.model_validate(config_of(NODES, BUDGET, BUDGET))))
    draw, made = random.Random(0), 2 * NODES
    for submission in submissions(draw, 0, made):
        apply(state, submission)
    settle(state, START)
    row("ms of CPU (wall)", "lines", "one event")
    for more in (0, 100, 900):
        for submission in submissions(draw, made, more, deadline="30d"):
            apply(state, submission)
        made += more
        settle(state, START)
        state.unsettle()
        took = median(timed(partial(decide, state, START)) for _ in range(3))
        row(
            f"{made - 2 * NODES:,} waiting jobs with a deadline",
            len(state.queue.sub_queues),
            took.ms(),
        )


def main():
    row("ms of CPU (wall)", "full", "one event", "its 95th", "empty fleet", "why")
    found = []
    for name, (top, team) in CASES.items():
        nodes, times = measure(top, team)
        row(f"{name}, {nodes} nodes", *(took.ms() for took in times))
        found.append(times)
    verdict("full", max(times[0].cpu_s for times in found) * 1000, 250, " ms")
    verdict("one event", max(times[1].cpu_s for times in found) * 1000, 10, " ms")
