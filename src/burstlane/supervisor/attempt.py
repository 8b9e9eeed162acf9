"""`supervisor attempt`: one node's part of an attempt, from unpacking its code to its exit."""

import os
import shutil
import signal
import subprocess
import tarfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from types import FrameType

from burstlane.model.errors import BurstlaneError
from burstlane.model.wire import MemberSpec, StopReason
from burstlane.storage.locations import open_store
from burstlane.storage.logs import LogWriter
from burstlane.storage.outputs import save_outputs
from burstlane.storage.store import StoreFullError
from burstlane.supervisor import commands, processes
from burstlane.supervisor.folders import MemberFolder, read_json
from burstlane.supervisor.keeper import COMMAND_GONE, Keeper
from burstlane.supervisor.measuring import TASKS_FILE, Measurer
from burstlane.supervisor.memory import oom_kills
from burstlane.supervisor.outbox import OutboxKeeper
from burstlane.supervisor.preparation import Preparation
from burstlane.supervisor.reports import Reporter
from burstlane.supervisor.results import save_result
from burstlane.supervisor.room import Room
from burstlane.supervisor.serving import Serving
from burstlane.supervisor.shipping import LogShipper
from burstlane.supervisor.snapshots import Snapshots
from burstlane.supervisor.workspace import Workspace

# If the server stays away longer, the engine hands it the spooled reports.
_LINGER_S = 2
_SIDECAR_GRACE_S = 5
_STOP_LAG_S = 1

# Slurm can only signal all of a step's processes, and SIGURG is one that the others ignore.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGURG)
STOPPED = 128 + signal.SIGTERM


class _StoppedEarlyError(Exception):
    pass


class AttemptSupervisor:
    def __init__(self, folder: MemberFolder) -> None:
        self._folder, self._scratch = folder, folder.path / "scratch"
        self._spec: MemberSpec = read_json(folder.path / "spec.json")
        spec = self._spec
        self._outbox = OutboxKeeper(spec, self._scratch / "outbox")
        self._store = open_store(spec["store"])
        self._reporter = Reporter(folder, spec)
        secrets = [os.environ.get(name, "") for name in spec["secrets"]]
        self._log = LogShipper(LogWriter(self._store, spec["logs"]), secrets, warn=self._tell)
        self._room = Room(self._warn, self._stopped_within)
        self._work = self._scratch / "work"
        given = spec["checkpoint_dir"]
        checkpoints = self._work / given if given else self._scratch / "checkpoint"
        self._snapshots = Snapshots(
            self._store, spec["checkpoints"], spec["rank"], spec["number"], checkpoints
        )
        progress = self._scratch / "progress"
        due_s = spec["checkpoint_due_s"]
        self._keeper = Keeper(self._snapshots, progress, self._reporter, self._warn, due_s)
        self._env = {**os.environ, **spec["env"], processes.MEMBER_VARIABLE: str(folder.path)}
        self._env["BURSTLANE_CHECKPOINT_DIR"] = str(checkpoints)
        self._env["BURSTLANE_PROGRESS_FILE"] = str(progress)
        self._env["BURSTLANE_OUTPUT_DIR"] = str(self._scratch / "outputs")
        self._env[TASKS_FILE] = str(self._scratch / "tasks")
        self._preparation = Preparation(
            spec, self._store, Workspace(self._scratch), self._env, self._popen
        )
        self._last_call = False
        self._serving: Serving | None = None
        self._measurer: Measurer | None = None
        self._warned: set[str] = set()
        self._sessions: list[int] = []  # the command's first, then the sidecars'
        self._news: SimpleQueue[str] = SimpleQueue()  # safe to use in a signal handler
        self._preparing = self._over = self._told_to_stop = False

    def run(self) -> int:
        """Returns an exit code for the engine's own listing."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_sigterm)
        signal.signal(processes.LAST_CALL, lambda *_: setattr(self, "_last_call", True))
        self._folder.announce()
        if nodes := self._spec.get("nodes"):
            self._reporter.report("placed", nodes=nodes)
        code, stopped, error = None, None, None
        # Off a cluster, the control group is not the attempt's own.
        killed_before = oom_kills() if nodes else None
        try:
            self._prepare()
            code, stopped = self._supervise()
            if code and not stopped and killed_before is not None and oom_kills() > killed_before:
                error = "ran out of memory; raise its `memory`"
            elif code and not stopped:
                error = self._preparation.how_it_ended(code)
            if self._serving and self._serving.problem and not stopped:
                self._log.say(error := self._serving.problem)
            if stopped in (None, "cancelled", "timeout"):
                self._save_outputs()
        except _StoppedEarlyError:
            stopped = self._stop_request()[0]
            processes.kill_all(self._folder.path)
        except (BurstlaneError, OSError, tarfile.TarError, EOFError) as failure:
            error = f"could not {'finish' if self._sessions else 'start'}: {failure}"[:2000]
            processes.kill_all(self._folder.path)
            self._log.say(error)
        self._log.close()
        try:
            self._room.wait_to(self._log.store_the_rest)
        except BurstlaneError as failure:
            self._tell(f"The end of the log is lost: {failure}")
        # Only the cluster knows why it sent a signal, so the server is left to ask it.
        untold = bool(nodes) and stopped == "preempted"
        last = self._reporter.spool("exit", code=code, stopped=stopped, error=error)
        self._save_result()
        if self._outbox.finish() and not untold:
            self._reporter.send(last)
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._reporter.wait_until_heard(_LINGER_S)
        if not nodes:  # On a cluster the spool is never read: the result in the store is.
            self._reporter.wait_until_safe()
        return STOPPED if stopped else code or int(error is not None)

    def _save_outputs(self) -> None:
        spec, folder = self._spec, self._scratch / "outputs"
        try:
            self._room.wait_to(
                lambda: save_outputs(self._store, spec["outputs"], spec["rank"], folder)
            )
        except StoreFullError:
            if self._told_to_stop:  # If its node is going, it runs again elsewhere.
                raise _StoppedEarlyError from None
            raise

    def _stopped_within(self, seconds: float) -> bool:
        with suppress(Empty):
            self._news.get(timeout=0 if self._told_to_stop else seconds)
        return self._told_to_stop

    def _save_result(self) -> None:
        with suppress(BurstlaneError, OSError):  # The server may still hear the report itself.
            save_result(self._store, self._spec, [*self._reporter.latest.values()])

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._told_to_stop = True
        self._news.put("stop")
        if self._preparing:
            self._preparing = False
            raise _StoppedEarlyError

    def _stop_request(self) -> tuple[StopReason, float]:
        reason, grace_s = self._folder.stop_request() or ("preempted", self._spec["grace_s"])
        return reason, min(grace_s, self._spec["grace_s"])

    def _prepare(self) -> None:
        spec = self._spec
        try:
            self._preparing = True
            if self._folder.stop_request() or not self._news.empty():
                raise _StoppedEarlyError
            self._work.mkdir(parents=True)
            (self._scratch / "outputs").mkdir()
            self._outbox.start()
            self._preparation.stage()
            if serving := spec.get("serving"):
                self._serving = Serving(spec, serving, self._reporter)
                self._env |= self._serving.variables
            self._preparation.furnish()
            self._room.wait_to(lambda: self._snapshots.restore(self._warn))
        finally:
            self._preparing = False

    def _supervise(self) -> tuple[int, StopReason | None]:
        spec, folder = self._spec, self._folder.path
        sidecars = [
            self._spawn(it["run"], it["env"] | {processes.SIDECAR_VARIABLE: it["name"]}, it["name"])
            for it in spec["sidecars"]
        ]
        command = self._spawn(spec["run"], {}, None)
        self._sessions = [command.pid, *(sidecar.pid for sidecar in sidecars)]
        processes.record_sessions(folder, self._sessions)
        self._reporter.report("started")
        self._save_result()
        self._keeper.start(self._being_written)
        self._start_watching()
        stopped: StopReason | None = None
        interrupted, grace_s = None, spec["grace_s"]
        try:
            news = self._news.get(timeout=spec["timeout_s"])
            if news == "stop" or self._stop_follows(command):
                stopped, grace_s = self._stop_request()
        except Empty:
            news = stopped = "timeout"
        self._keeper.halt()
        if self._serving:
            grace_s = self._stop_serving(self._serving, stopped, command)
        if stopped or news == "unhealthy":
            interrupted = self._terminate(self._sessions[:1], grace_s, sidecars=False)
        self._over = True
        if self._measurer:
            self._measurer.finish()
        if sidecars:
            self._terminate(self._sessions, min(spec["grace_s"], _SIDECAR_GRACE_S), sidecars=True)
        processes.kill_all(folder)
        (folder / "sessions").unlink()
        code = command.wait()
        code = 128 - code if code < 0 else code
        # What a command that was killed from outside was writing can't be known.
        crashed = code > 128 and not (
            stopped and code in (128 + signal.SIGTERM, 128 + signal.SIGKILL)
        )
        finished = code == 0 and not stopped
        self._keeper.finish(save=not crashed, interrupted=set() if finished else interrupted)
        return code, stopped

    def _start_watching(self) -> None:
        if self._serving:
            self._serving.start(lambda: self._news.put("unhealthy"))
        if measuring := self._spec.get("measuring"):
            metrics = self._serving.metrics if self._serving else lambda: None
            self._measurer = Measurer(measuring, self._reporter, self._env, metrics)
            self._measurer.start(partial(processes.find, self._folder.path, self._sessions))

    def _stop_serving(
        self, serving: Serving, stopped: StopReason | None, command: subprocess.Popen[bytes]
    ) -> float:
        """Returns the grace period that is left. The server drains those that it stops itself."""
        serving.halt()
        grace_s: float = self._spec["grace_s"]
        notice_s = (self._folder.stop_request() or (stopped, grace_s))[1]
        if stopped not in (None, "retired", "cancelled", "peer"):
            notice_s = serving.drain(notice_s, lambda: command.returncode is not None)
        return min(notice_s, grace_s)

    def _stop_follows(self, command: subprocess.Popen[bytes]) -> bool:
        """Slurm signals all of a job's processes, so the command may hear of a stop first."""
        terminated = command.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)
        try:
            return self._news.get(timeout=_STOP_LAG_S if terminated else 0) == "stop"
        except Empty:
            return False

    def _popen(self, run: str, env: dict[str, str]) -> subprocess.Popen[bytes]:
        words = commands.on_this_machine(run)
        if wrapper := self._spec.get("wrapper"):
            scratch, cache = str(self._scratch), str(self._preparation.cache())
            words = [it.replace("{scratch}", scratch).replace("{cache}", cache) for it in wrapper]
            words += commands.in_a_container(run)
        return subprocess.Popen(
            words,
            cwd=self._work,
            env=self._env | env,
            stdin=subprocess.DEVNULL,
            stdout=self._log.pipe,
            stderr=self._log.pipe,
            start_new_session=True,
        )

    def _spawn(self, run: str, env: dict[str, str], sidecar: str | None) -> subprocess.Popen[bytes]:
        child = self._popen(self._preparation.script(run, sidecar), env)

        def wait() -> None:
            code = child.wait()
            if sidecar is None:
                self._news.put("exit")
            elif code and not self._over:
                self._warn(
                    f"The sidecar {sidecar} {self._preparation.how_it_ended(code, sidecar)}."
                )

        threading.Thread(target=wait, daemon=True).start()
        return child

    def _terminate(self, sessions: list[int], grace_s: float, *, sidecars: bool) -> set[str]:
        """SIGTERM, then SIGKILL. Returns the checkpoint files that either one interrupted."""
        deadline = time.monotonic() + grace_s
        running = processes.find(self._folder.path, sessions, sidecars=sidecars)
        termination = processes.Termination(running)
        # Frozen, so that nothing opens a file between the look and the signal.
        processes.send(running, signal.SIGSTOP)
        interrupted = processes.files_being_written(running, self._snapshots.folder)
        termination.tell()
        processes.send(running, signal.SIGCONT)
        while running and time.monotonic() < deadline:
            if self._last_call and self._keeper.has_finished_saving():
                break  # The rest of its grace would cost that checkpoint.
            time.sleep(0.02)
            termination.tell()
            if not any(map(processes.is_running, running)):
                running = processes.find(self._folder.path, sessions, sidecars=sidecars)
        if running := processes.find(self._folder.path, sessions, sidecars=sidecars):
            processes.send(running, signal.SIGSTOP)
            interrupted |= processes.files_being_written(running, self._snapshots.folder)
            processes.send(running, signal.SIGKILL)
        return interrupted

    def _being_written(self) -> set[str]:
        running = processes.find(self._folder.path, self._sessions)
        names = processes.files_being_written(running, self._snapshots.folder)
        alive = any(it.pid == self._sessions[0] and processes.is_running(it) for it in running)
        return names if alive else names | {COMMAND_GONE}

    def _tell(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._reporter.report("warning", message=message[:2000])

    def _warn(self, message: str) -> None:
        """In the log too."""
        if message not in self._warned:
            self._tell(message)
            with suppress(OSError):
                self._log.say(message)


def supervise_attempt(folder: Path) -> None:
    AttemptSupervisor(MemberFolder(folder)).run()
