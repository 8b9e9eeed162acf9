"""Before a command starts, the node provides its code, data, environment and `setup`."""

import json
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import MemberSpec
from burstlane.model.workload.remote import TEAM_KEYS
from burstlane.storage.software import environments
from burstlane.storage.software.code import fetch, unpack
from burstlane.storage.store import Store
from burstlane.supervisor.preparation import commands, strict_shell
from burstlane.supervisor.preparation.caches import built_once, own_folder
from burstlane.supervisor.preparation.inputs import stage_dataset, stage_input
from burstlane.supervisor.toolkit import Toolkit
from burstlane.supervisor.workspace import Workspace

# Starts a script in the working folder, with these variables added to the task's.
StartScript = Callable[[str, dict[str, str]], subprocess.Popen[bytes]]


def provide_environment(store: Store, digest: str, cache: Path) -> Path:
    """Return the folder of a packed environment, which the node unpacks once."""
    folder = cache / "environments" / digest[:24]
    return built_once(folder, partial(environments.unpack, store, digest))


class Preparation:
    """Fills the workspace, and adds to `env` the variables that say where things are."""

    def __init__(
        self,
        spec: MemberSpec,
        store: Store,
        workspace: Workspace,
        env: dict[str, str],
        start_script: StartScript,
    ) -> None:
        self._spec, self._store, self._workspace = spec, store, workspace
        self._env, self._start_script = env, start_script
        self._scripts: dict[str | None, str] = {}
        self._abandoned = False
        self.phases: dict[str, float] = {}  # These are the seconds that each one took.
        # The commands get only the secrets that the workload lists.
        self.team_keys: dict[str, str] = json.loads(env.pop(TEAM_KEYS, "{}"))

    def cache(self) -> Path:
        """Return the node's folder for what it builds once."""
        return own_folder(Path(self._spec["cache"] or self._workspace.root))

    def provide(self, say: Callable[[str], None]) -> None:
        """Put the code in place, then the data and the packages side by side, and run `setup`."""
        spec = self._spec
        with self._timed("code"):
            if spec["code"]:
                unpack(fetch(self._store, spec["code"]), self._workspace.work)
            self._add_toolkit()
        has_data = spec["datasets"] or spec["inputs"] or spec.get("remote_inputs")
        has_packages = spec["environment"] or spec.get("requirements") or spec.get("python")
        if has_data and has_packages and not self._packages_may_need_data():
            self._fetch_side_by_side(say)
        else:
            self._env |= self._fetch_data(say) if has_data else {}
            if has_packages:
                self._provide_packages()
        if spec["setup"]:
            with self._timed("setup"):
                self._provide_setup()

    def _fetch_side_by_side(self, say: Callable[[str], None]) -> None:
        """Fetch the data on this thread, where a stop interrupts it, and packages on another."""
        packages: Future[None] = Future()

        def provide_packages() -> None:
            try:
                self._provide_packages()
                packages.set_result(None)
            except BaseException as error:
                packages.set_exception(error)

        threading.Thread(target=provide_packages, daemon=True).start()
        try:
            variables = self._fetch_data(say)
            packages.result()
        except BaseException:
            self._abandoned = True
            raise
        self._env |= variables

    def _packages_may_need_data(self) -> bool:
        """Return whether `requirements` builds the workload's own code, or names its data."""
        from burstlane.storage.software.requirements import read_requirements

        wanted = read_requirements(self._spec.get("requirements", ()), self._workspace.work)
        texts = [*wanted.lines, *wanted.texts.values()]
        return not wanted.by_name_only or any("BURSTLANE_" in text for text in texts)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.phases[phase] = round(time.monotonic() - began, 3)

    def _fetch_data(self, say: Callable[[str], None]) -> dict[str, str]:
        """Provide the datasets, earlier stages' outputs and `inputs`. Return their variables."""
        spec, inputs, variables = self._spec, self._workspace.inputs, {}
        with self._timed("weights"):
            for dataset in spec["datasets"]:
                if dataset["cache"]:
                    dataset["cache"] = str(self.cache() / dataset["cache"])
                variables[dataset["variable"]] = stage_dataset(dataset)
            for earlier in spec["inputs"]:
                variables[earlier["variable"]] = str(stage_input(self._store, earlier, inputs))
                variables["BURSTLANE_INPUT_DIR"] = str(inputs)
            return variables | self._fetch_remote_inputs(say)

    def _fetch_remote_inputs(self, say: Callable[[str], None]) -> dict[str, str]:
        """Provide what comes from buckets and hubs, and return the variables that say where."""
        inputs, team = self._workspace.inputs, self._spec["env"].get("BURSTLANE_TEAM", "")
        variables = {}
        for wanted in self._spec.get("remote_inputs", ()):
            from burstlane.supervisor.preparation.remote_inputs import fetch_input

            path = fetch_input(wanted, team, self.team_keys, self.cache(), say)
            variables[wanted["variable"]] = str(path)
            if not wanted["is_dataset"]:
                inputs.mkdir(exist_ok=True)
                (inputs / wanted["name"]).symlink_to(path)
                variables["BURSTLANE_INPUT_DIR"] = str(inputs)
        return variables

    def _provide_packages(self) -> None:
        """Provide the environment, and the `requirements` on top of it."""
        with self._timed("packages"):
            if digest := self._spec["environment"]:
                folder = provide_environment(self._store, digest, self.cache())
                self._env |= environments.activation(folder)
                self._put_on_path(folder / "bin")
                self._redirect_editable_installs(folder)
            if self._spec.get("requirements") or self._spec.get("python"):
                self._install_requirements()

    def script(self, text: str, name: str | None = None) -> str:
        """Return what a shell is to run for `run`, or for `setup` or the sidecar of this name."""
        if not self._spec.get("strict"):
            return text
        self._scripts[name] = text
        self._failure_file(name).parent.mkdir(exist_ok=True)
        return strict_shell.strict(text, self._toolkit.strict_prelude, self._failure_file(name))

    def how_it_ended(self, code: int, name: str | None = None) -> str:
        """Return words such as `exited with code 1 at line 2: python train.py`."""
        line = name in self._scripts and strict_shell.failed_line(
            self._scripts[name], self._failure_file(name)
        )
        return f"exited with code {code}" + (f" at {line}" if line else "")

    def _failure_file(self, name: str | None) -> Path:
        return self._workspace.root / "failures" / (name or "`run`")

    @cached_property
    def _toolkit(self) -> Toolkit:
        try:
            return Toolkit(self.cache(), self._spec)
        except PermissionError:  # Every job needs this, and most need nothing else of the cache.
            return Toolkit(self._workspace.root, self._spec)

    def _add_toolkit(self) -> None:
        """Put `python` and burstlane's library last, so that the job's own go first."""
        env, folder = self._env, self._toolkit.folder
        env[commands.TOOLKIT] = str(folder)
        if spares := self._toolkit.provide_client_packages():
            env["BURSTLANE_SPARES"] = _joined(*spares)
        if self._spec.get("strict") and (bash := self._toolkit.spare_bash()):
            env[commands.SPARE_BASH] = bash
        if not self._toolkit.for_a_container:
            env["PATH"] = _joined(env.get("PATH", os.defpath), folder / "bin")
            env["PYTHONPATH"] = _joined(env.get("PYTHONPATH"), self._toolkit.library)

    def _put_on_path(self, folder: Path) -> None:
        self._env["PATH"] = _joined(folder, self._env.get("PATH"))
        self._env[commands.PATH_PREFIX] = f"{folder}:{self._env.get(commands.PATH_PREFIX, '')}"

    def _put_on_module_path(self, folder: Path) -> None:
        if self._toolkit.for_a_container:
            prefix = commands.PYTHONPATH_PREFIX
            self._env[prefix] = f"{folder}:{self._env.get(prefix, '')}"
        else:
            self._env["PYTHONPATH"] = _joined(folder, self._env.get("PYTHONPATH"))

    def _redirect_editable_installs(self, environment: Path) -> None:
        """Have editable installs from the workload's folder import the copy that was sent."""
        if sent_from := self._spec.get("sent_from"):
            for source in reversed(environments.editable_sources(environment)):
                if source.is_relative_to(sent_from):
                    self._put_on_module_path(self._workspace.work / source.relative_to(sent_from))

    def _install_requirements(self) -> None:
        """Provide the environment for `requirements`, and put it first on the PATH."""
        from burstlane.storage.software.requirements import read_requirements
        from burstlane.supervisor.preparation.requirements import Installer

        spec = self._spec
        wanted = read_requirements(spec["requirements"], self._workspace.work)
        if version := spec.get("python"):
            wanted.python = f"=={version}.*"
        prefix = Installer(
            wanted,
            bool(spec.get("in_an_image") or spec["environment"]),
            self._workspace.root / "requirements",
            self._toolkit,
            self._env,
            partial(self._run, "`requirements`"),
        ).install(self.cache())
        self._env["VIRTUAL_ENV"] = str(prefix)
        self._put_on_path(prefix / "bin")

    def _provide_setup(self) -> None:
        """Run or reuse `setup`, and put the programs and packages that it made on the paths."""
        from burstlane.supervisor.preparation.setup import Setup

        setup = Setup(self._spec, self._workspace, self._env, self._set_up)
        folder = setup.provide(self.cache(), self._workspace.root / "own-setup")
        self._env["BURSTLANE_SETUP_DIR"] = str(folder)
        # What `pip install --prefix` made. Debian's pip puts it all under `local`.
        is_an_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
        for prefix in () if is_an_environment else (folder / "local", folder):
            for packages in sorted(prefix.glob("lib*/python*/*-packages")):
                self._put_on_module_path(packages)
        if (folder / "local/bin").is_dir():
            self._put_on_path(folder / "local/bin")
        self._put_on_path(folder / "bin")

    def _set_up(self, folder: Path, hidden: list[str]) -> None:
        variables = {"BURSTLANE_SETUP_DIR": str(folder)}
        for name in ("PATH", commands.PATH_PREFIX):
            variables[name] = f"{folder}/bin:{self._env.get(name, '')}"
        # The shell unsets them, since what starts a container may need them.
        hide = f"unset {' '.join(hidden)}; " if hidden else ""
        script = hide + self.script(self._spec["setup"] or "", "`setup`")
        if code := self._run("`setup`", script, variables):
            raise BurstlaneError(f"`setup` {self.how_it_ended(code, '`setup`')}")

    def _run(self, what: str, script: str, variables: dict[str, str]) -> int:
        if self._abandoned:
            raise BurstlaneError(f"{what} is not needed any more")
        try:
            return self._start_script(script, variables).wait(self._spec["timeout_s"])
        except subprocess.TimeoutExpired:
            raise BurstlaneError(f"{what} ran past the workload's timeout") from None


def _joined(*folders: Path | str | None) -> str:
    return ":".join(str(folder) for folder in folders if folder)
