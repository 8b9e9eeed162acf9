"""Running a plan on a real server, and striking its nodes."""

import itertools
import shlex
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from burstlane.client import Client
from burstlane.clouds.sandbox.account import SandboxAccount
from burstlane.model.errors import InputError, NotFoundError
from tests.differential.comparing import differences, results_in
from tests.differential.plans import SCRIPTS, Plan
from tests.support.live import until
from tests.support.policy import burst, home, offer

_PATIENCE_S = 900
_SAVED_BY_LINE = 12  # Every script has saved once by then.
_VARIABLES = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


@dataclass
class Outcome:
    plan: Plan
    problems: list
    pools: list  # Of each attempt.
    resumed: int  # How many attempts did not start from the beginning.
    results: dict
    log: str


class Site:
    """A server whose work runs on the sandbox's spot nodes. Several plans may run at once."""

    def __init__(self, live, shared=None):
        self.live, self._progress = live, (shared or live.folder) / "progress"
        self._progress.mkdir()
        self._progress.chmod(0o777)
        self._numbers = itertools.count()
        self._undisturbed, self._locks = {}, defaultdict(threading.Lock)

    def up(self):
        rented = burst(offer(), max_gpus=64, idle_timeout=5, notice=60)
        self.live.up(pools={"home": home(gpus=0), "london": rented})
        return self

    def check(self, plan):
        """Run a plan, and compare what it leaves with its script's undisturbed run."""
        expected, first_line = self._reference(plan.script)
        name, workload, results = self._run(plan)
        problems = differences(expected, results)
        if workload["state"] != "succeeded":
            problems = [f"it {workload['state']}"]
        attempts = workload["attempts"]
        starts = [self._lines(name, number)[:1] for number in range(2, len(attempts) + 1)]
        # To start afresh would give the right result too, and must not pass for resuming.
        for blow, attempt, start in zip(plan.blows, attempts, starts, strict=False):
            had_notice = blow.kind == "reclaim" and attempt["market"] == "spot"
            if had_notice and blow.after_lines >= _SAVED_BY_LINE and start == first_line:
                problems.append(f"all was lost to a reclaim after {blow.after_lines} lines")
        return Outcome(
            plan,
            problems,
            [attempt["pool"] for attempt in attempts],
            sum(start != first_line for start in starts),
            results,
            self._log(name) if problems else "",
        )

    def _reference(self, script):
        with self._locks[script]:
            if script not in self._undisturbed:
                name, workload, results = self._run(Plan(0, script))
                assert workload["state"] == "succeeded" and results, self._log(name)
                self._undisturbed[script] = results, self._lines(name, 1)[:1]
        return self._undisturbed[script]

    def _run(self, plan):
        script, name = SCRIPTS[plan.script], f"{plan.script}-{plan.seed}-{next(self._numbers)}"
        source = Path(__file__).with_name("scripts") / script.command.split()[0]
        # The progress goes to a file, where it is seen sooner than in the log.
        progress = shlex.quote(str(self._progress / name)) + ".$BURSTLANE_ATTEMPT"
        run = f"{sys.executable} {script.command} {'| tee' if plan.piped else '>'} {progress}"
        keys = {"gpus": 1, "market": "spot", **script.keys}
        keys["env"] = _VARIABLES | keys.get("env", {})
        file = self.live.write(name, {source.name: source.read_text()}, run=run, **keys)
        with Client(home=self.live.home) as client:
            self._before_submitting(plan)
            client.submit(file)
            for number, blow in enumerate(plan.blows, 1):
                if node := self._wait_for_moment(client, name, number, blow):
                    with suppress(NotFoundError):  # It has just been released.
                        self._strike(plan, blow, node)
            workload = client.wait(name, timeout=_PATIENCE_S)
            folder = self.live.folder / "downloads" / name
            if workload["state"] == "succeeded":
                client.outputs(name, folder)
        return name, workload, results_in(folder, script)

    def _wait_for_moment(self, client, name, number, blow):
        """Return the node of attempt `number` once it has come far enough, unless it ends first."""
        node, deadline = None, time.monotonic() + _PATIENCE_S
        for turn in itertools.count():
            assert time.monotonic() < deadline, self._log(name)
            lines = len(self._lines(name, number))
            if turn % 50 == 49 or (lines and not node):
                workload = client.workload(name)
                if workload["ended"] or len(workload["attempts"]) > number:
                    return None
                if lines and not node:
                    node = workload["attempts"][number - 1]["node"]
                    self._on_running()
            if lines >= blow.after_lines:
                break
            time.sleep(0.04)
        time.sleep(blow.delay_s)
        return node

    def _before_submitting(self, plan):
        pass

    def _on_running(self):
        pass

    def _strike(self, plan, blow, node):
        account, kills = SandboxAccount(self.live.home), blow.kind != "reclaim"
        if blow.kind != "kill":
            try:
                account.reclaim(node)
            except InputError:  # After several losses the job may have been moved off spot.
                kills = True
            time.sleep(blow.notice_s)
        if kills:
            account.machine(node).power_off("lost")

    def _lines(self, name, attempt):
        file = self._progress / f"{name}.{attempt}"
        return file.read_text().splitlines() if file.exists() else []

    def _log(self, name):
        with Client(home=self.live.home) as client:
            log = b"".join(chunk.data for chunk in client.logs(name)).decode(errors="replace")
            return f"{client.workload(name)}\n{log}"


class SlurmSite(Site):
    """A server whose jobs move between a real Slurm and a rented node, one at a time."""

    def __init__(self, cluster):
        super().__init__(cluster.live, cluster.shared)
        self._cluster, self._free_home = cluster, None

    def up(self):
        cluster = self._cluster
        rented = burst(offer(memory="8GB"), idle_timeout=1, notice=60, **cluster.burst)
        self.live.up(**cluster.config | {"pools": cluster.config["pools"] | {"london": rented}})
        return self

    def check(self, plan):
        outcome = super().check(plan)
        first, last = ("home", "london") if plan.move == "out" else ("london", "home")
        if not outcome.problems and (outcome.pools[0], outcome.pools[-1]) != (first, last):
            outcome.problems.append(f"it did not move {plan.move}, but ran on {outcome.pools}")
        return outcome

    def _before_submitting(self, plan):
        """Leave one of the cluster's nodes free, or none if the job is to start elsewhere."""
        client, lab = self.live.client, self._cluster.lab
        until(lambda: not client.nodes(), timeout=_PATIENCE_S, every=0.5)
        lab.reset()
        taken = 2 if plan.move == "home" else 1
        free_home = self._cluster.occupy(nodes=taken)
        self._free_home = free_home if plan.move == "home" else None

    def _on_running(self):
        if self._free_home:
            self._free_home()

    def _strike(self, plan, blow, node):
        if plan.move == "home":
            super()._strike(plan, blow, node)
        else:
            lab = self._cluster.lab
            lab.kill_node(node)
            # As the controller would by itself, after its timeout.
            lab.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=power")
