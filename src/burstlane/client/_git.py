"""This module finds the git commit that a workload's folder is at, for the run's record."""

import os
import subprocess
from pathlib import Path
from typing import Any

_TIMEOUT_S = 10


def git_state(folder: Path) -> dict[str, Any] | None:
    """Return the commit, the branch and whether the folder differs, or None outside git."""
    if not any((place / ".git").exists() for place in (folder, *folder.parents)):
        return None
    # In a hook or under `git rebase --exec`, GIT_DIR and its like name another repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    words = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", "status", "--porcelain=v2"]
    words += ["--branch", "--no-ahead-behind", "--untracked-files=normal", "--", "."]
    try:
        done = subprocess.run(
            words, cwd=folder, env=env, capture_output=True, check=True, timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    about = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# branch."))
    commit, branch = about.get("branch.oid", "(initial)"), about.get("branch.head", "(detached)")
    if commit == "(initial)":
        return None
    return {
        "commit": commit,
        "branch": None if branch == "(detached)" else branch[:200],
        "dirty": any(not line.startswith("#") for line in lines),
    }
