"""These are `doctor`'s checks of a managed cluster. They make nothing there."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from burstlane.clouds.checks import Check, prices_check, run_checks
from burstlane.clouds.cloud import Finding
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import KubernetesApi, path_of
from burstlane.managed.claims import ClaimRecord
from burstlane.managed.holdings import Holdings
from burstlane.managed.node_jobs import NodeJobs
from burstlane.model.config.config import Config
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Offer
from burstlane.model.providers.managed import ANY_ZONE, ManagedPool

_CHART = "Install the chart burstlane-pool in the cluster, with every team in its `teams`."
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
# The verbs that are needed on each resource: in the whole cluster, and in each team's namespace.
_EVERYWHERE = {"nodes": "list watch", "pods": "list watch", "jobs": "list watch", "events": "list"}
_IN_NAMESPACE = {
    "jobs": "create patch delete",
    "pods": "delete",
    "pods/portforward": "get create",
    "secrets": "create",
}


def findings(
    ours: marks.Marks,
    config: Config,
    holdings: Holdings,
    jobs: NodeJobs,
    offers: Callable[[], Sequence[Offer]],
) -> Iterator[Finding]:
    """Check the credentials and their rights, the cluster's region, and that it takes our Jobs."""
    pool, api = config.pool_as(ours.pool, ManagedPool), holdings.api
    teams = filter(config.enforces, config.team_names)
    namespaces = sorted({pool.kubernetes.namespace_of(team) for team in teams})
    checks: dict[str, tuple[Check, str]] = {
        "credentials": (
            partial(_credentials, api),
            "Check that `kubectl get nodes` works with the pool's `kubeconfig` and `context`.",
        ),
        "rights": (partial(_rights, api, namespaces), _CHART),
        "region": (
            partial(_region, pool, holdings),
            "Correct the pool's `region`, or its `kubeconfig` and `context`.",
        ),
        "admission": (partial(_admission, api, pool, jobs, namespaces), _CHART),
    }
    if not pool.offers:
        checks["prices"] = prices_check(pool, offers)
    return run_checks(checks)


def _credentials(api: KubernetesApi) -> str:
    next(api.pages(path_of("nodes"), {}))
    return "The cluster answers, and accepts the credentials."


def _rights(api: KubernetesApi, namespaces: Sequence[str]) -> str:
    lacking = []
    for namespace, needed in {"": _EVERYWHERE, **dict.fromkeys(namespaces, _IN_NAMESPACE)}.items():
        for name, verbs in needed.items():
            resource, _, subresource = name.partition("/")
            about = {"resource": resource, "subresource": subresource, "namespace": namespace}
            about["group"] = "batch" if resource == "jobs" else ""
            for verb in verbs.split():
                question = {"spec": {"resourceAttributes": about | {"verb": verb}}}
                if not (api.create(_ACCESS_REVIEWS, question) or {})["status"]["allowed"]:
                    lacking.append(f"{verb} {name} in {namespace or 'the whole cluster'}")
    if lacking:
        more = f", or do {len(lacking) - 5} more things" * (len(lacking) > 5)
        raise BurstlaneError(f"burstlane may not {', '.join(lacking[:5])}{more}.")
    return "burstlane has all the rights that it needs."


def _region(pool: ManagedPool, holdings: Holdings) -> str | Finding:
    label = pool.node_labels.region
    regions = {found.node.labels.get(label, "(none)") for found in holdings.nodes().values()}
    if pool.region in regions:
        return f"The cluster has nodes in {pool.region}."
    if not regions:
        return "The cluster has no nodes now. Each is checked as it comes."
    raise BurstlaneError(
        f"The label {label} of the cluster's nodes is {', '.join(sorted(regions)[:5])}, and never "
        f"{pool.region}. No node that differs from the pool's `region` is given work."
    )


def _admission(
    api: KubernetesApi, pool: ManagedPool, jobs: NodeJobs, namespaces: Sequence[str]
) -> str:
    """Have the cluster judge a claim in each team's namespace, without making it."""
    pins = pool.pins("doctor", "on-demand", ANY_ZONE)
    record = ClaimRecord("doctor", {}, "on-demand", 0, pins, [1, 1000, 0, 0], time.time() + 60, 0)
    for namespace in namespaces:
        api.create(f"{path_of('jobs', namespace)}?dryRun=All", jobs.claim(record, ("doctor",)))
    return "The cluster would accept burstlane's Jobs in every team's namespace."
