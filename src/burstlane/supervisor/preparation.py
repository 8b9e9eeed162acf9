"""What a node does before a task's command starts: code, datasets, inputs, environment, `setup`."""

import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from burstlane.model.errors import BurstlaneError
from burstlane.model.wire import MemberSpec
from burstlane.storage import environments
from burstlane.storage.code import fetch, unpack
from burstlane.storage.store import Store
from burstlane.supervisor.caches import built_once, own_folder, setup_digest
from burstlane.supervisor.staging import stage_dataset, stage_input
from burstlane.supervisor.workspace import Workspace

# Starts a script in the working folder, with these variables added to the task's.
StartScript = Callable[[str, dict[str, str]], subprocess.Popen[bytes]]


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

    def cache(self) -> Path:
        """Return the node's folder for what it builds once."""
        return own_folder(Path(self._spec["cache"] or self._workspace.root))

    def stage(self) -> None:
        """Put the code, the datasets and the earlier stages' outputs in place."""
        spec = self._spec
        if spec["code"]:
            unpack(fetch(self._store, spec["code"]), self._workspace.work)
        for dataset in spec["datasets"]:
            if dataset["cache"]:
                dataset["cache"] = str(self.cache() / dataset["cache"])
            self._env[dataset["variable"]] = str(stage_dataset(dataset))
        for earlier in spec["inputs"]:
            inputs = self._workspace.inputs
            self._env[earlier["variable"]] = str(stage_input(self._store, earlier, inputs))
            self._env["BURSTLANE_INPUT_DIR"] = str(inputs)

    def furnish(self) -> None:
        """Unpack the environment, and then run `setup` in it."""
        if digest := self._spec["environment"]:
            folder = self.cache() / "environments" / digest[:24]
            built_once(folder, partial(environments.unpack, self._store, digest))
            self._env |= environments.activation(folder)
            self._put_on_path(folder)
        if self._spec["setup"]:
            folder = self.cache() / "setups" / setup_digest(self._spec, self._workspace.work)
            self._env["BURSTLANE_SETUP_DIR"] = str(folder)
            self._put_on_path(folder)
            built_once(folder, self._set_up)

    def _put_on_path(self, prefix: Path) -> None:
        for name in ("PATH", "BURSTLANE_PATH"):
            self._env[name] = f"{prefix}/bin:{self._env.get(name, '')}"

    def _set_up(self, folder: Path) -> None:
        try:
            code = self._start_script(self._spec["setup"] or "", {}).wait(self._spec["timeout_s"])
        except subprocess.TimeoutExpired:
            raise BurstlaneError("`setup` ran past the workload's timeout") from None
        if code:
            raise BurstlaneError(f"`setup` exited with code {code}")
