"""This module checks a service or a worker against the config, before it is accepted."""

from burstlane.model.config.config import Config, require_known
from burstlane.model.config.kubernetes import KubernetesPool
from burstlane.model.errors import InputError
from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet
from burstlane.model.money import decimal_string, format_money
from burstlane.model.units import format_duration
from burstlane.model.wire.replica_urls import is_within, metrics_url
from burstlane.model.workload.serving import Baseline
from burstlane.model.yaml.documents import KeyProblem
from burstlane.policy.eligibility.pools import Eligibility, eligibility_for
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.scaling.terms import MIN_COOLDOWN_S
from burstlane.queues.adapters import open_queue


def check_long_running(fleet: Fleet, job: Submission) -> tuple[str, ...]:
    """Return the warnings about a service or a worker, or raise KeyProblem if it is refused."""
    config, spec, warnings = fleet.config, job.spec, []
    eligibility = eligibility_for(fleet, scheduling_class_of(job))
    if spec.queue:
        _check_endpoint(config, job, ("queue", "url"), spec.queue.url, "queues")
        try:
            open_queue(spec.queue.address()).close()
        except InputError as error:
            raise KeyProblem(("queue",), str(error)) from None
    if spec.baseline:
        _check_baseline(config, job, spec.baseline, eligibility)
    elif spec.kind == "service" and spec.least_replicas:
        warnings += _baseline_warnings(job, eligibility)
    if spec.warm:
        warnings.append(_price_of_warmth(config, job, eligibility))
    real = any(config.pools[fit.offer.pool].is_real_cloud for fit in eligibility.fits)
    if spec.scaling and spec.scaling.cooldown < MIN_COOLDOWN_S and real:
        least = format_duration(MIN_COOLDOWN_S)
        problem = f"where real nodes are rented the least is {least}, or they would come and go."
        raise KeyProblem(("scaling", "cooldown"), problem)
    for index, event in enumerate(spec.schedule):
        if event.next_start(job.submitted_at) is None:
            warnings.append(f"Event {index + 1} of its `schedule` is over.")
    return tuple(warnings)


def _price_of_warmth(config: Config, job: Submission, eligibility: Eligibility) -> str:
    """Say what the warm replicas cost, or raise KeyProblem if they could not be rented."""
    if not eligibility.fits:
        raise KeyProblem(("warm",), "no burst pool can run this service. Remove the key.")
    on_demand = [fit for fit in eligibility.fits if fit.offer.market != "spot"]
    fits = eligibility.fits if job.spec.market == "spot" else on_demand or eligibility.fits
    hourly = min(fit.offer.price for fit in fits) * job.spec.nodes * job.spec.warm
    hour, month = (format_money(decimal_string(hourly * n), config.currency) for n in (1, 720))
    return f"`warm` keeps rented nodes for about {hour} an hour, or {month} in 30 days."


def _baseline_warnings(job: Submission, eligibility: Eligibility) -> list[str]:
    """Warn if owned nodes can't hold the replicas that always run."""
    least, capacity = job.spec.least_replicas, sum(home.at_once for home in eligibility.homes)
    if (
        not capacity
        and eligibility.fits
        and all(refusal.reason != "no-capacity" for refusal in eligibility.refusals)
    ):
        return ["No owned pool can run it, so its baseline is rented, day and night."]
    if 0 < capacity < least:
        return [f"Owned capacity holds {capacity} of its {least} baseline replicas. The rest wait."]
    return []


def _check_baseline(
    config: Config, job: Submission, baseline: Baseline, eligibility: Eligibility
) -> None:
    """Raise KeyProblem unless the team may send requests to the replicas that it runs itself."""
    owned = [name for name, pool in config.pools.items() if pool.owned]
    if baseline.pool is None and len(owned) > 1:
        raise KeyProblem(("baseline", "pool"), f"say in which of {', '.join(owned)} they run.")
    require_known(("baseline", "pool"), "owned pool", baseline.pool, owned)
    name = baseline.pool or config.first_owned_pool
    if broken := config.tiers_broken(eligibility.tiers, name):
        problem = f"pool {name!r} lies outside tier {broken[0]}, so no request may go there."
        raise KeyProblem(("baseline", "pool"), problem)
    for url in baseline.urls:
        _check_endpoint(config, job, ("baseline", "urls"), url, "replica_urls")
        if port := baseline.metrics_port:
            metrics = metrics_url(url, job.spec.metrics, port)
            _check_endpoint(config, job, ("baseline", "metrics_port"), metrics, "replica_urls")
    if baseline.deployment is None:
        return
    pool = config.pools[name]
    if not isinstance(pool, KubernetesPool):
        problem = f"pool {name!r} is not a Kubernetes cluster. List the replicas under `urls`."
        raise KeyProblem(("baseline", "deployment"), problem)
    own = pool.kubernetes.namespace_of(job.team)
    if baseline.deployment.rpartition("/")[0] not in ("", own) and not job.trusted:
        problem = f"only an admin of the installation may name a namespace other than {own}."
        raise KeyProblem(("baseline", "deployment"), problem)


def _check_endpoint(
    config: Config, job: Submission, path: tuple[str, str], url: str, key: str
) -> None:
    """Raise KeyProblem unless the team may name this URL.

    The server and the gateway call it from their own network, which a team's member may not reach.
    """
    allowed = getattr(config.teams[job.team], key) if job.team in config.teams else ()
    if not job.trusted and not is_within(url, allowed):
        problem = (
            f"{url} is not open to the team. Ask an admin to add it to `teams.{job.team}.{key}`."
        )
        raise KeyProblem(path, problem)
