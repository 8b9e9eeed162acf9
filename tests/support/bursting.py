"""This module runs the real controller with real clouds' modules, on their stand-ins.

Only the engine pretends.
"""

import time

from burstlane.control.adapters import Adapters, cloud_of, offers_of
from burstlane.db.database import Database
from burstlane.db.location import locate
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.events import NodeJoined
from burstlane.model.fleet import Fleet
from tests.support.policy import home
from tests.support.pools import pool_of
from tests.support.simulated import FakeClock, FakeEngine, Simulation

DATASETS = {"claims": {"tier": "uk-only"}, "notes": {"tier": "eu"}}


class Bursting(Simulation):
    """This simulation rents from the real cloud modules."""

    def __init__(self, folder, pools, prices):
        self.clock, self.home = FakeClock(), AppFolder(str(folder))
        self.clock.jump = time.time() - self.clock.now()
        self.database, self.engine = Database(locate(self.home)), FakeEngine(self)
        self.clouds, self._prices = {}, prices
        self.adapters = self.adapters_for(pools)
        self.config = self.adapters.fleet.config
        self.restart()

    def adapters_for(self, pools):
        # The server keeps every job's files, so its own machine has to be inside each tier.
        tiers = {"eu": {"countries": ["EU"], "pools": ["home"]}}
        keys = {"tiers": tiers, "datasets": DATASETS, "prices": self._prices}
        joined = {name: pool | {"joins": "home"} for name, pool in pools.items()}
        config = Config.model_validate(keys | {"pools": joined | {"home": {"engine": "slurm"}}})
        local = {"home": pool_of(**home(gpus=0))}
        config = config.model_copy(update={"pools": config.pools | local})
        ours = self.database.installation
        clouds = {name: cloud_of(config, name, self.home.path, ours) for name in pools}
        offers = {name: offers_of(config, name, cloud) for name, cloud in clouds.items()}
        return Adapters(Fleet(config, {"home": ()}, offers, ours), {"home": self.engine}, clouds)

    def submit(self, name, **spec):
        super().submit(name, **{"checkpoint": "auto", "datasets": []} | spec)

    def join(self):
        for node in self.controller.state.nodes.values():
            if node.phase == "booting":
                self.tell(NodeJoined, node.id)
        self.run()

    def words(self, name):
        workload = self.workload(name)
        return " ".join(
            [*(option.detail for option in workload.decision.options), *workload.warnings]
        )
