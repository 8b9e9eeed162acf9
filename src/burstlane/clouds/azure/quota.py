"""This module works out how many GPUs a subscription's quotas allow a pool, and the exact
request for more.
"""

import math
import shlex
from collections import defaultdict
from collections.abc import Sequence

from burstlane.clouds.azure.api import AzureApi
from burstlane.clouds.azure.sizes import sizes_in
from burstlane.clouds.checks import gpu_quota
from burstlane.clouds.cloud import Finding
from burstlane.model.fleet import Offer
from burstlane.model.providers.azure import AzurePool

_SPOT, _ALL_ON_DEMAND = "lowPriorityCores", "cores"


def check_quota(api: AzureApi, pool: AzurePool, offers: Sequence[Offer]) -> str | Finding:
    """Compare the quotas with the pool's cap.

    Quotas count cores: on demand by family and in all, and on spot only in all.
    """
    region, cap = pool.region or "", pool.max_gpus
    usages = api.each(api.compute.usage.list, region)
    cores = defaultdict(int, {usage["name"]["value"].lower(): usage["limit"] for usage in usages})
    sizes = sizes_in(api, region)

    def quotas_of(offer: Offer) -> list[str]:
        return [_SPOT] if offer.market == "spot" else [sizes[offer.type].family, _ALL_ON_DEMAND]

    with_gpus = [offer for offer in offers if offer.type in sizes and offer.shape.gpus]
    most = defaultdict[tuple[str, str], int](int)
    for offer in with_gpus:
        limit = min(cores[quota.lower()] for quota in quotas_of(offer))
        key = offer.market, quotas_of(offer)[0]
        most[key] = max(most[key], limit * 1000 // offer.shape.millicpus * offer.shape.gpus)
    allowed: dict[str, int] = {
        market: sum(gpus for key, gpus in most.items() if key[0] == market)
        for market in pool.markets
    }
    fix = "No GPU size is on offer here: check `types`, or choose another region."
    if cheapest := min(with_gpus, key=lambda one: (one.market == "spot", one.price), default=None):
        needed = math.ceil(cap / cheapest.shape.gpus) * cheapest.shape.millicpus // 1000
        short = [quota for quota in quotas_of(cheapest) if cores[quota.lower()] < needed]
        fix = "; ".join(_request(api, region, quota, needed) for quota in short)
    answer = gpu_quota(allowed, cap, fix)
    if isinstance(answer, Finding) and not any(allowed.values()):
        return Finding("quota", "failure", answer.detail, answer.fix)
    return answer


def _request(api: AzureApi, region: str, quota: str, cores: int) -> str:
    scope = f"/subscriptions/{api.subscription}/providers/Microsoft.Compute/locations/{region}"
    kind = "lowPriority" if quota == _SPOT else "dedicated"
    return (
        f"az quota update --resource-name {shlex.quote(quota)} --scope {scope} "
        f"--limit-object value={cores} --resource-type {kind}"
    )
