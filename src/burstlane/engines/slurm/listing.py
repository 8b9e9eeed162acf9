"""This module turns one listing of a Slurm cluster into a Survey. It does no I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Literal

from burstlane.engines.engine import Run
from burstlane.engines.slurm.commands import SlurmError
from burstlane.engines.slurm.jobs import Ending, SlurmJob
from burstlane.engines.slurm.nodes import Partition, SlurmNode
from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.errors import near_miss
from burstlane.model.fleet import Held, OwnedNode, Shape
from burstlane.model.gpus import Gpus, named_gpus
from burstlane.model.survey import MemberState, NativeJob, RentedNode, Survey
from burstlane.model.wire.nodes import StopReason

_STOPPED: dict[str, StopReason] = {
    "NODE_FAIL": "lost",
    "BOOT_FAIL": "lost",
    "REVOKED": "lost",
    "PREEMPTED": "preempted",
    "TIMEOUT": "timeout",
    "DEADLINE": "timeout",
    "CANCELLED": "cancelled",
}
# With these exit codes the supervisor itself was killed, or was asked to stop.
_SUPERVISOR_STOPPED: dict[int, StopReason] = {137: "lost", 143: "preempted"}


@dataclass(frozen=True)
class SlurmScope:
    """A scope names the installation and the pool from whose side the cluster is seen."""

    installation: str
    pool: str
    settings: SlurmSettings
    teams: tuple[str, ...] = ()

    @property
    def node_feature(self) -> str:
        return f"burstlane-{self.installation}-{self.pool}"

    def key_of(self, job: SlurmJob) -> str | None:
        """Return the key of the run that a job is, if it is one of this pool's."""
        mark = job.mark
        return mark.key if mark and mark[:2] == (self.installation, self.pool) else None


@dataclass(frozen=True)
class SlurmListing:
    """A listing holds the cluster's partitions, nodes and jobs at one moment."""

    scope: SlurmScope
    partitions: dict[str, Partition]
    nodes: dict[str, SlurmNode]
    jobs: list[SlurmJob]

    @cached_property
    def home_partitions(self) -> set[str]:
        """Return the pool's partitions: those that it names, or else the default one."""
        named, known = self.scope.settings.partitions, self.partitions
        for name in named:
            if name not in known:
                raise SlurmError(f"Slurm has no partition {name!r}. {near_miss(name, known)}")
        if found := set(named) or {name for name, partition in known.items() if partition.default}:
            return found
        raise SlurmError("Slurm has no default partition. Name the pool's in `slurm.partitions`.")

    @cached_property
    def home_nodes(self) -> dict[str, SlurmNode]:
        burst = self.scope.settings.burst_partition
        return {
            name: node
            for name, node in self.nodes.items()
            if node.partitions & self.home_partitions and burst not in node.features
        }

    @cached_property
    def rented_nodes(self) -> dict[str, SlurmNode]:
        feature = self.scope.node_feature
        return {name: node for name, node in self.nodes.items() if feature in node.features}

    @cached_property
    def ours(self) -> dict[str, list[SlurmJob]]:
        """Return this pool's jobs by run key.

        A submission whose answer was lost can have a twin. The first job in each list is the run.
        """
        found = defaultdict(list)
        for job in self.jobs:
            if key := self.scope.key_of(job):
                found[key].append(job)
        return {key: sorted(jobs, key=_seniority) for key, jobs in found.items()}

    def obstacle(self, node: SlurmNode) -> str | None:
        """Return why a rented node may not take work, or None if it may."""
        burst = self.scope.settings.burst_partition
        if open_to := node.partitions - {burst}:
            return (
                f"anybody could use it through partition {min(open_to)!r}. "
                "In slurm.conf, list that partition's nodes in place of Nodes=ALL."
            )
        if not node.partitions:
            return f"it is in no partition. Add the node set and partition {burst!r} to slurm.conf."
        if "INVALID_REG" in node.states:
            return "it lacks GPUs, CPUs or memory that its offer has. See `sinfo -R`."
        if not (node.up or node.just_joined):
            return f"Slurm shows it as {'+'.join(sorted(node.states))}."
        return None

    def survey(self, runs: Collection[Run], past: Mapping[str, Ending]) -> Survey:
        """Return the survey. `past` has the endings of adopted jobs that squeue has forgotten."""
        states = {}
        for run in runs:
            if run.key in self.ours:
                states[run.key] = tuple(map(self._blame, _members(run, self.ours[run.key][0])))
            elif run.adopted and run.adopted in past:
                states[run.key] = (_ended(past[run.adopted], None, None),) * run.size
        rented = {
            name: RentedNode(self.obstacle(node) is None, node.gpus)
            for name, node in self.rented_nodes.items()
        }
        return Survey(tuple(self._owned_nodes()), states, rented, tuple(self._native_jobs()))

    def _blame(self, member: MemberState) -> MemberState:
        """Count a cancelled member as lost if its node is not responding.

        A dead node's peers fail, and the job is cancelled, minutes before Slurm gives the node up.
        """
        node = self.nodes.get(member.node or "")
        if member.stopped == "cancelled" and node and "NOT_RESPONDING" in node.states:
            return MemberState("ended", member.node, stopped="lost")
        return member

    def _owned_nodes(self) -> Iterator[OwnedNode]:
        """Yield the pool's own nodes, each with what other people's jobs hold on it."""
        ours: dict[str, list[Held]] = defaultdict(list)
        for jobs in self.ours.values():
            for job in jobs:
                for name in () if job.ended or job.waiting else job.nodes:
                    ours[name].append(job.each_node)
        serving = {name for name in self.home_partitions if self.partitions[name].state == "UP"}
        for name, node in self.home_nodes.items():
            columns = zip(*map(astuple, (node.allocated, *ours[name])), strict=True)
            others = Held(*(max(total - sum(mine), 0) for total, *mine in columns))
            gpus = node.gpu_kind(self.scope.settings.gpu_types)
            shape = Shape.of(gpus, None, node.cpus, node.memory, node.disk)
            up = node.up and bool(node.partitions & serving)
            yield OwnedNode(name, shape, tuple(range(node.gpus)), others, up)

    def _native_jobs(self) -> Iterator[NativeJob]:
        """Yield the unfinished jobs that people submitted straight to the pool's partitions."""
        settings = self.scope.settings
        for job in self.jobs:
            if job.ended:
                continue
            if mark := job.mark:
                if not (mark.origin and self.scope.key_of(job)):
                    continue
            elif not self.home_partitions.intersection(job.partitions):
                continue
            elif job.waiting and job.dependency:
                continue  # It could not use a GPU yet, here or in a cloud.
            each, kind = job.each_node, job.gpu_type or ""
            yield NativeJob(
                id=job.id,
                name=job.name,
                state=_native_state(job),
                submitted_at=float(job.submit_time),
                user=job.user,
                team=settings.team_of(job.account, self.scope.teams) if job.account else None,
                nodes=job.size,
                gpus=named_gpus(settings.gpu_types.get(kind, kind), each.gpus)
                if kind
                else Gpus(each.gpus),
                millicpus=each.millicpus,
                memory=each.memory,
                time_limit_s=job.time_limit_s,
                # A hold that an administrator put on a job is not ours to lift.
                keys=None if job.reason == "JobHeldAdmin" else job.keys,
            )


def _seniority(job: SlurmJob) -> tuple[bool, int, str]:
    """Return a sort key that puts first the twin that has nodes, and then the older one."""
    return not job.node_list, len(job.id), job.id


def _native_state(job: SlurmJob) -> Literal["held", "queued", "running"]:
    if not job.waiting:
        return "running"
    # One that Slurm has requeued is about to be held again.
    return "held" if job.held or job.requeued else "queued"


def _members(run: Run, job: SlurmJob) -> tuple[MemberState, ...]:
    """Return the state of each member of a run, from its job."""
    if job.requeued and job.state != "COMPLETING":
        return (MemberState("ended", stopped="lost"),) * run.size
    if job.waiting:
        return (MemberState("queued", detail=job.reason),) * run.size
    # While a job completes, Slurm lists only the nodes that it has yet to leave.
    names = job.nodes
    nodes = names if len(names) >= run.size else [None] * run.size
    if not job.ended:
        return tuple(MemberState("running", node) for node in nodes[: run.size])
    said = None if run.adopted else job.last_words
    return tuple(_ended(job.ending, node, said) for node in nodes[: run.size])


def _ended(ending: Ending, node: str | None, supervisor_said: str | None) -> MemberState:
    """Return a member's state from its job's ending.

    `supervisor_said` is None for an adopted job, which has no supervisor.
    """
    state, code = ending
    if state == "COMPLETED":
        return MemberState("ended", node, code=0)
    if state == "OUT_OF_MEMORY":
        error = "it ran out of memory, and Slurm killed it. Ask for more memory."
        return MemberState("ended", node, code=137, error=error)
    if state in _STOPPED:
        return MemberState("ended", node, stopped=_STOPPED[state])
    if supervisor_said is not None and code in _SUPERVISOR_STOPPED:
        return MemberState("ended", node, stopped=_SUPERVISOR_STOPPED[code])
    if supervisor_said:
        error = (
            f"burstlane's supervisor failed on the node: {supervisor_said} "
            "Check that the pool's `slurm.python` is there, and that this user may run it."
        )
        return MemberState("ended", node, code=code or 1, error=error)
    return MemberState("ended", node, code=code or 1)
