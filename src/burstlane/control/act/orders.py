"""These functions build what engines and clouds are handed.

Each works from the records alone, so a call that is retried is sent exactly as before.
"""

from collections.abc import Mapping

from burstlane.clouds.cloud import Launch
from burstlane.control.act import enrolment
from burstlane.control.act.member_orders import member_orders
from burstlane.control.context import ServerContext
from burstlane.control.runs import Placement
from burstlane.control.stores.server_store import SharedFolder, store_url
from burstlane.engines.engine import Mount, Order
from burstlane.engines.local import node_folder
from burstlane.model import keys
from burstlane.model.config.config import Config
from burstlane.model.config.kubernetes import KubernetesPool
from burstlane.model.config.slurm import SlurmPool
from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet, Shape
from burstlane.model.wire.nodes import (
    BootSpec,
)
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.state.records import Node


def launch_for(context: ServerContext, config: Config, gang: list[Node]) -> Launch:
    """Return the request that rents a gang. Raises InputError if it could not reach home.

    The join scripts are left for the caller to get from the engine, which may block.
    """
    pool = gang[0].offer.pool
    home, here = config.engine_pool(pool), config.runs_on_server(pool)
    boots = tuple(
        BootSpec(
            node=node.id,
            contact=context.contact(f"node/{node.id}"),
            lease_end=node.lease_end,
            drain_s=node.drain_s,
            attempts_dir=str(node_folder(context.home.path, home, node.id)) if here else None,
            join="",
        )
        for node in gang
    )
    if enrolment.is_real(config, pool):
        for node, boot in zip(gang, boots, strict=True):
            boot["script"] = enrolment.grant(context.database, config, node, boot["contact"])
    tags = gang[0].tags | {"installation": context.database.installation}
    checkpoints = f"{store_url(config, context.home)}/{tags['checkpoint']}"
    return Launch(gang[0].offer, boots, tags | {"checkpoint": checkpoints})


def order_for(
    context: ServerContext,
    fleet: Fleet,
    job: Submission,
    placement: Placement,
    secrets: Mapping[str, str],
) -> Order:
    """Return the order that starts a run. Raises until restricted work's nodes are sealed."""
    config, spec = fleet.config, job.spec
    if enrolment.is_real(config, placement.pool) and enrolment.is_restricted(config, job):
        enrolment.require_sealed(context.database, placement.run.nodes)
    needs, among = _needs(fleet, job, placement)
    members = [] if job.adopted else member_orders(context, config, job, placement)
    datasets = members[0]["datasets"] if members else []
    mounts = {data["source"]: False for data in datasets if not data.get("stored")}
    store = None if config.signs_for(placement.pool) else context.store(config).url
    for path in (*spec.paths, config.pools[placement.pool].cache, store):
        mounts |= {path: True} if path else {}
    return Order(
        placement.run,
        job.name,
        needs,
        members,
        secrets,
        among,
        job.user,
        spec.image,
        tuple(Mount(*mount) for mount in mounts.items() if mount[0].startswith("/")),
        spec.grace,
        spec.timeout,
        restricted=enrolment.is_restricted(config, job),
        is_probe=job.probe is not None,
    )


def open_folders(
    context: ServerContext, config: Config, job: Submission, placement: Placement
) -> None:
    """In a store that is a shared folder, make those to which the attempt writes."""
    folders = [keys.logs_key(job.id), keys.checkpoints_key(placement.task), f"results/{job.id}"]
    folders += [keys.outputs_key(placement.attempt), keys.run_key(placement.run.key)]
    hand_over(context, config, job, folders, config.home_of(placement.pool))


def hand_over(
    context: ServerContext,
    config: Config,
    job: Submission,
    folders: list[str],
    home_pool: str | None = None,
) -> None:
    """In a store that is a shared folder, make these folders for the job's own Unix user."""
    store = context.store(config)
    if not isinstance(store, SharedFolder) or job.adopted:
        return
    # Any of the clusters may run a later attempt, or a later stage.
    pools = config.pools.values()
    in_order = (config.pools[home_pool], *pools) if home_pool else pools
    users = (pool.slurm.runs_as(job.user) for pool in in_order if isinstance(pool, SlurmPool))
    owner = next(filter(None, users), None)
    pods = [pool.kubernetes.user for pool in pools if isinstance(pool, KubernetesPool)]
    store.hand_over(folders, owner, pods)


def _needs(fleet: Fleet, job: Submission, placement: Placement) -> tuple[Shape, tuple[str, ...]]:
    """Return the resources that each member needs and, for a ticket, the nodes that suit it."""
    slot, scheduling_class = placement.slots[0], scheduling_class_of(job)
    gpus, owned = len(slot.devices), fleet.owned.get(placement.pool, ())
    suitable = [
        node
        for node in (() if placement.run.nodes else owned)
        if (resources := scheduling_class.resources_on(node.shape))
        and resources.gpus == gpus
        and node.shape.millicpus >= slot.millicpus
        and node.shape.memory >= slot.memory
    ]
    if gpus and len(placement.slots) > 1:  # A gang keeps to one GPU model.
        like = next((node.shape.gpu_model for node in owned if node.id == placement.like), None)
        suitable = [node for node in suitable if node.shape.gpu_model == like] or suitable
    models = {node.shape.gpu_model for node in suitable}
    model = models.pop() if gpus and len(models) == 1 else None
    needs = Shape(gpus, model, job.spec.gpu_memory, slot.millicpus, slot.memory, slot.disk)
    return needs, tuple(node.id for node in suitable)
