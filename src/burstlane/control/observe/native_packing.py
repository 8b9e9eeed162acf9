"""This module chooses on how many nodes a native job runs, if its parts may share them."""

import math
from dataclasses import replace

from burstlane.control.observe.native_submissions import as_submission
from burstlane.model.errors import InputError
from burstlane.model.fleet import Fleet
from burstlane.model.survey import NativeJob
from burstlane.policy.eligibility.pools import eligibility_for
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of


def packed(pool: str, job: NativeJob, fleet: Fleet) -> NativeJob:
    """Return the job in the packing that home can hold and, after that, is cheapest to rent.

    Of equals, it takes the one that leaves no GPU spare, and then the one with the smallest nodes.
    """
    if not job.packings:
        return job

    def rank(option: NativeJob) -> tuple[float, ...]:
        try:
            submission = as_submission(pool, [option], fleet.config, "")
        except InputError:
            return (math.inf,)
        eligibility = eligibility_for(fleet, scheduling_class_of(submission))
        offers = [fit.offer for fit in eligibility.fits]
        # Spot or a reservation may be out of the job's reach when its turn comes.
        offers = [offer for offer in offers if offer.is_list_on_demand] or offers
        rent = min((offer.price + offer.disk_price for offer in offers), default=math.inf)
        return not eligibility.homes, rent * option.nodes, option.nodes * option.gpus.number

    return min([job, *(replace(job, **one._asdict()) for one in job.packings)], key=rank)
