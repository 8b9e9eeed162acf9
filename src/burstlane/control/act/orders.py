"""What is handed to engines and clouds, made from the records alone so that a retry is the same."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from burstlane.clouds.cloud import Launch
from burstlane.control.act import enrolment
from burstlane.control.act.contacts import contact_for
from burstlane.control.act.gang_variables import gang_variables
from burstlane.control.act.inputs import input_from
from burstlane.control.act.member_orders import with_duties, with_files, with_start
from burstlane.control.runs import Placement
from burstlane.control.stores.server_store import SharedFolder, store_of, store_url
from burstlane.control.stores.store_access import store_variables
from burstlane.db.database import Database
from burstlane.direct import layout
from burstlane.engines.engine import Mount, Order
from burstlane.engines.local import node_cache, node_folder
from burstlane.model import keys
from burstlane.model.config.config import Config
from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet, Shape
from burstlane.model.home import AppFolder
from burstlane.model.units import HOUR
from burstlane.model.wire.nodes import (
    BootSpec,
    Contact,
    DatasetSpec,
    InputSpec,
    MemberSpec,
    SidecarSpec,
)
from burstlane.model.workload.spec import variable_suffix
from burstlane.policy.eligibility.data_paths import is_copied_by_server, is_read_in_place
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.state.records import Node
from burstlane.storage.store import Store

# Intervals that may pass with nothing saved before a warning.
_INTERVALS_OF_SILENCE = 3


@dataclass(frozen=True)
class Orders:
    database: Database
    home: AppFolder
    url: str
    _stores: dict[tuple[str, bool], Store] = field(default_factory=dict, compare=False)

    def store(self, config: Config) -> Store:
        key = (store_url(config, self.home), any(pool.shared for pool in config.pools.values()))
        if key not in self._stores:
            self._stores[key] = store_of(config, self.home)
        return self._stores[key]

    def launch(self, config: Config, gang: list[Node]) -> Launch:
        """The join scripts are left to the engine, which may block. May raise InputError."""
        pool = gang[0].offer.pool
        home, here = config.engine_pool(pool), config.runs_on_server(pool)
        boots = tuple(
            BootSpec(
                node=node.id,
                contact=self._contact(f"node/{node.id}"),
                lease_end=node.lease_end,
                drain_s=node.drain_s,
                attempts_dir=str(node_folder(self.home.path, home, node.id)) if here else None,
                join="",
            )
            for node in gang
        )
        if enrolment.is_real(config, pool):
            for node, boot in zip(gang, boots, strict=True):
                boot["script"] = enrolment.grant(self.database, config, node, boot["contact"])
        tags = gang[0].tags | {"installation": self.database.installation}
        checkpoints = f"{store_url(config, self.home)}/{tags['checkpoint']}"
        return Launch(gang[0].offer, boots, tags | {"checkpoint": checkpoints})

    def order(
        self, fleet: Fleet, job: Submission, it: Placement, secrets: Mapping[str, str]
    ) -> Order:
        config, spec = fleet.config, job.spec
        if enrolment.is_real(config, it.pool) and enrolment.is_restricted(config, job):
            enrolment.require_sealed(self.database, it.run.nodes)
        needs, among = _needs(fleet, job, it)
        members = [] if job.adopted else self._members(config, job, it)
        members = [with_duties(one, spec, it.slots[one["rank"]]) for one in members]
        engine = config.pools[config.engine_pool(it.pool)].engine
        members = [with_start(one, job, engine) for one in members]
        installation = self.database.installation
        members = [with_files(one, job, config, it.pool, installation) for one in members]
        datasets = members[0]["datasets"] if members else []
        mounts = {data["source"]: False for data in datasets if not data.get("stored")}
        store = None if config.signs_for(it.pool) else self.store(config).url
        for path in (*spec.paths, config.pools[it.pool].cache, store):
            mounts |= {path: True} if path else {}
        return Order(
            it.run,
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
        )

    def open_folders(self, config: Config, job: Submission, it: Placement) -> None:
        """In a store that is a shared folder, make those to which the attempt writes."""
        folders = [keys.logs_key(job.id), keys.checkpoints_key(it.task), f"results/{job.id}"]
        folders += [keys.outputs_key(it.attempt), keys.run_key(it.run.key)]
        self.hand_over(config, job, folders, config.home_of(it.pool))

    def hand_over(
        self, config: Config, job: Submission, folders: list[str], home_pool: str | None = None
    ) -> None:
        """In a store that is a shared folder, make these folders for the job's own Unix user."""
        store = self.store(config)
        if not isinstance(store, SharedFolder) or job.adopted:
            return
        # Any of the clusters may run a later attempt, or a later stage.
        pools = config.pools.values()
        in_order = (config.pools[home_pool], *pools) if home_pool else pools
        users = (pool.slurm.runs_as(job.user) for pool in in_order if pool.engine == "slurm")
        owner = next(filter(None, users), None)
        pods = [pool.kubernetes.user for pool in pools if pool.engine == "kubernetes"]
        store.hand_over(folders, owner, pods)

    def _members(self, config: Config, job: Submission, attempt: Placement) -> list[MemberSpec]:
        direct = config.pools[attempt.pool].direct
        spec, datasets, inputs = (
            job.spec,
            self._datasets(config, attempt),
            self._inputs(config, job),
        )
        store = store_url(config, self.home)
        contact_of = _through_its_link(self._contact) if direct else self._contact
        store_env = store_variables(self.database, config, job, attempt, store, contact_of)
        due_s = {"none": None, "auto": 2 * HOUR}.get(str(spec.checkpoint))
        if isinstance(spec.checkpoint, float):
            due_s = _INTERVALS_OF_SILENCE * spec.checkpoint
        return [
            MemberSpec(
                attempt=attempt.attempt,
                number=attempt.number,
                rank=rank,
                node=slot.node,
                contact=contact_of(f"attempt/{attempt.attempt}"),
                store=store,
                store_env=store_env,
                run_key=attempt.run.key,
                cache=self._cache(config, attempt.pool, slot.node),
                image=spec.image,
                environment=job.environment,
                setup=spec.setup,
                code=job.code and keys.code_key(job.code),
                run=spec.run,
                env=self._variables(config, job, attempt, rank),
                secrets=config.secrets_with(spec.secrets, attempt.pool),
                sidecars=[
                    SidecarSpec(name=it.name or f"#{index + 1}", run=it.run, env=it.env)
                    for index, it in enumerate(spec.sidecars)
                ],
                datasets=datasets,
                inputs=inputs,
                checkpoints=keys.checkpoints_key(attempt.task),
                checkpoint_dir=spec.checkpoint_dir,
                # In a gang it is often the first member alone that saves.
                checkpoint_due_s=None if rank else due_s,
                logs=f"{keys.logs_key(job.id)}/{keys.log_stream(attempt.attempt, rank)}",
                outputs=keys.outputs_key(attempt.attempt),
                grace_s=spec.grace,
                timeout_s=spec.timeout,
            )
            for rank, slot in enumerate(attempt.slots)
        ]

    def _cache(self, config: Config, pool: str, node: str) -> str | None:
        """Return the node's folder for what it builds once. A cluster's engine may choose it."""
        settings = config.pools[pool]
        if settings.cache or config.runs_on_cluster(pool):
            return settings.cache
        if settings.direct:
            return str(layout.CACHE)
        return str(node_cache(self.home.path, config.engine_pool(pool), node))

    def _contact(self, scope: str) -> Contact:
        return contact_for(self.database, self.home, self.url, scope)

    def _variables(
        self, config: Config, job: Submission, attempt: Placement, rank: int
    ) -> dict[str, str]:
        spec, slot, pool = job.spec, attempt.slots[rank], config.pools[attempt.pool]
        index, on_spot = keys.task_index(attempt.task), attempt.market == "spot"
        store = store_url(config, self.home)
        shards = spec.shards if spec.shards > 1 else spec.task_count
        ours = {
            "NAME": job.name,
            "ID": job.id,
            "TEAM": job.team,
            "POOL": attempt.pool,
            "NODE": slot.node,
            "NODES": spec.nodes,
            "MARKET": attempt.market,
            "ATTEMPT": attempt.number,
            "TASK": index,
            "SHARD": index % shards,
            "SHARDS": shards,
            "CHECKPOINT_URL": f"{store}/{keys.checkpoints_key(attempt.task)}",
            "CHECKPOINT_INTERVAL": spec.checkpoint,
            "INTERRUPTION_RATE": pool.interruption_rate if on_spot else 0,
            "NOTICE_S": min(spec.grace, pool.notice) if on_spot else spec.grace,
        }
        ours |= {
            f"VIEW_{variable_suffix(it.asked)}": it.given
            for it in attempt.stagings
            if it.given != it.asked
        }
        bridged = bool(config.bridge.endpoint) and enrolment.is_joined(config, attempt.pool)
        variables = {
            "PYTHONUNBUFFERED": 1,
            **gang_variables(
                nodes=spec.nodes,
                rank=rank,
                gpus=len(slot.devices),
                bridged=bridged,
                cloud=pool.cloud,
            ),
            **spec.env,
            **spec.trial(index),
            **{f"BURSTLANE_{name}": value for name, value in ours.items()},
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, slot.devices)),
        }
        if slot.devices and config.runs_on_cluster(attempt.pool):
            del variables["CUDA_VISIBLE_DEVICES"]  # The engine picks them.
        return {name: str(value) for name, value in variables.items()}

    def _datasets(self, config: Config, attempt: Placement) -> list[DatasetSpec]:
        found = []
        for it in attempt.stagings:
            copies = config.datasets[it.given].copies if it.given in config.datasets else {}
            if path := copies.get(it.source or attempt.pool):
                cache = it.source and str(Path(self.home.path, "datasets", attempt.pool, it.given))
                if cache and not config.runs_on_server(attempt.pool):
                    cache = f"datasets/{it.given}"
                cache = None if is_read_in_place(config, it.given) else cache
                variable = f"BURSTLANE_DATASET_{variable_suffix(it.asked)}"
                found.append(
                    DatasetSpec(variable=variable, name=it.given, source=path, cache=cache)
                )
                if cache and is_copied_by_server(config, attempt.pool):
                    found[-1]["stored"] = True
                elif config.pools[config.engine_pool(attempt.pool)].engine == "kubernetes":
                    found[-1]["empty_if_missing"] = True
        return found

    def _inputs(self, config: Config, job: Submission) -> list[InputSpec]:
        if not job.after:
            return []
        with self.database.reading() as connection:
            now = time.time()
            return [input_from(connection, name, config.retention, now) for name in job.after]


def _through_its_link(contact_of: Callable[[str], Contact]) -> Callable[[str], Contact]:
    """Return the same tokens, with the address that home has on a direct node."""
    return lambda scope: layout.through_the_link(contact_of(scope))


def _needs(fleet: Fleet, job: Submission, it: Placement) -> tuple[Shape, tuple[str, ...]]:
    """What each member takes and, for a ticket, the nodes that it may be given."""
    slot, demand = it.slots[0], scheduling_class_of(job)
    gpus, owned = len(slot.devices), fleet.owned.get(it.pool, ())
    suitable = [
        node
        for node in (() if it.run.nodes else owned)
        if (take := demand.resources_on(node.shape))
        and take.gpus == gpus
        and node.shape.millicpus >= slot.millicpus
        and node.shape.memory >= slot.memory
    ]
    if gpus and len(it.slots) > 1:  # A gang keeps to one GPU model.
        like = next((node.shape.gpu_model for node in owned if node.id == it.like), None)
        suitable = [node for node in suitable if node.shape.gpu_model == like] or suitable
    models = {node.shape.gpu_model for node in suitable}
    model = models.pop() if gpus and len(models) == 1 else None
    needs = Shape(gpus, model, job.spec.gpu_memory, slot.millicpus, slot.memory, slot.disk)
    return needs, tuple(node.id for node in suitable)
