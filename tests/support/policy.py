"""These are builders for policy tests, and the promises that every state has to keep."""

from collections import Counter

from burstlane.clouds.sandbox.market import SandboxMarket
from burstlane.model.config.config import Config
from burstlane.model.events import Submission, Submitted
from burstlane.model.fleet import Fleet, OwnedNode, Shape
from burstlane.model.gpus import NO_GPUS
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.planner.replay.world import World
from burstlane.policy.scheduler.admission import admit
from burstlane.policy.state.state import State
from burstlane.policy.transitions.apply import apply

HOUR = 3600
START = 1_767_225_600  # 2026-01-01 UTC


def offer(**changes):
    plain = {"type": "a100x1", "gpus": "A100:1", "cpus": 8, "on_demand": 3, "spot": 1}
    return plain | changes


def home(**changes):
    plain = {"engine": "local", "country": "GB", "on_prem": True, "gpus": "A100:1", "cpus": 16}
    return plain | changes


def burst(*offers, **changes):
    plain = {"cloud": "sandbox", "joins": "home", "country": "GB", "max_gpus": 8, "boot_time": 0}
    return plain | {"offers": list(offers) or [offer()]} | changes


def fleet_of(config):
    owned, offers = {}, {}
    for name, pool in config.pools.items():
        if pool.owned:
            shape = Shape.of(
                pool.gpus or NO_GPUS, pool.gpu_memory, pool.cpus, pool.memory or 10**11, 10**12
            )
            devices = tuple(range(shape.gpus))
            owned[name] = tuple(OwnedNode(f"{name}-{n}", shape, devices) for n in range(pool.nodes))
        else:
            offers[name] = SandboxMarket(name, pool).offers()
    return Fleet(config, owned, offers)


class Rehearsal:
    """A rehearsal runs a config on a virtual clock. It checks the promises after every decision."""

    def __init__(self, start=START, **config):
        config.setdefault("pools", {"home": home(), "london": burst()})
        self.config = Config.model_validate(config)
        self.state = State(fleet_of(self.config))
        self.workloads, self.attempts, self.nodes, self.ledger, self.audit = {}, {}, {}, [], []
        self._takes = {}
        markets = {
            n: SandboxMarket(n, pool) for n, pool in self.config.pools.items() if not pool.owned
        }
        self.world = World(self.state, markets, self._run_time, self._record, start)

    def submit(self, name, *, takes=HOUR, run_now=True, **spec):
        spec = WorkloadSpec.model_validate({"run": "true", "gpus": 1, "name": name} | spec)
        team = spec.team or next(iter(self.config.team_names))
        job = Submission(name, name, team, spec, self.world.now, after=spec.after)
        self.warnings = admit(self.state.fleet, job)
        self._takes[name] = takes
        apply(self.state, Submitted(self.world.now, job))
        if run_now:
            self.advance(0)

    def happen(self, event, *arguments):
        apply(self.state, event(self.world.now, *arguments))
        self.advance(0)

    def advance(self, seconds):
        self.world.run(self.world.now + seconds)

    def places(self, name):
        """Return the pool and market of each attempt so far."""
        return [
            (attempt.pool, attempt.market)
            for attempt in self.attempts.values()
            if attempt.workload == name
        ]

    def why(self, name):
        options = self.workloads[name].decision.options
        return {(option.pool, option.market): (option.verdict, option.reason) for option in options}

    def option(self, name, pool, market):
        options = self.workloads[name].decision.options
        return next(option for option in options if (option.pool, option.market) == (pool, market))

    def spent(self, **where):
        rows = [row for row in self.ledger if all(getattr(row, k) == v for k, v in where.items())]
        return sum(row.amount for row in rows if row.kind in ("rental", "transfer")) / 1e6

    def _run_time(self, attempt):
        return self._takes[attempt.workload]

    def _record(self, journal):
        self.workloads |= journal.workloads
        self.nodes |= journal.nodes
        self.attempts = {
            k: attempt for k, attempt in (self.attempts | journal.attempts).items() if attempt
        }
        self.ledger += journal.ledger
        self.audit += journal.audit
        check_bookings(self.state)


def check_bookings(state):
    """Check that no GPU has two owners, no node is overfull, and no task runs twice."""
    shapes = {node.id: node.shape for nodes in state.fleet.owned.values() for node in nodes}
    shapes |= {node.id: node.offer.shape for node in state.nodes.values()}
    slots = [slot for attempt in state.attempts.values() for slot in attempt.slots]
    devices = Counter((slot.node, device) for slot in slots for device in slot.devices)
    assert all(count == 1 for count in devices.values())
    for name, shape in shapes.items():
        here = [slot for slot in slots if slot.node == name]
        assert sum(len(slot.devices) for slot in here) <= shape.gpus
        assert sum(slot.millicpus for slot in here) <= shape.millicpus
        assert sum(slot.memory for slot in here) <= shape.memory
    # A move's next attempt holds its room, but has not been launched.
    moves = [attempt for attempt in state.attempts.values() if state.attempts.predecessor(attempt)]
    assert all(attempt.phase == "waiting" for attempt in moves)
    tasks = Counter(attempt.task for attempt in state.attempts.values() if attempt not in moves)
    assert all(count == 1 and task not in state.queue for task, count in tasks.items())
