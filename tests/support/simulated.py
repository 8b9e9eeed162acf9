"""This module runs the real controller and database on a fake clock, engine and cloud."""

from collections import Counter, namedtuple
from concurrent.futures import Executor, Future
from dataclasses import replace

from burstlane.clouds.cloud import Machine
from burstlane.clouds.sandbox.market import SandboxMarket
from burstlane.control.adapters import Adapters
from burstlane.control.context import ServerContext
from burstlane.control.controller import Controller
from burstlane.db import queries
from burstlane.db.database import Database
from burstlane.db.inbox import Inbox
from burstlane.db.location import locate
from burstlane.model import events
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.survey import MemberState, Survey
from burstlane.model.workload.spec import WorkloadSpec
from tests.support.policy import HOUR, START, burst, check_bookings, fleet_of, home
from tests.support.rows import audit_messages, ledger_sums

Member = namedtuple("Member", "attempt rank node")


class FakeClock:
    """This clock moves only when a test moves it."""

    def __init__(self):
        self.elapsed, self.jump = 0.0, 0.0

    def now(self):
        return START + self.elapsed + self.jump

    def monotonic(self):
        return self.elapsed


class AtOnce(Executor):
    """This executor makes each call at once, on the caller's thread."""

    def submit(self, call):
        future = Future()
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        return future


class FakeEngine:
    """This engine runs nothing. The test says when each member ends."""

    def __init__(self, world):
        self.world, self.started, self.running, self.exits = world, [], {}, {}
        self.failing = False

    def start(self, order):
        for spec, member in zip(order.members, _members(order.run), strict=True):
            if member not in self.started:
                self.started.append(member)
                self.running[member] = self.world.clock.now() + float(spec["run"])
                self.world.tell(events.MemberStarted, member.attempt, member.rank)

    def stop(self, run, reason, grace_s):
        for member in _members(run):
            self.end(member, code=0, stopped=reason)

    def end(self, member, at=None, **how):
        self.running.pop(member, None)
        at = at or self.world.clock.now()
        self.exits.setdefault(member, [{"number": 1, "at": at, "kind": "exit", **how}])

    def survey(self, runs):
        if self.failing:
            raise TimeoutError
        for member, end in list(self.running.items()):
            if end <= self.world.clock.now():
                self.end(member, end, code=0)
        return Survey((), {run.key: tuple(map(self._state, _members(run))) for run in runs})

    def join(self, node, offer):
        return ""

    def tidy(self, runs):
        pass

    def _state(self, member):
        reports = tuple(self.exits.get(member, ()))
        return MemberState("ended" if reports else "running", member.node, reports=reports)


def _members(run):
    return [Member(run.key, rank, node) for rank, node in enumerate(run.nodes)]


class FakeCloud:
    """This cloud keeps its machines in memory."""

    poll_s = 0

    def leftovers(self):
        return []

    def __init__(self, world, name, pool):
        self.world, self.market = world, SandboxMarket(name, pool)
        self.vms, self.offers_of, self.tried, self.booting = {}, {}, [], {}
        self.lose_replies = self.never_joins = self.failing = self.hides = False

    def launch(self, launch):
        names, now = [boot["node"] for boot in launch.boots], self.world.clock.now()
        if names[0] not in self.vms:
            self.tried.append((launch.offer.market, launch.offer.zone))
            running = Counter(self.offers_of[machine.id] for machine in self.live())
            self.market.check_launch(launch.offer, len(names), running, now)
            for name in names:
                self.vms[name] = Machine(name, name, launch.tags, launch.offer.price, now)
                self.offers_of[name], self.booting[name] = (
                    launch.offer.key,
                    now + launch.offer.boot_s,
                )
        if self.lose_replies:
            raise TimeoutError
        return [self.vms[name] for name in names]

    def machines(self):
        if self.failing:
            raise TimeoutError
        return [] if self.hides else list(self.vms.values())

    def terminate(self, machine, reason="released"):
        self.booting.pop(machine, None)
        if self.vms[machine].ended_at is None:
            ended = {"ended_at": self.world.clock.now(), "end_reason": reason}
            self.vms[machine] = replace(self.vms[machine], **ended)
        for member in [member for member in self.world.engine.running if member.node == machine]:
            self.world.engine.end(member, stopped="lost")

    def live(self):
        return [machine for machine in self.vms.values() if machine.ended_at is None]

    def bill(self):
        now = self.world.clock.now()
        return (
            sum(
                machine.price * ((machine.ended_at or now) - machine.started_at)
                for machine in self.vms.values()
            )
            / HOUR
        )

    def boot(self):
        for name, at in list(self.booting.items()):
            if at <= self.world.clock.now() and not self.never_joins:
                del self.booting[name]
                self.world.tell(events.NodeJoined, name)


class Simulation:
    """A simulation is one installation, whose controller a test steps by hand."""

    def __init__(self, folder, **config):
        config.setdefault("pools", {"home": home(gpus=0), "london": burst()})
        self.config, self.clock = Config.model_validate(config), FakeClock()
        self.home = AppFolder(str(folder))
        self.database, self.engine = Database(locate(self.home)), FakeEngine(self)
        pools = self.config.pools.items()
        self.clouds = {name: FakeCloud(self, name, pool) for name, pool in pools if not pool.owned}
        self.cloud = self.clouds.get("london")
        self.adapters = self.connect()
        self.restart()

    def connect(self):
        engines = {name: self.engine for name, pool in self.config.pools.items() if pool.owned}
        return Adapters(fleet_of(self.config), engines, self.clouds)

    def restart(self):
        """Start a new controller, as after SIGKILL: only the database is left."""
        self.inbox = Inbox(self.database)
        context = ServerContext(self.database, self.home, "http://127.0.0.1:1")
        self.controller = Controller(self.adapters, context, self.inbox, self.clock, AtOnce)

    def tell(self, event, *arguments):
        self.inbox.append([event(self.clock.now(), *arguments)])

    def submit(self, name, takes=HOUR, **spec):
        spec = WorkloadSpec.model_validate({"run": str(takes), "gpus": 1} | spec)
        job = events.Submission(name, name, "default", spec, self.clock.now(), after=spec.after)
        self.tell(events.Submitted, job)

    def run(self, seconds=0, tick=5):
        end = self.clock.elapsed + seconds
        while True:
            for cloud in self.clouds.values():
                cloud.boot()
            while self.controller.step() == 0 or self.inbox.oldest():
                check_bookings(self.controller.state)
            if self.clock.elapsed >= end:
                return
            self.clock.elapsed = min(self.clock.elapsed + tick, end)

    def workload(self, name):
        with self.database.reading() as connection:
            return queries.find_workload(connection, name)

    def attempts(self, name):
        with self.database.reading() as connection:
            return queries.attempts_of(connection, [name])[name]

    def why(self, name):
        return {
            (option.pool, option.market): option.reason
            for option in self.workload(name).decision.options
        }

    def booked(self):
        with self.database.reading() as connection:
            return sum(row.amount for row in ledger_sums(connection))

    def audit(self):
        with self.database.reading() as connection:
            return audit_messages(connection)
