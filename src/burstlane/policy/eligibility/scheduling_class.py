"""What placement needs to know of a task. Tasks with equal demands share one analysis."""

import re
from typing import NamedTuple

from burstlane.model.config.oidc import is_loopback
from burstlane.model.events import Submission
from burstlane.model.fleet import Shape
from burstlane.model.gpus import NO_GPUS, Gpus
from burstlane.model.workload.queue_address import QueueAddress
from burstlane.model.workload.spec import Kind
from burstlane.policy.eligibility.traits import TRAITS, Traits

# What a command gets when it names no `cpus` and has no GPUs' share to go by.
_DEFAULT_MILLICPUS = 1000


class Resources(NamedTuple):
    """What one member takes from a node of some shape."""

    gpus: int
    millicpus: int
    memory: int
    disk: int


class SchedulingClass(NamedTuple):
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
    paths: tuple[str, ...] = ()
    # The pool that holds an adopted job.
    adopted_in: str | None = None
    inherited_datasets: tuple[str, ...] = ()
    trusted: bool = True
    # These two come from the task's own past.
    datasets_seen: tuple[str, ...] = ()
    off_spot: bool = False
    io: tuple[tuple[str, float], ...] = ()  # bytes a second, by link
    # A replica's role: for owned capacity alone, or for rented alone.
    baseline: bool = False
    stager: bool = False
    probe: str | None = None
    queue_on_server: bool = False

    @property
    def traits(self) -> Traits:
        return TRAITS[self.kind]

    @property
    def checkpoints(self) -> bool:
        return self.checkpoint != "none"

    def resources_on(self, shape: Shape) -> Resources | None:
        """The first alternative that an empty node of this shape could hold."""
        for wish in self.gpus:
            if wish.number and not self._gpus_suit(wish, shape):
                continue
            share = wish.number / shape.gpus if wish.number else 0
            beside = round(self.sidecar_cpus * 1000)
            if self.cpus is not None:
                millicpus = round(self.cpus * 1000) + beside
            elif beside or not wish.number:
                millicpus = max(int(shape.millicpus * share), _DEFAULT_MILLICPUS + beside)
            else:
                millicpus = int(shape.millicpus * share)
            if self.memory is not None:
                memory = self.memory + self.sidecar_memory
            else:
                memory = max(int(shape.memory * share), self.sidecar_memory)
            if millicpus <= shape.millicpus and memory <= shape.memory and self.disk <= shape.disk:
                return Resources(wish.number, millicpus, memory, self.disk)
        return None

    def _gpus_suit(self, wish: Gpus, shape: Shape) -> bool:
        return (
            wish.number <= shape.gpus
            and wish.model in (None, shape.gpu_model)
            and shape.gpu_memory >= max(self.gpu_memory, (wish.memory_gb or 0) * 10**9)
        )


def scheduling_class_of(job: Submission) -> SchedulingClass:
    spec = job.spec
    return SchedulingClass(
        job.team,
        spec.kind,
        spec.type,
        spec.stage,
        spec.latency,
        spec.tier,
        spec.datasets,
        job.inherited_tiers,
        spec.accept_views,
        spec.output_size,
        spec.image is not None,
        spec.gpus or (NO_GPUS,),
        spec.gpu_memory,
        spec.cpus,
        spec.memory,
        spec.disk,
        sum(sidecar.cpus for sidecar in spec.sidecars) if spec.sidecars else 0,
        sum(sidecar.memory for sidecar in spec.sidecars) if spec.sidecars else 0,
        spec.nodes,
        spec.checkpoint,
        "on-demand" if spec.kind == "service" and spec.market == "auto" else spec.market,
        spec.shards > 1 or bool(spec.sweep) or spec.kind == "worker",
        spec.paths,
        job.adopted[0] if job.adopted else None,
        job.inherited_datasets,
        job.trusted,
        io=tuple(spec.io.items()) if spec.io else (),
        probe=job.probe,
        queue_on_server=spec.queue is not None and _is_on_server(spec.queue.address()),
    )


def _is_on_server(queue: QueueAddress) -> bool:
    """Whether workers would look for it on their own machine. They never call Prometheus."""
    host = re.sub(r":\d*$", "", queue.url.split("/")[2])
    return queue.type != "prometheus" and is_loopback(host)


def copies_per_node(take: Resources, shape: Shape) -> int:
    """How many members like this one node holds."""
    whole = (shape.gpus, shape.millicpus, shape.memory, shape.disk)
    return min((has // needs for has, needs in zip(whole, take, strict=True) if needs), default=1)
