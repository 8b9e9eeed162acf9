"""Describes what placement needs to know of a task. Tasks of one class share one analysis."""

import re
from typing import NamedTuple

from burstlane.model.config.oidc import is_loopback
from burstlane.model.events import Submission
from burstlane.model.fleet import Shape
from burstlane.model.gpus import NO_GPUS, Gpus
from burstlane.model.native import RentedNeeds
from burstlane.model.plan import Slot
from burstlane.model.workload.queue_address import QueueAddress
from burstlane.model.workload.remote import RemotePlace, ResolvedInput
from burstlane.model.workload.spec import Kind
from burstlane.policy.eligibility.traits import TRAITS, Traits

# A command gets this much if it names no `cpus` and has no GPUs' share to go by.
_DEFAULT_MILLICPUS = 1000


class Resources(NamedTuple):
    """What one member of a task's gang takes from a node of some shape."""

    gpus: int
    millicpus: int
    memory: int
    disk: int

    def on_empty_node(self, node: str) -> Slot:
        """Return the slot that these resources would get on a node that runs nothing else."""
        return Slot(node, tuple(range(self.gpus)), self.millicpus, self.memory, self.disk)


class SchedulingClass(NamedTuple):
    """Everything about a task that bears on where it may run.

    Tasks of one class share their eligibility and a sub-queue, so a field belongs here only if
    placement reads it. Most fields are the workload's keys of the same name.
    """

    team: str
    kind: Kind
    type: str
    stage: str
    latency: str
    tier: str | None
    datasets: tuple[str, ...] | None
    inherited_tiers: tuple[str, ...]
    accept_views: bool
    output_size: int
    image: bool
    gpus: tuple[Gpus, ...]
    """The alternatives that it accepts, best first."""
    gpu_memory: int
    cpus: float | None
    memory: int | None
    disk: int
    sidecar_cpus: float
    sidecar_memory: int
    nodes: int
    checkpoint: str | float
    market: str
    one_of_many: bool
    """Whether it is a shard, a trial or a worker, so that losing it loses little of the whole."""
    paths: tuple[str, ...] = ()
    adopted_in: str | None = None
    """The pool whose cluster holds the job, if it was submitted there and adopted."""
    inherited_datasets: tuple[str, ...] = ()
    trusted: bool = True
    """Whether its submitter may run code as the server's own user."""
    datasets_seen: tuple[str, ...] = ()
    """The datasets that earlier attempts of the task were given. Their tiers still bind it."""
    off_spot: bool = False
    """Whether reclaims have stopped the task so often without progress that it avoids spot."""
    io: tuple[tuple[str, float], ...] = ()
    """The bytes a second that it puts on each link."""
    baseline: bool = False
    """Whether it is a replica that may use only owned capacity."""
    rented_only: bool = False
    """Whether it is a replica that is kept warm in a burst pool, or takes the datasets there."""
    probe: str | None = None
    """The one pool that it may use, if it is a probe of `burstlane doctor`."""
    queue_on_server: bool = False
    """Whether it is a worker whose queue listens on the server's loopback."""
    inputs: tuple[ResolvedInput, ...] = ()
    destination: RemotePlace | None = None
    """The bucket to which its outputs are also sent."""
    rented_needs: RentedNeeds | None = None
    """What a native job needs of a rented node, if its engine says."""
    unheld: bool = False
    """Whether it is a native job that only its cluster starts at home."""
    stays_home: str | None = None
    """Why nothing may be rented for a native job just now."""

    @property
    def traits(self) -> Traits:
        return TRAITS[self.kind]

    @property
    def checkpoints(self) -> bool:
        return self.checkpoint != "none"

    @property
    def resumable(self) -> bool:
        """Return whether it has work to finish, and can take that up again after being stopped."""
        return self.checkpoint != "none" and TRAITS[self.kind].runs_to_completion

    @property
    def must_finish(self) -> bool:
        """Return whether it has work to finish, and would lose all of it by being stopped."""
        return self.checkpoint == "none" and TRAITS[self.kind].runs_to_completion

    @property
    def least_gpus(self) -> int:
        """Return the fewest GPUs on each node that it accepts."""
        return min(choice.number for choice in self.gpus)

    def resources_on(self, shape: Shape) -> Resources | None:
        """Return what one member takes from a node of this shape, or None if it can't fit.

        The first GPU alternative that fits an empty node is used. CPUs and memory that the
        workload does not state are in proportion to its share of the node's GPUs.
        """
        for choice in self.gpus:
            if choice.number and not self._gpus_suit(choice, shape):
                continue
            share = choice.number / shape.gpus if choice.number else 0
            for_sidecars = round(self.sidecar_cpus * 1000)
            if self.cpus is not None:
                millicpus = round(self.cpus * 1000) + for_sidecars
            elif for_sidecars or not choice.number:
                millicpus = max(int(shape.millicpus * share), _DEFAULT_MILLICPUS + for_sidecars)
            else:
                millicpus = int(shape.millicpus * share)
            if self.memory is not None:
                memory = self.memory + self.sidecar_memory
            else:
                memory = max(int(shape.memory * share), self.sidecar_memory)
            if millicpus <= shape.millicpus and memory <= shape.memory and self.disk <= shape.disk:
                return Resources(choice.number, millicpus, memory, self.disk)
        return None

    def _gpus_suit(self, choice: Gpus, shape: Shape) -> bool:
        return (
            choice.number <= shape.gpus
            and choice.model in (None, shape.gpu_model)
            and shape.gpu_memory >= max(self.gpu_memory, (choice.memory_gb or 0) * 10**9)
        )


def scheduling_class_of(job: Submission) -> SchedulingClass:
    """Return the class of the workload's tasks, before any task's own past or role is counted."""
    spec = job.spec
    traits = TRAITS[spec.kind]
    return SchedulingClass(
        team=job.team,
        kind=spec.kind,
        type=spec.type,
        stage=spec.stage,
        latency=spec.latency,
        tier=spec.tier,
        datasets=spec.datasets,
        inherited_tiers=job.inherited_tiers,
        accept_views=spec.accept_views,
        output_size=spec.output_size,
        image=spec.image is not None,
        gpus=spec.gpus or (NO_GPUS,),
        gpu_memory=spec.gpu_memory,
        cpus=spec.cpus,
        memory=spec.memory,
        disk=spec.disk,
        sidecar_cpus=sum(sidecar.cpus for sidecar in spec.sidecars) if spec.sidecars else 0,
        sidecar_memory=sum(sidecar.memory for sidecar in spec.sidecars) if spec.sidecars else 0,
        nodes=spec.nodes,
        checkpoint=spec.checkpoint,
        market="on-demand" if traits.serves and spec.market == "auto" else spec.market,
        one_of_many=spec.shards > 1 or spec.has_trials or traits.consumes_queue,
        paths=spec.paths,
        adopted_in=job.adopted[0] if job.adopted else None,
        inherited_datasets=job.inherited_datasets,
        trusted=job.trusted,
        io=tuple(spec.io.items()) if spec.io else (),
        probe=job.probe,
        inputs=job.inputs,
        destination=job.destination,
        rented_needs=job.native.terms.needs if job.native else None,
        unheld=job.native is not None and not job.native.terms.held,
        queue_on_server=spec.queue is not None and _is_on_server(spec.queue.address()),
    )


def _is_on_server(queue: QueueAddress) -> bool:
    """Return whether workers would look for it on their own machine. None calls Prometheus."""
    host = re.sub(r":\d*$", "", queue.url.split("/")[2])
    return queue.type != "prometheus" and is_loopback(host)


def copies_per_node(resources: Resources, shape: Shape) -> int:
    """Return how many members with these resources one node holds."""
    whole = (shape.gpus, shape.millicpus, shape.memory, shape.disk)
    pairs = zip(whole, resources, strict=True)
    return min((has // needs for has, needs in pairs if needs), default=1)
