"""These checks of `doctor` run real jobs, which are called probes."""

import os
import re
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from burstlane.client import Client
from burstlane.client._api import Api
from burstlane.model.api.doctor import CheckView, ExamView, Level, ProbePool, finding
from burstlane.model.api.workloads import WorkloadView
from burstlane.model.errors import BurstlaneError

Found = TypeVar("Found")

_LISTEN = """
import os, socket
server = socket.create_server(("", 0))
host = os.environ.get("BURSTLANE_ADDRESS") or os.environ.get("MASTER_ADDR") or "127.0.0.1"
host, port = socket.gethostbyname(host), server.getsockname()[1]
socket.create_connection((host, port), 5).close()
print("listening at", host, port, flush=True)
while True:
    caller = server.accept()[0]
    try:
        caller.sendall(os.environ["WORD"].encode())
    except OSError:
        pass
    caller.close()
"""
_CALL = """
import os, socket
try:
    call = socket.create_connection((os.environ["HOST"], int(os.environ["PORT"])), 5)
except OSError as error:
    print("shut out:", error)
else:
    call.settimeout(60)  # A listener that is only slow must not pass for one out of reach.
    try:
        print("heard", call.recv(100).decode(errors="replace"))
    except ConnectionError as error:  # A proxy that enforces the policy accepts, and hangs up.
        print("shut out:", error)
"""
_ON_A_DIRECT_NODE = """
echo $WORD | tee "$BURSTLANE_CHECKPOINT_DIR/word" "$BURSTLANE_OUTPUT_DIR/word"
(. /etc/os-release && echo "saw $PRETTY_NAME")
if command -v nvidia-smi >/dev/null; then
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader | sed 's/^/saw /' || true
fi
"""
_SERIAL_LOG_WAIT_S = 30
_ISOLATION_FIXES = {
    "kubernetes": (
        "Kubernetes accepts a NetworkPolicy even where nothing enforces it. Install a network "
        "plugin that does, such as Calico or Cilium; keep the chart's policies on; and give each "
        "team its own namespace."
    ),
    "slurm": "Set `slurm.isolated_networks`, and install `burstlane slurm-prolog` on every node.",
    "local": "Set the pool's `isolation: bubblewrap`.",
}


class _UnfinishedError(BurstlaneError):
    """A probe did not get as far as an answer."""


class _StillWaitingError(_UnfinishedError):
    """A probe was never placed, so it says nothing about the pool."""


class Probes:
    """This runs probes as one team, and turns their outcomes into findings."""

    def __init__(
        self,
        client: Client,
        exam: ExamView,
        team: str,
        timeout_s: float,
        boot_logs: dict[str, str],
    ) -> None:
        self._boot_logs = boot_logs
        self._client, self._api = client, Api(client)
        self._exam, self._team, self._timeout_s = exam, team, timeout_s

    def job(self, pool: ProbePool, most: str) -> Iterator[CheckView]:
        """Run a job in the pool, and check that its log comes back and the audit log names it.

        On a burst pool, a `max_cost` of `most` gets the job a node of its own, which has to leave
        when the job ends.
        """
        name, check = pool["name"], "node" if pool["rented"] else "job"
        word, keys = os.urandom(6).hex(), dict[str, Any]()
        if pool["rented"]:
            keys = {"gpus": min(pool["gpus"], 1), "market": pool["market"], "max_cost": most}
        is_direct, booted = pool["engine"] == "direct", set[str]()
        if is_direct:
            keys["checkpoint"] = "auto"
        run = _ON_A_DIRECT_NODE if is_direct else "echo $WORD"
        try:
            with self._running(name, run, self._team, env={"WORD": word}, **keys) as probe:
                ended = self._ended(probe, booted, once=is_direct)
                if word not in self._log(probe):
                    raise _UnfinishedError("it ran, but its log did not reach the store")
            detail = "A job ran, and its log came back."
            if pool["rented"]:
                node = ended["attempts"][-1]["node"]
                self._until(
                    lambda: all(live["id"] != node for live in self._client.nodes()),
                    lambda: _UnfinishedError(f"{node} ran it, but has not left"),
                )
                cost = f"{self._client.workload(probe)['cost']} {self._exam['currency']}"
                detail = f"{node} joined, ran a job and left, for {cost}."
            if is_direct:
                detail += f" {self._proof_of_direct_node(probe, word)}"
        except BurstlaneError as error:
            if is_direct:
                self._fetch_boot_logs(booted)
            yield self._unfinished(check, name, error)
            return
        yield finding(check, name, "ok", detail)
        yield self._attribution(name, probe)

    def quota(self, team: str, gpus: int) -> CheckView:
        """Check with a dry run that the team is refused one GPU more than its quota."""
        workload = {"name": "doctor", "run": "true", "team": team, "datasets": []}
        reasons = set()
        for shape in ({"gpus": gpus + 1}, {"gpus": 1, "nodes": gpus + 1}):
            try:
                options = self._client.dry_run(workload | shape)[0]["options"]
            except BurstlaneError as error:  # It would be refused on submission.
                reasons |= set(re.findall(r"^  \S+: ([a-z-]+): ", str(error), re.MULTILINE))
                continue
            if any(option["verdict"] != "refused" for option in options):
                detail = f"Team {team} could have {gpus + 1} GPUs, over its quota of {gpus}."
                fix = "Check the team's `gpu_quota`, and run `burstlane up`."
                return finding("team-quota", None, "failure", detail, fix)
            reasons |= {option["reason"] for option in options}
        if "quota" in reasons:
            detail = f"Team {team} is refused {gpus + 1} GPUs, for its quota of {gpus}."
            return finding("team-quota", None, "ok", detail)
        detail = f"No pool could give team {team} {gpus + 1} GPUs, so its quota was not put to use."
        return finding("team-quota", None, "skipped", detail, "Try again with a lower `gpu_quota`.")

    def isolation(self, pool: ProbePool, other_user: str | None) -> CheckView:
        """Check that one team's job can't connect to another's.

        The job that listens first calls itself, to show that it can be reached at all.
        """
        name, ours, word = pool["name"], self._team, os.urandom(6).hex()
        theirs = next((team for team in self._exam["teams"] if team != ours), None)
        if why := pool["unprobed"]:
            return finding("isolation", name, "ok", f"No teams meet here. {why}")
        if theirs is None:
            fix = "Set `mode: enforce` on a second team."
            return finding("isolation", name, "skipped", "Only one team can submit.", fix)
        if pool["per_user"] and other_user is None:
            detail = "Slurm keeps Unix users apart, so the probe needs a second one."
            fix = "Run it with --other-user NAME, which needs `slurm.identity: trust`."
            return finding("isolation", name, "skipped", detail, fix)
        try:
            with self._running(name, _python(_LISTEN), ours, env={"WORD": word}) as listener:
                at = self._logged(listener, r"listening at (\S+) (\d+)")
                env = {"HOST": at[1], "PORT": at[2]}
                with self._running(name, _python(_CALL), theirs, other_user, env=env) as caller:
                    said = self._logged(caller, r"(heard|shut out:) (.*)\n")
                if self._client.workload(listener)["state"] != "running":
                    raise _UnfinishedError("the listener ended before it was called")
        except BurstlaneError as error:
            return self._unfinished("isolation", name, error, proves_nothing=True)
        if word in said[0]:
            detail = f"A job of team {theirs} connected to a job of team {ours}, at {at[1]}."
            return finding("isolation", name, "failure", detail, _ISOLATION_FIXES[pool["engine"]])
        detail = f"A job of team {theirs} could not reach a job of team {ours}."
        return finding("isolation", name, "ok", detail)

    def _attribution(self, pool: str, probe: str) -> CheckView:
        """Check that the audit log names the probe's actor, team and pool."""
        rows = {row["action"]: row for row in self._api.get("/audit", workload=probe)}
        actor, placed = self._api.get("/session")["actor"], rows.get("allocate", {})
        found = (rows.get("submit", {}).get("actor"), placed.get("team"), placed.get("pool"))
        if found == (actor, self._team, pool):
            detail = f"The log gives the probe to {actor}, team {self._team} and this pool."
            return finding("audit", pool, "ok", detail)
        detail = f"The log gives the probe to {found}, not to {(actor, self._team, pool)}."
        return finding("audit", pool, "failure", detail, "Run `burstlane audit verify`.")

    @contextmanager
    def _running(
        self, pool: str, run: str, team: str, user: str | None = None, **keys: Any
    ) -> Iterator[str]:
        """Submit a probe and yield its id. If it is still live afterwards, cancel it."""
        spec = {"name": "doctor", "run": run, "team": team, "datasets": [], "cpus": 0.1, "grace": 1}
        spec |= {"memory": "256MB", "duration": "1m", "timeout": 2 * self._timeout_s, **keys}
        probe = self._api.probe(spec, pool, user)
        try:
            yield probe
        finally:
            with suppress(BurstlaneError, TimeoutError):
                if not self._client.workload(probe)["ended"]:
                    self._client.cancel(probe)
                    self._client.wait(probe, self._timeout_s)

    def _proof_of_direct_node(self, probe: str, word: str) -> str:
        """Check that the probe's files came back, and return what it saw of its machine."""
        with TemporaryDirectory() as folder:
            names = self._client.outputs(probe, folder)
            if not any(word in Path(folder, name).read_text() for name in names):
                raise _UnfinishedError("it ran, but its output did not come back")
        if not self._client.workload(probe)["attempts"][-1]["checkpointed"]:
            raise _UnfinishedError("it ran, but its checkpoint was not stored")
        seen = "; ".join(re.findall(r"(?m)^saw (.+)", self._log(probe)))
        return f"Its checkpoint was stored and its output came back. It saw: {seen}."

    def _fetch_boot_logs(self, nodes: set[str]) -> None:
        """The server adds the cloud's serial log once a node has gone, so wait for that."""
        deadline = time.monotonic() + min(self._timeout_s, _SERIAL_LOG_WAIT_S)
        for node in sorted(nodes):
            log = self._api.get("/doctor/boot-log", node=node)
            while log and "serial log" not in log and time.monotonic() < deadline:
                time.sleep(0.5)
                log = self._api.get("/doctor/boot-log", node=node) or log
            if log:
                self._boot_logs[node] = log

    def _ended(self, probe: str, booted: set[str], *, once: bool) -> WorkloadView:
        """Wait for a probe to succeed, and add each node that is rented for it to `booted`.

        With `once`, a node that fails to start fails the probe, so that no other is rented.
        """

        def has_ended() -> str | None:
            nodes = [node for node in self._client.nodes() if node["tags"].get("job_id") == probe]
            booted.update(node["id"] for node in nodes if node["state"] != "launching")
            lost = booted - {node["id"] for node in nodes}
            workload = self._client.workload(probe)
            if once and lost and not (workload["ended"] or workload["attempts"]):
                raise _UnfinishedError(f"{min(lost)} was rented, and failed to start")
            return workload["ended"]

        def late() -> _UnfinishedError:
            if booted and not self._client.workload(probe)["attempts"]:
                return _UnfinishedError(f"{min(booted)} was rented, and did not join in time")
            return self._late(probe)

        self._until(has_ended, late)
        if (ended := self._client.workload(probe))["state"] != "succeeded":
            raise self._failed(ended)
        return ended

    def _logged(self, probe: str, pattern: str) -> re.Match[str]:
        """Wait until the probe's log matches `pattern`, and return the match."""

        def poll() -> re.Match[str] | None:
            workload = self._client.workload(probe)
            if not (found := re.search(pattern, self._log(probe))) and workload["ended"]:
                raise self._failed(workload)
            return found

        return self._until(poll, lambda: self._late(probe))

    def _until(self, poll: Callable[[], Found | None], late: Callable[[], Exception]) -> Found:
        """Poll until there is a result. At the timeout, raise the error that `late` makes."""
        deadline = time.monotonic() + self._timeout_s
        while not (found := poll()):
            if time.monotonic() > deadline:
                raise late()
            time.sleep(0.2)
        return found

    def _late(self, probe: str) -> _UnfinishedError:
        """Return the error for a probe that timed out, which depends on whether it was placed."""
        placed = self._client.workload(probe)["attempts"]
        words = f"no answer in {self._timeout_s:g}s: {self._client.why(probe)['summary']}"
        return _UnfinishedError(words) if placed else _StillWaitingError(words)

    def _failed(self, probe: WorkloadView) -> _UnfinishedError:
        said = self._log(probe["id"]).strip()[-200:]
        return _UnfinishedError(f"it {probe['state']}: {probe['message'] or ''} {said}")

    def _log(self, probe: str) -> str:
        return b"".join(chunk.data for chunk in self._client.logs(probe)).decode(errors="replace")

    def _unfinished(
        self, check: str, pool: str, error: BurstlaneError, *, proves_nothing: bool = False
    ) -> CheckView:
        """Return the finding for a probe that gave no answer. One that never ran is only
        a warning.
        """
        untried = isinstance(error, _StillWaitingError) or not isinstance(error, _UnfinishedError)
        detail = f"The probe did not finish: {' '.join(str(error).split())[:1000]}"
        fix = "See `burstlane why doctor` and `burstlane logs doctor`, or raise --timeout."
        if self._boot_logs.keys() & set(detail.split()):
            fix = "Read the node's boot log in this report. If it was only slow, raise --timeout."
        elif check == "node":
            fix += " `burstlane audit` has what the node said as it booted."
        if proves_nothing:
            fix += " It needs python3, and room for two small jobs."
        level: Level = "warning" if untried or proves_nothing else "failure"
        return finding(check, pool, level, detail, fix)


def _python(script: str) -> str:
    return f"exec python3 -c {shlex.quote(script)}"
