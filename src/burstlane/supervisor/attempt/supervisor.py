"""`supervisor attempt` runs one node's part of an attempt, from unpacking its code to its exit."""

import os
import signal
import socket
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
from burstlane.model.wire.nodes import MemberSpec, StopReason
from burstlane.storage.locations import open_store
from burstlane.storage.logs import LogWriter
from burstlane.storage.store import StorageError
from burstlane.supervisor import processes
from burstlane.supervisor.attempt.log_shipper import LogShipper
from burstlane.supervisor.attempt.memory import oom_kills
from burstlane.supervisor.attempt.outbox import OutboxKeeper
from burstlane.supervisor.attempt.replica import ReplicaSupervisor
from burstlane.supervisor.attempt.results import save_result
from burstlane.supervisor.attempt.stop_signal import StopSignal
from burstlane.supervisor.attempt.termination import terminate
from burstlane.supervisor.attempt.usage import TASKS_FILE, UsageMonitor
from burstlane.supervisor.files import outputs
from burstlane.supervisor.files.capture_requests import SOCKET_VARIABLE
from burstlane.supervisor.files.cutoff import OutOfTimeError
from burstlane.supervisor.files.job_files import JobFiles
from burstlane.supervisor.files.size_limit import some_of
from burstlane.supervisor.files.store_waiter import StoreWaiter
from burstlane.supervisor.files.watcher import SnapshotWatcher
from burstlane.supervisor.folders import MemberFolder
from burstlane.supervisor.inside.activity import ACTIVITY_FILE, Activity
from burstlane.supervisor.inside.streams import Streams
from burstlane.supervisor.inside.tunnels import TunnelService
from burstlane.supervisor.network.reports import Reporter
from burstlane.supervisor.preparation import commands
from burstlane.supervisor.preparation.steps import Preparation
from burstlane.supervisor.workspace import Owner, Workspace, WorkspaceClaim
from burstlane.system.json_files import read_json

# If the server stays away longer, the engine hands it the spooled reports.
_LINGER_S = 2
_SIDECAR_GRACE_S = 5
_STOP_LAG_S = 1
# A save that is under way gets this share of the grace period before the signal is sent.
_SAVE_SHARE = 0.3

# Slurm can only signal all of a step's processes, and SIGURG is one that the others ignore.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGURG)
STOPPED = 128 + signal.SIGTERM


class _StoppedEarlyError(Exception):
    """The attempt was told to stop while it prepared, or before its outputs were stored."""


class AttemptSupervisor:
    """Prepares a member's workspace, runs its commands, stores its files and reports."""

    def __init__(self, folder: MemberFolder) -> None:
        self._folder = folder
        self._spec: MemberSpec = read_json(folder.path / "spec.json")
        spec = self._spec
        self._workspace = workspace = Workspace.of(spec, spec["rank"])
        self._claim = WorkspaceClaim(workspace)
        self._outbox = OutboxKeeper(spec, workspace.root / "outbox")
        self._store = open_store(spec["store"])
        self._reporter = Reporter(folder, spec, workspace.progress.with_suffix(".asked"))
        secrets = [os.environ.get(name, "") for name in spec["secrets"]]
        self._log = LogShipper(LogWriter(self._store, spec["logs"]), secrets, warn=self._tell)
        self._store_waiter = StoreWaiter(self._warn, self._stopped_within)
        self._env = {**os.environ, **spec["env"], processes.MEMBER_VARIABLE: str(folder.path)}
        given = spec["checkpoint_dir"]
        paths = {
            "PWD": workspace.work,
            "BURSTLANE_CHECKPOINT_DIR": workspace.work / given if given else workspace.checkpoint,
            "BURSTLANE_OUTPUT_DIR": workspace.outputs,
            "BURSTLANE_PROGRESS_FILE": workspace.progress,
            TASKS_FILE: workspace.root / "tasks",
        }
        self._env |= {name: str(path) for name, path in paths.items()}
        self._preparation = Preparation(spec, self._store, workspace, self._env, self._popen)
        self._job = processes.JobProcesses(folder.path)
        self._stop = StopSignal(folder, spec)
        self._activity = Activity(workspace.root / "activity")
        self._tunnels = TunnelService(spec, self._popen, self._make_socket, self._activity)
        self._files: JobFiles | None = None
        self._serving: ReplicaSupervisor | None = None
        self._usage: UsageMonitor | None = None
        self._warned: set[str] = set()
        # This queue is safe to use in a signal handler.
        self._events: SimpleQueue[str] = SimpleQueue()
        self._preparing = self._over = self._last_call = False

    def run(self) -> int:
        """Run the member to its end, and return an exit code for the engine's own listing."""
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
            files = self._prepare()
            code, stopped = self._supervise(files)
            if code and not stopped and killed_before is not None and oom_kills() > killed_before:
                error = "ran out of memory; raise its `memory`"
            elif code and not stopped:
                error = self._preparation.how_it_ended(code)
            if self._serving and self._serving.problem and not stopped:
                self._log.say(error := self._serving.problem)
            lost = self._keep_files(files, code, stopped)
            error = error or (None if code or stopped else lost)
        except _StoppedEarlyError:
            stopped = stopped or self._stop.request()[0]
            processes.kill_all(self._folder.path)
        except (BurstlaneError, OSError, tarfile.TarError, EOFError) as failure:
            error = f"could not {'finish' if self._job.sessions else 'start'}: {failure}"[:2000]
            processes.kill_all(self._folder.path)
            self._log.say(error)
        self._log.close()
        try:
            self._store_waiter.wait_to(self._log.store_the_rest)
        except BurstlaneError as failure:
            self._tell(f"The end of the log is lost: {failure}")
        # Only the cluster knows why it sent a signal, so the server is left to ask it.
        untold = bool(nodes) and stopped == "preempted"
        stored = self._files.report_on_outputs() if self._files else {}
        error = error and error[:2000]
        last = self._reporter.spool("exit", code=code, stopped=stopped, error=error, **stored)
        self._save_result()
        if self._outbox.finish() and not untold:
            self._reporter.send(last)
        self._claim.end()
        self._reporter.wait_until_heard(_LINGER_S)
        if not nodes:  # On a cluster the spool is never read: the result in the store is.
            self._reporter.wait_until_safe()
        return STOPPED if stopped else code or int(error is not None)

    def _keep_files(self, files: JobFiles, code: int, stopped: StopReason | None) -> str | None:
        """Store the last snapshot and the outputs. Return why the work is not whole, if so."""
        began, stop = time.monotonic(), self._stop
        files.save_last_snapshot(
            code, partial(stop.snapshot_deadline, began), stopped=bool(stopped)
        )
        if stopped not in (None, "timeout") and not stop.may_be_final():
            return None
        succeeded = not (code or stopped)
        try:
            kept = files.save_outputs(partial(stop.outputs_deadline, began), succeeded=succeeded)
        except (StorageError, OutOfTimeError) as error:
            if succeeded and stop.told_at is None:
                raise
            self._warn(f"Its outputs were not kept: {error}")
            if not succeeded:
                return None
            raise _StoppedEarlyError from None  # If its node is going, it runs again elsewhere.
        if kept.caches:
            self._log.say(f"Caches and environments are no outputs: {some_of(kept.caches)}.")
        if kept.out_of_time and succeeded:
            raise _StoppedEarlyError
        problem = outputs.failure(kept) or files.missing_elsewhere()
        if succeeded and not problem:
            try:
                files.send_outputs(partial(stop.outputs_deadline, began))
            except OutOfTimeError:
                raise _StoppedEarlyError from None
        return problem

    def _stopped_within(self, seconds: float) -> bool:
        with suppress(Empty):
            self._events.get(timeout=seconds if self._stop.told_at is None else 0)
        return self._stop.told_at is not None

    def _save_result(self) -> None:
        with suppress(BurstlaneError, OSError):  # The server may still hear the report itself.
            save_result(self._store, self._spec, [*self._reporter.latest.values()])

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._stop.note()
        self._events.put("stop")
        if self._preparing:
            self._preparing = False
            raise _StoppedEarlyError

    def _prepare(self) -> JobFiles:
        """Fill the workspace and restore the task's files. A stop interrupts this at once."""
        spec = self._spec
        try:
            self._preparing = True
            if self._folder.stop_request() or not self._events.empty():
                raise _StoppedEarlyError
            self._enter_workspace()
            self._outbox.start()
            if serving := spec.get("serving"):
                self._serving = ReplicaSupervisor(spec, serving, self._reporter, self._make_socket)
                self._env |= self._serving.variables
            self._preparation.provide(self._log.say)
            read_only = self._steady_paths()
            self._files = JobFiles(
                *(self._store, spec, self._claim, self._job),
                *(self._reporter, self._store_waiter, self._warn, read_only),
            )
            if "destination" in spec:
                self._files.open_destination(self._preparation.team_keys)
            self._env[SOCKET_VARIABLE] = str(self._workspace.socket)
            self._env[ACTIVITY_FILE] = str(self._activity.file)
            self._activity.begin()
            return self._files
        finally:
            self._preparing = False

    def _enter_workspace(self) -> None:
        spec, member = self._spec, self._folder.path
        owner = Owner(task=spec["attempt"], attempt=spec["number"], member=str(member))
        # Only a cluster's operator chooses a disk, and only a cluster's member folder is private.
        chosen = "nodes" in spec and "BURSTLANE_SCRATCH" in os.environ
        self._claim.begin(owner, member.parent if chosen else member, chosen=chosen)
        self._workspace.work.mkdir()
        self._workspace.outputs.mkdir()

    def _steady_paths(self) -> list[str]:
        """Give the node's own paths names that stay the same. Return those that it only reads."""
        env, workspace = self._env, self._workspace
        read_only = [str(workspace.inputs), *self._spec.get("mounts", ())]
        for dataset in self._spec["datasets"]:
            if (path := env[variable := dataset["variable"]]).startswith("/"):
                last_name = dataset.get("last_name") or Path(path).name
                env[variable] = workspace.link_to(Path(path), variable.lower(), last_name)
                read_only.append(path)
        for fetched in self._spec.get("remote_inputs", ()):
            read_only.append(path := env[variable := fetched["variable"]])
            env[variable] = workspace.link_to(Path(path), variable.lower(), Path(path).name)
        if setup := env.get("BURSTLANE_SETUP_DIR") if self._spec["setup"] else None:
            env["BURSTLANE_SETUP_DIR"] = workspace.link_to(Path(setup), "setup")
        return read_only

    def _supervise(self, files: JobFiles) -> tuple[int, StopReason | None]:
        """Run the command and its sidecars. Return its exit code, and why it was stopped."""
        spec, folder, job, watcher = self._spec, self._folder.path, self._job, files.watcher
        sidecars = [
            self._spawn(
                sidecar["run"],
                sidecar["env"] | {processes.SIDECAR_VARIABLE: sidecar["name"]},
                sidecar["name"],
            )
            for sidecar in spec["sidecars"]
        ]
        command = self._spawn(spec["run"], {}, None)
        job.sessions += [command.pid, *(sidecar.pid for sidecar in sidecars)]
        processes.record_sessions(folder, job.sessions)
        self._tunnels.start()
        self._reporter.report("started", phases=self._preparation.phases)
        self._save_result()
        watcher.start()
        self._start_watching()
        stopped: StopReason | None = None
        grace_s = spec["grace_s"]
        try:
            event = self._events.get(timeout=spec["timeout_s"])
            if event == "stop" or self._stop_follows(command):
                stopped, grace_s = self._stop.request()
                self._stop.ask_why()
        except Empty:
            event = stopped = "timeout"
        self._tunnels.end()
        if self._serving:
            grace_s = self._stop_serving(self._serving, stopped, command)
        if stopped or event == "unhealthy":
            self._stop_the_command(watcher, grace_s)
        self._over = True
        if self._usage:
            self._usage.finish()
        if sidecars:
            grace_s = min(spec["grace_s"], _SIDECAR_GRACE_S)
            terminate(job.running, grace_s, watcher.interrupting, self._log.pipe)
        processes.kill_all(folder)
        (folder / "sessions").unlink()
        code = command.wait()
        return 128 - code if code < 0 else code, stopped

    def _stop_the_command(self, watcher: SnapshotWatcher, grace_s: float) -> None:
        """Let a save that is under way end, and then signal the command within its grace period."""
        deadline = time.monotonic() + grace_s
        watcher.let_a_save_end(grace_s * _SAVE_SHARE)
        terminate(
            partial(self._job.running, sidecars=False),
            deadline - time.monotonic(),
            watcher.interrupting,
            self._log.pipe,
            # When the machine is about to go, the rest of the grace period would cost that save.
            lambda: self._last_call and watcher.has_finished_saving(),
        )

    def _start_watching(self) -> None:
        if self._serving:
            self._serving.start(lambda: self._events.put("unhealthy"))
        if measuring := self._spec.get("measuring"):
            metrics = self._serving.metrics if self._serving else lambda: None
            self._usage = UsageMonitor(measuring, self._reporter, self._env, metrics)
            self._usage.start(self._job.running, self._activity.note_use)

    def _stop_serving(
        self,
        serving: ReplicaSupervisor,
        stopped: StopReason | None,
        command: subprocess.Popen[bytes],
    ) -> float:
        """Let the replica finish its requests, and return the grace period that is left.

        The server drains the replicas that it stops itself.
        """
        serving.halt()
        grace_s: float = self._spec["grace_s"]
        notice_s = (self._folder.stop_request() or (stopped, grace_s))[1]
        if stopped not in (None, "retired", "cancelled", "peer"):
            notice_s = serving.drain(notice_s, lambda: command.returncode is not None)
        return min(notice_s, grace_s)

    def _stop_follows(self, command: subprocess.Popen[bytes]) -> bool:
        """Say whether a stop arrives just after the command's end.

        Slurm signals all of a job's processes, so the command may hear of a stop first.
        """
        terminated = command.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)
        try:
            return self._events.get(timeout=_STOP_LAG_S if terminated else 0) == "stop"
        except Empty:
            return False

    def _make_socket(self, family: socket.AddressFamily) -> socket.socket:
        """Return a socket in the network that the commands have."""
        return socket.socket(family)

    def _popen(
        self, run: str, env: dict[str, str], streams: Streams | None = None
    ) -> subprocess.Popen[bytes]:
        """Start a script in a session of its own, on this machine or in the job's container."""
        words, streams = commands.on_this_machine(run), streams or Streams.to_log(self._log.pipe)
        if wrapper := self._spec.get("wrapper"):
            binds = ",".join(f"{place}:{place}" for place in self._claim.places)
            cache = str(self._preparation.cache())
            words = [
                word.replace("{scratch}:{scratch}", binds).replace("{cache}", cache)
                for word in wrapper
            ]
            words = commands.with_a_terminal(words) if streams.is_terminal else words
            words += commands.in_a_container(run)
        return subprocess.Popen(
            words,
            cwd=self._workspace.work,
            env=self._env | env,
            **streams.popen_options(),
        )

    def _spawn(self, run: str, env: dict[str, str], sidecar: str | None) -> subprocess.Popen[bytes]:
        """Start the command or a sidecar, with a thread that reports its end."""
        child = self._popen(self._preparation.script(run, sidecar), env)

        def wait() -> None:
            code = child.wait()
            if sidecar is None:
                self._events.put("exit")
            elif code and not self._over:
                self._warn(
                    f"The sidecar {sidecar} {self._preparation.how_it_ended(code, sidecar)}."
                )

        threading.Thread(target=wait, daemon=True).start()
        return child

    def _tell(self, message: str) -> None:
        """Send the server a warning, once."""
        if message not in self._warned:
            self._warned.add(message)
            self._reporter.report("warning", message=message[:2000])

    def _warn(self, message: str) -> None:
        """Send the server a warning, once, and write it in the log too."""
        if message not in self._warned:
            self._tell(message)
            with suppress(OSError):
                self._log.say(message)


def supervise_attempt(folder: Path) -> None:
    AttemptSupervisor(MemberFolder(folder)).run()
