"""This module runs one seed: some minutes of work and faults, and then calm until everything has
ended.
"""

import copy
import random
import shutil
import sqlite3
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from burstlane.control.observe import replicas
from burstlane.db.location import locate
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.fleet import Fleet
from burstlane.policy.scheduler.admission import NeverRunsError, admit
from burstlane.server.routes import supervisors
from burstlane.storage.backends.folder import FolderStore
from tests.simulation.autoscaler import Autoscaler
from tests.simulation.cloud import Cloud
from tests.simulation.engines import Cluster, Direct, Local, Managed
from tests.simulation.faults import Faults
from tests.simulation.pool_kinds import DIRECT, JOINED, MANAGED, config_of, draw_kinds
from tests.simulation.promises import FEBRUARY, Promises
from tests.simulation.scenario import (
    has_a_delay_cost,
    put_a_price_on_waiting,
    random_config,
    random_workloads,
)
from tests.simulation.server import FaultyDatabase, Server
from tests.simulation.traffic import Traffic
from tests.support.policy import HOUR, START, fleet_of

# Most seeds are small: they cost less, and a failure is easier to read.
_STORMS_S = [120] * 5 + [240]
_CALM_S = 4 * HOUR
# By then whatever can't go on without the operator has come to a halt.
_OPERATOR_S = 240
_ENGINES = {DIRECT: Direct, MANAGED: Managed}


def scratch():
    """Return a temporary folder, in memory if possible, since every commit waits for the disk."""
    return tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None)


class Bench:
    """A bench has a database and a store that are emptied for each seed, which is quicker than new
    ones.
    """

    def __init__(self, folder):
        self.home = AppFolder(str(folder))
        self.database = FaultyDatabase(locate(self.home))
        self.database.installation = "0"
        self.rows, self._empty = sqlite3.connect(self.home.database), sqlite3.connect(":memory:")
        self.rows.backup(self._empty)

    def run(self, seed, **options):
        self._empty.backup(self.rows)
        shutil.rmtree(self.home.store, ignore_errors=True)
        world = World(self, seed, **options)
        try:
            world.run()
        except Exception as error:
            error.add_note(f"To replay it: python -m tests.simulation --show {seed}")
            raise
        return world

    def close(self):
        for opened in (self.database, self.rows, self._empty):
            opened.close()


class World:
    """The world holds one seed's server, engines, clouds and work, and moves time on."""

    def __init__(self, bench, seed, only=None, show=lambda line: None):
        self.draw = draw = random.Random(seed)
        self._storm_s = storm_s = draw.choice(_STORMS_S)
        self.now = self.began = draw.choice([START + 9 * 24 * HOUR, FEBRUARY - storm_s / 2])
        self.home, self.store, self._show = bench.home, FolderStore(bench.home.store), show
        self.given, nodes = random_config(draw)
        self.given["server"]["store"] = self.store.url
        self._planned_workloads = dict(enumerate(random_workloads(draw, storm_s / 2)))
        if has_a_delay_cost(seed):
            self._planned_workloads = put_a_price_on_waiting(
                random.Random(f"priced {seed}"), self.given, self._planned_workloads
            )
        self.faults = bench.database.faults = Faults(draw, only)
        self.kinds = draw_kinds(seed, self.given)
        config = Config.model_validate(self.given)
        self.engine = Cluster(self, nodes) if config.pools["home"].shared else Local(self)
        self.engines = {"home": self.engine} | {
            name: _ENGINES[kind](self) for name, kind in self.kinds.items() if kind != JOINED
        }
        self.clouds = {
            name: (Autoscaler if kind == MANAGED else Cloud)(self, name, config.pools[name])
            for name, kind in self.kinds.items()
        }
        self.fleet = self._fleet()
        self.server, self.traffic = Server(self, bench.database), Traffic(self)
        self.promises = Promises(self, bench.rows)
        self.accepted, self.acknowledged, self.cancelled = {}, set(), set()
        self._quiet_ticks, self._served, self._capped = 0, False, set()
        self.executions, self.story, self._cancels, self._mail = [], [], {}, []

    def run(self):
        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(supervisors, "time", self.server))
            patches.enter_context(mock.patch.object(replicas, "open_queue", self._open_queue))
            while self.now < self.began + self._storm_s:
                self.tick()
            self.faults.on, self.server.clock_error_s, calm_at = False, 0, self.now
            self.note("the faults stop")
            mended = False
            while self._has_more_to_do() and self.now < calm_at + _CALM_S:
                self.tick()
                if not mended and self.now > calm_at + _OPERATOR_S and self.server.is_up:
                    mended = self._act_as_operator()
        self.promises.at_the_end()

    def tick(self):
        seconds = self.draw.choice([1, 10, 10, 15]) if self.faults.on else self._calm_tick_s()
        self.now += seconds
        if self.faults.strikes("clock jumps"):
            self.server.clock_error_s = self.draw.choice([0, 0, -HOUR, -200, -20, 20, 200, HOUR])
            self.note("the server's clock is off by", self.server.clock_error_s)
        for execution in self.executions:
            execution.advance(seconds)
        for part in (*self.clouds.values(), *self.engines.values()):
            part.advance()
        self.traffic.advance(seconds)
        self._deliver()
        self._act_as_users()
        self.promises.check()
        self.server.run()

    def note(self, *words):
        self.story.append(line := f"{self.now - self.began:6.0f}s {' '.join(map(str, words))}")
        self._show(line)

    def tally(self):
        kinds = Counter(f"attempts of a {execution.kind}" for execution in self.executions)
        kinds += Counter(f"{self.kinds[vm.offer.pool]} machines" for vm in self.vms(ended=True))
        kinds["pauses"] = len(self.promises.paused)
        return kinds + Counter(machines=len(self.vms(ended=True)), checks=self.promises.checks)

    def vms(self, *, ended=False):
        every = (vm for cloud in self.clouds.values() for vm in cloud.vms.values())
        return [vm for vm in every if ended or vm.ended_at is None]

    def vm(self, name):
        return next((cloud.vms[name] for cloud in self.clouds.values() if name in cloud.vms), None)

    def engine_of(self, pool):
        return self.engines.get(pool, self.engine)

    def running(self):
        return [execution for execution in self.executions if execution.alive]

    def post(self, attempt, rank, reports):
        """A request that timed out may still arrive, after its own repeat and later ones."""
        late_s = self.draw.uniform(1, 60)
        if self.faults.strikes("report delayed"):
            self._mail.append((self.now + late_s, attempt, rank, reports))
            return
        if self.faults.strikes("report repeated"):
            self._mail.append((self.now + late_s, attempt, rank, reports))
        self._mail.append((self.now, attempt, rank, reports))

    def _calm_tick_s(self):
        """Return a tick that grows while nothing happens, as when a clock was set back by an
        hour.
        """
        self._quiet_ticks = 0 if self.running() else self._quiet_ticks + 1
        # A managed cluster's node is on the books for some ticks before it is a machine.
        is_renting = self.vms() or (self.server.is_up and self.server.state.nodes)
        return 25 if is_renting else min(25 * max(self._quiet_ticks - 2, 1), 300)

    def _deliver(self):
        mail, self._mail = self._mail, []
        for letter in mail:
            if not (
                letter[0] <= self.now and self.server.is_up and self.server.report(*letter[1:])
            ):
                self._mail.append(letter)

    def _act_as_users(self):
        for number, planned in list(self._planned_workloads.items()):
            if self.server.is_up and self.now >= self.began + planned.after_s:
                self._submit(number, planned)
        for name, planned in self.accepted.items():
            if (
                not self.faults.on
                and name not in self.cancelled
                and self._is_done_with(name, planned)
            ):
                self._cancels.setdefault(name, self.now)
        for name, at in list(self._cancels.items()):
            if self.server.is_up and self.now >= at and name in self.acknowledged:
                self.cancelled.add(name)
                if self.server.cancel(name):
                    self.note("cancelled", name)
                    del self._cancels[name]

    def _is_done_with(self, name, planned):
        """A service has to serve again first, and workers have to drain their queue."""
        if planned.spec.get("kind") == "service":
            listed = {
                replica["id"] for route in self.server.routes() for replica in route["replicas"]
            }
            self._served |= any(
                execution.ready and execution.attempt in listed for execution in self.running()
            )
            return self._served
        if planned.spec.get("kind") == "worker":
            return not self.traffic.messages
        return name in self._capped and self._is_short_of_money(name)

    def _is_short_of_money(self, name):
        workload = self.server.is_up and self.server.state.workloads.get(name)
        return workload and any(option.reason == "budget" for option in workload.decision.options)

    def _submit(self, number, planned):
        name = f"w{number}"
        self.accepted[name] = planned
        try:
            if not self.server.submit(
                {k: v for k, v in planned.spec.items() if v is not None}, name
            ):
                return
        except InputError as error:
            self.note("refused", name, error)
            del self.accepted[name]
        else:
            self.note("accepted", name, planned)
            self.acknowledged.add(name)
            if planned.cancel_after_s is not None:
                self._cancels[name] = self.now + planned.cancel_after_s
        del self._planned_workloads[number]

    def _act_as_operator(self):
        """Budgets are raised only for work too large for home: a reload could hide a bug."""
        state = self.server.state
        if self._planned_workloads or "home" not in state.fleet.owned:
            return False
        jobs = [workload.job for workload in state.workloads.values()]
        large = [job for job in jobs if job.spec.nodes > len(state.fleet.owned["home"])]
        for job in jobs:
            if not _has_a_place(state.fleet, job):
                self._cancels[job.id] = self.now
        self._capped = {job.id for job in large if job.spec.max_cost}
        if large:
            self.note("the operator raises the budgets")
            self.given = copy.deepcopy(self.given) | {"budget": None}
            for team in self.given["teams"].values():
                team["budget"] = 1000
            self.fleet = self._fleet()
            self.server.reload()
        return True

    def _has_more_to_do(self):
        return (
            self._planned_workloads
            or self._mail
            or self.promises.unfinished()
            or not self.server.is_up
        )

    def _fleet(self):
        config = config_of(self.given, self.kinds)
        offers = {name: cloud.offers() for name, cloud in self.clouds.items()}
        home = config.model_copy(update={"pools": {"home": config.pools["home"]}})
        return Fleet(config, {} if self.engine.shared else fleet_of(home).owned, offers)

    def _open_queue(self, address, secret):
        return self.traffic


def _has_a_place(fleet, job):
    """A job is accepted with a warning while its cluster has not answered, and may never fit."""
    try:
        admit(fleet, job)
    except NeverRunsError:
        return False
    return True
