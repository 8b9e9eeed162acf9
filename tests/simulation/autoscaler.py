"""This module simulates a managed cluster's autoscaler, behind the cloud Protocol.

Its nodes come one at a time or never, and stay on the bill for a while after they are released.
"""

from dataclasses import replace

from burstlane.clouds.cloud import LaunchRefusedError
from burstlane.clouds.gangs import LaunchPendingError
from tests.simulation.cloud import Cloud, Vm

PROVISION_TIMEOUT_S, GANG_WAIT_S = 60, 30


class ClusterVm(Vm):
    """This node learns its lease only from its Jobs' deadlines, and can't end itself."""

    def __init__(self, world, launch, boot, prices):
        super().__init__(world, launch, boot, prices)
        self.up_at = self.listed_at = world.now
        self.released_at, self._kept_s = None, world.draw.choice([0, 10, 60])

    @property
    def is_up(self):
        return super().is_up and self.released_at is None

    @property
    def ends_by_itself_at(self):
        """Return when it is emptied at the latest. The manual excepts the time after that."""
        ends = (self.lease_end, self.reclaimed_at, self.released_at, self.ended_at)
        return max(min(at for at in ends if at is not None), self.started_at)

    def release(self, at=None):
        if self.released_at is None:
            self.released_at = at or self.world.now
            self.engine.machine_ended(self.name)

    def advance(self):
        now, self.lease_end = self.world.now, self.tagged_lease_end
        if now >= self.lease_end:
            self.release(max(self.lease_end, self.started_at))
        if self.reclaimed_at and now >= self.reclaimed_at:
            self.end("reclaimed")
        elif self.released_at is not None and now >= self.released_at + self._kept_s:
            self.end("released")
        elif now >= self.lease_end - self.drain_s:
            self.engine.drain(self.name, "lease")
        elif self.is_up and now >= self._synced_at + 10:
            self._synced_at = now
            self.world.server.link_is_up(self.name)

    def described(self):
        leaving = "lease" if self.world.now >= self.lease_end else None
        return replace(super().described(), leaving="reclaimed" if self.reclaimed_at else leaving)


class Autoscaler(Cloud):
    """A launch here stays undecided until all its nodes have come, or it is given up."""

    def __init__(self, world, name, pool):
        super().__init__(world, name, pool)
        self._claims, self._refusals = {}, {}

    def advance(self):
        world = self.world
        for name, (launch, boot, _, comes_at) in self._claims.items():
            is_wanted = launch.boots[0]["node"] not in self._refusals
            if name not in self.vms and is_wanted and comes_at <= world.now < boot["lease_end"]:
                self.vms[name] = ClusterVm(world, launch, boot, ())
                world.note("brought", name, launch.offer.key)
        super().advance()

    def launch(self, launch):
        world, names = self.world, [boot["node"] for boot in launch.boots]
        with self._call():
            for boot in launch.boots:
                if boot["node"] not in self._claims:
                    takes_s = launch.offer.boot_s + world.draw.uniform(0, 10)
                    comes_at = 2e9 if world.faults.strikes("sold out") else world.now + takes_s
                    self._claims[boot["node"]] = launch, boot, world.now, comes_at
            come = [self.vms[name] for name in names if name in self.vms]
            if refusal := self._refusals.get(names[0]) or self._refusal(launch, come):
                self._refusals[names[0]] = refusal
                for vm in come:
                    vm.release()
                undone = [replace(vm.described(), ended_at=None) for vm in come]
                raise LaunchRefusedError(*refusal, undone)
            if len(come) < len(names):
                raise LaunchPendingError("The cluster is still bringing it.")
            return [vm.described() for vm in come]

    def renew(self, machine, lease_end):
        with self._call():
            if self.vms[machine].released_at is None:
                self.vms[machine].tagged_lease_end = self.vms[machine].lease_end = lease_end

    def terminate(self, machine):
        with self._call():
            self.vms[machine].release()

    def _refusal(self, launch, come):
        now, boot = self.world.now, launch.boots[0]
        if now >= boot["lease_end"] - boot["drain_s"]:
            return "expired", "the lease ran out"
        if any(vm.ended_at or vm.released_at for vm in come):
            return "no-capacity", "a node ended during its launch"
        waits = [(self._claims[boot["node"]][2], PROVISION_TIMEOUT_S)]
        waits += [(vm.started_at, GANG_WAIT_S) for vm in come]
        if len(come) < len(launch.boots) and any(now > since + most for since, most in waits):
            return "no-capacity", "no node came"
        return None
