"""This module adds shared clusters to the simulation, with queues and other people's jobs."""

from dataclasses import dataclass, field

from burstlane.control.adapters import Adapters
from burstlane.engines.engine import OrderRefusedError
from burstlane.model import events
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Fleet, Held, OwnedNode, Shape
from burstlane.model.gpus import Gpus
from burstlane.model.survey import MemberState, NativeJob, RentedNode, Survey
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.scheduler.admission import admit
from burstlane.storage import gates
from burstlane.storage.locations import open_store
from tests.support.policy import HOUR, burst, fleet_of
from tests.support.simulated import Simulation

SHAPE = Shape(2, "A100", 40 * 10**9, 16_000, 10**11, 0)


def cluster(**changes):
    return {"engine": "slurm", "country": "GB", "on_prem": True} | changes


def joining(*offers, **changes):
    commands = {"boot_command": "true", "kill_command": "true"}
    return burst(*offers, **{"boot_time": 120} | commands | changes)


@dataclass
class ClusterJob:
    """This is one job in the fake cluster, ours or somebody else's."""

    name: str
    gpus: int
    takes: float
    submitted_at: float
    size: int = 1
    team: str | None = None
    keys: dict | None = None
    held: bool = False
    order: object = None  # while it is one of ours
    nodes: tuple = ()
    ends_at: float | None = None
    ending: dict | None = None
    starts: list = field(default_factory=list)

    @property
    def running(self):
        return bool(self.nodes) and self.ending is None


class FakeCluster:
    """This cluster runs jobs in order, and starts our supervisors through the gate like a real
    one.
    """

    def __init__(self, world, pool, nodes):
        self.world, self.pool = world, pool
        self.nodes = {f"{pool}{number}": SHAPE.gpus for number in range(nodes)}
        self.jobs, self.runs, self.rented, self.changes = [], {}, {}, []
        self.down, self.frozen, self.refusal, self.lacks_gpus = False, False, None, False

    def submit(self, name, gpus=2, takes=HOUR, **more):
        self.jobs.append(job := ClusterJob(name, gpus, takes, self.world.clock.now(), **more))
        self.schedule()
        return job

    def schedule(self):
        now = self.world.clock.now()
        for job in self.jobs:
            if job.running and now >= job.ends_at:
                self.end(job, code=0)
        blocked = self.frozen
        for job in self.jobs:
            if job.nodes or job.ending or job.held:
                continue
            pinned = job.order.run.nodes if job.order else ()
            allowed = pinned or (job.order.among if job.order else self.nodes)
            free = [node for node in allowed if self._free(node) >= job.gpus]
            if len(free) >= job.size and (pinned or not blocked):
                self._begin(job, tuple(free[: job.size]))
            elif not pinned:
                blocked = True

    def end(self, job, **how):
        job.ending = how
        if job.order and not job.order.run.adopted and job.nodes and how.keys() == {"code"}:
            for spec in job.order.members:
                self.world.tell(events.MemberExited, spec["attempt"], spec["rank"], how["code"])
        if job.keys is not None and how.get("stopped") not in (None, "cancelled"):
            # The run is over, and the job goes back on hold.
            self.runs[job.order.run.key] = ClusterJob("", 0, 0, 0, nodes=job.nodes, ending=how)
            job.held, job.order, job.nodes, job.ending = True, None, (), None

    def survey(self, runs):
        self._answer()
        nodes = tuple(
            OwnedNode(name, SHAPE, (0, 1), Held(self._used(name, ours=False)))
            for name in self.nodes
        )
        states = {run.key: self._states(run) for run in runs if run.key in self.runs}
        rented = {name: RentedNode(True, gpus) for name, gpus in self.rented.items()}
        native = (
            job for job in self.jobs if not job.ending and (job.keys is not None or not job.order)
        )
        return Survey(nodes, states, rented, tuple(map(self._native, native)))

    def start(self, order):
        self._answer("start")
        run = order.run
        if self.refusal:
            raise OrderRefusedError(self.refusal)
        if run.key not in self.runs:
            if run.adopted:
                job = next(job for job in self.jobs if job.name == run.adopted)
            else:
                takes = float(order.members[0]["run"])
                job = self.submit(order.name, order.needs.gpus, takes, size=run.size, held=True)
            job.order, job.held, self.runs[run.key] = order, False, job
            self.schedule()

    def withdraw(self, run):
        self._answer("withdraw")
        job = self.runs.get(run.key)
        if job and job.nodes:
            return False
        if job and run.adopted:
            job.held, job.order = True, None
            del self.runs[run.key]
        elif job:
            job.ending = {"stopped": "cancelled"}
        return True

    def stop(self, run, reason, grace_s):
        self._answer("stop")
        named = (job for job in self.jobs if job.name == run.adopted)
        if (job := self.runs.get(run.key) or next(named, None)) and not job.ending:
            self.end(job, stopped="cancelled" if reason == "cancelled" else "preempted")

    def join(self, node, offer):
        return f"join {node}"

    def remove(self, node):
        self._answer("remove")
        self.lose(node)
        del self.rented[node]

    def tidy(self, runs):
        self._answer("tidy")
        for key in self.runs.keys() - {run.key for run in runs}:
            job = self.runs.pop(key)
            if job.keys is None:
                job.ending = job.ending or {"stopped": "cancelled"}

    def lose(self, node):
        for job in self.jobs:
            if job.running and node in job.nodes:
                self.end(job, stopped="lost")

    def queued(self):
        return [job.name for job in self.jobs if not (job.nodes or job.ending or job.held)]

    def _answer(self, change=None):
        if self.down:
            raise BurstlaneError("connection refused")
        self.changes += [change] if change else []

    def _begin(self, job, nodes):
        order, now = job.order, self.world.clock.now()
        job.nodes, job.ends_at = nodes, now + job.takes
        if order and order.members:
            spec = order.members[0]
            if not gates.settle(open_store(spec["store"]), order.run.key, "begun"):
                job.ending = {"code": 143, "stopped": None}
                return
            self.world.tell(events.AttemptPlaced, spec["attempt"], nodes)
            self.world.tell(events.MemberStarted, spec["attempt"])
        job.starts.append(nodes)

    def _used(self, node, ours):
        here = (job for job in self.jobs if job.running and node in job.nodes)
        return sum(job.gpus for job in here if ours or not job.order)

    def _free(self, node):
        return (self.nodes | self.rented).get(node, 0) - self._used(node, ours=True)

    def _states(self, run):
        job = self.runs[run.key]
        state = "ended" if job.ending else "running" if job.nodes else "queued"
        nodes = job.nodes or (None,) * run.size
        return tuple(MemberState(state, node, "Resources", **job.ending or {}) for node in nodes)

    def _native(self, job):
        state = "held" if job.held else "running" if job.nodes else "queued"
        about = ("alice", job.team, job.size, Gpus(job.gpus, None))
        return NativeJob(job.name, job.name, state, job.submitted_at, *about, keys=job.keys)


class ClusterSimulation(Simulation):
    """By default `home` is a cluster of one node with two GPUs, and `london` joins it."""

    def __init__(self, folder, nodes=1, **config):
        self._nodes, self.clusters = nodes, None
        config.setdefault("pools", {"home": cluster(), "london": joining()})
        config.setdefault("server", {"store": str(folder / "shared"), "on_prem": True})
        super().__init__(folder, **config)

    def connect(self):
        pools = self.config.pools
        shared = [name for name, pool in pools.items() if pool.shared]
        self.clusters = {name: FakeCluster(self, name, self._nodes) for name in shared}
        self.cluster = self.clusters["home"]
        rest = {name: pool for name, pool in pools.items() if name not in shared}
        known = fleet_of(self.config.model_copy(update={"pools": rest}))
        engines = dict.fromkeys(known.owned, self.engine) | self.clusters
        return Adapters(Fleet(self.config, known.owned, known.offers), engines, self.clouds)

    def submit(self, name, takes=HOUR, team="default", **spec):
        spec = WorkloadSpec.model_validate({"run": str(takes), "gpus": 1} | spec)
        job = events.Submission(name, name, team, spec, self.clock.now())
        self.warnings = admit(self.controller.adapters.fleet, job)
        self.tell(events.Submitted, job)

    def run(self, seconds=0, tick=5):
        end = self.clock.elapsed + seconds
        while True:
            for name, cloud in self.clouds.items():
                self._boot(cloud, self.config.home_of(name))
            for engine in self.clusters.values():
                engine.schedule()
            while self.controller.step() == 0 or self.inbox.oldest():
                pass
            self._check_nothing_runs_twice()
            if self.clock.elapsed >= end:
                return
            self.clock.elapsed = min(self.clock.elapsed + tick, end)

    def places(self, name):
        return [
            (attempt.number, attempt.pool, attempt.outcome)
            for attempt in self.attempts(self.workload(name).job.id)
        ]

    def _boot(self, cloud, home):
        if home not in self.clusters:
            return cloud.boot()
        engine = self.clusters[home]
        for name, at in list(cloud.booting.items()):
            if at <= self.clock.now():
                del cloud.booting[name]
                engine.rented[name] = 0 if engine.lacks_gpus else 1
        return None

    def _check_nothing_runs_twice(self):
        jobs = [job for engine in self.clusters.values() for job in engine.jobs if job.running]
        orders = [job.order for job in jobs if job.order and job.order.members]
        tasks = [order.members[0]["checkpoints"] for order in orders]
        assert len(tasks) == len(set(tasks))
