"""Nimbus, a third party's cloud: installing its package, and its harness for the contract suite."""

import json
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

from burstlane.clouds import registry
from burstlane.control.adapters import cloud_of
from burstlane.operations.config_file import check_config

PACKAGE = Path(__file__).with_name("nimbus_package")


@contextmanager
def installed(folder):
    """Put the package on the path with the metadata that an editable install would write."""
    project = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
    (metadata := folder / "nimbus_cloud-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    with (metadata / "entry_points.txt").open("w") as file:
        for group, names in project["entry-points"].items():
            lines = (f"{name} = {target}" for name, target in names.items())
            print(f"[{group}]", *lines, sep="\n", file=file)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PACKAGE)
        patch.syspath_prepend(folder)
        registry._plug_ins.cache_clear()
        try:
            yield
        finally:
            registry._plug_ins.cache_clear()


def config_with(folder, pools, **more):
    """Read a config as the server would, with a cluster at home for these pools to join."""
    home = {"engine": "slurm", "country": "GB"}
    pools = {name: {"joins": "home", "max_gpus": 8} | keys for name, keys in pools.items()}
    keys = {"server": {"store": "store", "country": "GB"}, "pools": {"home": home} | pools} | more
    return check_config(json.dumps(keys), folder / "burstlane.yaml")


class Nimbus:
    pool = "london"

    def __init__(self, folder):
        from nimbus_cloud import sdk

        self.outside_calls = [(sdk.Account, "call")]
        self._folder, self._accounts = folder, sdk.ACCOUNTS
        london = {"cloud": "nimbus", "region": "thames", "nimbus": {"account": "lab"}}
        self._config = config_with(folder, {self.pool: london})
        self.reset()

    def reset(self):
        self._accounts.clear()
        self._account = self._accounts["lab"]

    def cloud(self, installation="ours"):
        return cloud_of(self._config, self.pool, self._folder, installation)

    def billing(self):
        machines = [("machine", node) for node in self._account.machines]
        return machines + [("disk", node) for node in self._account.disks]

    def user_data(self, node):
        return self._account.machines[node]["user_data"]

    def sell_out(self, after=0):
        self._account.stock = len(self._account.machines) + after

    def limit_quota(self, machines):
        self._account.quota = machines

    def reclaim(self, node):
        del self._account.machines[node]

    def strand(self, node):
        self._account.disks[node] = self._account.machines.pop(node)

    def throttle(self, is_on):
        self._account.failure = "throttled" if is_on else None

    def deny(self, is_on):
        self._account.failure = "denied" if is_on else None

    def settle(self):
        pass


@contextmanager
def harness(folder):
    with installed(folder):
        yield Nimbus(folder)
