"""Hands the production policy to the wait-or-burst evaluator.

    python ../shared/tools/burst_reference.py score --command 'python -m benchmarks.bursting'

The evaluator runs this as `COMMAND case.json schedule.json`, and checks and scores the schedule.
"""

import gc
import json
import sys
from pathlib import Path

from burstlane.clouds.sandbox.market import SandboxMarket
from burstlane.model.config.config import Config
from burstlane.model.events import Submission, Submitted
from burstlane.model.fleet import Fleet, OwnedNode, Shape
from burstlane.model.gpus import Gpus
from burstlane.model.money import MICROS
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.planner.replay.world import Pace, World
from burstlane.policy.state.state import State
from burstlane.policy.transitions.apply import apply

# These are the evaluator's terms.
NODE_GPUS, BOOT_S, SAVE_S, RESTART_S = 8, 300, 10, 300
GPU_HOUR_PRICE = 1
FIRST_RUN, LATER_RUN = Pace(stall_s=SAVE_S), Pace(before_s=RESTART_S, stall_s=SAVE_S)
OFFERS = [
    {
        "type": f"x{gpus}",
        "gpus": f"A100:{gpus}",
        "cpus": 8 * gpus,
        "on_demand": gpus * GPU_HOUR_PRICE,
    }
    for gpus in (1, 2, 4, 8)
]


def delay_cost_at(patience):
    """The evaluator's range of a million is far more than is needed, so this takes its root."""
    return round(GPU_HOUR_PRICE / patience**0.5, 6)


def fleet_for(owned_nodes, lane, cloud, trace):
    plain = {"cloud": "sandbox", "joins": "home", "max_gpus": 10**6, "offers": OFFERS}
    plain |= {"boot_time": BOOT_S, "idle_timeout": 0, "lease": "366d"}
    home = {"engine": "local", "gpus": f"A100:{NODE_GPUS}"}
    config = Config.model_validate(
        {
            "pools": {"home": home, "cloud": plain | cloud},
            "lanes": [{"name": "all", "pools": ["home", "cloud"]} | lane],
        }
    )
    shape = Shape.of(Gpus(NODE_GPUS, "A100"), None, 8 * NODE_GPUS, 10**12, 10**12)
    devices = tuple(range(NODE_GPUS))
    owned = tuple(OwnedNode(f"home-{number}", shape, devices) for number in range(owned_nodes))
    market = SandboxMarket("cloud", config.pools["cloud"], trace)
    return Fleet(config, {"home": owned}, {"cloud": market.offers()}), market


def replay(case, lane, cloud=None, trace=None):
    """Return a case's rented nodes and attempts. Only the world sees a job's true duration."""
    fleet, market = fleet_for(case["owned_nodes"], lane, cloud or {}, trace)
    jobs, state, rented, runs = case["jobs"], State(fleet, audited=False), {}, {}
    checkpoint = "auto" if case["checkpoints"] else "none"
    plain = WorkloadSpec.model_validate({"run": "replayed", "checkpoint": checkpoint})

    def record(journal):
        rented.update(journal.nodes)
        runs.update(journal.attempts)

    def submit(index):
        job, name = jobs[index], str(index)
        sizes = {"gpus": (Gpus(min(job["gpus"], NODE_GPUS)),), "duration": job["estimate"]}
        spec = plain.model_copy(update=sizes | {"nodes": max(job["gpus"] // NODE_GPUS, 1)})
        apply(state, Submitted(world.now, Submission(name, name, "default", spec, world.now)))
        if index + 1 < len(jobs):
            world.at(jobs[index + 1]["submit"], submit, index + 1)

    world = World(
        state,
        {"cloud": market},
        lambda attempt: jobs[int(attempt.workload)]["duration"],
        record,
        pace=lambda attempt: FIRST_RUN if attempt.number == 1 else LATER_RUN,
    )
    world.at(jobs[0]["submit"], submit, 0)
    world.run()
    record(state.take_journal())
    return list(rented.values()), [attempt for attempt in runs.values() if attempt is not None]


def delay_s_of(case, attempts):
    """Return by how many seconds all jobs together end later than if each had started at once."""
    ends = {}
    for attempt in attempts:
        ends[attempt.workload] = max(ends.get(attempt.workload, 0), attempt.ended_at)
    jobs = enumerate(case["jobs"])
    return sum(ends[str(index)] - job["submit"] - job["duration"] for index, job in jobs)


def bill_of(nodes):
    return sum(node.cost for node in nodes) / MICROS


def schedule_for(case, delay_cost):
    nodes, attempts = replay(case, {"delay_cost": delay_cost})
    return {
        "rented": [
            {
                "id": node.id,
                "gpus": node.offer.shape.gpus,
                "start": node.rented_at,
                "end": node.ended_at,
            }
            for node in nodes
        ],
        "runs": [
            {
                "job": int(attempt.workload),
                "start": attempt.started_at,
                "end": attempt.ended_at,
                "nodes": [slot.node for slot in attempt.slots],
            }
            for attempt in attempts
        ],
    }


def main(case_file, schedule_file):
    gc.disable()  # A replay leaves no cycles behind, and looking for them takes time.
    case = json.loads(Path(case_file).read_text())
    schedule = schedule_for(case, delay_cost_at(case["patience"]))
    Path(schedule_file).write_text(json.dumps(schedule))


if __name__ == "__main__":
    main(*sys.argv[1:])
