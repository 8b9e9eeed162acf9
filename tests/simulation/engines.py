"""These engines misbehave. Most do as they are told, and one is a cluster with its own queue."""

from contextlib import contextmanager
from dataclasses import dataclass

from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Held, OwnedNode
from burstlane.model.survey import MemberState, RentedNode, Survey
from burstlane.storage import gates
from tests.simulation.work import Execution
from tests.support.clusters import SHAPE

# Slurm forgets a job this long after its end.
_REMEMBERS_S = 300


class _Engine:
    """This holds what the engines share: their runs, their outages and tidying."""

    def __init__(self, world):
        self.world, self.runs, self._away_until, self._strays = world, {}, 0, set()

    def members_on(self, node):
        living = (execution for execution in self.world.executions if execution.alive)
        return [
            member
            for execution in living
            for member in execution.members
            if member.node == node and member.alive
        ]

    def machine_ended(self, node):
        for member in self.members_on(node):
            member.die()

    def drain(self, node, reason):
        """Signal the node's members to stop, and return whether there were any."""
        for member in (members := self.members_on(node)):
            member.signal("preempted" if self.shared else reason)
        return bool(members)

    def advance(self):
        if self.world.faults.strikes("engine away"):
            self._away_until = self.world.now + self.world.draw.uniform(10, 120)

    def join(self, node, offer):
        return ""

    def tidy(self, runs):
        with self._call():
            suspects, self._strays = self._strays, self.runs.keys() - {run.key for run in runs}
            for key in sorted(suspects & self._strays):
                self._forget(key)

    @contextmanager
    def _call(self):
        if self.world.now < self._away_until:
            raise BurstlaneError("connection refused")
        with self.world.server.outside_call():
            yield
        if self.world.faults.strikes("engine times out after succeeding"):
            raise BurstlaneError("timed out")


class Local(_Engine):
    """This engine starts each run at once, on the nodes that it is told."""

    shared = False

    def __init__(self, world):
        super().__init__(world)
        self._stops = {}

    def advance(self):
        super().advance()
        if self is self.world.engine and self.world.faults.strikes("owned node lost"):
            self.machine_ended(self.world.draw.choice(self.world.fleet.owned["home"]).id)

    def start(self, order):
        with self._call():
            key = order.run.key
            if key not in self.runs and key not in self._stops:
                self.runs[key] = Execution(self.world, order, order.run.nodes)
                for node in order.run.nodes:
                    if (vm := self.world.vm(node)) and not vm.is_up:
                        self.machine_ended(node)

    def stop(self, run, reason, grace_s):
        with self._call():
            self._stops.setdefault(run.key, reason)
            for member in self.runs[run.key].members if run.key in self.runs else ():
                member.signal(reason)

    def survey(self, runs):
        with self._call():
            return Survey((), {run.key: self._states(run) for run in runs})

    def _states(self, run):
        lost = {"number": 99, "at": self.world.now, "kind": "exit"}
        lost["stopped"] = self._stops.get(run.key, "lost")
        if run.key not in self.runs:
            return tuple(MemberState("ended", node, reports=(lost,)) for node in run.nodes)
        return tuple(
            MemberState("running", member.node)
            if member.alive
            else MemberState(
                "ended", member.node, reports=(*member.reports, *([] if member.exit else [lost]))
            )
            for member in self.runs[run.key].members
        )

    def _forget(self, key):
        for member in self.runs[key].members:
            member.signal("cancelled")
        if not self.runs[key].alive:
            del self.runs[key]


class Direct(Local):
    """This engine has a link to each node, and can't tell a dead one from a silent one."""

    def start(self, order):
        self._reach(order.run.nodes)
        super().start(order)

    def stop(self, run, reason, grace_s):
        super().stop(run, reason, grace_s)  # Every node that can be reached is told.
        self._reach(run.nodes)

    def _reach(self, nodes):
        if not all(self.world.vm(node).is_up for node in nodes):
            raise BurstlaneError("the link to its node is down")

    def _states(self, run):
        return tuple(
            state if self.world.vm(state.node).is_up else MemberState("running", state.node)
            for state in super()._states(run)
        )


class Managed(Local):
    """This engine runs pods in a managed cluster, which says how they ended but has no reports."""

    def _states(self, run):
        return tuple(
            MemberState("ended", state.node, stopped=state.reports[-1]["stopped"])
            if state.reports
            else state
            for state in super()._states(run)
        )


@dataclass
class _Job:
    """This is a run in the simulated cluster's queue."""

    order: object
    execution: Execution | None = None
    # Those of its nodes that the cluster has given up.
    lost: tuple = ()
    ended_at: float | None = None
    stopped: str | None = None


class Cluster(_Engine):
    """This engine queues runs, chooses their nodes, and shares those with other people."""

    shared = True

    def __init__(self, world, nodes):
        super().__init__(world)
        self._others = {f"home{number}": 0 for number in range(nodes)}
        self.rented, self._removed = {}, set()
        # For each silent node: when the cluster gives it up, and when it is back.
        self._silent = {}

    def machine_ended(self, node):
        super().machine_ended(node)
        self._silent[node] = self.world.now + self.world.draw.uniform(0, 40), 2e9

    def advance(self):
        super().advance()
        world, draw = self.world, self.world.draw
        for vm in world.vms():
            if vm.engine is self and vm.is_up and vm.name not in self._removed:
                self.rented[vm.name] = vm.offer.shape.gpus
        if world.faults.strikes("owned node lost"):
            self._silence(draw.choice(list(self._others)), dies=True)
        running = [job for job in self.runs.values() if job.execution and not job.ended_at]
        if running and world.faults.strikes("partition"):
            self._silence(draw.choice(_nodes_of(draw.choice(running))), dies=False)
        if running and world.faults.strikes("preempted"):
            self._signal(draw.choice(running), "preempted")
        self._follow_nodes(running)
        for node in self._others:
            if not world.faults.on or draw.random() < 0.05:
                room = self._free(node) + self._others[node]
                self._others[node] = min(draw.choice([0, 1, 2]), room) * world.faults.on
        for key, job in list(self.runs.items()):
            if job.ended_at and world.now > job.ended_at + _REMEMBERS_S:
                del self.runs[key]
            elif not job.execution and not job.ended_at and draw.random() < 0.8:
                self._schedule(job)

    def start(self, order):
        with self._call():
            self.runs.setdefault(order.run.key, _Job(order))

    def withdraw(self, run):
        with self._call():
            if (job := self.runs.get(run.key)) and not job.execution:
                self._signal(job, "cancelled")
            return not (job and job.execution)

    def stop(self, run, reason, grace_s):
        with self._call():
            if run.key in self.runs:
                self._signal(self.runs[run.key], None)

    def remove(self, node):
        with self._call():
            self.rented.pop(node, None)
            self._removed.add(node)
            self._silent[node] = self.world.now, 2e9

    def survey(self, runs):
        with self._call():
            nodes = tuple(
                OwnedNode(name, SHAPE, (0, 1), Held(held), self._is_up(name))
                for name, held in self._others.items()
            )
            states = {
                run.key: self._states(self.runs[run.key]) for run in runs if run.key in self.runs
            }
            rented = {
                name: RentedNode(self._is_up(name), gpus) for name, gpus in self.rented.items()
            }
            return Survey(nodes, states, rented)

    def _silence(self, node, *, dies):
        if node not in self._silent:
            given_up_at = self.world.now + self.world.draw.uniform(0, 30)
            self._silent[node] = given_up_at, given_up_at + self.world.draw.uniform(20, 150)
            for member in self.members_on(node):
                member.cut_off = member.strayed = True
                if dies:
                    member.die()

    def _follow_nodes(self, running):
        now = self.world.now
        for job in running:
            for member in job.execution.members:
                if member.node in self._silent and not self._is_up(member.node):
                    job.lost += (member.node,) if member.cut_off or not member.exit else ()
            if job.lost:
                self._signal(job, None)
            if all(self._is_over(job, member) for member in job.execution.members):
                job.ended_at = now
        for node in [name for name, (_, back_at) in self._silent.items() if now >= back_at]:
            del self._silent[node]
            for member in self.members_on(node):
                member.cut_off = False
                member.signal("preempted")  # The cluster ends what it had given up.

    def _is_over(self, job, member):
        return member.node in job.lost or (member.exit is not None and not member.cut_off)

    def _is_up(self, node):
        return self.world.now < self._silent.get(node, (2e9,))[0]

    def _free(self, node):
        jobs = [job for job in self.runs.values() if job.execution and not job.ended_at]
        used = sum(job.order.needs.gpus for job in jobs if node in _nodes_of(job))
        return self.rented.get(node, SHAPE.gpus) - self._others.get(node, 0) - used

    def _schedule(self, job):
        order = job.order
        allowed = [name for name in order.run.nodes if name in self.rented] or order.among
        usable = (name for name in allowed if name not in self._silent)
        free = [name for name in usable if self._free(name) >= order.needs.gpus]
        if len(free) < order.run.size:
            return
        if gates.settle(self.world.store, order.run.key, "begun"):
            job.execution = Execution(self.world, order, tuple(free[: order.run.size]))
        else:
            job.ended_at = self.world.now

    def _signal(self, job, stopped):
        job.stopped = job.stopped or stopped
        if not job.execution:
            job.ended_at = job.ended_at or self.world.now
        for member in job.execution.members if job.execution else ():
            if not member.cut_off:
                member.signal("preempted")

    def _states(self, job):
        if not job.execution:
            state = (
                MemberState("ended") if job.ended_at else MemberState("queued", None, "Priority")
            )
            return (state,) * job.order.run.size
        return tuple(self._state(job, member) for member in job.execution.members)

    def _state(self, job, member):
        if member.node in job.lost:
            return MemberState("ended", member.node, stopped="lost")
        if not self._is_over(job, member):
            return MemberState("running", member.node)
        code = 143 if member.exit["stopped"] else member.exit["code"]
        return MemberState("ended", member.node, code=code, stopped=job.stopped)

    def _forget(self, key):
        self._signal(self.runs[key], "cancelled")


def _nodes_of(job):
    return [member.node for member in job.execution.members]
