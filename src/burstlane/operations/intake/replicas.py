"""What is checked of a service or a worker, against the config, before it is accepted."""

from burstlane.model.config.config import Config, require_known
from burstlane.model.errors import InputError
from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet
from burstlane.model.units import format_duration
from burstlane.model.wire.replica_urls import is_within
from burstlane.model.workload.serving import Baseline
from burstlane.model.yaml.documents import KeyProblem
from burstlane.policy.eligibility.pools import Eligibility, eligibility_for
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.scaling.terms import MIN_COOLDOWN_S
from burstlane.queues.adapters import open_queue


def check_long_running(fleet: Fleet, job: Submission) -> tuple[str, ...]:
    """Returns warnings, or raises KeyProblem."""
    config, spec, warnings = fleet.config, job.spec, []
    route = eligibility_for(fleet, scheduling_class_of(job))
    if spec.queue:
        _check_endpoint(config, job, ("queue", "url"), spec.queue.url, "queues")
        try:
            open_queue(spec.queue.address()).close()
        except InputError as error:
            raise KeyProblem(("queue",), str(error)) from None
    if spec.baseline:
        _check_baseline(config, job, spec.baseline, route)
    elif spec.kind == "service" and spec.least_replicas:
        warnings += _baseline_warnings(job, route)
    real = any(config.pools[it.offer.pool].cloud != "sandbox" for it in route.fits)
    if spec.scaling and spec.scaling.cooldown < MIN_COOLDOWN_S and real:
        least = format_duration(MIN_COOLDOWN_S)
        problem = f"where real nodes are rented the least is {least}, or they would come and go."
        raise KeyProblem(("scaling", "cooldown"), problem)
    for index, event in enumerate(spec.schedule):
        if event.next_start(job.submitted_at) is None:
            warnings.append(f"Event {index + 1} of its `schedule` is over.")
    return tuple(warnings)


def _baseline_warnings(job: Submission, route: Eligibility) -> list[str]:
    least, room = job.spec.least_replicas, sum(home.at_once for home in route.homes)
    if not room and route.fits and all(it.reason != "no-capacity" for it in route.refusals):
        return ["No owned pool can run it, so its baseline is rented, day and night."]
    if 0 < room < least:
        return [f"Owned capacity holds {room} of its {least} baseline replicas. The rest wait."]
    return []


def _check_baseline(
    config: Config, job: Submission, baseline: Baseline, route: Eligibility
) -> None:
    owned = [name for name, pool in config.pools.items() if pool.owned]
    if baseline.pool is None and len(owned) > 1:
        raise KeyProblem(("baseline", "pool"), f"say in which of {', '.join(owned)} they run.")
    require_known(("baseline", "pool"), "owned pool", baseline.pool, owned)
    name = baseline.pool or config.first_owned_pool
    if broken := config.tiers_broken(route.tiers, name):
        problem = f"pool {name!r} lies outside tier {broken[0]}, so no request may go there."
        raise KeyProblem(("baseline", "pool"), problem)
    for url in baseline.urls:
        _check_endpoint(config, job, ("baseline", "urls"), url, "replica_urls")
    if baseline.deployment is None:
        return
    pool = config.pools[name]
    if pool.engine != "kubernetes":
        problem = f"pool {name!r} is not a Kubernetes cluster. List the replicas under `urls`."
        raise KeyProblem(("baseline", "deployment"), problem)
    own = pool.kubernetes.namespace_of(job.team)
    if baseline.deployment.rpartition("/")[0] not in ("", own) and not job.trusted:
        problem = f"only an admin of the installation may name a namespace other than {own}."
        raise KeyProblem(("baseline", "deployment"), problem)


def _check_endpoint(
    config: Config, job: Submission, path: tuple[str, str], url: str, key: str
) -> None:
    """The server and the gateway call it from where they stand, which a member may not."""
    allowed = getattr(config.teams[job.team], key) if job.team in config.teams else ()
    if not job.trusted and not is_within(url, allowed):
        problem = (
            f"{url} is not open to the team. Ask an admin to add it to `teams.{job.team}.{key}`."
        )
        raise KeyProblem(path, problem)
