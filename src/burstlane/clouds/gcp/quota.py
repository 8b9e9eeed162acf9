"""This module works out how many GPUs a project's quotas allow a pool, and the exact request
for more.
"""

import re
from collections.abc import Sequence

from burstlane.clouds.checks import gpu_quota
from burstlane.clouds.cloud import Finding
from burstlane.clouds.gcp.api import GcpApi
from burstlane.model.fleet import Offer
from burstlane.model.providers.gcp import GcpPool

_GPU_METRIC = re.compile(r"(PREEMPTIBLE_)?NVIDIA_(\w+)(?<!_VWS)_GPUS")


def check_quota(api: GcpApi, pool: GcpPool, offers: Sequence[Offer]) -> str | Finding:
    """Compare the project's and the region's GPU quotas with the pool's cap."""
    cap = pool.max_gpus
    for quota in api.call("Projects", "get").quotas:
        if quota.metric == "GPUS_ALL_REGIONS" and 0 <= quota.limit < cap:
            detail = f"GPUS_ALL_REGIONS is {quota.limit:g}, fewer than `max_gpus: {cap}`."
            request = _request(api, "GPUS-ALL-REGIONS-per-project", cap)
            return Finding("quota", "warning" if quota.limit else "failure", detail, request)
    cheapest_first = sorted(offers, key=lambda offer: offer.price)
    models = [offer.shape.gpu_model for offer in cheapest_first if offer.shape.gpu_model]
    allowed: dict[str, int] = dict.fromkeys(pool.markets, 0)
    shown = set()
    for quota in api.call("Regions", "get", region=pool.region).quotas:
        found = _GPU_METRIC.fullmatch(quota.metric)
        # A project has a quota for old models too, which the pool can't rent.
        if found and found[2].partition("_")[0] in models:
            shown.add(found[2])
            if (market := "spot" if found[1] else "on-demand") in allowed:
                allowed[market] += int(quota.limit) if quota.limit >= 0 else cap
    model = next((model for model in models if model in shown), None)
    if model is None:
        detail = "The region does not show a quota for the pool's GPUs."
        return (
            Finding("quota", "warning", detail, "Look under IAM & Admin, Quotas.")
            if cap
            else detail
        )
    spot = "" if "on-demand" in pool.markets else "PREEMPTIBLE-"
    request = _request(api, f"{spot}NVIDIA-{model}-GPUS-per-project-region", cap)
    answer = gpu_quota(allowed, cap, f"{request} --dimensions=region={pool.region}")
    # H100 and newer have quotas that a region does not show, so zero here proves less.
    if isinstance(answer, Finding) and not any(allowed.values()) and shown >= set(models):
        return Finding("quota", "failure", answer.detail, answer.fix)
    return answer


def _request(api: GcpApi, quota: str, gpus: int) -> str:
    return (
        f"gcloud beta quotas preferences create --project={api.project} "
        f"--service=compute.googleapis.com --quota-id={quota} --preferred-value={gpus} "
        "--email=YOUR_ADDRESS"
    )
