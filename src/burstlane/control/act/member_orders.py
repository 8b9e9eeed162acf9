"""This module builds what each member's supervisor is told: what to run, and where files are."""

import time
from functools import partial
from pathlib import Path, PurePosixPath

from burstlane.control.act import enrolment
from burstlane.control.act.gang_variables import gang_variables
from burstlane.control.act.inputs import add_remote_data, input_from
from burstlane.control.context import ServerContext
from burstlane.control.runs import Placement
from burstlane.control.stores.server_store import store_url
from burstlane.control.stores.store_access import store_variables
from burstlane.direct import layout
from burstlane.engines.local import node_cache
from burstlane.model import keys
from burstlane.model.config.config import Config
from burstlane.model.config.pools import Pool
from burstlane.model.events import Submission
from burstlane.model.plan import Slot
from burstlane.model.units import HOUR
from burstlane.model.wire.nodes import (
    Contact,
    DatasetSpec,
    InputSpec,
    MeasuringSpec,
    MemberSpec,
    ServingSpec,
    SidecarSpec,
)
from burstlane.model.workload.spec import WorkloadSpec, variable_suffix
from burstlane.policy.eligibility.data_paths import is_copied_by_server, is_read_in_place
from burstlane.supervisor.network.link_pod import HOME_BY_LINK_POD

# A scaler needs fresher readings than the books do.
_FOR_SCALING_S, _FOR_BOOKS_S = 5, 30
# This many checkpoint intervals may pass with nothing saved before a warning.
_INTERVALS_OF_SILENCE = 3


def member_orders(
    context: ServerContext, config: Config, job: Submission, placement: Placement
) -> list[MemberSpec]:
    """Return the orders of each member of an attempt, by rank."""
    spec = job.spec
    datasets, inputs = _datasets(context, config, placement), _inputs(context, config, job)
    store = store_url(config, context.home)
    contact_of = partial(_contact_from, config.pools[placement.pool], context)
    store_env = store_variables(context.database, config, job, placement, store, contact_of)
    members = [
        MemberSpec(
            attempt=placement.attempt,
            number=placement.number,
            rank=rank,
            node=slot.node,
            contact=contact_of(f"attempt/{placement.attempt}"),
            store=store,
            store_env=store_env,
            run_key=placement.run.key,
            cache=_cache(context, config, placement.pool, slot.node),
            image=spec.image,
            environment=job.environment,
            setup=spec.setup,
            code=job.code and keys.code_key(job.code),
            run=spec.run,
            env=_variables(context, config, job, placement, rank),
            secrets=config.secrets_with(spec.secrets, placement.pool),
            sidecars=[
                SidecarSpec(name=sidecar.name or f"#{index + 1}", run=sidecar.run, env=sidecar.env)
                for index, sidecar in enumerate(spec.sidecars)
            ],
            datasets=datasets,
            inputs=inputs,
            checkpoints=keys.checkpoints_key(placement.task),
            checkpoint_dir=spec.checkpoint_dir,
            # In a gang it is often the first member alone that saves.
            checkpoint_due_s=None if rank else _checkpoint_due_s(spec),
            logs=f"{keys.logs_key(job.id)}/{keys.log_stream(placement.attempt, rank)}",
            outputs=keys.outputs_key(placement.attempt),
            grace_s=spec.grace,
            timeout_s=spec.timeout,
        )
        for rank, slot in enumerate(placement.slots)
    ]
    runner = config.pools[config.engine_pool(placement.pool)]
    for member, slot in zip(members, placement.slots, strict=True):
        _add_duties(member, spec, slot)
        if "serving" in member and config.pools[placement.pool].direct:
            member["serving"]["firewalled"] = True
        _add_start_options(member, job, runner)
        add_remote_data(member, config, job, placement)
        _add_file_locations(member, job, config, placement.pool, context.database.installation)
    return members


def _checkpoint_due_s(spec: WorkloadSpec) -> float | None:
    """Return how long a job may save nothing before its user is warned, if there is a limit."""
    if isinstance(spec.checkpoint, float):
        return _INTERVALS_OF_SILENCE * spec.checkpoint
    return 2 * HOUR if spec.checkpoint == "auto" else None


def _add_duties(member: MemberSpec, spec: WorkloadSpec, slot: Slot) -> None:
    """Add what the supervisor measures, and what a service serves or a worker reads."""
    member["measuring"] = MeasuringSpec(
        every_s=_FOR_BOOKS_S if spec.kind == "job" else _FOR_SCALING_S,
        gpus=len(slot.devices),
        millicpus=slot.millicpus,
        memory=slot.memory,
    )
    if spec.kind == "service":
        member["serving"] = ServingSpec(
            health=spec.health,
            metrics=spec.metrics,
            start_timeout_s=spec.start_timeout,
            drain_s=spec.drain,
        )
    if spec.queue:
        member["env"]["BURSTLANE_QUEUE"] = spec.queue.address().as_json()


def _add_file_locations(
    member: MemberSpec, job: Submission, config: Config, pool: str, installation: str
) -> None:
    """Add where the task's files lie, which are kept, and which paths are not its own."""
    spec = job.spec
    # A retry has the paths of the job that it runs again.
    task = f"{job.continues.first_job or job.id}.{keys.task_index(member['attempt'])}"
    member["workspace"] = keys.workspace_name(installation, task)
    member["resumes"] = spec.checkpoint != "none"
    member["kept"] = None if spec.kept is None else list(spec.kept)
    # Every dataset counts, declared or not: a link must not make one's rows into outputs.
    pools = {pool, config.home_of(pool)}
    mounts = [path for name in pools for path in config.pools[name].mounts or ()]
    copies = [
        path
        for dataset in config.datasets.values()
        for name, path in dataset.copies.items()
        if name in pools and path.startswith("/")
    ]
    member["mounts"] = sorted({*spec.paths, *mounts, *copies})
    for dataset in member["datasets"]:
        first_copy = next(iter(config.datasets[dataset["name"]].copies.values()))
        dataset["last_name"] = PurePosixPath(first_copy).name


def _add_start_options(member: MemberSpec, job: Submission, runner: Pool) -> None:
    """Add how the workload's scripts are started."""
    member["strict"] = job.strict_shell
    member["requirements"] = list(job.spec.requirements)
    if job.spec.python:
        member["python"] = job.spec.python
    member["paths"] = list(job.spec.paths)
    # A pod with no `image` runs in its pool's.
    member["in_an_image"] = job.spec.image is not None or runner.runs_in_pods
    if job.environment and job.origin and job.origin.folder:
        member["sent_from"] = job.origin.folder


def _cache(context: ServerContext, config: Config, pool: str, node: str) -> str | None:
    """Return the node's folder for what it builds once. A cluster's engine may choose it."""
    settings = config.pools[pool]
    if settings.cache or config.runs_on_cluster(pool):
        return settings.cache
    if settings.direct:
        return str(layout.CACHE)
    return str(node_cache(context.home.path, config.engine_pool(pool), node))


def _variables(
    context: ServerContext, config: Config, job: Submission, placement: Placement, rank: int
) -> dict[str, str]:
    """Return a member's variables. The workload's `env` may replace all but burstlane's own."""
    spec, slot, pool = job.spec, placement.slots[rank], config.pools[placement.pool]
    index = keys.task_index(placement.task)
    spot_pool = config.burst_pool(placement.pool) if placement.market == "spot" else None
    store = store_url(config, context.home)
    shards = spec.shards if spec.shards > 1 else spec.task_count
    ours = {
        "NAME": job.name,
        "ID": job.id,
        "TEAM": job.team,
        "POOL": placement.pool,
        "NODE": slot.node,
        "NODES": spec.nodes,
        "MARKET": placement.market,
        "ATTEMPT": placement.number,
        "TASK": index,
        "SHARD": index % shards,
        "SHARDS": shards,
        "CHECKPOINT_URL": f"{store}/{keys.checkpoints_key(placement.task)}",
        "CHECKPOINT_INTERVAL": spec.checkpoint,
        "INTERRUPTION_RATE": spot_pool.interruption_rate if spot_pool else 0,
        "NOTICE_S": min(spec.grace, spot_pool.notice) if spot_pool else spec.grace,
    }
    ours |= {"GIT_COMMIT": job.git.commit} if job.git else {}
    ours |= {
        f"VIEW_{variable_suffix(staging.asked)}": staging.given
        for staging in placement.stagings
        if staging.given != staging.asked
    }
    bridged = bool(config.bridge.endpoint) and enrolment.is_joined(config, placement.pool)
    variables = {
        "PYTHONUNBUFFERED": 1,
        **gang_variables(
            nodes=spec.nodes,
            rank=rank,
            gpus=len(slot.devices),
            bridged=bridged,
            provider=None if pool.owned else pool.provider,
        ),
        **spec.env,
        **spec.trial(index),
        **{f"BURSTLANE_{name}": value for name, value in ours.items()},
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, slot.devices)),
    }
    if slot.devices and config.runs_on_cluster(placement.pool):
        del variables["CUDA_VISIBLE_DEVICES"]  # The engine picks them.
    return {name: str(value) for name, value in variables.items()}


def _datasets(context: ServerContext, config: Config, placement: Placement) -> list[DatasetSpec]:
    """Return where each of the attempt's datasets is read from, and where it is cached."""
    found = []
    for staging in placement.stagings:
        copies = config.datasets[staging.given].copies if staging.given in config.datasets else {}
        if path := copies.get(staging.source or placement.pool):
            cache = staging.source and str(
                Path(context.home.path, "datasets", placement.pool, staging.given)
            )
            if cache and not config.runs_on_server(placement.pool):
                cache = f"datasets/{staging.given}"
            cache = None if is_read_in_place(config, staging.given) else cache
            variable = f"BURSTLANE_DATASET_{variable_suffix(staging.asked)}"
            found.append(
                DatasetSpec(variable=variable, name=staging.given, source=path, cache=cache)
            )
            if cache and is_copied_by_server(config, placement.pool):
                found[-1]["stored"] = True
            elif config.pools[config.engine_pool(placement.pool)].runs_in_pods:
                found[-1]["empty_if_missing"] = True
    return found


def _inputs(context: ServerContext, config: Config, job: Submission) -> list[InputSpec]:
    """Return where to find the outputs of each stage that the job comes after."""
    if not job.after:
        return []
    with context.database.reading() as connection:
        now = time.time()
        return [input_from(connection, name, config.retention, now) for name in job.after]


def _contact_from(pool: Pool, context: ServerContext, scope: str) -> Contact:
    """Return a token for `scope`, with the address that home has on the pool's nodes."""
    contact = context.contact(scope)
    if pool.has_autoscaler:
        return layout.through_the_link(contact) | {"url": HOME_BY_LINK_POD}
    return layout.through_the_link(contact) if pool.direct else contact
