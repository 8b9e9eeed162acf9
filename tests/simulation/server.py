"""This module runs the real controller, database and supervisors' routes, in a process that may die
at any line.
"""

import json
from collections import deque
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from types import SimpleNamespace

from burstlane.control.adapters import Adapters
from burstlane.control.context import ServerContext
from burstlane.control.controller import Controller
from burstlane.control.reports import SupervisorReport
from burstlane.db import queries
from burstlane.db.database import Database, DatabaseError
from burstlane.db.inbox import Inbox, Receipt
from burstlane.model import events
from burstlane.model.errors import BurstlaneError
from burstlane.operations.intake.submissions import Code, make_jobs, read_stages
from burstlane.policy.state import topics
from burstlane.server.routes import supervisors
from tests.simulation.faults import Crash

_MAX_STEPS_AT_ONCE = 6


class FaultyDatabase(Database):
    """A transaction may fail before or after its commit, and so may the process."""

    faults = None

    @contextmanager
    def writing(self):
        with super().writing() as connection:
            yield connection
            self._may_fail()
        self._may_fail()

    def _may_fail(self):
        if self.faults:
            self.faults.may_crash()
            if self.faults.strikes("commit fails"):
                raise DatabaseError("the connection was lost")


class _Thread(Executor):
    """Its calls run in order, when the simulation lets them."""

    def __init__(self):
        self.calls, self.busy_until, self.in_call = deque(), 0, False

    def submit(self, call):
        self.calls.append((call, future := Future()))
        return future


class Server:
    """This is the simulated server process, which is also the controller's clock."""

    def __init__(self, world, database):
        self.world, self.database, self._controller = world, database, None
        self._threads, self._back_at, self._in_thread = [], 0, False
        self._has_mail, self.clock_error_s = False, 0

    @property
    def is_up(self):
        return self._controller is not None

    @property
    def state(self):
        return self._controller.state

    def now(self):
        return self.world.now + self.clock_error_s

    def monotonic(self):
        return self.world.now - self.world.began

    def time(self):
        return self.now()

    def run(self):
        """Take turns of the loop, and the calls that they ask for, until it would sleep."""
        with self._mortal():
            if not self.is_up and self.world.now >= self._back_at:
                self._start()
            for _ in range(_MAX_STEPS_AT_ONCE if self.is_up else 0):
                self._has_mail = False
                pause_s = self._controller.step()
                self.world.promises.check()
                self._run_calls()
                if not self.is_up or not (self._has_mail or pause_s == 0):
                    break

    @contextmanager
    def outside_call(self):
        """The world may move on between a call's effect and its answer."""
        controller, faults = self._controller, self.world.faults
        faults.may_crash()
        yield
        faults.may_crash()
        if not self._in_thread and faults.strikes("late answer"):
            self._in_thread = True
            for _ in range(self.world.draw.randint(1, 4)):
                self.world.tick()
            self._in_thread = False
            if self._controller is not controller:
                raise _AlreadyDead

    def submit(self, spec, key):
        """Return the job, once it has been acknowledged. Raises InputError as the API does."""
        with self._mortal():
            fleet, now = self._controller.adapters.fleet, self.now()
            stages = read_stages(json.dumps(spec), "workload.yaml", fleet.config)
            if not self._inbox.receipt(key):
                [job] = make_jobs(stages, fleet, Code(None), now, lambda: key, self._earlier)
                self._inbox.append([events.Submitted(now, job)], Receipt(key, "", ""))
            return True
        return False

    def cancel(self, name):
        with self._mortal():
            self._inbox.append([events.CancelRequested(self.now(), name)])
            return True
        return False

    def reload(self):
        self._controller.configure(self._adapters())

    def report(self, attempt, rank, reports):
        with self._mortal():
            reports = [SupervisorReport.model_validate(report) for report in reports]
            return supervisors.report(self._here(), attempt, rank, reports)
        return None

    def sync(self, node, draining, *, sealed):
        with self._mortal():
            status = supervisors.NodeStatus(draining=draining, ready=True, sealed=sealed)
            return self.is_up and supervisors.sync(self._here(), node, status)
        return None

    def link_is_up(self, node):
        """Tell of a managed node's link, which is opened once its launch is on record."""
        with self._mortal():
            known = self.is_up and self.state.nodes.get(node)
            if known and known.phase == "booting":
                self._inbox.append([events.NodeJoined(self.now(), node)])

    def routes(self):
        entries = self.state.facts[topics.GATEWAY_ROUTES].values.values() if self.is_up else ()
        return [entry["route"] for entry in entries]

    def hear(self, report):
        self._controller.replica_monitor.hear(report)

    def _start(self):
        self._threads, self._inbox = [], Inbox(self.database, self._on_mail)
        context = ServerContext(self.database, self.world.home, "http://127.0.0.1:1")
        self._controller = Controller(self._adapters(), context, self._inbox, self, self._thread)

    def _adapters(self):
        return Adapters(self.world.fleet, self.world.engines, self.world.clouds)

    def _here(self):
        fleet, loop = self._controller.adapters.fleet, SimpleNamespace(inbox=self._inbox)
        return SimpleNamespace(database=self.database, fleet=fleet, loop=loop)

    def _earlier(self, name, team):
        with self.database.reading() as connection:
            return queries.find_workload(connection, name)

    def _on_mail(self):
        self._has_mail = True

    def _thread(self):
        self._threads.append(thread := _Thread())
        return thread

    def _run_calls(self):
        world = self.world
        for thread in world.draw.sample(self._threads, len(self._threads)):
            while thread.calls and not thread.in_call and world.now >= thread.busy_until:
                if world.faults.strikes("slow call"):
                    thread.busy_until = world.now + world.draw.uniform(1, 45)
                    continue
                call, future = thread.calls.popleft()
                thread.in_call = True
                try:
                    future.set_result(call())
                except (BurstlaneError, OSError) as error:
                    future.set_exception(error)
                thread.in_call = False
                world.promises.check()

    @contextmanager
    def _mortal(self):
        try:
            yield
        except DatabaseError:
            self.world.note("a transaction failed")
        except _AlreadyDead:
            pass
        except Crash:
            self._controller = None
            self._back_at = self.world.now + self.world.draw.choice([0, 0, 15, 60, 240])
            self.world.note("crashed, for", self._back_at - self.world.now)


class _AlreadyDead(BaseException):
    """The process that made this call has died since, and another may have begun."""
