"""Says which pools and rented nodes a job may use that was submitted straight to a cluster."""

from burstlane.model.config.config import Config
from burstlane.model.config.slurm import share_a_cluster
from burstlane.model.fleet import Shape
from burstlane.model.reasons import RefusalReason
from burstlane.policy.eligibility.scheduling_class import Resources, SchedulingClass


def native_job_refusal(
    config: Config, scheduling_class: SchedulingClass, name: str
) -> tuple[RefusalReason, str] | None:
    """Return why the pool is ruled out. Such a job can run only on nodes of its own cluster."""
    home, needs = scheduling_class.adopted_in, scheduling_class.rented_needs
    if home in (None, name):
        return None
    pool, runner = config.pools[name], config.engine_pool(name)
    if runner == name and not pool.owned:
        return "no-fit", (
            f"it is a native job of the cluster behind pool {home}, and this pool's "
            "nodes join no cluster; submit it with burstlane, or give the pool `joins`"
        )
    is_shared = needs is not None and share_a_cluster(config.pools.get(home), config.pools[runner])
    if pool.owned or not (runner == home or is_shared):
        return "no-fit", f"it is a job of the cluster behind pool {home}"
    if missing := [path for path in (needs.paths if needs else ()) if not pool.sees(path)]:
        return "no-fit", f"it needs {missing[0]}, which is not among the pool's `mounts`"
    if scheduling_class.stays_home:
        return "stays-home", scheduling_class.stays_home
    return None


def resources_on_offer(scheduling_class: SchedulingClass, shape: Shape) -> Resources | None:
    """Return what one member takes from a rented node of this shape, or None if it can't fit."""
    needs = scheduling_class.rented_needs
    if needs is None:
        return scheduling_class.resources_on(shape)
    if needs.gpus and not any(choice.accepts(shape) for choice in needs.gpus):
        return None
    counts = tuple(gpus._replace(model=None, memory_gb=None) for gpus in scheduling_class.gpus)
    resources = scheduling_class._replace(gpus=counts, memory=needs.memory).resources_on(shape)
    if resources and needs.whole_node:
        gpus = shape.gpus if resources.gpus else 0
        return resources._replace(gpus=gpus, millicpus=shape.millicpus, memory=shape.memory)
    return resources
