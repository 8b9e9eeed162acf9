"""The whole bill for Philly's peaks with `delay_cost` and spot, against bursting at once on demand.

    python -m benchmarks.bursting_bill [DELAY_COST]

The prices are AWS's for V100s in us-east-1, and spot comes and goes there as it was recorded to.
Every job checkpoints and gives an estimate, on the terms of `benchmarks.bursting`.
"""

import csv
import gc
import sys

from benchmarks.bursting import bill_of, delay_s_of, replay
from benchmarks.fit_delay import case_of, read_jobs
from burstlane.clouds.sandbox.trace import read_trace
from tests.support.parts import SHARED

REGION, LOAD = "us-east-1", 0.7


def offers(*, spot):
    with (SHARED / "data/prices/gpu-instances.csv").open() as file:
        return [
            {
                "type": row["instance_type"],
                "gpus": f"V100:{row['gpu_count']}",
                "cpus": int(row["vcpus"]),
                "on_demand": row["on_demand_usd_h"],
                "spot": row["spot_usd_h"] if spot else None,
            }
            for row in csv.DictReader(file)
            if row["region"] == REGION and row["instance_type"].startswith("p3.")
        ]


def show(name, case, nodes, attempts, baseline=None):
    bill, work_s = bill_of(nodes), sum(job["duration"] for job in case["jobs"])
    delay = delay_s_of(case, attempts) / work_s
    on_spot = bill_of(node for node in nodes if node.offer.market == "spot")
    print(
        f"{name}: ${bill:,.0f}, {bill / (baseline or bill):.1%} of bursting at once. "
        f"{on_spot / bill:.0%} is for spot. Jobs end {delay:.1%} later.",
        flush=True,
    )
    return bill


def main(delay_cost="1"):
    gc.disable()
    jobs = read_jobs(SHARED / "data/jobs/philly.csv")
    case = case_of(jobs, "blind", LOAD)
    baseline = show("At once, on demand", case, *replay(case, {}, {"offers": offers(spot=False)}))
    case, trace = (
        case_of(jobs, "checkpointed", LOAD),
        read_trace(SHARED / "data/spot/aws-2023-02-v100"),
    )
    cloud = {"offers": offers(spot=True), "region": REGION}
    played = replay(case, {"delay_cost": delay_cost}, cloud, trace)
    show(f"delay_cost {delay_cost}, with spot", case, *played, baseline)


if __name__ == "__main__":
    main(*sys.argv[1:])
