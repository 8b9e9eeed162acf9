"""This module simulates an attempt as its supervisors run it, with the real manifests, results and
reports.
"""

from burstlane.storage.manifests import ManifestLog, SupersededError
from burstlane.supervisor.attempt.results import save_result

_LOAD_S = 10
# A supervisor whose command has ended waits only so long for the server.
_LINGER_S = 2


class Member:
    """A member is one simulated supervisor, on one node."""

    def __init__(self, world, spec, node):
        self.world, self.spec, self.node = world, spec, node
        self.engine = world.engine_of(spec["env"]["BURSTLANE_POOL"])
        self.reports, self._unheard = [], []
        self.ended_at = None
        self.stop = None  # why, and when it will have saved
        # From the server and its engine, but not from the store: now, and ever.
        self.cut_off = self.strayed = False

    @property
    def alive(self):
        return self.ended_at is None

    @property
    def exit(self):
        return next((report for report in self.reports[-1:] if report["kind"] == "exit"), None)

    def report(self, kind, *, told=True, **values):
        report = {"number": len(self.reports) + 1, "at": self.world.now, "kind": kind, **values}
        self.reports.append(report)
        self._unheard += [report] if told else []

    def finish(self, code, stopped=None):
        # Only its cluster knows why it sent a signal.
        told = not (self.engine.shared and stopped == "preempted")
        self.report("exit", told=told, code=code, stopped=stopped)
        save_result(self.world.store, self.spec, self.reports)
        self.ended_at = self.world.now

    def die(self):
        if self.alive:
            self.ended_at, self._unheard = self.world.now, []

    def signal(self, reason):
        if self.alive and not self.stop:
            self.stop = reason, self.world.now + self.world.draw.uniform(0, self.spec["grace_s"])

    def send(self):
        there = self.alive or self.world.now <= self.ended_at + _LINGER_S
        if self._unheard and there and not self.cut_off and self.world.server.is_up:
            self.world.post(self.spec["attempt"], self.spec["rank"], self._unheard)
            self._unheard = []


class Execution:
    """An execution is what really happens when an engine runs an attempt."""

    def __init__(self, world, order, nodes):
        self.world, self.order, first = world, order, order.members[0]
        self.attempt, self.task = first["attempt"], first["attempt"].rpartition(".")[0]
        self.planned = world.accepted[self.attempt.partition(".")[0]]
        self.kind = self.planned.spec.get("kind", "job")
        self.members = [Member(world, *pair) for pair in zip(order.members, nodes, strict=True)]
        self.ran_s = self.done_s = self._saved_s = 0
        self.began_at, self.finished, self.ready = world.now, False, False
        self._log = ManifestLog(world.store, first["checkpoints"])
        self._saves = self.planned.spec.get("checkpoint") == "auto"
        world.executions.append(self)
        world.note("began", self.attempt, *nodes)
        for member in self.members:
            if member.engine.shared:
                member.report("placed", nodes=nodes)
            member.report("started")
        if self._saves:
            self._restore()

    @property
    def alive(self):
        return any(member.alive for member in self.members)

    def advance(self, seconds):
        world, living = self.world, [member for member in self.members if member.alive]
        if len(living) == len(self.members) and not any(member.stop for member in living):
            self._work(seconds)
        for member in (member for member in living if member.alive):
            if member.stop and world.now >= member.stop[1]:
                if member is self.members[0]:
                    self._save()
                # As trainers do, it exits cleanly when it is told to stop.
                member.finish(0, member.stop[0])
            elif not member.stop and len(living) < len(self.members) and world.draw.random() < 0.3:
                member.finish(1)  # It has noticed that a peer is gone.
        for member in self.members:
            member.send()

    def _work(self, seconds):
        self.ran_s, self.done_s = self.ran_s + seconds, self.done_s + seconds
        if self.kind == "worker":
            self.world.traffic.take_messages(seconds)
        elif self.kind == "service" and not self.ready and self.ran_s >= _LOAD_S:
            self.ready = True
            self.members[0].report("ready", url=f"http://127.0.0.1:{len(self.world.executions)}")
        elif self.kind == "job" and self.done_s >= self.planned.takes_s:
            self.finished = not self.planned.fails
            for member in self.members:
                member.finish(3 if self.planned.fails else 0)
        elif self.done_s >= self._saved_s + self.planned.saves_every_s:
            self._save()

    def _restore(self):
        try:
            self._log.claim(self.order.members[0]["number"])
        except SupersededError:
            return
        newest = next(iter(self._log.history()), None)
        self.done_s = self._saved_s = newest.body["done_s"] if newest else 0
        self.world.promises.restored(self)

    def _save(self):
        if not self._saves or self.done_s == self._saved_s:
            return
        try:
            self._log.commit(self.order.members[0]["number"], {"done_s": self.done_s})
        except SupersededError:
            self.world.faults.struck["fenced off"] += 1
            return
        self._saved_s = self.done_s
        self.world.promises.committed(self)
        steps = {"step": int(self.done_s), "total_steps": int(self.planned.takes_s) + 1}
        self.members[0].report("checkpoint", size=10**9, stall_s=0.5, **steps)
