"""This module runs Slurm's commands: never through a shell, with a deadline, as the right user."""

import os
import pwd
import secrets
import shutil
import subprocess
from collections.abc import Collection, Sequence
from typing import Any

from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.errors import BurstlaneError

# Variables such as SBATCH_PARTITION or SQUEUE_USERS would change what a command means, and sbatch
# copies its environment into the job. So only these are passed on.
_KEPT = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER")

SILENCE = "it failed, and gave no reason"
UNREADABLE = "squeue's answer can't be read. burstlane needs Slurm 22.05 or newer."


class SlurmError(BurstlaneError):
    """A command failed, or did not answer. What it was asked to do may have been done."""


class SlurmCommands:
    """This class runs commands against one cluster, and raises SlurmError when they fail."""

    def __init__(self, settings: SlurmSettings) -> None:
        self._timeout_s = settings.timeout
        self._env = {name: os.environ[name] for name in _KEPT if name in os.environ}
        if settings.conf:
            self._env["SLURM_CONF"] = settings.conf

    def run(self, *words: str, unless: Collection[str] = ()) -> str:
        """Return a command's output. A failure raises, unless it says a phrase in `unless`."""
        env = self._env | {"LC_ALL": "C", "SLURM_TIME_FORMAT": "%s", "TZ": "UTC"}
        try:
            return self._run([_program(words[0]), *words[1:]], words[0], env=env, input="")
        except SlurmError as error:
            if any(phrase in str(error) for phrase in unless):
                return ""
            raise

    def run_as(self, user: pwd.struct_passwd, words: Sequence[str], text: str) -> str:
        """Run a command as `user` with `text` as its input, and return its output.

        Root changes its ids for the one command. Anybody else needs sudo for other people's work.
        """
        command = [_program(words[0]), *words[1:]]
        env = self._env | {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
        ids: dict[str, Any] = {}
        if os.geteuid() == 0:
            groups = os.getgrouplist(user.pw_name, user.pw_gid)
            ids = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}
        elif os.geteuid() != user.pw_uid:
            command = [_program("sudo"), "-n", "-u", user.pw_name, "--", *command]
        return self._run(command, words[0], env=env, input=text, **ids)

    def squeue(self, fields: Sequence[str], *filters: str) -> list[str]:
        """Return a row for each job that matches the filters, with a NUL between these fields.

        A job's name or comment may hold any other character, so the separator is made up for each
        call.
        """
        separator = f"|{secrets.token_hex(4)}|"
        layout = ",".join(f"{field}:{separator}" for field in fields) + separator[::-1] + "$"
        every = ("--all", "--array", "--states=all", "--noheader")
        shown = self.run(
            "squeue", *every, f"--Format={layout}", *filters, unless=["Invalid job id"]
        )
        rows = shown.replace(separator, "\0").split(f"\0{separator[::-1]}$\n")
        if rows.pop().strip():
            raise SlurmError(UNREADABLE)
        return rows

    def _run(self, command: list[str], name: str, **options: Any) -> str:
        try:
            done = subprocess.run(
                command,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=self._timeout_s,
                cwd="/",
                **options,
            )
        except subprocess.TimeoutExpired:
            raise SlurmError(f"{name} gave no answer in {self._timeout_s:g} s.") from None
        except OSError as error:
            raise SlurmError(f"{name} could not be run: {error}") from None
        if done.returncode:
            said = " ".join((done.stderr or done.stdout).replace(f"{name}: error: ", "").split())
            raise SlurmError(f"{name}: {said[-1000:] or SILENCE}")
        return str(done.stdout)


def _program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise SlurmError(f"{name} is not on the server's PATH. Run the server on a Slurm login node.")
