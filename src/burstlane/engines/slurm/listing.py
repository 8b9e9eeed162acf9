"""This module turns one listing of a Slurm cluster into a Survey. It does no I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from functools import cached_property

from burstlane.engines.engine import Run
from burstlane.engines.slurm.commands import SlurmError
from burstlane.engines.slurm.jobs import Ending, SlurmJob
from burstlane.engines.slurm.labels import GpuNames
from burstlane.engines.slurm.nodes import Partition, SlurmNode
from burstlane.formats.sbatch.slurm_syntax import expand_hosts
from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.errors import near_miss
from burstlane.model.fleet import Held, OwnedNode, Shape
from burstlane.model.gpus import Gpus, named_gpus
from burstlane.model.native import gigabytes
from burstlane.model.survey import MemberState, RentedNode, Survey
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
_WAITS_ITS_TURN = MemberState("queued", detail="other jobs are being let onto their nodes")
_LEFT_AT_HOME = MemberState("ended", stopped="moved")


@dataclass(frozen=True)
class SlurmScope:
    """A scope names the installation and the pool from whose side the cluster is seen."""

    installation: str
    pool: str
    settings: SlurmSettings
    teams: tuple[str, ...] = ()
    # These are the teams whose work burstlane places. It only observes the others.
    enforced: frozenset[str] = frozenset()
    # These are the partitions of the installation's other pools on the same cluster.
    other_partitions: frozenset[str] = frozenset()
    gpu_memory: int | None = None

    @property
    def node_feature(self) -> str:
        return f"burstlane-{self.installation}-{self.pool}"

    def key_of(self, job: SlurmJob) -> str | None:
        """Return the key of the run that a job is, if it is one of this pool's."""
        mark = job.mark
        return mark.key if mark and mark[:2] == (self.installation, self.pool) else None

    def is_attempt(self, job: SlurmJob) -> bool:
        """Return whether the job's time on the pool's own nodes is charged to an attempt."""
        return self.key_of(job) is not None and not job.admin.plain

    def share_of(self, gres_type: str | None) -> float:
        """Return what part of a whole GPU one of this type is."""
        name = self.settings.gpu_types.get(gres_type or "", gres_type or "")
        return named_gpus(name, 1).share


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
    def watched_partitions(self) -> set[str]:
        """Return the partitions of all the installation's pools on this cluster."""
        return self.home_partitions | self.scope.other_partitions

    @cached_property
    def by_id(self) -> dict[str, SlurmJob]:
        return {job.id: job for job in self.jobs}

    @cached_property
    def gpu_names(self) -> GpuNames:
        return GpuNames.of(self.nodes.values(), self.scope.settings)

    @cached_property
    def gpus_by_partition(self) -> dict[str, set[Gpus]]:
        """Return the kinds of GPU in each partition that one of the pool's nodes is in."""
        found, stated = defaultdict(set), self.scope.gpu_memory
        for node in self.home_nodes.values():
            kind = node.gpu_kind(self.scope.settings.gpu_types)
            size = gigabytes(stated) if stated and not kind.is_slice else kind.memory_gb
            for name in node.partitions if node.gpus else ():
                found[name].add(Gpus(1, kind.model, size))
        return dict(found)

    @cached_property
    def most_free_gpus(self) -> defaultdict[str, int]:
        """Return for each partition the most GPUs that one of the pool's nodes has free."""
        found = defaultdict[str, int](int)
        for node in self.home_nodes.values():
            for name in node.partitions if node.up else ():
                found[name] = max(found[name], node.gpus - node.allocated.gpus)
        return found

    def share_held(self, gres_type: str | None, node_list: str) -> float:
        """Return what part of a whole GPU each of a job's is.

        With no type known, that is the largest that its nodes have.
        """
        if gres_type:
            return self.scope.share_of(gres_type)
        nodes = map(self.nodes.get, expand_hosts(node_list))
        types = {name for node in nodes for name in (node and node.gpu_types) or (None,)}
        return max(map(self.scope.share_of, types), default=1)

    def home_of(self, job: SlurmJob) -> str:
        """Return the first partition that the job was submitted to and that is a pool's, if any."""
        homes = job.origin.partitions.split(",")
        return next((name for name in homes if name in self.watched_partitions), "")

    def waiting_in(self, partition: str) -> list[SlurmJob]:
        """Return this pool's jobs that wait for a node of the partition."""
        jobs = (job for twins in self.ours.values() for job in twins)
        return [job for job in jobs if job.waiting and partition in job.partitions]

    @cached_property
    def home_nodes(self) -> dict[str, SlurmNode]:
        burst = self.scope.settings.burst_partition
        return {
            name: node
            for name, node in self.nodes.items()
            if node.partitions & self.home_partitions and burst not in node.features
        }

    @cached_property
    def owned_node_sizes(self) -> frozenset[int]:
        """Return the memory of each kind of node that the cluster has, rented ones aside."""
        burst = self.scope.settings.burst_partition
        return frozenset(node.memory for node in self.nodes.values() if burst not in node.features)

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
            if (job.comment or job.admin_comment) and (key := self.scope.key_of(job)):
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
        if not (node.up or node.resting):
            return f"Slurm shows it as {'+'.join(sorted(node.states))}."
        return None

    def survey(
        self, runs: Collection[Run], past: Mapping[str, Ending], turns: Collection[str] = ()
    ) -> Survey:
        """Return the survey, without its native jobs.

        `past` has the endings of adopted jobs that squeue has forgotten, and `turns` the keys of
        the runs that wait to be let onto their nodes.
        """
        states = {}
        for run in runs:
            job = None if run.held else self.by_id.get(run.adopted or "")
            is_marked_so = job is not None and self.scope.key_of(job) == run.key
            if job and (job.runs_where_it_queued or not is_marked_so):
                waits = job.waiting and run.key in turns
                states[run.key] = (_WAITS_ITS_TURN if waits else _LEFT_AT_HOME,) * run.size
            elif run.key in self.ours:
                states[run.key] = tuple(map(self._blame, _members(run, self.ours[run.key][0])))
            elif run.adopted and run.adopted in past:
                states[run.key] = (_forgotten(run, past[run.adopted]),) * run.size
        rented = {
            name: RentedNode(self.obstacle(node) is None, node.gpus)
            for name, node in self.rented_nodes.items()
        }
        return Survey(tuple(self._owned_nodes()), states, rented)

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
                for name in () if job.ended or job.waiting or job.admin.plain else job.nodes:
                    ours[name].append(job.each_node)
        serving = {name for name in self.home_partitions if self.partitions[name].state == "UP"}
        for name, node in self.home_nodes.items():
            columns = zip(*map(astuple, (node.allocated, *ours[name])), strict=True)
            others = Held(*(max(total - sum(mine), 0) for total, *mine in columns))
            gpus = node.gpu_kind(self.scope.settings.gpu_types)
            shape = Shape.of(gpus, None, node.cpus, node.memory, node.disk)
            up = node.up and bool(node.partitions & serving)
            yield OwnedNode(name, shape, tuple(range(node.gpus)), others, up)


def _seniority(job: SlurmJob) -> tuple[bool, int, str]:
    """Return a sort key that puts first the twin that has nodes, and then the older one."""
    return not job.node_list, len(job.id), job.id


def _members(run: Run, job: SlurmJob) -> tuple[MemberState, ...]:
    """Return the state of each member of a run, from its job."""
    if job.launch_failed and run.nodes:
        return (MemberState("ended", error="Slurm could not launch it on the node"),) * run.size
    if job.requeued and job.state != "COMPLETING":
        return (MemberState("ended", stopped="lost"),) * run.size
    if job.waiting:
        return (MemberState("queued", detail=job.reason),) * run.size
    # While a job completes, Slurm lists only the nodes that it has yet to leave.
    names = job.nodes
    nodes = names if len(names) >= run.size else [None] * run.size
    # At home an adopted job is charged for the times that Slurm accounts it for.
    is_timed = run.adopted and not run.nodes
    start, end = job.ending[2:] if is_timed else (None, None)
    if not job.ended:
        return tuple(MemberState("running", node, started_at=start) for node in nodes[: run.size])
    said = None if run.adopted else job.last_words
    ended = (_ended(job.ending, node, said) for node in nodes[: run.size])
    return tuple(replace(member, started_at=start, ended_at=end) for member in ended)


def _forgotten(run: Run, ending: Ending) -> MemberState:
    """Return the state of a member of an adopted job that only the accounts remember."""
    member = _ended(ending, None, None)
    return member if run.nodes else replace(member, started_at=ending.start, ended_at=ending.end)


def _ended(ending: Ending, node: str | None, supervisor_said: str | None) -> MemberState:
    """Return a member's state from its job's ending.

    `supervisor_said` is None for an adopted job, which has no supervisor.
    """
    state, code = ending.state, ending.code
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
