"""This module checks the seven promises.

They are judged by the seed's own input and by what really happens in the simulated world. Only
transfers are taken from the product's own ledger.
"""

import json
from collections import Counter

from tests.simulation.waits import overdue_tasks
from tests.support.policy import HOUR, START

FEBRUARY = START + 31 * 24 * HOUR
_MONTHS = {"2026-01": (0, FEBRUARY), "2026-02": (FEBRUARY, 2e9)}
_COUNTRIES_IN = {"uk-only": {"GB"}, "uk-or-eu": {"GB", "FR"}}
# Each ledger row is rounded to a millionth.
_ROUNDING = 50
_OVERDUE_S = 60


class BrokenPromiseError(AssertionError):
    """The product has broken one of the seven promises."""

    def __init__(self, number, what):
        super().__init__(f"promise {number} is broken: {what}")
        self.number = number


def require(holds, number, what):
    if not holds:
        raise BrokenPromiseError(number, what)


class Promises:
    """This class watches one seed's world, and raises when a promise is broken."""

    def __init__(self, world, rows):
        """`rows` is a connection of its own to the database, so it sees only what is committed."""
        self.world, self._rows, self._placed, self.checks = world, rows, 0, 0
        self.paused, self._saved_by, self._overdue_since = set(), set(), {}
        self._displaced = set()
        self._checkpoints, self._restored_by = {}, {}
        # A cluster may begin a run just as its task is cancelled. The manual excepts that.
        self._ended_tasks = set()
        self._version, self._fares, self._settled, self._ended = None, [], set(), {}

    def check(self):
        """Check the promises. It is called after every turn of the loop, outside call and tick."""
        self.checks += 1
        self._tiers()
        self._caps_and_quotas()
        self._one_owner_each()
        [[version]] = self._ask("PRAGMA data_version")
        if version != self._version:
            self._version = version
            self._fares = self._ask(
                "SELECT team, month, workload, amount FROM ledger WHERE kind = 'transfer'"
            )
            self._ended_tasks = {
                task for (task,) in self._ask("SELECT id FROM tasks WHERE NOT live")
            }
            self._results()
            self._accepted_work()
            self._books()
            self._pauses()
        self._budgets()
        self._waits()

    def committed(self, execution):
        newest = self._restored_by[execution.task]
        require(newest is execution, 4, f"{execution.attempt} wrote over {newest.attempt}")
        self._checkpoints[execution.task] = execution.done_s
        self._saved_by.add(execution.attempt)

    def restored(self, execution):
        saved_s, found_s = self._checkpoints.get(execution.task, 0), execution.done_s
        require(found_s == saved_s, 4, f"{execution.attempt} found {found_s}s of {saved_s}s saved")
        self._restored_by[execution.task] = execution

    def rented_at(self, node):
        """Return when a node was rented, by the server's clock."""
        rows = self._ask("SELECT data ->> 'rented_at' FROM nodes WHERE id = ?", node)
        require(rows, 2, f"{node} is launched before its lease is written down")
        return rows[0][0]

    def unfinished(self):
        world = self.world
        live = [f"{name} (rows)" for table in ("workloads", "nodes") for name in self._live(table)]
        live += [vm.name for vm in world.vms()] + [
            execution.attempt for execution in world.running()
        ]
        return live + [f"{node} (cluster)" for node in getattr(world.engine, "rented", ())]

    def at_the_end(self):
        require(not self.unfinished(), 5, f"these are left: {', '.join(self.unfinished())}")
        booked = self._ask("SELECT total(amount) FROM ledger WHERE kind IN ('rental', 'storage')")
        vms = self.world.vms(ended=True)
        billed = sum(vm.cost(0, vm.ended_at) for vm in vms)
        close = abs(booked[0][0] - billed) <= _ROUNDING * len(vms)
        require(close, 6, f"{booked[0][0]:.0f} millionths are booked, and {billed:.0f} billed")

    def _tiers(self):
        world = self.world
        for execution in world.executions[self._placed :]:
            for member in execution.members:
                vm = world.vm(member.node)
                pool = world.given["pools"][vm.offer.pool if vm else "home"]
                for name in self._datasets_of(execution.planned):
                    tier = world.given["datasets"][name]["tier"]
                    inside = pool.get("on_prem") or pool["country"] in _COUNTRIES_IN.get(tier, ())
                    where = f"{name} ({tier}) is on {member.node}, in {pool['country']}"
                    require(tier == "open" or inside, 1, where)
        self._placed = len(world.executions)

    def _datasets_of(self, planned):
        own, planned_workloads = planned.spec["datasets"], self.world.accepted.values()
        earlier = [
            other
            for other in planned_workloads
            if other.spec["name"] in planned.spec.get("after", ())
        ]
        inherited = [name for stage in earlier for name in self._datasets_of(stage)]
        return [*(self.world.given["datasets"] if own is None else own), *inherited]

    def _caps_and_quotas(self):
        world, held = self.world, Counter()
        for name, cloud in world.clouds.items():
            gpus = sum(vm.offer.shape.gpus for vm in cloud.live())
            require(
                gpus <= world.given["pools"][name]["max_gpus"],
                2,
                f"{gpus} GPUs are rented in {name}",
            )
        for execution, _ in self._members():
            if not (world.engine.shared and execution.task in self._ended_tasks):
                held[execution.planned.spec["team"]] += execution.order.needs.gpus
        for name, gpus in held.items():
            team = world.given["teams"][name]
            most = (team["gpu_quota"] or gpus) + team.get("borrow", 0)
            require(gpus <= most, 2, f"team {name} holds {gpus} GPUs, and may hold {most}")

    def _budgets(self):
        """Check that no budget would break, even if the server died now and every lease ran out."""
        world, worst = self.world, Counter()
        for vm in world.vms(ended=True):
            for month, (first, last) in _MONTHS.items():
                # The manual excepts the time by which the server's clock was ahead at the launch.
                cost = vm.cost(max(first, vm.rented_at), min(vm.ends_by_itself_at, last))
                for payer in (vm.tags["team"], "everyone"):
                    worst[payer, month] += cost
                worst[vm.tags["job_id"], None] += cost
        for team, month, workload, amount in self._fares:
            for key in ((team, month), ("everyone", month), (workload, None)):
                worst[key] += amount
        limits = {name: team["budget"] for name, team in world.given["teams"].items()}
        limits |= {name: planned.spec.get("max_cost") for name, planned in world.accepted.items()}
        limits["everyone"] = world.given["budget"]
        for (payer, month), cost in worst.items():
            if (limit := limits.get(payer)) is not None:
                over = f"{payer} may come to spend {cost / 1e6:.4f} of {limit} ({month})"
                require(cost <= limit * 1e6 + _ROUNDING, 2, over)

    def _one_owner_each(self):
        gpus, tasks = Counter(), Counter()
        for execution, member in self._members():
            tasks[execution.task, member.spec["rank"]] += 1
            for device in member.spec["env"].get("CUDA_VISIBLE_DEVICES", "").split(","):
                gpus[member.node, device] += bool(device)
        for kind, counts in (("is booked twice", gpus), ("runs twice", tasks)):
            for which, count in counts.items():
                require(count <= 1, 3, f"{which} {kind}")

    def _members(self):
        """Return the live members, other than those that a cluster has lost touch with or is
        ending.
        """
        return [
            (execution, member)
            for execution in self.world.running()
            for member in execution.members
            if member.alive and not member.strayed
        ]

    def _results(self):
        won = self._ask("SELECT id FROM attempts WHERE data ->> 'outcome' = 'succeeded'")
        finished = {execution.attempt for execution in self.world.executions if execution.finished}
        for task, count in Counter(name.rpartition(".")[0] for (name,) in won).items():
            require(count == 1, 3, f"{task} has {count} results")
        for (name,) in won:
            require(name in finished, 4, f"{name} counts as done, and did not finish")

    def _accepted_work(self):
        world, states = self.world, dict(self._ask("SELECT id, state FROM workloads"))
        if missing := world.acknowledged - states.keys():
            letters = self._ask("SELECT data FROM inbox WHERE kind = 'Submitted'")
            missing -= {json.loads(data)["job"]["id"] for (data,) in letters}
            require(not missing, 4, f"{sorted(missing)} were accepted, and are gone")
        for name, state in states.items():
            if name in self._ended:
                require(state == self._ended[name], 3, f"{name} has ended twice")
            elif state in ("succeeded", "failed", "cancelled"):
                self._ended[name] = state
                self._check_ending(name, state)

    def _check_ending(self, name, state):
        world, planned = self.world, self.world.accepted[name]
        if state == "succeeded" and "kind" not in planned.spec:
            done = {
                execution.task
                for execution in world.executions
                if execution.finished and execution.planned is planned
            }
            require(len(done) == planned.spec["shards"], 4, f"{name} succeeded with work undone")
        elif not self._may_end_so(name, state):
            [[why]] = self._ask("SELECT data ->> 'message' FROM workloads WHERE id = ?", name)
            # As the manual says: that often, the task itself is taken to be the cause.
            [[tries]] = self._ask("SELECT count(*) FROM attempts WHERE workload = ?", name)
            excused = tries >= 10 and "lost 10 times in a row" in (why or "")
            require(excused, 4, f"{name} ended {state}: {why}")

    def _may_end_so(self, name, state):
        world, planned = self.world, self.world.accepted[name]
        others = world.accepted.items()
        if state == "cancelled" and name in world.cancelled:
            return True
        if "kind" in planned.spec:  # One of a service's versions gives way to the other.
            versions = sum(other.spec["name"] == planned.spec["name"] for _, other in others)
            return versions > 1 and state != "failed"
        earlier = [
            key for key, other in others if other.spec["name"] in planned.spec.get("after", ())
        ]
        states = dict(self._ask("SELECT id, state FROM workloads"))
        return (state == "failed" and planned.fails) or any(
            states.get(stage) in ("failed", "cancelled") for stage in earlier
        )

    def _waits(self):
        """Check that no job, paused or not, is kept waiting past its lane's limit without cause."""
        world, since = self.world, {}
        if "delay_cost" in world.given["lanes"][0] and not world.faults.on and world.server.is_up:
            for task, words in overdue_tasks(world, self.paused):
                # The server may have yet to take its turn, so only a wait that goes on counts.
                since[task] = self._overdue_since.get(task, world.now)
                require(world.now - since[task] < _OVERDUE_S, 7, words)
        self._overdue_since = since

    def _pauses(self):
        """Check that a paused job has saved new work, so that it can't be paused for ever."""
        if "delay_cost" not in self.world.given["lanes"][0]:
            return
        # A lender or a service may displace a job too, whatever it has saved. That keeps no room.
        may_displace = self.world.given["teams"]["x"].get("borrow") or any(
            planned.spec.get("kind") == "service" for planned in self.world.accepted.values()
        )
        stopped = self._ask(
            "SELECT attempts.id, tasks.data ->> 'kept_room' FROM attempts "
            "JOIN tasks ON tasks.id = attempts.data ->> 'task' "
            "WHERE attempts.data ->> 'stop_reason' = 'displaced' AND attempts.id IN "
            "(SELECT details ->> 'attempt' FROM audit WHERE action = 'pause')"
        )
        for name, room in stopped:
            if name not in self._displaced and (room or not may_displace):
                self.paused.add(name)
                require(name in self._saved_by, 7, f"{name} is paused unsaved")
            self._displaced.add(name)

    def _books(self):
        for (name,) in self._ask("SELECT id FROM nodes WHERE NOT live"):
            vm = self.world.vm(name)
            if name in self._settled or (vm and not vm.ended_at):
                continue
            self._settled.add(name)
            query = "SELECT total(amount) FROM ledger WHERE node = ? AND kind != 'transfer'"
            [[booked]], billed = self._ask(query, name), vm.cost(0, vm.ended_at) if vm else 0
            unequal = f"{name} is booked at {booked:.0f} millionths, and billed at {billed:.0f}"
            require(abs(booked - billed) <= _ROUNDING, 6, unequal)

    def _live(self, table):
        return [name for (name,) in self._ask(f"SELECT id FROM {table} WHERE live")]

    def _ask(self, query, *values):
        return self._rows.execute(query, values).fetchall()
