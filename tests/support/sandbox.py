"""This module adapts the sandbox cloud, for the contract suite."""

from contextlib import contextmanager
from itertools import count
from unittest import mock

from burstlane.clouds.sandbox import cloud as sandbox
from burstlane.clouds.sandbox.account import SandboxAccount, VirtualMachine
from burstlane.model.config.config import Config
from burstlane.system.detached import reap_children
from burstlane.system.json_files import read_json
from tests.support.parts import REPOSITORY


class Sandbox:
    """This gives the sandbox what the real clouds' stand-ins give the contract suite."""

    pool = "london"
    # It talks to files and processes, where the others talk HTTP.
    outside_calls = (
        (sandbox, "write_json"),
        (VirtualMachine, "spawn_once"),
        (VirtualMachine, "power_off"),
    )

    def __init__(self, folder):
        self._folders = (folder / str(number) for number in count())
        self.home = next(self._folders)
        self.reset()

    def reset(self):
        for machine in SandboxAccount(self.home).machines():
            machine.power_off("released")
        reap_children()
        self.home, self._offer, self._keys = next(self._folders), {}, {}

    def cloud(self, installation="ours"):
        offer = {"type": "a", "gpus": 1, "cpus": 8, "on_demand": 3, "spot": 1} | self._offer
        # They are still booting when the test ends, so they call no server.
        london = {"cloud": "sandbox", "max_gpus": 8, "zones": ["a", "b"], "boot_time": "10m"}
        pools = {"home": {"engine": "local"}, self.pool: london | {"offers": [offer]} | self._keys}
        config = Config.model_validate({"pools": pools})
        return sandbox.SandboxCloud(self.pool, config, self.home, installation)

    def billing(self):
        return [
            ("machine", vm["id"]) for vm in SandboxAccount(self.home).bill()["vms"] if vm["running"]
        ]

    def user_data(self, node):
        return read_json(SandboxAccount(self.home).machine(node).path / "boot.json")["script"]

    def sell_out(self, after=0):
        self._offer["capacity"] = len(self.billing()) + after

    def limit_quota(self, machines):
        self._keys["quota"] = machines

    def reclaim(self, node):
        SandboxAccount(self.home).machine(node).power_off("reclaimed")

    def settle(self):
        pass


@contextmanager
def harness(folder):
    made, spawn = Sandbox(folder), VirtualMachine.spawn_once

    def spawn_lightly(machine, _):
        spawn(machine, ["tests.support.booting_machine"], {"PYTHONPATH": str(REPOSITORY)})

    try:
        with mock.patch.object(VirtualMachine, "spawn_once", spawn_lightly):
            yield made
    finally:
        made.reset()
