"""This module simulates a cloud that misbehaves, whose machines keep their own leases."""

from collections import Counter
from contextlib import contextmanager

from burstlane.clouds.cloud import (
    CloudError,
    LaunchRefusedError,
    Machine,
    ThrottledError,
)
from burstlane.clouds.sandbox.market import SandboxMarket
from tests.support.policy import HOUR

_SYNC_S = 20


class Vm:
    """This is one rented machine, which ends itself with its lease as a supervisor would."""

    def __init__(self, world, launch, boot, prices):
        self.world, self.name, self.offer, self.tags = (
            world,
            boot["node"],
            launch.offer,
            launch.tags,
        )
        self.engine = world.engine_of(self.offer.pool)
        self.started_at, self.ended_at, self.end_reason = world.now, None, None
        self.lease_end, self.drain_s = boot["lease_end"], boot["drain_s"]
        self.rented_at = world.promises.rented_at(self.name)
        self.tagged_lease_end, self.prices = self.lease_end, prices
        faults, draw = world.faults, world.draw
        self.up_at = world.now + self.offer.boot_s + draw.uniform(0, 10)
        self.listed_at = world.now + (draw.uniform(5, 200) if faults.strikes("listed late") else 0)
        self.joins = not faults.strikes("never joins")
        self.draining, self.reclaimed_at, self.missed = None, None, False
        self._synced_at, self._told, self._sealed = 0, False, False

    @property
    def is_up(self):
        return self.joins and self.ended_at is None and self.world.now >= self.up_at

    @property
    def ends_by_itself_at(self):
        """Return when it ends if it never hears from the server again."""
        return self.ended_at or max(min(self.lease_end, self.reclaimed_at or 2e9), self.started_at)

    def cost(self, since, until):
        """Return what the machine has cost, in millionths."""
        since, prices = max(since, self.started_at), self.prices or [(0, self.offer.price)]
        ends = [*(at for at, _ in prices[1:]), until]
        return sum(
            (price + self.offer.disk_price) * max(min(end, until) - max(begin, since), 0) / HOUR
            for (begin, price), end in zip(prices, ends, strict=True)
        )

    def end(self, reason, at=None):
        if self.ended_at is None:
            self.ended_at, self.end_reason = at or self.world.now, reason
            self.engine.machine_ended(self.name)

    def advance(self):
        now, engine = self.world.now, self.engine
        if now >= self.ends_by_itself_at:
            self.end(
                "lease" if self.ends_by_itself_at >= self.lease_end else "reclaimed",
                self.ends_by_itself_at,
            )
        if not self.is_up:
            return
        due_s = min(_SYNC_S, (self.lease_end - self.drain_s - now) / 6)
        if not self.draining and now >= self._synced_at + due_s:
            self._sync()
        if not self.draining and (self.reclaimed_at or now >= self.lease_end - self.drain_s):
            self.draining = "reclaimed" if self.reclaimed_at else "lease"
        if self.draining and not self._told:
            self._sync()
        if self.draining and not engine.drain(self.name, self.draining):
            self.end(self.draining)

    def _sync(self):
        if lease := self.world.server.sync(self.name, self.draining, sealed=self._sealed):
            self._sealed |= lease.seal
            self._synced_at, self._told = self.world.now, bool(self.draining)
            if not self.draining and lease.lease_end >= self.lease_end:
                self.lease_end, self.drain_s = lease.lease_end, lease.drain_s

    def described(self):
        until = self.ended_at or self.world.now
        prices = tuple(point for point in self.prices if point[0] <= until)
        times = (self.started_at, self.ended_at, self.end_reason, self.tagged_lease_end)
        return Machine(self.name, self.name, self.tags, self.offer.price, *times, prices=prices)


class Cloud:
    """This cloud has the faults that the seed draws for it."""

    poll_s = 2

    def __init__(self, world, name, pool):
        self.world, self.market = world, SandboxMarket(name, pool, epoch=world.now)
        self.vms, self._notice_s, self._dry_until = {}, pool.notice, {}

    def live(self):
        return [vm for vm in self.vms.values() if vm.ended_at is None]

    def advance(self):
        world = self.world
        if world.faults.strikes("zone reclaimed"):
            zone = world.draw.choice(self.market.zones())
            self._dry_until[zone] = world.now + world.draw.uniform(0, 120)
            for vm in self.live():
                if (vm.offer.market, vm.offer.zone) == ("spot", zone):
                    vm.reclaimed_at = vm.reclaimed_at or world.now + self._notice_s
        if self.live() and world.faults.strikes("rented node lost"):
            world.draw.choice(self.live()).end("lost")
        for vm in self.live():
            vm.advance()

    def offers(self):
        return self.market.offers(self.world.now)

    def launch(self, launch):
        with self._call():
            if launch.boots[0]["node"] not in self.vms:
                self._check_stock(launch.offer, len(launch.boots))
                prices = self.market.prices(launch.offer, self.world.now)
                for boot in launch.boots:
                    self.vms[boot["node"]] = Vm(self.world, launch, boot, prices)
                    self.world.note("launched", boot["node"], launch.offer.key)
            return [self.vms[boot["node"]].described() for boot in launch.boots]

    def machines(self):
        with self._call():
            listed = [vm for vm in self.vms.values() if self.world.now >= vm.listed_at]
            for vm in listed:
                vm.missed = not vm.missed and self.world.faults.strikes("missing from a listing")
            return [vm.described() for vm in listed if not vm.missed]

    def renew(self, machine, lease_end):
        with self._call():
            self.vms[machine].tagged_lease_end = lease_end

    def terminate(self, machine):
        with self._call():
            self.vms[machine].end("released")

    def leftovers(self):
        return ()

    def _check_stock(self, offer, count):
        now = self.world.now
        dry = offer.market == "spot" and now < self._dry_until.get(offer.zone, 0)
        if dry or self.world.faults.strikes("sold out"):
            raise LaunchRefusedError("no-capacity", "sold out")
        self.market.check_launch(offer, count, Counter(vm.offer.key for vm in self.live()), now)

    @contextmanager
    def _call(self):
        faults = self.world.faults
        if faults.strikes("throttled"):
            raise ThrottledError("too many requests")
        with self.world.server.outside_call():
            yield
        if faults.strikes("cloud times out after succeeding"):
            raise CloudError("timed out")
