"""Works out what a useful GPU-hour in the cloud costs for a given mix of jobs."""

from collections.abc import Collection

import numpy as np

from burstlane.economics.interruptions import best_interval, overhead_factor
from burstlane.model.units import GB, HOUR
from burstlane.planner.assumptions import Assumptions
from burstlane.planner.closed_form import GpuHourRates
from burstlane.planner.work import JobColumns


def rates_for(
    work: JobColumns, groups: Collection[int], given: Assumptions, *, spot: bool
) -> GpuHourRates:
    """Return the owned price of a GPU-hour, and the mean cost of a useful rented one for these
    groups, with the egress of their outputs.
    """
    picked = work.jobs_of(groups)
    if not picked.any():
        return GpuHourRates(given.owned_price, given.on_demand_price)
    profiles = [group.profile for group in work.groups]
    group, useful_hours = work.group[picked], work.gpu_hours[picked]
    price = np.full(len(group), given.on_demand_price)
    if spot:
        gangs, gang = np.unique(work.nodes[picked], return_inverse=True)
        on_spot = np.array([_spot_price(nodes, given) for nodes in gangs.tolist()])[gang]
        price = np.where(np.array(checkpointing(work))[group], on_spot, price)
    # A dataset is copied once, which is too little to move the floor. Outputs leave with every job.
    output = np.array([profile.output_size or 0 for profile in profiles], dtype=float)[group]
    cost = price @ (useful_hours + work.gpus[picked] * output / given.bandwidth / HOUR)
    cost += output.sum() / GB * given.egress_price
    return GpuHourRates(given.owned_price, float(cost / useful_hours.sum()))


def nobody_says_if_jobs_checkpoint(work: JobColumns) -> bool:
    return all(group.profile.checkpoint is None for group in work.groups)


def checkpointing(work: JobColumns) -> list[bool]:
    """Return for each group whether the spot option takes its jobs to checkpoint.

    If nobody has said, the option is a what-if in which all of them do.
    """
    what_if = nobody_says_if_jobs_checkpoint(work)
    return [what_if or bool(group.profile.checkpoint) for group in work.groups]


def _spot_price(nodes: int, given: Assumptions) -> float:
    """Return the cost of a useful GPU-hour on spot, for a gang of that many nodes.

    On-demand is the fallback when spot is more expensive or sold out.
    """
    factor = 1.0
    if rate := given.interruption_rate * nodes:
        interval_s = best_interval(rate, given.checkpoint_time)
        factor = overhead_factor(rate, interval_s, given.checkpoint_time, given.restart_time)
    gain = max(given.on_demand_price - given.spot_price * factor, 0.0)
    return given.on_demand_price - gain * given.spot_availability
