"""This module puts the sandbox behind the cloud Protocol."""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from burstlane.clouds.cloud import (
    ANY_INSTALLATION,
    Finding,
    Launch,
    LaunchRefusedError,
    Leftover,
    Machine,
)
from burstlane.clouds.sandbox.account import (
    REHEARSAL,
    Record,
    SandboxAccount,
    VirtualMachine,
    prices_until,
)
from burstlane.clouds.sandbox.commands import commands_for
from burstlane.clouds.sandbox.market import SandboxMarket
from burstlane.clouds.sandbox.trace import read_trace
from burstlane.model.config.config import Config
from burstlane.model.fleet import Offer
from burstlane.model.providers.sandbox import SandboxPool
from burstlane.system.detached import reap_children
from burstlane.system.json_files import read_json, write_json


class SandboxCloud:
    """This rents out simulated machines. `Cloud` describes its methods."""

    poll_s: float = 0

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        self._name, self._pool, self._currency = (
            pool,
            config.pool_as(pool, SandboxPool),
            config.currency,
        )
        self._installation = installation
        self._account = SandboxAccount(home)
        self._ended: dict[str, Machine | None] = {}
        trace = read_trace(self._pool.spot_trace.path) if self._pool.spot_trace else None
        timed = trace or any(offer.spot_prices for offer in self._pool.offers)
        self._market = SandboxMarket(pool, self._pool, trace, self._epoch() if timed else 0)

    def offers(self) -> Sequence[Offer]:
        return self._market.offers(time.time())

    def launch(self, launch: Launch) -> Sequence[Machine]:
        offer, now = launch.offer, time.time()
        gang = [self._account.machine(boot["node"]) for boot in launch.boots]
        if not (gang[0].path / "record.json").exists():
            if now >= launch.boots[0]["lease_end"] - launch.boots[0]["drain_s"]:
                raise LaunchRefusedError("expired", "the lease ran out before the launch")
            live = [
                self._account.machine(listed.id)
                for listed in self.machines()
                if listed.ended_at is None
            ]
            running = Counter(machine.record["offer"] for machine in live)
            self._market.check_launch(offer, len(gang), running, now)
        for machine, boot in zip(gang, launch.boots, strict=True):
            machine.path.mkdir(parents=True, exist_ok=True)
            record = Record(
                id=boot["node"],
                pool=self._name,
                offer=offer.key,
                type=offer.type,
                market=offer.market,
                price=offer.price,
                prices=self._market.prices(offer, now),
                disk_price=offer.disk_price,
                currency=self._currency,
                tags=launch.tags,
                started_at=now,
                boot_s=offer.boot_s,
                notice_s=self._pool.notice,
                reclaim_at=self._market.reclaim_time(offer, boot["node"], now),
                attempts_dir=boot["attempts_dir"],
            )
            if self._pool.boot_command and self._pool.kill_command:
                # The whole machine: the offer in a launch lacks what the cluster keeps back.
                shape = next(
                    (listed.shape for listed in self.offers() if listed.key == offer.key),
                    offer.shape,
                )
                words = (self._pool.boot_command, self._pool.kill_command)
                record["commands"] = commands_for(*words, boot["node"], shape, machine.path)
            write_json(machine.path / "boot.json", boot, replace=False)
            write_json(machine.path / "record.json", record, replace=False)
            machine.spawn_once(["burstlane.clouds.sandbox.machine"])
        return [_describe(machine) for machine in gang]

    def machines(self) -> Sequence[Machine]:
        reap_children()
        found = []
        for machine in self._account.machines():
            name = machine.path.name
            if name in self._ended:
                described = self._ended[name]
            else:
                record = machine.record
                ours = self._installation in (ANY_INSTALLATION, record["tags"].get("installation"))
                described = _describe(machine) if ours and record["pool"] == self._name else None
                if described is None or described.ended_at is not None:
                    self._ended[name] = described
            if described:
                found.append(described)
        return found

    def terminate(self, machine: str) -> None:
        found = self._account.machine(machine)
        if (found.path / "record.json").exists():
            found.power_off("released")

    def renew(self, machine: str, lease_end: float) -> None:
        """Do nothing. A machine is its supervisor's process and ends with it, so there is no
        reaper.
        """

    def leftovers(self) -> Sequence[Leftover]:
        return ()

    def remove(self, leftover: Leftover) -> None:
        """Do nothing, because its machines have no parts that could outlive them."""

    def check(self) -> Sequence[Finding]:
        return [Finding("credentials", "ok", f"None are needed. {REHEARSAL}")]

    def _epoch(self) -> float:
        """Return the pool's first start, so that a trace or a price list plays on after a
        restart.
        """
        self._account.root.mkdir(parents=True, exist_ok=True)
        file = self._account.root / f"{self._name}.epoch"
        write_json(file, time.time(), replace=False)
        return float(read_json(file))


def _describe(machine: VirtualMachine) -> Machine:
    record, end = machine.record, machine.end() or (None, None)
    name = record["id"]
    prices = tuple(prices_until(record, end[0] or time.time())) if record.get("prices") else ()
    about = (record["tags"], record["price"], record["started_at"])
    return Machine(name, name, *about, end[0], end[1], prices=prices)
