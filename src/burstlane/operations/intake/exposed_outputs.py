"""This module refuses to send restricted outputs to where looser work already reads.

A node lists a bucket for each attempt. So a workload that was accepted before the outputs were
named would be given them, without the tiers and `teams` that bind them.
"""

from collections.abc import Callable, Sequence

from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.events import Submission
from burstlane.model.workload.remote import parse_remote_url
from burstlane.policy.eligibility.permissions import closed_to
from burstlane.policy.eligibility.residency import tiers_of, with_those_inside
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of


def refuse_exposed_outputs(
    config: Config, jobs: Sequence[Submission], live_jobs: Callable[[], Sequence[Submission]]
) -> None:
    """Raise InputError if a live workload, or another of `jobs`, would read bound outputs."""
    readers = None
    for job in jobs:
        if job.destination is None:
            continue
        tiers = set(tiers_of(config, scheduling_class_of(job)))
        datasets = with_those_inside(config, (*(job.spec.datasets or ()), *job.inherited_datasets))
        if not (tiers or datasets):
            continue
        if readers is None:
            readers = [other for other in (*jobs, *live_jobs()) if other.inputs]
        destination = parse_remote_url(job.destination.url)
        for reader in readers:
            urls = (parse_remote_url(found.place.url) for found in reader.inputs)
            if not any(url.overlaps(destination) for url in urls):
                continue
            is_bound = tiers <= set(tiers_of(config, scheduling_class_of(reader)))
            if not is_bound or closed_to(config, reader.team, datasets):
                who = reader.name if reader.team == job.team else "another team's workload"
                raise InputError(
                    f"{job.name} would send restricted outputs to {job.spec.outputs_url}, where "
                    f"{who} reads its `inputs` without those restrictions. Name another prefix, "
                    "or wait until that has ended. In one file, give the reader `after`."
                )
